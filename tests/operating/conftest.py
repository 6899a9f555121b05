from core.conftest import background, mesh, shared_mesh, stall

__all__ = ["background", "mesh", "shared_mesh", "stall"]
