"""What an operator is shown of messages and events that go through a broker."""

import pytest
from durable.support import dead_letters, in_turn, post, reaches
from harness import Reply, wait_for
from operating.support import get, peer

pytestmark = pytest.mark.servers


def test_the_sender_counts_each_outcome_and_keeps_the_agents_error_body(nats_fleet):
    fleet, crash = nats_fleet, Reply(500, {"why": "no disk", "token": "s3cret"})
    fleet.receiver(in_turn({}, Reply(422), crash), delivery={"max_attempts": 3})
    orders = fleet.sender()
    for state in ["completed", "completed", "dead"]:
        reaches(orders, post(orders, to=fleet.stock), state)
    total = peer(orders, fleet.stock)["total"]
    assert (total["calls"], total["codes"], orders.metric("retries_total")) == (3, {"agent_4xx": 1, "agent_5xx": 1}, 2)
    assert [(call["status"], call["tries"]) for call in get(orders, "/status")["failures"]] == [(500, 3), (422, 1)]
    [letter] = dead_letters(orders).json
    assert (letter["reply_status"], letter["reply"]) == (500, {"why": "no disk", "token": "hidden"})


def test_a_subscriber_that_fails_shows_on_an_edge_from_the_topic(nats_fleet):
    fleet, topics = nats_fleet, {nats_fleet.topic: {"transport": "bus"}}
    refuse = in_turn(Reply(422, b"no such customer"))
    stock = fleet.receiver(refuse, addresses=3, topics=topics, subscribe={fleet.topic: None})
    orders = fleet.sidecar("orders", topics=topics)
    assert orders.send(fleet.topic, "placed").status == 202
    [letter] = wait_for(lambda: dead_letters(stock.sidecar).json)
    assert (letter["reply_status"], letter["reply"]) == (422, "no such customer")
    assert {(edge["from"], edge["to"]): edge["total"]["codes"] for edge in get(orders, "/graph")["edges"]} == {
        (f"agent://orders-{fleet.tag}", fleet.topic): {},
        (fleet.topic, f"agent://stock-{fleet.tag}"): {"agent_4xx": 1},
    }
