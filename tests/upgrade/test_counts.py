"""Reports of attempts and the graph's figures, between a sidecar of the last release and one of today."""

import pytest
from durable.support import in_turn, post, reaches
from harness import Reply, wait_for
from operating.support import get

pytestmark = pytest.mark.servers


@pytest.mark.parametrize("transport", [None, "bus"])
@pytest.mark.parametrize("is_sender_old", [True, False], ids=["release_to_today", "today_to_release"])
def test_a_retried_message_completes_and_both_draw_its_edge(mesh, release, nats, is_sender_old, transport):
    sending, receiving = (mesh.using(release), mesh) if is_sender_old else (mesh, mesh.using(release))
    config = {"brokers": {"bus": nats.config}} if transport else {}
    stock = receiving.serve("stock", in_turn(Reply(500), Reply(500), "done"), **config)
    route = {"transport": transport} if transport else {}
    orders = sending.sidecar("orders", outbound={"default": route}, **config)
    status = reaches(orders, post(orders))
    assert (status["attempts"], status["reply"]["payload"]) == (3, "done")
    # Only a pair of today's sidecars counts the failed attempts at the sender.
    wait_for(lambda: (orders.metric("calls_total"), orders.metric("errors_total")) == (1, 0))
    for sidecar in [orders, stock.sidecar]:
        graph = get(sidecar, "/graph")
        assert (graph["sidecars"], graph["missing"], len(graph["edges"])) == (2, [], 1)
