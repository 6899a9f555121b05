//! A message as its queue handles it, and the statements that move its row between `Ready` and `InFlight`.

use bytes::Bytes;
use rusqlite::params;

use super::queue::RecipientQueue;
use super::state::sql;
use crate::config::Config;
use crate::context::InstanceId;
use crate::delivery::message::Outcome;
use crate::delivery::time::millis;
use crate::delivery::wire::DeliveryTerms;
use crate::envelope::Priority;
use crate::error::{Code, Delivered, Error};
use crate::store::{MAX_COPIED_BLOB, SqlResult, Tx};

/// What a queue knows of a message without loading it.
#[derive(Clone)]
pub struct QueueEntry {
    pub seq: i64,
    pub id: String,
    /// How often it was replayed, or came back unclaimed.
    pub round: u32,
    pub size: usize,
    pub created: i64,
    pub action: String,
    pub session: Option<String>,
    /// The instance that it is pinned to.
    pub store: Option<InstanceId>,
    /// It was sent before, so its store or its broker may have it.
    pub resent: bool,
    /// It may have run at another instance, or before a replay.
    pub redelivered: bool,
    pub cancel: bool,
    pub is_event: bool,
}

impl QueueEntry {
    /// The policy that the recipient is to apply. `now` is the store's clock.
    pub fn terms(&self, config: &Config, queue: &RecipientQueue, now: i64) -> DeliveryTerms {
        let route = config.outbound.get(queue.to.as_ref().unwrap_or(&config.agent));
        let timeouts = &route.actions.get(&self.action).unwrap_or(route).timeouts;
        let timeout = timeouts.max_reply_timeout().into_iter().chain(timeouts.total.0).min();
        let (policy, age) = (&config.delivery, (now - self.created).max(0));
        DeliveryTerms {
            life_ms: (millis(policy.max_age.0) - age).max(0) as u64,
            timeout_ms: timeout.map_or(0, |limit| millis(limit).max(1) as u64),
            max_attempts: policy.max_attempts.get(),
            failover_ms: millis(policy.failover.0) as u64,
            age_ms: age as u64,
            ..DeliveryTerms::default()
        }
    }

    /// The outcome of a message that is cancelled or has expired, and so need not be sent. If a store may have the
    /// message, that store decides.
    pub fn outcome_without_sending(
        &self,
        config: &Config,
        queue: &RecipientQueue,
        now: i64,
    ) -> Option<Outcome> {
        let max_age = config.delivery.max_age;
        if self.resent {
            None
        } else if self.cancel {
            Some(Outcome::cancelled())
        } else if now - self.created >= millis(max_age.0) {
            let last =
                queue.last_error().map(|error| format!("; the last error was {error}")).unwrap_or_default();
            let error = Code::Expired
                .because(format!("it was not delivered within {max_age}{last}"))
                .key("delivery.max_age");
            Some(self.dead_letter(error))
        } else {
            None
        }
    }

    /// The outcome of a message that fails for good before an inbox has run it. An earlier copy may have run.
    pub fn dead_letter(&self, error: Error) -> Outcome {
        let delivered = if self.resent || self.redelivered { Delivered::Maybe } else { error.delivered };
        Outcome::dead_letter(&error.delivered(delivered), 0)
    }
}

/// The next ready messages of a queue, highest priority first.
pub fn ready(tx: &Tx, queue: &str, lowest: Priority, limit: usize) -> SqlResult<Vec<QueueEntry>> {
    let select = sql!(
        "SELECT seq, round, size, created, action, session, store, resent, redelivered, cancel,
         recipient GLOB 'topic:*', id FROM outbox
         WHERE state = {Ready} AND lane = ? AND priority >= ? AND forget IS NULL ORDER BY priority DESC, seq LIMIT ?"
    );
    tx.query_rows(select, params![queue, lowest as u8, limit as i64], |row| {
        Ok(QueueEntry {
            seq: row.get(0)?,
            id: row.get(11)?,
            round: row.get(1)?,
            size: row.get::<_, i64>(2)? as usize,
            created: row.get(3)?,
            action: row.get(4)?,
            session: row.get(5)?,
            store: row.get::<_, Option<i64>>(6)?.map(|store| InstanceId(store as u64)),
            resent: row.get(7)?,
            redelivered: row.get(8)?,
            cancel: row.get(9)?,
            is_event: row.get(10)?,
        })
    })
}

/// Marks the entries as in flight and pinned to `store`, and loads their messages. Those that were cancelled or have
/// begun another round since they were read are left out. A broker has no `store`.
pub fn take(
    tx: &Tx,
    entries: Vec<QueueEntry>,
    store: Option<InstanceId>,
) -> SqlResult<Vec<(QueueEntry, Bytes)>> {
    let select = sql!(
        "SELECT cancel, message, iif(length(data) <= ?, data, NULL)
         FROM outbox JOIN blobs ON blobs.id = message WHERE seq = ? AND round = ? AND state = {Ready}"
    );
    // One that leaves its store for a broker may have run at that store.
    let update = sql!(
        "UPDATE outbox SET state = {InFlight}, store = ?1, resent = 1,
         redelivered = redelivered OR resent AND store IS NOT NULL AND ?1 IS NULL WHERE seq = ?2"
    );
    let mut taken = Vec::with_capacity(entries.len());
    for entry in entries {
        let row: Option<(bool, i64, Option<Vec<u8>>)> =
            tx.query_row(select, [MAX_COPIED_BLOB, entry.seq, entry.round.into()], |row| row.try_into())?;
        let Some((cancel, blob, short)) = row else { continue };
        let message = short.map_or_else(|| tx.blob(blob), |message| Ok(message.into()))?;
        tx.execute(update, params![store.map(|store| store.0 as i64), entry.seq])?;
        taken.push((QueueEntry { cancel, ..entry }, message));
    }
    Ok(taken)
}

/// Takes a message out of the ready ones without sending it, while it waits for its store.
pub fn park(tx: &Tx, entry: &QueueEntry) -> SqlResult<()> {
    tx.execute(sql!("UPDATE outbox SET state = {InFlight} WHERE seq = ? AND state = {Ready}"), [entry.seq])
        .map(drop)
}

/// Records that the recipient's store has acknowledged the message.
pub fn mark_acknowledged(tx: &Tx, entry: &QueueEntry) -> SqlResult<()> {
    tx.execute(sql!("UPDATE outbox SET acked = 1 WHERE seq = ? AND state = {InFlight}"), [entry.seq])
        .map(drop)
}

/// Why a message that was in flight becomes ready again, which decides where it may go next.
#[derive(Clone, Copy, Debug)]
pub enum Requeue {
    /// Its store may have it, so it goes only there.
    Pinned,
    /// Its store did not accept it. It keeps only the pin that it had before it was sent.
    Refused,
    /// Its store returned it without running it, so it may go anywhere.
    Returned,
    /// Its store is considered lost, and may have run it.
    FailedOver,
}

pub fn requeue(tx: &Tx, entry: &QueueEntry, reason: Requeue) -> SqlResult<()> {
    tracing::debug!(message_id = entry.id, ?reason, "queued to be sent again");
    if matches!(reason, Requeue::Pinned) {
        let update =
            sql!("UPDATE outbox SET state = {Ready} WHERE seq = ? AND round = ? AND state = {InFlight}");
        return tx.execute(update, params![entry.seq, entry.round]).map(drop);
    }
    let store = entry.store.filter(|_| matches!(reason, Requeue::Refused)).map(|store| store.0 as i64);
    let update = sql!(
        "UPDATE outbox SET state = {Ready}, store = ?, redelivered = redelivered OR resent AND ?,
         resent = 0, acked = 0 WHERE seq = ? AND round = ? AND state = {InFlight}"
    );
    tx.execute(update, params![store, matches!(reason, Requeue::FailedOver), entry.seq, entry.round])
        .map(drop)
}

/// Makes every message that is in flight ready. Each stays pinned to its store.
pub fn requeue_all(tx: &Tx) -> SqlResult<()> {
    tx.execute(sql!("UPDATE outbox SET state = {Ready} WHERE state = {InFlight} AND forget IS NULL"), [])
        .map(drop)
}
