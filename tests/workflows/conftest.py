import pytest
from core.conftest import background  # noqa: F401
from durable.conftest import mesh  # noqa: F401
from workflows.support import Shop


@pytest.fixture
def shop(mesh):  # noqa: F811
    with Shop(mesh) as shop:
        yield shop
