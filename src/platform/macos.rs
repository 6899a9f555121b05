//! macOS has no `/proc`, and its own interfaces need `unsafe`, so this asks `ps` and `lsof`, which every Mac has.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use rustix::process::{Pid, Signal, getpgrp, getpid, getsid};
use tokio::net::TcpStream;

use super::{Process, descendants_of};

/// `OPEN_MAX`. The hard limit is usually none, which `setrlimit` does not take as a soft one.
pub const MAX_OPEN_FILES: u64 = 10_240;
const LAUNCHD: i32 = 1;

/// The sidecar and the reaper of `adopt_job`.
static JOB: OnceLock<(Pid, Pid)> = OnceLock::new();

/// As `ps` prints it, to the second.
pub type StartTime = String;

fn system_program(name: &str) -> Command {
    let mut command = Command::new(name);
    command.env_clear().env("PATH", "/bin:/usr/bin:/usr/sbin");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    command
}

pub fn process(pid: Pid) -> Option<Process> {
    ps(&["-p", &pid.as_raw_nonzero().to_string()]).ok()?.pop()
}

pub fn processes() -> Vec<Process> {
    ps(&["-A"]).unwrap_or_default()
}

fn ps(selection: &[&str]) -> io::Result<Vec<Process>> {
    let columns = ["pid=", "ppid=", "pgid=", "state=", "lstart="].into_iter().flat_map(|name| ["-o", name]);
    let ps = system_program("ps").args(selection).args(columns).spawn()?;
    let (itself, output) = (Pid::from_child(&ps), ps.wait_with_output()?.stdout);
    let table = String::from_utf8_lossy(&output);
    Ok(table.lines().filter_map(parse_process).filter(|process| process.pid != itself).collect())
}

fn parse_process(line: &str) -> Option<Process> {
    let mut fields = line.split_ascii_whitespace();
    let mut number = || fields.next()?.parse::<i32>().ok();
    let (pid, mut parent, group) = (Pid::from_raw(number()?)?, number()?, number()?);
    fields.next().filter(|state| !state.starts_with('Z'))?;
    if parent == LAUNCHD
        && let Some(adopter) = adopter_of(pid, group)
    {
        parent = adopter.as_raw_nonzero().get();
    }
    Some(Process { pid, parent, group, started: fields.collect() })
}

/// Whose child an orphan counts as: outside the job, its session's leader's, which the reaper is.
fn adopter_of(orphan: Pid, group: i32) -> Option<Pid> {
    match JOB.get() {
        Some(&(sidecar, reaper)) if group == sidecar.as_raw_nonzero().get() && orphan != sidecar => {
            Some(reaper)
        }
        _ => getsid(Some(orphan)).ok().filter(|leader| *leader != orphan),
    }
}

/// Counts the orphans in the process group that `sidecar` leads as children of `reaper`, as an agent that shares the
/// terminal is in the shell's session. A group that another program leads may hold that program's orphans.
pub fn adopt_job(sidecar: Pid, reaper: Pid) {
    let _ = JOB.set((sidecar, reaper));
}

/// Only launchd can. See `has_orphans`.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(())
}

/// Whether this process, which has no child, still has a descendant. An orphan's exit raises no SIGCHLD here, but
/// that of `ps` does, so a caller that waits for SIGCHLD asks again.
pub fn has_orphans() -> bool {
    !descendants_of(getpid()).is_empty()
}

/// Whether this process ignores `signal`. Installing a handler ends that, so ask before.
pub fn is_ignored(signal: Signal) -> bool {
    // A child inherits that, and so outlives the signal.
    let kill_itself = format!("kill -{} $$", signal.as_raw());
    system_program("sh").args(["-c", &kill_itself]).status().is_ok_and(|status| status.success())
}

/// Whether a terminal sent `signal` to its foreground process group. The signal does not say, so it counts as such
/// whenever a key could have sent it.
pub fn is_from_terminal(signal: Signal, _code: i32) -> bool {
    let is_foreground = |terminal| rustix::termios::tcgetpgrp(terminal).is_ok_and(|group| group == getpgrp());
    (signal == Signal::INT || signal == Signal::QUIT)
        && std::fs::File::open("/dev/tty").is_ok_and(is_foreground)
}

/// A process keeps the name of its file.
pub fn rename(_name: &str) {}

pub fn own_program() -> io::Result<PathBuf> {
    std::env::current_exe()
}

/// The TCP addresses that this user's processes listen on.
pub fn listeners() -> io::Result<Vec<SocketAddr>> {
    // Its status is not looked at, as it is 1 also where nothing listens.
    let output = system_program("lsof").args(["-nP", "-iTCP", "-sTCP:LISTEN", "-Ftn"]).output()?;
    Ok(parse_listeners(&String::from_utf8_lossy(&output.stdout)))
}

/// Each line is one field, named by its first letter. A socket's type, `t`, comes before its address, `n`.
fn parse_listeners(fields: &str) -> Vec<SocketAddr> {
    let (mut listeners, mut any) = (Vec::new(), IpAddr::from(Ipv4Addr::UNSPECIFIED));
    for field in fields.lines() {
        match field.split_at_checked(1) {
            Some(("t", "IPv6")) => any = Ipv6Addr::UNSPECIFIED.into(),
            Some(("t", _)) => any = Ipv4Addr::UNSPECIFIED.into(),
            Some(("n", address)) => listeners.extend(match address.strip_prefix("*:") {
                Some(port) => port.parse().ok().map(|port| SocketAddr::new(any, port)),
                None => address.parse().ok(),
            }),
            _ => {}
        }
    }
    listeners
}

/// Only capture needs it.
pub fn last_ephemeral_port() -> Option<u16> {
    None
}

/// Capture is for pods, which run on Linux.
pub fn original_destination(_: &TcpStream) -> io::Result<SocketAddr> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_is_found_in_each_form() {
        let bound = ["127.0.0.1:0", "0.0.0.0:0", "[::1]:0", "[::]:0"].map(std::net::TcpListener::bind);
        let found = listeners().unwrap();
        for listener in bound {
            assert!(found.contains(&listener.unwrap().local_addr().unwrap()));
        }
    }
}
