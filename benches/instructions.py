"""Instructions per call under callgrind, which a busy machine does not change."""

import re

from figures import Figure, print_figures
from load import latency_us, start_agent
from rig import Failed, Rig
from sidecars import Sidecar, SidecarPair

CALLS = 2000


def instructions(rig: Rig, sidecar: Sidecar) -> int:
    pid = sidecar.process.popen.pid
    rig.run("callgrind_control", "--dump", pid)
    if total := re.search(r"^totals: (\d+)", (rig.folder / f"callgrind.out.{pid}.1").read_text(), re.MULTILINE):
        return int(total[1])
    raise Failed("callgrind wrote no total")


def measure(rig: Rig) -> None:
    pair = SidecarPair(rig, start_agent(rig), wrapper=["valgrind", "--tool=callgrind"])
    sides = {"the caller's": pair.sender, "the agent's": pair.receiver}
    latency_us(rig, pair)
    for sidecar in sides.values():
        rig.run("callgrind_control", "--zero", sidecar.process.popen.pid)
    latency_us(rig, pair, CALLS)
    counts = {side: [instructions(rig, sidecar) / CALLS] for side, sidecar in sides.items()}
    print_figures("sidecar", Figure("instructions per call", "", counts))
