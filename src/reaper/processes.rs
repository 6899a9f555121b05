//! All that the agent's supervision needs of Linux: `/proc`, and adopting orphans.

use rustix::process::{Pid, Signal, getpid, kill_process, set_child_subreaper};

#[derive(Clone)]
pub struct Process {
    pid: Pid,
    parent: i32,
    group: i32,
    /// In clock ticks since boot. It tells this process from a later one with the same id.
    started: u64,
}

impl Process {
    /// None if it has exited.
    pub fn read(pid: Pid) -> Option<Self> {
        let stat = std::fs::read(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The fields after the program's name, which may itself hold spaces and brackets.
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        fields.next().filter(|state| *state != "Z")?;
        let (parent, group) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        Some(Self { pid, parent, group, started: fields.nth(16)?.parse().ok()? })
    }

    pub fn is_in(&self, group: Pid) -> bool {
        self.group == group.as_raw_nonzero().get()
    }

    pub fn is(&self, other: &Self) -> bool {
        (self.pid, self.started) == (other.pid, other.started)
    }

    pub fn signal(&self, signal: Signal) {
        if Self::read(self.pid).is_some_and(|now| now.is(self)) {
            let _ = kill_process(self.pid, signal);
        }
    }
}

pub fn descendants_of(root: Pid) -> Vec<Process> {
    let folders = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = folders.filter_map(|folder| Pid::from_raw(folder.file_name().to_str()?.parse().ok()?));
    let mut others: Vec<_> = pids.filter_map(Process::read).collect();
    let (mut found, mut parents) = (Vec::new(), vec![root]);
    while let Some(parent) = parents.pop() {
        for child in others.extract_if(.., |process| process.parent == parent.as_raw_nonzero().get()) {
            parents.push(child.pid);
            found.push(child);
        }
    }
    found
}

/// Makes this process the parent of each descendant whose own parent exits, so that a daemon stays a descendant.
pub fn adopt_orphans() -> std::io::Result<()> {
    Ok(set_child_subreaper(Some(getpid()))?)
}

/// Whether this process ignores `signal`. Installing a handler ends that, so ask before.
pub fn is_ignored(signal: Signal) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask & (1 << (signal.as_raw() - 1)) != 0)
}

/// Sets the name that `ps` shows and `pkill` matches.
pub fn rename(name: &str) {
    let _ = std::fs::write("/proc/self/comm", name);
}
