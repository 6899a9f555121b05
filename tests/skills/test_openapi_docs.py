"""Runs the examples of the page on OpenAPI."""

import re
import subprocess
import sys
from pathlib import Path

import yaml
from harness import ROOT, free_port

PAGE = (ROOT / "docs/guides/openapi.md").read_text()


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_configs_and_the_call_work_with_fastapi(mesh):
    port, apps = free_port(), Path(__file__).parent / "apps"
    server = mesh.spawn(sys.executable, "-B", "-m", "uvicorn", "warehouse:app", "--port", port, port=port, cwd=apps)
    first, chosen = (text.replace("8080", str(port)) for text in blocks("yaml"))
    mesh.sidecar("stock", **yaml.safe_load(first))
    env = mesh.env | {"A2A_SIDECAR_URL": mesh.sidecar("orders").url}
    subprocess.run(["bash", "-ec", blocks("sh")[0]], env=env, check=True)
    assert re.search(r"gets `(POST \S+)`", PAGE)[1] in server.log.read_text()

    (mesh.folder / "chosen.yaml").write_text(chosen)
    assert re.findall(r"^  (\w+)", mesh.cli("check", "chosen.yaml").stdout, re.MULTILINE) == ["count", "reserve"]
