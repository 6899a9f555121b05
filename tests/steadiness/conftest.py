from core.conftest import background, mesh, stall  # noqa: F401
