"""The wrapper that guides a release build by the recorded profile."""

import os
import subprocess

from harness import ROOT

WRAPPER = ROOT / ".cargo/rustc"
ENV = os.environ | {"CARGO_PKG_NAME": "probe", "CARGO_PKG_VERSION": "1.2.3"}


def build(folder, *flags):
    (folder / "probe.rs").write_text("pub fn twice(number: u8) -> u8 { number.wrapping_mul(2) + number % 7 }")
    command = [WRAPPER, "rustc", "probe.rs", "--crate-type=lib", "-Clink-dead-code", "--emit=llvm-ir", *flags]
    done = subprocess.run(command, cwd=folder, env=ENV, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    return (folder / "probe.ll").read_text()


def test_only_an_optimised_build_reads_the_profile(tmp_path):
    assert "ProfileSummary" in build(tmp_path, "-C", "opt-level=3")
    assert "ProfileSummary" not in build(tmp_path)


def test_symbols_do_not_depend_on_cargos_salt(tmp_path):
    first, second = (build(tmp_path, "-C", "opt-level=3", "-C", f"metadata={salt}") for salt in ["1a", "2b"])
    assert "twice" in first and first == second
