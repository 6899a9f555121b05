"""A search of a large mesh's catalog, beside a lookup of one of its agents."""

import json
import os
import random
import signal
import statistics
import time
from http.client import HTTPConnection
from pathlib import Path

from figures import Figure, at_most, print_figures, print_targets, take_turns
from load import start_agent
from rig import LOAD_CPU, PROXY_CPU, Failed, Process, Rig, free_port, wait_for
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


def identity(rig: Rig, name: str) -> dict[str, str]:
    rig.run(rig.binary, "cert", "issue", "pki", name)
    return {"ca": "pki/ca.crt", "cert": f"pki/{name}-v1.crt", "key": f"pki/{name}-v1.key"}


def start_mesh(rig: Rig) -> dict[str, list[str]]:
    """Each agent has a real sidecar. Gives their addresses."""
    app, chance, sidecars, addresses = start_agent(rig), random.Random(1), [], {}
    rig.run(rig.binary, "cert", "init", "pki")
    for number in range(AGENTS):
        actions = {
            f"{verb}_{noun}": {"http": f"POST /{verb}/{noun}/{{id}}", "description": f"{verb} the {noun} of a customer"}
            for noun in chance.sample(NOUNS, SKILLS // len(VERBS))
            for verb in VERBS
        }
        name, inbound = f"agent-{number}", f"127.0.0.1:{free_port()}"
        listen = dict.fromkeys(["outbound", "admin", "metrics"], "127.0.0.1:0") | {"inbound": inbound}
        config = {"agent": name, "app": {"url": app}, "listen": listen, "identity": identity(rig, name)}
        file = rig.write(f"{name}.yaml", json.dumps(config | {"actions": actions}))
        sidecars.append(start_paused(rig, file))
        addresses[f"agent://{name}/v1"] = [inbound]
    for sidecar in sidecars:
        sidecar.popen.send_signal(signal.SIGCONT)
    return addresses


def start_paused(rig: Rig, config: Path) -> Process:
    """So that those which have started do not slow the start of the others."""
    sidecar = rig.spawn(LOAD_CPU, rig.binary, "run", "--config", config)
    wait_for(lambda: '"ready"' in sidecar.log.read_text(), "a sidecar to start")
    sidecar.popen.send_signal(signal.SIGSTOP)
    return sidecar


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
    discovery = {"static": start_mesh(rig)}
    caller = Sidecar(rig, "caller", identity=identity(rig, "caller"), discovery=discovery)
    # The load's core has the agents' sidecars.
    os.sched_setaffinity(0, {PROXY_CPU})

    def skills() -> int:
        return request(caller.outbound, "GET", "/api/v1/agents")[1].count(b'"input_schema"')

    before = caller.process.memory_mib()
    wait_for(lambda: skills() == AGENTS * SKILLS, "the catalog to fill", seconds=120, pause=0.5)
    samples = take_turns(15, TARGETS, lambda target: latency_us(caller.outbound, target))
    os.sched_setaffinity(0, {LOAD_CPU})
    latency = Figure("median latency", "µs", samples)
    print_figures(f"{AGENTS:,} agents with {SKILLS} skills each", latency)
    print(f"The catalog adds {caller.process.memory_mib() - before:.0f} MiB to the caller's sidecar.\n")
    print_targets(*(latency.ratio(name, LOOKUP, at_most(5)) for name in TARGETS if name != LOOKUP))
