"""`POST /call/NAME/VERSION/SKILL`."""

import pytest
from harness import Reply, fetch


@pytest.fixture
def agent(mesh):
    agent = mesh.agent(lambda request: Reply(request.json.get("status", 200), {"got": request.json}))
    actions = {"echo": {"http": "POST /echo"}, "repos/get it": {"http": "POST /get"}, "own": {"allow": ["agent://x"]}}
    mesh.sidecar("stock", agent, actions=actions)
    agent.caller = mesh.sidecar("caller")
    return agent


@pytest.mark.parametrize(
    ("body", "headers", "payload"),
    [
        (b'{"n": 1}', {"Content-Type": "application/json"}, {"n": 1}),
        (b'{"n": 1}', {"Content-Type": "application/x-www-form-urlencoded"}, {"n": 1}),
        (b'\xef\xbb\xbf{"n": 1}\r\n', {}, {"n": 1}),
        (None, {}, {}),
    ],
)
def test_json_goes_in_however_it_is_posted_and_the_payload_comes_out(agent, body, headers, payload):
    response = agent.caller.call("POST", "/call/stock/any/echo", body, headers=headers)
    assert (response.status, response.json, response.headers["envelope-status"]) == (200, {"got": payload}, "success")
    assert agent.requests[-1].headers["content-type"] == "application/json"


def test_a_name_may_have_a_slash_and_be_encoded(agent):
    for name in ["repos/get%20it", "repos%2Fget%20it"]:
        assert agent.caller.call("POST", f"/call/stock/v1/{name}").status == 200
        assert agent.requests[-1].target == "/get"


def test_envelope_headers_work_but_cannot_change_the_skill_or_the_sender(agent):
    fields = {"message-id": "m1", "session-id": "s1", "action": "own", "sender": "agent://x/v1"}
    headers = {f"envelope-{name}": value for name, value in fields.items()}
    response = agent.caller.call("POST", "/call/stock/v1/echo", headers=headers)
    got = {name: agent.requests[-1].headers[f"envelope-{name}"] for name in fields}
    assert got == fields | {"action": "echo", "sender": "agent://caller/v1"}
    assert response.headers["envelope-correlation-id"] == "m1"


def test_a_durable_call_is_acknowledged(agent):
    response = agent.caller.call(
        "POST", "/call/stock/v1/echo", json={"n": 1}, headers={"envelope-requires-ack": "true"}
    )
    assert response.status == 202
    status = agent.caller.call("GET", response.headers["location"] + "?wait=30s").json
    assert status["reply"]["payload"] == {"got": {"n": 1}}


def test_the_agents_error_is_told_from_the_sidecars(agent):
    own = agent.caller.call("POST", "/call/stock/v1/echo", json={"status": 403})
    assert (own.status, own.error, own.headers["envelope-status"]) == (403, None, "error")
    assert own.json == {"got": {"status": 403}}
    refused = agent.caller.call("POST", "/call/stock/v1/own", json={"jsonrpc": "2.0", "id": 1, "method": "x"})
    assert (refused.status, refused.error, refused.headers["envelope-status"]) == (403, "forbidden", None)
    assert refused.json["key"] == "actions.own.allow"


@pytest.mark.parametrize(
    ("method", "target", "body", "code", "cause"),
    [
        ("POST", "stock/v1/ecoh", None, "unknown_action", "the nearest is `echo`"),
        ("POST", "stok/v1/echo", None, "unknown_agent", "`agent://stock/v1`"),
        ("POST", "stock/echo", None, "invalid_request", "/call/NAME/VERSION/SKILL"),
        ("GET", "stock/v1/echo", None, "invalid_request", "not run by GET"),
        ("POST", "stock/v1/echo?n=1", None, "invalid_request", "from the body"),
        ("POST", "stock/v1/echo", b"n=1", "invalid_payload", "not JSON"),
        ("POST", "stock/v1/" + "x" * 300, None, "too_large", "name is longer"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_named(agent, method, target, body, code, cause):
    response = agent.caller.call(method, f"/call/{target}", body)
    assert response.error == code and cause in response.json["detail"]
    assert agent.requests == []


def test_a_foreign_page_cannot_run_a_skill_on_either_listener(agent):
    for listener in [agent.caller.outbound, agent.caller.admin]:
        foreign = fetch(listener, "POST", "/call/stock/v1/echo", headers={"Origin": "http://other.example"})
        assert foreign.error == "forbidden" and agent.requests == []
    assert fetch(agent.caller.admin, "POST", "/call/stock/v1/echo").json == {"got": {}}
