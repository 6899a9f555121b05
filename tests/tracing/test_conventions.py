"""Spans' attributes and status, by OpenTelemetry's semantic conventions."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from core.test_traces import PARENT, SPAN_ID
from harness import Reply, wait_for

SECRET = "s3cret"
ERROR, UNSET = "STATUS_CODE_ERROR", "STATUS_CODE_UNSET"
DURABLE = {"envelope-requires-ack": "true"}
both_paths = pytest.mark.parametrize("path", [{}, DURABLE], ids=["direct", "durable"])


class Pair:
    def __init__(self, mesh, collector, agent, **config):
        self.collector, self.count, telemetry = collector, 0, {"otlp": collector.url()}
        self.stock = mesh.sidecar("stock", agent, telemetry=telemetry, delivery={"max_attempts": 1}, **config)
        self.caller = mesh.sidecar("caller", telemetry=telemetry)

    def call(self, method, target, **options):
        self.caller.call(method, f"/agent/stock/v1{target}", **options)
        return self.spans()

    def spans(self):
        """The client's span of the last call, and the server's."""
        self.count += 2
        spans = sorted(self.collector.spans(self.count)[-2:], key=lambda span: span["Kind"])
        assert SECRET not in self.collector.process.log.read_text()
        return spans


@pytest.fixture
def pair(mesh, collector):
    def pair(answer, **config):
        return Pair(mesh, collector, answer if isinstance(answer, int) else mesh.agent(answer), **config)

    return pair


def has(span, wanted):
    """`None` stands for an attribute that is absent."""
    assert {key: span.get(key) for key in wanted} == wanted


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}


def result(value):
    return {"jsonrpc": "2.0", "id": 7, "result": value}


@both_paths
def test_http(pair, path):
    pair = pair(None, actions={"change": {"http": "PUT /orders/{id}"}})
    headers = path | {"Authorization": SECRET}
    sent, received = pair.call("PUT", f"/orders/{SECRET}?key={SECRET}&{SECRET}", json=[SECRET], headers=headers)
    both = {"http.request.method": "PUT", "server.address": "stock", "Status code": UNSET, "error.type": None}
    has(sent, both | {"url.full": "https://stock/orders/REDACTED?REDACTED", "rpc.system.name": None})
    has(received, both | {"url.scheme": "https", "url.path": "/orders/REDACTED", "url.query": "REDACTED"})
    has(received, {"http.route": "/orders/{id}", "Name": "receive change", "a2a.peer": "agent://caller/v1"})
    if not path:
        host, port = pair.stock.inbound.split(":")
        has(sent, {"network.peer.address": host, "network.peer.port": port, "server.port": port})


def test_an_unknown_http_method_is_other(pair):
    for span in pair(None).call("PURGE", "/cache"):
        has(span, {"http.request.method": "_OTHER", "http.request.method_original": "PURGE", "http.route": None})


def test_a_4xx_is_an_error_only_for_the_client(pair):
    actions = {"shut": {"http": "GET /403", "allow": []}, "open": {"http": "GET /{status}"}}
    pair = pair(lambda request: Reply(int(request.target[1:])), actions=actions)
    for status, code, server_fails in [(404, "agent_4xx", False), (403, "forbidden", False), (500, "agent_5xx", True)]:
        sent, received = pair.call("GET", f"/{status}")
        failed = {"a2a.error": code, "error.type": code, "Status code": ERROR}
        has(sent, failed | {"http.response.status_code": str(status)})
        has(received, failed if server_fails else failed | {"error.type": None, "Status code": UNSET})


def test_grpc(pair):
    def answer(request, context):
        return context.abort(grpc.StatusCode[request.decode()], SECRET) if request != b"OK" else b""

    service = grpc.method_handlers_generic_handler("shop.Stock", {"Get": grpc.unary_unary_rpc_method_handler(answer)})
    server = grpc.server(ThreadPoolExecutor(1), [service])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    pair = pair(port, app={"speaks": "grpc"})
    options = [("grpc.default_authority", "stock.agent"), ("grpc.enable_http_proxy", False)]
    with grpc.insecure_channel(pair.caller.outbound, options) as channel:
        for status, errors in [("OK", [0, 0]), ("NOT_FOUND", [1, 0]), ("INTERNAL", [1, 1])]:
            assert channel.unary_unary("/shop.Stock/Get").future(status.encode()).code().name == status
            for span, is_error in zip(pair.spans(), errors, strict=True):
                has(span, {"rpc.system.name": "grpc", "rpc.method": "shop.Stock/Get"})
                has(span, {"rpc.response.status_code": status, "error.type": status if is_error else None})
                assert span["Status code"] == (ERROR if is_error else UNSET)
    server.stop(0)


@both_paths
def test_mcp(pair, path):
    answers = {"tools/call": result({"isError": True, "content": [SECRET]}), "resources/read": result({})}
    refusal = {"jsonrpc": "2.0", "id": 7, "error": {"code": -32603, "message": SECRET}}
    pair = pair(lambda request: answers.get(request.json["method"], refusal), app={"speaks": "mcp"})
    headers = path | {"MCP-Protocol-Version": "2025-11-25", "Mcp-Session-Id": SECRET}
    each = {"mcp.protocol.version": "2025-11-25", "jsonrpc.request.id": "7", "network.transport": "tcp"}
    each["mcp.session.id"] = hashlib.sha256(SECRET.encode()).hexdigest()[:32]
    for request, named, outcome in [
        (
            rpc("tools/call", name="pay", arguments={"card": SECRET}),
            {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "pay"},
            {"error.type": "tool_error", "a2a.error": "agent_error"},
        ),
        (
            rpc("prompts/get", name="greet"),
            {"gen_ai.prompt.name": "greet", "gen_ai.operation.name": None},
            {"error.type": "-32603", "rpc.response.status_code": "-32603"},
        ),
        (
            rpc("resources/read", uri=f"postgres://ann:{SECRET}@db/{SECRET}"),
            {"mcp.resource.uri": "postgres://db/REDACTED"},
            {"error.type": None},
        ),
    ]:
        sent, received = pair.call("POST", "/mcp", json=request, headers=headers)
        for span in [sent, received]:
            has(span, each | named | {"mcp.method.name": request["method"]})
        for span in [received] if path else [sent, received]:
            has(span, outcome)


@both_paths
def test_a_skill_call_is_described_as_its_tool(pair, path):
    server = {"supportedVersions": ["2026-07-28"], "tools": [{"name": "pay"}], "isError": True}
    pair = pair(lambda request: result(server), app={"speaks": "mcp"})
    pair.caller.call("POST", "/call/stock/v1/pay", json={"card": SECRET}, headers=path)
    has(pair.spans()[1], {"gen_ai.tool.name": "pay", "mcp.method.name": "tools/call", "a2a.error": "agent_error"})


def test_an_mcp_error_that_is_the_callers_fault_fails_only_the_callers_span(pair):
    pair = pair(
        lambda request: {"jsonrpc": "2.0", "id": 7, "error": {"code": int(request.json["params"]["name"])}},
        app={"speaks": "mcp"},
    )
    for code in ["-32700", "-32600", "-32601", "-32602", "-32002"]:
        sent, received = pair.call("POST", "/mcp", json=rpc("prompts/get", name=code))
        has(sent, {"error.type": code, "Status code": ERROR})
        has(received, {"error.type": None, "Status code": UNSET, "rpc.response.status_code": code})


def test_an_mcp_span_is_linked_to_the_context_in_meta(pair, collector):
    pair = pair(lambda request: result({}), app={"speaks": "mcp"})
    pair.call("POST", "/mcp", json=rpc("tools/list", _meta={"traceparent": PARENT}))
    wait_for(lambda: collector.process.log.read_text().count(SPAN_ID) == 2, "both links")


def test_a_refused_tool_call_is_described(pair):
    pair = pair(None, app={"speaks": "mcp"}, actions={"tools/call:wipe": {"allow": []}})
    for span in pair.call("POST", "/mcp", json=rpc("tools/call", name="wipe")):
        has(span, {"gen_ai.tool.name": "wipe", "a2a.error": "forbidden"})


MESSAGE = {"message": {"messageId": "m1", "parts": [{"text": SECRET}]}, "tenant": "shop"}
TASK = {"id": "t1", "contextId": "c1", "status": {"state": "TASK_STATE_COMPLETED", "message": {"parts": [SECRET]}}}
OLDER_EVENTS = [
    {"kind": "task", "id": "t1", "contextId": "c1", "status": {"state": "working"}},
    {"kind": "status-update", "taskId": "t1", "contextId": "c1", "status": {"state": "completed"}, "final": True},
]
STREAM = "".join(f"data: {json.dumps(result(event))}\n\n" for event in OLDER_EVENTS).encode()


@both_paths
@pytest.mark.parametrize(
    "target, request_body, reply, method",
    [
        ("/", rpc("SendMessage", **MESSAGE), result({"task": TASK}), "SendMessage"),
        ("/message:send", MESSAGE, {"task": TASK}, "SendMessage"),
        (
            "/",
            rpc("message/stream", **MESSAGE),
            Reply(200, STREAM, {"Content-Type": "text/event-stream"}),
            "SendStreamingMessage",
        ),
    ],
    ids=["json-rpc", "rest", "older stream"],
)
def test_a2a(pair, path, target, request_body, reply, method):
    pair = pair(lambda request: reply, app={"speaks": "a2a"})
    sent, received = pair.call("POST", target, json=request_body, headers=path | {"A2A-Version": "1.0"})
    for span in [sent, received]:
        has(span, {"a2a.method.name": method, "a2a.protocol.version": "1.0", "gen_ai.agent.name": "stock"})
        has(span, {"a2a.message.id": "m1", "a2a.tenant": "shop", "rpc.method": request_body.get("method")})
        has(span, {"rpc.system.name": "jsonrpc" if target == "/" else None, "error.type": None})
    for span in [received] if path else [sent, received]:
        has(span, {"a2a.task.id": "t1", "gen_ai.conversation.id": "c1", "a2a.task.state": "TASK_STATE_COMPLETED"})


def test_an_a2a_task_that_is_not_found_is_named_by_the_request(pair):
    pair = pair(lambda request: {"jsonrpc": "2.0", "id": 7, "error": {"code": -32001}}, app={"speaks": "a2a"})
    for span in pair.call("POST", "/", json=rpc("GetTask", id="t9")):
        has(span, {"a2a.task.id": "t9", "a2a.task.state": None, "error.type": "-32001", "jsonrpc.request.id": "7"})


def test_a_durable_call_in_plain_json_rpc(pair):
    for span in pair(lambda request: result(1)).call("POST", "/", json=rpc("add", a=SECRET), headers=DURABLE):
        has(span, {"rpc.system.name": "jsonrpc", "rpc.method": "add", "jsonrpc.protocol.version": "2.0"})
