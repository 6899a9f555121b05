"""When a stdio server's processes start and end, and what becomes of all else that they write."""

import os
import signal
import time

import pytest
from harness import fetch, wait_for
from stdio.support import Client, is_running, received


def is_ready(sidecar):
    return fetch(sidecar.metrics, "GET", "/readyz").status == 200


def test_a_process_ends_with_its_session(serve, caller):
    server, client = serve(), Client(caller()).initialize()
    pid = client.pid
    assert client.http("DELETE").response.status == 200
    wait_for(lambda: not is_running(pid) and server.metric("stdio_processes") == 0)
    assert client.start("echo").response.status == 404


def test_an_idle_process_ends_and_one_with_a_listener_stays(serve, caller):
    serve(limits={"stdio_idle": "2s"})
    sidecar = caller()
    listening = Client(sidecar).initialize()
    stream = listening.http("GET")
    assert stream.response.status == 200
    kept, idle = listening.pid, [Client(sidecar).initialize().pid, Client(sidecar).pid]
    wait_for(lambda: not any(map(is_running, idle)))
    assert listening.pid == kept
    assert Client(sidecar).pid not in idle


def test_a_death_fails_the_open_call_and_the_next_gets_a_new_process(serve, caller):
    server, sidecar = serve(), caller()
    session, stateless = Client(sidecar).initialize(), Client(sidecar)
    pids = [session.pid, stateless.pid]
    for client in [session, stateless]:
        assert "exited with status 7" in str(next(client.start("exit")))
    assert session.start("echo").response.status == 404
    assert stateless.pid not in pids
    assert Client(sidecar).initialize().pid not in pids
    assert [line["pid"] for line in server.logs("the MCP server ended")] == pids
    assert is_ready(server)


def test_at_the_limit_the_longest_idle_process_makes_room(serve, caller):
    server, sidecar = serve(limits={"stdio_processes": 3}), caller()
    sessions = [Client(sidecar).initialize() for _ in range(3)]
    pids = [session.pid for session in sessions]
    assert Client(sidecar).initialize().pid not in pids
    assert server.metric("stdio_processes") == 3
    assert sessions[0].start("echo").response.status == 404
    assert sessions[2].pid == pids[2]


def test_a_sender_with_many_sessions_makes_room_with_its_own(serve, caller):
    server, busy = serve(limits={"stdio_processes": 3}), caller("busy")
    quiet = Client(caller("quiet")).initialize()
    pid, sessions = quiet.pid, [Client(busy).initialize() for _ in range(2)]
    # A process may be ended only once it has been idle for 2 s, and nothing shows that it has.
    time.sleep(2.5)
    Client(busy).initialize()
    assert (quiet.pid, sessions[0].start("echo").response.status, server.metric("stdio_processes")) == (pid, 404, 3)


def test_one_sender_cannot_keep_all_processes_but_open_calls_are_never_cut(serve, caller, mesh):
    serve(limits={"stdio_processes": 2})
    a, b = caller("a"), caller("b")
    sessions = [Client(a).initialize() for _ in range(2)]
    streams = [session.http("GET") for session in sessions]
    assert [stream.response.status for stream in streams] == [200, 200]
    pid, call = sessions[0].pid, sessions[0].start("hang")
    wait_for(lambda: received(mesh, pid)[-1]["params"].get("name") == "hang")
    other = Client(b).initialize()
    assert list(streams[1]) == []
    stream = other.http("GET")
    assert stream.response.status == 200
    refused = Client(b).request("initialize")
    assert "all 2 processes of the MCP server are in use" in str(next(refused))
    assert sessions[0].pid == pid
    call.close()


@pytest.mark.parametrize("ending", ["drain", "kill", "session"])
def test_nothing_is_left_of_a_server_that_will_not_exit(serve, caller, ending):
    server, client = serve(), Client(caller()).initialize()
    pids = client.call("linger").values()
    assert all(map(is_running, pids))
    if ending == "drain":
        assert server.stop() == 0
        assert not any(map(is_running, pids))
    elif ending == "kill":
        server.kill()
    else:
        assert client.http("DELETE").response.status == 200
    wait_for(lambda: not any(map(is_running, pids)))


def test_a_drain_lets_an_open_call_finish(serve, caller, mesh):
    server, client = serve(), Client(caller()).initialize()
    pid, stream = client.pid, client.http("GET")
    assert stream.response.status == 200
    os.kill(pid, signal.SIGSTOP)
    before, call = server.metric("open_calls"), client.start("echo", late=True)
    wait_for(lambda: server.metric("open_calls") > before)
    server.process.terminate()
    wait_for(lambda: server.logs("draining"))
    os.kill(pid, signal.SIGCONT)
    assert next(call)["result"]["structuredContent"]["late"]
    assert (server.process.wait(20), is_running(pid)) == (0, False)


def test_a_missing_program_is_reported_and_the_agent_is_not_up(serve, mesh):
    server = serve(["no-such-server"], up=False)
    [first, *_] = wait_for(lambda: server.logs("the MCP server cannot start"))
    assert "no-such-server: No such file or directory" in first["cause"]
    assert not is_ready(server)
    assert "down; its log says why the MCP server cannot start" in mesh.cli("status").stdout


def test_the_agent_is_up_only_while_its_server_can_start(serve, caller, mesh):
    broken = mesh.folder / "broken"
    broken.touch()
    server = serve(up=False)
    assert "exited with status 1" in wait_for(lambda: server.logs("the MCP server cannot start"))[0]["cause"]
    assert (server.logs("MCP server stderr")[0]["text"], is_ready(server)) == ("no API key is set", False)
    broken.unlink()
    wait_for(lambda: is_ready(server))
    broken.touch()
    refusal = str(next(Client(caller()).request("initialize")))
    assert "exited with status 1" in refusal
    assert "API key" not in refusal
    wait_for(lambda: not is_ready(server))


def test_other_lines_on_stdout_do_not_break_a_session(serve, caller):
    server, client = serve(), Client(caller()).initialize()
    lines = ["Listening...", "", "\xff\xfe", '{"id": 2, "level": "info"}', "[1]", 'sent {"secret', "null\r"]
    assert client.call("print", text="\n".join(lines) + "\n")["pid"] == client.pid
    logged = lambda: server.logs("the MCP server wrote a line that is not JSON-RPC")  # noqa: E731
    wait_for(lambda: len(logged()) == 6)
    assert [line["text"] for line in logged()] == ["Listening...", "\ufffd\ufffd", "", "[1]", "sent", "null"]


def test_a_message_may_have_a_byte_order_mark_and_a_windows_line_end(serve, caller):
    serve()
    client = Client(caller()).initialize()
    text = '\xef\xbb\xbf{"jsonrpc": "2.0",\r"method": "notifications/message"}\r\n'
    assert next(client.start("print", text=text)) == {"jsonrpc": "2.0", "method": "notifications/message"}


def test_a_response_over_the_limit_fails_only_its_call(serve, caller):
    serve(limits={"held_body": "1MiB"})
    client = Client(caller()).initialize()
    assert len(client.call("large", size=1_000_000)["text"]) == 1_000_000
    reply = next(client.start("large", id="big", size=3_000_000))
    assert (reply["id"], "limits.held_body" in reply["error"]["message"]) == ("big", True)
    assert client.call(text="y" * 900_000)["text"] == "y" * 900_000


def test_stderr_is_logged_as_text_and_at_a_bounded_rate(serve, caller):
    server, client = serve(telemetry={"log": "json"}), Client(caller()).initialize()
    client.call("log", text='\x1b[2J"\xff\r\n' + "x" * 5000 + "\n")
    client.call("log", text="flood\n", times=50_000)
    server.stop()
    texts = [line["text"] for line in server.logs("MCP server stderr")]
    assert texts[:3] == ['\x1b[2J"\ufffd', "x" * 4096, "x" * 904]
    assert "\x1b" not in server.process.log.read_text()
    dropped = server.logs("the MCP server writes too much to log; lines were dropped")
    assert len(texts) < 5000
    assert len(texts) + sum(line["lines"] for line in dropped) == 50_003


def test_a_reload_keeps_the_sessions(serve, caller):
    server, client = serve(), Client(caller()).initialize()
    pid = client.pid
    server.reload(app=server.config["app"] | {"header_case": "title"})
    assert client.pid == pid


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["--stdio"], "<CMD>"),
        (["--stdio", "--app", "8080", "--", "x"], "cannot be used with"),
        (["--stdio", "--speaks", "a2a", "--", "x"], "needs `speaks: mcp`"),
        (["--set", "app: {speaks: mcp, stdio: true}"], "needs the MCP server's command"),
        (["--set", "app: {url: 8080}", "--stdio", "--", "x"], "is for an agent with a port"),
        (["--set", "limits: {stdio_processes: 1}", "--stdio", "--", "x"], "must be 2 to 1024"),
    ],
)
def test_a_wrong_command_line_is_refused_with_its_cause(mesh, arguments, cause):
    outcome = mesh.cli("run", "--agent", "tools", *arguments)
    assert (outcome.returncode != 0, cause in outcome.stderr) == (True, True), outcome.stderr
