import sys
import threading

import pytest
from harness import free_port
from websockets.sync.server import serve

from .echo import Echo
from .pair import PROGRAMS, Pair
from .wire import RawAgent


@pytest.fixture
def raw_agent():
    agents = []

    def start(answer, port=None):
        agents.append(RawAgent(answer, port))
        return agents[-1]

    yield start
    for agent in agents:
        agent.stop()


@pytest.fixture
def pair(mesh, raw_agent):
    """Starts a Pair in front of a port, or of a RawAgent with the given answer."""

    def start(agent, **options):
        return Pair(mesh, raw_agent(agent) if callable(agent) else agent, **options)

    return start


@pytest.fixture
def echo():
    echo = Echo()
    options = {
        "process_request": echo.screen,
        "max_size": None,
        "select_subprotocol": echo.choose,
    }
    with serve(echo.talk, "127.0.0.1", echo.port, **options) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield echo


@pytest.fixture
def grpc_agent(mesh):
    port = free_port()
    process = mesh.spawn(sys.executable, PROGRAMS / "grpc_agent.py", port, port=port)
    process.port = port
    return process
