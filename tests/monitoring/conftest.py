from core.conftest import mesh, shared_mesh  # noqa: F401
