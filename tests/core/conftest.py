from concurrent.futures import ThreadPoolExecutor

import pytest
from core.support import Stall
from harness import Mesh


class PatientMesh(Mesh):
    """On a busy machine a handshake can outlast the default `timeouts.connect`, which would add a retry."""

    def sidecar(self, name, agent=None, /, outbound=None, **options):
        routes = dict(outbound or {})
        default = routes.get("default", {})
        routes["default"] = default | {"timeouts": {"connect": "30s"} | default.get("timeouts", {})}
        return super().sidecar(name, agent, outbound=routes, **options)

    def serve(self, name, answer=None, **config):
        """An agent, whose sidecar is its `sidecar`."""
        agent = self.agent(answer)
        agent.sidecar = self.sidecar(name, agent, **config)
        return agent


@pytest.fixture
def mesh(tmp_path):
    with PatientMesh(tmp_path) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def shared_mesh(tmp_path_factory):
    with PatientMesh(tmp_path_factory.mktemp("mesh")) as mesh:
        yield mesh


@pytest.fixture
def background():
    """Starts a function in a thread, and gives its future."""
    pool = ThreadPoolExecutor(64)
    yield pool.submit
    pool.shutdown(wait=False)


@pytest.fixture
def stall():
    stall = Stall()
    yield stall
    stall.release()
