"""`tap`: live calls."""

import json
import os
from urllib.parse import quote

import pytest
from harness import Reply, fetch, wait_for
from operating.support import STOCK, Tap, get, tap_command


def answer(request):
    status = {"/missing": 404, "/broken": 500}.get(request.target, 200)
    return Reply(status, request.body, {"Set-Cookie": "s3cret", "Content-Type": "application/json"})


@pytest.fixture(scope="module")
def pair(shared_mesh):
    stock = shared_mesh.serve("stock", answer)
    shared_mesh.serve("billing")
    return shared_mesh.sidecar("orders"), stock.sidecar


def test_both_sidecars_show_a_call_without_its_payload(pair):
    taps = [Tap(sidecar) for sidecar in pair]
    curious = Tap(pair[0], "payloads=true")
    pair[0].send(STOCK, "reserve", {"quantity": 5}, message_id="m1", session_id="s1")
    sent, received = (tap.next() for tap in taps)
    same = {"event": "call", "action": "reserve", "message_id": "m1", "session_id": "s1", "status": 200, "tries": 1}
    same |= {"error": None, "cause": None, "durable": False, "trace_id": sent["trace_id"]}
    for call, side, peer in [(sent, "outbound", STOCK), (received, "inbound", "agent://orders/v1")]:
        assert call == same | {"side": side, "peer": peer, "time": call["time"], "duration_ms": call["duration_ms"]}
    payload = {"bytes": 15, "text": '{"quantity": 5}', "truncated": False}
    assert curious.next() == sent | {"request": payload, "response": payload}


@pytest.mark.parametrize(
    "flags, ids",
    [
        ("--peer stock", "abc"),
        ("--peer agent://billing/v1", "d"),
        ("--peer topic://orders/placed", "f"),
        ("--action work", "ade"),
        ("--session 会话&1", "bd"),
        ("--status 404", "b"),
        ("--status 5XX", "ce"),
        ("--status unknown_agent", "e"),
        ("--status error", "bce"),
        ("--status ok --action work", "ad"),
    ],
)
def test_filters_keep_only_their_calls(pair, flags, ids):
    orders = pair[0]
    lines = tap_command(orders, "--json", "-n", 2 * len(ids), *flags.split())
    # Twice, so that a call too many shows before the count is reached.
    for _ in range(2):
        orders.send(STOCK, "work", message_id="a")
        orders.send(STOCK, "missing", message_id="b", session_id="会话&1")
        orders.send("agent://stock", "broken", message_id="c")
        orders.send("agent://billing", "work", message_id="d", session_id="会话&1")
        orders.send("agent://nobody", "work", message_id="e")
        orders.send("topic://orders/placed", "placed", message_id="f")
    assert "".join(json.loads(line)["message_id"] for line in lines()) == 2 * ids


def test_credentials_never_show(pair):
    shown = [tap_command(sidecar, "--payloads", "-n", 3, *form) for sidecar in pair for form in [[], ["--json"]]]
    headers = {"Authorization": "Bearer s3cret", "Cookie": "s3cret", "X-Custom": "s3cret"}
    nested = {"user": "ann", "text": json.dumps({"apiKey": "s3cret"}), "authentication": {"credentials": ["s3cret"]}}
    form = b'--x\r\nContent-Disposition: form-data; name="password"\r\n\r\ns3cret\r\n--x--'
    for body in [json.dumps(nested).encode(), b"user=ann&password=s3cret", form]:
        assert pair[0].call("POST", "/agent/stock/v1/login/s3cret?key=s3cret", body, headers=headers).body == body
    for text in ["\n".join(lines()) for lines in shown]:
        assert text.count("ann") == 4 and "s3cret" not in text


@pytest.mark.parametrize(
    "body, text", [(os.urandom(3 << 20), None), ("€".encode() * 500_000, "€" * 1365)], ids=["bytes", "text"]
)
def test_a_large_body_passes_unchanged_and_only_its_start_is_shown(pair, body, text):
    taps = [Tap(sidecar, "payloads=true") for sidecar in pair]
    chunks = (body[at : at + 1000] for at in range(0, len(body), 1000))
    assert pair[0].call("POST", "/agent/stock/v1/upload", chunks).body == body
    for call in [tap.next() for tap in taps]:
        assert call["request"] == call["response"] == {"bytes": len(body), "text": text, "truncated": True}


def test_a_durable_message_shows_where_it_is_handed_to_the_agent(pair):
    tap = Tap(pair[1], "payloads=true&action=later")
    assert pair[0].send(STOCK, "later", [1], requires_ack=True).status == 202
    call = tap.next()
    assert (call["status"], call["request"]["text"], call["response"]["text"]) == (200, "[1]", "[1]")


def test_a_watcher_that_does_not_read_holds_up_no_call_and_is_told_what_it_lost(mesh):
    # Each line has 24 KiB of escapes, so the sockets' buffers are soon full.
    orders = mesh.sidecar("orders", outbound={"agent://nobody": {"fallback": {"body": "ok"}, "retry": {"attempts": 1}}})
    stalled, calls = Tap(orders, "payloads=true"), 1500
    for _ in range(calls):
        assert orders.call("POST", "/agent/nobody/any/work", b"\x1b" * 4096).body == b"ok"
    shown = lost = 0
    while shown + lost < calls:
        event = stalled.next()
        shown, lost = shown + (event["event"] == "call"), lost + event.get("count", 0)
    assert lost > 0 and shown + lost == calls
    orders.call("POST", "/agent/nobody/any/again")
    assert stalled.next()["action"] == "again"


def test_watchers_are_bounded_and_one_that_leaves_frees_its_slot(mesh):
    orders = mesh.sidecar("orders")
    taps = [Tap(orders) for _ in range(16)]
    assert fetch(orders.admin, "GET", "/tap").error == "overloaded"
    for tap in taps:
        tap.close()
    wait_for(lambda: get(orders, "/status")["taps"] == 0, "the watchers to be forgotten")


def test_a_tap_does_not_hold_up_the_sidecars_exit(mesh):
    orders = mesh.sidecar("orders", drain="10m")
    lines = tap_command(orders)
    assert orders.stop() == 0
    assert lines(status=1) == ["error: the sidecar has stopped; run `tap` again once it is back"]


@pytest.mark.parametrize("name, value", [("status", "7xx"), ("status", "timout"), ("peer", "a b"), ("payloads", "1")])
def test_a_filter_that_could_match_nothing_is_refused(pair, name, value):
    response = fetch(pair[0].admin, "GET", f"/tap?{name}={quote(value)}")
    assert response.error == "invalid_request" and response.json["detail"].startswith(f"`{name}`")
