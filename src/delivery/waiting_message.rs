//! A message that has no final outcome, as an operator is shown it.

use serde::Serialize;

use crate::scalar::keywords;
use crate::telemetry::Side;

keywords! {
    /// What a message waits for. All but `Received` are states in the outbox.
    WaitState {
        Queued = "queued",
        Sending = "sending",
        Delivered = "delivered",
        Published = "published",
        Accepted = "accepted",
        Received = "received",
    }
}

#[derive(Serialize)]
pub struct WaitingMessage {
    pub side: Side,
    /// Its queue in the outbox, or its sender in the inbox.
    pub peer: String,
    pub state: WaitState,
    pub seq: i64,
    pub message_id: String,
    pub recipient: String,
    pub action: String,
    pub created: String,
    pub reason: &'static str,
    /// Only its sender can cancel a message.
    pub cancellable: bool,
    pub cancelling: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u32>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Cancellations {
    pub cancelled: usize,
    /// Those that an inbox or a broker may have already, and that may therefore still run.
    pub requested: usize,
}

impl std::ops::AddAssign for Cancellations {
    fn add_assign(&mut self, other: Self) {
        self.cancelled += other.cancelled;
        self.requested += other.requested;
    }
}
