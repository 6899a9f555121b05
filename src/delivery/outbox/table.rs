//! Inserts and closes the rows of the table `outbox`. Each method runs inside a transaction.
//!
//! The column `lane` holds the name of the row's queue.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use prost::Message as _;
use rusqlite::params;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tracing::debug;

use super::attempts::AttemptCounter;
use super::awaiting::AwaitingIndex;
use super::long_poll::LongPolls;
use super::metrics::{ClosedMessage, OutcomeCounters};
use super::new_message::NewMessage;
use super::owned::{MessageOwner, OWNED_PREFIX, OwnedOutcome};
use super::queue::{Queues, RecipientQueue};
use super::read_replies::{ReadReplies, mark_delivered};
use super::row::OutboxRow;
use super::state::{MessageState, sql};
use super::status::{self, CopyRow, MessageRef};
use super::tasks::{TASK_TAG, TaskOwner};
use super::{callback, claims};
use crate::config::SharedConfig;
use crate::delivery::message::{MessageKey, Outcome, StoredMessage};
use crate::delivery::services::Services;
use crate::delivery::time::millis;
use crate::envelope::unix_time;
use crate::error::Result;
use crate::store::{AccountTotals, RowKind, SqlResult, Tx};

/// The table, and the state in memory that is updated when a change to it commits.
pub struct OutboxTable {
    pub config: SharedConfig,
    pub queues: Queues,
    pub polls: LongPolls,
    pub awaiting: Arc<AwaitingIndex>,
    pub read_replies: ReadReplies,
    pub outcomes: OutcomeCounters,
    pub attempts: AttemptCounter,
    pub owner: OnceLock<Arc<dyn MessageOwner>>,
    pub task_owner: OnceLock<Arc<dyn TaskOwner>>,
}

pub struct Submitted {
    /// The row of the message's first copy.
    pub seq: i64,
    pub is_repeat: bool,
    /// Whether another message has the same id, so that the id alone does not identify this one.
    pub shares_id: bool,
}

impl OutboxTable {
    pub fn new(
        services: &Services,
        new_queues: mpsc::UnboundedSender<Arc<RecipientQueue>>,
        stopped: CancellationToken,
    ) -> Arc<Self> {
        Arc::new(Self {
            config: services.config.clone(),
            queues: Queues::new(new_queues),
            polls: LongPolls::new(stopped),
            awaiting: Arc::default(),
            read_replies: ReadReplies::default(),
            outcomes: OutcomeCounters::default(),
            attempts: AttemptCounter(services.telemetry.clone()),
            owner: OnceLock::new(),
            task_owner: OnceLock::new(),
        })
    }

    /// Inserts a message, unless it is a repeat or the store has no space for it.
    pub fn submit(self: &Arc<Self>, tx: &mut Tx, new: NewMessage) -> SqlResult<Result<Submitted>> {
        if let Err(gone) = tx.check_files() {
            return Ok(Err(gone));
        }
        self.read_replies.flush(tx)?;
        let MessageKey { id, sender, recipient, action, digest } = &new.key;
        let path = new.path_action.as_ref().unwrap_or(action);
        let same_id = "SELECT seq, sender = ? AND recipient = ? AND action IN (?, ?), digest = ? FROM outbox
                       WHERE id = ?";
        let existing: Vec<(i64, bool, bool)> =
            tx.query_rows(same_id, params![sender, recipient, action, path, digest, id], |row| {
                row.try_into()
            })?;
        let shares_id = existing.iter().any(|(_, is_same, _)| !is_same);
        if let Some((seq, _, has_same_content)) =
            existing.into_iter().filter(|(_, is_same, _)| *is_same).min()
        {
            if !has_same_content {
                return Ok(Err(new.key.conflict()));
            }
            debug!(message_id = id, "already in the outbox");
            return Ok(Ok(Submitted { seq, is_repeat: true, shares_id }));
        }
        let queues = new.queues.iter().map(String::as_str);
        if let Err(full) = new.ensure_share(tx, 0)?.and_then(|()| tx.ensure_space(queues, new.row_size())) {
            return Ok(Err(full));
        }
        Ok(Ok(Submitted { seq: self.insert(tx, &new)?, is_repeat: false, shares_id }))
    }

    /// Inserts a row for each queue, and returns the first. An event without subscribers is completed at once.
    pub fn insert(self: &Arc<Self>, tx: &mut Tx, new: &NewMessage) -> SqlResult<i64> {
        let MessageKey { id, sender, recipient, action, digest } = &new.key;
        let mut first = None;
        for queue in if new.queues.is_empty() { std::slice::from_ref(recipient) } else { &new.queues } {
            let session = new.ordering_scope(queue);
            let state = initial_state(tx, session.as_deref())?;
            let (message, size) = (tx.put_blob(&new.encoded)?, new.row_size());
            let seq = tx.insert(
                "INSERT INTO outbox (id, sender, recipient, action, digest, lane, session, priority, state, created,
                                     created_unix, size, message, callback, store)
                 VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                params![
                    id, sender, recipient, action, digest, queue, session, new.priority as u8, state as u8, tx.now,
                    millis(unix_time()), size, message, new.callback, new.store.map(|store| store.0 as i64)
                ],
            )?;
            tx.charge(RowKind::Message, seq, new.charge(tx, queue))?;
            tx.add_to_totals(queue, AccountTotals { bytes: size, unfinished: 1, dead: 0 });
            if tracing::enabled!(tracing::Level::DEBUG) {
                let (id, queue) = (id.clone(), queue.clone());
                tx.after_commit(move || {
                    debug!(message_id = id, peer = queue, ?state, "stored in the outbox")
                });
            }
            match new.queues.is_empty() {
                true => self.close(tx, seq, MessageState::Completed, None)?,
                false => self.wake_after_commit(tx, queue.clone()),
            }
            first.get_or_insert(seq);
        }
        Ok(first.unwrap_or_default())
    }

    /// Closes a row in the state that its encoded `Outcome` calls for. An outcome for a finished row or for an
    /// earlier replay round is stale, and is ignored.
    pub fn finish(self: &Arc<Self>, tx: &mut Tx, seq: i64, round: u32, encoded: &Bytes) -> SqlResult<()> {
        let Some(row) = OutboxRow::read(tx, seq)?.filter(|row| row.awaits_outcome(round)) else {
            return Ok(());
        };
        let (has_callback, is_event, message) = (row.callback.is_some(), row.is_event(), row.message);
        let (mut outcome, mut encoded) = (Outcome::read(encoded.clone()), encoded.clone());
        self.attempts.count_last(tx, &row, &outcome)?;
        let has_no_caller = |blob| {
            tx.blob(blob).map(|blob| StoredMessage::read(blob).is_ok_and(|message| message.has_no_caller()))
        };
        // A success is handled the same whether or not anyone reads it, so then the message need not be loaded.
        let has_failed = outcome.failure().is_some();
        let has_no_reader = !has_callback
            && (is_event
                || (has_failed || outcome.is_promise) && message.map_or(Ok(false), has_no_caller)?);
        if has_no_reader && has_failed {
            outcome = outcome.dead_letter_if_failed();
            encoded = outcome.encode_to_vec().into();
        }
        let encoded = &encoded;
        let state = match (outcome.is_reply(), outcome.is_promise && !has_no_reader) {
            (true, true) => MessageState::Accepted,
            (true, false) => MessageState::Completed,
            (false, _) if outcome.error().is_some() => MessageState::Dead,
            (false, _) => MessageState::Cancelled,
        };
        let Some(follow_up) = row.outcome.map(|blob| tx.blob(blob)).transpose()? else {
            self.close_and_report(tx, row, state, Some((encoded, outcome)))?;
            return if is_event && !has_callback { mark_delivered(tx, seq) } else { Ok(()) };
        };
        if state != MessageState::Completed {
            // The follow-up arrived before the response that promised it, or before that response failed.
            return self.close(tx, seq, MessageState::Completed, Some(&follow_up));
        }
        // The follow-up was not the reply after all. But it was acknowledged and withheld from the agent, so it
        // goes to the callback too.
        self.insert_callback(tx, &row, &follow_up)?;
        self.close(tx, seq, state, Some(encoded))
    }

    /// Moves a row to a finished state, with all that follows: its session's next message becomes ready, its callback
    /// is sent or its owner is told, and long polls wake.
    pub fn close(
        self: &Arc<Self>,
        tx: &mut Tx,
        seq: i64,
        state: MessageState,
        outcome: Option<&Bytes>,
    ) -> SqlResult<()> {
        let Some(row) = OutboxRow::read(tx, seq)? else { return Ok(()) };
        self.close_and_report(
            tx,
            row,
            state,
            outcome.map(|encoded| (encoded, Outcome::read(encoded.clone()))),
        )
    }

    /// Like `close`, with the row read and the outcome decoded.
    fn close_and_report(
        self: &Arc<Self>,
        tx: &mut Tx,
        mut row: OutboxRow,
        state: MessageState,
        outcome: Option<(&Bytes, Outcome)>,
    ) -> SqlResult<()> {
        let (seq, id, queue, has_follow_up) = (row.seq, row.id.clone(), row.queue.clone(), row.has_follow_up);
        let (outcome, mut reported) = outcome.unzip();
        let is_task = row.callback.as_deref() == Some(TASK_TAG);
        let state = match row.callback.take_if(|callback| callback.starts_with(OWNED_PREFIX)) {
            Some(_) if is_task => self.close_task(tx, row, state, outcome)?,
            Some(tag) => {
                // An error is for the owner to log and count.
                reported.take_if(|outcome| !outcome.is_reply());
                self.close_owned(tx, row, &tag[OWNED_PREFIX.len()..], state, outcome)?
            }
            None => self.close_row(tx, row, state, outcome).map(|()| state)?,
        };
        let (table, mut closed) = (self.clone(), ClosedMessage::new(state, reported.as_ref()));
        closed.is_task = is_task;
        tx.after_commit(move || {
            if state != MessageState::Accepted && !has_follow_up {
                table.awaiting.remove(&queue, &id, seq);
            }
            table.outcomes.record(&id, &queue, closed);
            table.polls.notify(&id);
        });
        Ok(())
    }

    /// Returns the state that the row is left in.
    fn close_owned(
        self: &Arc<Self>,
        tx: &mut Tx,
        row: OutboxRow,
        tag: &str,
        state: MessageState,
        outcome: Option<&Bytes>,
    ) -> SqlResult<MessageState> {
        let OutboxRow { seq, resent: was_sent, redelivered, cancel: is_cancelled, .. } = row;
        if state == MessageState::Accepted && !is_cancelled {
            self.close_row(tx, row, state, None)?;
            return tx.execute("UPDATE outbox SET forget = NULL WHERE seq = ?", [seq]).map(|_| state);
        }
        let outcome = outcome.filter(|_| state != MessageState::Accepted);
        let outcome = outcome.map_or_else(Outcome::cancelled, |outcome| Outcome::read(outcome.clone()));
        let outcome = OwnedOutcome::new(&outcome, was_sent, redelivered);
        let state = if state == MessageState::Completed { state } else { MessageState::Cancelled };
        self.close_row(tx, row, state, None)?;
        self.owner.wait().clone().ended(tx, tag, outcome).map(|()| state)
    }

    /// Returns the state that the row is left in.
    fn close_task(
        self: &Arc<Self>,
        tx: &mut Tx,
        row: OutboxRow,
        state: MessageState,
        outcome: Option<&Bytes>,
    ) -> SqlResult<MessageState> {
        let OutboxRow { resent: was_sent, redelivered, cancel: is_cancelled, .. } = row;
        let (state, outcome) = match state {
            MessageState::Accepted if !is_cancelled => {
                return self.close_row(tx, row, state, outcome).map(|()| state);
            }
            MessageState::Accepted => (MessageState::Cancelled, None),
            MessageState::Dead => (MessageState::Cancelled, outcome),
            _ => (state, outcome),
        };
        let id = row.id.clone();
        self.close_row(tx, row, state, outcome)?;
        let outcome = outcome.map_or_else(Outcome::cancelled, |outcome| Outcome::read(outcome.clone()));
        let may_have_run =
            outcome.is_reply() || OwnedOutcome::new(&outcome, was_sent, redelivered).may_have_run;
        self.task_owner.wait().ended(tx, &id, (&outcome).into(), may_have_run).map(|()| state)
    }

    /// Only a dead letter keeps its message.
    fn close_row(
        self: &Arc<Self>,
        tx: &mut Tx,
        row: OutboxRow,
        state: MessageState,
        outcome: Option<&Bytes>,
    ) -> SqlResult<()> {
        let has_called_back = match outcome.filter(|_| state != MessageState::Accepted) {
            Some(outcome) => self.insert_callback(tx, &row, outcome)?,
            None => false,
        };
        let OutboxRow { seq, state: was, queue, session, size: old_size, message, message_size, .. } = row;
        let mut size = old_size + outcome.map_or(0, |outcome| outcome.len() as i64);
        if let Some(earlier) = row.outcome {
            size -= tx.blob_size(earlier)?;
            tx.delete_blob(earlier)?;
        }
        let kept = message.filter(|_| state == MessageState::Dead);
        let dropped = message.filter(|_| kept.is_none()).inspect(|_| size -= message_size);
        let stored = match (dropped, outcome) {
            (Some(message), Some(outcome)) => Some(tx.replace_blob(message, message_size, outcome)?),
            (Some(message), None) => tx.delete_blob(message).map(|()| None)?,
            (None, outcome) => outcome.map(|outcome| tx.put_blob(outcome)).transpose()?,
        };
        let policy = &self.config.load().delivery;
        let forget = match state {
            MessageState::Dead => None,
            MessageState::Accepted => Some(tx.now + millis(policy.max_age.0)),
            _ => Some(tx.now + millis(policy.dedup_window.0)),
        };
        // A callback's URL may contain a credential, so it is emptied once it is no longer needed.
        let update = sql!(
            "UPDATE outbox SET state = ?1, message = ?2, outcome = ?3, size = ?4, forget = ?5,
             callback = iif(?1 = {Completed} OR ?1 = {Cancelled}, substr(callback, 1, 0), callback) WHERE seq = ?6"
        );
        tx.execute(update, params![state as u8, kept, stored, size, forget, seq])?;
        tx.resize_charge(RowKind::Message, seq, size)?;
        let dead = i64::from(state == MessageState::Dead) - i64::from(was == MessageState::Dead);
        let unfinished = -i64::from(!was.is_finished());
        tx.add_to_totals(&queue, AccountTotals { bytes: size - old_size, unfinished, dead });

        if let (Some(session), MessageState::Ready | MessageState::InFlight | MessageState::Published) =
            (session, was)
        {
            self.release_next(tx, &session)?;
        }
        if has_called_back { mark_delivered(tx, seq) } else { Ok(()) }
    }

    /// Returns whether a callback was inserted. None is sent for a message that its sender has cancelled.
    fn insert_callback(self: &Arc<Self>, tx: &mut Tx, row: &OutboxRow, outcome: &Bytes) -> SqlResult<bool> {
        let Some(callback) = &row.callback else { return Ok(false) };
        let outcome = Outcome::read(outcome.clone());
        if !outcome.is_reply() && outcome.error.is_empty() {
            return Ok(false);
        }
        let request = row.message.map(|message| tx.blob(message)).transpose()?;
        let new = callback::message(callback, &self.config.load().agent, &outcome, request);
        new.map_or(Ok(false), |new| self.insert(tx, &new).map(|_| true))
    }

    /// Cancels each copy of a message. Returns whether a store has yet to answer, or `None` if there is no such
    /// message.
    pub fn cancel(self: &Arc<Self>, tx: &mut Tx, message: &MessageRef) -> SqlResult<Option<bool>> {
        let Some(rows) = status::find(tx, message, false)? else { return Ok(None) };
        let mut awaits_answer = false;
        for copy in rows.copies {
            awaits_answer |= self.cancel_copy(tx, copy)?;
        }
        Ok(Some(awaits_answer))
    }

    /// Returns whether a store has yet to answer.
    pub fn cancel_copy(self: &Arc<Self>, tx: &mut Tx, copy: CopyRow) -> SqlResult<bool> {
        match copy.state {
            MessageState::Ready | MessageState::InFlight if copy.resent && copy.cancel => return Ok(true),
            MessageState::Ready | MessageState::InFlight if copy.resent => {
                tx.execute(sql!("UPDATE outbox SET state = {Ready}, cancel = 1 WHERE seq = ?"), [copy.seq])?;
                self.wake_after_commit(tx, copy.queue);
                return Ok(true);
            }
            // It cannot be taken back from the broker. But it is not published again, so its session need not wait.
            MessageState::Published => {
                let update = "UPDATE outbox SET cancel = 1 WHERE seq = ? RETURNING session";
                let session: Option<String> = tx.query_row(update, [copy.seq], |row| row.get(0))?.flatten();
                if !claims::close_if_cancelled(self, tx, copy.seq)?
                    && let Some(session) = session
                {
                    self.release_next(tx, &session)?;
                }
            }
            MessageState::Accepted => self.close(tx, copy.seq, MessageState::Cancelled, None)?,
            _ => self.finish(tx, copy.seq, copy.round, &Outcome::cancelled().encode_to_vec().into())?,
        }
        Ok(false)
    }

    /// Makes a session's next message ready, unless it must wait as in `initial_state`.
    pub fn release_next(self: &Arc<Self>, tx: &mut Tx, session: &str) -> SqlResult<()> {
        let update = sql!(
            "UPDATE outbox SET state = {Ready}
             WHERE seq = (SELECT min(seq) FROM outbox WHERE session = ?1 AND {UNFINISHED}) AND state = {Waiting}
             AND NOT EXISTS (SELECT 1 FROM outbox WHERE session = ?1 AND state = {Published} AND callback = 'own task'
                             AND NOT cancel)
             RETURNING lane"
        );
        if let Some(queue) = tx.query_row(update, [session], |row| row.get(0))? {
            self.wake_after_commit(tx, queue);
        }
        Ok(())
    }

    pub fn wake_after_commit(self: &Arc<Self>, tx: &mut Tx, queue: String) {
        let table = self.clone();
        tx.after_commit(move || table.queues.wake(&queue));
    }
}

/// A session has only one message in flight at a time, which keeps its order through any failure. A task that a broker
/// has counts too. Its condition is spelled exactly as in the index `outbox_published_tasks`.
pub fn initial_state(tx: &Tx, session: Option<&str>) -> SqlResult<MessageState> {
    let select = sql!(
        "SELECT 1 FROM outbox WHERE session = ?1 AND {UNFINISHED}
         UNION ALL SELECT 1 FROM outbox WHERE session = ?1 AND state = {Published} AND callback = 'own task'
         AND NOT cancel"
    );
    let earlier = session.map(|session| tx.query_row(select, [session], |_| Ok(()))).transpose()?.flatten();
    Ok(if earlier.is_some() { MessageState::Waiting } else { MessageState::Ready })
}
