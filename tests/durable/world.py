"""One sender and three replicas of its recipient, under a steady load, and the faults that can befall them."""

import glob
import http.client
import itertools
import json
import random
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from durable.checker import History, Run, Task
from durable.support import STOCK, dead_letters, emptied
from faces.a2a_caller import A2aCaller, state
from harness import Link, free_port, wait_for

SESSIONS = ["a", "b", "c", "d", None]
# Each stream's third message fails at every try.
POISON = 2


def faked_clock(file):
    libraries = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
    assert libraries, "libfaketime is missing; .ci/install installs it"
    settings = {"FAKETIME_DONT_FAKE_MONOTONIC": "1", "FAKETIME_NO_CACHE": "1"}
    return settings | {"LD_PRELOAD": libraries[0], "FAKETIME_TIMESTAMP_FILE": str(file)}


def set_clock(file, offset):
    file.with_suffix(".new").write_text(offset)
    file.with_suffix(".new").replace(file)


class World:
    # The skills that tasks run, and whether each is safe to repeat.
    skills = {"pay": False, "count": True}

    def __init__(self, mesh, seed, failover="1h", disk=None, has_clocks=False):
        self.mesh, self.seed, self.random, self.disk = mesh, seed, random.Random(seed), disk
        self.journal = mesh.folder / "journal"
        self.journal.touch()
        self.acknowledged = {session: [] for session in SESSIONS}
        self.tasks = {}
        self.names_sessions = True
        self.clocks = [mesh.folder / f"clock-{n}" for n in range(4)] if has_clocks else []
        self._done, self._pool = threading.Event(), ThreadPoolExecutor(len(SESSIONS) + len(self.skills))

        identities = self._identities()
        self.agent_ports = [free_port() for _ in range(3)]
        inbounds = [f"127.0.0.1:{free_port()}" for _ in range(3)]
        self.agents = [self.start_agent(port) for port in self.agent_ports]
        self.links = [Link(inbound) for inbound in inbounds]
        actions = {"work": {}} | {skill: {"idempotent": is_safe} for skill, is_safe in self.skills.items()}
        self.replicas = [
            self._sidecar(n, "stock", identities, app={"url": port}, listen={"inbound": inbound}, actions=actions)
            for n, (port, inbound) in enumerate(zip(self.agent_ports, inbounds, strict=True))
        ]
        discovery = {"static": {STOCK: [link.address for link in self.links]}}
        self.sender = self._sidecar(3, "orders", identities, discovery=discovery, delivery={"failover": failover})

    def _identities(self):
        """With clocks, the certificates were made days ago, so that they hold on either side of a jump."""
        if not self.clocks:
            return {name: self.mesh.identity(name) for name in ["stock", "orders"]}
        set_clock(self.clocks[0], "-5d")
        for command in [["init", "ca"], *(["issue", "ca", name, "--days", 30] for name in ["stock", "orders"])]:
            self.mesh.cli("cert", *command, env=faked_clock(self.clocks[0])).check_returncode()
        for clock in self.clocks:
            set_clock(clock, "+0")
        return {n: {"ca": "ca/ca.crt", "cert": f"ca/{n}-v1.crt", "key": f"ca/{n}-v1.key"} for n in ["stock", "orders"]}

    def start_agent(self, port):
        return self.mesh.spawn(
            sys.executable, "-S", Path(__file__).with_name("worker.py"), port, self.journal, port=port
        )

    def _sidecar(self, number, name, identities, **config):
        folder = self.disk.path if self.disk and number in (0, 3) else self.mesh.folder
        env = faked_clock(self.clocks[number]) if self.clocks else None
        state_dir = str(folder / f"state-{number}")
        return self.mesh.sidecar(name, identity=identities[name], state_dir=state_dir, env=env, **config)

    def __enter__(self):
        self._streams = [self._pool.submit(self._stream, session) for session in SESSIONS]
        self._streams += [self._pool.submit(self._start_tasks, skill) for skill in self.skills]
        return self

    def __exit__(self, *_):
        self._done.set()
        self._pool.shutdown()
        for link in self.links:
            link.close()

    def _stream(self, session):
        chance = random.Random(f"{self.seed} {session}")
        for number in itertools.count():
            message = {"id": f"{session}-{number}", "seconds": chance.uniform(0, 0.04), "is_poison": number == POISON}
            while not self._is_acknowledged(session, message):
                if self._done.wait(0.02):
                    return
            self.acknowledged[session].append(message["id"])
            if self._done.wait(chance.uniform(0, 0.08)):
                return

    def _is_acknowledged(self, session, message):
        header = {"session_id": session} if session and self.names_sessions else {}
        try:
            response = self.sender.send(STOCK, "work", message, requires_ack=True, message_id=message["id"], **header)
        except (OSError, http.client.HTTPException):
            return False
        # After a kill, the sender's old port may be anyone's.
        return response.status == 202 and message["id"].encode() in response.body

    def _start_tasks(self, skill):
        """Sends each message twice, as a client does that has missed an answer."""
        chance = random.Random(f"{self.seed} {skill}")
        for number in itertools.count():
            payload = {"id": f"{skill}-{number}", "seconds": chance.uniform(0, 0.2), "is_poison": False}
            for _ in range(2):
                while not (task := self._start_task(skill, payload)):
                    if self._done.wait(0.02):
                        return
                self.tasks.setdefault(payload["id"], Task(self.skills[skill], set())).ids.add(task["id"])
                if self._done.wait(chance.uniform(0, 0.08)):
                    return

    def _start_task(self, skill, payload):
        try:
            return A2aCaller(self.sender).start(payload, skill, id=payload["id"])
        except (OSError, http.client.HTTPException, AssertionError, ValueError):
            return None

    def _read_tasks(self):
        for task in self.tasks.values():
            if end := A2aCaller(self.sender).rpc("GetTask", id=min(task.ids)).get("result"):
                end = A2aCaller(self.sender).end_of(end)
                task.state, task.is_fate_unknown = state(end), end["metadata"].get("fate") == "unknown"
                task.result = end["artifacts"][0]["parts"][0]["text"] if "artifacts" in end else None
        return self.tasks

    def runs(self):
        return [Run(*json.loads(line)) for line in self.journal.read_text().split("\n")[:-1]]

    def go_on(self):
        """Waits for some further messages to run, and then for a random moment."""
        goal = len(self.runs()) + self.random.randint(3, 12)
        wait_for(lambda: len(self.runs()) >= goal, "further messages", seconds=90)
        time.sleep(self.random.uniform(0, 0.03))

    def history(self):
        """Ends the load, and waits for every outcome."""
        wait_for(lambda: all(len(ids) > POISON + 2 for ids in self.acknowledged.values()), "messages after the poison")
        self._done.set()
        for stream in self._streams:
            stream.result()
        emptied(self.sender)
        ids = [id for ids in self.acknowledged.values() for id in ids]
        statuses = {id: self.sender.call("GET", f"/api/v1/messages/{id}").json for id in ids}
        replies = {id: status["reply"]["payload"] for id, status in statuses.items() if "reply" in status}
        dead = {letter["message_id"] for letter in dead_letters(self.sender).json}
        tasks, poison = self._read_tasks(), {f"{session}-{POISON}" for session in SESSIONS}
        return History(self.acknowledged, self.runs(), replies, dead, poison, tasks)

    def kill_sender(self):
        self.sender.kill()
        self.sender.start()

    def kill_receiver(self):
        replica = self.random.choice(self.replicas)
        replica.kill()
        replica.start()

    def kill_agent(self):
        number = self.random.randrange(3)
        self.agents[number].kill()
        self.agents[number].wait()
        self.agents[number] = self.start_agent(self.agent_ports[number])

    def restart_receiver(self):
        replica = self.random.choice(self.replicas)
        assert replica.stop() == 0
        replica.start()

    def wipe(self, sidecar):
        sidecar.kill()
        shutil.rmtree(sidecar.config["state_dir"])
        sidecar.start()

    def wipe_receiver(self):
        self.wipe(self.random.choice(self.replicas))

    def lose_acknowledgements(self):
        before = sum(link.lost for link in self.links)
        for link in self.links:
            link.is_mute = True
        wait_for(lambda: sum(link.lost for link in self.links) > before, "an answer to lose")
        time.sleep(self.random.uniform(0, 0.1))
        for link in self.links:
            link.cut()
            link.is_mute = False

    def cut_off_receiver(self):
        """Until its messages have gone to the others."""
        link = self.random.choice(self.links)
        link.is_broken = True
        link.cut()
        latest = {ids[-1] for ids in self.acknowledged.values() if ids}
        wait_for(lambda: latest <= {run.id for run in self.runs()}, "the failover", seconds=90)
        link.is_broken = False

    def fill_disk(self):
        self.disk.fill()
        refusals = self.sender.metric("errors_total", code="store_full")
        wait_for(lambda: self.sender.metric("errors_total", code="store_full") > refusals + 20, "refusals")
        self.disk.fill()
        time.sleep(self.random.uniform(0, 0.3))
        self.disk.free()

    def move_clocks(self):
        for clock in self.clocks:
            set_clock(clock, self.random.choice(["-48h", "+48h"]))
