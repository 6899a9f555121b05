//! How one sidecar asks another for its agent's skills.
//!
//! The request is a long poll: if the asker has the current version, the answer waits a while for a change.

use serde::{Deserialize, Serialize};

use super::SkillSet;

/// The value of `sidecar-control`.
pub const CONTROL: &str = "skills";
/// The size of a response.
pub const MAX_LISTING: usize = 16 << 20;

#[derive(Default, Deserialize, Serialize)]
pub struct ListingRequest {
    /// The `version` of the last response.
    pub known: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct ListingResponse {
    pub version: String,
    /// Absent if the asker has this version.
    pub listing: Option<Listing>,
}

/// An agent, as one caller may see it.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Listing {
    pub description: String,
    pub speaks: String,
    pub up: bool,
    /// Why its skills are not known, or may be out of date.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    pub skills: SkillSet,
    /// Of an MCP agent, once its sidecar has found that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mcp: Option<McpEndpoint>,
}

/// Where and how an agent serves MCP.
#[derive(Clone, Hash, Deserialize, Serialize)]
pub struct McpEndpoint {
    pub path: String,
    pub transport: McpTransport,
    /// The names of the server's capabilities.
    pub capabilities: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum McpTransport {
    /// Streamable HTTP since version 2026-07-28, in which each request stands alone.
    Stateless,
    /// Streamable HTTP after `initialize`.
    Handshake,
    /// HTTP+SSE, of version 2024-11-05.
    Sse,
}
