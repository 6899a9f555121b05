//! Tells from a request alone which protocol its sender speaks, for an error that the sender can read.
//! What the recipient speaks is no help, since the error may be that there is none.

use serde_json::value::RawValue;

use super::{a2a, jsonrpc, mcp};
use crate::transport::Head;

/// No honest id is longer, and it is sent back.
const MAX_ID: usize = 1024;

pub enum Asker {
    JsonRpc(Rpc),
    A2aRest,
}

pub struct Rpc {
    /// Of each request that wants an answer and could be read.
    pub ids: Vec<Box<RawValue>>,
    pub is_batch: bool,
    /// A2A 1.0 has its own form for an error's `data`.
    pub is_current_a2a: bool,
    pub in_mcp_session: bool,
}

impl Asker {
    /// `body` is empty if it cannot be had.
    pub fn of(head: &Head, body: &[u8]) -> Option<Self> {
        let has = |name| head.headers.contains_key(name);
        let messages = jsonrpc::parse(body).unwrap_or_default();
        if !messages.iter().any(|message| message.has_version) {
            if a2a::is_rest(head) {
                return Some(Self::A2aRest);
            }
            // What was refused for being unreadable still wants its answer in JSON-RPC.
            let mentions_it = body.windows(9).take(256).any(|text| text == br#""jsonrpc""#);
            if !(has(mcp::SESSION)
                || has(mcp::VERSION)
                || has(a2a::VERSION)
                || messages.is_empty() && mentions_it)
            {
                return None;
            }
        }
        let ids = messages.iter().filter(|message| message.method.is_some()).filter_map(|message| message.id);
        Some(Self::JsonRpc(Rpc {
            ids: ids.filter(|id| id.get().len() <= MAX_ID).map(ToOwned::to_owned).collect(),
            is_batch: jsonrpc::is_batch(body),
            is_current_a2a: head
                .headers
                .get(a2a::VERSION)
                .is_some_and(|version| !version.as_bytes().starts_with(b"0")),
            in_mcp_session: has(mcp::SESSION),
        }))
    }
}
