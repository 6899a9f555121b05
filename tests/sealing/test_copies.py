"""What NATS remembers of signed messages, so that a replica can rule out that another has had one."""

import time

import pytest
from durable.support import marks, payloads
from harness import wait_for
from sealing import seals
from sealing.test_nats import Files, compact, fleet, server  # noqa: F401

pytestmark = pytest.mark.servers
HOUR = 3600


class Stock:
    """Replicas of an agent, each with its own store, and a sender whose messages have waited."""

    def __init__(self, fleet):  # noqa: F811
        self.fleet, self.keys, self.replicas = fleet, Files(fleet), 0
        self.orders = seals.issue(fleet.mesh, f"orders-{fleet.tag}", start=-48 * HOUR)

    def document(self, payload, age):
        claims, sender = {"iat": int(time.time() - age)}, f"agent://orders-{self.fleet.tag}/v1"
        return compact(seals.make(self.orders, payload, claims=claims, sender=sender, recipient=self.fleet.stock))

    def new_replica_gets(self, *documents):
        self.replicas += 1
        # So that no seal has expired.
        config = self.keys.config("stock") | {"delivery": {"max_age": "48h"}}
        replica = self.fleet.receiver(state_dir=f"replica{self.replicas}", **config)
        for document in documents:
            self.fleet.server.post(self.fleet.queue, document)
        wait_for(lambda: self.fleet.server.stored(self.fleet.queue) == 0, "an empty queue")
        replica.sidecar.stop()
        return dict(zip(payloads(replica), marks(replica), strict=True))


def test_a_message_is_marked_if_it_is_a_copy_or_older_than_the_record(fleet):  # noqa: F811
    stock = Stock(fleet)
    fresh, old = stock.document("fresh", 60), stock.document("old", HOUR)
    assert stock.new_replica_gets(fresh, old) == {"fresh": False, "old": True}
    assert stock.new_replica_gets(fresh) == {"fresh": True}


def test_an_operator_can_make_the_record_longer(fleet):  # noqa: F811
    stock, address = Stock(fleet), f"a2a.seen.stock-{fleet.tag}"
    fleet.server.make_stream(name=address.replace(".", "_"), subjects=[f"{address}.*"], max_age=48 * HOUR)
    assert stock.new_replica_gets(stock.document("old", 30 * HOUR)) == {"old": False}


@pytest.mark.parametrize(("discard", "is_marked"), [("old", True), ("new", False)])
def test_a_record_that_may_forget_early_vouches_for_nothing(fleet, discard, is_marked):  # noqa: F811
    stock, address = Stock(fleet), f"a2a.seen.stock-{fleet.tag}"
    fleet.server.make_stream(name=address.replace(".", "_"), subjects=[f"{address}.*"], max_msgs=10, discard=discard)
    assert stock.new_replica_gets(stock.document("fresh", 0)) == {"fresh": is_marked}
