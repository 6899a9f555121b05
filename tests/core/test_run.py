"""`run`, with and without an agent's command."""

import contextlib
import json
import resource
import signal
import socket
import sys

import pytest
from harness import BINARY, fetch, free_port, listening, wait_for

RUN = ["run", "--agent", "worker", "--outbound", "0"]


def start(mesh, *arguments):
    """A sidecar from flags alone, and its `ready` event."""
    process = mesh.spawn(BINARY, "run", *arguments)
    lines = wait_for(lambda: [line for line in process.log.read_text().split("\n")[:-1] if '"ready"' in line])
    return process, json.loads(lines[0])


def test_an_unmodified_program_is_reached_through_the_mesh(mesh):
    (mesh.folder / "hello.txt").write_text("hello")
    port = free_port()
    server = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", port]
    _, ready = start(mesh, "--agent", "files", "--app", port, "--outbound", "0", "--", *server)
    wait_for(lambda: listening(port))
    assert ready["agent"] == "agent://files/v1"
    assert mesh.sidecar("reader").call("GET", "/agent/files/v1/hello.txt").body == b"hello"


def test_the_local_mesh_listens_on_loopback_only(mesh):
    _, ready = start(mesh, *RUN[1:])
    assert all(ready[listener].startswith("127.0.0.1:") for listener in ["outbound", "inbound", "admin", "metrics"])


def test_flags_override_the_file(mesh):
    agent, port = mesh.agent(), free_port()
    file = mesh.folder / "sidecar.yaml"
    file.write_text(f"agent: old\napp: {{url: {free_port()}}}\nlisten: {{outbound: {free_port()}}}\n")
    flags = ["--agent", "agent://new/v2", "--app", f"http://127.0.0.1:{agent.port}", "--speaks", "envelope"]
    start(mesh, "--config", file, *flags, "--outbound", "127.0.0.1:0", "--port", f"{port}=agent://new/v2")
    assert fetch(f"127.0.0.1:{port}", "POST", "/ping", json={}).status == 200
    assert agent.requests[0].json["header"]["recipient"] == "agent://new/v2"


def test_the_agent_reaches_others_by_its_environment(mesh):
    mesh.serve("echo", lambda request: request.target)
    script = (
        "import os, urllib.request as http\n"
        "print(http.urlopen('http://echo.agent/proxied').read().decode())\n"
        "print(http.urlopen(os.environ['A2A_SIDECAR_URL'] + '/agent/echo/v1/based').read().decode())\n"
    )
    result = mesh.cli(*RUN, "--", sys.executable, "-c", script)
    assert (result.returncode, result.stdout) == (0, '"/proxied"\n"/based"\n')


def test_the_agent_has_the_standard_input_and_its_own_arguments(mesh):
    result = mesh.cli(*RUN, "--", "sh", "-c", 'cat; printf "%s|" "$@"', "sh", "--agent", "a b", input="typed|")
    assert result.stdout == "typed|--agent|a b|"


def test_the_agent_keeps_the_limit_on_open_files_that_it_would_have_had(mesh):
    limit = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 300)
    process = mesh.spawn(
        "sh", "-c", f'ulimit -Sn {limit}; exec "$@"', "sh", BINARY, *RUN, "--", "sh", "-c", "ulimit -Sn"
    )
    assert process.wait(60) == 0
    assert str(limit) in process.log.read_text().splitlines()


@pytest.mark.parametrize("script, status", [("exit 0", 0), ("exit 7", 7), ("kill -KILL $$", 137)])
def test_the_exit_status_is_the_agents(mesh, script, status):
    assert mesh.cli(*RUN, "--", "sh", "-c", script).returncode == status


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2"])
def test_signals_are_forwarded(mesh, name):
    script = (
        f"import os, signal, time; signal.signal(signal.{name}, lambda number, _: os._exit(number + 20));"
        "open('waiting', 'w'); time.sleep(120)"
    )
    process, _ = start(mesh, *RUN[1:], "--", sys.executable, "-c", script)
    wait_for((mesh.folder / "waiting").exists)
    process.send_signal(signal.Signals[name])
    assert process.wait(60) == signal.Signals[name] + 20


def test_an_agent_that_is_stopping_can_still_call(mesh):
    peer = mesh.serve("peer")
    script = (
        "import signal, urllib.request as http; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]);"
        "open('waiting', 'w'); signal.sigwait([signal.SIGTERM]); http.urlopen('http://peer.agent/goodbye')"
    )
    process, _ = start(mesh, *RUN[1:], "--", sys.executable, "-c", script)
    wait_for((mesh.folder / "waiting").exists)
    process.terminate()
    assert process.wait(60) == 0
    assert peer.requests[0].target == "/goodbye"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_sidecar_alone_stops_cleanly(mesh, number):
    process, _ = start(mesh, *RUN[1:])
    process.send_signal(number)
    assert process.wait(60) == 0


def test_a_busy_default_port_is_avoided_only_for_an_agent_that_is_told(mesh):
    with socket.socket() as taken:
        taken.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # If another program has the port, it is just as busy.
        with contextlib.suppress(OSError):
            taken.bind(("127.0.0.1", 15001))
            taken.listen()
        told = mesh.cli("run", "--agent", "a", "--", "sh", "-c", "echo $A2A_SIDECAR_URL")
        alone = mesh.cli("run", "--agent", "a")
    assert told.stdout.startswith("http://127.0.0.1:") and ":15001" not in told.stdout
    assert alone.returncode == 1 and "127.0.0.1:15001" in alone.stderr and "--outbound" in alone.stderr


def test_a_busy_port_that_was_asked_for_is_an_error(mesh):
    port = mesh.agent().port
    result = mesh.cli("run", "--agent", "a", "--outbound", port, "--", "echo", "started")
    assert (result.returncode, result.stdout) == (1, "")
    assert f"127.0.0.1:{port}" in result.stderr


@pytest.mark.parametrize(
    "arguments, hint",
    [
        ([], "--agent"),
        (["--agent", "two words"], "DNS label"),
        (["--agent", "a", "--app", "ftp://127.0.0.1:1/x"], "http://HOST:PORT"),
        (["--agent", "a", "--speaks", "morse"], "envelope"),
        (["--agent", "a", "--speaks", "envelope"], "--app"),
        (["--agent", "a", "--outbound", "0.0.0.0:0"], "loopback"),
        (["--agent", "a", "--port", "8081"], "PORT=URI"),
        (["--config", "missing.yaml"], "missing.yaml"),
        ([*RUN[1:], "--", "./no-such-program"], "cannot start ./no-such-program"),
    ],
)
def test_bad_arguments_name_the_fix(mesh, arguments, hint):
    result = mesh.cli("run", *arguments)
    assert result.returncode in (1, 2)
    assert hint in result.stderr
