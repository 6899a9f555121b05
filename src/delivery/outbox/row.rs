//! A row of the table `outbox`, read once for all that its end involves.

use super::state::MessageState;
use crate::store::{SqlResult, Tx};

#[derive(Clone)]
pub struct OutboxRow {
    pub seq: i64,
    pub state: MessageState,
    pub id: String,
    pub queue: String,
    pub recipient: String,
    pub session: Option<String>,
    pub created: i64,
    /// See `QueueEntry::round`.
    pub round: u32,
    pub size: i64,
    pub message: Option<i64>,
    pub message_size: i64,
    pub outcome: Option<i64>,
    pub callback: Option<String>,
    /// A later message was its reply, and that one may be repeated.
    pub has_follow_up: bool,
    pub resent: bool,
    pub redelivered: bool,
    pub cancel: bool,
}

impl OutboxRow {
    pub fn read(tx: &Tx, seq: i64) -> SqlResult<Option<Self>> {
        let select = "SELECT state, outbox.id, lane, recipient, session, created, round, size, message,
                      coalesce(length(data), 0), outcome, callback, reply_id IS NOT NULL, resent, redelivered, cancel
                      FROM outbox LEFT JOIN blobs ON blobs.id = message WHERE seq = ?";
        tx.query_row(select, [seq], |row| {
            Ok(Self {
                seq,
                state: row.get(0)?,
                id: row.get(1)?,
                queue: row.get(2)?,
                recipient: row.get(3)?,
                session: row.get(4)?,
                created: row.get(5)?,
                round: row.get(6)?,
                size: row.get(7)?,
                message: row.get(8)?,
                message_size: row.get(9)?,
                outcome: row.get(10)?,
                callback: row.get(11)?,
                has_follow_up: row.get(12)?,
                resent: row.get(13)?,
                redelivered: row.get(14)?,
                cancel: row.get(15)?,
            })
        })
    }

    /// Whether an outcome of this `round` is still to come.
    pub fn awaits_outcome(&self, round: u32) -> bool {
        self.round == round && (!self.state.is_finished() || self.state == MessageState::Published)
    }

    pub fn is_event(&self) -> bool {
        self.recipient.starts_with("topic:")
    }
}
