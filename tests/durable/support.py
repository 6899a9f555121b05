"""What several of these tests share."""

import time

from harness import fetch, wait_for

QUICK = {"backoff": "20ms", "max_backoff": "100ms"}
STOCK = "agent://stock/v1"


def post(sender, action="work", payload=None, to=STOCK, **header):
    """Sends a durable document, and gives its Location."""
    response = sender.send(to, action, payload, requires_ack=True, **header)
    assert response.status == 202, response.body
    return response.headers["location"]


def post_all(sender, payloads, action="work", to=STOCK, **header):
    """Sends durable documents as one array, and gives their Locations."""
    header = {"recipient": to, "action": action, "requires_ack": True, **header}
    response = sender.call("POST", "/api/v1/messages", json=[{"header": header, "payload": p} for p in payloads])
    assert response.status == 202, response.body
    return [f"/api/v1/messages/{reply['payload']['message_id']}" for reply in response.json]


def status(sender, location):
    return sender.call("GET", location).json


def reaches(sender, location, state="completed"):
    """Waits for a message's state, and gives its status."""
    seen = [None]

    def is_there():
        seen[0] = status(sender, location)
        assert seen[0]["state"] in (state, "sending", "delivered", "accepted"), seen[0]
        return seen[0]["state"] == state

    wait_for(is_there, f"the state {state}", seconds=60)
    return seen[0]


def emptied(sender):
    wait_for(lambda: sender.metric("outbox_backlog") == 0, "an empty outbox", seconds=90)


def marks(agent):
    return [request.headers["envelope-redelivered"] == "true" for request in agent.requests]


def payloads(agent):
    return [request.json for request in agent.requests]


def dead_letters(sender, rest="", method="GET"):
    return fetch(sender.admin, method, f"/dead-letters{rest}")


def in_turn(*replies):
    """An agent's answer that gives these, and then the last for ever."""
    left = list(replies)
    return lambda request: left.pop(0) if len(left) > 1 else left[0]


def let_pass(seconds):
    """For a test of what must not happen when a configured time has passed."""
    time.sleep(seconds)


def absent_agent(mesh, name="stock", answer=None, **config):
    """An agent that is stopped, beside a sidecar that knows it."""
    agent = mesh.agent(answer)
    agent.stop()
    agent.sidecar = mesh.sidecar(name, agent, **config)
    wait_for(lambda: agent.sidecar.metric("agent_up") == 0, "the health check")
    return agent
