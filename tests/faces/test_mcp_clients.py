"""The official SDKs as clients of every kind of agent, over HTTP and stdio; and what gets through of an MCP agent."""

import json
import subprocess
import sys

import pytest
from faces.mcp_wire import STATELESS, Client, messages, text
from harness import BINARY, ROOT, Mesh, Reply, free_port, program, wait_for
from harness.sdks import SDKS, Sdk

APPS = ROOT / "tests/faces/apps"
HANDSHAKE = "2025-11-25"
RULES = {
    **dict.fromkeys(["tools/call", "prompts/get", "resources/read"], {"allow": ["*"]}),
    **{name: {"allow": ["agent://boss"]} for name in ["prompts/get:layoffs", "resources/read:note://hr"]},
}


def start(mesh, file, *arguments):
    port = free_port()
    mesh.spawn(sys.executable, file, port, *arguments, port=port)
    return port


def run(sdk, mesh, *sessions):
    return sdk.run(mesh, "face_client", json.dumps(sessions))


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A mesh with an agent of each kind, in Python."""

    def change(request):
        if request.json["header"]["action"] == "grow":
            mesh.clerk.reload(actions=mesh.clerk.config["actions"] | {f"new{len(clerk.requests)}": {}})
        return {"header": {"status": "success"}, "payload": {"filed": request.json["payload"]}}

    with Mesh(tmp_path_factory.mktemp("mesh")) as mesh:
        clerk = mesh.agent(change)
        mesh.clerk = mesh.sidecar("clerk", clerk, app={"speaks": "envelope"}, actions={"file": {}, "grow": {}})
        mesh.sidecar("shop", start(mesh, APPS / "shop.py"), app={"openapi": "/openapi.json"})
        mesh.sidecar("shouter", start(mesh, ROOT / "examples/a2a/agent.py", free_port()), app={"speaks": "a2a"})
        studio = start(mesh, APPS / "studio.py")
        mesh.sidecar("studio", studio, app={"speaks": "mcp", "rpc_path": "/rpc"}, actions=RULES)
        mesh.caller = mesh.sidecar("caller")
        wait_for(
            lambda: {"clerk__file", "shop__order", "shouter__shout", "studio__add"} <= set(Client(mesh.caller).tools())
        )
        yield mesh


@pytest.mark.parametrize("sdk", SDKS)
def test_a_client_uses_every_kind_of_agent(world, sdk):
    steps = [
        ["tools"],
        ["call", "shop__order", {"product": "tea", "quantity": 2}],
        ["call", "shop__order", {"product": "tea", "quantity": "two"}],
        ["call", "shop__order", {"product": "tea", "quantity": 9}],
        ["call", "shop__products", {}],
        ["call", "shop__logo", {}],
        ["call", "clerk__file", {"n": 1}],
        ["call", "shouter__shout", {"text": "hi"}],
        ["call", "studio__add", {"a": 1, "b": 2}],
        ["call", "studio__draw", {}],
        ["prompts"],
        ["prompt", "studio__greeting"],
        ["resources"],
        ["read", "mesh://studio/note://lunch"],
        ["call", "shop__ordr", {}],
        ["change", "clerk__grow"],
    ]
    own_steps = [["tools"], ["call", "add", {"a": 1, "b": 2}], ["call", "draw", {}], ["read", "note://lunch"]]
    *whole_mesh, over_http, over_stdio, [one] = run(
        sdk,
        world,
        [f"{world.caller.url}/mcp", steps],
        [[BINARY, "mcp"], steps],
        [f"{world.caller.url}/mcp/studio/v1", own_steps],
        [[BINARY, "mcp", "studio"], own_steps],
        [f"{world.caller.url}/mcp/shop/any", [["call", "order", {"product": "tea", "quantity": 1}]]],
    )
    for results in whole_mesh:
        tools, order, bad, refused, products, logo, filed, shout, total, drawn, *rest = results
        prompts, prompt, resources, read, misspelt, is_told = rest
        [tool] = [tool for tool in tools if tool["name"] == "shop__order"]
        assert "Orders a product" in tool["description"] and tool["outputSchema"]["required"]
        assert order["structuredContent"] == {"product": "tea", "quantity": 2, "at": "2026-01-01T00:00:00"}
        assert bad["isError"] and "quantity" in text(bad) and "integer" in text(bad)
        assert refused["isError"] and "only 3 are left" in text(refused)
        assert json.loads(text(products)) == ["tea"]
        assert logo["content"] == [{"type": "image", "data": "iVBORw==", "mimeType": "image/png"}]
        assert filed["structuredContent"] == {"filed": {"n": 1}}
        assert [shout["structuredContent"][key] for key in ["state", "text"]] == ["completed", "HI"]
        assert total["structuredContent"] == {"result": 3}
        assert (drawn["content"][0], drawn["structuredContent"]) == (logo["content"][0], {"layers": 2})
        assert drawn["content"][1]["uri"] == read[0]["uri"] == "mesh://studio/note://lunch"
        assert drawn["progress"][:1] == [[1, 2, "layer 1"]]
        assert ([prompt["name"] for prompt in prompts], prompt[0]["content"]["text"]) == (["studio__greeting"], "hello")
        assert ([resource["uri"] for resource in resources], read[0]["text"]) == ([read[0]["uri"]], "soup")
        assert "`shop__order`" in misspelt["raised"] and is_told is True
    for tools, total, drawn, read in [over_http, over_stdio]:
        assert ({tool["name"] for tool in tools}, text(total)) == ({"add", "draw", "hang"}, "3")
        assert (drawn["content"][1]["uri"], read[0]["text"]) == ("note://lunch", "soup")
    assert one["structuredContent"]["quantity"] == 1


@pytest.mark.servers
@pytest.mark.parametrize("language", ["python", "node"])
def test_a_client_uses_agents_in_typescript(mesh, language):
    node, ports = Sdk("node", "current"), [free_port(), free_port()]
    for name, port in zip(["a2a", "mcp"], ports, strict=True):
        node.spawn(mesh, f"replicas_{name}", port, port=port)
        mesh.sidecar(name, port, app={"speaks": name})
    everything = [program("node"), ROOT / "target/node-previous/node_modules/.bin/mcp-server-everything"]
    mesh.sidecar("everything", arguments=["--stdio", "--", *everything])
    caller = mesh.sidecar("caller")
    wait_for(lambda: {"a2a__message", "mcp__where", "everything__echo"} <= set(Client(caller).tools()))
    wait_for(lambda: Client(caller).ask("prompts/list")["result"]["prompts"])
    steps = [
        ["tools"],
        ["call", "a2a__message", {"text": "hi"}],
        ["call", "mcp__where", {}],
        ["call", "everything__get-tiny-image", {}],
        ["prompt", "everything__simple-prompt"],
    ]
    [[_, asked, where, image, prompt]] = run(Sdk(language, "current"), mesh, [f"{caller.url}/mcp", steps])
    assert [asked["structuredContent"][key] for key in ["state", "text"]] == ["input_required", str(ports[0])]
    assert text(where) == str(ports[1])
    assert "image" in [block["type"] for block in image["content"]] and prompt[0]["role"] == "user"


@pytest.mark.parametrize(("version", "is_durable"), [(HANDSHAKE, "false"), (HANDSHAKE, "true"), (STATELESS, "false")])
def test_an_a2a_agents_question_is_answered_by_the_next_call(world, version, is_durable):
    client = Client(world.caller, version=version, headers={"envelope-requires-ack": is_durable})
    asked = client.call("shouter__shout", text=" ")["structuredContent"]
    handle = {"task_id": asked["task_id"]} if version == STATELESS else {}
    answer = client.call("shouter__message", text="now", **handle)["structuredContent"]
    assert (asked["state"], answer["text"], answer["task_id"]) == ("input_required", "NOW", asked["task_id"])


def test_every_step_of_an_mcp_agents_progress_comes_before_its_result(world):
    *steps, reply = messages(Client(world.caller).open("tools/call", name="studio__draw", _meta={"progressToken": "p"}))
    expected = [{"progressToken": "p", "progress": n, "total": 2, "message": f"layer {n}"} for n in [1, 2]]
    assert [step["params"] for step in steps] == expected and reply["result"]["isError"] is False


@pytest.mark.parametrize(("given", "status"), [("2", 200), ("=?base64?Mg==?=", 200), ("3", 400), (None, 400)])
def test_an_argument_must_agree_with_its_header(world, given, status):
    arguments = {"a": 1, "b": 2}
    response = Client(world.caller).open("tools/call", {"mcp-param-b": given}, name="studio__add", arguments=arguments)
    assert response.status == status


@pytest.mark.parametrize(("version", "missing"), [(HANDSHAKE, -32002), (STATELESS, -32602)])
def test_templates_completions_and_rules_hold_for_the_whole_mesh(world, version, missing):
    client = Client(world.caller, version=version)
    [template] = client.ask("resources/templates/list")["result"]["resourceTemplates"]
    reference = {"type": "ref/resource", "uri": template["uriTemplate"]}
    completed = client.ask("completion/complete", ref=reference, argument={"name": "day", "value": "fri"})
    [day] = completed["result"]["completion"]["values"]
    read = client.ask("resources/read", uri=template["uriTemplate"].format(day=day))
    assert read["result"]["contents"][0]["text"] == "fish on friday"
    assert "forbidden" in client.ask("resources/read", uri="mesh://studio/note://hr")["error"]["message"]
    assert "forbidden" in client.ask("prompts/get", name="studio__layoffs")["error"]["message"]
    for uri in ["note://lunch", "mesh://shop/note://lunch", "mesh://studio/note://dinner"]:
        assert client.ask("resources/read", uri=uri)["error"]["code"] == missing


def test_a_server_of_the_oldest_transport_serves_the_newest_client(mesh):
    mesh.sidecar("studio", start(mesh, APPS / "studio.py", "sse"), app={"speaks": "mcp"})
    client = Client(mesh.sidecar("caller"), "/mcp/studio/v1")
    assert client.call("draw")["content"][1]["uri"] == "note://lunch"
    assert client.ask("resources/read", uri="note://lunch")["result"]["contents"][0]["text"] == "soup"


@pytest.mark.servers
def test_a_client_with_no_handshake_uses_a_server_that_needs_one(mesh):
    port = free_port()
    Sdk("node", "previous").spawn(mesh, "replicas_mcp", port, port=port)
    mesh.sidecar("old", port, app={"speaks": "mcp"})
    assert text(Client(mesh.sidecar("caller"), "/mcp/old/v1").call("where")) == str(port)


def test_a_client_with_a_handshake_uses_a_server_that_has_none(mesh):
    results = {
        "server/discover": {"supportedVersions": [STATELESS], "capabilities": {"tools": {}}},
        "tools/list": {"tools": [{"name": "hello", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": "hi"}]},
    }

    def answer(request):
        reply = {"jsonrpc": "2.0", "id": request.json["id"]}
        if request.headers["mcp-protocol-version"] != STATELESS:
            return Reply(400, reply | {"error": {"code": -32022, "message": "Unsupported protocol version"}})
        return reply | {"result": results[request.json["method"]] | {"resultType": "complete"}}

    mesh.sidecar("new", mesh.agent(answer), app={"speaks": "mcp"})
    assert text(Client(mesh.sidecar("caller"), "/mcp/new/v1", HANDSHAKE).call("hello")) == "hi"


class Stdio:
    def __init__(self, mesh, *arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([BINARY, "mcp", *arguments], env=mesh.env, cwd=mesh.folder, **pipes)

    def __enter__(self):
        self.ask("initialize", protocolVersion=HANDSHAKE, capabilities={}, clientInfo={"name": "t", "version": "1"})
        self.send(method="notifications/initialized")
        return self

    def __exit__(self, *_):
        try:
            self.rest = self.process.communicate(timeout=60)[0]
        finally:
            self.process.kill()

    def send(self, **message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=self.process.stdin, flush=True)

    def ask(self, method, **params):
        self.send(id=method, method=method, params=params)
        return next(message for message in map(json.loads, self.process.stdout) if "id" in message)


@pytest.mark.parametrize(("arguments", "tool"), [([], "studio__hang"), (["studio"], "hang")])
def test_a_call_is_cancelled_over_stdio(world, tmp_path, arguments, tool):
    marker = tmp_path / "marker"
    with Stdio(world, *arguments) as server:
        server.send(id=7, method="tools/call", params={"name": tool, "arguments": {"marker": str(marker)}})
        wait_for(marker.exists)
        server.send(method="notifications/cancelled", params={"requestId": 7})
        wait_for(lambda: marker.read_text() == "cancelled")
        assert server.ask("ping")["result"] == {}
    assert (server.process.returncode, '"id"' in server.rest) == (0, False)


def test_the_assistant_has_a_name_that_rules_know(world):
    for arguments, count in [([], 1), (["--agent", "boss"], 2)]:
        with Stdio(world, *arguments) as server:
            assert len(server.ask("prompts/list")["result"]["prompts"]) == count


def test_stdio_outlives_a_restart_of_its_agent(mesh):
    port = free_port()
    studio = mesh.spawn(sys.executable, APPS / "studio.py", port, port=port)
    mesh.sidecar("studio", port, app={"speaks": "mcp", "rpc_path": "/rpc"})
    with Stdio(mesh, "studio") as server:
        studio.kill()
        studio.wait()
        mesh.spawn(sys.executable, APPS / "studio.py", port, port=port)
        assert json.loads(server.process.stdout.readline())["method"] == "notifications/tools/list_changed"
        assert text(server.ask("tools/call", name="add", arguments={"a": 1, "b": 2})["result"]) == "3"


def test_stdio_may_start_before_its_agent(mesh):
    with Stdio(mesh, "stock") as server:
        assert server.ask("tools/list")["result"]["tools"] == []
        mesh.sidecar("stock", mesh.agent(), actions={"count": {}})
        assert json.loads(server.process.stdout.readline())["method"] == "notifications/tools/list_changed"
        assert [tool["name"] for tool in server.ask("tools/list")["result"]["tools"]] == ["count"]


def test_a_request_that_outlasts_the_input_is_told_so(world, tmp_path):
    params = {"name": "studio__hang", "arguments": {"marker": str(tmp_path / "marker")}}
    done = world.cli("mcp", input=json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}))
    assert "may have run" in json.loads(done.stdout)["error"]["message"]


def test_piped_lines_are_all_answered_whatever_else_is_among_them(world):
    params = {"name": "clerk__file", "arguments": {"n": 1}}
    call = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    lines = f"\ufeff{call}\r\n\r\nnot JSON\n{'x' * 5000}\n{call.replace('1', '2')}"
    done = world.cli("mcp", "--set", "{limits: {held_body: 4KiB}}", input=lines)
    replies = [json.loads(line) for line in done.stdout.splitlines()]
    results = {reply["id"]: reply["result"]["structuredContent"]["filed"]["n"] for reply in replies if reply["id"]}
    errors = sorted(reply["error"]["message"] for reply in replies if not reply["id"])
    assert (done.returncode, results, len(errors)) == (0, {1: 1, 2: 2}, 2)
    assert "no JSON-RPC" in errors[0] and "limits.held_body" in errors[1]
