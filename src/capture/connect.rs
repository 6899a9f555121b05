//! The sidecar's own connections to a Service, which the rules do not redirect.
//!
//! A Service with no ready pod refuses by ICMP, and the kernel then tracks the attempt for two more minutes. A connection
//! of the agent's from the same source port would be taken for part of it, and miss the redirect. So the sidecar
//! connects from ports that the kernel gives to no one.

use std::io::{self, ErrorKind};
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::net::TcpStream;

use crate::{platform, transport};

/// A Service with no ready pod refuses at once, as a rule.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// The Service may still choose a meshed pod that has just stopped being ready, whose port is closed.
const PROBE_ATTEMPTS: usize = 3;
const MAX_SOURCE_PORTS: usize = 4096;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

pub async fn connect(address: &str) -> io::Result<TcpStream> {
    static CONNECTIONS: AtomicUsize = AtomicUsize::new(0);
    let port =
        platform::ephemeral_ports().and_then(|range| source_port(range, CONNECTIONS.fetch_add(1, Relaxed)));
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

/// Takes the ports next to the `ephemeral` ones in turn, as a node sends all that comes from one port to one pod.
fn source_port(ephemeral: RangeInclusive<u16>, turn: usize) -> Option<u16> {
    let above = (*ephemeral.end()..=u16::MAX).skip(1);
    let mut ports = above.chain((FIRST_UNPRIVILEGED_PORT..*ephemeral.start()).rev());
    let count = ports.size_hint().0.min(MAX_SOURCE_PORTS);
    ports.nth(turn.checked_rem(count)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_source_port_is_neither_ephemeral_nor_the_one_before(low in 1026u16.., length: u16, turn in 0usize..99_999) {
            let ephemeral = low..=low.saturating_add(length);
            let [port, next] = [turn, turn + 1].map(|turn| source_port(ephemeral.clone(), turn).unwrap());
            assert!(port >= FIRST_UNPRIVILEGED_PORT && !ephemeral.contains(&port) && port != next);
        }
    }

    #[test]
    fn there_is_no_source_port_if_all_are_ephemeral() {
        assert_eq!(source_port(1024..=65535, 7), None);
    }
}
