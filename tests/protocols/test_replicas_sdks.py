"""Each official SDK against three replicas, with its requests going through two callers in turn."""

import contextlib
import itertools
import re
import socket
import socketserver
import threading
from types import SimpleNamespace

import pytest
from harness import Mesh, free_port, listening, wait_for
from harness.sdks import Sdk
from operating.support import get

# Calls that ignored affinity would pass this many conversations less than once in a thousand runs.
CONVERSATIONS = 7


class InTurn(socketserver.BaseRequestHandler):
    """Passes one request to the server's next address, as a load balancer before two callers would."""

    def handle(self):
        head = b""
        while b"\r\n\r\n" not in head:
            if not (data := self.request.recv(65536)):
                return
            head += data
        head = re.sub(rb"(?i)\r\nconnection: keep-alive", b"", head).replace(b"\r\n", b"\r\nConnection: close\r\n", 1)
        host, port = next(self.server.addresses).split(":")
        with socket.create_connection((host, int(port))) as onward:
            onward.sendall(head)
            threading.Thread(target=copy, args=(self.request, onward), daemon=True).start()
            copy(onward, self.request)


def copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def world(sdk, start, tmp_path_factory):
    with (
        Mesh(tmp_path_factory.mktemp("mesh")) as mesh,
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), InTurn) as balancer,
    ):

        def serve(name, speaks, sdk=sdk):
            ports = [free_port() for _ in range(3)]
            sdk.spawn(mesh, f"replicas_{speaks}", *ports, port=ports[0])
            wait_for(lambda: all(map(listening, ports)))
            for port in ports:
                mesh.sidecar(name, port, app={"speaks": speaks})

        serve("tools", "mcp")
        port = free_port()
        callers = [start.caller(mesh, listen={"ports": {port: "agent://events"}}), start.caller(mesh, "other")]
        balancer.daemon_threads, balancer.addresses = True, itertools.cycle(caller.outbound for caller in callers)
        threading.Thread(target=balancer.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{balancer.server_address[1]}"
        yield SimpleNamespace(mesh=mesh, serve=serve, url=url, caller=callers[0], port=port)
        balancer.shutdown()


def test_tasks_and_contexts_are_found_and_all_tasks_are_listed(sdk, world):
    world.serve("asker", "a2a")
    made = []
    for binding in sdk.run(world.mesh, "replicas_a2a_client", f"{world.url}/agent/asker/v1"):
        assert len(binding["pairs"]) == 16 and all(first == second for first, second in binding["pairs"])
        assert len({first for first, _ in binding["pairs"][:12]}) > 1
        made += binding["made"]
        # Version 0.3 has no ListTasks.
        assert sorted(binding["listed"]) == (sorted(made) if sdk.major == "current" else [])


def assert_each_stays(conversations, count):
    assert [(len(replicas), len(set(replicas))) for replicas in conversations] == [(3, 1)] * count
    assert all(replicas[0].isdigit() for replicas in conversations)


def test_a_session_stays_at_its_replica(sdk, world):
    urls = [f"{world.url}/agent/tools/v1"] * CONVERSATIONS
    assert_each_stays(sdk.run(world.mesh, "replicas_mcp_client", "sessions", *urls), CONVERSATIONS)


def test_a_clients_successful_sessions_have_no_failed_call(sdk, world, start):
    caller = start.caller(world.mesh, "counted")
    sdk.run(world.mesh, "replicas_mcp_client", "sessions", *[f"{caller.url}/agent/tools/v1"] * 3)
    wait_for(lambda: caller.metric("open_calls") == 0)
    assert caller.metric("calls_total") >= 9 and get(caller, "/status")["failures"] == []


def test_a_call_in_several_rounds_stays_at_its_replica(sdk, world):
    if sdk.major == "previous":
        pytest.skip("rounds came with version 2026-07-28")
    urls = [f"{world.url}/agent/tools/v1"] * CONVERSATIONS
    assert_each_stays(sdk.run(world.mesh, "replicas_mcp_client", "rounds", *urls), CONVERSATIONS)


def test_a_session_of_the_older_transport_works_under_every_address(sdk, world):
    # Of TypeScript's SDKs, only the previous one can serve it.
    world.serve("events", "mcp", Sdk("node", "previous") if sdk.language == "node" else sdk)
    urls = [f"{world.url}/agent/events/any"] * CONVERSATIONS + [f"http://127.0.0.1:{world.port}"]
    # Node's fetch takes no proxy from the environment in all versions.
    urls += ["http://events.agent"] if sdk.language == "python" else []
    env = {"HTTP_PROXY": world.caller.url, "NO_PROXY": "127.0.0.1"}
    assert_each_stays(sdk.run(world.mesh, "replicas_mcp_client", "sse", *urls, env=env), len(urls))
