import contextlib

import pytest
from harness import Mesh

from .cluster import Cluster
from .node import Node
from .release import Release


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with Mesh(tmp_path_factory.mktemp("cluster")) as mesh:
        yield Cluster(mesh)


@pytest.fixture
def node(cluster, mesh):
    with contextlib.closing(Node(cluster, mesh)) as node:
        yield node


@pytest.fixture
def release(cluster, node):
    """Not yet installed. Its namespace is labelled, which must not keep the release's own pods from starting."""
    release = Release(node, cluster.namespace({"a2a-sidecar/inject": "true"}))
    yield release
    release.uninstall()
