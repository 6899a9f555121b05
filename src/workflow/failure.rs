//! Why a call, a step or a run failed.

use std::fmt::Display;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::config::Size;
use crate::delivery::{DeliveryResult, ErrorReply};
use crate::expression::EvaluationError;
use crate::telemetry::{redact_json, redact_text};

const MAX_DETAIL: usize = 400;
const MAX_REPLY: usize = 4 << 10;

/// As it is stored and shown. It may quote a payload, so only its code and step go to the log.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct RunFailure(Box<FailureDetails>);

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct FailureDetails {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
    pub code: String,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reply_status: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reply: Option<Box<RawValue>>,
}

impl RunFailure {
    pub fn new(code: &str, detail: impl Display) -> Self {
        let detail = detail.to_string().chars().take(MAX_DETAIL).collect();
        Self(Box::new(FailureDetails { code: code.into(), detail, ..FailureDetails::default() }))
    }

    pub fn expression(cause: impl Display) -> Self {
        Self::new("expression", cause)
    }

    pub fn too_large(what: &str) -> Self {
        Self::new("too_large", format!("{what} would pass the limit")).key("limits.run_data")
    }

    /// The reply's payload if the message succeeded, or else the failure.
    pub fn from_delivery(result: DeliveryResult) -> Result<bytes::Bytes, Self> {
        let mut failure;
        match result {
            DeliveryResult::Success(payload) => return Ok(payload),
            DeliveryResult::Cancelled => failure = Self::new("cancelled", "the message was cancelled"),
            DeliveryResult::Undeliverable(error, reply) => {
                failure = Self::new(error.code.as_str(), &error.detail);
                failure.0.key = error.key.clone();
                failure.0.reply_status = reply.as_ref().map(|reply| reply.status);
                failure.0.reply = reply.as_ref().and_then(ErrorReply::redacted);
            }
            DeliveryResult::Rejected { cause, payload, reply } => {
                failure = Self::new("refused", cause);
                failure.0.reply_status = Some(reply.status);
                failure.0.reply = match payload.len() {
                    ..=MAX_REPLY => serde_json::from_slice(&payload).ok(),
                    _ => reply.redacted(),
                };
            }
        }
        Err(failure)
    }

    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.0.key = Some(key.into());
        self
    }

    pub fn at_step(mut self, step: Option<&str>) -> Self {
        self.0.step = step.map(String::from);
        self
    }

    pub fn without_secrets(mut self) -> Self {
        (self.0.detail, self.0.reply) = (redact_text(&self.detail), self.reply.as_deref().map(redact_json));
        self
    }

    /// Names the key of the definition that failed.
    pub fn about(mut self, key: &str) -> Self {
        self.0.detail = format!("`{key}`: {}", self.0.detail);
        self
    }
}

impl From<EvaluationError> for RunFailure {
    fn from(error: EvaluationError) -> Self {
        match error {
            EvaluationError::OutOfTime => Self::new("timeout", "it took too long"),
            EvaluationError::OutOfMemory { limit } => {
                Self::new("too_large", format!("it would take more than {} of memory", Size(limit)))
                    .key("limits.run_data")
            }
            EvaluationError::ResultTooLarge => Self::too_large("its size"),
            EvaluationError::Failed(cause) => Self::expression(cause),
        }
    }
}

impl std::ops::Deref for RunFailure {
    type Target = FailureDetails;

    fn deref(&self) -> &FailureDetails {
        &self.0
    }
}
