//! What an inbox tells a message's sender of one attempt, so that both sidecars count the same calls.
//! As in `message`, a field's tag is never changed or reused.

use bytes::Bytes;
use serde_json::value::RawValue;

use crate::error::Error;
use crate::telemetry::{CallRecord, MAX_EXCERPT, redact_body};

#[derive(Clone, prost::Message)]
pub struct AttemptReport {
    /// As the recipient named it, in header form. Empty if the message never got that far.
    #[prost(bytes = "vec", tag = 1)]
    pub action: Vec<u8>,
    /// The HTTP status of the agent's response, or of a sidecar's error.
    #[prost(uint32, tag = 2)]
    pub status: u32,
    /// Its code in the metrics; empty for a success.
    #[prost(string, tag = 3)]
    pub code: String,
    #[prost(string, tag = 4)]
    pub cause: String,
    /// Until the response started. Absent if the message was not handed to an agent.
    #[prost(uint64, optional, tag = 5)]
    pub wait_micros: Option<u64>,
    /// The agent's response, if that is a failure and is not kept whole.
    #[prost(message, optional, boxed, tag = 6)]
    pub reply: Option<Box<ErrorReply>>,
}

impl AttemptReport {
    /// For an attempt that has ended.
    pub fn from_record(record: &CallRecord) -> Self {
        Self {
            action: record.action().encoded().to_vec(),
            status: record.status().unwrap_or_default().into(),
            code: record.error_code().unwrap_or_default().to_owned(),
            cause: record.short_cause().unwrap_or_default(),
            wait_micros: Some(record.wait().as_micros() as u64),
            reply: None,
        }
    }

    /// Whether the agent got the message, and its sidecar has found no failure in the response.
    pub fn is_success(&self) -> bool {
        self.wait_micros.is_some() && self.code.is_empty()
    }

    /// For a message that a sidecar has refused or could not pass on.
    pub fn from_error(error: &Error) -> Self {
        Self {
            status: error.code.status().as_u16().into(),
            code: error.code.as_str().to_owned(),
            cause: error.detail.clone(),
            ..Self::default()
        }
    }
}

/// The start of a response in which an agent reports a failure.
#[derive(Clone, prost::Message)]
pub struct ErrorReply {
    #[prost(uint32, tag = 1)]
    pub status: u32,
    #[prost(bytes = "bytes", tag = 2)]
    pub start: Bytes,
    /// Of the whole body.
    #[prost(uint64, tag = 3)]
    pub length: u64,
}

impl ErrorReply {
    pub fn new(status: u32, body: &[u8]) -> Box<Self> {
        // A copy, which does not keep the whole body in memory.
        let start = Bytes::copy_from_slice(&body[..body.len().min(MAX_EXCERPT)]);
        Box::new(Self { status, start, length: body.len() as u64 })
    }

    /// Reads what `redacted` has given.
    pub fn from_redacted(status: u32, json: Option<&RawValue>) -> Box<Self> {
        let json = json.map_or("", RawValue::get);
        Self::new(status, serde_json::from_str::<String>(json).as_deref().unwrap_or(json).as_bytes())
    }

    /// The body as JSON, without credentials.
    pub fn redacted(&self) -> Option<Box<RawValue>> {
        (self.length > 0).then(|| redact_body(&self.start, self.length))
    }
}
