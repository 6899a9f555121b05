//! Reserves disk space for the outcomes of messages that have been acknowledged.
//!
//! New messages are refused before they fill the disk. In case something else fills it, a file takes up some
//! space, and is deleted when a write fails.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// The size of that file, unless that is more than an eighth of the disk.
const SIZE: u64 = 8 << 20;
/// How long its space is left to the writes that failed. It is longer than the pause between their attempts.
const RETRY: Duration = Duration::from_secs(1);
pub const PAGE: u64 = 4096;

#[derive(Clone, Copy, Default)]
struct DiskSpace {
    available: u64,
    reserve: u64,
}

impl DiskSpace {
    fn of(folder: &Path) -> Self {
        match rustix::fs::statvfs(folder) {
            Ok(disk) if disk.f_blocks > 0 => Self {
                available: disk.f_bavail.saturating_mul(disk.f_frsize),
                reserve: SIZE.min(disk.f_blocks.saturating_mul(disk.f_frsize) / 8),
            },
            // Some network and FUSE file systems do not say.
            _ => Self { available: u64::MAX, reserve: SIZE },
        }
    }
}

/// How long SQLite's log may get. It is reused only once it has been copied into the store's file, so the
/// reserve must cover that copy.
pub fn log_pages(folder: &Path) -> i64 {
    (DiskSpace::of(folder).reserve / 2 / PAGE).max(1) as i64
}

pub struct DiskReserve {
    folder: PathBuf,
    is_allocated: bool,
    last_attempt: Option<Instant>,
    was_low: bool,
    /// The disk as this transaction found it, and the bytes that it has been granted since.
    granted: Option<(DiskSpace, u64)>,
}

impl DiskReserve {
    pub fn new(folder: &Path) -> Self {
        Self {
            is_allocated: folder.join("reserve").exists(),
            folder: folder.to_owned(),
            last_attempt: None,
            was_low: false,
            granted: None,
        }
    }

    pub fn begin_transaction(&mut self) {
        self.granted = None;
    }

    /// Whether `bytes` of new messages fit. `unused` returns the free bytes inside the store's file.
    pub fn grant(&mut self, bytes: u64, unused: impl FnOnce() -> u64) -> bool {
        let (disk, before) = self.granted.unwrap_or_else(|| (DiskSpace::of(&self.folder), 0));
        let wanted = before + bytes;
        // Twice, for the log and for the file.
        let fits = disk.available >= 2 * (wanted + disk.reserve) && self.allocate(disk.reserve)
            || disk.available >= wanted + disk.reserve / 2 && unused() >= wanted + disk.reserve;
        self.granted = Some((disk, if fits { wanted } else { before }));
        self.was_low |= !fits;
        fits
    }

    /// Whether the disk has been found full, and still has little free space.
    pub fn is_low(&mut self) -> bool {
        let has_little_space = |disk: DiskSpace| disk.available < 4 * disk.reserve;
        self.was_low = self.was_low && has_little_space(DiskSpace::of(&self.folder));
        self.was_low
    }

    /// Creates the file unless it exists, and returns whether it does. So a store without messages takes no reserve.
    fn allocate(&mut self, size: u64) -> bool {
        if !self.is_allocated && self.last_attempt.is_none_or(|last| last.elapsed() > RETRY) {
            let file = File::create(self.folder.join("reserve"));
            match file.and_then(|mut file| io::copy(&mut io::repeat(0xff).take(size), &mut file)) {
                Ok(_) => self.is_allocated = true,
                Err(_) => self.release(),
            }
        }
        self.is_allocated
    }

    pub fn release(&mut self) {
        let _ = fs::remove_file(self.folder.join("reserve"));
        (self.is_allocated, self.last_attempt, self.was_low) = (false, Some(Instant::now()), true);
    }
}
