"""A tool call of 1 KiB through the MCP face, beside a plain call and the bridges that do the same job."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from figures import Figure, at_most, print_figures, print_targets, take_turns
from load import PATH, PAYLOAD, Load, Slice, start_agent
from rig import LOAD_CPU, PROXY_CPU, ROOT, Pair, Rig, free_port, wait_for
from sidecars import Sidecar, SidecarPair, request

BENCHES = ROOT / "benches"
PLAIN, REST, STDIO = "a plain call", "a REST service's tool", "a stdio server's tool"
FASTMCP, MCP_PROXY = "FastMCP's OpenAPI bridge", "mcp-proxy"
STATELESS, HANDSHAKE = "2026-07-28", "2025-11-25"
FIELDS = {"product_id": {"type": "string"}, "quantity": {"type": "integer"}, "note": {"type": "string"}}
CONTENT = {"application/json": {"schema": {"type": "object", "properties": FIELDS, "required": list(FIELDS)}}}
OPERATION = {
    "operationId": "reserve",
    "requestBody": {"required": True, "content": CONTENT},
    "responses": {"200": {"description": "The reservation", "content": CONTENT}},
}
OPENAPI = {"openapi": "3.1.0", "info": {"title": "Stock", "version": "1"}, "paths": {PATH: {"post": OPERATION}}}
TOOL_SERVER = ["taskset", "--cpu-list", str(LOAD_CPU), sys.executable, str(BENCHES / "tool_server.py")]


def install(rig: Rig, peer: str) -> Path:
    """Gives the folder of its programs. Each has an environment of its own, as they need different MCP SDKs."""
    folder = ROOT / f"target/bench-{peer}"
    rig.run(sys.executable, "-m", "venv", folder)
    rig.run(folder / "bin/pip", "install", "--quiet", "--requirement", BENCHES / f"requirements-{peer}.txt")
    return folder / "bin"


def tool_calls(rig: Rig, pair: Pair, tool: str, version: str) -> Load:
    """Calls without a session, which are the cheapest for every contender."""
    params: dict[str, object] = {"name": tool, "arguments": PAYLOAD}
    headers = ["accept: application/json, text/event-stream", f"mcp-protocol-version: {version}"]
    if version == STATELESS:
        headers += ["mcp-method: tools/call", f"mcp-name: {tool}"]
        params["_meta"] = {
            "io.modelcontextprotocol/protocolVersion": version,
            "io.modelcontextprotocol/clientCapabilities": {},
        }
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    return Load(rig, pair, body, "/mcp", "\n".join(headers), expected="P1001")


def our_calls(rig: Rig, receiver: Sidecar, version: str) -> Load:
    sender = Sidecar(rig, f"{receiver.name}-caller")
    first = f"/call/{receiver.name}/v1/reserve"
    wait_for(lambda: request(sender.outbound, "POST", first, json.dumps(PAYLOAD))[0] == 200, "a call", pause=0.1)
    pair = Pair(sender.outbound, [sender.process, receiver.process])
    return tool_calls(rig, pair, f"{receiver.name}__reserve", version)


def start_bridge(rig: Rig, port: int, version: str, *argv: object) -> Callable[[], Slice]:
    pair = Pair(port, [rig.serve(PROXY_CPU, port, *argv)])

    def take() -> Slice:
        # A new load each time, as uvicorn closes connections that stay idle through the others' turns.
        load = tool_calls(rig, pair, "reserve", version)
        taken = load.slice(1, settle=1)
        load.finish()
        return taken

    return take


def measure(rig: Rig) -> None:
    agent, description = start_agent(rig), rig.write("openapi.json", json.dumps(OPENAPI))
    rest = Sidecar(rig, "rest", app={"url": agent, "openapi": str(description)})
    stdio = Sidecar(rig, "stdio", command=TOOL_SERVER, app={"speaks": "mcp", "stdio": True})
    ours = {
        PLAIN: Load(rig, SidecarPair(rig, agent)),
        REST: our_calls(rig, rest, STATELESS),
        STDIO: our_calls(rig, stdio, HANDSHAKE),
    }
    turns: dict[str, Callable[[], Slice]] = {name: partial(load.slice, 0.2, 0.1) for name, load in ours.items()}
    python, proxy = install(rig, "fastmcp") / "python", install(rig, "mcp-proxy") / "mcp-proxy"
    port = free_port()
    turns[FASTMCP] = start_bridge(rig, port, STATELESS, python, BENCHES / "fastmcp_bridge.py", port, description, agent)
    port = free_port()
    flags = ["--port", port, "--stateless", "--log-level", "ERROR"]
    turns[MCP_PROXY] = start_bridge(rig, port, HANDSHAKE, proxy, *flags, "--", *TOOL_SERVER)

    slices = take_turns(7, turns, lambda take: take())
    for load in ours.values():
        load.finish()
    cpu = Figure.of("CPU per call", "µs", slices, lambda taken: taken.cpu_us)
    print_figures("call", cpu)
    print_targets(
        cpu.ratio(REST, FASTMCP, at_most(0.1)),
        cpu.ratio(STDIO, MCP_PROXY, at_most(0.1)),
        cpu.ratio(REST, PLAIN, at_most(2)),
        cpu.ratio(STDIO, PLAIN, at_most(2)),
    )
