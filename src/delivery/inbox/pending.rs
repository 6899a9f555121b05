//! The inbox's messages that have no outcome yet, and the senders that wait for them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::time::Instant;

use super::lease_term::LeaseTerm;
use super::task::Handling;
use crate::context::InstanceId;
use crate::delivery::attempt_report::AttemptReport;
use crate::delivery::message::MessageKey;
use crate::delivery::wire::{BatchEvent, DeliveryTerms, StreamUpdate};
use crate::envelope::{Agent, Priority};
use crate::error::{Code, Delivered, Error};

/// What a message's task knows about it.
pub struct PendingMessage {
    pub seq: i64,
    pub key: MessageKey,
    pub size: usize,
    pub terms: DeliveryTerms,
    pub created: i64,
    /// See `BatchItem::round`.
    pub round: u32,
    /// Failures that count toward `max_attempts`.
    pub attempts: u32,
    /// Whether an agent may have seen it.
    pub seen: bool,
    /// Whether its row has `seen` set, as it must before each attempt.
    pub is_seen_stored: bool,
    /// The store that sent it. Not known after a restart.
    pub origin: Option<InstanceId>,
    pub sender: Agent,
    pub priority: Priority,
    pub trace_id: [u8; 16],
    /// It has a `correlation_id`, as a callback has.
    pub is_reply: bool,
    pub handling: Handling,
    /// The encoded message, while it is also in memory.
    pub cached: Option<Bytes>,
    pub last_attempt: Option<Box<AttemptReport>>,
}

impl PendingMessage {
    /// Until it expires. `now` is the store's clock.
    pub fn time_left(&self, now: i64) -> Duration {
        Duration::from_millis(self.terms.life_ms.saturating_sub((now - self.created).max(0) as u64))
    }
}

/// Where the events about one message go: the open response to a sender's batch.
pub struct EventSink {
    pub events: mpsc::UnboundedSender<BatchEvent>,
    pub source: Source,
    /// The message's index in the batch.
    pub index: u32,
    pub max_event: usize,
    /// A permit for each report of a retried attempt, or update of a stream, that may yet wait for the sender to read it.
    pub report_permits: Option<Arc<Semaphore>>,
}

pub enum Source {
    /// With the token that identifies it in its renewals.
    Batch(u64),
    Broker(Arc<LeaseTerm>),
}

impl EventSink {
    /// Sends the encoded outcome that is in the inbox's `row`, or a refusal.
    pub fn send_result(&self, row: i64, result: Result<&Bytes, &Error>) {
        let too_large = || {
            Code::TooLarge
                .because("the reply is too large for its sender")
                .key("limits.held_body")
                .delivered(Delivered::Maybe)
        };
        let _ = self.events.send(match result {
            Ok(outcome) if outcome.len() + 32 > self.max_event => {
                BatchEvent::refused(self.index, &too_large())
            }
            Ok(outcome) => BatchEvent::finished(self.index, outcome.clone(), row),
            Err(error) => BatchEvent::refused(self.index, error),
        });
    }
}

/// What a message's senders have said about it so far. The message's task watches this.
#[derive(Default)]
pub struct SenderState {
    sinks: Vec<EventSink>,
    /// Until then, no sender will give the message to another store. Afterwards it may have run there.
    exclusive_until: Option<Instant>,
    ran_elsewhere: bool,
    cancel: bool,
    pub arrival: Arrival,
    /// The agent seems to be waiting for the message, so it bypasses the concurrency limits.
    pub is_awaited: bool,
}

/// Where a message came from, and when.
#[derive(Default)]
pub struct Arrival {
    /// The sender's name, without its version.
    pub sender: String,
    pub trace_id: [u8; 16],
    pub time: i64,
}

impl SenderState {
    /// Acknowledges the message to a sender, which then waits for its outcome.
    fn join(&mut self, sink: EventSink, terms: DeliveryTerms) {
        let _ = sink.events.send(BatchEvent::stored(sink.index));
        self.sinks.retain(|sink| !sink.events.is_closed());
        self.sinks.push(sink);
        self.exclusive_until = Some(Instant::now() + Duration::from_millis(terms.failover_ms));
    }

    /// Tells of an attempt that is to be retried.
    pub fn report_retried(&self, attempt: &AttemptReport) {
        self.report(|index| BatchEvent::retried(index, attempt.clone().into()));
    }

    pub fn send_update(&self, update: StreamUpdate) {
        self.report(|index| BatchEvent::updated(index, update));
    }

    /// A sender that has posted the message twice is told once.
    fn report(&self, event: impl FnOnce(u32) -> BatchEvent) {
        if let Some(sink) = self.sinks.iter().rfind(|sink| !sink.events.is_closed())
            && let Some(Ok(permit)) = sink.report_permits.as_deref().map(Semaphore::try_acquire)
        {
            permit.forget();
            let _ = sink.events.send(event(sink.index));
        }
    }

    pub fn has_joined(&self) -> bool {
        self.exclusive_until.is_some()
    }

    pub fn is_connected(&self) -> bool {
        self.sinks.iter().any(|sink| !sink.events.is_closed())
    }

    pub fn may_have_run_elsewhere(&self) -> bool {
        let source = self.sinks.last().map(|sink| &sink.source);
        self.ran_elsewhere
            || matches!(source, Some(Source::Broker(lease)) if lease.has_lapsed())
            || self.exclusive_until.is_none_or(|until| until <= Instant::now())
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancel
    }
}

/// The `SenderState` of each message that has a task, by its row.
#[derive(Default)]
pub struct PendingMessages(Mutex<HashMap<i64, watch::Sender<SenderState>>>);

impl PendingMessages {
    pub fn len(&self) -> usize {
        self.0.lock().len()
    }

    pub fn contains(&self, seq: i64) -> bool {
        self.0.lock().contains_key(&seq)
    }

    /// A recovered message has no `sink`.
    pub fn insert(&self, message: &PendingMessage, sink: Option<EventSink>) -> watch::Receiver<SenderState> {
        let arrival =
            Arrival { sender: message.key.sender.clone(), trace_id: message.trace_id, time: message.created };
        let mut state = SenderState { arrival, ..SenderState::default() };
        if let Some(sink) = sink {
            state.join(sink, message.terms);
        }
        let (state, receiver) = watch::channel(state);
        self.0.lock().insert(message.seq, state);
        receiver
    }

    /// A sender has resent a message that has no outcome yet.
    pub fn rejoin(&self, seq: i64, sink: EventSink, terms: DeliveryTerms, ran_elsewhere: bool, cancel: bool) {
        match self.0.lock().get(&seq) {
            Some(state) => state.send_modify(|state| {
                state.join(sink, terms);
                state.ran_elsewhere |= ran_elsewhere;
                state.cancel |= cancel;
            }),
            None => sink.send_result(
                seq,
                Err(&Code::Overloaded.because("the inbox is starting").delivered(Delivered::Maybe)),
            ),
        }
    }

    /// Makes the messages of the batch `token` exclusive to this store for `duration` from now.
    pub fn renew(&self, token: u64, duration: Duration) {
        for state in self.0.lock().values() {
            state.send_if_modified(|state| {
                if state.sinks.iter().any(|sink| matches!(sink.source, Source::Batch(own) if own == token)) {
                    state.exclusive_until = Some(Instant::now() + duration);
                }
                false
            });
        }
    }

    /// Removes a message, and sends its encoded outcome or a refusal to its senders.
    pub fn finish(&self, seq: i64, result: Result<&Bytes, &Error>) {
        let Some(state) = self.0.lock().remove(&seq) else { return };
        state.borrow().sinks.iter().for_each(|sink| sink.send_result(seq, result));
    }

    /// Sets `is_awaited` on the message that ranks highest, or the newest of several, and returns its row. Messages
    /// that have no rank or are awaited already are skipped.
    pub fn mark_awaited<R: Ord + Copy>(&self, rank: impl Fn(&Arrival) -> Option<R>) -> Option<i64> {
        let pending = self.0.lock();
        let candidates = pending.iter().filter_map(|(seq, sender)| {
            let state = sender.borrow();
            rank(&state.arrival).filter(|_| !state.is_awaited).map(|rank| ((rank, *seq), sender))
        });
        let ((_, seq), state) = candidates.max_by_key(|(rank, _)| *rank)?;
        state.send_modify(|state| state.is_awaited = true);
        Some(seq)
    }
}
