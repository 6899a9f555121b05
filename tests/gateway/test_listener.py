"""The gateway's connections, certificate and config."""

import asyncio
import contextlib
import json
import re
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from edges.support import Authority
from harness import BINARY, ROOT, Mesh, fetch, free_port, program, wait_for
from websockets.asyncio.client import connect
from websockets.sync.server import serve

from .support import ALICE, API_KEYS, BOB, ISSUER, start_gateway, start_stock, token

PEEK = "/call/stock/v1/peek"


def dial(front, sent=b""):
    host, port = front.gateway.split(":")
    connection = socket.create_connection((host, int(port)), timeout=30)
    connection.sendall(sent)
    return connection


def read_to_end(connection):
    received = b""
    with contextlib.suppress(ConnectionError):
        while data := connection.recv(65536):
            received += data
    return received


def test_the_certificate_reloads_and_a_bad_one_leaves_the_old(mesh, authority, stock):
    front = start_gateway(mesh, authority)
    for version in [ssl.TLSVersion.TLSv1_3, ssl.TLSVersion.TLSv1_2]:
        front.tls.maximum_version = version
        assert front.ask("POST", PEEK, ALICE).status == 200
    assert b"HTTP" not in read_to_end(dial(front, b"GET /healthz HTTP/1.1\r\n\r\n"))
    shown = mesh.cli("status", "--admin", front.admin).stdout
    assert f"{front.public} on {front.gateway}, for agent://stock; its certificate expires in" in shown

    (mesh.folder / "gateway.key").write_text("broken")
    wait_for(lambda: front.logs("reload failed; the old certificate of the gateway stays in force"))
    assert front.ask("POST", PEEK, ALICE).status == 200
    assert "`gateway.tls.key`" in mesh.cli("check", front.file).stderr
    assert "`gateway.tls.key`" in mesh.cli("run", "--config", front.file, "--set", "gateway: {listen: 0}").stderr

    renewed = Authority(mesh, "renewed")
    renewed.issue("gateway", "127.0.0.1")
    front.tls = ssl.create_default_context(cafile=renewed.file)

    def is_served():
        with contextlib.suppress(ssl.SSLCertVerificationError):
            return front.ask("POST", PEEK, ALICE).status == 200

    wait_for(is_served)


def test_a_reload_changes_what_is_exposed_and_can_close_the_gateway(front, stock):
    assert front.ask("POST", PEEK, ALICE).status == 200
    front.change(expose=["agent://other"], listen=free_port())
    assert front.ask("POST", PEEK, ALICE).status == 404
    status = fetch(front.admin, "GET", "/status").json
    assert status["needs_restart"] == ["gateway.listen"] and API_KEYS["alice"] not in json.dumps(status)
    front.reload(gateway=None)
    with pytest.raises(ConnectionError):
        front.ask("GET", "/healthz")


@pytest.mark.servers
@pytest.mark.parametrize("has_tls", [True, False])
def test_http2_serves_many_streams_from_its_first_moment(mesh, authority, stock, has_tls):
    front = start_gateway(mesh, authority if has_tls else None)
    script = """
        const [url, ca, authorization] = process.argv.slice(1);
        const session = require("http2").connect(url, {ca: require("fs").readFileSync(ca)});
        const headers = {":path": "/agent/stock/v1/peek", authorization, "sidecar-upgrade": "websocket"};
        const ask = () => new Promise((done) => session.request(headers).on("data", (body) => done(JSON.parse(body))));
        Promise.all(Array.from({length: 40}, ask)).then((all) => (console.log(JSON.stringify(all)), session.close()));
    """
    argv = [program("node"), "-e", script, front.public, authority.file, token()["Authorization"]]
    assert json.loads(subprocess.check_output(argv, timeout=60)) == [{"user": "carol"}] * 40
    assert not any("upgrade" in str(request.headers).lower() for request in stock.requests)


def test_events_and_websockets_stream(mesh, authority):
    release = threading.Event()

    def events(request):
        write = request.handler.wfile.write
        write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\ndata: first\n\n")
        release.wait(60)
        write(b"data: last\n\n")

    start_stock(mesh, events)
    front = start_gateway(mesh, authority, expose=["agent://stock", "agent://echo"])
    with front.tls.wrap_socket(dial(front), server_hostname="127.0.0.1") as stream:
        stream.sendall(b"GET /agent/stock/v1/ HTTP/1.1\r\nX-API-Key: key-of-alice\r\n\r\n")
        lines = stream.makefile("rb")
        assert b"data: first\n" in lines
        release.set()
        assert b"data: last\n" in lines

    # Not the threaded client, which reads and writes one TLS socket at once, and so now and then stalls.
    async def echo(text):
        url = f"wss://{front.gateway}/agent/echo/v1/"
        async with connect(url, ssl=front.tls, additional_headers=ALICE, proxy=None) as peer:
            await peer.send(text)
            return await asyncio.wait_for(peer.recv(), 30)

    with serve(lambda peer: peer.send(peer.recv()), "127.0.0.1", port := free_port()) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        mesh.sidecar("echo", port)
        assert asyncio.run(echo("hello")) == "hello"


def test_users_are_served_beside_slow_idle_and_oversized_connections(mesh, stock):
    limits = {"header_time": "3s", "held_body": "64KiB"}
    # So that 64 connections may be unauthenticated.
    few_files = ["prlimit", "--nofile=256"]
    front = start_gateway(mesh, max_calls=20, sections={"limits": limits, "wrapper": few_files})
    post = b"POST /call/stock/v1/peek HTTP/1.1\r\n"
    of_bob = post + b"X-API-Key: key-of-bob\r\n"
    kinds = {
        "silent": b"",
        "slow head": post + b"X-Slow: ",
        "idle after a 401": post + b"\r\n",
        "slow body with no key": post + b"Content-Length: 1000\r\n\r\n{",
        "idle HTTP/2": b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0",
    }
    with contextlib.ExitStack() as held:
        for _ in range(20):
            held.enter_context(dial(front, of_bob + b"Content-Length: 1000\r\n\r\n{"))
        wait_for(lambda: front.ask("POST", PEEK, BOB).status == 429)
        for sent in kinds.values():
            for _ in range(100):
                held.enter_context(dial(front, sent))
            assert front.ask("POST", PEEK, ALICE).json == front.ask("POST", PEEK, token("alice")).json
        for start in [post, of_bob]:
            for large in [b"X-Large: " + b"x" * 200_000 + b"\r\n", b"X-Many: x\r\n" * 300]:
                assert held.enter_context(dial(front, start + large + b"\r\n")).recv(12) == b"HTTP/1.1 413"
        huge = post + b"X-API-Key: key-of-alice\r\nContent-Length: 99999999999\r\n\r\n"
        assert held.enter_context(dial(front, huge)).recv(12) == b"HTTP/1.1 413"
        assert read_to_end(held.enter_context(dial(front, kinds["slow head"]))) == b""
        assert front.ask("POST", PEEK, ALICE).status == 200
    wait_for(lambda: front.ask("POST", PEEK, BOB).status == 200)


DATA, HEADERS, SETTINGS, PING = 0, 1, 4, 6
END_STREAM, ACK, END_HEADERS = 1, 1, 4
NO_WINDOW = b"\0\4\0\0\0\0"


def frame(kind, flags, stream, payload):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def hold_streams(front, method, path, key):
    """An HTTP/2 connection with 150 streams, whose bodies never end or, for a GET, whose responses get no window.

    Not both at once: closing such a connection fails a `debug_assert!` on h2's count of streams in a debug build.
    """
    fields = {":method": method, ":scheme": "https", ":authority": front.gateway, ":path": path}
    fields |= {"x-api-key": key} if key else {}
    block = b"".join(bytes([0, len(name), *name.encode(), len(text), *text.encode()]) for name, text in fields.items())
    sent = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0, 0, NO_WINDOW if method == "GET" else b"")
    for stream in range(1, 300, 2):
        if method == "GET":
            sent += frame(HEADERS, END_HEADERS | END_STREAM, stream, block)
        else:
            sent += frame(HEADERS, END_HEADERS, stream, block) + frame(DATA, 0, stream, b"{")
    connection = dial(front)
    if front.tls:
        context = ssl.create_default_context(cadata=b"".join(front.tls.get_ca_certs(binary_form=True)))
        context.set_alpn_protocols(["h2"])
        connection = context.wrap_socket(connection, server_hostname="127.0.0.1")
    connection.sendall(sent + frame(PING, 0, 0, b"all read"))
    received = b""
    while frame(PING, ACK, 0, b"all read") not in received:
        assert (data := connection.recv(65536)), "the gateway has closed the connection"
        received += data
    return connection


@pytest.mark.parametrize("has_tls", [True, False])
@pytest.mark.parametrize("method, path", [("POST", PEEK), ("GET", "/agent/stock/v1/large")])
def test_users_are_served_beside_slow_http2_streams(mesh, authority, has_tls, method, path):
    start_stock(
        mesh, lambda asked: "x" * 2**20 if asked.target == "/large" else {"user": asked.headers["envelope-user"]}
    )
    # One connection's streams would be more than the sidecar takes.
    front = start_gateway(mesh, authority if has_tls else None, max_calls=20, sections={"limits": {"streams": 100}})
    with contextlib.ExitStack() as held:
        for key in [None, "key-of-eve", "key-of-bob"] * 2:
            held.enter_context(hold_streams(front, method, path, key))
        assert wait_for(lambda: front.ask("POST", PEEK, BOB).json.get("key")) == "gateway.max_calls"
        assert front.ask("POST", PEEK, ALICE).json == {"user": "alice"}
        assert front.ask("GET", "/agent/stock/v1/peek", token()).json == {"user": "carol"}
    wait_for(lambda: front.ask("POST", PEEK, BOB).status == 200)


def test_a_stalled_handshake_ends(mesh, authority, stock):
    front = start_gateway(mesh, authority, sections={"limits": {"header_time": "1s"}})
    with dial(front, b"\x16\x03\x01\x02\x00\x01") as stalled:
        assert front.ask("POST", PEEK, ALICE).status == 200
        assert read_to_end(stalled) == b""


def test_a_stop_finishes_open_calls_and_takes_no_more(mesh, front):
    release = threading.Event()
    stock = start_stock(mesh, lambda request: {"ok": release.wait(60)})
    with ThreadPoolExecutor() as pool:
        call = pool.submit(front.ask, "POST", PEEK, ALICE)
        wait_for(lambda: stock.requests)
        front.process.terminate()
        wait_for(lambda: front.ask("GET", "/healthz").status == 503)
        assert front.ask("POST", PEEK, BOB).error == "overloaded"
        release.set()
    assert call.result().json == {"ok": True} and front.process.wait(30) == 0


VALID = {"url": "https://a.example", "tls": "off", "expose": ["agent://stock"], "api_keys": API_KEYS}


@pytest.mark.parametrize(
    "keys, cause",
    [
        ({"api_keys": {}}, "gateway: it has no way to authenticate"),
        ({"tls": None}, "tls"),
        ({"tls": "on"}, "gateway.tls: write {cert"),
        ({"tls": {"cert": "c", "key": "k"}, "url": "http://a.example"}, "gateway.url: a gateway with `tls`"),
        ({"url": "https://a.example/base"}, "gateway.url: write a scheme"),
        ({"expose": []}, "gateway.expose: list"),
        ({"origins": ["https://*.example"]}, "gateway.origins: write a scheme"),
        ({"scopes": ["a b"]}, "gateway.scopes: list"),
        ({"api_keys": {"a": "secret"}}, "gateway.api_keys.a: write `sha256:`"),
        ({"api_keys": dict.fromkeys("ab", API_KEYS["bob"])}, "a has this key too"),
        ({"jwt": [ISSUER | {"map": {"a": "b"}}]}, "gateway.jwt.0.map: a gateway's tokens name users"),
        ({"rate_limit": {"per_second": 0}}, "gateway.rate_limit.per_second: write a rate"),
    ],
)
def test_check_names_a_mistake(mesh, keys, cause):
    (mesh.folder / "c.yaml").write_text(yaml.safe_dump({"agent": "front", "gateway": VALID | keys}))
    result = mesh.cli("check", "c.yaml")
    assert result.returncode != 0 and cause in result.stderr


def test_the_guides_gateway_runs(mesh, stock):
    guide = (ROOT / "docs/guides/gateway.md").read_text()
    [first, full, *_], [start, call] = (re.findall(f"```{kind}\n(.*?)```", guide, re.DOTALL) for kind in ["yaml", "sh"])
    (mesh.folder / "full.yaml").write_text(full)
    (mesh.folder / "printed.yaml").write_text(mesh.cli("check", "full.yaml", "--print").stdout)
    mesh.cli("check", "printed.yaml").check_returncode()

    port = free_port()
    (mesh.folder / "front.yaml").write_text(first.replace("8443", str(port)))
    path = f"{Path(BINARY).parent}:{mesh.env['PATH']}"
    mesh.spawn("sh", "-c", f"{start.strip()} --outbound 0", env={"PATH": path}, port=port)
    output = subprocess.check_output(["sh", "-c", call.replace("8443", str(port))], env=mesh.env, cwd=mesh.folder)
    assert json.loads(output) == {"user": "alice"}


def test_two_meshes_with_different_authorities_call_each_other(mesh, authority):
    (mesh.folder / "other").mkdir()
    with Mesh(mesh.folder / "other") as other:
        agents = {each: start_stock(each) for each in [mesh, other]}
        fronts = {mesh: start_gateway(mesh, authority), other: start_gateway(other, theirs := Authority(other))}
        for near, far, ca, key, user in [(mesh, other, theirs, ALICE, "alice"), (other, mesh, authority, BOB, "bob")]:
            app = {"ca": ca.file, "headers": key}
            near.sidecar("partner", app=app | {"url": f"{fronts[far].public}/agent/stock/v1"})
            near.sidecar("tasks", app=app | {"url": f"{fronts[far].public}/a2a/stock/v1", "speaks": "a2a"})
            near.sidecar("tools", app=app | {"url": f"{fronts[far].public}/mcp", "speaks": "mcp"})
            orders = near.sidecar("orders", discovery={"static": {"agent://foreign/v1": [agents[far].sidecar.inbound]}})
            assert orders.call("GET", "/agent/partner/v1/peek").json == {"user": user}
            assert orders.call("POST", "/call/tasks/v1/peek", json={"a": 1}).json["data"] == {"user": user}
            assert orders.call("POST", "/call/tools/v1/stock__peek").json == {"user": user}
            assert len(agents[far].requests) == 3
            assert orders.call("GET", "/agent/foreign/v1/peek").error == "identity_mismatch"
