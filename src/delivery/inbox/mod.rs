//! The receiving side of durable messages.
//!
//! A message is checked like a direct call (`admission`), synced to the table `inbox` (`table`), and acknowledged.
//! A task of its own (`worker`) then delivers it to the agent (`attempt`) until it has an outcome, which replaces
//! the message in its row and is reported to the sender. The row stays for `delivery.dedup_window`, so that a
//! repeat gets the same outcome without running again.

mod admission;
mod attempt;
mod callback;
mod deadlock;
#[cfg(feature = "redis")]
mod dedup;
mod history;
mod lease_term;
mod pending;
mod redirect;
mod slots;
mod table;
mod task;
pub(super) mod waiting;
mod worker;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use parking_lot::Mutex;
use prost::Message as _;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::debug;

pub use self::admission::LocalOutbox;
use self::admission::{Admission, AdmittedMessage};
pub use self::callback::{CHECKED_URL, check_notification_egress};
pub use self::deadlock::AwaitedMessage;
use self::deadlock::DeadlockBreaker;
use self::history::InboxRecord;
pub use self::lease_term::LeaseTerm;
use self::pending::{EventSink, PendingMessage, PendingMessages, Source};
use self::slots::Slots;
use self::table::ExistingRow;
pub use self::table::{is_account, reply_queries, retention_queries};
use self::task::Handling;
pub use self::task::interrupted;
use self::worker::Worker;
use super::attempt_report::AttemptReport;
use super::message::{MessageKey, Outcome, StoredMessage};
use super::services::{Lifecycle, Services};
use super::wire::{self, Batch, BatchEvent, BatchItem, Confirmation};
use crate::config::{AccessLog, Config, Limits, Size};
use crate::context::InstanceId;
use crate::envelope::Agent;
use crate::error::{Code, Delivered, Result};
use crate::store::{OrphanStore, SqlResult, Tx};
use crate::telemetry::{CallRecord, Side};
use crate::transport::{Body, BodyBuffer, Call};

/// The most messages, of all senders, that may be in the inbox without an outcome. Each has a task.
const MAX_PENDING: usize = 16_384;
/// The most bytes of stored outcomes that the repeats in one batch may load.
const MAX_LOADED: usize = 8 << 20;
/// A message up to this size stays in memory for its first attempt.
const MAX_CACHED_MESSAGE: usize = 4 << 10;
/// The most reports of retried attempts that wait for a batch's sender. One that has stopped reading misses the rest.
const MAX_UNREAD_REPORTS: usize = 4 * wire::MAX_ITEMS;
/// The same for one message from a broker.
const MAX_UNREAD_BROKER_REPORTS: usize = 8;

/// A drain waits until this is dropped.
pub type DrainGuard = TaskTrackerToken;

pub struct Inbox {
    services: Arc<Services>,
    admission: Admission,
    pending: Arc<PendingMessages>,
    slots: Arc<Slots>,
    worker: Arc<Worker>,
    /// Buffers batches, which may be a little larger than the largest body.
    batch_buffer: BodyBuffer,
    /// Replies that a broker has taken. They are written to the store with the next message from a broker.
    published_replies: Mutex<Vec<Confirmation>>,
    stopped: CancellationToken,
}

impl Inbox {
    pub fn new(services: &Arc<Services>, lifecycle: &Lifecycle) -> anyhow::Result<Arc<Self>> {
        let config = services.config.load_full();
        let largest = Size(config.limits.held_body.0 + 2 * wire::MAX_BYTES);
        let batch_limits = Limits {
            held_body: largest,
            held_total: Size(config.limits.held_total.0.max(largest.0)),
            ..config.limits.clone()
        };
        let (pending, slots) = (Arc::<PendingMessages>::default(), Arc::new(Slots::new(&config)));
        Ok(Arc::new(Self {
            services: services.clone(),
            admission: Admission::new(services),
            worker: Worker::new(services, &pending, &slots, lifecycle.draining.clone())?,
            pending,
            slots,
            batch_buffer: BodyBuffer::new(&batch_limits),
            published_replies: Mutex::default(),
            stopped: lifecycle.stopped.clone(),
        }))
    }

    /// Must be called before the first message arrives.
    pub fn set_outbox(&self, outbox: Arc<dyn LocalOutbox>) {
        self.admission.set_outbox(outbox);
    }

    pub fn configure(&self, config: &Config) {
        self.slots.configure(config);
    }

    /// Answers the batch in `body` from the authenticated `peer`.
    pub async fn handle_batch(
        self: &Arc<Self>,
        config: &Config,
        peer: &Agent,
        mut body: Body,
    ) -> Result<Body> {
        self.services.inbound.check_not_draining(config)?;
        // Each message is admitted on its own. This check only avoids buffering the batch of an unknown peer.
        crate::inbound::check_sender(config, peer, None)?;
        let batch = Batch::decode(self.batch_buffer.read_request(&mut body).await?)
            .map_err(super::message::unreadable)?;
        if batch.store != self.services.store.id.0 {
            return Err(Code::Unreachable.because("another store is at this address now"));
        }
        if batch.items.len() > wire::MAX_ITEMS {
            return Err(Code::TooLarge.because(format!("a batch has at most {} messages", wire::MAX_ITEMS)));
        }
        Ok(self.receive_batch(config, Some(peer), batch).await)
    }

    /// Admits and stores each message, and returns the stream of events about them. Without a `peer`, the batch is
    /// from this sidecar's own outbox.
    pub async fn receive_batch(
        self: &Arc<Self>,
        config: &Config,
        peer: Option<&Agent>,
        batch: Batch,
    ) -> Body {
        // Bounded, as there are at most two events for each message, and the reports that have a permit.
        let (events, mut stream) = mpsc::unbounded_channel();
        let permits = Arc::new(Semaphore::new(MAX_UNREAD_REPORTS));
        let (origin, max_event, token) = (InstanceId(batch.origin), batch.max_event as usize, batch.token);
        if batch.renew_ms > 0 {
            self.pending.renew(token, Duration::from_millis(batch.renew_ms.min(u32::MAX.into())));
        }
        let mut admitted = Vec::with_capacity(batch.items.len());
        for (index, item) in (0..).zip(batch.items) {
            match self.admission.admit(config, peer, item).await {
                Ok(message) => {
                    let (events, report_permits) = (events.clone(), Some(permits.clone()));
                    let source = Source::Batch(token);
                    admitted.push((message, EventSink { events, source, index, max_event, report_permits }))
                }
                Err(error) => drop(events.send(BatchEvent::refused(index, &error))),
            }
        }
        let (inbox, indexes) = (self.clone(), Vec::from_iter(admitted.iter().map(|(_, sink)| sink.index)));
        let (sender, confirmations) = (peer.map(|peer| peer.name().to_owned()), batch.confirmations);
        let stored = self.services.store.run(move |tx| {
            for confirmation in confirmations.iter().take(wire::MAX_CONFIRMATIONS) {
                table::mark_delivered(tx, sender.as_deref(), confirmation)?;
            }
            let mut loaded = 0;
            admitted.into_iter().try_for_each(|(message, sink)| {
                inbox.store_message(tx, message, Some(origin), sink, &mut loaded)
            })
        });
        if let Err(error) = stored.await {
            indexes.into_iter().for_each(|index| drop(events.send(BatchEvent::refused(index, &error))));
        }

        let mut stop = Box::pin(self.stopped.clone().cancelled_owned());
        let events = futures_util::stream::poll_fn(move |cx| match stream.poll_recv(cx) {
            std::task::Poll::Pending => stop.as_mut().poll(cx).map(|()| None),
            event => event,
        });
        Body::stream(events.ready_chunks(wire::MAX_ITEMS).map(move |events| {
            permits.add_permits(
                events.iter().filter(|event| event.retried.is_some() || event.update.is_some()).count(),
            );
            let mut chunk = Vec::new();
            events.iter().for_each(|event| _ = event.encode_length_delimited(&mut chunk));
            Ok(Bytes::from(chunk))
        }))
    }

    /// Admits and stores one message from a broker, and waits for its outcome. Also returns its row.
    ///
    /// An attempt that starts after its `lease` has lapsed is marked. `origin` is the store that sent the message.
    pub async fn receive_from_broker<F: Future<Output = ()>>(
        self: &Arc<Self>,
        config: &Config,
        item: BatchItem,
        lease: Arc<LeaseTerm>,
        origin: Option<InstanceId>,
        report_retried: impl Fn(Box<AttemptReport>) -> F,
    ) -> Result<(Outcome, i64)> {
        let (store, (events, mut stream)) = (&self.services.store, mpsc::unbounded_channel());
        let permits = Arc::new(Semaphore::new(MAX_UNREAD_BROKER_REPORTS));
        let sink = EventSink {
            events,
            source: Source::Broker(lease),
            index: 0,
            max_event: usize::MAX,
            report_permits: Some(permits.clone()),
        };
        let message = self.admission.admit(config, None, item).await?;
        let inbox = self.clone();
        let insert = move |tx: &mut Tx| {
            let replies = std::mem::take(&mut *inbox.published_replies.lock());
            replies.iter().try_for_each(|reply| table::mark_delivered(tx, None, reply))?;
            inbox.store_message(tx, message, origin, sink, &mut 0)
        };
        store.run(insert).await?;
        loop {
            let event =
                stream.recv().await.ok_or_else(|| Code::Overloaded.because("the inbox has stopped"))?;
            match (event.error(), event.outcome) {
                (Some(error), _) => return Err(error),
                (None, Some(outcome)) => return Ok((Outcome::read(outcome), event.row)),
                (None, None) => {}
            }
            if let Some(attempt) = event.retried {
                report_retried(attempt).await;
                permits.add_permits(1);
            }
        }
    }

    /// Makes sure that this store never runs a broker's message in its current round, by giving it the outcome
    /// `unclaimed`. Returns `false` if that is too late.
    pub async fn decline(&self, item: &BatchItem) -> Result<bool> {
        let key = MessageKey::at_receiver(&StoredMessage::read_call(item.message.clone())?);
        let (config, item) =
            (self.services.config.load_full(), BatchItem { message: Bytes::new(), ..item.clone() });
        let decline = move |tx: &mut Tx| {
            let existing = table::find(tx, &key, item.round)?;
            if let Some(ExistingRow { is_replayed: false, is_finished, blob, .. }) = existing {
                return Ok(Ok(is_finished && Outcome::read(tx.blob(blob)?).is_unclaimed()));
            } else if let Err(full) = table::ensure_space(tx, &key, &[]) {
                return Ok(Err(full));
            }
            existing.into_iter().try_for_each(|replayed| table::delete(tx, replayed.seq))?;
            let (seq, _) = table::insert(tx, &key, &item, None, false)?;
            table::store_outcome(
                tx,
                &config,
                seq,
                &key,
                item.terms,
                &Outcome::unclaimed().encode_to_vec(),
                false,
            )?;
            Ok(Ok(true))
        };
        self.services.store.run(decline).await?
    }

    /// Inserts a new message. A repeat of an unfinished one joins its task, and a repeat of a finished one gets
    /// the stored outcome, whose size is added to `loaded`.
    fn store_message(
        &self,
        tx: &mut Tx,
        message: AdmittedMessage,
        origin: Option<InstanceId>,
        sink: EventSink,
        loaded: &mut usize,
    ) -> SqlResult<()> {
        self.admission.outbox().map_or(Ok(()), |outbox| outbox.flush_read_replies(tx))?;
        let AdmittedMessage { key, item, .. } = &message;
        let existing = table::find(tx, key, item.round)?;
        let row = existing.as_ref().map_or(0, |existing| existing.seq);
        let result = match existing {
            Some(ExistingRow { has_same_content: false, .. }) => Err(key.conflict()),
            Some(ExistingRow { seq, is_finished: false, .. }) => {
                debug!(message_id = key.id, "received a repeat of a message that is in progress");
                let (pending, &BatchItem { redelivered, cancel, terms, .. }) = (self.pending.clone(), item);
                if redelivered {
                    table::mark_seen(tx, seq)?;
                }
                tx.after_commit(move || pending.rejoin(seq, sink, terms, redelivered, cancel));
                return Ok(());
            }
            Some(ExistingRow { is_replayed: false, .. }) if *loaded > MAX_LOADED => Err(Code::Overloaded
                .because("many large replies wait")
                .delivered(Delivered::Maybe)
                .retry_in(Duration::ZERO)),
            Some(ExistingRow { is_replayed: false, seq, blob, .. }) => {
                table::retain_for_copies(tx, seq, item.terms)?;
                debug!(message_id = key.id, "received a repeat of a finished message; sending its outcome");
                Ok(Outcome::for_repeat(tx.blob(blob).inspect(|outcome| *loaded += outcome.len())?))
            }
            replayed => match self.check_capacity(tx, &message) {
                Ok(()) => {
                    replayed.into_iter().try_for_each(|existing| table::delete(tx, existing.seq))?;
                    return self.insert(tx, message, origin, sink);
                }
                Err(full) => Err(full),
            },
        };
        if let Err(error) = &result {
            debug!(message_id = key.id, error = error.code.as_str(), "the inbox refused a message");
            // Not logged, as its sender logs it, and a full store would refuse the same messages again and again.
            let (label, mut envelope) = (message.call.label(), message.call.envelope.clone());
            CallRecord::received(
                &self.services.telemetry,
                AccessLog::Off,
                Side::Inbound,
                &mut envelope,
                label,
            )
            .ended(Some(error));
        }
        tx.after_commit(move || sink.send_result(row, result.as_ref()));
        Ok(())
    }

    fn check_capacity(&self, tx: &mut Tx, message: &AdmittedMessage) -> Result<()> {
        if self.pending.len() >= MAX_PENDING {
            return Err(Code::Overloaded
                .because(format!("{MAX_PENDING} durable messages wait for the agent already")));
        }
        table::ensure_space(tx, &message.key, &message.item.message)
    }

    fn insert(
        &self,
        tx: &mut Tx,
        AdmittedMessage { key, item, call, outcome }: AdmittedMessage,
        origin: Option<InstanceId>,
        sink: EventSink,
    ) -> SqlResult<()> {
        let seen = item.resent || item.redelivered;
        let handling = Handling::of(&call);
        // If an attempt is about to start, storing `seen` now saves that attempt a sync of its own. After a crash it
        // would fail a message that runs at most once, so such a one must not be left to wait for a slot.
        let has_slot = || {
            self.pending.len() + (sink.index as usize)
                < self.services.config.load().delivery.concurrency.get()
        };
        let is_seen_stored = seen || self.services.inbound.is_up() && (!handling.at_most_once || has_slot());
        let (seq, size) = table::insert(tx, &key, &item, origin, is_seen_stored)?;

        if let Some(outcome) = outcome.or(item.cancel.then(Outcome::cancelled)) {
            debug!(
                message_id = key.id,
                outcome = outcome.label(),
                "received a message that needs no attempt"
            );
            let encoded = Bytes::from(outcome.encode_to_vec());
            table::store_outcome(
                tx,
                &self.services.config.load(),
                seq,
                &key,
                item.terms,
                &encoded,
                outcome.is_reply(),
            )?;
            tx.after_commit(move || sink.send_result(seq, Ok(&encoded)));
            return Ok(());
        }
        let message = PendingMessage {
            seq,
            key,
            size,
            terms: item.terms,
            created: tx.now,
            round: item.round,
            attempts: 0,
            seen,
            is_seen_stored,
            origin,
            sender: call.envelope.sender.clone(),
            priority: call.envelope.priority,
            trace_id: call.envelope.trace.trace_id,
            is_reply: call.envelope.correlation_id.is_some(),
            handling,
            cached: Some(item.message).filter(|message| message.len() <= MAX_CACHED_MESSAGE),
            last_attempt: None,
        };
        let worker = self.worker.clone();
        tx.after_commit(move || {
            debug!(message_id = message.key.id, sender = message.key.sender, "stored in the inbox");
            worker.start(message, Some(sink));
        });
        Ok(())
    }

    /// Starts the messages that an earlier process left without an outcome.
    pub fn recover(&self, tx: &mut Tx) -> SqlResult<()> {
        let unfinished = table::unfinished(tx, &self.services.config.load().agent)?;
        let (pending, worker) = (self.pending.clone(), self.worker.clone());
        tx.after_commit(move || {
            // If a failing disk has delayed recovery, some have arrived since the start and have a task already.
            for message in unfinished.into_iter().filter(|message| !pending.contains(message.seq)) {
                debug!(message_id = message.key.id, attempts = message.attempts, "recovered from the inbox");
                worker.start(message, None);
            }
        });
        Ok(())
    }

    /// A broker has the reply in this row, so the inbox may drop its copy when the store needs space.
    pub fn mark_reply_published(&self, reply: Confirmation) {
        self.published_replies.lock().push(reply);
    }

    /// The replica of `to` that sent the request which `call` replies to. This is remembered across restarts.
    pub async fn origin_of_request(&self, to: &Agent, call: &Call) -> Option<InstanceId> {
        let request = call.envelope.correlation_id.as_ref()?;
        if let Some(known) = self.services.context.requests.find(to, request.encoded()) {
            return Some(known);
        }
        let (id, sender) = (request.decode().into_owned(), to.name().to_owned());
        self.services.store.run(move |tx| table::origin(tx, &id, &sender)).await.ok()?
    }

    /// To be run for as long as the agent waits in a long poll. `find_awaited` says what it waits for.
    pub async fn break_deadlock<F: Future<Output = Option<AwaitedMessage>>>(
        &self,
        find_awaited: impl Fn() -> F,
    ) -> Infallible {
        let breaker =
            DeadlockBreaker { services: &self.services, slots: &self.slots, pending: &self.pending };
        breaker.run(find_awaited).await
    }

    /// The messages with `id`, for an operator.
    pub async fn history(&self, id: &str) -> Result<Vec<InboxRecord>> {
        let id = id.to_owned();
        self.services.store.run(move |tx| history::find(tx, &id)).await
    }

    /// The number of messages that have no outcome yet.
    pub fn backlog(&self) -> usize {
        self.pending.len()
    }

    pub fn drain_guard(&self) -> DrainGuard {
        self.worker.tasks.token()
    }

    pub async fn wait_for_attempts(&self) {
        self.worker.tasks.close();
        self.worker.tasks.wait().await;
    }

    /// Deletes up to `limit` finished messages whose retention has passed. Returns how many.
    pub fn delete_expired(&self, tx: &mut Tx, limit: usize) -> SqlResult<usize> {
        table::delete_expired(tx, limit)
    }

    /// Copies the finished messages of a stopped replica's store. Their senders resend the unfinished ones.
    pub fn adopt(&self, tx: &mut Tx, orphan: &OrphanStore, clock_shift: i64) -> SqlResult<()> {
        table::copy_finished(tx, orphan, clock_shift)
    }
}
