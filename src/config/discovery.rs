//! `discovery`: where recipients' addresses come from.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::yaml::Invalid;
use super::{DEFAULT_INBOUND_PORT, Dial};
use crate::envelope::Agent;

#[derive(Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Discovery {
    /// The inbound addresses of each agent's sidecars.
    #[serde(rename = "static")]
    pub listed: BTreeMap<Agent, Vec<Dial>>,
    /// SRV records, or else A and AAAA records.
    pub dns: Option<Dns>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Dns {
    /// The name to look up, with `{name}` and usually `{version}` in it.
    pub name: String,
    /// The port for A and AAAA records.
    #[serde(default = "default_port")]
    pub port: u16,
    /// Name servers as IP:PORT. Without any, the system's are used.
    #[serde(default)]
    pub servers: Vec<SocketAddr>,
}

fn default_port() -> u16 {
    DEFAULT_INBOUND_PORT
}

impl Dns {
    pub fn name_of(&self, name: &str, version: &str) -> String {
        self.name.replace("{name}", name).replace("{version}", version)
    }
}

impl Discovery {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        let Some(dns) = &self.dns else { return Ok(()) };
        let is_host =
            dns.name_of("a", "v1").bytes().all(|b| b.is_ascii_alphanumeric() || b".-_".contains(&b));
        if !dns.name.contains("{name}") || !is_host {
            let cause = "write a host name with `{name}` in it, such as \"{name}-{version}.agents.internal\"";
            return Err(Invalid::at(&["discovery", "dns", "name"], cause));
        }
        Ok(())
    }
}
