//! Links a release binary in the order of `hot-code.ld`, so that fewer of its pages are ever touched.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=hot-code.ld");
    let var = |name| env::var(name).unwrap_or_default();
    // The default linker reads such a script, but mold and gold do not.
    let flags = var("CARGO_ENCODED_RUSTFLAGS");
    let has_own_linker = !var("RUSTC_LINKER").is_empty()
        || ["linker", "use-ld", "ld-path"].iter().any(|flag| flags.contains(flag));
    if var("PROFILE") == "release" && var("TARGET") == "x86_64-unknown-linux-gnu" && !has_own_linker {
        println!("cargo::rustc-link-arg-bins=-T{}/hot-code.ld", var("CARGO_MANIFEST_DIR"));
    }
}
