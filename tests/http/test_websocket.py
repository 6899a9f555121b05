"""WebSocket and other upgrades, with the `websockets` library at both ends."""

import random
import socket

import pytest
from harness import wait_for
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from .pair import BASE
from .wire import Wire, head, request

TRACE = "0af7651916cd43dd8448eb211c80319c"
UPGRADE = ["Connection: Upgrade", "Upgrade: lines"]


def dial(pair, path="/chat", way="port", **options):
    url, proxy = {
        "port": (f"ws://127.0.0.1:{pair.port}", None),
        "base URL": (f"ws://{pair.caller.outbound}{BASE}", None),
        "proxy": ("ws://inventory.agent", pair.caller.url),
        "base URL through the proxy": (f"ws://{pair.caller.outbound}{BASE}", pair.caller.url),
    }[way]
    return connect(url + path, proxy=proxy, max_size=None, open_timeout=60, **options)


@pytest.mark.parametrize("way", ["port", "base URL", "proxy", "base URL through the proxy"])
def test_a_conversation_passes(pair, echo, way):
    pair = pair(echo)
    headers = {"traceparent": f"00-{TRACE}-b7ad6b7169203331-01"}
    with dial(pair, "/chat?room=1", way, subprotocols=["chat"], additional_headers=headers) as connection:
        assert (connection.recv(60), connection.subprotocol) == ("welcome", "chat")
        assert "permessage-deflate" in connection.response.headers["sec-websocket-extensions"]
        for message in ["", "grüß", b"\x00\xff", random.Random(1).randbytes(3 << 20)]:
            connection.send(message)
            assert connection.recv(60) == message
        assert connection.ping().wait(60)
        connection.close(4000)
    assert wait_for(lambda: echo.close_codes) == [4000]
    seen = echo.requests[0]
    assert (seen.path, seen.headers["envelope-sender"]) == ("/chat?room=1", "agent://caller/v1")
    assert TRACE in seen.headers["traceparent"]
    for sidecar in (pair.caller, pair.callee):
        wait_for(lambda sidecar=sidecar: sidecar.metric("calls_total", action="chat") == 1, "the call to be counted")
    pair.wait_until_no_call_is_open()


@pytest.mark.parametrize(("word", "code"), [("leave", 4001), ("crash", None)])
def test_the_agents_end_reaches_the_caller(pair, echo, word, code):
    pair = pair(echo)
    with dial(pair) as connection, pytest.raises(ConnectionClosed) as closed:
        connection.recv(60)
        connection.send(word)
        connection.recv(60)
    assert (closed.value.rcvd and closed.value.rcvd.code) == code
    pair.wait_until_no_call_is_open()


@pytest.mark.parametrize("lost", ["caller", "sidecar"])
def test_a_lost_caller_reaches_the_agent(pair, echo, lost):
    pair = pair(echo)
    with dial(pair) as connection:
        connection.recv(60)
        pair.caller.kill() if lost == "sidecar" else connection.socket.shutdown(socket.SHUT_RDWR)
        assert wait_for(lambda: echo.close_codes) == [None]
    wait_for(lambda: pair.callee.metric("open_calls") == 0)


def test_the_agents_refusal_arrives_as_it_is(pair, echo):
    with pytest.raises(InvalidStatus) as refused, dial(pair(echo), "/private"):
        pass
    assert (refused.value.response.status_code, refused.value.response.body) == (401, b"who?")


@pytest.mark.parametrize("way", ["port", "base URL", "proxy"])
def test_access_rules_apply_to_the_handshake(pair, echo, way):
    actions = {"chat": {"http": "GET /chat"}, "admin": {"http": "GET /admin", "allow": ["agent://root"]}}
    pair = pair(echo, actions=actions)
    with pytest.raises(InvalidStatus) as refused, dial(pair, "/admin", way):
        pass
    assert refused.value.response.headers["sidecar-error"] == "forbidden"
    assert not echo.requests
    with dial(pair, "/chat", way) as connection:
        assert connection.recv(60) == "welcome"


def test_a_web_page_cannot_open_one(pair, echo):
    with pytest.raises(InvalidStatus) as refused, dial(pair(echo), origin="https://page.invalid"):
        pass
    assert (refused.value.response.status_code, echo.requests) == (403, [])


def test_any_upgrade_passes_with_early_bytes_and_a_half_close(pair):
    def answer(wire, _):
        wire.send(head("HTTP/1.1 101 X", *UPGRADE) + b"HTTP/1.1 400 is only data here\n")
        wire.send(wire.input.read().upper())

    with Wire.to(pair(answer).port) as wire:
        response = wire.send(request("GET", "/", *UPGRADE) + b"early ").read_response()
        assert (response.status, response.get("upgrade")) == (101, "lines")
        wire.send(b"late").socket.shutdown(socket.SHUT_WR)
        assert wire.input.read() == b"HTTP/1.1 400 is only data here\nEARLY LATE"


def test_a_caller_can_go_on_sending_after_the_agent_has_finished(pair):
    heard = []

    def answer(wire, _):
        wire.send(head("HTTP/1.1 101 X", *UPGRADE)).socket.shutdown(socket.SHUT_WR)
        heard.append(wire.input.read())

    with Wire.to(pair(answer).port) as wire:
        assert wire.send(request("GET", "/", *UPGRADE)).read_response().status == 101
        assert wire.input.read() == b""
        wire.send(b"one more thing")
    assert wait_for(lambda: heard) == [b"one more thing"]
