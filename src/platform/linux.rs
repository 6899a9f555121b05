//! Linux has `/proc`, and lets a process adopt orphans.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use rustix::net::sockopt;
use rustix::process::{Pid, Signal, getpid, set_child_subreaper};
use tokio::net::TcpStream;

use super::Process;

/// The kernel's default ceiling.
pub const MAX_OPEN_FILES: u64 = 1 << 20;
/// The `si_code` of a signal that the kernel raised. One from `kill` has `SI_USER`.
const SI_KERNEL: i32 = 0x80;
/// Only a few lines, as the kernel walks its table of all connections until a read's buffer is full.
const READ_SIZE: usize = 256;
const LISTEN: &str = "0A";

/// In clock ticks since boot.
pub type StartTime = u64;

pub fn process(pid: Pid) -> Option<Process> {
    let stat = std::fs::read(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    // The fields after the program's name, which may itself hold spaces and brackets.
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| *state != "Z")?;
    let (parent, group) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
    Some(Process { pid, parent, group, started: fields.nth(16)?.parse().ok()? })
}

pub fn processes() -> Vec<Process> {
    let folders = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = folders.filter_map(|folder| Pid::from_raw(folder.file_name().to_str()?.parse().ok()?));
    pids.filter_map(process).collect()
}

/// Makes this process the parent of each descendant whose own parent exits, so that a daemon stays a descendant.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(set_child_subreaper(Some(getpid()))?)
}

/// `adopt_orphans` covers the orphans of a terminal's job too.
pub fn adopt_job(_sidecar: Pid, _reaper: Pid) {}

/// Whether this process, which has no child, still has a descendant. After `adopt_orphans` it cannot.
pub fn has_orphans() -> bool {
    false
}

/// Whether this process ignores `signal`. Installing a handler ends that, so ask before.
pub fn is_ignored(signal: Signal) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask & (1 << (signal.as_raw() - 1)) != 0)
}

/// Whether a terminal sent a signal with this `si_code` to its foreground process group.
pub fn is_from_terminal(_signal: Signal, code: i32) -> bool {
    code == SI_KERNEL
}

/// Sets the name that `ps` shows and `pkill` matches.
pub fn rename(name: &str) {
    let _ = std::fs::write("/proc/self/comm", name);
}

/// Unlike the program's path, this still leads to it after an upgrade has replaced the file.
pub fn own_program() -> io::Result<PathBuf> {
    Ok("/proc/self/exe".into())
}

/// The TCP addresses that any process of this network namespace listens on.
pub fn listeners() -> io::Result<Vec<SocketAddr>> {
    let mut listeners = read_table("/proc/self/net/tcp")?;
    match read_table("/proc/self/net/tcp6") {
        // A kernel without IPv6.
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        more => listeners.extend(more?),
    }
    Ok(listeners)
}

fn read_table(path: &str) -> io::Result<Vec<SocketAddr>> {
    let mut listeners = Vec::new();
    // After its heading, a table has all listening sockets first.
    for line in BufReader::with_capacity(READ_SIZE, File::open(path)?).lines().skip(1) {
        let Some(address) = parse_listener(&line?) else { break };
        listeners.push(address);
    }
    Ok(listeners)
}

/// An address is printed in hexadecimal as 32-bit words, each in the machine's byte order.
fn parse_listener(line: &str) -> Option<SocketAddr> {
    let mut fields = line.split_ascii_whitespace();
    let (ip, port) = fields.nth(1)?.split_once(':')?;
    fields.nth(1).filter(|state| *state == LISTEN)?;
    let mut bytes = hex::decode(ip).ok()?;
    for word in bytes.as_chunks_mut::<4>().0 {
        *word = u32::from_be_bytes(*word).to_ne_bytes();
    }
    let ip = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(v4) => IpAddr::from(v4),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(&bytes[..]).ok()?),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

/// The highest source port that the kernel chooses in this network namespace.
pub fn last_ephemeral_port() -> Option<u16> {
    let range = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    range.split_ascii_whitespace().nth(1)?.parse().ok()
}

/// Where a connection was going before nftables redirected it.
pub fn original_destination(stream: &TcpStream) -> io::Result<SocketAddr> {
    Ok(match stream.local_addr()? {
        SocketAddr::V4(_) => sockopt::ip_original_dst(stream)?.into(),
        // Without its flow label, so that it compares equal to the same address from elsewhere.
        SocketAddr::V6(_) => sockopt::ipv6_original_dst(stream).map(|to| (*to.ip(), to.port()))?.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(address: SocketAddr, state: &str) -> String {
        let bytes = match address.ip() {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let words = bytes.as_chunks::<4>().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word)));
        format!(
            "  12: {}:{:04X} 00000000:0000 {state} 00000000:00000000",
            words.collect::<String>(),
            address.port()
        )
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_a_listening_socket_is_read(ip: IpAddr, port: u16, noise in "[ :0-9A-Fé]{0,60}") {
            let address = SocketAddr::new(ip, port);
            assert_eq!(parse_listener(&line(address, LISTEN)), Some(address));
            assert_eq!(parse_listener(&line(address, "01")), None);
            assert!(noise.contains(LISTEN) || parse_listener(&noise).is_none());
        }
    }
}
