"""Writes hot-code.ld anew from what a pair of sidecars runs. Give it a release binary; see docs/performance.md."""

import re
import sys
import time
from pathlib import Path

from instructions import CALLGRIND, dump_profile
from load import BODY, CONNECTIONS, PATH, latency_us, start_agent
from rig import ROOT, Rig
from sidecars import SidecarPair

HEAD = "/* Written by benches/hot_code.py. A name that is stale or missing costs only a little speed and memory. */"


def pattern(symbol: str) -> str:
    """Without the parts that differ from build to build."""
    if symbol.startswith("_R"):
        return re.sub(r"Cs[0-9A-Za-z]+_", "Cs*_", symbol)
    return re.sub(r"(17h[0-9a-f]{16}E).*", r"\1*", re.sub(r"^aws_lc_[0-9_]+", "aws_lc_*_", symbol))


def run_since_last(rig: Rig, pair: SidecarPair, own: set[str], dump: int) -> set[str]:
    symbols: set[str] = set()
    for sidecar in (pair.sender, pair.receiver):
        profile = dump_profile(rig, sidecar, dump)
        symbols.update(re.findall(r"^fn=([^'\n]+)", profile, re.MULTILINE))
    return set(map(pattern, symbols & own))


def section(name: str, patterns: set[str]) -> str:
    lines = "".join(f"    .text*.{each}\n" for each in sorted(patterns))
    return f"  .text.{name} : {{ *(\n{lines}  ) }}\n"


def main() -> None:
    with Rig(Path(sys.argv[1]).resolve()) as rig:
        own = {line.split()[-1] for line in rig.run("nm", "--defined-only", rig.binary).splitlines()}
        pair = SidecarPair(rig, start_agent(rig), wrapper=[*CALLGRIND, "--demangle=no", "--compress-strings=no"])
        load = ["h2load", "--h1", "--clients", CONNECTIONS, "--requests", 1000, "--data", rig.write("body", BODY)]
        rig.run(*load, pair.url(PATH))
        # Long enough for every timer of an idle sidecar.
        time.sleep(12)
        start = run_since_last(rig, pair, own, 1)
        latency_us(rig, pair)
        calls = run_since_last(rig, pair, own, 2)
    sections = section("calls", calls) + section("start", start - calls)
    (ROOT / "hot-code.ld").write_text(f"{HEAD}\nSECTIONS {{\n{sections}}} INSERT BEFORE .text;\n")


if __name__ == "__main__":
    main()
