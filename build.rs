//! Links a release binary so that fewer of its pages are ever touched. See docs/performance.md.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=hot-code.ld");
    let var = |name| env::var(name).unwrap_or_default();
    // The default linker reads such a script, but mold and gold do not.
    let flags = var("CARGO_ENCODED_RUSTFLAGS");
    let has_own_linker = !var("RUSTC_LINKER").is_empty()
        || ["linker", "use-ld", "ld-path"].iter().any(|flag| flags.contains(flag));
    if var("PROFILE") == "release" && var("TARGET") == "x86_64-unknown-linux-gnu" && !has_own_linker {
        println!("cargo::rustc-link-arg-bins=-T{}/hot-code.ld", var("CARGO_MANIFEST_DIR"));
        // The loader reads the whole table of relocations, and glibc knows the packed form from 2.36 on.
        if var("HOST") == var("TARGET") && glibc_minor() >= Some(36) {
            println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
        }
    }
}

fn glibc_minor() -> Option<u32> {
    let answer = Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?.stdout;
    str::from_utf8(&answer).ok()?.trim().strip_prefix("glibc 2.")?.split('.').next()?.parse().ok()
}
