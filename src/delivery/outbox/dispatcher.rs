//! Runs a task for each queue, which decides what happens to each ready message: it is sent to an instance, handed to
//! a broker, parked until its instance is reachable, or finished without being sent.

use std::sync::Arc;

use foldhash::HashMap;
use prost::Message as _;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::batch::{BatchSender, Destination};
use super::entry::{self, QueueEntry, Requeue};
use super::new_message::session_of;
use super::publish::{BrokerPublisher, BrokerSender};
use super::queue::{QueuePermit, RecipientQueue};
use super::table::OutboxTable;
use crate::config::{Config, Fault};
use crate::context::InstanceId;
use crate::delivery::inbox::Inbox;
use crate::delivery::memory::MemoryBudget;
use crate::delivery::message::Outcome;
use crate::delivery::services::Services;
use crate::delivery::time::{millis, transport_backoff};
use crate::delivery::wire::MAX_BYTES;
use crate::error::{Error, Result};
use crate::outbound::{PeerLookup, fault};
use crate::store::Tx;

/// What is to happen to the messages of one pass over a queue.
#[derive(Default)]
struct DispatchPlan {
    send: Vec<(Destination, Vec<QueueEntry>)>,
    park: HashMap<InstanceId, Vec<QueueEntry>>,
    finish: Vec<(QueueEntry, Outcome)>,
}

pub struct Dispatcher {
    services: Arc<Services>,
    table: Arc<OutboxTable>,
    batches: Arc<BatchSender>,
    brokers: Arc<BrokerSender>,
}

impl Dispatcher {
    pub fn new(
        services: &Arc<Services>,
        table: &Arc<OutboxTable>,
        inbox: &Arc<Inbox>,
        publisher: &Arc<dyn BrokerPublisher>,
    ) -> Arc<Self> {
        let memory = MemoryBudget::new(services.config.load().limits.held_total.0);
        Arc::new(Self {
            services: services.clone(),
            table: table.clone(),
            batches: BatchSender::new(services, table, inbox, memory.clone()),
            brokers: BrokerSender::new(services, table, publisher, memory),
        })
    }

    pub async fn run(
        self: Arc<Self>,
        mut new_queues: mpsc::UnboundedReceiver<Arc<RecipientQueue>>,
        recovered: CancellationToken,
    ) {
        // Recovery makes every message in flight ready, so it must not find any that this process has sent.
        recovered.cancelled().await;
        while let Some(queue) = new_queues.recv().await {
            tokio::spawn(self.clone().run_queue(queue));
        }
    }

    async fn run_queue(self: Arc<Self>, queue: Arc<RecipientQueue>) {
        loop {
            queue.wait_for_backoff().await;
            match self.dispatch_ready(&queue).await {
                Ok(true) => {}
                Ok(false) => {
                    if !self.table.queues.wait_for_work(&queue).await {
                        return;
                    }
                }
                Err(error) => queue.record_failure(error),
            }
        }
    }

    /// Dispatches the next ready messages. Returns whether there may be more, or fails if the queue should back off.
    async fn dispatch_ready(self: &Arc<Self>, queue: &Arc<RecipientQueue>) -> Result<bool> {
        let (capacity, lowest) = queue.capacity();
        if capacity == 0 {
            return Ok(false);
        }
        let (awaiting, name) = (self.table.awaiting.clone(), queue.name.clone());
        let read = move |tx: &mut Tx| {
            let entries = entry::ready(tx, &name, lowest, capacity)?;
            let ids: Vec<_> = entries.iter().map(|entry| (entry.id.clone(), entry.seq)).collect();
            tx.after_commit(move || ids.iter().for_each(|(id, seq)| awaiting.insert(&name, id, *seq)));
            Ok(entries)
        };
        let entries = self.services.store.run(read).await?;
        let is_full = entries.len() == capacity;
        Ok(self.dispatch(queue, entries).await? || is_full)
    }

    /// Returns whether some messages were left for the next pass, or fails if the queue should back off first.
    async fn dispatch(
        self: &Arc<Self>,
        queue: &Arc<RecipientQueue>,
        mut entries: Vec<QueueEntry>,
    ) -> Result<bool> {
        let (config, store) = (self.services.config.load_full(), &self.services.store);
        let published = self.brokers.extract_and_publish(&config, queue, &mut entries).await;
        let (plan, unroutable) = self.plan(&config, queue, entries).await;
        let has_finished_some = !plan.finish.is_empty();
        if has_finished_some {
            let table = self.table.clone();
            let finish = move |tx: &mut Tx| {
                plan.finish.iter().try_for_each(|(entry, outcome)| {
                    table.finish(tx, entry.seq, entry.round, &outcome.encode_to_vec().into())
                })
            };
            store.run(finish).await?;
        }
        for (instance, entries) in plan.park {
            let permit = QueuePermit::parked(queue, entries.len());
            let parked = store
                .run(move |tx| entries.iter().try_for_each(|entry| entry::park(tx, entry)).map(|()| entries));
            tokio::spawn(self.clone().wait_for_instance(permit, instance, parked.await?));
        }
        for (destination, mut entries) in plan.send {
            for (entry, fault) in extract_faulted(&config, queue, &mut entries) {
                self.batches.send(queue, destination.clone(), vec![entry], Some(fault)).await;
            }
            while !entries.is_empty() {
                let rest = entries.split_off(batch_length(&entries));
                self.batches.send(queue, destination.clone(), entries, None).await;
                entries = rest;
            }
        }
        match unroutable.or(published.err()) {
            Some(error) if !has_finished_some => Err(error),
            error => Ok(error.is_some()),
        }
    }

    /// Also returns the error if no instance could be chosen for some messages, which stay ready.
    async fn plan(
        &self,
        config: &Config,
        queue: &RecipientQueue,
        entries: Vec<QueueEntry>,
    ) -> (DispatchPlan, Option<Error>) {
        let (mut plan, mut unroutable, own) = (DispatchPlan::default(), None::<Error>, &self.services.store);
        let resolver = match &queue.to {
            Some(to) if !entries.is_empty() => Some(self.services.outbound.resolver(config, to).await),
            _ => None,
        };
        for entry in entries {
            if let Some(outcome) = entry.outcome_without_sending(config, queue, own.now()) {
                plan.finish.push((entry, outcome));
                continue;
            }
            let peer = match (&resolver, entry.store) {
                (None, _) => None,
                (Some(_), Some(store)) if plan.park.contains_key(&store) => {
                    plan.park.entry(store).or_default().push(entry);
                    continue;
                }
                (Some(resolver), Some(store)) => match resolver.find(store).await {
                    PeerLookup::Found(peer) => Some(peer),
                    PeerLookup::Unreachable | PeerLookup::Replaced => {
                        plan.park.entry(store).or_default().push(entry);
                        continue;
                    }
                },
                (Some(_), None) if unroutable.is_some() => continue,
                (Some(resolver), None) => {
                    match resolver.choose(entry.session.as_deref().map(session_of), &entry.id).await {
                        Ok(peer) => Some(peer),
                        Err(error) => {
                            self.table.attempts.count_unsent(own, entry.seq, &error).await;
                            unroutable = Some(error);
                            continue;
                        }
                    }
                }
            };
            let store = peer.as_ref().map_or(own.id, |peer| peer.id);
            match plan.send.iter_mut().find(|(destination, _)| destination.store_id == store) {
                Some((_, entries)) => entries.push(entry),
                None => plan.send.push((Destination { store_id: store, peer }, vec![entry])),
            }
        }
        (plan, unroutable)
    }

    /// Keeps messages that are pinned to `store` parked until it is reachable again, or until they may fail over.
    async fn wait_for_instance(
        self: Arc<Self>,
        permit: QueuePermit,
        store: InstanceId,
        entries: Vec<QueueEntry>,
    ) {
        let (since, Some(to)) = (Instant::now(), &permit.queue.to) else { return };
        for entry in &entries {
            tracing::debug!(message_id = entry.id, store_id = %store, "waiting for the instance that it is pinned to");
        }
        let oldest = entries.iter().map(|entry| entry.created).min().unwrap_or_default();
        let mut failures = 0;
        let is_back = loop {
            let config = self.services.config.load_full();
            let policy = &config.delivery;
            match self.services.outbound.resolver(&config, to).await.find(store).await {
                PeerLookup::Found(_) => break true,
                PeerLookup::Replaced => break false,
                // A message that was sent waits this long even past `max_age`. Otherwise the next one of its session
                // could overtake it at a store that comes back.
                PeerLookup::Unreachable if since.elapsed() >= policy.failover.0 => break false,
                PeerLookup::Unreachable
                    if self.services.store.now() - oldest >= millis(policy.max_age.0)
                        && !entries.iter().any(|entry| entry.resent) =>
                {
                    break false;
                }
                PeerLookup::Unreachable => failures += 1,
            }
            tokio::time::sleep(transport_backoff(failures)).await;
        };
        if !is_back {
            let (peer, messages) = (&permit.queue.name, entries.len());
            tracing::warn!(peer, %store, messages, "failover: a store is gone, and its messages go elsewhere");
        }
        let reason = if is_back { Requeue::Pinned } else { Requeue::FailedOver };
        let requeue =
            move |tx: &mut Tx| entries.iter().try_for_each(|entry| entry::requeue(tx, entry, reason));
        self.services.store.run_until_committed(requeue).await;
    }
}

/// Removes the entries that a route's injected `fault` hits. Each is sent alone, so that the fault affects no other.
fn extract_faulted(
    config: &Config,
    queue: &RecipientQueue,
    entries: &mut Vec<QueueEntry>,
) -> Vec<(QueueEntry, Fault)> {
    let mut faulted = Vec::new();
    if let Some(route) = queue.to.as_ref().map(|to| config.outbound.get(to)) {
        entries.retain(|entry| {
            let fault = fault::sample(route.actions.get(&entry.action).unwrap_or(route));
            faulted.extend(fault.map(|fault| (entry.clone(), *fault)));
            fault.is_none()
        });
    }
    faulted
}

/// How many of `entries` fit in one batch.
fn batch_length(entries: &[QueueEntry]) -> usize {
    let mut bytes = 0;
    let is_too_many = |entry: &QueueEntry| {
        bytes += entry.size;
        bytes > MAX_BYTES
    };
    entries.iter().position(is_too_many).unwrap_or(entries.len()).max(1)
}
