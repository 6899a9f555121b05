//! Copies the outbox of a stopped replica's store into this one.

use std::sync::Arc;

use rusqlite::types::Value;
use rusqlite::{Row, params_from_iter};

use super::owned::OWNED_PREFIX;
use super::state::{MessageState, sql};
use super::table::{OutboxTable, initial_state};
use super::tasks::TASK_TAG;
use crate::context::InstanceId;
use crate::delivery::message::StoredMessage;
use crate::store::{AccountTotals, Charge, OrphanStore, RowKind, SqlResult, Tx};

/// Selects a row if a store has a message that someone may be waiting for.
pub fn open_messages_query() -> &'static str {
    sql!("SELECT 1 FROM outbox WHERE state NOT IN ({Completed}, {Cancelled})")
}

/// The orphan's clock is `clock_shift` ms behind this store's. Returns the number of messages that are to be sent.
pub fn copy_messages(
    table: &Arc<OutboxTable>,
    tx: &mut Tx,
    orphan: &OrphanStore,
    clock_shift: i64,
    map_tag: &dyn Fn(&str) -> String,
) -> SqlResult<i64> {
    const COLUMNS: &str = "state, created, forget, message, outcome, callback, lane, session, size, id, reply_id, sender,
                           recipient, action, digest, priority, created_unix, store, resent, redelivered, acked, cancel, round";
    let (insert, mut unsent) = (format!("INSERT INTO outbox ({COLUMNS}) VALUES (?{})", ", ?".repeat(22)), 0);
    let select = format!(
        "SELECT {COLUMNS}, origin, coalesce(origin_seq, seq) AS origin_seq
         FROM outbox LEFT JOIN adopted_grants USING (seq, round) ORDER BY seq"
    );
    orphan.for_each_row(&select, |row| {
        let (queue, session, id): (String, Option<String>, String) =
            (row.get("lane")?, row.get("session")?, row.get("id")?);
        if merge_duplicate(table, tx, orphan, row)? {
            return Ok(());
        }
        let (was, mut forget): (MessageState, Option<i64>) = (row.get("state")?, row.get("forget")?);
        // A broker's reply would go to the reply queue of the old store, so such a message is published again. But only
        // one replica can answer a message that is granted, so its reply is read there.
        let is_granted = was == MessageState::Published && row.get::<_, Option<i64>>("store")?.is_some();
        let is_open = !was.is_finished() || was == MessageState::Published && !is_granted;
        let state = if is_open { initial_state(tx, session.as_deref())? } else { was };
        forget.take_if(|_| is_open);
        let copy_blob = |column| {
            row.get::<_, Option<i64>>(column)?.map(|blob| tx.put_blob(&orphan.blob(blob)?)).transpose()
        };
        let callback = row.get::<_, Option<String>>("callback")?.map(|callback| {
            match callback.strip_prefix(OWNED_PREFIX).filter(|_| callback != TASK_TAG) {
                Some(tag) => format!("{OWNED_PREFIX}{}", map_tag(tag)),
                None => callback,
            }
        });
        let changed: [Value; 6] = [
            (state as u8).into(),
            (row.get::<_, i64>("created")? + clock_shift).into(),
            forget.map(|time| time + clock_shift).into(),
            copy_blob("message")?.into(),
            copy_blob("outcome")?.into(),
            callback.into(),
        ];
        let unchanged =
            (changed.len()..23).map(|column| row.get(column)).collect::<SqlResult<Vec<Value>>>()?;
        let seq = tx.insert(&insert, params_from_iter(changed.into_iter().chain(unchanged)))?;
        if is_granted {
            let origin = row.get::<_, Option<i64>>("origin")?.unwrap_or(orphan.id.0 as i64);
            let grant = [seq, row.get("round")?, origin, row.get("origin_seq")?];
            tx.execute("INSERT OR REPLACE INTO adopted_grants VALUES (?, ?, ?, ?)", grant)?;
        }
        if let Some(blob) = row.get::<_, Option<i64>>("message")?
            && let Ok(call) = StoredMessage::read_call(orphan.blob(blob)?.into())
            && let Some(user) = &call.envelope.user
        {
            tx.charge(RowKind::Message, seq, Some(Charge::new(user.id(), row.get("size")?)))?;
        }
        let dead = (state == MessageState::Dead).into();
        tx.add_to_totals(&queue, AccountTotals { bytes: row.get("size")?, unfinished: is_open.into(), dead });
        unsent += i64::from(is_open);
        if is_open
            || is_granted
            || state == MessageState::Accepted
            || row.get::<_, Option<String>>("reply_id")?.is_some()
        {
            let awaiting = table.awaiting.clone();
            tx.after_commit(move || awaiting.insert(&queue, &id, seq));
        }
        Ok(())
    })?;
    Ok(unsent)
}

/// The adopted stores at whose reply address a granted message is still to be answered. Forgets the others' grants.
pub fn granting_stores(tx: &Tx) -> SqlResult<Vec<InstanceId>> {
    let forget = sql!(
        "DELETE FROM adopted_grants AS grants WHERE NOT EXISTS
         (SELECT 1 FROM outbox WHERE seq = grants.seq AND round = grants.round AND state = {Published})"
    );
    tx.execute(forget, [])?;
    tx.query_rows("SELECT DISTINCT origin FROM adopted_grants", [], |row| {
        Ok(InstanceId(row.get::<_, i64>(0)? as u64))
    })
}

/// If the caller has also submitted the message in the orphan's `row` to this store, merges the two rows and returns
/// `true`.
fn merge_duplicate(
    table: &Arc<OutboxTable>,
    tx: &mut Tx,
    orphan: &OrphanStore,
    row: &Row,
) -> SqlResult<bool> {
    let key = ["id", "sender", "recipient", "action", "digest", "lane"].map(|column| row.get(column));
    let select = "SELECT seq, state FROM outbox
                  WHERE id = ? AND sender = ? AND recipient = ? AND action = ? AND digest = ? AND lane = ?";
    let key = params_from_iter(key.into_iter().collect::<SqlResult<Vec<Value>>>()?);
    let existing: Option<(i64, MessageState)> = tx.query_row(select, key, |own| own.try_into())?;
    let Some((seq, own)) = existing else { return Ok(false) };
    let other: MessageState = row.get("state")?;
    let is_closed = matches!(own, MessageState::Completed | MessageState::Cancelled);
    match row.get::<_, Option<i64>>("outcome")? {
        Some(outcome) if other == MessageState::Completed && !is_closed => {
            table.close(tx, seq, MessageState::Completed, Some(&orphan.blob(outcome)?.into()))?;
        }
        _ if other.is_finished() || row.get("resent")? || row.get("redelivered")? => {
            tx.execute("UPDATE outbox SET redelivered = 1 WHERE seq = ?", [seq])?;
        }
        _ => {}
    }
    Ok(true)
}
