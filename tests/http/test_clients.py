"""Real clients against real servers, by every way of addressing that each client allows."""

import fcntl
import os
import subprocess
import sys
import zlib

import pytest
from harness import Mesh, free_port, program

from .pair import BASE, PROGRAMS, Pair

pytestmark = pytest.mark.servers

GUNICORN = "-m gunicorn servers:wsgi --timeout 0 --bind 127.0.0.1:{}"
SERVERS = {
    "gunicorn": GUNICORN,
    "gunicorn-threads": f"{GUNICORN} --threads 8",
    "uvicorn": "-m uvicorn servers:asgi --lifespan off --port {}",
    "node": "server.mjs {}",
}


def echo(method, target, size=0, status=200):
    return f"{status}|b=2,a=1|{method} {target} {size} {zlib.adler32(b'x' * size)}"


STEPS = {
    "GET {}/a%2Fb//c/?x=1&x=&y 0": echo("GET", "/a%2Fb//c/?x=1&x=&y"),
    "POST {}/small 5": echo("POST", "/small", 5),
    "POST {}/large 2000000": echo("POST", "/large", 2_000_000),
    "PUT {}/chunked -100000": echo("PUT", "/chunked", 100_000),
    "HEAD {}/head 0": "200|b=2,a=1|",
    "DELETE {}/empty 0": "204||",
    "GET {}/missing 0": echo("GET", "/missing", status=404),
    "POST {}/moved 5": echo("POST", "/landed", 5),
    "GET {}/events 0": "200||data: first",
    "GET {}/cut 0": "failed",
    "GET {}/again 0": echo("GET", "/again"),
}


@pytest.fixture(scope="module", params=SERVERS)
def served(request, tmp_path_factory):
    with Mesh(tmp_path_factory.mktemp("served")) as mesh:
        port, runner = free_port(), program("node") if request.param == "node" else sys.executable
        env = {"HOME": str(mesh.folder), "PYTHONDONTWRITEBYTECODE": "1"}
        mesh.spawn(runner, *SERVERS[request.param].format(port).split(), port=port, cwd=PROGRAMS, env=env)
        yield Pair(mesh, port)


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A folder with the Go and Java clients, which pytest's workers share."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "clients"
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "client").exists():
            subprocess.run([program("javac"), "-d", folder, PROGRAMS / "MatrixClient.java"], check=True)
            subprocess.run([program("go"), "build", "-o", folder / "client", PROGRAMS / "client.go"], check=True)
    return folder


def command(client, built):
    if client == "go":
        return [built / "client"]
    if client == "java":
        return [program("java"), "-XX:TieredStopAtLevel=1", "-cp", built, "MatrixClient"]
    if client == "node":
        return [program("node"), PROGRAMS / "client.mjs"]
    return [sys.executable, PROGRAMS / "clients.py", client]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("client", ["curl", "requests", "httpx", "node", "java", "go"])
def test_a_client_gets_from_a_server_what_it_gets_directly(served, built, client):
    def check(bases, **env):
        expected = [(step.format(base), line) for base in bases for step, line in STEPS.items()]
        # Called directly, Node takes a cut reply for a whole one if it says `Connection: close`.
        steps, lines = zip(*(pair for pair in expected if pair[0] != f"GET {direct}/cut 0"), strict=True)
        argv, env = [*command(client, built), *steps], served.caller.mesh.env | env
        output = subprocess.run(argv, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
        assert dict(zip(steps, output.splitlines(), strict=True)) == dict(zip(steps, lines, strict=True))

    direct = f"http://127.0.0.1:{served.agent}"
    check([direct, f"http://127.0.0.1:{served.port}", served.caller.url + BASE])
    # Node 20's fetch takes no proxy.
    if client != "node":
        java = f"-Dhttp.proxyHost=127.0.0.1 -Dhttp.proxyPort={served.outbound_port}"
        check(["http://inventory.agent"], http_proxy=served.caller.url, JAVA_TOOL_OPTIONS=java)
    served.wait_until_no_call_is_open()
