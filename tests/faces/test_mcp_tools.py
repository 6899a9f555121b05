"""Skills as MCP tools: their names, schemas and results, and how the list follows the mesh."""

import base64
import json
import re
import signal
import threading

import pytest
from faces.mcp_wire import STATELESS, Client, messages, text
from harness import Mesh, Reply, wait_for

HANDSHAKE = "2025-11-25"
PNG = b"\x89PNG\r\n\x1a\n\xff"
ODD_NAMES = ["repos/get", "repos.get", "x" * 70 + "1", "x" * 70 + "2", "größe"]
SCHEMAS = {
    "order": {"type": "object", "properties": {"quantity": {"type": "integer"}}, "required": ["quantity"]},
    "receipt": {
        "type": "object",
        "properties": {"at": {"type": "string", "format": "date-time"}, "format": {"type": "string"}},
        "required": ["at"],
    },
    "numbers": {"type": "array", "items": {"$ref": "#/$defs/n"}, "$defs": {"n": {"type": "number"}}},
}
REPLIES = {
    "list": Reply(body=[1, 2]),
    "lines": Reply(body=b'{\r\n "a": 1\n}', headers={"Content-Type": "application/json"}),
    "text": Reply(body="né".encode(), headers={"Content-Type": "text/plain"}),
    "image": Reply(body=PNG, headers={"Content-Type": "image/png"}),
    "audio": Reply(body=b"RIFF", headers={"Content-Type": "audio/wav"}),
    "file": Reply(body=PNG, headers={"Content-Type": "application/pdf"}),
    "nothing": Reply(204),
    "refusal": Reply(409, {"detail": "only 3 are left"}),
    "events": Reply(body=b"data: one\n\ndata: two\n\n", headers={"Content-Type": "text/event-stream"}),
}


def actions(*names):
    return {name: {"http": f"POST /{number}"} for number, name in enumerate(names)}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    def answer(request):
        wanted = isinstance(payload := json.loads(request.body or "{}"), dict) and payload.get("reply")
        return REPLIES[wanted] if wanted else {"path": request.target, "got": payload}

    with Mesh(tmp_path_factory.mktemp("mesh")) as mesh:
        for name, schema in SCHEMAS.items():
            (mesh.folder / f"{name}.json").write_text(json.dumps(schema))
        agent = mesh.agent(answer)
        declared = {
            "count": {"http": "GET /count", "description": "How many are left"},
            "get": {"http": "POST /get"},
            "reserve": {"http": "POST /reserve", "schema": {"payload": "order.json", "reply": "receipt.json"}},
            "sum": {"http": "PUT /sum", "schema": "numbers.json"},
            "wipe": {"http": "POST /wipe", "allow": ["agent://admin"]},
        }
        mesh.sidecar("stock", agent, actions=declared)
        mesh.sidecar("odd", agent, actions=actions(*ODD_NAMES))
        mesh.sidecar("a" * 63, agent, actions=actions("get"))
        agent.caller = mesh.sidecar("caller")
        agent.client = Client(agent.caller)
        wait_for(lambda: len(agent.client.tools()) == 10)
        yield agent


def test_tools_have_their_schemas_and_hints(agent):
    tools = Client(agent.caller, "/mcp/stock/v1").tools()
    hints = {name: list(tool["annotations"].values()) for name, tool in tools.items()}
    assert hints == {"count": [True, True], "get": [False, False], "reserve": [False, False], "sum": [False, True]}
    assert (tools["count"]["description"], tools["reserve"]["inputSchema"]) == ("How many are left", SCHEMAS["order"])
    assert tools["get"]["description"] == "A skill of agent://stock/v1"
    assert tools["reserve"]["outputSchema"]["properties"] == {"at": {"type": "string"}, "format": {"type": "string"}}


def test_a_tool_that_the_caller_may_not_call_does_not_exist_for_it(agent):
    error = agent.client.ask("tools/call", name="stock__wipe")["error"]
    assert error["code"] == -32602 and "there is no tool" in error["message"]
    assert "/wipe" not in [request.target for request in agent.requests]


@pytest.mark.parametrize("name", ["stock__reserv", "stok__reserve", "stock_reserve"])
def test_a_misspelt_tool_is_told_the_right_name(agent, name):
    assert "`stock__reserve`" in agent.client.ask("tools/call", name=name)["error"]["message"]


@pytest.mark.parametrize(("path", "count"), [("/mcp", 6), ("/mcp/odd/v1", 5)])
def test_any_skill_gets_a_name_that_model_apis_take(agent, path, count):
    client = Client(agent.caller, path)
    names = [name for name in client.tools() if not name.startswith("stock__")]
    assert len(names) == count and all(re.fullmatch("[A-Za-z0-9_-]{1,64}", name) for name in names)
    assert {client.call(name)["structuredContent"]["path"] for name in names} == {f"/{n}" for n in range(5)}


def test_a_payload_that_is_no_object_is_one_argument(agent):
    schema = agent.client.tools()["stock__sum"]["inputSchema"]
    assert (schema["type"], schema["required"], schema["$defs"]) == ("object", ["payload"], {"n": {"type": "number"}})
    assert agent.client.call("stock__sum", payload=[1, 2])["structuredContent"]["got"] == [1, 2]
    assert "`payload` is required" in text(agent.client.call("stock__sum", numbers=[1]))


@pytest.mark.parametrize(("arguments", "words"), [({}, "required"), ({"quantity": "two"}, "integer")])
def test_a_bad_argument_is_named_in_a_result(agent, arguments, words):
    result = agent.client.call("stock__reserve", **arguments)
    assert result["isError"] and "quantity" in text(result) and words in text(result)
    assert result["_meta"]["a2a-sidecar/error"]["code"] == "invalid_payload"


@pytest.mark.parametrize(
    ("reply", "block"),
    [
        ("text", {"type": "text", "text": "né"}),
        ("image", {"type": "image", "mimeType": "image/png", "data": base64.b64encode(PNG).decode()}),
        ("audio", {"type": "audio", "mimeType": "audio/wav", "data": base64.b64encode(b"RIFF").decode()}),
        ("nothing", {"type": "text", "text": "The agent answered 204 No Content."}),
        ("events", {"type": "text", "text": "one\ntwo"}),
    ],
)
def test_a_reply_becomes_content(agent, reply, block):
    result = agent.client.call("stock__get", reply=reply)
    assert result["content"] == [block] and not result.get("isError")


def test_a_file_is_an_embedded_resource(agent):
    resource = agent.client.call("stock__get", reply="file")["content"][0]["resource"]
    assert (resource["mimeType"], base64.b64decode(resource["blob"])) == ("application/pdf", PNG)


def test_only_an_object_is_structured_for_an_older_client(agent):
    old = Client(agent.caller, version=HANDSHAKE).call("stock__get", reply="list")
    assert old == {"content": [{"type": "text", "text": "[1, 2]"}]}
    assert agent.client.call("stock__get", reply="list")["structuredContent"] == [1, 2]


def test_a_reply_of_several_lines_fits_in_an_event(agent):
    client = Client(agent.caller, version="2025-03-26")
    call = client.message("tools/call", name="stock__get", arguments={"reply": "lines"})
    assert [reply["result"]["structuredContent"] for reply in messages(client.http("POST", [call]))] == [{"a": 1}]


def test_the_agents_own_error_is_shown_as_the_agents(agent):
    result = agent.client.call("stock__get", reply="refusal")
    assert result["isError"] and text(result) == 'The agent answered 409 Conflict: {"detail": "only 3 are left"}'
    assert "a2a-sidecar/error" not in result["_meta"]


def test_a_reply_that_breaks_its_schema_still_reaches_the_model(mesh):
    (mesh.folder / "receipt.json").write_text(json.dumps(SCHEMAS["receipt"]))
    responses = {"200": {"description": "", "content": {"application/json": {"schema": SCHEMAS["receipt"]}}}}
    paths = {"/buy": {"post": {"operationId": "buy", "responses": responses}}}
    (mesh.folder / "api.json").write_text(json.dumps({"openapi": "3.1.0", "paths": paths}))
    mesh.sidecar("shop", mesh.agent(lambda request: {"id": 7}), app={"openapi": "api.json"})
    result = Client(mesh.sidecar("caller")).call("shop__buy")
    assert result["isError"] and "The tool has run" in text(result) and '{"id": 7}' in text(result)


def test_a_composed_schema_keeps_its_arguments(mesh):
    schemas = {
        "parts": {"properties": {"a": {}}, "allOf": [{"properties": {"b": {}}, "required": ["b"]}]},
        "either": {"properties": {"a": {}, "b": {}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        "list": {"anyOf": [{"$ref": "#/$defs/list"}, {"type": "null"}], "$defs": {"list": {"type": "array"}}},
    }
    for name, schema in schemas.items():
        (mesh.folder / f"{name}.json").write_text(json.dumps(schema))
    mesh.sidecar("x", mesh.agent(), actions={name: {"schema": f"{name}.json"} for name in schemas})
    listed = {name: tool["inputSchema"] for name, tool in Client(mesh.sidecar("caller"), "/mcp/x/v1").tools().items()}
    assert listed["parts"] == schemas["parts"] | {"type": "object"}
    assert listed["either"] == {"properties": {"a": {}, "b": {}}, "type": "object"}
    assert listed["list"]["required"] == ["payload"]


def test_a_clients_credential_goes_only_to_the_one_agent_that_it_is_for(agent):
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    headers = {"Authorization": "Bearer secret", "X-Api-Key": "key", "envelope-session-id": "s1"}
    seen = []
    for path, name in [("/mcp", "stock__get"), ("/mcp/stock/v1", "get")]:
        Client(agent.caller, path, HANDSHAKE, headers).ask("tools/call", name=name, _meta={"traceparent": trace})
        got = agent.requests[-1].headers
        seen.append([got[name] for name in [*headers, "mcp-session-id"]])
        assert got["traceparent"][:36] == trace[:36]
    assert seen == [[None, None, "s1", None], ["Bearer secret", "key", "s1", None]]


def test_an_agents_events_are_progress_as_they_come(mesh):
    may_end = threading.Event()

    def answer(request):
        request.handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: one\n\n")
        may_end.wait(60)
        request.handler.wfile.write(b"data: two\n\n")

    mesh.sidecar("writer", mesh.agent(answer), actions=actions("write"))
    stream = messages(
        Client(mesh.sidecar("caller")).open("tools/call", name="writer__write", _meta={"progressToken": 7})
    )
    assert next(stream)["params"] == {"progressToken": 7, "progress": 1, "message": "one"}
    may_end.set()
    assert (next(stream)["params"]["progress"], text(next(stream)["result"]), list(stream)) == (2, "one\ntwo", [])


@pytest.mark.parametrize("version", [HANDSHAKE, STATELESS])
def test_a_listener_is_told_as_the_mesh_changes(mesh, version):
    client = Client(mesh.sidecar("caller"), version=version)
    assert client.tools() == {}
    changes = client.listen()

    def becomes(*names):
        for change in changes:
            assert change["method"] == "notifications/tools/list_changed"
            if list(client.tools()) == list(names):
                return True

    stock = mesh.sidecar("stock", mesh.agent(), actions=actions("count"))
    assert becomes("stock__count")
    stock.reload(actions=actions("count", "reserve"))
    assert becomes("stock__count", "stock__reserve")
    stock.stop()
    assert becomes()


def test_a_change_before_the_stream_opens_is_not_missed(mesh):
    stock = mesh.sidecar("stock", mesh.agent(), actions=actions("count"))
    caller = mesh.sidecar("caller")
    client = Client(caller, "/mcp/stock/v1", HANDSHAKE)
    assert list(client.tools()) == ["count"]
    stock.reload(actions=actions("reserve"))
    wait_for(lambda: "reserve" in Client(caller, "/mcp/stock/v1").tools())
    assert next(client.listen())["method"] == "notifications/tools/list_changed"


def test_an_agent_that_is_frozen_or_down_does_not_hold_up_the_others(mesh):
    agents = {name: mesh.agent() for name in ["down", "frozen", "well"]}
    sidecars = {name: mesh.sidecar(name, agent, actions=actions("run")) for name, agent in agents.items()}
    agents["down"].stop()
    sidecars["frozen"].process.send_signal(signal.SIGSTOP)
    client = Client(mesh.sidecar("caller", outbound={"default": {"timeouts": {"total": "2s"}}}))
    wait_for(lambda: list(client.tools()) == ["down__run", "well__run"])
    assert not client.call("well__run").get("isError")
    assert client.call("down__run")["_meta"]["a2a-sidecar/error"]["delivered"] == "no"
    changes = client.listen()
    sidecars["frozen"].process.send_signal(signal.SIGCONT)
    assert next(changes) and "frozen__run" in client.tools()


def test_the_mesh_has_the_version_that_gets_the_calls(mesh):
    for version in ["v1", "v2"]:
        agent = mesh.agent(lambda request, version=version: {"by": version})
        mesh.sidecar(f"stock/{version}", agent, actions=actions("count", f"only_{version}"))
    client = Client(mesh.sidecar("caller", outbound={"agent://stock": {"split": {"v1": 0, "v2": 1}}}))
    wait_for(lambda: list(client.tools()) == ["stock__count", "stock__only_v2"])
    assert client.call("stock__count")["structuredContent"] == {"by": "v2"}


def test_a_large_mesh_is_two_tools(mesh):
    (mesh.folder / "order.json").write_text(json.dumps(SCHEMAS["order"]))
    reserve = {"reserve": {"http": "POST /reserve", "schema": "order.json", "description": "Sets goods aside"}}
    mesh.sidecar("stock", mesh.agent(), actions=reserve, description="The warehouse")
    big = mesh.sidecar("big", mesh.agent(), actions=actions(*(f"op{n}" for n in range(99))))
    client = Client(mesh.sidecar("caller"))
    wait_for(lambda: len(client.tools()) == 100)
    changes = client.listen()
    big.reload(actions=actions(*(f"op{n}" for n in range(100))))
    assert next(changes) and list(client.tools()) == ["search_tools", "call_tool"]
    assert len(Client(client.sidecar, "/mcp/big/v1").tools()) == 100

    def search(**arguments):
        return client.call("search_tools", **arguments)["structuredContent"]

    [found] = search(query="set aside goods")["tools"]
    assert (found["name"], found["inputSchema"]) == ("stock__reserve", SCHEMAS["order"])
    assert (len(search(query="big", limit=7)["tools"]), search(query="big")["matches"]) == (7, 100)
    assert search(query="")["agents"][1] == {"name": "stock", "description": "The warehouse", "tools": 1}
    result = client.call("call_tool", name="stock__reserve", arguments={"quantity": 1})
    assert result["structuredContent"] == {"ok": True}
    for tool, arguments, words in [
        ("call_tool", {"name": "stock__reserv"}, "`stock__reserve`"),
        ("call_tool", {"name": "stock__reserve", "arguments": {}}, "quantity"),
        ("call_tool", {"name": "stock__reserve", "quantity": 1}, "in `arguments`"),
        ("search_tools", {"q": "goods"}, "`query`"),
        ("search_tools", {"query": "goods", "limit": 0}, "1 to 50"),
    ]:
        result = client.call(tool, **arguments)
        assert result["isError"] and words in text(result)


def test_a_reply_is_held_only_to_the_schema_that_the_client_is_shown(mesh):
    schema = {"type": "object", "properties": {"id": {"type": "string", "pattern": "^P"}}}
    get = {"operationId": "get", "responses": {"200": {"content": {"application/json": {"schema": schema}}}}}
    (mesh.folder / "api.json").write_text(json.dumps({"openapi": "3.1.0", "paths": {"/": {"get": get}}}))
    agent = mesh.agent(lambda request: {"id": "other"})
    mesh.sidecar("stock", agent, app={"openapi": "api.json"})
    client = Client(mesh.sidecar("caller"), "/mcp/stock/v1")
    assert client.call("get")["structuredContent"] == {"id": "other"}
    agent.answer = lambda request: {"id": 7}
    assert "not as its output schema says" in text(client.call("get"))
