//! `limits`: the bound on everything that input can make grow.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::values::{ConfigDuration, Size};
use crate::config::yaml::ConfigError;

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// One body that must be buffered in memory, such as a document.
    pub held_body: Size,
    /// All buffered bodies together.
    pub held_total: Size,
    /// How much of a streamed body is buffered so that the call can be retried.
    pub retry_body: Size,
    /// All headers of one request.
    pub header_size: Size,
    pub header_count: usize,
    /// The time in which a request's headers must arrive, from their first byte.
    pub header_time: ConfigDuration,
    /// A message id, session id, correlation id or action.
    pub id: Size,
    /// Envelopes in one array, and items of a workflow's `for_each`.
    pub batch: usize,
    pub json_depth: usize,
    /// Values in one payload that is checked or converted, counting each item and member.
    pub payload_values: usize,
    /// Calls open at once, in both directions together.
    pub streams: usize,
    /// The store of durable messages. One peer's messages may take half of it.
    pub store: Size,
    /// A workflow run's input, lists and replies together; also the payloads of one step, and the output.
    pub run_data: Size,
    /// Combinations of peer and action in the metrics. Further ones count as `other`.
    pub label_sets: usize,
    /// Processes of an MCP server with `app.stdio`: one for each session, and one for each sender that calls without one.
    pub stdio_processes: usize,
    /// Such a process is ended after this long with no open call or stream.
    pub stdio_idle: ConfigDuration,
    /// The tools that `/mcp` lists. With more, it lists a search tool and a call tool in their place.
    pub mcp_tools: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            held_body: Size(64 << 20),
            held_total: Size(256 << 20),
            retry_body: Size(1 << 20),
            header_size: Size(128 << 10),
            header_count: 256,
            header_time: ConfigDuration::secs(30),
            id: Size(256),
            batch: 1000,
            json_depth: 128,
            payload_values: 1_000_000,
            streams: 10_000,
            store: Size(10 << 30),
            run_data: Size(4 << 20),
            label_sets: 2000,
            stdio_processes: 32,
            stdio_idle: ConfigDuration::secs(1800),
            mcp_tools: 100,
        }
    }
}

impl Limits {
    pub(super) fn check(&self) -> Result<(), ConfigError> {
        let ranges = [
            ("held_body", self.held_body.0, 1, self.held_total.0.min(1 << 30)),
            ("header_size", self.header_size.0, 1 << 10, 16 << 20),
            // Four times this must fit a header map, which holds 24,576 names.
            ("header_count", self.header_count, 16, 4096),
            ("header_time", self.header_time.0.as_millis() as usize, 1, usize::MAX),
            ("id", self.id.0, 36, 16 << 10),
            ("batch", self.batch, 1, 1 << 20),
            ("json_depth", self.json_depth, 2, 1 << 20),
            ("run_data", self.run_data.0, 1 << 10, 256 << 20),
            ("payload_values", self.payload_values, 64, 1 << 30),
            ("streams", self.streams, 1, 1 << 24),
            // The sidecar's own session may take one.
            ("stdio_processes", self.stdio_processes, 2, 1024),
            ("stdio_idle", self.stdio_idle.0.as_millis() as usize, 1, usize::MAX),
        ];
        match ranges.into_iter().find(|(_, value, min, max)| !(min..=max).contains(&value)) {
            Some(("held_body", ..)) => Err(ConfigError::at(
                &["limits", "held_body"],
                "must be above zero, and at most 1GiB and `limits.held_total`",
            )),
            Some((key, _, _, usize::MAX)) => Err(ConfigError::at(&["limits", key], "must be above zero")),
            Some((key, _, min, max)) => {
                Err(ConfigError::at(&["limits", key], format!("must be {min} to {max}")))
            }
            None => Ok(()),
        }
    }
}
