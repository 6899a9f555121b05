import pytest

from .support import Authority, CompanyProxy


@pytest.fixture
def authority(mesh):
    return Authority(mesh)


@pytest.fixture
def company_proxy():
    with CompanyProxy() as proxy:
        yield proxy
        proxy.shutdown()
