"""Writes .cargo/calls.profdata anew: builds a binary that counts its branches, and runs groups of the benchmark."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from main import GROUPS, build, check_machine
from rig import ROOT, Rig

TRAINED = ["calls", "overheads", "scale", "encodings", "bodies", "streams", "durable", "workflows"]
PROFILE = ROOT / ".cargo/calls.profdata"


def main() -> None:
    """The one argument is the `llvm-profdata` of rustc's version of LLVM."""
    merge, groups = sys.argv[1], [GROUPS[name] for name in TRAINED]
    check_machine(groups)
    binary = build(A2A_SIDECAR_PGO="-Cprofile-generate", CARGO_TARGET_DIR=str(ROOT / "target/train"))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LLVM_PROFILE_FILE"] = f"{folder}/%m.profraw"
        for group in groups:
            with Rig(binary) as rig:
                group.measure(rig)
                # A sidecar writes its counts at its exit.
                rig.terminate()
        # Sparse, so that a function which never ran is unknown and optimised as usual, and not taken for cold.
        subprocess.run([merge, "merge", "--sparse", "--output", PROFILE, *Path(folder).iterdir()], check=True)
    # Cargo does not know that the dependencies were built with the old profile.
    subprocess.run(["cargo", "clean", "--release"], cwd=ROOT, check=True)


if __name__ == "__main__":
    main()
