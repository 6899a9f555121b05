"""The seeded faults and the checker of durable messages, with a broker between the sidecars."""

import contextlib

import pytest
from brokers import servers
from durable.checker import violations
from durable.support import let_pass, status
from durable.test_faults import SEED
from durable.world import POISON, World
from harness import wait_for

pytestmark = [pytest.mark.servers, pytest.mark.timeout(400)]
# Of each stream. A broker takes more than its recipient does, so the load would otherwise only build a backlog.
MAX_OPEN = 8


class BrokerWorld(World):
    # Over a broker alone there is no catalog, so no skill is known to be safe to repeat.
    skills = {"pay": False}

    def __init__(self, mesh, server):
        self.server = server
        # A task whose replica is killed ends only after this time.
        super().__init__(mesh, SEED, failover="15s")

    def _sidecar(self, number, name, identities, **config):
        if config.pop("discovery", None):
            config["outbound"] = {"default": {"transport": "bus"}}
        return super()._sidecar(number, name, identities, brokers={"bus": self.server.config}, **config)

    def _is_acknowledged(self, session, message):
        waiting = set(self.acknowledged[session]) - {run.id for run in self.runs()}
        return len(waiting) < MAX_OPEN and super()._is_acknowledged(session, message)

    def history(self):
        """An empty outbox says only that the broker has all messages."""
        streams = self.acknowledged.values()
        wait_for(lambda: all(len(ids) > POISON + 2 for ids in streams), "messages after the poison")
        self._done.set()
        for stream in self._streams:
            stream.result()
        for id in (id for ids in streams for id in ids):
            wait_for(lambda id=id: self._has_ended(id), f"the outcome of {id}", seconds=90)
        return super().history()

    def _has_ended(self, id):
        return status(self.sender, f"/api/v1/messages/{id}")["state"] not in ("sending", "delivered")

    def kill_broker(self):
        self.server.kill()
        self.server.start()

    def kill_leader(self):
        self.server.leader("a2a.agent.stock.v1").kill()
        self.go_on()
        self.server.start()


class RabbitWorld(BrokerWorld):
    def kill_broker(self):
        """RabbitMQ saves a new quorum queue's name only after some seconds, and a queue without one has no leader.

        That of the dead letters is made on first use.
        """
        streams = self.acknowledged.values()
        wait_for(lambda: any(len(ids) > POISON and self._has_ended(ids[POISON]) for ids in streams), "a dead letter")
        wait_for(lambda: len(self.sender.logs("consuming")) >= 3, "the sender's queues", seconds=60)
        let_pass(4)
        super().kill_broker()


class PulsarLiteWorld(BrokerWorld):
    def history(self):
        """pulsar-lite can hold back a message that two consumers have left unacknowledged, until it restarts."""
        self.kill_broker()
        return super().history()


def endure(world, broker_fault):
    """Gives the guarantees that the history breaks."""
    faults = [World.kill_sender, World.kill_receiver, World.kill_agent, World.wipe_receiver, World.restart_receiver]
    with world:
        for fault in world.random.sample([*faults, broker_fault], len(faults) + 1):
            world.go_on()
            fault(world)
        world.go_on()
        history = world.history()
    print(f"{len(history.replies)} replies, {len(history.runs)} runs")
    assert history.dead == history.poison
    # A broker gives a crashed replica's messages to another at once, which is a failover.
    return violations(history, has_failover=True)


@pytest.mark.parametrize("kind", ["amqp", "amqp4", "kafka"])
def test_any_process_is_killed_and_the_broker_too(mesh, running, kind):
    world = BrokerWorld if kind == "kafka" else RabbitWorld
    assert endure(world(mesh, running(kind)), world.kill_broker) == []


def test_any_process_is_killed_and_pulsar_too_with_order_unchecked(mesh, running):
    """Unlike Apache Pulsar, pulsar-lite gives a key to a new consumer while another has that key's earlier messages."""
    broken = endure(PulsarLiteWorld(mesh, running("pulsar")), BrokerWorld.kill_broker)
    assert [(guarantee, id) for guarantee, id in broken if guarantee != "out of order"] == []


def test_any_process_is_killed_and_the_leader_of_a_nats_cluster_too(mesh, tmp_path):
    with contextlib.closing(servers.NatsCluster(tmp_path)) as cluster:
        cluster.start()
        assert endure(BrokerWorld(mesh, cluster), BrokerWorld.kill_leader) == []
