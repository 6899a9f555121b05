"""MCP's own rules at `/mcp`, in each version: handshakes, sessions, headers, batches and cancellation."""

import json
import select
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from faces.mcp_wire import STATELESS, VERSIONS, Client, messages, text
from harness import Mesh, wait_for

HANDSHAKE = "2025-11-25"
ACTIONS = {name: {"http": f"POST /{name}"} for name in ["echo", "hang"]}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    def answer(request):
        if request.target == "/echo":
            return request.json
        # Readable once the sidecar has closed the connection.
        agent.hanging.set()
        if select.select([request.handler.connection], [], [], 60)[0]:
            agent.hung_up.set()

    with Mesh(tmp_path_factory.mktemp("mesh")) as mesh:
        agent = mesh.agent(answer)
        agent.hanging, agent.hung_up = threading.Event(), threading.Event()
        mesh.sidecar("stock", agent, actions=ACTIONS, description="Knows the warehouse")
        agent.caller = mesh.sidecar("caller")
        wait_for(Client(agent.caller).tools)
        yield agent


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(("path", "prefix"), [("/mcp", "stock__"), ("/mcp/stock/v1", ""), ("/mcp/stock/any/", "")])
def test_each_version_lists_and_calls(agent, version, path, prefix):
    client = Client(agent.caller, path, version)
    assert version == STATELESS or client.server["protocolVersion"] == version
    assert list(client.tools()) == [f"{prefix}echo", f"{prefix}hang"]
    result = client.call(f"{prefix}echo", n=1)
    assert result["structuredContent"] == json.loads(text(result)) == {"n": 1}
    assert result.get("resultType") == ("complete" if version == STATELESS else None)


def test_discovery_describes_the_agent(agent):
    result = Client(agent.caller, "/mcp/stock/v1").ask("server/discover")["result"]
    assert set(VERSIONS) <= set(result["supportedVersions"])
    assert (result["instructions"], result["cacheScope"]) == ("Knows the warehouse", "private")
    assert "prompts" not in result["capabilities"]


def test_an_unknown_version_is_offered_the_last_with_a_handshake(agent):
    assert Client(agent.caller, version="2031-01-01").server["protocolVersion"] == HANDSHAKE


@pytest.mark.parametrize(
    ("method", "params", "headers", "status", "code"),
    [
        ("tools/list", {}, {"mcp-method": None}, 400, -32020),
        ("tools/list", {}, {"mcp-method": "ping"}, 400, -32020),
        ("tools/list", {}, {"mcp-protocol-version": HANDSHAKE}, 400, -32020),
        ("tools/call", {"name": "stock__hang"}, {"mcp-name": "stock__echo"}, 400, -32020),
        ("tools/list", {"_meta": {"io.modelcontextprotocol/clientCapabilities": None}}, {}, 400, -32602),
        (
            "tools/list",
            {"_meta": {"io.modelcontextprotocol/protocolVersion": "2031-01-01"}},
            {"mcp-protocol-version": "2031-01-01"},
            400,
            -32022,
        ),
        ("ping", {}, {}, 404, -32601),
        ("tools/list", {"cursor": "x"}, {}, 200, -32602),
        ("tools/call", {}, {}, 200, -32602),
        ("tools/call", {"name": "stock__echo", "arguments": [1]}, {}, 200, -32602),
    ],
)
def test_a_bad_request_gets_the_error_of_the_specification(agent, method, params, headers, status, code):
    before = len(agent.requests)
    response = Client(agent.caller).open(method, headers, **params)
    [reply] = messages(response)
    assert (response.status, reply["error"]["code"], reply["id"]) == (status, code, 1)
    assert len(agent.requests) == before


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"", -32700),
        (b'{"jsonrpc": "2.0", "id": 1, "met', -32700),
        (b"7", -32600),
        (b"[]", -32600),
        (b'{"id": 1, "method": "ping"}', -32600),
        (b'{"jsonrpc": "2.0", "id": null, "method": "ping"}', -32600),
        (b'{"jsonrpc": "2.0", "id": 1, "method": "ping", "params": 3}', -32600),
    ],
)
def test_what_is_no_message_is_refused(agent, body, code):
    response = Client(agent.caller, version=HANDSHAKE).http("POST", body)
    assert (response.status, json.load(response)["error"]["code"]) == (400, code)


def test_a_request_needs_no_handshake_and_may_have_a_byte_order_mark(agent):
    request = {"jsonrpc": "2.0", "id": "a", "method": "tools/call", "params": {"name": "stock__echo"}}
    response = agent.caller.call("POST", "/mcp", json.dumps(request, indent=1).encode("utf-8-sig"))
    assert (response.json["id"], response.json["result"]["structuredContent"]) == ("a", {})


def test_a_batch_gets_a_response_for_each_request(agent):
    client = Client(agent.caller, version=VERSIONS[0])
    calls = [client.message("tools/call", id=n, name="stock__echo", arguments={"n": n}) for n in range(1, 41)]
    notification = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    replies = messages(client.http("POST", [notification, *calls]))
    assert {reply["id"]: reply["result"]["structuredContent"]["n"] for reply in replies} == {n: n for n in range(1, 41)}
    assert client.http("POST", [notification]).status == 202


def test_a_batch_cannot_hold_a_stream_open(agent):
    client = Client(agent.caller)
    listen = client.message("subscriptions/listen", notifications={})
    response = client.http("POST", [listen], {"mcp-method": "subscriptions/listen"})
    assert (response.status, json.load(response)["error"]["code"]) == (400, -32600)


def test_a_session_that_has_ended_or_never_was_is_not_found(agent):
    client = Client(agent.caller, version=HANDSHAKE)
    stream = client.listen()
    assert client.open("ping", {"mcp-session-id": "other"}).status == 404
    assert client.http("DELETE").status == 200
    assert (list(stream), client.open("ping").status, client.http("GET").status) == ([], 404, 404)


@pytest.mark.parametrize(
    ("verb", "path", "status", "words"),
    [
        ("GET", "/mcp", 405, "give its URL to an MCP client"),
        ("POST", "/mcp/stock", 400, "/mcp/NAME/VERSION"),
        ("POST", "/mcp/stok/v1", 502, "agent://stock"),
    ],
)
def test_a_wrong_request_says_what_is_right(agent, verb, path, status, words):
    response = agent.caller.call(verb, path)
    assert response.status == status and words in response.body.decode()


@pytest.mark.parametrize("path", ["/mcp", "/mcp/stock/v1", "/agent/stock/v1/mcp"])
@pytest.mark.parametrize("headers", [{"Origin": "https://example.com"}, {"Host": "example.com"}])
def test_a_web_page_gets_403(agent, path, headers):
    response = Client(agent.caller, path).open("tools/call", headers, name="stock__echo")
    assert response.status == 403 and "example.com" in text(json.load(response)["result"])


@pytest.mark.parametrize("version", [HANDSHAKE, STATELESS])
def test_a_cancelled_call_ends_at_the_agent(agent, version):
    agent.hanging.clear(), agent.hung_up.clear()
    client, other = Client(agent.caller, version=version), Client(agent.caller, version=HANDSHAKE)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(lambda: list(messages(client.open("tools/call", id="slow", name="stock__hang"))))
        assert agent.hanging.wait(30)
        # Another session's ids are its own.
        other.notify("notifications/cancelled", requestId="slow")
        assert other.call("stock__echo") and not agent.hung_up.is_set()
        if version == STATELESS:
            client.connection.sock.shutdown(2)
        else:
            assert client.notify("notifications/cancelled", requestId="slow").status == 202
            assert call.result(30) == []
        assert agent.hung_up.wait(30)


def test_a_session_outlives_a_restart_and_a_listener_does_not_delay_it(mesh):
    mesh.sidecar("stock", mesh.agent(), actions=ACTIONS)
    caller = mesh.sidecar("caller", drain="10m")
    client = Client(caller, version=HANDSHAKE)
    streams = [client.listen(), Client(caller).listen()]
    assert caller.stop() == 0 and [list(stream) for stream in streams] == [[], []]
    caller.start()
    assert client.call("stock__echo")["structuredContent"] == {"ok": True}
    assert next(client.listen())["method"] == "notifications/tools/list_changed"
