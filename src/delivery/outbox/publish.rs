//! Hands the messages whose route names a broker to a `BrokerPublisher`, and records the broker's confirmations and
//! the replies that come back through it.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use prost::Message as _;
use rusqlite::params;
use tracing::debug;

use super::claims;
use super::entry::{self, QueueEntry, Requeue};
use super::queue::{BROKER_QUEUE_PREFIX, QueuePermit, RecipientQueue};
use super::row::OutboxRow;
use super::state::{MessageState, sql};
use super::table::OutboxTable;
use crate::config::Config;
use crate::context::InstanceId;
use crate::delivery::attempt_report::AttemptReport;
use crate::delivery::memory::MemoryBudget;
use crate::delivery::message::{Outcome, action_of};
use crate::delivery::services::Services;
use crate::delivery::time::millis;
use crate::delivery::wire::DeliveryTerms;
use crate::envelope::{Agent, Recipient};
use crate::error::{Class, Delivered, Result};
use crate::store::{AccountTotals, SqlResult, Tx};
use crate::transport::Call;

/// What the outbox needs of the brokers. Each `broker` is a name under the config key `brokers`.
pub trait BrokerPublisher: Send + Sync {
    /// Refuses a call with a buffered body that could never be published, before it is stored.
    fn check<'a>(&'a self, config: &'a Config, broker: &'a str, call: &'a Call) -> BoxFuture<'a, Result<()>>;

    fn connect<'a>(&'a self, broker: &'a str) -> BoxFuture<'a, Result<()>>;

    /// Ready once the broker has confirmed that it keeps the message.
    fn publish<'a>(
        &'a self,
        config: &'a Config,
        broker: &'a str,
        publication: Publication<'a>,
    ) -> BoxFuture<'a, Result<()>>;
}

/// A message of the outbox that is to be published.
pub struct Publication<'a> {
    /// An encoded `StoredMessage`.
    pub message: Bytes,
    pub action: &'a str,
    pub terms: DeliveryTerms,
    /// A copy of it may have been published or may have run before.
    pub redelivered: bool,
    /// Set if a reply is expected, which is to repeat this tag. It is `SEQ.ROUND`: the row and its round.
    pub reply_tag: Option<String>,
}

/// An authenticated reply that came through a broker.
pub struct BrokerReply {
    pub request_id: String,
    /// The URI of the agent that replies, without its version.
    pub sender: String,
    /// The request's `Publication::reply_tag`. A plain client may leave it out.
    pub tag: Option<String>,
    pub kind: ReplyKind,
    /// The adopted store to whose address it came. Its tag then names a row of that store.
    pub origin: Option<InstanceId>,
    /// An encoded `Outcome`.
    pub outcome: Bytes,
}

#[derive(Clone, Copy)]
pub enum ReplyKind {
    Outcome,
    /// The report of an attempt that is to be retried.
    Retried,
    /// This store asks whether it may run the message.
    Claim(InstanceId),
    /// This store has not run the message, and never will in this round. The outcome applies if another may have.
    Unclaimed(InstanceId),
}

/// The broker that a call goes through, if any.
pub fn broker_for<'a>(config: &'a Config, call: &Call) -> Option<&'a str> {
    match &call.envelope.recipient {
        _ if config.brokers.is_empty() => None,
        Recipient::Topic(topic) => config.topics.get(topic).and_then(|policy| policy.transport.as_deref()),
        Recipient::Agent(to) => broker_of_route(config, to, &action_of(call)),
    }
}

fn broker_of_route<'a>(config: &'a Config, to: &Agent, action: &str) -> Option<&'a str> {
    let route = config.outbound.get(to);
    route.actions.get(action).unwrap_or(route).transport.as_deref()
}

enum PublishResult {
    Confirmed,
    Requeue(Requeue, AttemptReport),
    Finished(Outcome),
}

pub struct BrokerSender {
    services: Arc<Services>,
    table: Arc<OutboxTable>,
    publisher: Arc<dyn BrokerPublisher>,
    memory: MemoryBudget,
}

impl BrokerSender {
    pub fn new(
        services: &Arc<Services>,
        table: &Arc<OutboxTable>,
        publisher: &Arc<dyn BrokerPublisher>,
        memory: MemoryBudget,
    ) -> Arc<Self> {
        Arc::new(Self {
            services: services.clone(),
            table: table.clone(),
            publisher: publisher.clone(),
            memory,
        })
    }

    /// Removes the entries that go to a broker from `entries`, and starts to publish them. Fails if the queue should
    /// back off, and then the messages for that broker stay ready.
    pub async fn extract_and_publish(
        self: &Arc<Self>,
        config: &Arc<Config>,
        queue: &Arc<RecipientQueue>,
        entries: &mut Vec<QueueEntry>,
    ) -> Result<()> {
        let broker_of = |entry: &QueueEntry| match &queue.to {
            // A subscriber's own copy of an event. It reads a topic from a broker only if the topic names one.
            Some(_) if entry.is_event => None,
            Some(to) => broker_of_route(config, to, &entry.action),
            None => queue.name.strip_prefix(BROKER_QUEUE_PREFIX),
        };
        let mut result = Ok(());
        while let Some(broker) = entries.iter().find_map(broker_of) {
            let extracted = entries.extract_if(.., |entry| broker_of(entry) == Some(broker)).collect();
            result = result.and(self.publish_all(config, queue, broker, extracted).await);
        }
        result
    }

    async fn publish_all(
        self: &Arc<Self>,
        config: &Arc<Config>,
        queue: &Arc<RecipientQueue>,
        broker: &str,
        mut entries: Vec<QueueEntry>,
    ) -> Result<()> {
        let mut finished = Vec::new();
        entries.retain(|entry| {
            // A message that the broker may have cannot be cancelled. It must expire here, as a broker would not do that.
            let QueueEntry { resent, redelivered, cancel, .. } = *entry;
            let unpinned = QueueEntry {
                resent: false,
                redelivered: redelivered || resent,
                cancel: cancel && !resent,
                ..entry.clone()
            };
            let outcome = unpinned.outcome_without_sending(config, queue, self.services.store.now());
            outcome.map(|outcome| finished.push((entry.clone(), PublishResult::Finished(outcome)))).is_none()
        });
        self.record(finished).await;
        if entries.is_empty() {
            return Ok(());
        }
        // Before they are taken, so that none is marked as resent because the broker is unreachable.
        if let Err(error) = self.publisher.connect(broker).await {
            self.table.attempts.count_unsent(&self.services.store, entries[0].seq, &error).await;
            return Err(error);
        }

        let permit = QueuePermit::in_window(queue, entries.len());
        let memory = self.memory.reserve(entries.iter().map(|entry| entry.size).sum()).await;
        let taken = self.services.store.run(move |tx| entry::take(tx, entries, None));
        let (sender, config, broker) = (self.clone(), config.clone(), broker.to_owned());
        tokio::spawn(async move {
            let queue = &*permit.queue;
            let taken = match taken.await {
                Ok(taken) => taken,
                Err(error) => return queue.record_failure(error),
            };
            let sends = taken.iter().map(|(entry, message)| {
                debug!(message_id = entry.id, peer = queue.name, broker, "publishing to a broker");
                let publication = Publication {
                    message: message.clone(),
                    action: &entry.action,
                    terms: entry.terms(&config, queue, sender.services.store.now()),
                    redelivered: entry.resent || entry.redelivered,
                    reply_tag: queue.to.is_some().then(|| format!("{}.{}", entry.seq, entry.round)),
                };
                sender.publisher.publish(&config, &broker, publication)
            });
            let results = join_all(sends).await;
            let results =
                taken.into_iter().zip(results).map(|((entry, _), result)| classify(queue, entry, result));
            let results = results.collect();
            drop(memory);
            sender.record(results).await;
            drop(permit);
        });
        Ok(())
    }

    async fn record(self: &Arc<Self>, results: Vec<(QueueEntry, PublishResult)>) {
        if results.is_empty() {
            return;
        }
        let (sender, results) = (self.clone(), Arc::new(results));
        let record = move |tx: &mut Tx| {
            results.iter().try_for_each(|(entry, result)| match result {
                PublishResult::Confirmed => mark_published(&sender.table, tx, entry.seq, entry.round),
                PublishResult::Requeue(reason, failure) => {
                    sender.table.attempts.count_retried(tx, entry.seq, failure)?;
                    entry::requeue(tx, entry, *reason)
                }
                PublishResult::Finished(outcome) => {
                    sender.table.finish(tx, entry.seq, entry.round, &outcome.encode_to_vec().into())
                }
            })
        };
        self.services.store.run_until_committed(record).await;
    }
}

/// The broker has the message, and keeps its order from here on. But a task can come back unclaimed, so its session
/// waits for its end. An event is complete, as it gets no reply.
fn mark_published(table: &Arc<OutboxTable>, tx: &mut Tx, seq: i64, round: u32) -> SqlResult<()> {
    let select = sql!(
        "SELECT id, lane, created, recipient GLOB 'topic:*', session, cancel FROM outbox
         WHERE seq = ? AND round = ? AND state IN ({Ready}, {InFlight})"
    );
    let row: Option<(String, String, i64, bool, Option<String>, bool)> =
        tx.query_row(select, params![seq, round], |row| row.try_into())?;
    // Without a row, a reply has arrived before the confirmation.
    let Some((id, queue, created, is_event, session, is_cancelled)) = row else { return Ok(()) };
    if is_event {
        return table.close(tx, seq, MessageState::Completed, None);
    } else if is_cancelled && claims::close_if_cancelled(table, tx, seq)? {
        return Ok(());
    }
    let policy = &table.config.load().delivery;
    let due = created + millis(policy.max_age.0 + policy.failover.0);
    tx.execute(
        sql!("UPDATE outbox SET state = {Published}, acked = 1, forget = ? WHERE seq = ?"),
        [due, seq],
    )?;
    tx.add_to_totals(&queue, AccountTotals { unfinished: -1, ..AccountTotals::default() });
    let notified = table.clone();
    tx.after_commit(move || notified.polls.notify(&id));
    session.map_or(Ok(()), |session| table.release_next(tx, &session))
}

fn classify(queue: &RecipientQueue, entry: QueueEntry, result: Result<()>) -> (QueueEntry, PublishResult) {
    let Err(error) = result else {
        debug!(message_id = entry.id, "confirmed by the broker");
        queue.record_success();
        return (entry, PublishResult::Confirmed);
    };
    debug!(message_id = entry.id, error = error.code.as_str(), "publishing failed");
    let result = if error.code.class() == Class::Business {
        PublishResult::Finished(entry.dead_letter(error))
    } else {
        let was_never_sent = error.delivered == Delivered::No && !entry.resent;
        let failure = AttemptReport::from_error(&error);
        queue.record_failure(error);
        PublishResult::Requeue(if was_never_sent { Requeue::Refused } else { Requeue::Pinned }, failure)
    };
    (entry, result)
}

/// `check` gets the request's queue and action, and may refuse the reply. Returns whether a claim is granted.
pub fn record_reply(
    table: &Arc<OutboxTable>,
    tx: &mut Tx,
    reply: &BrokerReply,
    check: impl FnOnce(&str, &str) -> Result<()>,
) -> SqlResult<Result<bool>> {
    let select = sql!(
        "SELECT seq, round, lane, action FROM outbox WHERE id = ?1 AND (lane = ?2 OR lane GLOB ?2 || '/*')
         AND (state = {Published} OR {UNFINISHED} AND resent) AND iif(?4 IS NULL,
             ?3 IS NULL OR seq || '.' || round = ?3,
             ?3 = (SELECT origin_seq || '.' || round FROM adopted_grants
                   WHERE seq = outbox.seq AND round = outbox.round AND origin = ?4))
         ORDER BY seq"
    );
    let origin = reply.origin.map(|store| store.0 as i64);
    let request: Option<(i64, u32, String, String)> =
        tx.query_row(select, params![reply.request_id, reply.sender, reply.tag, origin], |row| {
            row.try_into()
        })?;
    let Some((seq, round, queue, action)) = request else {
        debug!(message_id = reply.request_id, "ignored a reply from a broker that answers no open message");
        return Ok(Ok(false));
    };
    if let Err(refused) = check(&queue, &action) {
        return Ok(Err(refused));
    }
    match reply.kind {
        ReplyKind::Claim(_) if claims::close_if_cancelled(table, tx, seq)? => {}
        // Whatever becomes of its confirmation, the broker has it. To publish it again would lose the grant.
        ReplyKind::Claim(store) if claims::grant(table, tx, seq, store)? => {
            return mark_published(table, tx, seq, round).map(|()| Ok(true));
        }
        ReplyKind::Claim(_) => {}
        ReplyKind::Unclaimed(store) if claims::record_unclaimed(table, tx, seq, store)? => {}
        ReplyKind::Outcome | ReplyKind::Unclaimed(_) => table.finish(tx, seq, round, &reply.outcome)?,
        ReplyKind::Retried => {
            if let Some(row) = OutboxRow::read(tx, seq)? {
                table.attempts.count_last(tx, &row, &Outcome::read(reply.outcome.clone()))?;
            }
        }
    }
    Ok(Ok(false))
}

pub fn has_published(tx: &Tx) -> SqlResult<bool> {
    // The first condition is that of the index `outbox_awaiting_reply`.
    let select = sql!(
        "SELECT 1 FROM outbox WHERE (state = {Accepted} OR state = {Published}) AND +state = {Published}"
    );
    Ok(tx.query_row(select, [], |_| Ok(()))?.is_some())
}
