//! The sender's side of a claim. A message that runs at most once is pinned to one store over a broker too: to the first
//! that claims it. No store runs it without a grant, so a row that is not pinned has not run.

use std::sync::Arc;

use prost::Message as _;
use tracing::debug;

use super::row::OutboxRow;
use super::state::sql;
use super::table::OutboxTable;
use crate::context::InstanceId;
use crate::delivery::message::{Outcome, StoredMessage};
use crate::delivery::time::{CLAIM_RENEWAL, millis};
use crate::store::{AccountTotals, SqlResult, Tx};

/// Pins the open row `seq` to `store`, unless it may have run at another. Each further claim gives that store more time.
pub fn grant(table: &OutboxTable, tx: &Tx, seq: i64, store: InstanceId) -> SqlResult<bool> {
    let pin = "UPDATE outbox SET store = ?1, forget = max(forget, ?2)
               WHERE seq = ?3 AND (store = ?1 OR store IS NULL AND NOT redelivered) RETURNING NOT redelivered";
    let is_granted = tx.query_row(pin, [store.0 as i64, failover_time(table, tx), seq], |row| row.get(0))?;
    Ok(is_granted == Some(true))
}

/// Closes the row `seq` if it is cancelled, and needs a grant that no store has had. It then runs at no sidecar. Its
/// fate is still unknown, as a plain client of the broker does not claim.
pub fn close_if_cancelled(table: &Arc<OutboxTable>, tx: &mut Tx, seq: i64) -> SqlResult<bool> {
    let select =
        "SELECT round, message FROM outbox WHERE seq = ? AND cancel AND store IS NULL AND NOT redelivered";
    let Some((round, Some(message))) = tx.query_row(select, [seq], |row| row.try_into())? else {
        return Ok(false);
    };
    if !StoredMessage::read_call(tx.blob(message)?).is_ok_and(|call| call.envelope.runs_at_most_once()) {
        return Ok(false);
    }
    table.finish(tx, seq, round, &Outcome::cancelled().encode_to_vec().into()).map(|()| true)
}

/// `store` has not run the open row `seq`, and never will in this round. Returns whether the message stays open.
pub fn record_unclaimed(
    table: &Arc<OutboxTable>,
    tx: &mut Tx,
    seq: i64,
    store: InstanceId,
) -> SqlResult<bool> {
    if grant(table, tx, seq, store)? {
        return publish_again(table, tx, seq).map(|()| true);
    }
    // The broker has given up on the store that has the grant. If that store is still at work, it renews its claim.
    let update = "UPDATE outbox SET forget = min(forget, ?) WHERE seq = ? AND store IS NOT NULL";
    tx.execute(update, [failover_time(table, tx), seq]).map(|changed| changed > 0)
}

/// When a store that stays silent from now on is considered lost.
fn failover_time(table: &OutboxTable, tx: &Tx) -> i64 {
    tx.now + millis(table.config.load().delivery.failover.0.max(3 * CLAIM_RENEWAL))
}

/// Claims and replies of the row's earlier rounds are stale from now on. Its session has waited for it.
fn publish_again(table: &Arc<OutboxTable>, tx: &mut Tx, seq: i64) -> SqlResult<()> {
    let Some(OutboxRow { id, queue, state: was, .. }) = OutboxRow::read(tx, seq)? else { return Ok(()) };
    debug!(message_id = id, "unclaimed; queued to be published again");
    let update = sql!(
        "UPDATE outbox SET state = {Ready}, round = round + 1, store = NULL, resent = 0, acked = 0, forget = NULL
         WHERE seq = ?"
    );
    tx.execute(update, [seq])?;
    let unfinished = was.is_finished().into();
    tx.add_to_totals(&queue, AccountTotals { unfinished, ..AccountTotals::default() });
    table.wake_after_commit(tx, queue);
    Ok(())
}
