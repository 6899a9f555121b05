"""With HTTP_PROXY set, what is meant for a host outside the mesh passes untouched."""

import pytest
from harness import free_port

from .wire import EVENTS, OK, Wire, chunk, exchange, head, replying


@pytest.fixture
def proxy(mesh):
    return lambda **config: int(mesh.sidecar("caller", **config).outbound.rsplit(":", 1)[1])


def test_a_request_passes_with_nothing_added(proxy, raw_agent):
    site = raw_agent(replying(OK))
    start = f"POST http://127.0.0.1:{site.port}/a%2Fb?x HTTP/1.1"
    response = exchange(proxy(), head(start, "Proxy-Connection: keep-alive", "Content-Length: 2"), b"hi")
    seen = site.requests[0]
    assert (seen.start[1], seen.body, response.body) == ("/a%2Fb?x", b"hi", b"ok")
    assert sorted(seen.headers) == [("Content-Length", "2"), ("Host", f"127.0.0.1:{site.port}")]
    assert response.headers == [("content-length", "2")]


def test_a_reply_streams(proxy, raw_agent):
    site = raw_agent(replying(EVENTS, chunk(b"first")))
    with Wire.to(proxy()) as wire:
        wire.send(head(f"GET http://127.0.0.1:{site.port}/ HTTP/1.1")).read_head()
        assert wire.read_chunk() == b"first"


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_connect_carries_bytes_as_they_are(proxy, raw_agent, version):
    reply = head("HTTP/1.1 400 Odd", "cONNECTION: x")
    site = raw_agent(replying(reply, close=True))
    with Wire.to(proxy()) as wire:
        assert wire.send(head(f"CONNECT 127.0.0.1:{site.port} HTTP/{version}")).read_head().status == 200
        assert wire.send(head("GET / HTTP/1.1", "cONNECTION: y")).input.read() == reply
    assert site.requests[0].headers == [("cONNECTION", "y")]


@pytest.mark.parametrize("start", ["GET http://127.0.0.1:{}/ HTTP/1.1", "CONNECT 127.0.0.1:{} HTTP/1.1"])
def test_a_host_that_is_down_or_denied_gets_an_error(proxy, raw_agent, start):
    assert exchange(proxy(), head(start.format(free_port()))).get("sidecar-error") == "unreachable"
    site = raw_agent(replying(OK))
    assert exchange(proxy(egress="deny"), head(start.format(site.port))).json["key"] == "egress"
    assert not site.requests


@pytest.mark.parametrize("start", ["GET http://{}/ HTTP/1.1", "CONNECT {} HTTP/1.1"])
def test_a_list_lets_only_its_hosts_pass(proxy, raw_agent, start):
    site, other = raw_agent(replying(OK)), raw_agent(replying(OK))
    port = proxy(egress={"allow": [f"LocalHost:{site.port}", "*.localhost"]})
    with Wire.to(port) as wire:
        assert wire.send(head(start.format(f"localhost:{site.port}"))).read_head().status == 200
    for host in [f"localhost:{other.port}", f"127.0.0.1:{site.port}", f"localhost:{site.port}@127.0.0.1:{other.port}"]:
        assert exchange(port, head(start.format(host))).json["key"] == "egress.allow"
    assert not other.requests
