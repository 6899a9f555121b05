"""A message that waits at a replica is marked if, and only if, the broker may have given it to another meanwhile."""

import contextlib
import threading

import pytest
from brokers.conftest import on
from durable.support import let_pass, post, reaches
from harness import Link, Reply, frozen, wait_for

pytestmark = pytest.mark.servers
# In seconds: longer than a sidecar counts on a lease that is not renewed.
SILENCE = 9


class Backlog:
    """A replica with a concurrency of 1 in `section`, where a message waits behind one that `is_marked` ends."""

    def __init__(self, fleet, broker=None, section="delivery"):
        self.is_down, self._release = threading.Event(), threading.Event()
        config = {"app": {"health": "/health"}, section: {"concurrency": 1}, "broker": broker}
        self.stock, orders = fleet.receiver(self._answer, **config), fleet.sender()
        self.sidecar = self.stock.sidecar
        # Kafka's reader marks what was published before it had its partitions.
        reaches(orders, post(orders, payload="first", to=fleet.stock))
        post(orders, payload="runs", to=fleet.stock)
        wait_for(self.runs, "the slot to be taken")
        self.orders, self.location = orders, post(orders, payload="waits", to=fleet.stock)
        wait_for(lambda: self.sidecar.metric("inbox_backlog") == 2, "the message that waits")

    def _answer(self, request):
        if request.target == "/health":
            return Reply(503 if self.is_down.is_set() else 200)
        return {} if request.json == "first" else self._release.wait(60) and {}

    def runs(self):
        """The payload and the mark of each run since the first message."""
        requests = [it for it in self.stock.requests if it.target != "/health" and it.json != "first"]
        return [(it.json, it.headers["envelope-redelivered"]) for it in requests]

    def is_marked(self):
        self._release.set()
        [mark] = wait_for(lambda: [mark for payload, mark in self.runs() if payload == "waits"], "the message to run")
        return mark == "true"


@pytest.mark.parametrize(
    ("fleet", "section"),
    [("nats", "delivery"), ("nats", "inbound"), ("amqp", "delivery"), ("amqp4", "delivery"), ("kafka", "delivery")],
    indirect=["fleet"],
)
def test_a_long_wait_alone_marks_no_message(fleet, section):
    backlog = Backlog(fleet, section=section)
    let_pass(SILENCE + 3)
    assert not backlog.is_marked()


@on("nats")
def test_a_message_that_outwaits_its_subscription_is_marked(fleet):
    """With no subscription, its replica would not notice that the broker has restarted and given it to another."""
    backlog = Backlog(fleet)
    backlog.is_down.set()
    wait_for(lambda: backlog.sidecar.logs("waiting for the agent"), "the subscription to end")
    backlog.is_down.clear()
    assert backlog.is_marked()
    reaches(backlog.orders, backlog.location)
    assert backlog.runs() == [("runs", None), ("waits", "true")]


@pytest.mark.parametrize(
    ("fleet", "scheme", "section"),
    [("nats", "nats", "delivery"), ("nats", "nats", "inbound"), ("amqp", "amqp", "delivery")],
    indirect=["fleet"],
)
def test_a_message_is_marked_in_a_partition_that_the_connection_has_not_noticed(fleet, scheme, section):
    with contextlib.closing(Link(f"127.0.0.1:{fleet.server.port}")) as link:
        backlog = Backlog(fleet, {scheme: f"{scheme}://{link.address}"}, section)
        link.flowing.clear()
        let_pass(SILENCE)
        assert backlog.is_marked() and not backlog.sidecar.logs("cannot consume")
        link.flowing.set()


@on("kafka")
def test_a_message_is_marked_once_its_kafka_session_has_timed_out(fleet):
    backlog = Backlog(fleet)
    with frozen(fleet.server.process):
        let_pass(SILENCE)
        assert backlog.is_marked()


@on("nats")
def test_a_message_is_marked_after_its_sidecar_was_frozen(fleet):
    backlog = Backlog(fleet)
    with frozen(backlog.sidecar.process):
        let_pass(SILENCE)
    assert backlog.is_marked()


@on("kafka")
def test_a_message_is_marked_after_a_long_rebalance(fleet):
    """Meanwhile the client would not notice that the group has moved on."""
    backlog = Backlog(fleet)
    fleet.receiver()
    let_pass(SILENCE + 2)
    assert backlog.is_marked()
