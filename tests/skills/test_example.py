"""Runs the commands of examples/restock, and kills every process in the middle of the run."""

import os
import re
import shlex
import signal
import sys

from harness import BINARY, ROOT, free_port, listening, wait_for

FOLDER = ROOT / "examples/restock"


def test_the_workflow_chains_three_protocols_and_survives_kill_9(mesh):
    ports = {"9001": free_port(), "9002": free_port()}
    readme = re.sub("900[12]", lambda old: str(ports[old[0]]), (FOLDER / "README.md").read_text())
    servers, start, letter = re.findall(r"```\w+\n(.*?)\n```", readme, re.DOTALL)

    def spawn(line):
        words = [sys.executable if word == "python" else word for word in shlex.split(line.removesuffix("&"))[1:]]
        flags = ["--outbound", "127.0.0.1:0"] if words[0] == "run" else []
        return mesh.spawn(BINARY, words[0], *flags, *words[1:], cwd=FOLDER)

    def start_all():
        sidecars = [spawn(line) for line in servers.splitlines()]
        wait_for(lambda: all('"ready"' in sidecar.log.read_text() for sidecar in sidecars), "the sidecars", seconds=90)
        return sidecars, spawn(start)

    sidecars, waiting = start_all()
    wait_for(lambda: "writing a letter" in sidecars[2].log.read_text(), "the last step", seconds=90)
    for process in [*sidecars, waiting]:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    wait_for(lambda: not any(map(listening, ports.values())), "the agents to end")
    assert "GET /products/P1001" in sidecars[0].log.read_text()

    sidecars, waiting = start_all()
    assert (waiting.wait(90), letter in waiting.log.read_text()) == (0, True)
    assert "writing a letter" in sidecars[2].log.read_text()
    assert "GET /products" not in sidecars[0].log.read_text()


def test_the_guides_calls_get_the_replies_that_it_shows(mesh):
    guide = (ROOT / "docs/guides/calling-mcp-and-a2a-agents.md").read_text()
    commands, shown = re.findall(r"```\w+\n(.*?)\n```", guide, re.DOTALL)[:2]
    notes, shouter = free_port(), free_port()
    mesh.spawn(sys.executable, ROOT / "examples/mcp/server.py", notes, port=notes)
    mesh.spawn(sys.executable, ROOT / "examples/a2a/agent.py", shouter, free_port(), port=shouter)
    mesh.sidecar("notes", notes, app={"speaks": "mcp"})
    mesh.sidecar("shouter", shouter, app={"speaks": "a2a"})
    caller = mesh.sidecar("caller")
    for command, reply in zip(commands.splitlines(), shown.splitlines(), strict=True):
        curl = mesh.spawn("sh", "-c", command, env={"A2A_SIDECAR_URL": caller.url})
        assert curl.wait(60) == 0
        assert re.fullmatch(re.escape(reply).replace("…", ".+"), curl.log.read_text())
