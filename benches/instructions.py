"""Instructions per call under callgrind, which a busy machine does not change."""

import re

from figures import Figure, print_figures
from load import latency_us, start_agent
from rig import Failed, Rig
from sidecars import Sidecar, SidecarPair

CALLS = 2000
CALLGRIND = ["valgrind", "--tool=callgrind"]


def dump_profile(rig: Rig, sidecar: Sidecar, number: int = 1) -> str:
    """What callgrind has counted since its last dump. `number` counts this sidecar's dumps."""
    pid = sidecar.process.popen.pid
    rig.run("callgrind_control", "--dump", pid)
    return (rig.folder / f"callgrind.out.{pid}.{number}").read_text()


def instructions(rig: Rig, sidecar: Sidecar) -> int:
    if total := re.search(r"^totals: (\d+)", dump_profile(rig, sidecar), re.MULTILINE):
        return int(total[1])
    raise Failed("callgrind wrote no total")


def measure(rig: Rig) -> None:
    pair = SidecarPair(rig, start_agent(rig), wrapper=CALLGRIND)
    sides = {"the caller's": pair.sender, "the agent's": pair.receiver}
    latency_us(rig, pair)
    for sidecar in sides.values():
        rig.run("callgrind_control", "--zero", sidecar.process.popen.pid)
    latency_us(rig, pair, CALLS)
    counts = {side: [instructions(rig, sidecar) / CALLS] for side, sidecar in sides.items()}
    print_figures("sidecar", Figure("instructions per call", "", counts))
