from core.conftest import background, mesh, shared_mesh, stall  # noqa: F401
