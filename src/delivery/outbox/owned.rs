//! Messages that a higher layer, the workflows, sends inside its own transactions. The owner is told of each outcome
//! inside the transaction that records it.
//!
//! The owner's tag is stored in the column `callback`. An owned message never becomes a dead letter, as a replay would
//! run it without its owner's knowledge. It waits for a promised reply until its owner cancels it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::delivery::attempt_report::ErrorReply;
use crate::delivery::message::Outcome;
use crate::envelope::json::RawObject;
use crate::error::{Delivered, Error};
use crate::store::{OrphanStore, SqlResult, Tx};

/// The prefix of a stored tag, and of the names of the owner's accounts in the store.
pub const OWNED_PREFIX: &str = "own ";

pub trait MessageOwner: Send + Sync {
    fn ended(self: Arc<Self>, tx: &mut Tx, tag: &str, ending: OwnedOutcome) -> SqlResult<()>;

    /// Copies its own rows from a store that is merged into this one, whose clock is `shift` ms behind.
    fn adopt(self: Arc<Self>, tx: &mut Tx, orphan: &OrphanStore, shift: i64) -> SqlResult<TagMapper>;
}

/// Maps a message's tag in an adopted store to its tag in this one.
pub type TagMapper = Box<dyn Fn(&str) -> String>;

pub struct SendOptions {
    pub queues: Vec<String>,
    /// Without one, the owner is not told of the outcome.
    pub tag: Option<String>,
    /// The longest that one attempt may take.
    pub timeout: Option<Duration>,
    /// The agent may have seen it before, under another id.
    pub redelivered: bool,
}

pub struct OwnedOutcome {
    pub result: DeliveryResult,
    /// Whether it may have run at some attempt, other than one that its agent answered with a refusal.
    pub may_have_run: bool,
}

/// Payloads are JSON, as in an envelope document.
pub enum DeliveryResult {
    Success(Bytes),
    Rejected {
        cause: String,
        payload: Bytes,
        reply: Box<ErrorReply>,
    },
    /// With what the agent answered to the last attempt, if anything.
    Undeliverable(Error, Option<ErrorReply>),
    Cancelled,
}

impl DeliveryResult {
    fn from_outcome(outcome: &Outcome) -> Self {
        if !outcome.is_reply() {
            let undeliverable = |error| Self::Undeliverable(error, outcome.error_reply().cloned());
            return outcome.error().map_or(Self::Cancelled, undeliverable);
        }
        let document = outcome.document();
        let payload = RawObject::parse(&document).ok().and_then(|members| members.get("payload"));
        let payload =
            payload.map_or(Bytes::from_static(b"null"), |json| document.slice_ref(json.get().as_bytes()));
        match outcome.failure() {
            Some(cause) => {
                Self::Rejected { cause, payload, reply: ErrorReply::new(outcome.status, &outcome.body) }
            }
            None => Self::Success(payload),
        }
    }
}

impl OwnedOutcome {
    /// `was_sent` and `redelivered` are the row's flags `resent` and `redelivered`.
    pub(super) fn new(outcome: &Outcome, was_sent: bool, redelivered: bool) -> Self {
        let result = DeliveryResult::from_outcome(outcome);
        let may_have_run = redelivered
            || match &result {
                DeliveryResult::Success(_) => true,
                DeliveryResult::Undeliverable(error, _) => {
                    error.delivered == Delivered::Maybe || outcome.attempts > 0
                }
                DeliveryResult::Rejected { .. } | DeliveryResult::Cancelled => {
                    was_sent && !outcome.has_left_no_work()
                }
            };
        Self { result, may_have_run }
    }
}
