//! The sender's side of a claim. A message that runs at most once is pinned to one store over a broker too: to the first
//! that claims it. No store runs it without a grant, so a row that is not pinned has not run.
//!
//! The condition for a published task is spelled exactly as in the index `outbox_published_tasks`.

use std::sync::Arc;

use rusqlite::params;
use tracing::debug;

use super::state::{MessageState, sql};
use super::table::OutboxTable;
use crate::context::InstanceId;
use crate::delivery::message::StoredMessage;
use crate::delivery::time::{claim_timeout, millis};
use crate::error::{Code, Result};
use crate::store::{AccountTotals, SqlResult, Tx};

/// Returns whether `store` may run the open row `seq`. It fails, to be asked again, while the broker has an earlier task
/// of the session: replies are handled in no set order, and that one may have come back unclaimed.
pub fn grant(tx: &Tx, seq: i64, store: InstanceId) -> SqlResult<Result<bool>> {
    let earlier = sql!(
        "SELECT 1 FROM outbox WHERE state = {Published} AND callback = 'own task' AND seq < ?1
         AND session = (SELECT session FROM outbox WHERE seq = ?1 AND store IS NULL)"
    );
    if tx.query_row(earlier, [seq], |_| Ok(()))?.is_some() {
        return Ok(Err(Code::Overloaded.because("an earlier task of its session has not ended")));
    }
    pin(tx, seq, store).map(Ok)
}

/// Returns `false` if it may have run at another store.
fn pin(tx: &Tx, seq: i64, store: InstanceId) -> SqlResult<bool> {
    let pin = "UPDATE outbox SET store = ?1 WHERE seq = ?2 AND coalesce(store, ?1) = ?1 AND NOT redelivered";
    tx.execute(pin, [store.0 as i64, seq]).map(|changed| changed > 0)
}

/// `store` has not run the open row `seq`, and never will in this round. Returns whether the message stays open.
pub fn record_unclaimed(
    table: &Arc<OutboxTable>,
    tx: &mut Tx,
    seq: i64,
    store: InstanceId,
) -> SqlResult<bool> {
    if pin(tx, seq, store)? {
        return publish_again(table, tx, seq).map(|()| true);
    }
    // The broker has given up on the store that has the grant, whose reply may yet be on its way.
    let due = tx.now + millis(claim_timeout(&table.config.load()));
    let update = sql!(
        "UPDATE outbox SET forget = min(forget, ?) WHERE seq = ? AND state = {Published} AND store IS NOT NULL"
    );
    tx.execute(update, [due, seq]).map(|changed| changed > 0)
}

fn publish_again(table: &Arc<OutboxTable>, tx: &mut Tx, seq: i64) -> SqlResult<()> {
    let select = "SELECT lane, session FROM outbox WHERE seq = ?";
    let row: Option<(String, Option<String>)> = tx.query_row(select, [seq], |row| row.try_into())?;
    let Some((queue, session)) = row else { return Ok(()) };
    let Some(session) = session else {
        start_round(tx, &queue, seq, MessageState::Ready)?;
        table.wake_after_commit(tx, queue);
        return Ok(());
    };
    // They would overtake it.
    for seq in unclaimed_after(tx, &session, seq)?.into_iter().chain([seq]) {
        start_round(tx, &queue, seq, MessageState::Waiting)?;
    }
    table.release_next(tx, &session)
}

/// A session's later messages that the broker has or is about to get, and that cannot run without a grant.
fn unclaimed_after(tx: &Tx, session: &str, seq: i64) -> SqlResult<Vec<i64>> {
    let select = sql!(
        "SELECT seq, message FROM outbox WHERE state = {Published} AND callback = 'own task'
                                         AND session = ?1 AND seq > ?2 AND store IS NULL
         UNION ALL
         SELECT seq, message FROM outbox WHERE {UNFINISHED} AND state != {Waiting}
                                         AND session = ?1 AND seq > ?2 AND store IS NULL"
    );
    let rows: Vec<(i64, i64)> = tx.query_rows(select, params![session, seq], |row| row.try_into())?;
    let mut unclaimed = Vec::new();
    for (seq, message) in rows {
        if StoredMessage::read(tx.blob(message)?).is_ok_and(|message| message.runs_at_most_once()) {
            unclaimed.push(seq);
        }
    }
    Ok(unclaimed)
}

/// Claims and replies of the row's earlier rounds are stale from now on.
fn start_round(tx: &mut Tx, queue: &str, seq: i64, state: MessageState) -> SqlResult<()> {
    let select = "SELECT id, state FROM outbox WHERE seq = ?";
    let row: Option<(String, MessageState)> = tx.query_row(select, [seq], |row| row.try_into())?;
    let Some((id, was)) = row else { return Ok(()) };
    debug!(message_id = id, "unclaimed; queued to be published again");
    let update =
        "UPDATE outbox SET state = ?, round = round + 1, store = NULL, resent = 0, acked = 0, forget = NULL
                  WHERE seq = ?";
    tx.execute(update, params![state as u8, seq])?;
    tx.add_to_totals(
        queue,
        AccountTotals { unfinished: was.is_finished().into(), ..AccountTotals::default() },
    );
    Ok(())
}
