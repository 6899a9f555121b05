import pytest
from core.conftest import PatientMesh, background, stall  # noqa: F401
from durable.support import QUICK


class DurableMesh(PatientMesh):
    """Its sidecars try again soon."""

    def sidecar(self, name, agent=None, /, delivery=None, **options):
        return super().sidecar(name, agent, delivery=QUICK | (delivery or {}), **options)


@pytest.fixture
def mesh(tmp_path):
    with DurableMesh(tmp_path) as mesh:
        yield mesh


@pytest.fixture
def orders(mesh):
    """A sender that has no agent."""
    return mesh.sidecar("orders")
