"""Writes hot-code.ld anew from what a pair of sidecars runs. Give it a release binary; see docs/performance.md."""

import bisect
import re
import sys
import time
from pathlib import Path

from instructions import CALLGRIND, dump_profile
from load import BODY, CONNECTIONS, PATH, latency_us, start_agent
from rig import ROOT, Rig
from sidecars import SidecarPair

HEAD = "/* Written by benches/hot_code.py. A name that is stale or missing costs only speed and memory. */"
BY_ADDRESS = ["--dump-instr=yes", "--compress-pos=no", "--compress-strings=no"]


def pattern(symbol: str) -> str:
    """The sections that may hold a function, without the parts of its name that differ from build to build."""
    name = re.sub(r"^aws_lc_[0-9_]+", "aws_lc_*_", re.sub(r"^(_ZN.*17h[0-9a-f]{16}E|_R[^.]*).*", r"\1*", symbol))
    kinds = [".split"] if symbol.endswith(".cold") and name != symbol else ["", ".hot", ".unlikely"]
    return " ".join(f".text{kind}.{name}" for kind in kinds)


def run_since_last(rig: Rig, pair: SidecarPair, dump: int) -> set[int]:
    """Addresses, as callgrind has no name for the part that is split off a function."""
    ran = set()
    for sidecar in (pair.sender, pair.receiver):
        for costs in dump_profile(rig, sidecar, dump).split("\nob=")[1:]:
            if costs.startswith(str(rig.binary)):
                ran.update(re.findall(r"^0x\w+", costs, re.MULTILINE))
    return {int(address, 16) for address in ran}


def patterns_at(rig: Rig, *groups: set[int]) -> list[set[str]]:
    table = [line.split() for line in rig.run("nm", "--defined-only", "--numeric-sort", rig.binary).splitlines()]
    starts = [int(start, 16) for start, _, _ in table]
    rows = [{bisect.bisect(starts, address) - 1 for address in addresses} for addresses in groups]
    return [{pattern(table[row][2]) for row in each} for each in rows]


def group(name: str, patterns: set[str]) -> str:
    lines = "".join(f"    {each}\n" for each in sorted(patterns))
    return f"  /* {name} */ *(\n{lines}  )\n"


def main() -> None:
    with Rig(Path(sys.argv[1]).resolve()) as rig:
        pair = SidecarPair(rig, start_agent(rig), wrapper=[*CALLGRIND, *BY_ADDRESS])
        load = ["h2load", "--h1", "--clients", CONNECTIONS, "--requests", 1000, "--data", rig.write("body", BODY)]
        rig.run(*load, pair.url(PATH))
        # Long enough for every timer of an idle sidecar.
        time.sleep(12)
        earlier = run_since_last(rig, pair, 1)
        latency_us(rig, pair)
        start, calls = patterns_at(rig, earlier, run_since_last(rig, pair, 2))
    # All stay in `.text`, the only section in which callgrind looks for code.
    groups = group("calls", calls) + group("a start", start - calls) + group("the rest", {".text .text.*"})
    (ROOT / "hot-code.ld").write_text(f"{HEAD}\nSECTIONS {{ .text : {{\n{groups}}} }} INSERT AFTER .plt;\n")


if __name__ == "__main__":
    main()
