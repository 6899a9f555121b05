from core.conftest import shared_mesh  # noqa: F401
from durable.conftest import mesh  # noqa: F401
