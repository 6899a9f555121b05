"""A search of a large mesh's catalog, beside a lookup of one of its agents."""

import json
import random
import statistics
import time
from http.client import HTTPConnection

from figures import Figure, at_most, print_figures, print_targets, take_turns
from load import start_agent
from rig import LOAD_CPU, Failed, Process, Rig, wait_for
from sidecars import Sidecar, request

AGENTS, SKILLS = 1000, 20
VERBS = ["get", "list", "create", "update", "delete"]
NOUNS = [f"{kind}{number}" for kind in ["order", "invoice", "parcel", "ticket"] for number in range(100)]
LOOKUP = "a lookup of one agent"
TARGETS = {
    LOOKUP: "/api/v1/agents/agent-500/v1",
    "a search for a rare word": "/api/v1/agents?q=parcel77",
    "a search for words of every skill": "/api/v1/agents?q=list+the+customer+parcel77",
}


def start_mesh(rig: Rig) -> None:
    """Each agent has a real sidecar."""
    app, chance = start_agent(rig), random.Random(1)
    for number in range(AGENTS):
        actions = {
            f"{verb}_{noun}": {"http": f"POST /{verb}/{noun}/{{id}}", "description": f"{verb} the {noun} of a customer"}
            for noun in chance.sample(NOUNS, SKILLS // len(VERBS))
            for verb in VERBS
        }
        config = {"agent": f"agent-{number}", "app": {"url": app}, "listen": {"outbound": "127.0.0.1:0"}}
        file = rig.write(f"agent-{number}.yaml", json.dumps(config | {"actions": actions}))
        wait_until_ready(rig.spawn(LOAD_CPU, rig.binary, "run", "--config", file))


def wait_until_ready(sidecar: Process) -> None:
    wait_for(lambda: '"ready"' in sidecar.log.read_text(), "a sidecar to start")


def latency_us(port: int, target: str) -> float:
    connection, times = HTTPConnection("127.0.0.1", port), []
    for _ in range(100):
        start = time.perf_counter()
        connection.request("GET", target)
        response = connection.getresponse()
        body = response.read()
        times.append(time.perf_counter() - start)
        if response.status != 200 or b'"input_schema"' not in body:
            raise Failed(f"{target} gave {body[:200]!r}")
    return statistics.median(times) * 1e6


def measure(rig: Rig) -> None:
    start_mesh(rig)
    caller = Sidecar(rig, "caller")

    def skills() -> int:
        return request(caller.outbound, "GET", "/api/v1/agents")[1].count(b'"input_schema"')

    before = caller.process.memory_mib()
    wait_for(lambda: skills() == AGENTS * SKILLS, "the catalog to fill", seconds=120, pause=0.5)
    samples = take_turns(15, TARGETS, lambda target: latency_us(caller.outbound, target))
    latency = Figure("median latency", "µs", samples)
    print_figures(f"{AGENTS:,} agents with {SKILLS} skills each", latency)
    print(f"The catalog adds {caller.process.memory_mib() - before:.0f} MiB to the caller's sidecar.\n")
    print_targets(*(latency.ratio(name, LOOKUP, at_most(5)) for name in TARGETS if name != LOOKUP))
