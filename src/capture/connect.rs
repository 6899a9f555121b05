//! The sidecar's own connections to a Service, which the rules do not redirect.
//!
//! A Service with no ready pod refuses by ICMP, and the kernel then tracks the attempt for two more minutes. A connection
//! of the agent's from the same source port would be taken for part of it, and miss the redirect. So the sidecar
//! connects from ports that the kernel gives to no one.

use std::io::{self, ErrorKind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::net::TcpStream;

use crate::{platform, transport};

/// A Service with no ready pod refuses at once, as a rule.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// The Service may still choose a meshed pod that has just stopped being ready, whose port is closed.
const PROBE_ATTEMPTS: usize = 3;

pub async fn connect(address: &str) -> io::Result<TcpStream> {
    static CONNECTIONS: AtomicUsize = AtomicUsize::new(0);
    let port =
        platform::last_ephemeral_port().and_then(|last| source_port(last, CONNECTIONS.fetch_add(1, Relaxed)));
    match transport::connect_from(port, address).await {
        Err(taken) if matches!(taken.kind(), ErrorKind::AddrInUse | ErrorKind::AddrNotAvailable) => {
            transport::connect(address).await
        }
        outcome => outcome,
    }
}

/// A connection to the Service at `address`, if it has a pod that accepts one now.
pub async fn probe(address: &str) -> Option<TcpStream> {
    for _ in 0..PROBE_ATTEMPTS {
        if let Ok(stream) = tokio::time::timeout(PROBE_TIMEOUT, connect(address)).await.ok()? {
            return Some(stream);
        }
    }
    None
}

/// Takes the ports above the ephemeral ones in turn, as a node sends all that comes from one port to one pod.
fn source_port(last_ephemeral: u16, turn: usize) -> Option<u16> {
    let mut ports = last_ephemeral.checked_add(1)?..=u16::MAX;
    ports.nth(turn % ports.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_source_port_is_neither_ephemeral_nor_the_one_before(last in ..65534u16, turn in ..99_999usize) {
            let [port, next] = [turn, turn + 1].map(|turn| source_port(last, turn).unwrap());
            assert!(port > last && port != next);
        }
    }

    #[test]
    fn there_is_no_source_port_if_the_highest_is_ephemeral() {
        assert_eq!(source_port(65535, 7), None);
    }
}
