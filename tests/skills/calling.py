"""Skill calls, as the tests of MCP and A2A agents make them."""

import contextlib
import http.client
import json

from harness import wait_for


def call(caller, agent, skill, payload=None, **fields):
    """The keywords are fields of the envelope."""
    headers = {f"envelope-{name.replace('_', '-')}": value for name, value in fields.items()}
    return caller.call("POST", f"/call/{agent}/v1/{skill}", json=payload, headers=headers)


def events(response):
    """The name and the data of each event in a stream of progress."""
    assert (response.status, response.headers["content-type"]) == (200, "text/event-stream"), response.body
    lines = [event.split("\n") for event in response.body.decode().split("\n\n") if event]
    return [(name.removeprefix("event: "), json.loads(data.removeprefix("data: "))) for name, data in lines]


@contextlib.contextmanager
def abandoned(caller, agent, skill, payload):
    """A call whose connection is closed when the block ends."""
    with contextlib.closing(http.client.HTTPConnection(caller.outbound)) as connection:
        connection.request("POST", f"/call/{agent}/v1/{skill}", json.dumps(payload))
        yield


def durably(caller, agent, skill, payload=None, **header):
    """Sends a durable message, and gives a function that waits for its end."""
    accepted = caller.send(f"agent://{agent}/v1", skill, payload, requires_ack=True, **header)
    assert accepted.status == 202, accepted.body
    return lambda: caller.call("GET", f"{accepted.headers['location']}?wait=50s").json


def listed(caller, agent):
    """The agent's entry in the catalog, with its skills by name."""

    def find():
        agents = caller.call("GET", "/api/v1/agents").json["agents"]
        return next((entry for entry in agents if entry["agent"] == f"agent://{agent}/v1"), None)

    entry = wait_for(find, f"{agent} in the catalog")
    return entry | {"skills": {skill["name"]: skill for skill in entry["skills"]}}
