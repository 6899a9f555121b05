//! The inspection requests between sidecars, and their responses.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::context::InstanceId;
use crate::envelope::Agent;
use crate::telemetry::TrafficStats;

/// The values of `sidecar-control` that ask for a `ProbeResponse` and for `Neighbours`.
pub const PROBE: &str = "probe-1";
pub const NEIGHBOURS: &str = "neighbours-1";

/// The value of `sidecar-control` whose body is an `AdminRequest`. The response is that of the admin API.
pub const ADMIN: &str = "admin-1";

#[derive(Deserialize, Serialize)]
pub struct AdminRequest {
    pub method: String,
    pub target: String,
}

/// The response to a probe that has passed `inbound.allow` and found the agent healthy.
#[derive(Deserialize, Serialize)]
pub struct ProbeResponse {
    /// What the sender may not call, or only under a condition. `*` stands for every action.
    pub restricted_actions: Vec<String>,
}

/// One sidecar's part of the call graph: its traffic with each other agent, by name.
#[derive(Deserialize, Serialize)]
pub struct Neighbours {
    pub instance: InstanceId,
    pub recipients: BTreeMap<String, TrafficStats>,
    pub senders: BTreeMap<String, TrafficStats>,
    pub returns: Vec<CallLoop>,
}

/// A chain of calls that came back to its first agent while that one waited for it.
#[derive(Deserialize, Serialize)]
pub struct CallLoop {
    pub agents: Vec<Agent>,
    pub count: u64,
}
