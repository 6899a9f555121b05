"""What an operator is shown of messages and events that go through a broker."""

import threading

import pytest
from durable.support import dead_letters, in_turn, post, reaches
from harness import Reply, wait_for
from operating.support import get, peer

pytestmark = pytest.mark.servers


def test_the_sender_counts_each_attempt_and_keeps_the_agents_error_body(nats_fleet):
    fleet = nats_fleet
    crash, waits = Reply(500, {"why": "no disk", "token": "s3cret"}), threading.Event()
    answer = in_turn({}, Reply(422), None, crash)

    def hold_the_last(request):
        return waits.wait(60) and crash if len(stock.requests) == 5 else answer(request)

    stock, orders = fleet.receiver(hold_the_last, delivery={"max_attempts": 3}), fleet.sender()
    for _ in range(2):
        reaches(orders, post(orders, to=fleet.stock))
    location = post(orders, to=fleet.stock)
    wait_for(lambda: orders.metric("errors_total") == 3, "the attempts so far")
    waits.set()
    reaches(orders, location, "dead")
    for total in [peer(orders, fleet.stock)["total"], get(stock.sidecar, "/status")["peers"][0]["total"]]:
        assert (total["calls"], total["codes"]) == (5, {"agent_4xx": 1, "agent_5xx": 2, "app_unreachable": 1})
    [letter] = dead_letters(orders, "/" + location.rpartition("/")[2]).json
    assert (letter["reply_status"], letter["reply"]) == (500, {"why": "no disk", "token": "hidden"})


def test_a_failure_under_another_status_has_the_same_code_on_both_sides(nats_fleet):
    fleet, error = nats_fleet, {"jsonrpc": "2.0", "id": 1, "error": {"code": -32603, "message": "boom"}}
    stock, orders = fleet.receiver(in_turn(error, Reply(302, b"", {"Location": "/login"}))), fleet.sender()
    for state in ["completed", "dead"]:
        reaches(orders, post(orders, to=fleet.stock), state)
    for total in [peer(orders, fleet.stock)["total"], get(stock.sidecar, "/status")["peers"][0]["total"]]:
        assert (total["calls"], total["codes"]) == (2, {"agent_error": 1, "agent_3xx": 1})
    assert [letter["reply_status"] for letter in dead_letters(orders).json] == [302]


def test_a_subscriber_that_fails_shows_on_an_edge_from_the_topic(nats_fleet):
    fleet, topics = nats_fleet, {nats_fleet.topic: {"transport": "bus"}}
    refuse = in_turn(Reply(422, b"no such customer"))
    stock = fleet.receiver(refuse, addresses=3, topics=topics, subscribe={fleet.topic: None})
    orders = fleet.sidecar("orders", topics=topics)
    assert orders.send(fleet.topic, "placed", message_id="e1").status == 202
    wait_for(lambda: dead_letters(stock.sidecar).json)
    [letter] = dead_letters(stock.sidecar, "/e1").json
    assert (letter["reply_status"], letter["reply"]) == (422, "no such customer")
    assert {(edge["from"], edge["to"]): edge["total"]["codes"] for edge in get(orders, "/graph")["edges"]} == {
        (f"agent://orders-{fleet.tag}", fleet.topic): {},
        (fleet.topic, f"agent://stock-{fleet.tag}"): {"agent_4xx": 1},
    }
