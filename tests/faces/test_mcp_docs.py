"""Runs the examples of the guide to the mesh as an MCP server."""

import json
import os
import re
import subprocess
from pathlib import Path

from harness import BINARY, ROOT

GUIDE = (ROOT / "docs/guides/mesh-as-mcp-server.md").read_text()


def block(language):
    [found] = re.findall(f"```{language}\n(.*?)```", GUIDE, re.DOTALL)
    return found


def test_the_examples_call_a_tool(mesh):
    agent = mesh.agent(lambda request: {"at": request.target})
    mesh.sidecar("stock", agent, actions={"count": {"http": "GET /stock/{product_id}"}})
    (mesh.folder / "assistant.yaml").write_text(block("yaml"))
    server, request = json.loads(block("json"))["mcpServers"]["mesh"], json.loads(block("sh").split("'")[1])
    env = mesh.env | {"A2A_SIDECAR_URL": mesh.sidecar("caller").url, "PATH": f"{Path(BINARY).parent}:{os.defpath}"}
    for argv in [["sh", "-c", block("sh")], [server["command"], *server["args"], "--config", "assistant.yaml"]]:
        output = subprocess.check_output(argv, input=json.dumps(request), env=env, cwd=mesh.folder, text=True)
        assert json.loads(output)["result"]["structuredContent"] == {"at": "/stock/P1001"}
