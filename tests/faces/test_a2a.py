"""What `/a2a/NAME/VERSION` makes of a message, and of the agent's reply."""

import base64
import json
import threading

import pytest
from faces.a2a_caller import A2aCaller, message, remark, result, state
from harness import Mesh, Reply, wait_for

SCHEMAS = {
    "add": {"type": "object", "properties": dict.fromkeys("ab", {"type": "integer"}), "required": ["a", "b"]},
    "greet": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
}
PNG = b"\x89PNG\r\n\x1a\n\xff"


class Stock:
    def __init__(self, mesh):
        self.go_on = threading.Semaphore(0)
        self.agent = mesh.agent(self.answer)
        actions = {"echo": {}, "reply": {}, "stream": {}, "secret": {"allow": ["agent://hr"]}}
        for name, schema in SCHEMAS.items():
            (mesh.folder / f"{name}.json").write_text(json.dumps(schema))
            actions[name] = {"schema": f"{name}.json", "description": f"Can {name}"}
        self.sidecar = mesh.sidecar("stock", self.agent, actions=actions, description="Knows the warehouse")

    def answer(self, request):
        if request.target == "/reply":
            asked = request.json
            return Reply(asked.get("status", 200), asked["body"].encode("latin-1"), asked["headers"])
        if request.target != "/stream":
            return request.json
        request.handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")
        for event in request.json["events"]:
            assert self.go_on.acquire(timeout=60)
            request.handler.wfile.write(event.encode())
        return None


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with Mesh(tmp_path_factory.mktemp("a2a")) as mesh:
        yield mesh, Stock(mesh), A2aCaller(mesh.sidecar("orders"))


@pytest.fixture
def stock(world):
    world[1].agent.requests.clear()
    return world[1]


@pytest.fixture
def caller(world):
    return world[2]


def test_the_card_has_the_skills_that_the_caller_may_call(caller):
    card = caller.card()
    assert (card["name"], card["version"], card["description"]) == ("stock", "v1", "Knows the warehouse")
    assert {each["url"] for each in card["supportedInterfaces"]} == {card["url"], f"{caller.sidecar.url}/a2a/stock/v1"}
    skills = {skill["id"]: skill for skill in card["skills"]}
    assert list(skills) == ["add", "echo", "greet", "reply", "stream"]
    assert json.loads(skills["add"]["description"].split("JSON Schema: ")[1]) == SCHEMAS["add"]
    example = message([]) | json.loads(skills["add"]["examples"][0])
    assert result(caller.ask("SendMessage", message=example)["task"]) == [{"data": {"a": 1, "b": 1}}]


def test_the_card_is_found_without_a_version_and_can_be_cached(caller):
    path = "/a2a/stock/.well-known/agent-card.json"
    first = caller.sidecar.call("GET", path)
    assert first.json == caller.card()
    assert caller.sidecar.call("GET", path, headers={"If-None-Match": first.headers["etag"]}).status == 304
    assert A2aCaller(caller.sidecar, "stock/any").card()["url"].endswith("/a2a/stock/any")


@pytest.mark.parametrize(
    "skill, content, payload",
    [
        ("add", [{"text": "please"}, {"data": {"a": 2.0, "b": 3}}, {"data": {}}], '{"a":2,"b":3}'),
        ("add", '{"a": 2, "b": 3}', '{"a":2,"b":3}'),
        ("greet", "Zoë", '{"name":"Zoë"}'),
        ("echo", [{"text": "one"}, {"text": "two"}], '{"text":"one\\ntwo"}'),
        ("echo", {"snake_case": [0.1, None]}, '{"snake_case":[0.1,null]}'),
    ],
)
def test_a_message_becomes_the_payload(caller, stock, skill, content, payload):
    task = caller.send(content, skill)
    [request] = stock.agent.requests
    assert (request.target, request.body.decode()) == (f"/{skill}", payload)
    assert (request.headers["envelope-message-id"], request.headers["envelope-session-id"]) == (
        task["id"],
        task["contextId"],
    )
    assert result(task) == [{"data": json.loads(payload)}]


@pytest.mark.parametrize(
    "body, headers, part",
    [
        (b"[1]", {"Content-Type": "application/json"}, {"data": [1]}),
        (b'"hi"', {"Content-Type": "application/json"}, {"text": "hi"}),
        (b"[1]", {"Content-Type": "text/plain"}, {"text": "[1]"}),
        (PNG, {"Content-Type": "image/png"}, {"raw": base64.b64encode(PNG).decode(), "mediaType": "image/png"}),
        (
            b"a,b",
            {"Content-Type": "text/csv; charset=utf-8", "Content-Disposition": 'attachment; filename="a b.csv"'},
            {"raw": "YSxi", "mediaType": "text/csv", "filename": "a b.csv"},
        ),
    ],
)
def test_a_reply_becomes_a_part(caller, body, headers, part):
    assert result(caller.send({"body": body.decode("latin-1"), "headers": headers}, "reply")) == [part]


@pytest.mark.parametrize("status", [404, 500, 503])
def test_an_agents_error_fails_the_task_with_its_text(caller, stock, status):
    asked = {"status": status, "body": '{"detail": "no such product"}', "headers": {}}
    task = caller.send(asked, "reply")
    assert (state(task), task["metadata"]["replyStatus"], len(stock.agent.requests)) == ("FAILED", status, 1)
    assert f"answered {status}" in remark(task) and "no such product" in remark(task)
    assert "artifacts" not in task and "fate" not in task["metadata"]


def test_a_message_that_fits_no_skill_is_asked_about(caller, stock):
    task = caller.send("Zoë")
    assert state(task) == "INPUT_REQUIRED" and "- greet: Can greet" in remark(task) and "secret" not in remark(task)
    assert 'no skill "secret"' in remark(caller.send({}, "secret"))
    assert stock.agent.requests == []
    done = caller.send("greet", taskId=task["id"])
    assert (done["id"], done["contextId"]) == (task["id"], task["contextId"])
    assert result(done) == [{"data": {"name": "Zoë"}}]
    assert [each["parts"] for each in done["history"]] == [[{"text": "Zoë"}], [{"text": "greet"}]]
    assert len(caller.ask("GetTask", id=task["id"], historyLength=1)["history"]) == 1


def test_a_skills_name_runs_the_latest_payload_or_asks_for_it(caller):
    task = caller.send({"amount": 1000})
    caller.send({"amount": 10}, "ehco", taskId=task["id"])
    assert result(caller.send("echo", taskId=task["id"])) == [{"data": {"amount": 10}}]
    task = caller.send("first")
    caller.send("second", taskId=task["id"])
    assert state(caller.send("echo", taskId=task["id"])) == "INPUT_REQUIRED"
    assert result(caller.send("third", taskId=task["id"])) == [{"data": {"text": "third"}}]


def test_a_task_can_shrink(caller, stock):
    task, url = caller.send("which?"), f"http://127.0.0.1:{stock.agent.port}/echo"
    for token in ["x" * 5000, "x"]:
        caller.ask("CreateTaskPushNotificationConfig", taskId=task["id"], id="p", url=url, token=token)
    [config] = caller.ask("ListTaskPushNotificationConfigs", taskId=task["id"])["configs"]
    assert config == caller.ask("GetTaskPushNotificationConfig", taskId=task["id"], id="p")
    assert config["token"] == "x"
    wait_for(lambda: len(stock.agent.requests) == 2, "the notifications")


def test_a_reply_of_null_is_no_artifact(caller):
    task = caller.send({"body": "null", "headers": {"Content-Type": "application/json"}}, "reply")
    assert (state(task), "artifacts" in task) == ("COMPLETED", False)


def test_text_that_cannot_fill_the_payload_is_asked_about(caller):
    task = caller.send("two and three", "add")
    assert state(task) == "INPUT_REQUIRED" and '"required":["a","b"]' in remark(task)
    assert caller.refusal("SendMessage", message=message({}, taskId=task["id"], contextId="other"))[0] == -32602
    answer = message({"a": 2, "b": 3}, taskId=task["id"])
    assert result(caller.ask("SendMessage", message=answer)["task"]) == [{"data": {"a": 2, "b": 3}}]
    assert state(caller.ask("SendMessage", message=answer)["task"]) == "COMPLETED"
    assert caller.refusal("SendMessage", message=message({"a": 1, "b": 1}, taskId=task["id"]))[0] == -32004


@pytest.mark.parametrize(
    "method, params, code, cause",
    [
        ("SendMessage", {"message": message({"a": "x", "b": 1}, "add")}, -32602, "/a"),
        ("SendMessage", {"message": message([], "add")}, -32602, "`message.parts`"),
        ("SendMessage", {"message": message("x", "echo", messageId="")}, -32602, "`message.messageId`"),
        ("SendMessage", {"message": message("x", "echo", id="x" * 300)}, -32602, "limits.id"),
        ("SendMessage", {"message": message([{"raw": "AA=="}, {"data": {}}], "echo")}, -32005, "part 0 is a file"),
        ("SendMessage", {"message": message("x", taskId="nope")}, -32001, 'no task "nope"'),
        ("GetTask", {"id": "nope"}, -32001, 'no task "nope"'),
        ("GetTask", {"id": "nope", "historyLength": -1}, -32602, "`historyLength`"),
        ("ListTasks", {"pageToken": "x"}, -32602, "`pageToken`"),
        ("ListTasks", {"status": "DONE"}, -32602, "`status`"),
        ("GetExtendedAgentCard", {}, -32004, "public card"),
        ("Dance", {}, -32601, '"Dance"'),
    ],
)
def test_a_bad_request_gets_its_error_with_the_cause(caller, stock, method, params, code, cause):
    got, text = caller.refusal(method, **params)
    assert (got, cause in text, stock.agent.requests) == (code, True, []), text


def test_errors_come_in_the_form_of_the_binding_and_the_version(caller):
    call = caller.sidecar.call
    current = call("GET", "/a2a/stock/v1/tasks/nope")
    assert (current.status, current.json["error"]["details"][0]["reason"]) == (404, "TASK_NOT_FOUND")
    assert call("GET", "/a2a/stock/v1/v1/tasks/nope").json["code"] == -32001
    assert call("POST", "/a2a/stock/v1", b"{").json["error"]["code"] == -32700
    assert call("POST", "/a2a/stock/v1", json=[]).json["error"]["code"] == -32600
    future = call("GET", "/a2a/stock/v1/tasks", headers={"A2A-Version": "2.0"})
    assert future.json["error"]["details"][0]["reason"] == "VERSION_NOT_SUPPORTED"
    assert "/a2a/NAME/VERSION" in call("GET", "/a2a/stock").json["detail"]


def test_a_repeated_message_gets_the_first_task(caller, stock):
    first = caller.send({"x": 1, "y": 2}, "echo", id="once")
    assert caller.send({"y": 2, "x": 1}, "echo", id="once") == first
    legacy = {"messageId": "once", "role": "user", "parts": [{"kind": "data", "data": {"x": 1, "y": 2}}]}
    again = caller.ask("message/send", message=legacy, metadata={"skill": "echo"})
    assert (again["id"], again["kind"], again["status"]["state"]) == (first["id"], "task", "completed")
    code, text = caller.refusal("SendMessage", message=message({"x": 3}, "echo", id="once"))
    assert (code, "other content" in text, len(stock.agent.requests)) == (-32602, True, 1)


def test_a_task_is_seen_only_by_its_caller_and_at_its_agent(world, caller):
    task = caller.send({}, "echo", id="mine")
    other = A2aCaller(world[0].sidecar("billing"))
    for stranger in [other, A2aCaller(caller.sidecar, "billing/v1")]:
        for method in ["GetTask", "CancelTask", "SubscribeToTask"]:
            assert stranger.refusal(method, id=task["id"])[0] == -32001
        assert stranger.ask("ListTasks")["tasks"] == []
    theirs = other.send({"own": 1}, "echo", id="mine")
    assert (result(theirs), theirs["id"] != task["id"]) == ([{"data": {"own": 1}}], True)


def test_a_list_is_filtered_and_paged_with_the_newest_first(caller):
    made = [caller.send({"n": n}, "echo", contextId="listed") for n in range(5)]
    waiting = caller.send("what?", contextId="listed")
    pages, token = [], ""
    while not pages or token:
        pages.append(caller.ask("ListTasks", contextId="listed", pageSize=3, pageToken=token))
        token = pages[-1]["nextPageToken"]
    assert [(len(page["tasks"]), page["totalSize"]) for page in pages] == [(3, 6), (3, 6)]
    listed = [task for page in pages for task in page["tasks"]]
    assert [task["id"] for task in listed] == [task["id"] for task in reversed([*made, waiting])]
    assert not any("artifacts" in task for task in listed)
    query = f"contextId=listed&includeArtifacts=true&statusTimestampAfter={made[4]['status']['timestamp']}"
    found = caller.sidecar.call("GET", f"/a2a/stock/v1/tasks?{query}&status=TASK_STATE_COMPLETED").json
    assert found["tasks"] == [made[4]]


EVENTS = ["data: 12\n\n", ': note\nevent: usage\ndata: {"tokens": 3}\n\n', "data: the\ndata: end\n\n"]
PARTS = [{"text": "12"}, {"data": {"tokens": 3}, "metadata": {"event": "usage"}}, {"text": "the\nend"}]


def test_an_agents_events_become_updates_as_they_come(caller, stock):
    events = caller.stream("SendStreamingMessage", message=message({"events": EVENTS}, "stream"))
    _, task = next(events)
    assert state(task) == "WORKING"
    for number, part in enumerate(PARTS):
        stock.go_on.release()
        name, update = next(events)
        assert (name, update["artifact"]["parts"], update["append"]) == ("artifactUpdate", [part], number > 0)
    [(name, last)] = events
    assert (name, state(last), last["taskId"]) == ("statusUpdate", "COMPLETED", task["id"])
    assert result(caller.get(task)) == PARTS


def test_a_late_subscriber_gets_the_rest_and_then_the_whole_result(caller, stock):
    early = caller.stream("SendStreamingMessage", message=message({"events": EVENTS}, "stream"))
    _, task = next(early)
    stock.go_on.release()
    next(early)
    early.close()
    late = caller.stream("SubscribeToTask", id=task["id"])
    assert next(late)[0] == "task"
    stock.go_on.release(2)
    *updates, (_, last) = late
    assert [(each["artifact"]["parts"], each["append"], each["lastChunk"]) for _, each in updates] == [
        (PARTS[1:2], False, False),
        (PARTS[2:], True, False),
        (PARTS, False, True),
    ]
    assert state(last) == "COMPLETED"
    assert caller.refusal("SubscribeToTask", id=task["id"])[0] == -32004


def test_cancelling_ends_the_call_at_the_agent(caller, stock):
    running = caller.start({"events": EVENTS[:1]}, "stream")
    queued = caller.start({}, "echo", contextId=running["contextId"])
    request = wait_for(lambda: stock.agent.requests)[0]
    for task in [queued, running]:
        caller.ask("CancelTask", id=task["id"])
    assert request.handler.connection.recv(1) == b""
    stock.go_on.release()
    ends = [caller.end_of(task) for task in [queued, running]]
    assert [(state(end), end["metadata"].get("fate")) for end in ends] == [("CANCELED", None), ("CANCELED", "unknown")]
    assert len(stock.agent.requests) == 1
    assert caller.refusal("CancelTask", id=caller.send({}, "echo")["id"])[0] == -32002
    assert state(caller.ask("CancelTask", id=caller.send("what?")["id"])) == "CANCELED"
