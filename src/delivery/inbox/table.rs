//! The statements on the table `inbox`.
//!
//! A row's `blob` is first the message and then its outcome. `forget` is null until there is an outcome, and then
//! says when the row is deleted.

use bytes::Bytes;
use prost::Message as _;
use rusqlite::types::Value;
use rusqlite::{params, params_from_iter};

use super::pending::PendingMessage;
use super::task::Handling;
use crate::config::Config;
use crate::context::InstanceId;
use crate::delivery::message::{MessageKey, Outcome, StoredMessage};
use crate::delivery::space::{self, ROW_OVERHEAD, ReplyQueries};
use crate::delivery::time::millis;
use crate::delivery::wire::{BatchItem, Confirmation, DeliveryTerms};
use crate::envelope::Agent;
use crate::error::Result;
use crate::store::{AccountTotals, OrphanStore, SqlResult, Tx};

/// The store keeps totals for each sender, in an account whose name is this and the sender's name.
const ACCOUNT_PREFIX: &str = "from ";

fn account(sender: &str) -> String {
    format!("{ACCOUNT_PREFIX}{sender}")
}

/// Whether one of the store's accounts is the inbox's.
pub fn is_account(name: &str) -> bool {
    name.starts_with(ACCOUNT_PREFIX)
}

fn row_size(key: &MessageKey, blob: &[u8]) -> i64 {
    ROW_OVERHEAD + (blob.len() + 2 * key.id.len() + key.action.len()) as i64
}

/// The row that already has the key of an incoming message.
pub struct ExistingRow {
    pub seq: i64,
    pub has_same_content: bool,
    pub is_finished: bool,
    /// It ended without success, and the incoming message is a later replay of it.
    pub is_replayed: bool,
    pub blob: i64,
}

pub fn find(tx: &Tx, key: &MessageKey, round: u32) -> SqlResult<Option<ExistingRow>> {
    let select = "SELECT seq, digest = ?, forget IS NOT NULL, round < ?, blob, replied FROM inbox
                  WHERE id = ? AND sender = ? AND recipient = ? AND action = ?";
    tx.query_row(select, params![key.digest, round, key.id, key.sender, key.recipient, key.action], |row| {
        let (is_finished, is_later_round, blob) = (row.get(2)?, row.get(3)?, row.get(4)?);
        let has_failed = || tx.blob(blob).map(|outcome| Outcome::read(outcome).failure().is_some());
        Ok(ExistingRow {
            seq: row.get(0)?,
            has_same_content: row.get(1)?,
            is_finished,
            is_replayed: is_finished && is_later_round && (!row.get::<_, bool>(5)? || has_failed()?),
            blob,
        })
    })
}

/// It does not check that the store's files still exist: the sender keeps a message until it has the outcome.
pub fn ensure_space(tx: &mut Tx, key: &MessageKey, message: &[u8]) -> Result<()> {
    tx.ensure_space([account(&key.sender).as_str()], row_size(key, message))
}

/// Returns the new row's `seq` and size.
pub fn insert(
    tx: &mut Tx,
    key: &MessageKey,
    item: &BatchItem,
    origin: Option<InstanceId>,
    seen: bool,
) -> SqlResult<(i64, usize)> {
    let size = row_size(key, &item.message);
    let terms = DeliveryTerms { origin: origin.map(|origin| origin.0), ..item.terms };
    let seq = tx.insert(
        "INSERT INTO inbox (id, sender, recipient, action, digest, size, blob, terms, created, seen, round)
         VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        params![
            key.id,
            key.sender,
            key.recipient,
            key.action,
            key.digest,
            size,
            tx.put_blob(&item.message)?,
            terms.encode_to_vec(),
            tx.now,
            seen,
            item.round
        ],
    )?;
    tx.add_to_totals(&account(&key.sender), AccountTotals { bytes: size, unfinished: 1, dead: 0 });
    Ok((seq, size as usize))
}

/// Records that an agent may have seen the message.
pub fn mark_seen(tx: &Tx, seq: i64) -> SqlResult<()> {
    tx.execute("UPDATE inbox SET seen = 1 WHERE seq = ? AND NOT seen", [seq]).map(drop)
}

pub fn load_message(tx: &Tx, seq: i64) -> SqlResult<Bytes> {
    tx.blob(
        tx.query_row("SELECT blob FROM inbox WHERE seq = ?", [seq], |row| row.get(0))?.unwrap_or_default(),
    )
}

pub fn record_attempts(tx: &Tx, seq: i64, attempts: u32, seen: bool) -> SqlResult<()> {
    tx.execute("UPDATE inbox SET attempts = ?, seen = ? WHERE seq = ?", params![attempts, seen, seq])
        .map(drop)
}

/// Replaces the message with its encoded outcome.
pub fn store_outcome(
    tx: &mut Tx,
    config: &Config,
    seq: i64,
    key: &MessageKey,
    terms: DeliveryTerms,
    outcome: &[u8],
    is_reply: bool,
) -> SqlResult<()> {
    let select = "SELECT blob, size FROM inbox WHERE seq = ? AND forget IS NULL";
    let row: Option<(i64, i64)> = tx.query_row(select, [seq], |row| row.try_into())?;
    let Some((message, old_size)) = row else { return Ok(()) };
    let blob = tx.replace_blob(message, old_size - row_size(key, &[]), outcome)?;
    let (size, forget) =
        (row_size(key, outcome), tx.now + millis(config.delivery.dedup_window.0).max(life_of_copies(terms)));
    let update = "UPDATE inbox SET blob = ?, size = ?, replied = ?, forget = ? WHERE seq = ?";
    tx.execute(update, params![blob, size, is_reply, forget, seq])?;
    tx.add_to_totals(
        &account(&key.sender),
        AccountTotals { bytes: size - old_size, unfinished: -1, dead: 0 },
    );
    Ok(())
}

/// All messages without an outcome. `own` stands in as the sender of one that cannot be decoded.
pub fn unfinished(tx: &Tx, own: &Agent) -> SqlResult<Vec<PendingMessage>> {
    let select =
        "SELECT seq, id, sender, recipient, action, digest, size, terms, created, attempts, seen, blob, round
                  FROM inbox WHERE forget IS NULL ORDER BY seq";
    tx.query_rows(select, [], |row| {
        let call = StoredMessage::read_call(tx.blob(row.get(11)?)?).ok();
        let handling = call.as_ref().map(Handling::of).unwrap_or_default();
        let envelope = call.map(|call| call.envelope);
        Ok(PendingMessage {
            seq: row.get(0)?,
            key: MessageKey {
                id: row.get(1)?,
                sender: row.get(2)?,
                recipient: row.get(3)?,
                action: row.get(4)?,
                digest: row.get(5)?,
            },
            size: row.get::<_, i64>(6)? as usize,
            terms: DeliveryTerms::decode(&row.get::<_, Vec<u8>>(7)?[..]).unwrap_or_default(),
            created: row.get(8)?,
            round: row.get(12)?,
            attempts: row.get(9)?,
            seen: row.get(10)?,
            is_seen_stored: row.get(10)?,
            origin: None,
            priority: envelope.as_ref().map(|envelope| envelope.priority).unwrap_or_default(),
            trace_id: envelope.as_ref().map(|envelope| envelope.trace.trace_id).unwrap_or_default(),
            is_reply: envelope.as_ref().is_some_and(|envelope| envelope.correlation_id.is_some()),
            sender: envelope.map_or_else(|| own.clone(), |envelope| envelope.sender),
            handling,
            cached: None,
            last_attempt: None,
        })
    })
}

/// The store that sent the latest message with this id from `sender`.
pub fn origin(tx: &Tx, id: &str, sender: &str) -> SqlResult<Option<InstanceId>> {
    let select = "SELECT terms FROM inbox WHERE id = ? AND sender = ? ORDER BY seq DESC";
    let terms: Option<Vec<u8>> = tx.query_row(select, [id, sender], |row| row.get(0))?;
    Ok(terms.and_then(|terms| DeliveryTerms::decode(&*terms).ok()?.origin).map(InstanceId))
}

/// Records that the sender has stored a reply, so that it may be dropped here. A `sender` can confirm only its own
/// messages. Without one, the confirmation is this sidecar's own.
pub fn mark_delivered(tx: &Tx, sender: Option<&str>, confirmation: &Confirmation) -> SqlResult<()> {
    let insert = "INSERT OR IGNORE INTO delivered SELECT ?4 || sender, seq FROM inbox
                  WHERE seq = ?1 AND +id = ?2 AND sender = coalesce(?3, sender) AND +forget IS NOT NULL";
    tx.execute(insert, params![confirmation.row, confirmation.id, sender, ACCOUNT_PREFIX]).map(drop)
}

pub fn reply_queries() -> ReplyQueries {
    ReplyQueries {
        find_blob: "SELECT blob FROM inbox WHERE seq = ? AND +forget IS NOT NULL",
        shrink_row: "UPDATE inbox SET size = size - ? WHERE seq = ?",
    }
}

/// Selects a page of the rows that are kept past a time, and sets the time at which one is deleted.
pub fn retention_queries() -> (&'static str, &'static str) {
    (
        "SELECT seq, forget FROM inbox WHERE forget > ? ORDER BY forget LIMIT ?",
        "UPDATE inbox SET forget = ? WHERE seq = ?",
    )
}

/// Keeps a finished row for as long as its repeat with these `terms` may come again.
pub fn retain_for_copies(tx: &Tx, seq: i64, terms: DeliveryTerms) -> SqlResult<()> {
    let update = "UPDATE inbox SET forget = ?1 WHERE seq = ?2 AND forget < ?1";
    tx.execute(update, [tx.now + life_of_copies(terms), seq]).map(drop)
}

fn life_of_copies(terms: DeliveryTerms) -> i64 {
    if terms.is_from_broker { terms.life_ms as i64 } else { 0 }
}

pub fn delete(tx: &mut Tx, seq: i64) -> SqlResult<()> {
    let delete = "DELETE FROM inbox WHERE seq = ? RETURNING sender, size, blob, forget IS NULL";
    let row: Option<(String, i64, i64, i64)> = tx.query_row(delete, [seq], |row| row.try_into())?;
    let Some((sender, size, blob, unfinished)) = row else { return Ok(()) };
    tx.add_to_totals(&account(&sender), AccountTotals { bytes: -size, unfinished: -unfinished, dead: 0 });
    space::unmark_delivered(tx, &account(&sender), seq)?;
    tx.delete_blob(blob)
}

pub fn delete_expired(tx: &mut Tx, limit: usize) -> SqlResult<usize> {
    let select = "SELECT seq FROM inbox WHERE forget <= ? LIMIT ?";
    let expired = tx.query_rows(select, [tx.now, limit as i64], |row| row.get(0))?;
    expired.iter().try_for_each(|&seq| delete(tx, seq)).map(|()| expired.len())
}

/// Copies the finished rows of another store, whose clock is `clock_shift` ms behind this one's.
pub fn copy_finished(tx: &mut Tx, orphan: &OrphanStore, clock_shift: i64) -> SqlResult<()> {
    const COLUMNS: &str = "blob, created, forget, id, sender, recipient, action, digest, size, terms, seen, attempts, round, replied";
    let exists = "SELECT 1 FROM inbox WHERE id = ? AND sender = ? AND recipient = ? AND action = ?";
    let insert = format!("INSERT INTO inbox ({COLUMNS}) VALUES (?{})", ", ?".repeat(13));
    orphan.for_each_row(
        &format!("SELECT {COLUMNS} FROM inbox WHERE forget IS NOT NULL ORDER BY seq"),
        |row| {
            let unchanged = (3..14).map(|column| row.get(column)).collect::<SqlResult<Vec<Value>>>()?;
            if tx.query_row(exists, params_from_iter(&unchanged[..4]), |_| Ok(()))?.is_some() {
                return Ok(());
            }
            let time = |column| row.get::<_, i64>(column).map(|time| time + clock_shift);
            let changed = [tx.put_blob(&orphan.blob(row.get("blob")?)?)?, time("created")?, time("forget")?];
            tx.insert(&insert, params_from_iter(changed.map(Value::from).into_iter().chain(unchanged)))?;
            let sender: String = row.get("sender")?;
            tx.add_to_totals(
                &account(&sender),
                AccountTotals { bytes: row.get("size")?, ..AccountTotals::default() },
            );
            Ok(())
        },
    )
}
