import sys
from pathlib import Path

import pytest
from harness import fetch, wait_for


@pytest.fixture
def serve(mesh):
    """Starts the sidecar of `tools`: with server.py in a manner, or with another command."""

    def serve(command="handshake", env=None, up=True, **config):
        if isinstance(command, str):
            command = [sys.executable, Path(__file__).with_name("server.py"), command]
        app = {"speaks": "mcp", "stdio": True}
        sidecar = mesh.sidecar("tools", arguments=["--", *command], env=env, app=app, **config)
        if up:
            wait_for(lambda: fetch(sidecar.metrics, "GET", "/readyz").status == 200, "the server", seconds=120)
        return sidecar

    return serve


@pytest.fixture
def caller(mesh):
    return lambda name="caller": mesh.sidecar(name, outbound={"default": {"timeouts": {"connect": "30s"}}})
