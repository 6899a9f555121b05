//! What happens to a row when the time in its column `forget` has come: a message that still awaits a reply expires,
//! and any other is deleted.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message as _;

use super::state::{MessageState, sql};
use super::table::OutboxTable;
use crate::delivery::message::Outcome;
use crate::delivery::{interrupted, space};
use crate::error::{Code, Delivered};
use crate::store::{AccountTotals, RowKind, SqlResult, Tx};

/// Makes dead letters of up to `limit` messages whose reply has not come through their broker. Returns how many.
pub fn expire_published(table: &Arc<OutboxTable>, tx: &mut Tx, limit: usize) -> SqlResult<usize> {
    let overdue = sql!(
        "SELECT seq, round, store IS NOT NULL FROM outbox WHERE forget <= ? AND +state = {Published} LIMIT ?"
    );
    let rows: Vec<(i64, u32, bool)> = tx.query_rows(overdue, [tx.now, limit as i64], |row| row.try_into())?;
    let expired = Code::Expired.because("the broker took it, but no reply has come").key("delivery.max_age");
    let [unanswered, granted] = [expired.delivered(Delivered::Maybe), interrupted()]
        .map(|error| Bytes::from(Outcome::dead_letter(&error, 0).encode_to_vec()));
    for &(seq, round, is_granted) in &rows {
        table.finish(tx, seq, round, if is_granted { &granted } else { &unanswered })?;
    }
    Ok(rows.len())
}

/// Fails up to `limit` messages whose agent has not sent the reply that it promised. Returns how many.
///
/// They are not kept as dead letters: the agent has them, and many agents answer 202 with nothing more to say.
pub fn expire_accepted(table: &Arc<OutboxTable>, tx: &mut Tx, limit: usize) -> SqlResult<usize> {
    let overdue = sql!(
        "SELECT seq, outcome FROM outbox WHERE forget <= ? AND +state = {Accepted}
         AND (callback IS NOT NULL OR recipient NOT GLOB 'topic:*') LIMIT ?"
    );
    let rows: Vec<(i64, Option<i64>)> =
        tx.query_rows(overdue, [tx.now, limit as i64], |row| row.try_into())?;
    let error = Code::Expired
        .because("the agent accepted it, but the reply that it promised has not come")
        .key("delivery.max_age")
        .delivered(Delivered::Maybe);
    for &(seq, promise) in &rows {
        let promise = Outcome::read(tx.blob(promise.unwrap_or_default())?);
        // The message itself is gone, so the callback is addressed from the promise's envelope.
        let outcome = Outcome { headers: promise.headers, ..Outcome::dead_letter(&error, promise.attempts) };
        table.close(tx, seq, MessageState::Cancelled, Some(&outcome.encode_to_vec().into()))?;
    }
    Ok(rows.len())
}

/// Returns how many rows were deleted.
pub fn delete_expired(table: &OutboxTable, tx: &mut Tx, limit: usize) -> SqlResult<usize> {
    let delete = "DELETE FROM outbox WHERE seq IN (SELECT seq FROM outbox WHERE forget <= ? LIMIT ?)
                  RETURNING seq, id, lane, size, outcome";
    let rows: Vec<(i64, String, String, i64, Option<i64>)> =
        tx.query_rows(delete, [tx.now, limit as i64], |row| row.try_into())?;
    for (seq, _, queue, size, outcome) in &rows {
        tx.add_to_totals(queue, AccountTotals { bytes: -size, ..AccountTotals::default() });
        outcome.iter().try_for_each(|&blob| tx.delete_blob(blob))?;
        space::unmark_delivered(tx, queue, *seq)?;
        tx.release_charge(RowKind::Message, *seq)?;
    }
    let (awaiting, count) = (table.awaiting.clone(), rows.len());
    tx.after_commit(move || rows.iter().for_each(|(seq, id, queue, ..)| awaiting.remove(queue, id, *seq)));
    Ok(count)
}

/// Selects a page of the rows that are kept past a time, and sets the time at which one is deleted.
pub fn retention_queries() -> (&'static str, &'static str) {
    (
        "SELECT seq, forget FROM outbox WHERE forget > ? ORDER BY forget LIMIT ?",
        sql!("UPDATE outbox SET forget = ? WHERE seq = ? AND state IN ({Completed}, {Cancelled})"),
    )
}
