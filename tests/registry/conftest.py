import pytest

from .center import Center


@pytest.fixture
def center(mesh):
    return Center(mesh).start()
