"""What it costs to run an envelope as an MCP tool, beside a plain call."""

import json

from figures import Figure, at_most, print_figures, print_targets, take_turns
from load import BODY, PATH, PAYLOAD, Load, envelope, start_agent
from peers import nginx
from rig import LOAD_CPU, Pair, Rig, free_port, wait_for
from sidecars import Sidecar, SidecarPair, request

PLAIN, DOCUMENT = "a plain call", "a document, to an HTTP agent"
TOOL, TOOL_DOCUMENT = "a skill call, to a tool", "a document, to a tool"
TYPES = {"product_id": "string", "quantity": "integer", "note": "string"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}, "required": [*TYPES]}


def start_server(rig: Rig) -> int:
    """Starts an MCP server of version 2026-07-28 with one tool, as cheaply as can be. Gives its port."""
    results = {
        "tools/call": {"content": [], "structuredContent": PAYLOAD},
        "tools/list": {"tools": [{"name": PATH[1:], "inputSchema": SCHEMA}]},
        "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}},
    }
    replies = {method: json.dumps({"jsonrpc": "2.0", "id": 1, "result": result}) for method, result in results.items()}
    cases = " ".join(f"if ($http_mcp_method = {method}) {{ return 200 '{text}'; }}" for method, text in replies.items())
    port = free_port()
    nginx(rig, LOAD_CPU, port, f"server {{ listen 127.0.0.1:{port}; default_type application/json; {cases} }}")
    return port


def measure(rig: Rig) -> None:
    plain = SidecarPair(rig, start_agent(rig))
    tools, caller = Sidecar(rig, "tools", app={"url": start_server(rig), "speaks": "mcp"}), Sidecar(rig, "tools-caller")
    converting, skill = Pair(caller.outbound, [caller.process, tools.process]), f"/call/tools/v1{PATH}"
    wait_for(lambda: request(caller.outbound, "POST", skill, BODY)[0] == 200, "a first call", pause=0.1)

    loads = {
        PLAIN: Load(rig, plain),
        DOCUMENT: Load(rig, Pair(plain.port, plain.proxies), json.dumps(envelope("callee")), "/api/v1/message"),
        TOOL: Load(rig, converting, path=skill),
        TOOL_DOCUMENT: Load(rig, converting, json.dumps(envelope("tools")), "/api/v1/message"),
    }
    slices = take_turns(9, loads, lambda load: load.slice(0.2, settle=0.05))
    for load in loads.values():
        load.finish()

    cpu = Figure.of("CPU per call", "µs", slices, lambda taken: taken.cpu_us)
    print_figures("the caller sends", cpu)
    print_targets(
        cpu.ratio(TOOL, PLAIN, at_most(1.5)),
        cpu.ratio(TOOL_DOCUMENT, PLAIN, at_most(1.5)),
        cpu.ratio(TOOL_DOCUMENT, DOCUMENT),
    )
