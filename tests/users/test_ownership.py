"""One user cannot read, list, cancel or continue what is another's, nor get the other's reply by reusing an id."""

import contextlib
import gzip
import http.client
import json
import sqlite3
import threading
import uuid
import zlib

import pytest
from durable.support import absent_agent, reaches
from faces.a2a_caller import A2aCaller, message, state
from harness import Reply, free_port, program, wait_for
from harness.sdks import SDKS, Sdk
from stdio.support import PATH, STATELESS, Client, received
from users.support import BELIEVES, DURABLE, FRONT, Front, relay, trace, user_of, users

WORK = "/agent/stock/v1/work"
ISSUERS = ["https://one.example", "https://two.example"]
NO_TASK, BAD_PARAMS = -32001, -32602
MCP_HEADERS = {"Accept": "application/json, text/event-stream"}


def counting(mesh, **config):
    """An agent whose reply is the number of its call."""
    agent = mesh.serve("stock", lambda request: len(agent.requests), **config)
    return agent


@pytest.mark.parametrize("header", ["envelope-message-id", "Idempotency-Key"])
def test_one_id_is_a_message_of_its_own_for_each_user_even_with_one_sub(mesh, header):
    stock, front = counting(mesh), Front(mesh, "stock", issuers=ISSUERS)
    everyone = [front.alice, front.bob, *(front.user(issuer, "alice") for issuer in ISSUERS)]
    for number, user in [*enumerate(everyone, 1)] * 2:
        sent = user.post("/call/stock/v1/work", **DURABLE, **{header: "m1", "envelope-session-id": "s1"})
        assert (sent.json["message_id"], sent.headers["location"]) == ("m1", "/api/v1/messages/m1")
        reply = reaches(user, sent.headers["location"])["reply"]
        assert (reply["payload"], reply["header"]["correlation_id"], reply["header"]["session_id"]) == (
            number,
            "m1",
            "s1",
        )
    for name in ["envelope-message-id", "envelope-session-id", "idempotency-key"]:
        assert len({request.headers[name] for request in stock.requests}) == len(stock.requests) == 4

    # Not even with the ids as the agent saw them.
    seen = {name: stock.requests[0].headers[name] for name in ["envelope-session-id", "idempotency-key"]}
    front.bob.post(WORK, **seen)
    front.alice.post(WORK, **seen)
    assert [[request.headers[name] == id for name, id in seen.items()] for request in stock.requests[4:]] == [
        [False, False],
        [True, True],
    ]


def test_a_messages_status_and_cancellation_are_its_users(mesh):
    stock, front = absent_agent(mesh), Front(mesh, "stock")
    mine = front.alice.post(WORK, **DURABLE).headers["location"]
    the_agents = front.sidecar.call("POST", WORK, headers=DURABLE).headers["location"]
    for location in [mine, f"{mine}?seq=1", the_agents]:
        assert [front.bob.call(method, location).status for method in ["GET", "DELETE"]] == [404, 404]
    stock.start()
    assert reaches(front.alice, mine)["reply_status"] == 200
    for request in stock.requests:
        assert front.bob.call("GET", f"/api/v1/messages/{request.headers['envelope-message-id']}").status == 404


def test_a_user_cannot_name_a_callback(mesh):
    stock, hidden, front = mesh.serve("stock"), mesh.serve("hidden"), Front(mesh, "stock")
    sent = front.alice.post("/call/stock/v1/work", {"callback_endpoint": "agent://hidden/v1"}, **DURABLE)
    reaches(front.alice, sent.headers["location"])
    assert front.sidecar.metric("outbox_backlog") == 0 and (len(stock.requests), hidden.requests) == (1, [])


@pytest.mark.parametrize("target", [WORK, "/api/v1/workflows/order"])
def test_an_agent_that_reuses_an_id_for_another_user_does_not_get_the_first_ones_reply(mesh, target):
    stock = counting(mesh, inbound=BELIEVES)
    workflows = {"order": {"steps": {"a": {"call": "agent://stock/v1", "action": "work"}}}}
    relay(mesh, "first", target, DURABLE | {"Idempotency-Key": "order-7"}, workflows=workflows)
    front = Front(mesh, "first")
    answers = [user.post("/agent/first/v1/") for user in [front.alice, front.alice, front.bob]]
    assert [answer.status for answer in answers] == [200, 200, 422] and answers[2].json["code"] == "id_conflict"
    assert users(stock, 1) == ["alice"]


def test_an_agent_that_reuses_a_message_id_for_another_user_does_not_get_the_first_ones_task(mesh):
    stock = counting(mesh, inbound=BELIEVES, actions={"work": {}})
    request = rpc("SendMessage", message=message({}, id="order-7"))
    relay(mesh, "first", "/a2a/stock/v1", {"A2A-Version": "1.0"}, request)
    front = Front(mesh, "first")
    first, again, other = (user.post("/agent/first/v1/").json for user in [front.alice, front.alice, front.bob])
    assert first["result"] == again["result"] and "other content" in other["error"]["message"]
    assert users(stock, 1) == ["alice"]


@pytest.mark.servers
def test_the_shared_record_does_not_give_one_user_the_reply_of_another(mesh):
    port = free_port()
    mesh.spawn(program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", "", port=port)
    front, outcomes = Front(mesh, "first"), []
    for name in ["alice", "bob"]:
        # New stores on both sides, so that only Redis knows the id.
        stock = counting(mesh, delivery={"dedup": f"redis://127.0.0.1:{port}"}, state_dir=f"stock-{name}")
        first = relay(mesh, "first", WORK, DURABLE | {"Idempotency-Key": "order-7"}, state_dir=f"first-{name}")
        getattr(front, name).post("/agent/first/v1/")
        outcomes.append(first.sidecar.call("GET", "/api/v1/messages/order-7?wait=30s").json)
        assert first.sidecar.stop() == stock.sidecar.stop() == 0
    assert (outcomes[0]["state"], outcomes[1]["error"]["code"]) == ("completed", "id_conflict")


def test_a_workflows_run_is_its_users(mesh):
    stock = counting(mesh, inbound=BELIEVES)
    steps = {"a": {"call": "agent://stock/v1", "action": "work"}}
    mesh.sidecar("shop", workflows={"order": {"steps": steps, "allow": [FRONT], "output": "steps.a"}})
    front = Front(mesh, "shop")
    run = {"envelope-message-id": "r1"}
    assert [user.post("/call/shop/v1/order", **run).json for user in [front.alice, front.bob, front.alice]] == [1, 2, 1]
    assert users(stock, 2) == ["alice", "bob"]


def test_the_a2a_faces_tasks_are_their_users(mesh):
    stock = counting(mesh, inbound=BELIEVES, actions={"work": {}})
    front = Front(mesh, "stock")
    alice, bob = A2aCaller(front.alice), A2aCaller(front.bob)
    hers, his = (caller.send({}, id="m1", contextId="c1") for caller in [alice, bob])
    assert hers["id"] != his["id"] and users(stock, 2) == ["alice", "bob"]
    assert len({request.headers["envelope-session-id"] for request in stock.requests}) == 2
    assert [task["id"] for task in bob.ask("ListTasks", contextId="c1")["tasks"]] == [his["id"]]
    for method, params in attempts_on(hers["id"]):
        assert bob.refusal(method, **params)[0] == NO_TASK, method
    assert state(alice.get(hers)) == "COMPLETED"


def attempts_on(task):
    return [
        ("GetTask", {"id": task}),
        ("CancelTask", {"id": task}),
        ("SubscribeToTask", {"id": task}),
        ("SendMessage", {"message": message("more", taskId=task)}),
        ("CreateTaskPushNotificationConfig", {"taskId": task, "url": "https://bob.example/hook"}),
        ("ListTaskPushNotificationConfigs", {"taskId": task}),
        ("GetTaskPushNotificationConfig", {"taskId": task, "id": "c"}),
        ("DeleteTaskPushNotificationConfig", {"taskId": task, "id": "c"}),
    ]


@pytest.fixture(scope="module")
def sdk_agents(shared_mesh):
    """A gateway before `asker` and `tools`, which are of the official SDKs. Their sidecars list no gateway."""
    sidecars = {}
    for name, speaks in [("asker", "a2a"), ("tools", "mcp")]:
        port = free_port()
        Sdk("python", "current").spawn(shared_mesh, f"replicas_{speaks}", port, port=port)
        sidecars[name] = shared_mesh.sidecar(name, port, app={"speaks": speaks})
    front = Front(shared_mesh, *sidecars, issuers=ISSUERS)
    front.asker = sidecars["asker"]
    return front


def passed_through(user):
    caller = A2aCaller(user)
    caller.path = "/agent/asker/v1/rpc"
    return caller


def context_of(front, task):
    """As the agent knows it."""
    return passed_through(front.sidecar).get(task)["contextId"]


def test_an_a2a_agents_own_tasks_and_contexts_are_their_users_also_after_a_restart(sdk_agents):
    front = sdk_agents
    alice, bob, agent = map(passed_through, [front.alice, front.bob, front.sidecar])
    hers, his, the_agents = alice.send("hi"), bob.send("hi", contextId="chosen"), agent.send("hi")
    assert front.asker.stop() == 0
    front.asker.start()

    task = hers["id"]
    disguised = [
        ("tasks/get", {"id": task}),
        ("tasks/pushNotificationConfig/get", {"id": task, "taskId": his["id"]}),
        ("SendMessage", {"message": message("more", task_id=task)}),
        ("SendMessage", {"message": message("more", taskId=his["id"], referenceTaskIds=[his["id"], task])}),
    ]
    for method, params in [*attempts_on(task), *disguised, ("GetTask", {"id": the_agents["id"]})]:
        assert bob.refusal(method, **params)[0] == NO_TASK, method
    for intruder, first in [(bob, hers), (bob, the_agents), (alice, his)]:
        second = intruder.send("hi", contextId=first["contextId"])
        assert second["contextId"] == first["contextId"] and context_of(front, second) != context_of(front, first)
    for user, first in [(alice, hers), (bob, his)]:
        assert context_of(front, user.send("hi", contextId=first["contextId"])) == context_of(front, first)
    rest, version = "/agent/asker/v1/rest/tasks", {"A2A-Version": "1.0"}
    for method, target in [("GET", task), ("POST", f"{task}:cancel"), ("GET", f"{his['id']}?id={task}")]:
        assert front.bob.call(method, f"{rest}/{target}", headers=version).status == 404
    compressed = front.bob.call("POST", bob.path, b"{}", headers={"Content-Encoding": "br"})
    assert compressed.error == "invalid_request"

    assert front.alice.call("GET", f"{rest}/{task}", headers=version).json["id"] == task
    assert alice.send("more", taskId=task, contextId=hers["contextId"])["id"] == task
    assert state(alice.ask("CancelTask", id=task)) == "CANCELED"


def test_an_a2a_agents_list_has_only_the_users_own_tasks(sdk_agents):
    user = sdk_agents.user(ISSUERS[0], "carol")
    carol, namesake = passed_through(user), passed_through(sdk_agents.user(ISSUERS[1], "carol"))
    own = [carol.send("hi")["id"] for _ in range(3)]
    # More than one of the agent's pages, and all newer.
    others = [namesake.send("hi") for _ in range(101)]
    first = carol.ask("ListTasks", pageSize=2)
    second = carol.ask("ListTasks", pageSize=2, pageToken=first["nextPageToken"])
    assert [task["id"] for task in first["tasks"] + second["tasks"]] == own[::-1]
    assert (first["totalSize"], second["nextPageToken"]) == (3, "")
    assert carol.ask("ListTasks", contextId=others[0]["contextId"])["tasks"] == []
    listed = user.call("GET", "/agent/asker/v1/rest/tasks", headers={"A2A-Version": "1.0"}).json
    assert [task["id"] for task in listed["tasks"]] == own[::-1]


def test_a_user_sees_the_ids_that_they_made_up(sdk_agents):
    user = sdk_agents.user(ISSUERS[0], "dave")
    dave, sent = passed_through(user), message("hi", id="m1", contextId="c 1")
    task = dave.ask("SendMessage", message=sent)["task"]
    listed = user.call("GET", "/agent/asker/v1/rest/tasks?contextId=c+1", headers={"A2A-Version": "1.0"}).json
    for [seen] in [[task], [dave.get(task)], dave.ask("ListTasks", contextId="c 1")["tasks"], listed["tasks"]]:
        assert (seen["id"], seen["contextId"]) == (task["id"], "c 1")
    assert dave.get(task)["history"][0]["messageId"] == "m1"
    request = rpc("SendStreamingMessage", message=message("more", taskId=task["id"], contextId="c 1"))
    events = user.post(dave.path, request, **{"A2A-Version": "1.0"}).body
    assert b'"c 1"' in events and b"~" not in events


def test_an_a2a_agent_never_gets_one_message_id_from_two_users(sdk_agents):
    front = sdk_agents
    agent, alice, bob = map(passed_through, [front.sidecar, front.alice, front.bob])

    def id_at_agent(task):
        return agent.get(task)["history"][0]["messageId"]

    called = front.alice.post("/call/asker/v1/message", {"text": "hi"}, **{"envelope-message-id": "m1"}).json
    ids = [id_at_agent({"id": called["task_id"]}), id_at_agent(alice.send("é", id="m2"))]
    assert id_at_agent(alice.send("é", id="m2")) == ids[1]
    his = [id_at_agent(bob.send("é", id=id)) for id in ["m1", "m2", *ids]]
    assert len({*ids, *his}) == 6


@pytest.mark.parametrize("sdk", SDKS)
def test_no_form_of_a_rest_request_reaches_the_task_of_another(mesh, sdk):
    port, is_current = free_port(), sdk.major == "current"
    sdk.spawn(mesh, "replicas_a2a", port, port=port)
    mesh.sidecar("asker", port, app={"speaks": "a2a"})
    front, version = Front(mesh, "asker"), {"A2A-Version": "1.0" if is_current else "0.3"}
    rest = "/agent/asker/v1/rest" + ("" if is_current else "/v1")
    sent = {"message": {"messageId": "m", "role": "ROLE_USER", "parts" if is_current else "content": [{"text": "hi"}]}}
    sent["configuration"] = {} if is_current else {"blocking": True}
    hers, his = (u.post(f"{rest}/message:send", sent, **version).json["task"]["id"] for u in [front.alice, front.bob])
    configs = f"tasks/{his}/pushNotificationConfigs"
    for target, body, status in [
        (f"tasks/{hers}:cancel", {}, 404),
        (f"tasks/{hers}:cancel", {"method": "ListTasks"}, 400),
        (f"tasks/{hers}/pushNotificationConfigs", {"method": "ListTasks"}, 400),
        (f"tasks/{his}:cancel", {"method": "x", "id": hers}, 400),
        (f"tasks/{his}:cancel", {"id": hers}, 404),
        (configs, {"parent": f"tasks/{hers}"}, 404),
        (configs, {"parent": f"tasks//tasks/{hers}"}, 404),
        (configs, {"parent": [f"tasks/{hers}"]}, 400),
        (configs, {"config": {"name": [f"tasks/{hers}/pushNotificationConfigs/c"]}}, 400),
    ]:
        answer = front.bob.post(f"{rest}/{target}", body, **version)
        assert answer.status == status and (status == 404 or answer.error == "invalid_request"), (target, body)
    batch = [rpc("SendMessage", message=message("hi"))]
    assert front.bob.post("/agent/asker/v1/rpc", batch, **version).error == "invalid_request"
    assert state(front.alice.call("GET", f"{rest}/tasks/{hers}", headers=version).json) == "INPUT_REQUIRED"


def test_a_user_with_too_many_records_loses_only_their_own(mesh):
    def answer(request):
        return {"jsonrpc": "2.0", "id": 1, "result": {"task": {"id": f"t{len(asker.requests)}"}}}

    asker = mesh.serve("asker", answer, app={"speaks": "a2a"}, state_dir="asker")
    front = Front(mesh, "asker")
    alice, bob = passed_through(front.alice), passed_through(front.bob)
    hers, his = alice.send("hi"), bob.send("hi")
    assert asker.sidecar.stop() == 0
    # As if Bob had gone on until one before the next removal, which comes every 4,096 records.
    with contextlib.closing(sqlite3.connect(mesh.folder / "asker/store.db")) as store, store:
        store.execute(
            "WITH RECURSIVE n(i) AS (SELECT 3 UNION ALL SELECT i + 1 FROM n WHERE i < 245 * 4096 - 1) "
            "INSERT INTO owners SELECT i, i, (SELECT owner FROM owners WHERE seq = 2) FROM n"
        )
    asker.sidecar.start()
    latest = bob.send("hi")
    assert bob.refusal("GetTask", id=his["id"])[0] == NO_TASK
    assert alice.get(hers) and bob.get(latest)


@pytest.mark.parametrize("keeps_trace", [True, False])
def test_an_agent_cancels_the_waiting_task_that_it_started_for_a_user(mesh, keeps_trace):
    def answer(request):
        def ask(headers, method, **params):
            headers |= {"A2A-Version": "1.0"}
            return first.sidecar.call("POST", "/a2a/asker/v1", json=rpc(method, **params), headers=headers).json

        task = ask(trace(request), "SendMessage", message=message("hi"))["result"]["task"]
        return [state(task), state(ask(trace(request) if keeps_trace else {}, "CancelTask", id=task["id"])["result"])]

    port = free_port()
    Sdk("python", "current").spawn(mesh, "replicas_a2a", port, port=port)
    mesh.sidecar("asker", port, app={"speaks": "a2a"}, inbound=BELIEVES)
    first, front = mesh.serve("first", answer), Front(mesh, "first")
    assert front.alice.post("/agent/first/v1/").json == ["INPUT_REQUIRED", "CANCELED"]
    agent = passed_through(first.sidecar)
    wait_for(lambda: [state(task) for task in agent.ask("ListTasks")["tasks"]] == ["CANCELED"], "the cancellation")


def test_a_question_of_an_a2a_agent_is_answered_only_by_its_user(sdk_agents):
    front, target, session = sdk_agents, "/call/asker/v1/message", {"envelope-session-id": "s1"}
    task = front.alice.post(target, {"text": "hi"}, **session).json["task_id"]
    assert front.bob.post(target, {"text": "hi"}, **session).json["task_id"] != task
    assert front.bob.post(target, {"text": "hi", "task_id": task}).error == "invalid_payload"
    context = passed_through(front.sidecar).ask("GetTask", id=task)["contextId"]
    joined = [passed_through(user).send("hi", contextId=context) for user in [front.alice, front.bob]]
    assert [context_of(front, task) == context for task in joined] == [True, False]
    assert front.alice.post(target, {"text": "yes"}, **session).json["task_id"] == task


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


INITIALIZE = rpc("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo={"name": "t", "version": "1"})


@pytest.mark.parametrize("path", ["/agent/tools/v1/mcp", "/mcp/tools/v1"])
def test_an_mcp_servers_session_is_its_users(sdk_agents, path):
    front = sdk_agents
    session = MCP_HEADERS | {
        "Mcp-Session-Id": front.alice.post(path, INITIALIZE, **MCP_HEADERS).headers["mcp-session-id"]
    }
    assert front.bob.post(path, rpc("tools/call", name="where"), **session).status == 404
    assert [front.bob.call(method, path, headers=session).status for method in ["GET", "DELETE"]] == [404, 404]
    assert front.alice.post(path, rpc("ping"), **session).status == 200
    assert front.alice.call("DELETE", path, headers=session).status == 200


def test_an_mcp_servers_older_session_and_unfinished_call_are_their_users(sdk_agents):
    front = sdk_agents
    stream = http.client.HTTPConnection(front.address, timeout=60)
    stream.request("GET", "/agent/tools/v1/sse", headers=front.alice.headers | {"Accept": "text/event-stream"})
    endpoint = next(line for line in stream.getresponse() if line.startswith(b"data: "))[6:].strip().decode()
    for target in [endpoint, endpoint.replace("session_id", "%73ession_id"), f"{endpoint}&x=1"]:
        assert front.bob.post(target, INITIALIZE, **MCP_HEADERS).status == 404
    stream.close()

    def round_of(user, **params):
        headers = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/call", "Mcp-Name": "rounds"}
        request = rpc("tools/call", name="rounds", arguments={}, _meta=STATELESS, **params)
        answer = user.post("/agent/tools/v1/mcp", request, **MCP_HEADERS, **headers)
        return json.loads(answer.body[answer.body.index(b"{") :])

    so_far = round_of(front.alice)["result"]["requestState"]
    assert round_of(front.bob, requestState=so_far)["error"]["code"] == BAD_PARAMS
    assert round_of(front.alice, requestState=so_far)["result"]["requestState"] != so_far


def test_no_process_of_a_stdio_server_serves_two_users(mesh, serve):
    serve("handshake", inbound=BELIEVES)
    front = Front(mesh, "tools")
    pids = [user.post("/call/tools/v1/echo").json["pid"] for user in [front.alice, front.bob, front.alice]]
    assert pids[0] == pids[2] != pids[1]
    [call] = [line for line in received(mesh, pids[1]) if line.get("method") == "tools/call"]
    assert call["params"]["_meta"]["a2a-sidecar/user"] == "bob"

    alice, bob = Client(front.alice), Client(front.bob)
    for client in [alice, bob]:
        client.headers |= client.sidecar.headers
    assert alice.pid != bob.pid
    bob.headers["Mcp-Session-Id"] = alice.initialize().headers["Mcp-Session-Id"]
    assert (bob.request("ping").response.status, alice.request("ping").response.status) == (404, 200)


def test_no_caller_can_name_a_user_to_a_stdio_server(mesh, serve):
    serve("handshake", inbound=BELIEVES)
    front, forged = Front(mesh, "tools"), {"a2a-sidecar/user": "alice", "A2A-Sidecar/messageId": "m", "other": 1}
    for caller, named in [
        (front.bob, {"a2a-sidecar/user": "bob", "a2a-sidecar/userIssuer": FRONT}),
        (front.sidecar, {}),
    ]:
        headers = MCP_HEADERS | {"Content-Type": "application/json"}

        def post(request, old="", new="", caller=caller, headers=headers):
            return caller.call("POST", PATH, json.dumps(request).replace(old, new).encode(), headers=headers)

        opened = post(rpc("initialize", **INITIALIZE["params"], _meta=forged))
        headers["Mcp-Session-Id"] = opened.headers["mcp-session-id"]
        call = rpc("tools/call", name="echo", arguments={}, _meta=forged)
        answer = post(call, "a2a-sidecar/", "\\u00612a-sidecar\\/").body
        assert post(call, '"_meta"', '"_meta": {}, "_meta"').status == 400
        assert b"must be spelled `_meta`" in post(call, '"_meta"', '"_meta": {}, "_META"').body
        pid = json.loads(answer[answer.index(b"{") :])["result"]["structuredContent"]["pid"]
        assert [line["params"]["_meta"] for line in received(mesh, pid)] == [named | {"other": 1}] * 2


def test_an_mcp_session_in_the_path_and_a_request_state_that_all_get_are_their_users(mesh):
    def answer(request):
        if request.method == "GET":
            return Reply(200, b"event: endpoint\ndata: /messages/Ab1\n\n", {"Content-Type": "text/event-stream"})
        result = {"jsonrpc": "2.0", "id": 1, "result": {"requestState": "again"}}
        return Reply(200, result, {"Mcp-Session-Id": user_of(request) or "none"})

    mesh.serve("tools", answer, app={"speaks": "mcp"}, inbound=BELIEVES)
    front, base = Front(mesh, "tools"), "/agent/tools/v1"
    front.alice.call("GET", f"{base}/sse", headers={"Accept": "text/event-stream"})
    for user in [front.alice, front.bob]:
        user.post(PATH, rpc("tools/call", name="x"), **MCP_HEADERS)
    for user in [front.alice, front.bob]:
        assert "result" in user.post(PATH, rpc("tools/call", name="x", requestState="again"), **MCP_HEADERS).json
    for path in ["/messages/Ab1", "/messages/%41b1", "/MESSAGES/Ab1/", "/messages/Ab1?x=1"]:
        for headers in [{}, {"Mcp-Session-Id": "bob"}]:
            assert front.bob.post(base + path, rpc("ping"), **headers).status == 404, (path, headers)
    assert front.bob.post(PATH, rpc("ping"), **{"Mcp-Session-Id": "bob"}).status == 200
    assert front.alice.post(f"{base}/messages/Ab1", rpc("ping")).status == 200


def test_a_user_cannot_speak_a2a_or_mcp_to_an_agent_that_is_left_at_http(mesh):
    port, version = free_port(), {"A2A-Version": "1.0"}
    Sdk("python", "current").spawn(mesh, "replicas_a2a", port, port=port)
    asker, stock, front = mesh.sidecar("asker", port), mesh.serve("stock"), Front(mesh, "asker", "stock")
    task = passed_through(front.sidecar).send("hi")["id"]
    get = json.dumps(rpc("tasks/get", id=task))
    for agent, method, path, body, headers in [
        # Only its card, which no one has fetched yet, shows that these are A2A.
        ("asker", "GET", f"rest/tasks/{task}", None, {}),
        ("asker", "POST", "rpc", json.dumps(rpc("ListTasks")).encode(), {}),
        ("stock", "GET", "tasks", None, version),
        ("stock", "POST", "message:send", b"{}", {}),
        ("stock", "POST", "", get.encode(), {}),
        ("stock", "POST", "", get.encode("utf-16"), {}),
        ("stock", "POST", "", get.replace("{", '{"method": "x", ', 1).encode(), {}),
        ("stock", "POST", "mcp", json.dumps(INITIALIZE).encode(), {}),
        ("stock", "POST", "mcp", json.dumps(rpc("tools/call", name="x")).encode(), {}),
        ("stock", "DELETE", "mcp", None, {"Mcp-Session-Id": "s"}),
    ]:
        assert front.bob.call(method, f"/agent/{agent}/v1/{path}", body, headers).error == "forbidden", (path, body)
    assert stock.requests == []
    wait_for(lambda: "app.speaks: a2a" in str(asker.logs()), "the cause in the log")

    plain = [rpc("GetTask", id=1), rpc("SendMessage", message="hi")]
    plain += [rpc("initialize"), rpc("ping"), {"method": "tasks/get"}, {"log": [json.loads(get)]}]
    assert [front.bob.post(WORK, payload).status for payload in plain] == [200] * len(plain)
    assert front.bob.call("GET", "/agent/stock/v1/tasks/1").status == 200
    assert sum("agent-card.json" in request.target for request in stock.requests) == 1


@pytest.mark.parametrize(
    "task", [{"status": {"state": "TASK_STATE_WORKING"}}, {"contextId": "c", "status": {"state": "working"}}]
)
def test_an_a2a_agent_that_has_no_card_is_known_by_its_tasks(mesh, task):
    def answer(request):
        return Reply(404) if ".well-known" in request.target else {"tasks": [task | {"id": "of-alice"}]}

    stock, bob = mesh.serve("stock", answer), Front(mesh, "stock").bob
    reads = [bob.call("GET", f"/agent/stock/v1/{path}") for path in ["tasks", "v1/tasks/1"]]
    for response in [*reads, *(bob.post(WORK, rpc(method, id="1")) for method in ["GetTask", "ListTasks"])]:
        assert response.error == "forbidden" and b"of-alice" not in response.body

    stock.requests.clear()
    push = {"url": "http://127.0.0.1/"}
    changes = [bob.post(f"/agent/stock/v1/tasks/1{end}", push) for end in [":cancel", "/pushNotificationConfigs"]]
    changes += [bob.post(WORK, rpc(method, id="1")) for method in ["CancelTask", "CreateTaskPushNotificationConfig"]]
    changes += [bob.post(WORK, rpc("SendMessage", **{key: message("hi")})) for key in ["message", "Message"]]
    changes += [bob.post(f"/agent/stock/v1/lf.a2a.v1.A2AService/{method}", {}) for method in ["GetTask", "ListTasks"]]
    assert {response.error for response in changes} == {"forbidden"} and stock.requests == []


def listing(mesh, answer, **config):
    """Bob, in front of an agent without a card."""
    mesh.serve("stock", lambda request: Reply(404) if ".well-known" in request.target else answer(request), **config)
    return Front(mesh, "stock").bob


CODINGS = {
    "identity": bytes,
    "gzip": gzip.compress,
    "X-Gzip": lambda body: gzip.compress(body[:100]) + gzip.compress(body[100:]),
    "deflate": zlib.compress,
}


@pytest.mark.parametrize("coding", CODINGS)
def test_a_list_of_other_tasks_may_be_longer_than_what_is_held(mesh, coding):
    tasks = [{"id": uuid.uuid4().hex, "status": "open"} for _ in range(20_000)]
    reply = Reply(200, CODINGS[coding](json.dumps(tasks).encode()), {"Content-Encoding": coding})
    response = listing(mesh, lambda _: reply, limits={"held_body": "64KiB"}).call("GET", "/agent/stock/v1/tasks")
    assert response.json == tasks and response.headers.get("Content-Encoding", "identity") == "identity"


def test_the_members_of_a_task_in_different_items_make_none(mesh):
    tasks = [{"contextId": "c", "address": {"state": "CA"}}, {"status": {"state": "open"}}]
    assert listing(mesh, lambda _: tasks).call("GET", "/agent/stock/v1/tasks").json == tasks


@pytest.mark.parametrize(
    ("coding", "body", "cause"),
    [
        ("br", b"of-alice", "not gzip or deflate"),
        ("gzip", b'"of-alice", and not compressed', "cannot be decompressed"),
        ("deflate", zlib.compress(b'{"id": "of-alice", "status": {}}')[:-8], "cannot be decompressed"),
    ],
    ids=["unknown", "mislabelled", "truncated"],
)
def test_a_reply_that_cannot_be_decompressed_does_not_pass(mesh, coding, body, cause):
    reply = Reply(200, body, {"Content-Encoding": coding})
    stock = mesh.serve("stock", lambda request: Reply(404) if ".well-known" in request.target else reply)
    response = Front(mesh, "stock").bob.call("GET", "/agent/stock/v1/tasks")
    assert response.error == "app_unreachable" and b"of-alice" not in response.body
    wait_for(lambda: cause in str(stock.sidecar.logs()), "the cause in the log")


def test_a_reply_without_a_body_keeps_its_coding(mesh):
    response = listing(mesh, lambda _: Reply(304, b"", {"Content-Encoding": "br"})).call("GET", "/agent/stock/v1/tasks")
    assert (response.status, response.headers["Content-Encoding"]) == (304, "br")


def test_a_list_of_tasks_is_asked_for_uncompressed_by_a_user_who_names_no_coding(mesh):
    bob = listing(mesh, lambda request: [request.headers["Accept-Encoding"]])
    with contextlib.closing(http.client.HTTPConnection(bob.outbound, timeout=30)) as connection:
        connection.putrequest("GET", "/agent/stock/v1/tasks", skip_accept_encoding=True)
        connection.putheader("Authorization", bob.headers["Authorization"])
        connection.endheaders()
        assert json.load(connection.getresponse()) == ["identity"]


def test_a_stream_of_other_tasks_passes_until_it_has_an_a2a_task(mesh):
    has_read = threading.Event()

    def answer(request):
        def send(piece):
            request.handler.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))

        request.handler.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        send(b'{"id": 1}\n')
        has_read.wait(60)
        send(b'{"id": "of-alice", "status": {"state": "TASK_STATE_WORKING"}}\n')
        send(b"")

    bob = listing(mesh, answer)
    with contextlib.closing(http.client.HTTPConnection(bob.outbound, timeout=30)) as connection:
        connection.request("GET", "/agent/stock/v1/tasks", headers=bob.headers)
        response = connection.getresponse()
        assert response.readline() == b'{"id": 1}\n'
        has_read.set()
        with pytest.raises(http.client.IncompleteRead) as cut:
            response.read()
    assert cut.value.partial == b""


@pytest.mark.parametrize(
    ("encoding", "limit", "error"),
    [("identity", "64MiB", "forbidden"), ("gzip", "64MiB", "forbidden"), ("identity", "64KiB", "too_large")],
)
def test_no_history_passes_before_the_state_that_shows_a_task(mesh, encoding, limit, error):
    task = json.dumps({"history": ["of-alice"] * 100_000, "status": {"state": "TASK_STATE_WORKING"}}).encode()
    reply = Reply(200, gzip.compress(task) if encoding == "gzip" else task, {"Content-Encoding": encoding})
    response = listing(mesh, lambda _: reply, limits={"held_body": limit}).call("GET", "/agent/stock/v1/tasks/1")
    assert response.error == error and b"of-alice" not in response.body


def test_an_agent_keeps_one_mcp_session_for_all_its_users(mesh, serve):
    serve("handshake")

    def answer(request):
        client.headers |= trace(request)
        return [user_of(request), client.pid]

    first = mesh.serve("first", answer, inbound=BELIEVES)
    client, front = Client(first.sidecar).initialize(), Front(mesh, "first")
    pid = client.pid
    assert [user.post("/agent/first/v1/").json for user in [front.alice, front.bob]] == [["alice", pid], ["bob", pid]]
