"""What OpenAPI costs: the CPU to run an operation beside a plain call, and the time and memory to load GitHub's API."""

import json
import time

from figures import Figure, at_most, print_figures, print_targets, take_turns
from load import BODY, PATH, Load, envelope, start_agent
from rig import ROOT, Failed, Pair, Rig, wait_for
from sidecars import Sidecar

GITHUB = ROOT / "target/openapi-descriptions/node_modules/@octokit/openapi/generated/api.github.com.json"
PLAIN, ENVELOPE, JSON = "a plain call", "an envelope as an operation", "JSON to /call as an operation"
RESERVATION = {
    "type": "object",
    "required": ["quantity"],
    "properties": {"quantity": {"type": "integer", "minimum": 1}, "note": {"type": "string"}},
}
OPERATION = {
    "operationId": PATH[1:],
    "parameters": [{"name": "product_id", "in": "path", "required": True, "schema": {"type": "string"}}],
    "requestBody": {"required": True, "content": {"application/json": {"schema": RESERVATION}}},
}


def start_pair(rig: Rig, name: str, app: dict[str, object]) -> Pair:
    receiver, sender = Sidecar(rig, name, app=app), Sidecar(rig, f"{name}-caller")
    return Pair(sender.outbound, [sender.process, receiver.process])


def cpu_per_call(rig: Rig, agent: int) -> Figure:
    description = {"openapi": "3.1.0", "paths": {"/stock/{product_id}/reservations": {"post": OPERATION}}}
    file = rig.write("openapi.json", json.dumps(description))
    described = start_pair(rig, "described", {"url": agent, "openapi": str(file)})
    loads = {
        PLAIN: Load(rig, start_pair(rig, "plain", {"url": agent}), BODY, f"/agent/plain/v1{PATH}"),
        ENVELOPE: Load(rig, described, json.dumps(envelope("described")), "/api/v1/message"),
        JSON: Load(rig, described, BODY, f"/call/described/v1{PATH}"),
    }
    slices = take_turns(15, loads, lambda load: load.slice(0.2, settle=0.05))
    for load in loads.values():
        load.finish()
    return Figure.of("CPU per call", "µs", slices, lambda taken: taken.cpu_us)


def start_once(rig: Rig, app: dict[str, object]) -> tuple[float, float]:
    """The time until a sidecar has its skills, and the most memory that it has had by then."""
    start = time.perf_counter()
    process = Sidecar(rig, "github", app=app).process
    wait_for(lambda: "openapi" not in app or "read the OpenAPI" in process.log.read_text(), "the description")
    taken = (time.perf_counter() - start) * 1000, process.peak_memory_mib()
    process.kill()
    return taken


def measure(rig: Rig) -> None:
    if not GITHUB.exists():
        raise Failed("GitHub's description is missing; tests/setup installs it")
    agent = start_agent(rig)
    cpu = cpu_per_call(rig, agent)
    apps: dict[str, dict[str, object]] = {"with": {"url": agent, "openapi": str(GITHUB)}, "without": {"url": agent}}
    starts = take_turns(5, apps, lambda app: start_once(rig, app))
    added = {"GitHub's API": [(a[0] - b[0], a[1] - b[1]) for a, b in zip(*starts.values(), strict=True)]}
    load_time = Figure.of("time to load", "ms", added, lambda taken: taken[0])
    memory = Figure.of("added peak memory", "MiB", added, lambda taken: taken[1])
    print_figures("the caller sends", cpu)
    print_targets(
        cpu.ratio(ENVELOPE, PLAIN, at_most(1.5)),
        cpu.ratio(JSON, PLAIN, at_most(1.5)),
        load_time.limit("GitHub's API", at_most(1000)),
        memory.limit("GitHub's API", at_most(30)),
    )
