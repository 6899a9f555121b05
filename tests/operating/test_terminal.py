"""What every command does for a terminal: colour, harmless text, completions and advice."""

import contextlib
import json
import os
import pty
import re
import subprocess

import pytest
from harness import BINARY, Reply, free_port, wait_for
from operating.support import HOSTILE, STOCK, command, get, is_harmless, tap_command


def on_terminal(mesh, *arguments, **env):
    ours, theirs = pty.openpty()
    plain = {name: value for name, value in mesh.env.items() if "COLOR" not in name} | {"TERM": "xterm"}
    with subprocess.Popen([BINARY, *arguments], stdout=theirs, stderr=theirs, env=plain | env):
        os.close(theirs)
        output = b""
        # Linux ends a terminal's output with an error.
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                output += chunk
    return output.decode().replace("\r\n", "\n")


def without_colour(text):
    return re.sub(r"\x1b\[\d+m", "", text)


@pytest.mark.parametrize("arguments", [["status", "orders"], ["graph"], ["status", "--agent", "nobody"]])
def test_colour_is_only_for_a_terminal_that_wants_it(mesh, arguments):
    mesh.serve("orders")
    coloured, piped = on_terminal(mesh, *arguments), mesh.cli(*arguments)
    assert "\x1b[" in coloured
    assert without_colour(coloured) == on_terminal(mesh, *arguments, NO_COLOR="1") == piped.stdout + piped.stderr


def test_no_command_hands_an_agents_text_to_the_terminal(mesh):
    raw = json.dumps({"text": HOSTILE}, ensure_ascii=False).encode()
    mesh.serve("stock", lambda request: Reply(500, raw, {"Content-Type": "application/json"}))
    orders = mesh.sidecar("orders", delivery={"max_attempts": 1})
    taps = [tap_command(orders, "--payloads", "-n", 1, *form) for form in [[], ["--json"]]]
    orders.send(STOCK, HOSTILE, HOSTILE, message_id=HOSTILE, session_id=HOSTILE + "s")
    orders.send(STOCK, HOSTILE, HOSTILE, message_id=HOSTILE, requires_ack=True)
    wait_for(lambda: get(orders, "/dead-letters"))
    text, document = (lines() for lines in taps)
    assert len(text) == 3 and is_harmless("".join(text + document)) and json.loads(document[0])["action"] == HOSTILE

    for arguments in [
        ["status"],
        ["status", "--message", HOSTILE],
        ["dead-letters", "list"],
        ["dead-letters", "show", HOSTILE],
    ]:
        for form in [[], ["--json"]]:
            text = on_terminal(mesh, *arguments, *form, "--admin", orders.admin, NO_COLOR="1")
            assert "\\u202e" in text and is_harmless(text) and "\nb" not in text
    text = on_terminal(mesh, "send", STOCK, "work", "--admin", orders.admin, NO_COLOR="1")
    assert is_harmless(text) and json.loads(text.splitlines()[0])["payload"] == {"text": HOSTILE}


@pytest.mark.parametrize(
    "arguments", [["status"], ["status", "stock"], ["status", "--message", "m"], ["tap"], ["graph"]]
)
def test_a_wrong_address_gets_advice(shared_mesh, arguments):
    orders, other = shared_mesh.sidecar("orders"), shared_mesh.agent(lambda request: b"<html>")
    for flags, advice in [
        (["--admin", f"127.0.0.1:{free_port()}"], "start one with `a2a-sidecar run`"),
        (["--admin", orders.metrics], "is not a sidecar's admin address"),
        (["--admin", orders.outbound], "is not a sidecar's admin address"),
        (["--admin", f"127.0.0.1:{other.port}"], "is not a sidecar's admin address"),
        (["--agent", "nobody"], "start one, or give --admin"),
    ]:
        result = shared_mesh.cli(*arguments, *flags)
        assert (result.returncode, result.stdout) == (1, "") and advice in result.stderr


def test_the_only_sidecar_needs_no_flag_and_several_are_listed(mesh):
    orders = mesh.sidecar("orders")
    assert "agent://orders/v1" in mesh.cli("status").stdout
    stock = mesh.sidecar("stock")
    assert all(f"--admin {sidecar.admin}" in mesh.cli("status").stderr for sidecar in [orders, stock])
    assert STOCK in mesh.cli("status", "--agent", "stock").stdout and STOCK in command(stock, "status")


def test_bash_completes_commands_flags_and_values(mesh):
    def complete(*words):
        ask = f'COMP_WORDS=(a2a-sidecar "$@"); COMP_CWORD=$#; {function} a2a-sidecar "${{@: -1}}" "${{COMP_WORDS[-2]}}"'
        argv = ["bash", "-c", f'{script}\n{ask}; echo "${{COMPREPLY[@]}}"', "bash", *words]
        return subprocess.run(argv, capture_output=True, text=True, check=True).stdout.split()

    script = mesh.cli("completions", "bash").stdout
    function = re.search(r"complete -F (\S+)", script)[1]
    assert complete("sta") == ["status"]
    assert complete("tap", "--pa") == ["--payloads"]
    assert complete("dead-letters", "replay", "--al") == ["--all"]
    assert complete("graph", "--format", "m") == ["mermaid"]
    for shell in ["zsh", "fish"]:
        assert "payloads" in mesh.cli("completions", shell).stdout
