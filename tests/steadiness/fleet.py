"""Ten agents of two replicas each, and a gateway, around a registry and a broker, and the faults that befall them."""

import contextlib
import hashlib
import itertools
import threading
import time
from dataclasses import dataclass

from brokers.servers import Nats
from harness import Link, Reply, fetch, free_port, wait_for
from registry.support import Registry

NAMES = [f"agent-{letter}" for letter in "abcdefghij"]
# No fault ends a process of this one, so a leak would show in it.
WITNESS = NAMES[0]
SUBSCRIBERS = NAMES[:3]
TOPIC = "topic://things/made"
EVENTS = 5
# As long as the other names, since an id starts with its sender's.
GATEWAY = "gateway"
USERS = ["alice", "bob"]


@dataclass
class Sighting:
    """A request at an agent."""

    id: str
    action: str
    recipient: str
    sender: str
    is_marked: bool


def after(name, steps=1):
    return NAMES[(NAMES.index(name) + steps) % len(NAMES)]


def stream_of(id):
    return [f"data: {id} {number}\n\n".encode() for number in range(EVENTS)]


class Member:
    """An agent and its sidecar. Whoever holds `turn` knows that the agent has no call of its own open."""

    def __init__(self, fleet, name, replica, machine):
        self.fleet, self.name, self.label, self.machine = fleet, name, f"{name}-{replica}", machine
        self.turn, inbound = threading.Lock(), f"{machine.address}:{free_port()}"
        steps = {
            "first": {"call": f"agent://{after(name)}", "action": "first", "compensate": {"action": "undo"}},
            "second": {"needs": ["first"], "call": f"agent://{after(name, 2)}", "action": "second"},
        }
        actions = dict.fromkeys(["echo", "stream", "work", "post", "task", "first", "second", "undo"], {})
        with machine.inside():
            self.agent = fleet.mesh.agent(self._answer)
            self.link = Link(inbound) if machine is fleet.machines[0] else None
            self.sidecar = fleet.registry.sidecar(
                name,
                self.agent,
                identity=fleet.tokens[name],
                state_dir=self.label,
                listen={
                    "outbound": f"127.0.0.1:{free_port()}",
                    "inbound": inbound,
                    "advertise": self.link.address if self.link else inbound,
                },
                # Short, so that the stores reach their lasting size within minutes.
                delivery={"max_age": "3m", "dedup_window": "2m", "failover": "1m", "max_backoff": "1s"},
                actions=actions | {"secret": {"allow": [f"agent://{WITNESS}"]}},
                subscribe={TOPIC: "POST /event"} if name in SUBSCRIBERS else {},
                workflows={"both": {"steps": steps}},
                inbound={"gateways": [f"agent://{GATEWAY}"]},
                brokers={"bus": fleet.broker.config},
                outbound={
                    "default": {"actions": {"post": {"transport": "bus", "delivery": "durable"}}},
                    f"agent://{after(name, 6)}": {"actions": {"task": {"transport": "bus"}}},
                },
            )

    def _answer(self, request):
        self.agent.requests.clear()
        action, headers = request.target.split("?")[0][1:], request.headers
        id = headers["x-id"] if action == "echo" else request.json["id"]
        is_marked = headers["envelope-redelivered"] == "true"
        self.fleet.sightings.append(Sighting(id, action, self.name, headers["envelope-sender"], is_marked))
        if action == "echo":
            return Reply(
                int(headers["x-status"]),
                request.body,
                {"x-target": request.target, "x-user": headers["envelope-user"] or "none"},
            )
        if action == "stream":
            return self._stream(request.handler.wfile, id)
        return Reply(409 if action == "second" and request.json["is_refused"] else 200, id)

    @staticmethod
    def _stream(out, id):
        out.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n")
        out.write(b"Connection: close\r\n\r\n")
        for chunk in [*stream_of(id), b""]:
            time.sleep(0.02)
            out.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def start_sidecar(self):
        with self.machine.inside():
            self.sidecar.start()


class Gateway:
    """Each of its users has an API key. Only the network's faults befall it."""

    name = label = GATEWAY

    def __init__(self, fleet, machine):
        self.machine, self.turn, self.address = machine, threading.Lock(), f"127.0.0.1:{free_port()}"
        gateway = {
            "listen": self.address,
            "url": f"http://{self.address}",
            "tls": "off",
            "expose": [f"agent://{name}" for name in NAMES],
            "api_keys": {user: f"sha256:{hashlib.sha256(f'key-of-{user}'.encode()).hexdigest()}" for user in USERS},
        }
        listen = {"inbound": f"{machine.address}:{free_port()}"}
        with machine.inside():
            self.sidecar = fleet.registry.sidecar(
                GATEWAY, identity=fleet.tokens[GATEWAY], listen=listen, gateway=gateway
            )


def sees_all_healthy(caller):
    with caller.machine.inside():
        peers = fetch(caller.sidecar.admin, "GET", "/status").json["peers"]
    instances = [instance for peer in peers for instance in peer.get("instances", [])]
    return all(instance["state"] != "down" and instance["breaker"] == "closed" for instance in instances)


class Fleet:
    def __init__(self, mesh, network, random):
        self.mesh, self.random, self.sightings = mesh, random, []
        self.hub, self.machines = network.machine(), [network.machine() for _ in range(4)]
        with self.hub.inside():
            self.registry = Registry(mesh, self.hub.address, certificate_lifetime="90s").start()
            self.tokens = {name: {"token_file": str(self.registry.token(name))} for name in [*NAMES, GATEWAY]}
            (mesh.folder / "broker").mkdir()
            self.broker = Nats(mesh.folder / "broker", host=self.hub.address)
            self.broker.start()
        placements = zip(itertools.product(NAMES, (1, 2)), itertools.cycle(self.machines), strict=False)
        self.members = [Member(self, name, replica, machine) for (name, replica), machine in placements]
        self.gateway = Gateway(self, self.machines[1])
        self.links = [member.link for member in self.members if member.link]

    def close(self):
        for link in self.links:
            link.close()
        with self.hub.inside():
            self.broker.close()

    def heal(self):
        """The end of a killed sidecar's connection can wait behind lost segments, and until then callers use it."""
        for machine in [self.hub, *self.machines]:
            wait_for(machine.is_caught_up, f"{machine.address} to send what was lost", seconds=120)
        for caller in [*self.members, self.gateway]:
            wait_for(lambda c=caller: sees_all_healthy(c), f"{caller.label} to find all its peers healthy", seconds=120)

    def _victim(self):
        return self.random.choice([member for member in self.members if member.name != WITNESS])

    def _a_while(self):
        time.sleep(self.random.uniform(1, 3))

    def reload(self):
        for member in self.random.sample(self.members, 3):
            inbound = member.sidecar.config["inbound"]
            member.sidecar.reload(inbound=inbound | {"queue": inbound.get("queue", 1024) + 1})

    def rolling_restart(self):
        name = self._victim().name
        for member in (member for member in self.members if member.name == name):
            with member.turn:
                assert member.sidecar.stop() == 0
                member.start_sidecar()

    def rotate_certificates(self):
        """Besides the renewals, which never cease: a changed bundle makes every sidecar fetch a new one at once."""
        before = [len(member.sidecar.logs("certificate loaded")) for member in self.members]
        folder = self.mesh.folder / f"authority-{self.random.getrandbits(32)}"
        self.mesh.cli("cert", "init", folder).check_returncode()
        bundle = self.registry.ca / "ca.crt"
        signer = "".join(bundle.read_text().partition("-----END CERTIFICATE-----\n")[:2])
        bundle.with_suffix(".new").write_text(signer + (folder / "ca.crt").read_text())
        bundle.with_suffix(".new").replace(bundle)
        for member, count in zip(self.members, before, strict=True):
            wait_for(lambda m=member, n=count: len(m.sidecar.logs("certificate loaded")) > n, "a renewal", seconds=90)

    def delay(self):
        for link in self.links:
            link.delay = self.random.uniform(0.02, 0.2)
        self._a_while()
        for link in self.links:
            link.delay = 0

    def loss(self):
        with contextlib.ExitStack() as stack:
            for machine in self.machines:
                stack.enter_context(machine.dropping("numgen random mod 100 < 10"))
            time.sleep(3)

    def partition(self):
        with self.random.choice(self.machines).dropping("meta l4proto tcp"):
            time.sleep(self.random.uniform(2, 6))

    def kill_sidecar(self):
        member = self._victim()
        member.sidecar.kill()
        self._a_while()
        member.start_sidecar()

    def kill_agent(self):
        member = self._victim()
        member.agent.stop()
        self._a_while()
        with member.machine.inside():
            member.agent.start()

    def kill_broker(self):
        with self.hub.inside():
            self.broker.kill()
            self._a_while()
            self.broker.start()

    def kill_registry(self):
        """Only a name that a sidecar has looked up is promised to work without the registry."""
        for member in [*self.members, self.gateway]:
            with member.machine.inside():
                for name in NAMES:
                    member.sidecar.call("GET", f"/agent/{name}/v1/none")
        self.registry.kill()
        self._a_while()
        with self.hub.inside():
            self.registry.start()


# No call may fail through these.
PLANNED = [Fleet.reload, Fleet.rolling_restart, Fleet.rotate_certificates, Fleet.delay, Fleet.kill_registry]
ACCIDENTS = [Fleet.loss, Fleet.partition, Fleet.kill_sidecar, Fleet.kill_sidecar, Fleet.kill_agent, Fleet.kill_broker]
