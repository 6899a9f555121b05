//! Disk space set aside in a file. When the disk fills, the file is removed and new messages are refused,
//! which leaves its room for the outcomes of those already acknowledged.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const SIZE: u64 = 8 << 20;
const RETRY: Duration = Duration::from_secs(1);

pub struct Reserve {
    path: PathBuf,
    is_held: bool,
    last_try: Option<Instant>,
}

impl Reserve {
    pub fn new(folder: &Path) -> Self {
        let path = folder.join("reserve");
        Self { is_held: path.exists(), path, last_try: None }
    }

    /// Whether the room is set aside. It is first taken when a message is first stored.
    pub fn hold(&mut self) -> bool {
        if !self.is_held && self.last_try.is_none_or(|last| last.elapsed() > RETRY) {
            self.last_try = Some(Instant::now());
            self.is_held = self.take().inspect_err(|_| drop(fs::remove_file(&self.path))).is_ok();
        }
        self.is_held
    }

    pub fn release(&mut self) {
        let _ = fs::remove_file(&self.path);
        (self.is_held, self.last_try) = (false, Some(Instant::now()));
    }

    fn take(&self) -> io::Result<()> {
        let mut file = File::create(&self.path)?;
        let disk = rustix::fs::fstatvfs(&file)?;
        let size = SIZE.min(disk.f_blocks.saturating_mul(disk.f_frsize) / 8);
        // Or taking the room back would itself fill the disk.
        if disk.f_bavail.saturating_mul(disk.f_frsize) < 2 * size {
            return Err(io::ErrorKind::StorageFull.into());
        }
        io::copy(&mut io::repeat(0xff).take(size), &mut file).map(drop)
    }
}
