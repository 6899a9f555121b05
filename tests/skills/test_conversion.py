"""Skill calls to MCP and A2A agents that do as the test says: rules, retries, odd answers and declared routes."""

import functools
import itertools
import json
import queue
from collections.abc import Iterator

import msgpack
import pytest
from brokers.conftest import nats_fleet, running, tls  # noqa: F401
from core.conftest import PatientMesh
from harness import Reply, fetch, wait_for
from skills.calling import abandoned, call, durably, events, listed
from workflows.support import Run, states

from registry import support as registry


def stream(*messages, start=""):
    lines = "".join(f"data: {json.dumps({'jsonrpc': '2.0', **message})}\n\n" for message in messages)
    return Reply(200, (start + lines).encode(), {"Content-Type": "text/event-stream"})


class Server:
    """An MCP server of 2025-11-25 with one tool on each page. `answers` replaces what it says to a method."""

    def __init__(self, mesh, serve=None, **config):
        self.tools = [{"name": "add", "annotations": {"idempotentHint": True}}, {"name": "wipe"}]
        self.answers, self.sessions, self.numbers, self.news = {}, set(), itertools.count(), queue.Queue()
        self.agent = (serve or functools.partial(mesh.serve, "tools"))(self.answer, app={"speaks": "mcp"}, **config)

    def answer(self, request):
        if request.target != "/mcp":
            return {"route": request.target} if request.target == "/reindex" else Reply(404)
        message = request.json if request.body else {"method": request.method}
        method, params, headers = message.get("method"), message.get("params", {}), {}
        if method in self.answers:
            result = self.answers[method](request)
            if result is None or isinstance(result, Reply):
                return result
        elif method == "initialize":
            headers = {"Mcp-Session-Id": str(next(self.numbers))}
            self.sessions.add(headers["Mcp-Session-Id"])
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {"listChanged": True}}}
        elif request.headers["mcp-session-id"] not in self.sessions:
            return Reply(404 if request.headers["mcp-session-id"] else 400)
        elif method == "tools/list":
            page = int(params.get("cursor", 0))
            result = {"tools": [self.tools[page]], "nextCursor": str(page + 1) if self.tools[page + 1 :] else None}
        elif method == "tools/call":
            result = {"content": [], "structuredContent": params["arguments"]}
        else:
            return Reply(405 if method == "GET" else 202)
        return Reply(200, {"jsonrpc": "2.0", "id": message["id"], "result": result}, headers)

    def got(self, method):
        return [request for request in self.agent.requests if request.body and request.json.get("method") == method]


@pytest.fixture
def mesh(tmp_path):
    with PatientMesh(tmp_path) as mesh:
        yield mesh


@pytest.fixture
def caller(mesh):
    return mesh.sidecar("caller")


def test_a_tools_rule_guards_its_skill_and_sees_its_request(mesh, caller):
    small = {"from": "agent://caller", "when": "payload.params.arguments.a < 10 && action == 'tools/call:add'"}
    actions = {"tools/call:add": {"allow": [small]}, "tools/call:wipe": {"allow": ["agent://boss"]}}
    server = Server(mesh, actions=actions, subscribe={"topic://news": None})
    assert call(caller, "tools", "add", {"a": 1}).json == {"a": 1}
    assert call(caller, "tools", "add", {"a": 10}).json["key"] == "actions.tools/call:add.allow.0.when"
    assert call(caller, "tools", "wipe").json["key"] == "actions.tools/call:wipe.allow"
    assert durably(caller, "tools", "wipe")()["error"]["code"] == "forbidden"
    event = caller.send("topic://news", "wipe", {})
    [copy] = caller.call("GET", f"{event.headers['location']}?wait=30s").json["copies"]
    assert copy["error"]["code"] == "forbidden"
    assert "wipe" not in call(caller, "tools", "wip").json["detail"]
    assert list(listed(caller, "tools")["skills"]) == ["add"]
    assert [request.json["params"]["name"] for request in server.got("tools/call")] == ["add"]


def test_a_callers_headers_choose_neither_the_tool_nor_the_session(mesh, caller):
    server = Server(mesh)
    headers = {"Mcp-Session-Id": "0", "mcp_name": "wipe", "sidecar-skill": "wipe", "Authorization": "Bearer t"}
    assert caller.call("POST", "/call/tools/v1/add", json={"n": 2**70}, headers=headers).json == {"n": 2**70}
    [request] = server.got("tools/call")
    seen = [request.headers[name] for name in ["mcp-session-id", "mcp_name", "sidecar-skill", "authorization"]]
    assert (request.json["params"]["name"], seen) == ("add", ["1", None, None, "Bearer t"])
    assert request.headers["envelope-sender"] == "agent://caller/v1"
    assert request.json["params"]["_meta"]["a2a-sidecar/messageId"] == request.headers["envelope-message-id"]
    # Another token may be another user's.
    call(caller, "tools", "add")
    assert server.got("tools/call")[1].headers["mcp-session-id"] == "2"
    caller.call("POST", "/agent/tools/v1/other", json={}, headers={"sidecar-skill": "wipe"})
    assert len(server.got("tools/call")) == 2
    assert "/other" in [request.target for request in server.agent.requests]


@pytest.mark.parametrize("header", ["X-Api-Key", "Cookie"])
def test_users_with_other_credentials_share_no_session(mesh, caller, header):
    server = Server(mesh)
    for user in ["ann", "bob", "ann"]:
        assert caller.call("POST", "/call/tools/v1/add", json={}, headers={header: f"u={user}"}).status == 200
    assert [request.headers["mcp-session-id"] for request in server.got("tools/call")] == ["1", "2", "1"]


def test_each_kind_of_json_value_is_checked_as_it_is_written(mesh, caller):
    value = [None, True, -1, 2**64 - 1, 2**70, 0.1, 1e300, "é\n", {"a": []}]
    server = Server(mesh)
    server.tools[0]["inputSchema"] = {"properties": {"all": {"const": value}}}
    assert call(caller, "tools", "add", {"all": value}).json == {"all": value}
    assert call(caller, "tools", "add", {"all": [*value[:3], 2**64 - 2, *value[4:]]}).json["path"] == "/all"


def test_a_tools_arguments_may_be_json_rpc(mesh, caller):
    server, arguments = Server(mesh), {"jsonrpc": "2.0", "id": 1, "method": "eth_call"}
    assert call(caller, "tools", "add", arguments).json == arguments
    server.answers["tools/call"] = lambda request: None
    assert call(caller, "tools", "add", arguments).json["delivered"] == "maybe"
    assert len(server.got("tools/call")) == 2


def test_declared_routes_and_envelopes_with_json_rpc_reach_their_paths(mesh, caller):
    server = Server(mesh)
    assert call(caller, "tools", "reindex").json == {"route": "/reindex"}
    handshake = {"jsonrpc": "2.0", "id": 1, "method": "initialize"}
    assert "result" in caller.send("agent://tools/v1", "mcp", handshake).json["payload"]
    server.agent.sidecar.reload(actions={"wipe": {"http": "POST /reindex"}})
    assert call(caller, "tools", "wipe").json == {"route": "/reindex"}
    assert call(caller, "tools", "reindex").error == "unknown_action"
    assert call(caller, "tools", "add", {"a": 1}).json == {"a": 1}


def test_a_payload_in_messagepack_is_converted(mesh, caller):
    Server(mesh)
    headers = {"Content-Type": "application/msgpack"}
    assert caller.call("POST", "/call/tools/v1/add", msgpack.packb({"a": 1}), headers=headers).json == {"a": 1}
    assert caller.call("POST", "/call/tools/v1/add", b'{"a": ').error == "invalid_payload"


def test_a_lost_session_is_opened_again_and_the_tool_runs_once(mesh, caller):
    server = Server(mesh)
    call(caller, "tools", "add")
    server.sessions.clear()
    assert call(caller, "tools", "add", {"a": 2}).json == {"a": 2}
    first, refused, repeated = (request.headers["mcp-session-id"] for request in server.got("tools/call"))
    assert first == refused != repeated


def test_only_the_config_lets_a_tool_be_repeated(mesh, caller):
    server = Server(mesh, actions={"tools/call:wipe": {"idempotent": True}})
    server.answers["tools/call"] = lambda request: None
    # An argument is not the call's method, whatever it is called.
    assert call(caller, "tools", "add", {"method": "ping"}).json["delivered"] == "maybe"
    assert len(server.got("tools/call")) == 1
    assert call(caller, "tools", "wipe").status == 502
    assert len(server.got("tools/call")) > 2


def test_a_callers_policy_for_a_tool_holds_for_its_skill(mesh):
    Server(mesh)
    route = {"actions": {"tools/call:wipe": {"delivery": "durable"}}}
    caller = mesh.sidecar("caller", outbound={"agent://tools": route})
    assert [call(caller, "tools", tool).status for tool in ["add", "wipe"]] == [200, 202]


def test_a_change_is_heard_on_the_servers_stream(mesh, caller):
    server = Server(mesh)

    def listen(request):
        request.handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
        while news := server.news.get(timeout=60):
            request.handler.wfile.write(stream(news).body)

    server.answers["GET"] = listen
    assert call(caller, "tools", "add").status == 200
    server.tools[0] = {"name": "add", "inputSchema": {"required": ["a"]}}
    server.news.put({"method": "notifications/tools/list_changed"})
    # Sooner than the list would expire.
    wait_for(lambda: call(caller, "tools", "add").error == "invalid_payload", "the new schema", seconds=8)
    server.news.put(None)


def test_a_stream_that_the_server_ends_early_is_resumed(mesh, caller):
    server = Server(mesh)
    asks = [{"id": "p", "method": "ping"}, {"id": "r", "method": "roots/list"}]
    server.answers["tools/call"] = lambda request: stream(*asks, start="id: e1\nretry: 20\ndata:\n\n")

    def rest(request):
        if request.headers["last-event-id"] != "e1":
            return Reply(405)
        content = [{"type": "text", "text": text} for text in ["a", "b"]]
        return stream({"id": server.got("tools/call")[0].json["id"], "result": {"content": content}})

    server.answers["GET"] = rest
    assert call(caller, "tools", "add").json == {"text": "a\nb"}
    pong, refusal = (request.json for request in server.got(None))
    assert (pong["id"], pong["result"], refusal["id"], refusal["error"]["code"]) == ("p", {}, "r", -32601)


def test_a_tool_that_needs_a_task_is_awaited_and_cancelled(mesh, caller):
    server = Server(mesh)
    server.tools[0]["execution"] = {"taskSupport": "required"}
    server.answers["tools/call"] = lambda request: {"task": {"taskId": "t"}}
    server.answers["tasks/result"] = lambda request: {"structuredContent": request.json["params"]}
    assert call(caller, "tools", "add").json == {"taskId": "t"}
    assert server.got("tools/call")[0].json["params"]["task"] == {}
    server.answers["tasks/result"] = lambda request: server.news.get(timeout=60)
    with abandoned(caller, "tools", "add", {}):
        wait_for(lambda: len(server.got("tasks/result")) == 2, "the wait for the task")
    [cancel] = wait_for(lambda: server.got("tasks/cancel"), "the cancellation")
    assert cancel.json["params"] == {"taskId": "t"}
    server.news.put(None)


def test_a_server_that_wants_a_login_is_called_with_the_callers_token(mesh, caller):
    server = Server(mesh)
    challenge = Reply(401, b"", {"WWW-Authenticate": "Bearer"})
    server.agent.answer = lambda request: server.answer(request) if request.headers["authorization"] else challenge
    refused = call(caller, "tools", "add")
    assert (refused.status, refused.headers["www-authenticate"]) == (401, "Bearer")
    assert caller.call("POST", "/call/tools/v1/add", json={"a": 1}, headers={"Authorization": "t"}).json == {"a": 1}
    assert "only after a login" in listed(caller, "tools")["error"]


def test_a_server_that_wants_a_login_keeps_the_route_of_its_subscription(mesh, caller):
    def answer(request):
        return {} if request.target == "/news" else Reply(401)

    agent = mesh.serve("tools", answer, app={"speaks": "mcp"}, subscribe={"topic://news": None})
    event = caller.send("topic://news", "wipe", {"n": 1})
    [copy] = caller.call("GET", f"{event.headers['location']}?wait=30s").json["copies"]
    assert (copy["state"], agent.requests[-1].target, agent.requests[-1].json) == ("completed", "/news", {"n": 1})


def test_a_server_at_another_path_needs_rpc_path(mesh, caller):
    mesh.serve("tools", lambda request: Reply(404), app={"speaks": "mcp"})
    response = call(caller, "tools", "add")
    assert (response.error, response.json["key"]) == ("unknown_action", "app.rpc_path")


def test_a_failure_after_progress_is_the_result_and_is_counted(mesh, caller):
    server = Server(mesh)
    progress = {"method": "notifications/progress", "params": {"progressToken": 1, "progress": 1}}
    server.answers["tools/call"] = lambda request: stream(progress)
    first, (name, result) = events(call(caller, "tools", "add", progress="true"))
    assert (first, name, result["status"]) == (("progress", {"progress": 1}), "result", 502)
    assert result["payload"]["code"] == "app_unreachable"
    wait_for(lambda: server.agent.sidecar.metric("errors_total") == 1, "the count")


def test_a_message_waits_for_a_server_that_has_never_been_up(mesh, caller):
    server = Server(mesh)
    server.agent.stop()
    # From an HTTP agent, this reply would promise a later one.
    done = durably(caller, "tools", "add", {"status": "accepted"})
    wait_for(lambda: server.agent.sidecar.logs("the agent is down"), "the health check")
    server.agent.start()
    assert (done()["state"], done()["reply"]["payload"]) == ("completed", {"status": "accepted"})


def test_a_step_whose_tool_failed_is_compensated(mesh):
    server = Server(mesh)
    server.answers["tools/call"] = lambda request: {"isError": request.json["params"]["name"] == "add"}
    steps = {"add": {"call": "agent://tools/v1", "action": "add", "compensate": {"action": "wipe"}}}
    run = Run(mesh.sidecar("orders", workflows={"w": {"steps": steps}}), {}).ends("compensated")
    assert (states(run), len(server.got("tools/call"))) == ({"add": "compensated"}, 2)


def a2a_agent(mesh, answers, **config):
    """An agent of A2A 1.0 that streams. `answers` has its result for each method, or an iterator of them."""

    def answer(request):
        if request.method == "GET":
            interface = {"url": "http://a/rpc", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
            return {"supportedInterfaces": [interface], "capabilities": {"streaming": True}}
        result = answers[request.json["method"]]
        result = next(result) if isinstance(result, Iterator) else result
        return result if isinstance(result, Reply) else {"jsonrpc": "2.0", "id": 1, "result": result}

    agent = mesh.serve("writer", answer, app={"speaks": "a2a"}, **config)
    agent.methods = lambda: [request.json["method"] for request in agent.requests if request.body]
    return agent


def task(state):
    return {"id": "t", "contextId": "c", "status": {"state": f"TASK_STATE_{state}"}}


def test_the_rule_of_send_message_guards_an_a2a_agents_skills(mesh, caller):
    polite = {"from": "agent://caller", "when": "payload.params.message.parts[0].text == 'please'"}
    answers = {"SendStreamingMessage": {"message": {"messageId": "m", "parts": [{"text": "ok"}, {"raw": "AAAA"}]}}}
    agent = a2a_agent(mesh, answers, actions={"message/send": {"allow": [polite]}})
    reply = call(caller, "writer", "message", "please").json
    assert (reply["state"], reply["task_id"], reply["text"]) == ("completed", None, "ok")
    assert reply["artifacts"][0]["parts"][1] == {"raw": "AAAA"}
    assert call(caller, "writer", "message", "now").error == "forbidden"
    assert agent.methods() == ["SendStreamingMessage"]
    assert list(listed(caller, "writer")["skills"]) == ["message"]
    assert listed(mesh.sidecar("other"), "writer")["skills"] == {}


def test_a_task_whose_stream_breaks_is_polled_and_one_that_is_lost_is_cancelled(mesh, caller):
    answers = {"SendStreamingMessage": stream({"result": {"task": task("WORKING")}}), "GetTask": task("COMPLETED")}
    agent = a2a_agent(mesh, answers)
    assert call(caller, "writer", "message", "hi").json["state"] == "completed"
    answers |= {"GetTask": Reply(500), "CancelTask": task("CANCELED")}
    assert call(caller, "writer", "message", "hi").json["delivered"] == "maybe"
    wait_for(lambda: agent.methods()[-1] == "CancelTask", "the cancellation")


def test_a_task_outlasts_polls_that_its_agent_is_too_busy_for(mesh, caller):
    polls = iter([Reply(429), Reply(503), Reply(429), task("COMPLETED")])
    agent = a2a_agent(mesh, {"SendStreamingMessage": stream({"result": {"task": task("WORKING")}}), "GetTask": polls})
    reply = caller.call("POST", "/call/writer/v1/message", json="hi", headers={"Idempotency-Key": "k"})
    assert reply.json["state"] == "completed"
    # With the message's key, an agent that honours it would give each poll the first answer.
    assert [request.headers["idempotency-key"] for request in agent.requests if request.body] == ["k", *[None] * 4]


def test_a_question_and_its_context_outlive_the_agents_sidecar(mesh, caller):
    states = iter({"task": task(state)} for state in ["INPUT_REQUIRED", "COMPLETED", "COMPLETED"])
    agent = a2a_agent(mesh, {"SendStreamingMessage": states})
    for said in ["buy", "yes", "more"]:
        assert call(caller, "writer", "message", said, session_id="s").status == 200
        agent.sidecar.kill()
        agent.sidecar.start()
    sent = [request.json["params"]["message"] for request in agent.requests if request.body]
    assert [(one.get("contextId"), one.get("taskId")) for one in sent] == [(None, None), ("c", "t"), ("c", None)]


def test_a_repeated_message_does_not_answer_its_own_question(mesh, caller):
    agent = a2a_agent(
        mesh, {"SendStreamingMessage": {"task": task("INPUT_REQUIRED")}, "GetTask": task("INPUT_REQUIRED")}
    )
    for _ in range(2):
        assert call(caller, "writer", "message", "buy", message_id="m").json["state"] == "input_required"
    assert agent.methods() == ["SendStreamingMessage", "GetTask"]


def test_an_answer_reaches_the_replica_that_asked(mesh, caller):
    replicas = [a2a_agent(mesh, {"SendStreamingMessage": {"task": task("INPUT_REQUIRED")}}) for _ in range(2)]
    wait_for(lambda: call(caller, "writer", "message", "hi") and all(one.methods() for one in replicas), "both")
    for _ in range(12):
        session = caller.send("agent://writer/v1", "message", "buy").json["header"]["session_id"]
        call(caller, "writer", "message", "yes", session_id=session)
    sent = [request.json["params"]["message"] for one in replicas for request in one.requests if request.body]
    assert [one.get("taskId") for one in sent if one["parts"] == [{"text": "yes"}]] == ["t"] * 12


def test_a_step_that_asks_for_input_has_not_completed(mesh):
    a2a_agent(mesh, {"SendStreamingMessage": {"task": task("INPUT_REQUIRED")}})
    steps = {"write": {"call": "agent://writer/v1", "action": "message"}}
    run = Run(mesh.sidecar("orders", workflows={"w": {"steps": steps}}), "hi").ends("compensated")
    assert "asks for more input" in run["error"]["detail"]


def test_a_tasks_artifacts_are_held_within_the_limit(mesh, caller):
    artifact = {"artifactId": "a", "parts": [{"text": "x" * 10_000}]}
    chunk = {"result": {"artifactUpdate": {"taskId": "t", "artifact": artifact, "append": True}}}
    answers = {"SendStreamingMessage": stream(*[chunk] * 20), "CancelTask": task("CANCELED")}
    a2a_agent(mesh, answers, limits={"held_body": "128KiB"})
    assert call(caller, "writer", "message", "hi").json["key"] == "limits.held_body"


def test_an_event_runs_the_action_that_its_subscription_names(mesh, caller):
    stock = mesh.serve("stock", actions={"count": {"http": "GET /stock/{id}"}}, subscribe={"topic://sold": "count"})
    assert caller.call("POST", "/topic/sold", json={"id": "P1"}).status == 202
    [request] = wait_for(lambda: stock.requests, "the event")
    assert (request.method, request.target) == ("GET", "/stock/P1")


def test_a_seal_for_all_tools_holds_for_their_skills(mesh):
    Server(mesh, inbound={"seal": "encrypt"})
    caller = mesh.sidecar("caller", outbound={"agent://tools": {"actions": {"tools/call": {"seal": "encrypt"}}}})
    assert call(caller, "tools", "add", {"a": 1}).json == {"a": 1}
    assert call(mesh.sidecar("other"), "tools", "add").status in [401, 403]


def test_the_rate_limit_holds_for_skills(mesh, caller):
    Server(mesh, inbound={"rate_limit": {"per_second": 0.01, "burst": 1}})
    assert [call(caller, "tools", "add").error for _ in range(2)] == [None, "rate_limited"]


@pytest.mark.servers
def test_a_broker_carries_a_skill_call(mesh, nats_fleet):  # noqa: F811
    Server(mesh, nats_fleet.receiver)
    caller, name = nats_fleet.sender(), nats_fleet.stock.split("/")[2]
    assert durably(caller, name, "add", {"a": 1})()["reply"]["payload"] == {"a": 1}


def test_a_peers_stored_skill_call_runs_after_a_restart(mesh):
    server, partner = Server(mesh, identity=mesh.identity("tools")), mesh.identity("partner")
    sidecar, context = server.agent.sidecar, registry.tls(partner["ca"], partner)

    def send(message_id):
        header = {"recipient": "agent://tools/v1", "action": "add", "message_id": message_id, "requires_ack": True}
        document = {"header": header, "payload": {"a": 1}}
        return fetch(sidecar.inbound, "POST", "/api/v1/message", json=document, tls=context).json["payload"]

    wait_for(lambda: send("first").get("reply"), "the first reply")
    server.agent.stop()
    assert send("second")["state"] == "sending"
    sidecar.kill()
    server.agent.start()
    sidecar.start()
    assert wait_for(lambda: send("second").get("reply"), "the second reply")["payload"] == {"a": 1}
