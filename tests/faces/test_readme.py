"""Runs the README's section on calling a FastAPI service over MCP and A2A."""

import re
import shlex
import sys

from harness import BINARY, ROOT, fetch, free_port, wait_for


def test_both_official_clients_get_the_services_reply(mesh):
    [section] = re.findall(r"## Any caller, any agent\n.*?```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    app, outbound = free_port(), free_port()
    ports = {"8000": str(app), "15001": str(outbound)}
    lines = re.sub("8000|15001", lambda port: ports[port[0]], section).splitlines()
    programs = {"python": sys.executable, "a2a-sidecar": BINARY}
    # tests/setup has installed what the first line does.
    _, serve, *clients = ([programs.get(word, word) for word in shlex.split(line.rstrip("&"))] for line in lines)
    mesh.spawn(*serve[:2], "--outbound", outbound, *serve[2:], cwd=ROOT, port=app)
    wait_for(lambda: b"look_up" in fetch(f"127.0.0.1:{outbound}", "GET", "/api/v1/agents").body, "the skill")
    assert len(clients) == 2
    for client in clients:
        process = mesh.spawn(*client, cwd=ROOT)
        assert process.wait(60) == 0 and "'name': 'green tea'" in process.log.read_text()
