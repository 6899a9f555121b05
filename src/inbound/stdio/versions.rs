//! What tells the two manners of MCP apart.

use serde_json::{Value, json};

pub use crate::protocol::mcp::{STATELESS, WITH_HANDSHAKE};

/// Each list's capability, its key in the filter of `subscriptions/listen`, and the notification of its change.
pub const LISTS: [(&str, &str, &str); 3] = [
    ("tools", "toolsListChanged", "notifications/tools/list_changed"),
    ("prompts", "promptsListChanged", "notifications/prompts/list_changed"),
    ("resources", "resourcesListChanged", "notifications/resources/list_changed"),
];

pub fn client_info() -> Value {
    json!({"name": "a2a-sidecar", "version": env!("CARGO_PKG_VERSION")})
}

/// What each request says in place of a handshake.
pub fn request_meta(capabilities: &Value, client: &Value) -> Value {
    json!({
        "io.modelcontextprotocol/protocolVersion": STATELESS,
        "io.modelcontextprotocol/clientCapabilities": capabilities,
        "io.modelcontextprotocol/clientInfo": client,
    })
}
