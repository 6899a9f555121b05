//! The outbox's metrics, and the log line for each message that finishes.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rusqlite::params;

use super::state::MessageState;
use crate::delivery::message::Outcome;
use crate::envelope::Priority;
use crate::error::Error;
use crate::store::{AccountTotals, SqlResult, Store, Tx};
use crate::telemetry::Gauges;

/// The values of the label `outcome` of `messages_total`.
const OUTCOMES: [&str; 5] = ["dead", "accepted", "completed", "cancelled", "failed"];

/// How a row of the outbox was closed.
pub struct ClosedMessage {
    state: MessageState,
    error: Option<Error>,
    /// It has a reply, which is not a success.
    has_failed: bool,
    pub is_task: bool,
}

impl ClosedMessage {
    pub fn new(state: MessageState, outcome: Option<&Outcome>) -> Self {
        let has_failed =
            state == MessageState::Completed && outcome.is_some_and(|outcome| outcome.failure().is_some());
        Self { state, error: outcome.and_then(Outcome::error), has_failed, is_task: false }
    }
}

/// How many rows have reached each of `OUTCOMES`.
#[derive(Default)]
pub struct OutcomeCounters([AtomicU64; OUTCOMES.len()]);

impl OutcomeCounters {
    pub fn record(&self, id: &str, queue: &str, closed: ClosedMessage) {
        let ClosedMessage { state, error, has_failed, is_task } = closed;
        let outcome = match &error {
            Some(_) => "dead",
            None if has_failed => "failed",
            None => state.name(),
        };
        if let Some((_, count)) = OUTCOMES.iter().zip(&self.0).find(|(name, _)| **name == outcome) {
            count.fetch_add(1, Relaxed);
        }
        tracing::debug!(message_id = id, peer = queue, outcome, "finished in the outbox");
        if let Some(error) = error {
            let what = match state {
                MessageState::Dead => "dead letter",
                _ if is_task => "a task has failed",
                _ => "a promised reply has not come",
            };
            tracing::warn!(
                message_id = id,
                peer = queue,
                error = error.code.as_str(),
                cause = error.detail,
                "{what}"
            );
        }
    }

    pub fn report(&self, gauges: &mut Gauges) {
        let counts = OUTCOMES.into_iter().zip(&self.0);
        let counts = counts.map(|(name, count)| (vec![("outcome", name.to_owned())], count.load(Relaxed)));
        gauges.counters("messages", "Durable messages sent from here, by how they ended", counts);
    }
}

pub async fn report_queues(store: &Store, queues: Vec<(String, AccountTotals)>, gauges: &mut Gauges) {
    let by_peer = |value: fn(&AccountTotals) -> i64| {
        queues.iter().map(move |(queue, totals)| (vec![("peer", queue.clone())], value(totals) as f64))
    };
    gauges.each(
        "outbox_backlog",
        "Durable messages sent from here that have no outcome yet",
        by_peer(|totals| totals.unfinished),
    );
    gauges.each(
        "dead_letters",
        "Messages that were given up, and wait to be replayed or dropped",
        by_peer(|totals| totals.dead),
    );

    let backlogged: Vec<_> =
        queues.into_iter().filter(|(_, totals)| totals.unfinished > 0).map(|(queue, _)| queue).collect();
    let ages: Vec<_> = match backlogged.is_empty() {
        true => Vec::new(),
        false => {
            let read = |tx: &mut Tx| backlogged.into_iter().map(|queue| oldest_age(tx, queue)).collect();
            store.run(read).await.unwrap_or_default()
        }
    };
    let ages = ages.into_iter().map(|(queue, age)| (vec![("peer", queue)], age as f64 / 1000.0));
    gauges.each("outbox_oldest_age_seconds", "The age of the oldest message that has no outcome yet", ages);
}

/// Reads only the first entry of each part of the index, however long the backlog is.
fn oldest_age(tx: &Tx, queue: String) -> SqlResult<(String, i64)> {
    let select = "SELECT created FROM outbox WHERE state = ? AND lane = ? AND priority = ? AND forget IS NULL
                  ORDER BY seq LIMIT 1";
    let mut oldest = tx.now;
    for state in MessageState::ALL.into_iter().filter(|state| !state.is_finished()) {
        for priority in Priority::Low as u8..=Priority::High as u8 {
            let created = tx.query_row(select, params![state as u8, queue, priority], |row| row.get(0))?;
            oldest = oldest.min(created.unwrap_or(oldest));
        }
    }
    Ok((queue, tx.now - oldest))
}
