//! `inbound`: who may call the agent, and how much.

use std::num::{NonZeroU32, NonZeroUsize};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::yaml::Invalid;
use super::{Senders, Span};
use crate::scalar::keywords;

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Inbound {
    /// The senders that may call at all.
    pub allow: Vec<Senders>,
    /// What becomes of a call that matches no action, once any action has an `allow`.
    pub unmatched: Unmatched,
    /// Calls that may await the start of the agent's response at once.
    pub concurrency: NonZeroUsize,
    /// Calls that may wait beyond that, by priority and fairly among senders.
    pub queue: usize,
    pub queue_timeout: Span,
    /// A limit for each sender.
    pub rate_limit: Option<RateLimit>,
}

impl Default for Inbound {
    fn default() -> Self {
        Self {
            allow: vec![Senders::All],
            unmatched: Unmatched::Deny,
            concurrency: NonZeroUsize::MIN.saturating_add(255),
            queue: 1024,
            queue_timeout: Span::secs(60),
            rate_limit: None,
        }
    }
}

keywords! {
    Unmatched { Deny = "deny", Allow = "allow" }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RateLimit {
    pub per_second: f64,
    /// Calls that may come at once; by default one second's worth.
    pub burst: Option<NonZeroU32>,
}

impl Inbound {
    pub(super) fn check(&self) -> Result<(), Invalid> {
        match self.rate_limit {
            Some(limit) if !(0.001..=1e9).contains(&limit.per_second) => Err(Invalid::at(
                &["inbound", "rate_limit", "per_second"],
                "write a rate of 0.001 to 1000000000",
            )),
            Some(RateLimit { burst: Some(burst), per_second })
                if f64::from(burst.get()) / per_second > 1e9 =>
            {
                Err(Invalid::at(
                    &["inbound", "rate_limit", "burst"],
                    "this burst would take decades to refill",
                ))
            }
            _ => Ok(()),
        }
    }
}
