"""What counts as a failed call, how a stored message's attempts are counted, and what is kept of a failure."""

import json
import time

import pytest
from core.support import arrived, connect, is_closed
from durable.support import QUICK, dead_letters, in_turn, post, reaches
from harness import Reply, wait_for
from operating.support import STOCK, Tap, command, get, peer, row
from workflows.support import Run

EVENTS = "Content-Type: text/event-stream"


def rpc(**members):
    return {"jsonrpc": "2.0", "id": 1, **members}


def event(message):
    return f"data: {json.dumps(message)}\n\n"


def task(state):
    return event(rpc(result={"task": {"id": "t", "status": {"state": f"TASK_STATE_{state}"}}}))


def figures(sidecar, calls):
    """The codes of a sidecar's calls, once it has counted so many."""
    wait_for(lambda: sidecar.metric("calls_total") >= calls, "the count")
    [shown] = get(sidecar, "/status")["peers"]
    assert shown["total"]["calls"] == calls
    return shown["total"]["codes"]


def edges(sidecar):
    shown = get(sidecar, "/graph")["edges"]
    return {(edge["from"], edge["to"]): (edge["total"]["calls"], edge["total"]["codes"]) for edge in shown}


CALL = rpc(method="tools/call", params={"name": "pay"})
STREAM = rpc(method="SendStreamingMessage", params={"message": {"messageId": "m", "parts": []}})
PROGRESS = event({"jsonrpc": "2.0", "method": "notifications/progress"})
# What the agent speaks, the request (None for a GET), the response so far, and whether leaving then is a failure.
HANG_UPS = {
    "a tool's result": ("mcp", CALL, EVENTS, PROGRESS + event(rpc(result={})), False),
    "a tool's progress": ("mcp", CALL, EVENTS, PROGRESS, True),
    "half of a tool's result": ("mcp", CALL, EVENTS, event(rpc(result={"content": []}))[:-6], True),
    "an idle MCP stream": ("mcp", None, EVENTS, "", False),
    "a completed task": ("a2a", STREAM, EVENTS, task("WORKING") + task("COMPLETED"), False),
    "a task that asks for input": ("a2a", STREAM, EVENTS, task("INPUT_REQUIRED"), False),
    "a task at work": ("a2a", STREAM, EVENTS, task("WORKING"), True),
    "plain events": ("http", {}, EVENTS, "data: [DONE]\n\n", False),
    "lines of JSON": ("http", {}, "Content-Type: application/x-ndjson", "{}\n", False),
    "an idle subscription": ("http", None, EVENTS, "", False),
    "an answer that never starts": ("http", {}, EVENTS, "", True),
    "half of a JSON value": ("http", {}, "Content-Type: application/json", '{"a":', True),
    "half of a download": ("http", None, "Content-Length: 100000", "half", True),
}


@pytest.mark.parametrize("speaks, request_, header, sent, has_failed", HANG_UPS.values(), ids=HANG_UPS)
def test_a_caller_that_hangs_up_has_failed_only_without_its_result(mesh, speaks, request_, header, sent, has_failed):
    def answer(request):
        request.handler.wfile.write(f"HTTP/1.1 200 OK\r\n{header}\r\n\r\n{sent}".encode())
        is_closed(request.handler.connection)

    stock, orders = mesh.serve("stock", answer, app={"speaks": speaks}), mesh.sidecar("orders")
    method, body = ("GET", "") if request_ is None else ("POST", json.dumps(request_))
    with connect(orders.outbound) as connection:
        accept = "text/event-stream" if header == EVENTS else "*/*"
        head = f"{method} /agent/stock/v1/ HTTP/1.1\r\nHost: localhost\r\nAccept: {accept}\r\n"
        connection.sendall(
            f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        received = b""
        while b"\r\n\r\n" not in received or sent.strip()[-14:].encode() not in received:
            assert (data := connection.recv(65536)), received
            received += data
    for sidecar in [orders, stock.sidecar]:
        assert figures(sidecar, 1) == ({"cancelled": 1} if has_failed else {})
        assert len(get(sidecar, "/status")["failures"]) == has_failed


def test_a_listener_may_leave_before_its_stream_has_started(mesh, stall):
    stock, orders = mesh.serve("stock", stall), mesh.sidecar("orders")
    with connect(orders.outbound) as connection:
        connection.sendall(b"GET /agent/stock/v1/slow HTTP/1.1\r\nHost: localhost\r\nAccept: text/event-stream\r\n\r\n")
        arrived(stock)
    assert figures(orders, 1) == figures(stock.sidecar, 1) == {}


def test_an_mcp_server_without_a_stream_or_an_end_of_session_has_not_failed(mesh):
    stock, orders = mesh.serve("stock", in_turn(Reply(405)), app={"speaks": "mcp"}), mesh.sidecar("orders")
    headers = {"Accept": "text/event-stream", "Mcp-Session-Id": "s"}
    for method, body in [("GET", None), ("DELETE", None), ("POST", CALL)]:
        assert orders.call(method, "/agent/stock/v1/mcp", json=body, headers=headers).status == 405
    assert figures(orders, 3) == figures(stock.sidecar, 3) == {"agent_4xx": 1}


@pytest.mark.parametrize("speaks", ["a2a", "http"])
def test_json_rpc_errors_are_failures_whatever_the_agent_is_said_to_speak(mesh, speaks):
    error = {"code": -32603, "message": "boom"}
    failures = [rpc(error=error), rpc(error=error, id="0" * 36), {"error": error, "id": 1, "jsonrpc": "2.0"}]
    failures += [Reply(200, event(rpc(error=error)).encode(), {"Content-Type": "text/event-stream"}), rpc(error=error)]
    answer = in_turn(rpc(result={"error": error}), {"error": error}, *failures)
    stock, orders = mesh.serve("stock", answer, app={"speaks": speaks}), mesh.sidecar("orders")
    for _ in range(6):
        assert orders.call("POST", "/agent/stock/v1/", json=rpc(method="SendMessage")).status == 200
    assert orders.send(STOCK, "work", rpc(method="SendMessage")).status == 200
    assert figures(orders, 7) == figures(stock.sidecar, 7) == {"agent_error": 5}


@pytest.mark.parametrize("limit, at_recipient", [("reply", "cancelled"), ("total", "timeout")])
def test_a_timeout_is_a_failure_on_both_sides_and_on_the_edge(mesh, stall, limit, at_recipient):
    stock = mesh.serve("stock", stall)
    route = {"breaker": {"failures": 100}, "actions": {"slow": {"timeouts": {limit: "300ms"}}}}
    orders = mesh.sidecar("orders", outbound={"default": route})
    assert [orders.send(STOCK, action).status for action in ["fast", "slow"] * 2] == [200, 504] * 2
    assert (figures(orders, 4), figures(stock.sidecar, 4)) == ({"timeout": 2}, {at_recipient: 2})
    assert edges(stock.sidecar) == {("agent://orders", "agent://stock"): (4, {"timeout": 2})}
    assert peer(stock.sidecar, "agent://orders/v1", "inbound")["recent"]["p99_ms"] > 200


def test_an_edge_counts_what_its_callers_got_though_the_recipient_saw_more(mesh):
    stock = mesh.serve("stock", in_turn(None, {}))
    orders = mesh.sidecar("orders", outbound={"default": {"idempotent": True}})
    assert orders.send(STOCK, "work").status == 200
    assert sum(figures(stock.sidecar, 2).values()) == 1
    assert edges(stock.sidecar) == {("agent://orders", "agent://stock"): (1, {})}
    orders.stop()
    [edge] = get(stock.sidecar, "/graph")["edges"]
    assert (edge["counted_by"], edge["total"]["calls"]) == ("recipient", 2)


def test_a_percentile_is_within_five_percent_of_the_calls_own_time(mesh):
    mesh.serve("stock", lambda request: time.sleep(1.05) or {})
    tap = Tap(orders := mesh.sidecar("orders"))
    orders.send(STOCK, "work")
    took = pytest.approx(tap.next()["duration_ms"], rel=0.06)
    shown, [edge] = peer(orders), get(orders, "/graph")["edges"]
    assert [figures["recent"][f"p{rank}_ms"] for figures in [shown, edge] for rank in [50, 95, 99]] == [took] * 6
    assert shown["total"]["latencies"] == [[took, 1]]


def test_each_attempt_is_a_call_at_the_sender_with_its_payloads(mesh):
    answer = in_turn(Reply(500, {"why": "no disk", "token": "s3cret"}), Reply(503, b"busy"), {"done": True})
    stock, orders = mesh.serve("stock", answer, delivery=QUICK), mesh.sidecar("orders")
    taps = [Tap(sidecar, "payloads=true") for sidecar in [orders, stock.sidecar]]
    reaches(orders, post(orders, payload={"n": 1}, message_id="m1", session_id="s1"))
    sent, received = ([tap.next() for _ in range(3)] for tap in taps)
    assert [(call["status"], call["error"], call["response"]["text"]) for call in sent] == [
        (500, "agent_5xx", '{"why": "no disk", "token": "hidden"}'),
        (503, "agent_5xx", "busy"),
        (200, None, '{"done": true}'),
    ]
    for here, there in zip(sent, received, strict=True):
        assert (here["peer"], here["durable"], here["request"]["text"]) == (STOCK, True, '{"n": 1}')
        assert here == there | {name: here[name] for name in ["time", "side", "peer", "duration_ms"]}
    assert figures(orders, 3) == {"agent_5xx": 2}
    text = command(orders, "status")
    assert row(text, STOCK)[3] == "2 (67%)" and "the agent answered 500" in text.split("LAST FAILURES")[1]


def test_attempts_show_while_the_message_still_waits(mesh):
    stock = mesh.serve("stock", in_turn(Reply(503)), delivery={"backoff": "1h", "max_backoff": "1h"})
    orders = mesh.sidecar("orders")
    post(orders)
    arrived(stock)
    assert (figures(orders, 1), peer(orders)["backlog"]) == ({"agent_5xx": 1}, 1)


def test_a_message_that_the_inbox_refuses_is_counted_on_both_sides(mesh):
    stock, senders = mesh.serve("stock"), [mesh.sidecar("orders") for _ in range(2)]
    for sender, state in zip(senders, ["completed", "dead"], strict=True):
        reaches(sender, post(sender, payload=state, message_id="m1"), state)
    assert figures(senders[1], 1) == figures(stock.sidecar, 2) == {"id_conflict": 1}


def test_a_message_for_nobody_is_a_failing_call(mesh):
    orders = mesh.sidecar("orders")
    post(orders, to="agent://nobody", message_id="m1")
    failure = wait_for(lambda: get(orders, "/status")["failures"])[0]
    assert (failure["message_id"], failure["error"], failure["durable"]) == ("m1", "unknown_agent", True)
    total = peer(orders, "agent://nobody")["total"]
    assert total["errors"] == total["calls"] > 0


def test_an_event_is_a_call_to_its_topic_and_one_to_each_subscriber(mesh):
    topic = "topic://orders/placed"
    for name, status in [("stock", 200), ("billing", 422)]:
        mesh.serve(name, in_turn(Reply(status, {"why": "no such customer"})), subscribe={topic: None})
    orders = mesh.sidecar("orders")
    assert orders.send(topic, "placed", message_id="e1").status == 202
    wait_for(lambda: orders.metric("calls_total") == 3 and dead_letters(orders).json)
    assert {to: shown for (_, to), shown in edges(orders).items()} == {
        topic: (1, {}),
        "agent://stock": (1, {}),
        "agent://billing": (1, {"agent_4xx": 1}),
    }
    [letter] = dead_letters(orders, "/e1").json
    assert (letter["reply_status"], letter["reply"]) == (422, {"why": "no such customer"})


LONG = "password=s3cret&trace=" + "é" * 5000
BODIES = {
    "JSON": ({"why": "no disk", "api_key": "s3cret"}, {"why": "no disk", "api_key": "hidden"}),
    "text": (b"Traceback\n  Bearer s3cret", "Traceback\n  Bearer hidden"),
    "long": (LONG.encode(), "password=hidden&trace=" + "é" * 2037 + "…"),
    "binary": (b"\xff\x00s3cret", "(8 bytes, not text)"),
    "empty": (b"", None),
}


@pytest.mark.parametrize("body, shown", BODIES.values(), ids=BODIES)
def test_a_dead_letter_and_a_failed_step_keep_the_agents_error_body(mesh, body, shown):
    mesh.serve("stock", in_turn(Reply(500, b"an earlier one"), Reply(500, body)), delivery=QUICK | {"max_attempts": 2})
    orders = mesh.sidecar("orders", workflows={"w": {"steps": {"pay": {"call": STOCK, "action": "pay"}}}})
    reaches(orders, post(orders, message_id="m1"), "dead")
    run = Run(orders, {})
    run.ends("compensated")
    assert figures(orders, 4) == {"agent_5xx": 4}
    orders.kill()
    orders.start()
    step = get(orders, f"/workflows/runs/{run.id}")["steps"]["pay"]
    for kept in [dead_letters(orders, "/m1").json[0], step["error"]]:
        assert (kept["reply_status"], kept.get("reply")) == (500, shown)
    for text in [command(orders, "dead-letters", "show", "m1"), command(orders, "workflow", "show", run.id)]:
        assert "s3cret" not in text
        assert {dict: "no disk", str: str(shown)[:9]}.get(type(shown), "500") in text


def test_a_long_refusal_of_a_step_is_kept_in_part(mesh):
    mesh.serve("stock", in_turn(Reply(422, BODIES["long"][0])))
    orders = mesh.sidecar("orders", workflows={"w": {"steps": {"pay": {"call": STOCK, "action": "pay"}}}})
    error = Run(orders, {}).ends("compensated")["error"]
    assert (error["reply_status"], error["reply"]) == (422, BODIES["long"][1])
