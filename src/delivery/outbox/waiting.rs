//! Reads and cancels the outbox's messages that have no final outcome, one part of an index at a time.

use std::time::Duration;

use rusqlite::{Row, params};

use super::Outbox;
use super::row::OutboxRow;
use super::state::{MessageState, sql};
use super::status::{self, CopyStatus, MessageRef};
use crate::delivery::message::redact_error;
use crate::delivery::time::format_date;
use crate::delivery::waiting_message::{Cancellations, WaitState, WaitingMessage};
use crate::envelope::Priority;
use crate::error::{Error, Result};
use crate::store::{SqlResult, Tx};
use crate::telemetry::Side;

/// A count that the store's totals do not have stops here, as it reads an index entry for each message.
pub const MAX_COUNT: i64 = 10_000;
pub const BEHIND_ANOTHER: &str = "an earlier message of its session has not finished";

/// The rows of a queue that an index has in the order of their `seq`.
#[derive(Clone, Copy)]
pub struct Segment {
    pub shown: WaitState,
    state: MessageState,
    priority: Priority,
}

impl Segment {
    /// From the messages that are nearest to their outcome to those that are furthest from it.
    pub fn all() -> Vec<Self> {
        let states = [
            (WaitState::Accepted, MessageState::Accepted),
            (WaitState::Published, MessageState::Published),
            (WaitState::Delivered, MessageState::InFlight),
            (WaitState::Sending, MessageState::InFlight),
            (WaitState::Queued, MessageState::Ready),
            (WaitState::Queued, MessageState::Waiting),
        ];
        let by_priority = |(shown, state)| {
            [Priority::High, Priority::Normal, Priority::Low].map(|priority| Self { shown, state, priority })
        };
        states.into_iter().flat_map(by_priority).collect()
    }

    /// Up to `limit` messages, from the one after the row `after`.
    pub fn read(self, tx: &Tx, queue: &str, after: i64, limit: usize) -> SqlResult<Vec<WaitingMessage>> {
        let select = if self.state.is_finished() {
            sql!(
                "SELECT seq, id, recipient, action, created_unix, resent, cancel FROM outbox
                 WHERE (state = {Accepted} OR state = {Published})
                 AND state = ?1 AND lane = ?2 AND priority = ?3 AND seq > ?4 AND ?5 IS NULL ORDER BY seq LIMIT ?6"
            )
        } else {
            "SELECT seq, id, recipient, action, created_unix, resent, cancel FROM outbox
             WHERE forget IS NULL AND state = ?1 AND lane = ?2 AND priority = ?3 AND seq > ?4
             AND (?5 IS NULL OR acked = ?5) ORDER BY seq LIMIT ?6"
        };
        let acked = (self.state == MessageState::InFlight).then_some(self.shown == WaitState::Delivered);
        let params = params![self.state as u8, queue, self.priority as u8, after, acked, limit as i64];
        tx.query_rows(select, params, |row| self.message(queue, row))
    }

    fn message(self, queue: &str, row: &Row) -> SqlResult<WaitingMessage> {
        let was_sent: bool = row.get(5)?;
        Ok(WaitingMessage {
            side: Side::Outbound,
            peer: queue.to_owned(),
            state: self.shown,
            seq: row.get(0)?,
            message_id: row.get(1)?,
            recipient: row.get(2)?,
            action: row.get(3)?,
            created: format_date(row.get(4)?),
            reason: match (self.shown, self.state) {
                (WaitState::Accepted, _) => "the agent has promised a later reply",
                (WaitState::Published, _) => "a broker has it, and no reply has come",
                (WaitState::Delivered, _) => "it is in the recipient's inbox until its agent answers",
                (WaitState::Sending, _) => "the recipient has not acknowledged it yet",
                (_, MessageState::Waiting) => BEHIND_ANOTHER,
                _ if was_sent => "it was sent before, and waits to be sent again",
                _ => "it waits for its turn to be sent",
            },
            cancellable: true,
            cancelling: row.get(6)?,
            attempts: None,
        })
    }
}

/// How many of a queue's messages are in each state. `unfinished` is the store's total for it.
pub fn count(tx: &Tx, queue: &str, unfinished: i64) -> SqlResult<[(WaitState, i64); 5]> {
    // The queue's window bounds these.
    let in_flight = sql!(
        "SELECT count(*), coalesce(sum(acked), 0) FROM outbox
         WHERE forget IS NULL AND state = {InFlight} AND lane = ? AND priority >= 0"
    );
    let (in_flight, acked): (i64, i64) =
        tx.query_row(in_flight, [queue], |row| row.try_into())?.unwrap_or_default();
    let awaiting = |state: MessageState| {
        let select = sql!(
            "SELECT count(*) FROM (SELECT 1 FROM outbox
             WHERE (state = {Accepted} OR state = {Published}) AND state = ? AND lane = ? LIMIT ?)"
        );
        tx.query_row(select, params![state as u8, queue, MAX_COUNT], |row| row.get(0))
            .map(Option::unwrap_or_default)
    };
    Ok([
        (WaitState::Queued, (unfinished - in_flight).max(0)),
        (WaitState::Sending, in_flight - acked),
        (WaitState::Delivered, acked),
        (WaitState::Published, awaiting(MessageState::Published)?),
        (WaitState::Accepted, awaiting(MessageState::Accepted)?),
    ])
}

/// The `seq` of the newest row.
pub fn last_row(tx: &Tx) -> SqlResult<i64> {
    let select = "SELECT seq FROM outbox WHERE seq > 0 ORDER BY seq DESC LIMIT 1";
    tx.query_row(select, [], |row| row.get(0)).map(Option::unwrap_or_default)
}

/// The rows that `message` names and that wait, each with its queue.
pub fn find(tx: &Tx, message: &MessageRef) -> SqlResult<Vec<(i64, String)>> {
    let select = sql!(
        "SELECT seq, lane FROM outbox WHERE id = ?1 AND (?2 IS NULL OR +seq = ?2)
         AND +state NOT IN ({Dead}, {Completed}, {Cancelled}) ORDER BY seq"
    );
    tx.query_rows(select, params![message.id, message.seq], |row| row.try_into())
}

impl Outbox {
    /// Cancels one row, and leaves an event's other copies alone.
    pub fn cancel_row(&self, tx: &mut Tx, id: String, seq: i64) -> SqlResult<Cancellations> {
        let rows = status::find(tx, &MessageRef { id, seq: Some(seq) }, false)?;
        let copy = rows.into_iter().flat_map(|rows| rows.copies).find(|copy| copy.seq == seq);
        let has_ended =
            |state| matches!(state, MessageState::Dead | MessageState::Completed | MessageState::Cancelled);
        let Some(copy) = copy.filter(|copy| !has_ended(copy.state)) else {
            return Ok(Cancellations::default());
        };
        let may_still_run = self.table.cancel_copy(tx, copy)?
            || OutboxRow::read(tx, seq)?.is_some_and(|row| row.state == MessageState::Published);
        Ok(Cancellations { cancelled: (!may_still_run).into(), requested: may_still_run.into() })
    }

    /// The status of one row, for an operator. Waits up to `wait` for its outcome.
    pub async fn row_status(&self, id: &str, seq: i64, wait: Duration) -> Result<CopyStatus> {
        let message = MessageRef { id: id.to_owned(), seq: Some(seq) };
        let read = || async {
            let wanted = message.clone();
            let rows = self.services.store.run(move |tx| status::find(tx, &wanted, true)).await?;
            let mut rows = rows.ok_or_else(|| message.not_found())?;
            rows.copies.retain(|copy| copy.seq == seq);
            let mut status = rows.into_status(&message, &self.table.queues);
            Ok(status.copies.pop().unwrap_or(status.progress))
        };
        let has_ended = |copy: &CopyStatus| matches!(copy.state, "dead" | "cancelled" | "completed");
        let copy = self.long_poll(id, wait, read, has_ended).await?;
        Ok(CopyStatus { reply: None, error: copy.error.map(redact_error), ..copy })
    }

    /// Why the queue's last attempt to send failed, while that keeps its messages waiting.
    pub fn queue_error(&self, queue: &str) -> Option<Error> {
        self.table.queues.last_error(queue)
    }

    /// Why the message `id` cannot be sent. `None` once an inbox or a broker has it.
    pub fn send_error(&self, tx: &Tx, id: &str) -> SqlResult<Option<Error>> {
        let select = sql!(
            "SELECT lane FROM outbox WHERE id = ? AND (+state = {Ready} OR +state = {InFlight} AND NOT acked)"
        );
        let queue: Option<String> = tx.query_row(select, [id], |row| row.get(0))?;
        Ok(queue.and_then(|queue| self.queue_error(&queue)))
    }
}
