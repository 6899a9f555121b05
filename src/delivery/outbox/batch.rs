//! Sends one batch to one inbox, and records the events that come back about each message.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use prost::Message as _;
use tokio::time::Instant;
use tracing::debug;

use super::confirmations::PendingConfirmations;
use super::entry::{self, QueueEntry, Requeue};
use super::queue::{QueuePermit, RecipientQueue};
use super::sealing::seal_items;
use super::table::OutboxTable;
use crate::config::{Config, Fault};
use crate::context::InstanceId;
use crate::delivery::attempt_report::AttemptReport;
use crate::delivery::inbox::Inbox;
use crate::delivery::memory::MemoryBudget;
use crate::delivery::message::StoredMessage;
use crate::delivery::services::Services;
use crate::delivery::time::millis;
use crate::delivery::wire::{self, Batch, BatchEvent, BatchItem, Confirmation, EventReader};
use crate::error::{Class, Code, Delivered, Error, Result};
use crate::outbound::ResolvedPeer;
use crate::store::Tx;
use crate::transport::Body;

/// An acknowledgement only changes what a status shows, so it is recorded only if no outcome follows in this time.
const ACK_DELAY: Duration = Duration::from_millis(25);
const MIN_RENEWAL_INTERVAL: Duration = Duration::from_millis(100);

/// The inbox that a batch goes to.
#[derive(Clone)]
pub struct Destination {
    /// An instance goes by the id of its store.
    pub store_id: InstanceId,
    /// `None` for this sidecar's own inbox.
    pub peer: Option<ResolvedPeer>,
}

/// A change to the row of one message of a batch.
enum RowUpdate {
    Acknowledged,
    /// The encoded outcome, and its row in the inbox if it is stored there.
    Finished(Bytes, Option<i64>),
    /// An attempt has failed, and the inbox will make another.
    Retried(Box<AttemptReport>),
    /// With the failure, unless the inbox has reported that already.
    Requeue(Requeue, Option<Box<AttemptReport>>),
}

pub struct BatchSender {
    services: Arc<Services>,
    table: Arc<OutboxTable>,
    inbox: Arc<Inbox>,
    memory: MemoryBudget,
    confirmations: PendingConfirmations,
}

impl BatchSender {
    pub fn new(
        services: &Arc<Services>,
        table: &Arc<OutboxTable>,
        inbox: &Arc<Inbox>,
        memory: MemoryBudget,
    ) -> Arc<Self> {
        Arc::new(Self {
            services: services.clone(),
            table: table.clone(),
            inbox: inbox.clone(),
            memory,
            confirmations: PendingConfirmations::default(),
        })
    }

    /// Pins the messages to the destination's store on disk, before anything is sent. Returns once that write is
    /// queued, and a task does the rest.
    pub async fn send(
        self: &Arc<Self>,
        queue: &Arc<RecipientQueue>,
        destination: Destination,
        entries: Vec<QueueEntry>,
        fault: Option<Fault>,
    ) {
        let (permit, store_id) = (QueuePermit::in_window(queue, entries.len()), destination.store_id);
        let memory = self.memory.reserve(entries.iter().map(|entry| entry.size).sum()).await;
        let taken = self.services.store.run(move |tx| entry::take(tx, entries, Some(store_id)));
        let sender = self.clone();
        tokio::spawn(async move {
            let (config, taken) = match taken.await {
                Ok(taken) => (sender.services.config.load_full(), taken),
                Err(error) => return permit.queue.record_failure(error),
            };
            let (max_event, failover) =
                (config.limits.held_body.0 + wire::MAX_BYTES, config.delivery.failover.0);
            let head = Batch {
                store: store_id.0,
                origin: sender.services.store.id.0,
                max_event: max_event as u64,
                token: rand::random(),
                ..Batch::default()
            };
            let (entries, items): (Vec<_>, Vec<_>) = taken
                .into_iter()
                .map(|(entry, message)| {
                    let item = sender.item(&config, &permit.queue, &entry, message, fault.as_ref());
                    let (peer, resent) = (&permit.queue.name, entry.resent);
                    debug!(message_id = entry.id, peer, %store_id, resent, "sending to an instance");
                    (entry, item)
                })
                .unzip();
            let peer = destination.peer.as_ref();
            let hop = permit.queue.to.as_ref().zip(peer);
            let response = match seal_items(&sender.services.outbound, &config, hop, &entries, items) {
                Ok(items) => {
                    let confirmations = sender.confirmations.take(store_id);
                    let batch = Batch { items, confirmations: confirmations.clone(), ..head.clone() };
                    let response = sender.post(peer, batch, fault).await;
                    response.inspect_err(|_| sender.confirmations.add(store_id, confirmations))
                }
                Err(error) => Err(error),
            };
            drop((memory, config));
            let events = response.map(|body| EventReader::new(body, max_event));
            tokio::select! {
                biased;
                () = sender.handle_response(permit, store_id, entries, events) => {}
                () = sender.keep_renewing(peer, head, failover) => {}
            }
        });
    }

    /// Also records an injected `fault` in the telemetry.
    fn item(
        &self,
        config: &Config,
        queue: &RecipientQueue,
        entry: &QueueEntry,
        message: Bytes,
        fault: Option<&Fault>,
    ) -> BatchItem {
        if let Some(fault) = fault
            && let Ok(call) = StoredMessage::read_call(message.clone())
        {
            self.services.outbound.record_fault(fault, &call);
        }
        let QueueEntry { round, resent, redelivered, cancel, .. } = *entry;
        let terms = entry.terms(config, queue, self.services.store.now());
        BatchItem { message, terms, round, resent, redelivered, cancel }
    }

    async fn post(&self, peer: Option<&ResolvedPeer>, batch: Batch, fault: Option<Fault>) -> Result<Body> {
        let Services { outbound, config, .. } = &*self.services;
        match peer {
            Some(peer) => {
                outbound.send_control(peer, wire::BATCH_CONTROL, batch.encode_to_vec().into(), fault).await
            }
            None => Ok(self.inbox.receive_batch(&config.load_full(), None, batch).await),
        }
    }

    /// Keeps telling the inbox that the batch's messages have gone nowhere else. Otherwise it would have to mark as
    /// redelivered those that wait longer than `failover` for a slow agent.
    async fn keep_renewing(&self, peer: Option<&ResolvedPeer>, head: Batch, failover: Duration) {
        loop {
            tokio::time::sleep((failover / 4).max(MIN_RENEWAL_INTERVAL)).await;
            let renewal = Batch { renew_ms: millis(failover) as u64, ..head.clone() };
            let _ = Box::pin(self.post(peer, renewal, None)).await;
        }
    }

    /// Returns once each message is finished or requeued.
    async fn handle_response(
        self: &Arc<Self>,
        mut permit: QueuePermit,
        store_id: InstanceId,
        entries: Vec<QueueEntry>,
        events: Result<EventReader>,
    ) {
        // By index in the batch. An entry is taken out when its message is finished or requeued.
        let mut open: Vec<_> = entries.into_iter().map(Some).collect();
        let error = match events {
            Ok(events) => match self.read_events(&mut permit, store_id, &mut open, events).await {
                Ok(()) => return,
                Err(error) => error.with_code(Code::Unreachable).delivered(Delivered::Maybe),
            },
            Err(error) => error,
        };
        let failed = |entry| (update_for_error(&permit.queue, &entry, &error, false), entry);
        self.record(store_id, open.into_iter().flatten().map(failed).collect()).await;
    }

    async fn read_events(
        self: &Arc<Self>,
        permit: &mut QueuePermit,
        store_id: InstanceId,
        open: &mut [Option<QueueEntry>],
        mut events: EventReader,
    ) -> Result<()> {
        let (mut stored, mut ack_due) = (vec![false; open.len()], None);
        while open.iter().any(Option::is_some) {
            let arrived = match ack_due {
                Some(due) => tokio::time::timeout_at(due, events.next()).await.unwrap_or(Ok(Vec::new())),
                None => events.next().await,
            };
            let (mut updates, mut no_longer_open) = (Vec::new(), 0);
            for event in arrived.iter().flatten() {
                let index = event.index as usize;
                let Some(slot) = open.get_mut(index) else { continue };
                if let Some(update) = &event.update {
                    if let (Some(entry), Some(tasks)) = (slot, self.table.task_owner.get()) {
                        tasks.updated(&entry.id, update);
                    }
                    continue;
                }
                if let Some(attempt) = &event.retried {
                    updates.extend(slot.clone().map(|entry| (RowUpdate::Retried(attempt.clone()), entry)));
                    continue;
                }
                match slot
                    .as_ref()
                    .and_then(|entry| update_for_event(&permit.queue, entry, event, stored[index]))
                {
                    Some(update) => {
                        updates.extend(slot.take().map(|entry| (update, entry)));
                        no_longer_open += 1;
                    }
                    None => {
                        stored[index] = true;
                        ack_due.get_or_insert_with(|| Instant::now() + ACK_DELAY);
                        permit.queue.record_success();
                    }
                }
            }
            if ack_due.take_if(|due| *due <= Instant::now() || arrived.is_err()).is_some() {
                let acked =
                    open.iter().zip(&stored).filter_map(|(entry, stored)| entry.clone().filter(|_| *stored));
                updates.extend(acked.map(|entry| (RowUpdate::Acknowledged, entry)));
            }
            if !updates.is_empty() {
                self.record(store_id, updates).await;
                permit.release(no_longer_open);
            }
            arrived?;
        }
        Ok(())
    }

    async fn record(self: &Arc<Self>, store_id: InstanceId, updates: Vec<(RowUpdate, QueueEntry)>) {
        let confirmations = updates.iter().filter_map(|(update, entry)| match update {
            RowUpdate::Finished(_, Some(row)) => Some(Confirmation { row: *row, id: entry.id.clone() }),
            _ => None,
        });
        let confirmations: Vec<_> = confirmations.collect();
        let (sender, updates) = (self.clone(), Arc::new(updates));
        let record = move |tx: &mut Tx| {
            // Before the effects that wake the queue, so that the session's next message carries these.
            if !confirmations.is_empty() {
                let sender = sender.clone();
                tx.after_commit(move || sender.confirmations.add(store_id, confirmations));
            }
            updates.iter().try_for_each(|(update, entry)| match update {
                RowUpdate::Acknowledged => entry::mark_acknowledged(tx, entry),
                RowUpdate::Finished(outcome, _) => sender.table.finish(tx, entry.seq, entry.round, outcome),
                RowUpdate::Retried(attempt) => sender.table.attempts.count_retried(tx, entry.seq, attempt),
                RowUpdate::Requeue(reason, failure) => {
                    failure.iter().try_for_each(|failure| {
                        sender.table.attempts.count_retried(tx, entry.seq, failure)
                    })?;
                    entry::requeue(tx, entry, *reason)
                }
            })
        };
        self.services.store.run_until_committed(record).await;
    }
}

/// Returns `None` for an acknowledgement, which leaves the message open.
fn update_for_event(
    queue: &RecipientQueue,
    entry: &QueueEntry,
    event: &BatchEvent,
    was_stored: bool,
) -> Option<RowUpdate> {
    match (&event.outcome, event.error()) {
        (Some(outcome), _) => Some(RowUpdate::Finished(outcome.clone(), Some(event.row))),
        (None, Some(error)) => Some(update_for_error(queue, entry, &error, was_stored)),
        (None, None) => {
            debug!(message_id = entry.id, "acknowledged by the recipient's inbox");
            None
        }
    }
}

/// An error that is the message's fault makes it a dead letter. After any other, the queue backs off and retries.
fn update_for_error(
    queue: &RecipientQueue,
    entry: &QueueEntry,
    error: &Error,
    was_stored: bool,
) -> RowUpdate {
    debug!(message_id = entry.id, error = error.code.as_str(), "sending failed");
    if error.code.class() == Class::Business {
        return RowUpdate::Finished(entry.dead_letter(error.clone()).encode_to_vec().into(), None);
    }
    queue.record_failure(error.clone());
    let reason = match error.delivered {
        // An inbox that returns a message which it had stored knows that it never ran, even if it was sent before.
        Delivered::No if was_stored => Requeue::Returned,
        Delivered::No if !entry.resent => Requeue::Refused,
        _ => Requeue::Pinned,
    };
    let is_reported = matches!(reason, Requeue::Returned);
    RowUpdate::Requeue(reason, (!is_reported).then(|| AttemptReport::from_error(error).into()))
}
