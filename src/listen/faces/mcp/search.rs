//! The two tools that stand in for those of a large mesh, which would fill a model's context.

use std::sync::Arc;

use serde_json::{Value, json};

use super::content;
use super::reply::RpcResult;
use super::server::Server;
use super::tools;
use crate::envelope::json::{self, RawObject};
use crate::error::{Code, Result};
use crate::listen::catalog::Entry;

// Every other name has two underscores in a row.
pub const SEARCH_TOOL: &str = "search_tools";
pub const CALL_TOOL: &str = "call_tool";
const DEFAULT_LIMIT: usize = 5;
const MAX_LIMIT: usize = 50;
const MAX_AGENTS: usize = 100;

pub fn definitions() -> Value {
    json!([
        {
            "name": SEARCH_TOOL,
            "description": "Finds tools among those of many agents, and gives each one's name, description and input \
                schema. Run one with `call_tool`. If nothing matches, or with an empty query, it lists the agents.",
            "inputSchema": {
                "type": "object",
                "properties": {
                    "query": {"type": "string", "description": "A few keywords, or the name of an agent"},
                    "limit": {"type": "integer", "minimum": 1, "maximum": MAX_LIMIT, "default": DEFAULT_LIMIT},
                },
                "required": ["query"],
            },
            "annotations": {"readOnlyHint": true, "idempotentHint": true},
        },
        {
            "name": CALL_TOOL,
            "description": "Runs a tool that `search_tools` has found.",
            "inputSchema": {
                "type": "object",
                "properties": {
                    "name": {"type": "string", "description": "The tool's name, exactly as it was found"},
                    "arguments": {"type": "object", "description": "As the tool's input schema asks for"},
                },
                "required": ["name"],
            },
        },
    ])
}

pub async fn run(server: &Server, arguments: &RawObject<'_>) -> Result<RpcResult> {
    let query = arguments.get("query").and_then(json::string);
    let query = query.ok_or_else(|| Code::InvalidPayload.because("`query` must be a string"))?;
    let limit = arguments.get("limit").map_or(Some(DEFAULT_LIMIT), |limit| limit.get().parse().ok());
    let limit = limit.filter(|limit| (1..=MAX_LIMIT).contains(limit));
    let limit =
        limit.ok_or_else(|| Code::InvalidPayload.because(format!("`limit` must be 1 to {MAX_LIMIT}")))?;

    let snapshot = server.node.catalog.all().await;
    let entries = server.listed(&snapshot).await;
    let is_listed =
        |entry: &Arc<Entry>| entries.binary_search_by(|listed| listed.agent.cmp(&entry.agent)).is_ok();
    let (matches, _) = snapshot.search(&query, usize::MAX).await;
    let found = Vec::from_iter(
        matches
            .iter()
            .filter(|found| is_listed(found.entry))
            .filter_map(|found| Some((found.entry, found.skill?))),
    );
    let best = Vec::from_iter(
        found.iter().take(limit).map(|(entry, skill)| tools::definition(server, entry, skill)),
    );
    let mut result = json!({"tools": best, "matches": found.len()});
    if found.is_empty() {
        result["agents"] =
            entries.iter().filter(|entry| !entry.skills.is_empty()).take(MAX_AGENTS).map(summary).collect();
    }
    Ok(content::json(&result.to_string(), true))
}

fn summary(entry: &Arc<Entry>) -> Value {
    let description = tools::summary(&entry.description);
    json!({"name": entry.agent.name(), "description": description, "tools": entry.skills.len()})
}
