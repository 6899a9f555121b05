"""Old and simple peers, early replies, keep-alive, and requests that cannot be read."""

import signal
import socket
import threading

import pytest
from harness import free_port, wait_for

from .wire import EVENTS, LAST_CHUNK, OK, Wire, chunk, exchange, head, replying, request


def test_an_http_1_0_caller_gets_a_stream_unchunked(pair):
    pair = pair(replying(EVENTS, chunk(b"one"), chunk(b"two"), LAST_CHUNK))
    response = exchange(pair.port, head("GET /old HTTP/1.0"))
    assert (response.body, response.get("transfer-encoding")) == (b"onetwo", None)
    assert pair.agent.requests[0].start == ["GET", "/old", "HTTP/1.1"]


def test_an_http_1_0_caller_can_keep_its_connection(pair):
    with Wire.to(pair(replying(OK)).port) as wire:
        for _ in range(2):
            assert wire.send(head("GET / HTTP/1.0", "Connection: keep-alive")).read_response().body == b"ok"


def test_a_reply_that_ends_with_its_connection_is_whole(pair):
    pair = pair(replying(head("HTTP/1.0 200 OK"), b"x" * 100_000, close=True))
    with Wire.to(pair.port) as wire:
        for _ in range(2):
            response = wire.send(request()).read_response()
            assert (response.body, response.is_complete) == (b"x" * 100_000, True)


@pytest.mark.parametrize("size", [5, 500_000])
def test_a_caller_that_expects_100_is_told_to_go_on(pair, size):
    pair = pair(replying(OK))
    with Wire.to(pair.port) as wire:
        assert (
            wire.send(request("PUT", "/", "Expect: 100-continue", f"Content-Length: {size}")).read_head().status == 100
        )
        assert wire.send(b"x" * size).read_response().body == b"ok"
    assert (pair.agent.requests[0].body, pair.agent.requests[0].get("expect")) == (b"x" * size, None)


@pytest.mark.parametrize("size", [0, 1, 16_384, 16_385, 3_000_000])
def test_a_body_with_a_length_keeps_it(pair, size):
    length, body = f"Content-Length: {size}", b"x" * size
    pair = pair(replying(head("HTTP/1.1 200 OK", length), body))
    response = exchange(pair.port, request("POST", "/", length), body)
    for message in (response, pair.agent.requests[0]):
        assert (message.get("content-length"), message.get("transfer-encoding")) == (str(size), None)
        assert message.body == body


def test_pipelined_requests_are_answered_in_order(pair):
    pair = pair(lambda wire, seen: wire.send(EVENTS, chunk(seen.start[1].encode()), LAST_CHUNK))
    with Wire.to(pair.port) as wire:
        wire.send(b"".join(request("GET", f"/{number}") for number in range(20)))
        assert [wire.read_response().body for _ in range(20)] == [b"/%d" % number for number in range(20)]


@pytest.mark.parametrize("agent_reads_on", [False, True])
def test_an_early_413_reaches_a_caller_that_is_still_sending(pair, agent_reads_on):
    def answer(wire, seen):
        wire.send(head("HTTP/1.1 413 X", "Content-Length: 4") + b"much")
        return agent_reads_on and wire.read_body(seen)

    pair = pair(answer)
    response = exchange(pair.port, request("POST", "/", f"Content-Length: {32 << 20}"), bytes(32 << 20))
    assert (response.status, response.body, response.get("sidecar-error")) == (413, b"much", None)
    pair.wait_until_no_call_is_open()


def test_a_reply_before_the_upload_ends_says_that_the_connection_closes(pair):
    pair = pair(lambda wire, _: wire.send(OK).wait_for_close())
    with Wire.to(pair.port) as wire:
        response = wire.send(request("POST", "/", "Content-Length: 100000"), b"start").read_response()
        assert response.get("connection") == "close"


@pytest.mark.parametrize(
    "upload", [("Content-Length: 100000", bytes(100_000)), ("Transfer-Encoding: chunked", LAST_CHUNK)], ids="ab"
)
def test_a_finished_upload_keeps_the_connection(pair, upload):
    with Wire.to(pair(replying(OK)).port) as wire:
        for _ in range(2):
            assert wire.send(request("POST", "/", upload[0]), upload[1]).read_response().get("connection") is None


def test_an_upload_goes_on_after_the_whole_reply(pair):
    pair = pair(lambda wire, seen: wire.send(OK).read_body(seen))
    with Wire.to(pair.port) as wire:
        assert wire.send(request("POST", "/", "Transfer-Encoding: chunked"), chunk(b"a")).read_response().body == b"ok"
        wire.send(chunk(b"b"), LAST_CHUNK)
        wait_for(lambda: pair.agent.requests[0].is_complete)
    assert pair.agent.requests[0].body == b"ab"


def test_the_sidecar_closes_an_idle_connection_to_the_agent_itself(pair):
    closed = threading.Event()

    def answer(wire, _):
        wire.send(OK).wait_for_close()
        closed.set()

    assert exchange(pair(answer).port, request()).status == 200
    assert closed.wait(20)


def test_an_agent_that_closes_an_idle_connection_causes_no_error(pair):
    closed = threading.Semaphore(0)

    def answer(wire, seen):
        wire.read_body(seen)
        wire.send(OK).socket.shutdown(socket.SHUT_WR)
        wire.wait_for_close()
        closed.release()

    pair = pair(answer)
    for _ in range(5):
        assert exchange(pair.port, request("POST", "/", "Content-Length: 1"), b"x").status == 200
        assert closed.acquire(timeout=20)


@pytest.mark.parametrize("end", [Wire.reset, Wire.close])
def test_post_reset_after_write_is_not_retried(pair, end):
    pair = pair(lambda wire, seen: wire.send(OK) if seen.start[0] == "GET" else wire.read_body(seen) and end(wire))
    exchange(pair.port, request())
    response = exchange(pair.port, request("POST", "/", "Content-Length: 1"), b"x")
    assert (response.status, response.get("sidecar-delivered")) == (502, "maybe")
    assert [seen.start[0] for seen in pair.agent.requests] == ["GET", "POST"]


def test_a_streamed_put_is_sent_whole_on_its_second_try(pair):
    def answer(wire, seen):
        return len(pair.agent.requests) > 1 and replying(OK)(wire, seen)

    pair = pair(answer)
    with Wire.to(pair.port) as wire:
        wire.send(request("PUT", "/", "Transfer-Encoding: chunked"), chunk(b"first"))
        wait_for(lambda: len(pair.agent.requests) == 2, "the second try")
        assert wire.send(chunk(b"second"), LAST_CHUNK).read_response().status == 200
    assert pair.agent.requests[1].body == b"firstsecond"


@pytest.mark.parametrize("is_first", [True, False])
def test_a_head_that_never_ends_is_cut_but_an_idle_connection_is_kept(pair, is_first):
    pair = pair(replying(OK), caller={"limits": {"header_time": "2s"}})
    with Wire.to(pair.port) as idle:
        assert idle.send(request()).read_response().status == 200
        with Wire.to(pair.port) as slow:
            assert is_first or slow.send(request()).read_response().status == 200
            assert slow.send(b"GET / HTTP/1.1\r\nHost: loc").read_head() is None
        assert idle.send(request()).read_response().status == 200


@pytest.mark.parametrize(
    ("count", "size", "key"),
    [(1, 140_000, "header_size"), (1, 5_000_000, "header_size"), (300, 1, "header_count"), (50_000, 1, "header_count")],
)
def test_headers_past_a_limit_get_an_error_that_names_the_key(pair, count, size, key):
    pair = pair(replying(OK))
    with Wire.to(pair.port) as wire:
        assert wire.send(request()).read_response().status == 200
        response = wire.send(request("GET", "/", *[f"X-Big: {'v' * size}"] * count)).read_response()
    assert (response.status, response.get("sidecar-error"), response.json["class"]) == (413, "too_large", "business")
    assert f"limits.{key}" in response.body.decode()
    assert len(pair.agent.requests) == 1


def test_a_reply_past_the_header_limit_is_refused_and_harms_no_other_call(pair):
    reply = head("HTTP/1.1 200 OK", "X-Big: " + "\xfe" * 400_000, "Content-Length: 0")
    streams = []
    pair = pair(lambda wire, seen: wire.send(reply) if seen.start[1] == "/big" else [streams.append(wire.send(EVENTS))])
    with Wire.to(pair.port) as other:
        other.send(request()).read_head()
        response = exchange(pair.port, request("GET", "/big"))
        assert (response.json["key"], response.get("sidecar-delivered")) == ("limits.header_size", "maybe")
        wait_for(lambda: streams)[0].send(chunk(b"alive"))
        assert other.read_chunk() == b"alive"


def test_a_request_that_cannot_be_parsed_gets_an_error_that_says_why(pair):
    pair = pair(replying(OK))
    for bad, code in [
        (request("GET", '/?q="a"'), "invalid_request"),
        (request("GET", "/", "Bad Name: 1"), "invalid_request"),
        (request("POST", "/", "Content-Length: 1", "Content-Length: 2"), "invalid_request"),
        (request("GET", "/" + "a" * 70_000), "too_large"),
    ]:
        response = exchange(pair.port, bad)
        assert response.get("sidecar-error") == response.json["code"] == code
    assert not pair.agent.requests


def test_outbound_is_served_before_the_own_agent_listens_and_after_it_ends(mesh, pair, raw_agent):
    pair, own = pair(replying(OK)), free_port()
    sidecar = mesh.sidecar("late", own, outbound={"default": {"timeouts": {"connect": "30s"}}})
    assert sidecar.call("GET", "/agent/inventory/v1/").status == 200
    agent = raw_agent(replying(OK, close=True), own)
    wait_for(lambda: pair.caller.call("GET", "/agent/late/v1/").status == 200, "the late agent")
    agent.stop()
    assert sidecar.call("GET", "/agent/inventory/v1/").status == 200


def test_a_stream_that_is_open_at_sigterm_ends_whole(pair):
    streams = []
    pair = pair(lambda wire, _: [streams.append(wire.send(EVENTS))])
    with Wire.to(pair.port) as wire:
        response = wire.send(request()).read_head()
        for sidecar in (pair.caller, pair.callee):
            sidecar.process.send_signal(signal.SIGTERM)
            wait_for(lambda sidecar=sidecar: sidecar.logs("draining"))
        wait_for(lambda: streams)[0].send(chunk(b"last"), LAST_CHUNK)
        assert (wire.read_body(response).body, response.is_complete) == (b"last", True)
    assert (pair.caller.process.wait(60), pair.callee.process.wait(60)) == (0, 0)
