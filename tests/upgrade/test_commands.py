"""Commands for an agent whose replicas are of two releases."""

import pytest
from durable.support import post, reaches
from harness import Reply, wait_for
from operating.support import get
from registry.support import Registry

pytestmark = pytest.mark.servers


def test_in_the_local_mesh_the_dead_letters_of_an_older_replica_are_covered(mesh, release):
    mesh.serve("stock", lambda request: Reply(500))
    for view in [mesh, mesh.using(release)]:
        orders = view.sidecar("orders", delivery={"max_attempts": 1})
        reaches(orders, post(orders), "dead")
    assert mesh.cli("dead-letters", "drop", "--all", "--agent=orders").stdout == "dropped 2\n"
    assert mesh.cli("status", "--agent=orders").returncode == 0


def test_with_a_registry_an_older_replica_is_named_as_not_covered(mesh, release):
    registry = Registry(mesh).start()
    new = registry.sidecar("orders", mesh.agent())
    config = {"identity": mesh.identity("orders"), "discovery": {"registry": registry.url}}
    old = mesh.using(release).sidecar("orders", mesh.agent(), **config)
    wait_for(lambda: len(get(new, "/replicas")["replicas"]) == 2)
    result = mesh.cli("dead-letters", "list", "--agent=orders", "--admin", new.admin)
    assert result.returncode == 1 and f"{old.inbound} did not answer: it is of an older release" in result.stderr
