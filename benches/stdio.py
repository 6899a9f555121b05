"""What the bridge to an MCP server on stdio costs, beside passing the same call to one that serves HTTP."""

import json
import sys

from figures import Figure, at_most, print_figures, print_targets, take_turns
from load import PAYLOAD, Load, start_agent
from rig import LOAD_CPU, Pair, Rig, wait_for
from sidecars import Sidecar, request

HTTP, STDIO = "a server on HTTP", "a server on stdio"
META = {"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}
PARAMS = {"name": "reserve", "arguments": PAYLOAD, "_meta": META}
CALL = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": PARAMS})
# One result for every request, so it also has what `server/discover` must give.
RESULT = json.dumps({"resultType": "complete", "supportedVersions": ["2026-07-28"], "structuredContent": PAYLOAD})
SERVER = f"""
import re, sys
for line in sys.stdin.buffer:
    if found := re.search(rb'"id": ?([0-9]+)', line):
        sys.stdout.buffer.write(b'{{"jsonrpc":"2.0","id":%s,"result":{RESULT}}}\\n' % found[1])
        sys.stdout.buffer.flush()
"""


def load(rig: Rig, receiver: Sidecar) -> Load:
    sender = Sidecar(rig, f"{receiver.name}-caller")
    pair = Pair(sender.outbound, [sender.process, receiver.process], f"/agent/{receiver.name}/v1")
    wait_for(lambda: request(pair.port, "POST", f"{pair.prefix}/mcp", CALL)[0] == 200, "a first call", pause=0.1)
    return Load(rig, pair, CALL, "/mcp", "accept: application/json, text/event-stream")


def measure(rig: Rig) -> None:
    agent = start_agent(rig, f'{{"jsonrpc":"2.0","id":1,"result":{RESULT}}}')
    command = ["taskset", "--cpu-list", str(LOAD_CPU), sys.executable, "-c", SERVER]
    loads = {
        HTTP: load(rig, Sidecar(rig, "served", app={"url": agent, "speaks": "mcp"})),
        STDIO: load(rig, Sidecar(rig, "piped", command=command, app={"stdio": True, "speaks": "mcp"})),
    }
    slices = take_turns(15, loads, lambda running: running.slice(0.2))
    for running in loads.values():
        running.finish()
    cpu = Figure.of("CPU per tool call", "µs", slices, lambda taken: taken.cpu_us)
    print_figures("calls", cpu)
    print_targets(cpu.ratio(STDIO, HTTP, at_most(1.5)))
