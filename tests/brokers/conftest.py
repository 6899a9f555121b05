import contextlib
import json
import secrets
import subprocess

import pytest
from brokers import servers
from durable.conftest import background, mesh  # noqa: F401
from harness import free_port, program, wait_for


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    """The files of an authority, and of a certificate from it that serves 127.0.0.1 and its clients alike."""
    folder = tmp_path_factory.mktemp("tls")
    request = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]
    leaf = "-CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    for name, more in [("ca", ""), ("leaf", leaf)]:
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
        subprocess.run([*request, *files, *more.split()], cwd=folder, check=True, capture_output=True)
    return {"ca": str(folder / "ca.crt"), "cert": str(folder / "leaf.crt"), "key": str(folder / "leaf.key")}


@pytest.fixture(scope="session")
def running(tmp_path_factory, tls):
    """Gives the server of a kind, which all tests share, as RabbitMQ is slow to start."""
    kinds = {"nats": servers.Nats, "kafka": servers.Kafka, "pulsar": servers.Pulsar}
    kinds["amqp"] = lambda folder: servers.Rabbit(folder, tls)
    kinds["amqp4"] = lambda folder: servers.Rabbit4(folder, tls)
    started = {}

    def get(kind):
        if kind not in started:
            started[kind] = stack.enter_context(contextlib.closing(kinds[kind](tmp_path_factory.mktemp(kind))))
        if kind == "kafka" or not started[kind].process:
            started[kind].start()
        return started[kind]

    with contextlib.ExitStack() as stack:
        yield get


class Fleet:
    """Sidecars around one broker, under names that no other test has."""

    def __init__(self, mesh, server):  # noqa: F811
        self.mesh, self.server, self.tag = mesh, server, secrets.token_hex(4)
        self.stock, self.topic = f"agent://stock-{self.tag}/v1", f"topic://orders/placed.{self.tag}"
        self.queue, self.dead = f"a2a.agent.stock-{self.tag}.v1", f"a2a.dead.stock-{self.tag}"

    def sidecar(self, name, agent=None, broker=None, addresses=0, **config):
        """Waits until it consumes that many addresses."""
        name, _, version = name.partition("/")
        brokers = {"bus": self.server.config | (broker or {})}
        sidecar = self.mesh.sidecar(f"{name}-{self.tag}/{version or 'v1'}", agent, brokers=brokers, **config)
        wait_for(lambda: len(sidecar.logs("consuming")) >= addresses, "the subscriptions", seconds=60)
        return sidecar

    def sender(self, agent=None, route=None, **config):
        return self.sidecar("orders", agent, outbound={"default": {"transport": "bus", **(route or {})}}, **config)

    def receiver(self, answer=None, name="stock", addresses=2, **config):
        """An agent, with its sidecar as `sidecar`."""
        agent = self.mesh.agent(answer)
        agent.sidecar = self.sidecar(name, agent, addresses=addresses, **config)
        return agent

    def document(self, payload, **header):
        """A plain client's request."""
        header = {"sender": f"agent://legacy-{self.tag}/v1", "recipient": self.stock, "action": "work"} | header
        return json.dumps({"header": {"message_id": secrets.token_hex(8)} | header, "payload": payload}).encode()

    def dedup(self):
        """Starts a Redis, and gives the `delivery` section for it."""
        port = free_port()
        self.mesh.spawn(program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", "", port=port)
        return {"dedup": f"redis://127.0.0.1:{port}"}


@pytest.fixture(params=["nats", "amqp", "amqp4", "kafka", "pulsar"])
def fleet(request, mesh, running):  # noqa: F811
    return Fleet(mesh, running(request.param))


def on(kind):
    """Runs a test with the `fleet` of one kind of broker only."""
    return pytest.mark.parametrize("fleet", [kind], indirect=True)


@pytest.fixture
def nats_fleet(mesh, running):  # noqa: F811
    """For what is the same code whatever the broker."""
    return Fleet(mesh, running("nats"))
