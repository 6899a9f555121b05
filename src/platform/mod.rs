//! All that differs between Linux and macOS. `linux` and `macos` offer the same names.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
mod os;
mod processes;

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
compile_error!("a2a-sidecar runs on Linux and macOS");

pub use self::os::{
    MAX_OPEN_FILES, adopt_job, adopt_orphans, has_orphans, is_from_terminal, is_ignored, last_ephemeral_port,
    listeners, original_destination, own_program, rename,
};
pub use self::processes::{Process, descendants_of};
