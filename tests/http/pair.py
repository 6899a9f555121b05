"""Two sidecars: `caller`, and `callee` in front of the agent `inventory`."""

import re
from pathlib import Path

from harness import free_port, wait_for

BASE = "/agent/inventory/v1"
PROGRAMS = Path(__file__).parent / "programs"


class Pair:
    """All that arrives on `port` goes to the agent. `route` is the caller's policy for it."""

    def __init__(self, mesh, agent, route=None, caller=None, name="inventory", **callee):
        self.agent, self.port = agent, free_port()
        self.callee = mesh.sidecar(name, agent, **callee)
        self.caller = mesh.sidecar(
            "caller",
            listen={"ports": {self.port: f"agent://{name}/v1"}},
            outbound={"default": {"timeouts": {"connect": "30s"}}, f"agent://{name}": route or {}},
            **(caller or {}),
        )
        self.outbound_port = int(self.caller.outbound.rsplit(":", 1)[1])

    def wait_until_no_call_is_open(self):
        for sidecar in (self.caller, self.callee):
            wait_for(lambda sidecar=sidecar: sidecar.metric("open_calls") == 0, "all calls to end")

    def peak_memory(self):
        """The most that either sidecar has had resident, in bytes."""
        statuses = (Path(f"/proc/{sidecar.process.pid}/status").read_text() for sidecar in (self.caller, self.callee))
        return max(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10 for status in statuses)
