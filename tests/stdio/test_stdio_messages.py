"""Which client gets what a stdio server writes, in each pairing of the two manners of MCP."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import wait_for
from stdio.support import META, PATH, Client, received

CHANGED = "notifications/tools/list_changed"
pairings = pytest.mark.parametrize("manner", ["handshake", "stateless", "both"])
clients = pytest.mark.parametrize("connect", [Client, lambda at: Client(at).initialize()], ids=["stateless", "session"])


@pairings
@clients
def test_calls_with_the_same_id_and_token_get_their_own_progress_and_result(serve, caller, manner, connect):
    serve(manner)
    sidecar = caller()

    def call(number):
        return list(connect(sidecar).start("steps", id="same", meta={"progressToken": "t"}, count=40, number=number))

    with ThreadPoolExecutor(4) as pool:
        for number, (*steps, reply) in enumerate(pool.map(call, range(4))):
            seen = [(p["progressToken"], p["progress"], p["number"]) for p in (step["params"] for step in steps)]
            assert seen == [("t", step, number) for step in range(40)]
            assert (reply["id"], reply["result"]["structuredContent"]["number"]) == ("same", number)


@pairings
def test_no_process_serves_two_senders_or_two_sessions(serve, caller, manner):
    serve(manner)
    a, b = caller("a"), caller("b")
    everyone = [Client(a), Client(b), Client(a).initialize(), Client(a).initialize(), Client(b).initialize()]
    pids = [client.pid for client in everyone]
    assert len(set(pids)) == 5
    assert [client.pid for client in everyone] == pids
    assert Client(a).pid == pids[0]


def test_a_session_is_unknown_to_another_sender(serve, caller):
    serve()
    owner, other = Client(caller("a")).initialize(), Client(caller("b"))
    other.headers = owner.headers | {"envelope-sender": "agent://b/v1"}
    assert [s.response.status for s in [other.start("echo"), other.http("GET"), other.http("DELETE")]] == [404] * 3
    assert owner.call(still="here")["still"] == "here"


@pairings
def test_the_servers_request_reaches_the_session_also_at_a_concurrency_of_one(serve, caller, manner):
    serve(manner, inbound={"concurrency": 1})
    client = Client(caller()).initialize()
    call = client.start("ask")
    question, roots = next(call), {"roots": [{"uri": "file:///mine"}]}
    assert question["method"] == "roots/list"
    assert client.post(id=question["id"], result=roots).response.status == 202
    assert next(call)["result"]["structuredContent"]["answer"] == roots


def test_a_client_without_a_session_is_asked_in_rounds_or_not_at_all(serve, caller):
    server, client = serve("both"), Client(caller())
    assert next(client.start("ask"))["result"]["resultType"] == "input_required"
    server.stop()
    serve("handshake")
    assert client.call("ask")["answer"]["code"] == -32601


@pairings
def test_a_change_reaches_the_sessions_own_stream(serve, caller, mesh, manner):
    serve(manner)
    client = Client(caller()).initialize()
    stream, pid = client.http("GET"), client.pid
    assert stream.response.status == 200
    if manner == "stateless":
        wait_for(lambda: "subscriptions/listen" in [message["method"] for message in received(mesh, pid)])
    client.call("notify", method=CHANGED)
    assert next(stream)["method"] == CHANGED


def test_a_notification_waits_for_the_session_to_listen(serve, caller):
    serve()
    client = Client(caller()).initialize()
    client.call("notify", method=CHANGED)
    assert next(client.http("GET"))["method"] == CHANGED


@pairings
def test_a_subscription_has_its_clients_id(serve, caller, manner):
    serve(manner)
    client, wanted = Client(caller()), {"toolsListChanged": True}
    streams = {id: client.request("subscriptions/listen", id, notifications=wanted) for id in ["x", 1]}
    for id, stream in streams.items():
        assert next(stream)["params"] == {"_meta": {META + "subscriptionId": id}, "notifications": wanted}
    client.call("notify", method=CHANGED)
    for id, stream in streams.items():
        assert next(stream) == {"jsonrpc": "2.0", "method": CHANGED, "params": {"_meta": {META + "subscriptionId": id}}}


def test_a_subscriber_of_an_older_server_gets_only_what_it_asked_for(serve, caller):
    serve()
    client, updated = Client(caller()), "notifications/resources/updated"
    stream = client.request("subscriptions/listen", notifications={"resourceSubscriptions": ["a:1"]})
    assert next(stream)["params"]["notifications"] == {"resourceSubscriptions": ["a:1"]}
    client.call("notify", method=CHANGED)
    for uri in ["a:2", "a:1"]:
        client.call("notify", method=updated, params={"uri": uri})
    assert next(stream)["params"]["uri"] == "a:1"


def test_an_older_server_looks_current_but_sends_discovery_to_the_handshake(serve, caller):
    serve()
    client = Client(caller())
    listed = next(client.request("tools/list"))["result"]
    assert (listed["resultType"], listed["ttlMs"], listed["cacheScope"]) == ("complete", 0, "private")
    assert next(client.request("ping"))["result"] == {"resultType": "complete"}
    for method, meta, expected in [
        ("server/discover", {}, (400, -32601)),
        ("tools/unknown", {}, (404, -32601)),
        ("tools/list", {META + "protocolVersion": "2099-01-01"}, (400, -32022)),
    ]:
        stream = client.request(method, meta=meta)
        assert (stream.response.status, next(stream)["error"]["code"]) == expected


@pytest.mark.parametrize("reaction", ["ignore", "exit"])
def test_a_server_that_cannot_take_discovery_is_served_as_an_older_one(serve, caller, reaction):
    server = serve(env={"UNKNOWN": reaction})
    assert next(Client(caller()).start("echo"))["result"]["resultType"] == "complete"
    assert server.logs("the agent is down") == []


def test_a_log_message_without_a_session_goes_to_a_call_that_wants_it(serve, caller):
    serve("both")
    client, log = Client(caller()), {"method": "notifications/message", "params": {"data": "hello"}}
    assert len(list(client.start("notify", **log))) == 1
    assert next(client.start("notify", meta={META + "logLevel": "info"}, **log))["params"]["data"] == "hello"


def hanging(mesh, client):
    """An open call, and a function that waits until the server is told of its cancellation."""
    pid, call = client.pid, client.start("hang", id="mine")
    [seen] = wait_for(lambda: [m for m in received(mesh, pid) if m["params"].get("name") == "hang"])
    return call, lambda: wait_for(lambda: received(mesh, pid)[-1]["params"].get("requestId") == seen["id"])


@pairings
def test_hanging_up_cancels_the_call(serve, caller, mesh, manner):
    serve(manner)
    call, wait_for_cancellation = hanging(mesh, Client(caller()))
    call.close()
    wait_for_cancellation()


@pairings
def test_a_cancellation_names_the_id_that_the_server_saw(serve, caller, mesh, manner):
    serve(manner)
    client = Client(caller()).initialize()
    call, wait_for_cancellation = hanging(mesh, client)
    assert client.post(method="notifications/cancelled", params={"requestId": "mine"}).response.status == 202
    wait_for_cancellation()
    assert list(call) == []


def test_rules_guard_the_tools_and_no_other_path_leads_to_them(serve, caller, mesh):
    serve(actions={"tools/call:echo": {"allow": ["*"]}, "tools/call:exit": {"allow": ["agent://boss"]}})
    client = Client(caller()).initialize()
    pid = client.pid
    assert [tool["name"] for tool in next(client.request("tools/list"))["result"]["tools"]] == ["echo"]
    assert "forbidden" in json.dumps(next(client.start("exit")))
    exit, echo = (
        json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": {}}})
        for name in ["exit", "echo"]
    )
    for path, body in [(PATH + "/", exit), (PATH + "/x", exit), (PATH[:-3], exit), (PATH, f"{echo}\n{exit}")]:
        client.sidecar.call("POST", path, body, headers=client.headers)
    assert client.pid == pid
    assert "exit" not in json.dumps(received(mesh, pid))


def test_a_body_with_line_ends_arrives_as_one_line_with_its_numbers_unchanged(serve, caller, mesh):
    serve()
    client = Client(caller()).initialize()
    params = '{"name": "echo",\r\n"arguments": {"n": 123456789012345678901234567890, "text": "a\\nb"}}'
    body = f'\ufeff{{"jsonrpc": "2.0",\n"id": 1.50, "method": "tools/call",\r"params": {params}}}\n'
    response = client.sidecar.call("POST", PATH, body.encode(), headers=client.headers)
    assert b'"id": 1.50' in response.body
    assert response.json["result"]["structuredContent"] | {"pid": 0} == json.loads(params)["arguments"] | {"pid": 0}


def test_a_request_that_cannot_be_served_is_told_why(serve, caller):
    serve()
    client, ping = Client(caller()), '{"jsonrpc": "2.0", "id": 1, "method": "ping"}'
    for method, path, body, headers, status, cause in [
        ("POST", PATH, ping, {}, 400, "Mcp-Session-Id"),
        ("POST", PATH, ping, {"Mcp-Session-Id": "gone"}, 404, "session"),
        ("POST", PATH, f"[{ping}]", {}, 400, "not one JSON object"),
        ("POST", PATH, ping[:-1], {}, 400, "EOF"),
        ("POST", PATH, ping.replace("1", "1" * 1025), {}, 400, "over 1024 bytes"),
        ("POST", PATH, ping, {"Content-Type": "text/plain"}, 415, "application/json"),
        ("GET", PATH, None, {}, 405, "POST"),
        ("GET", PATH[:-3] + "sse", None, {}, 404, "at /mcp"),
    ]:
        response = client.sidecar.call(method, path, body, headers=client.headers | headers)
        assert (response.status, cause in response.json["error"]["message"]) == (status, True), response.body


def test_a_client_that_reads_nothing_does_not_hold_up_its_senders_other_calls_for_good(serve, caller, mesh):
    serve("both")
    client = Client(caller())
    pid, stalled = client.pid, client.start("steps", meta={"progressToken": 1}, count=1000, padding="x" * 50_000)
    wait_for(lambda: received(mesh, pid)[-1]["method"] == "notifications/cancelled", seconds=60)
    assert client.pid == pid
    *_, last = stalled
    assert "error" in last or last["result"]["isError"]


@pairings
def test_a_skill_call_runs_in_its_senders_own_process_and_outlives_its_death(serve, caller, manner):
    serve(manner)
    a, b = caller("a"), caller("b")

    def pid(sidecar):
        return sidecar.call("POST", "/call/tools/v1/echo", json={}).json["pid"]

    first, other = pid(a), pid(b)
    assert (first == other, pid(a)) == (False, first)
    assert a.call("POST", "/call/tools/v1/exit", json={}).headers["sidecar-delivered"] == "maybe"
    assert (pid(a) in [first, other], pid(b)) == (False, other)
