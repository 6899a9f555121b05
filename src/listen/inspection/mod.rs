//! What sidecars ask each other to help an operator: whether a call would be admitted, who calls whom, and what
//! a replica's admin API answers.

mod admin;
pub mod client;
mod suggestions;
mod wire;

use std::collections::BTreeMap;

pub use self::admin::{ReplicaAdmin, handle_admin};
pub use self::suggestions::{nearest_agents, suggest, suggest_recipients};
pub use self::wire::{ADMIN, AdminRequest, CallLoop, NEIGHBOURS, Neighbours, PROBE, ProbeResponse};
use super::Node;
use super::exchange::REFUSED;
use crate::config::Config;
use crate::envelope::Recipient;
use crate::telemetry::{Side, Traffic};

/// Any member of the mesh may ask for these, as they say little more than `/metrics` gives to anyone.
pub fn neighbours(node: &Node, config: &Config) -> Neighbours {
    let instance = node.inbound.greetings().borrow().instance;
    let returns = node.inbound.loops.all().into_iter();
    let returns = returns.map(|seen| CallLoop { agents: seen.agents, count: seen.count }).collect();
    let mut neighbours =
        Neighbours { instance, returns, recipients: BTreeMap::new(), senders: BTreeMap::new() };
    for Traffic { side, peer, action, mut stats } in node.telemetry.metrics.traffic() {
        // An edge has percentiles only of the last minute.
        stats.total.latencies = Default::default();
        let of_side = match side {
            // A request refused before it had a recipient is counted under the agent's own name, but is no call to it.
            Side::Outbound if action == REFUSED && peer == config.agent.as_str() => continue,
            Side::Outbound => &mut neighbours.recipients,
            Side::Inbound => &mut neighbours.senders,
        };
        let name = match peer.parse() {
            Ok(Recipient::Agent(agent)) => agent.unversioned().to_string(),
            _ => peer,
        };
        of_side.entry(name).or_default().add(&stats);
    }
    neighbours
}
