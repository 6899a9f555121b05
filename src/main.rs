//! The program. All of it is in the library, so that the fuzz targets can link it too.

/// glibc's allocator is slow with a burst of calls, and gives a large body's buffers back to the kernel
/// only to ask for them again. The feature `no_thp` keeps huge pages from doubling the memory.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    a2a_sidecar::main()
}
