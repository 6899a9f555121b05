//! The sending side of durable messages.
//!
//! `Outbox::submit` syncs a message to the table `outbox` (`table`), in the `queue` of its recipient. An event has a
//! row for each subscriber. The `dispatcher` chooses an instance for each ready message, and sends it in a `batch` or
//! hands it to a broker (`publish`). The outcome closes the row, which releases the next message of its session, and
//! inserts its `callback` as a new message.

mod adoption;
mod attempts;
mod awaiting;
mod batch;
mod callback;
mod claims;
mod confirmations;
mod dead_letters;
mod dispatcher;
mod entry;
mod expiry;
mod follow_up;
mod long_poll;
mod metrics;
mod new_message;
mod owned;
mod publish;
mod queue;
mod read_replies;
mod row;
mod sealing;
pub(super) mod state;
mod status;
mod table;
pub(super) mod tasks;
pub(super) mod waiting;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::Response;
use prost::Message as _;
use tokio::sync::{Notify, mpsc};

pub use self::adoption::open_messages_query;
use self::dead_letters::DeadLetters;
use self::dispatcher::Dispatcher;
pub use self::expiry::retention_queries;
use self::follow_up::FollowUps;
use self::new_message::NewMessage;
pub use self::owned::{DeliveryResult, MessageOwner, OWNED_PREFIX, OwnedOutcome, SendOptions, TagMapper};
pub use self::publish::{BrokerPublisher, BrokerReply, Publication, ReplyKind};
use self::queue::LOCAL_QUEUE;
pub use self::read_replies::reply_queries;
use self::state::MessageState;
pub use self::status::MessageRef;
use self::status::{CopyStatus, MessageStatus};
use self::table::OutboxTable;
use super::inbox::{self, Inbox, LocalOutbox};
use super::message::{Outcome, StoredMessage, redact_error};
use super::services::{Lifecycle, Services};
use super::time::{format_date, millis};
use super::topics;
use crate::config::Config;
use crate::context::InstanceId;
use crate::envelope::{Recipient, names, timestamp, unix_time};
use crate::error::{Code, Delivered, Error, Result};
use crate::future::boxed;
use crate::store::{AccountTotals, OrphanStore, SqlResult, Tx};
use crate::telemetry::Gauges;
use crate::transport::Call;

/// How long a caller waits for a broker's confirmation, if its sidecar has no persistent store.
const BROKER_CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a cancellation waits for the answer of a store that may have the message.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(2);

/// A message that is on disk.
pub struct Receipt {
    pub message: MessageRef,
    pub status: MessageStatus,
}

pub struct Outbox {
    pub dead_letters: DeadLetters,
    pub follow_ups: FollowUps,
    /// Notified when another store has been merged into this one.
    pub took_over: Notify,
    services: Arc<Services>,
    table: Arc<OutboxTable>,
    inbox: Arc<Inbox>,
    publisher: Arc<dyn BrokerPublisher>,
}

impl Outbox {
    /// Nothing is sent until `lifecycle.recovered`.
    pub fn start(
        services: &Arc<Services>,
        lifecycle: &Lifecycle,
        inbox: &Arc<Inbox>,
        publisher: Arc<dyn BrokerPublisher>,
    ) -> Arc<Self> {
        // Bounded by the number of recipients, as a queue is sent only when it is created.
        let (created, new_queues) = mpsc::unbounded_channel();
        let table = OutboxTable::new(services, created, lifecycle.stopped.clone());
        let dispatcher = Dispatcher::new(services, &table, inbox, &publisher);
        tokio::spawn(dispatcher.run(new_queues, lifecycle.recovered.clone()));
        let outbox = Arc::new(Self {
            dead_letters: DeadLetters::new(services, &table),
            follow_ups: FollowUps::new(services, &table),
            took_over: Notify::new(),
            services: services.clone(),
            table,
            inbox: inbox.clone(),
            publisher,
        });
        inbox.set_outbox(outbox.clone());
        outbox
    }

    /// Syncs a call of this sidecar's agent to the outbox.
    pub async fn submit(&self, config: &Config, call: &mut Call) -> Result<Receipt> {
        let (discovery, broker) = (&self.services.discovery, publish::broker_for(config, call));
        if broker.is_none() {
            check_store_is_persistent(config)?;
        }
        let mut new = self.new_message(config, call).await?;
        new.callback = callback::requested(discovery, config, call).await?;
        let reaches_no_one = new.queues.is_empty();
        let mut receipt = self.store_message(new).await?;
        if reaches_no_one && let Recipient::Topic(topic) = &call.envelope.recipient {
            receipt.status.warning = Some(topics::warn_of_no_subscribers(discovery, config, topic).await);
        }
        if broker.is_some() && config.state_volatile {
            self.wait_for_broker(receipt).await
        } else {
            Ok(receipt)
        }
    }

    /// Checks a call of this sidecar's agent, and finds where it must go.
    async fn new_message(&self, config: &Config, call: &mut Call) -> Result<NewMessage> {
        let Services { outbound, context, .. } = &*self.services;
        let broker = publish::broker_for(config, call);
        self.prepare(call).await?;
        if let Some(broker) = broker {
            self.publisher.check(config, broker, call).await?;
        }
        let queues = self.queues_for(config, &call.envelope.recipient).await?;
        let mut new = NewMessage::new(call, &StoredMessage::for_outbox(config, call), queues);
        if let Recipient::Agent(to) = call.envelope.recipient.clone() {
            new.store = match self.inbox.origin_of_request(&to, call).await {
                None if broker.is_none() => boxed(|| outbound.replica_for(config, &to, call)).await,
                origin => origin,
            };
            if config.app.is_some() {
                context.sent.insert(&to, call.envelope.message_id.encoded());
            }
        }
        Ok(new)
    }

    /// Syncs an admitted call of a peer that has no sidecar, and so no outbox but this one.
    pub async fn submit_for_peer(&self, config: &Config, call: &mut Call) -> Result<Receipt> {
        check_store_is_persistent(config)?;
        self.prepare(call).await?;
        self.store_message(NewMessage::new(
            call,
            &StoredMessage::from_call(call),
            vec![LOCAL_QUEUE.to_owned()],
        ))
        .await
    }

    /// Buffers the call's body, and marks the call as durable.
    async fn prepare(&self, call: &mut Call) -> Result<()> {
        if call.head.is_grpc() || call.head.headers.contains_key(names::UPGRADE) {
            return Err(Code::InvalidRequest
                .because("gRPC and WebSocket need an open connection, so they cannot be durable"));
        }
        call.body = self.services.buffer.read_request(&mut call.body).await?.into();
        call.envelope.requires_ack = true;
        if !call.envelope.passthrough.iter().any(|(name, _)| name == names::TIMESTAMP) {
            call.envelope.passthrough.push((names::TIMESTAMP, timestamp()));
        }
        Ok(())
    }

    async fn store_message(&self, new: NewMessage) -> Result<Receipt> {
        let (table, key, queues) = (self.table.clone(), new.key.clone(), new.queues.clone());
        let submitted = self.services.store.run(move |tx| table.submit(tx, new)).await??;
        let exact = MessageRef { id: key.id.clone(), seq: Some(submitted.seq) };
        let is_event = key.recipient.starts_with("topic://");
        let status = match submitted.is_repeat || is_event && queues.is_empty() {
            true => self.status(&exact, Duration::ZERO).await.inspect(|status| self.mark_read(status))?,
            false => MessageStatus {
                subscribers: is_event.then_some(queues),
                message_id: key.id,
                recipient: key.recipient,
                action: key.action,
                created: format_date(millis(unix_time())),
                progress: CopyStatus { state: "sending", ..Default::default() },
                copies: Vec::new(),
                warning: None,
            },
        };
        Ok(Receipt {
            message: MessageRef { seq: exact.seq.filter(|_| submitted.shares_id), ..exact },
            status,
        })
    }

    /// Without a persistent store, a message is acknowledged only once its broker has it.
    async fn wait_for_broker(&self, Receipt { message, .. }: Receipt) -> Result<Receipt> {
        let read = || self.status(&message, Duration::ZERO);
        let is_sent = |status: &MessageStatus| status.progress.state != "sending";
        let status = self.long_poll(&message.id, BROKER_CONFIRMATION_TIMEOUT, read, is_sent).await?;
        let progress = status.copies.first().unwrap_or(&status.progress);
        let error = progress.error.clone().and_then(|error| serde_json::from_value::<Error>(error).ok());
        match (progress.state, error) {
            ("sending", error) => {
                let (why, key) = match error {
                    Some(error) => (format!(": {}", error.detail), "brokers"),
                    None if self.is_behind_another(message).await => {
                        (format!(": {}", waiting::BEHIND_ANOTHER), "state_volatile")
                    }
                    None => (String::new(), "brokers"),
                };
                let cause = format!(
                    "this sidecar has no persistent store, and no broker has confirmed the message{why}"
                );
                Err(Code::Unreachable.because(cause).key(key).delivered(Delivered::Maybe))
            }
            (_, Some(error)) if error.code == Code::TooLarge => Err(error),
            _ => Ok(Receipt { message, status }),
        }
    }

    async fn is_behind_another(&self, message: MessageRef) -> bool {
        let rows = self.services.store.run(move |tx| status::find(tx, &message, false)).await;
        rows.into_iter()
            .flatten()
            .flat_map(|rows| rows.copies)
            .any(|copy| copy.state == MessageState::Waiting)
    }

    /// The queues that a message for `recipient` goes to.
    pub async fn queues_for(&self, config: &Config, recipient: &Recipient) -> Result<Vec<String>> {
        queue::names_for(&self.services.discovery, config, recipient).await
    }

    /// Waits up to `wait` for the message to finish.
    pub async fn status(&self, message: &MessageRef, wait: Duration) -> Result<MessageStatus> {
        let read = || {
            let wanted = message.clone();
            let rows = self.services.store.run(move |tx| status::find(tx, &wanted, true));
            async move {
                Ok(rows.await?.ok_or_else(|| message.not_found())?.into_status(message, &self.table.queues))
            }
        };
        self.long_poll(&message.id, wait, || self.services.store.find(&read), MessageStatus::is_final).await
    }

    /// Calls `read` again after each `notify_changed(id)`, until its result is final or `wait` has passed.
    pub async fn long_poll<T, F: Future<Output = Result<T>>>(
        &self,
        id: &str,
        wait: Duration,
        read: impl Fn() -> F,
        is_final: fn(&T) -> bool,
    ) -> Result<T> {
        let poll = self.table.polls.poll(id, wait, read, is_final);
        if wait.is_zero() {
            return poll.await;
        }
        let find_awaited = || {
            let id = id.to_owned();
            async { self.services.store.run(move |tx| status::find_awaited(tx, &id)).await.ok() }
        };
        tokio::select! { biased; result = poll => result, never = self.inbox.break_deadlock(find_awaited) => match never {} }
    }

    /// Like `long_poll`, for a wait that is not the agent's.
    pub async fn poll_changes<T, F: Future<Output = Result<T>>>(
        &self,
        id: &str,
        wait: Duration,
        read: impl Fn() -> F,
        is_final: fn(&T) -> bool,
    ) -> Result<T> {
        self.table.polls.poll(id, wait, read, is_final).await
    }

    pub fn notify_changed(&self, id: &str) {
        self.table.polls.notify(id);
    }

    /// The agent is being given `status`, so the replies in it may be dropped when the store needs space.
    pub fn mark_read(&self, status: &MessageStatus) {
        let rows = status.copies.iter().chain([&status.progress]).filter_map(|copy| copy.reply_row);
        self.table.read_replies.add(&self.services.store, rows);
    }

    /// Cancels a message unless it has reached its agent. One that a store may have is sent there once more, marked
    /// as cancelled, so this waits briefly for the answer.
    pub async fn cancel(&self, message: &MessageRef) -> Result<MessageStatus> {
        let cancel = || async {
            let (table, wanted) = (self.table.clone(), message.clone());
            // Looked up in the same transaction, or one that is submitted meanwhile would be reported but not cancelled.
            let cancelled = self.services.store.run(move |tx| table.cancel(tx, &wanted));
            cancelled.await?.ok_or_else(|| message.not_found())
        };
        let awaits_answer = self.services.store.find(cancel).await?;
        self.status(message, if awaits_answer { CANCEL_TIMEOUT } else { Duration::ZERO }).await
    }

    /// Returns whether a store has yet to answer the cancellation.
    pub fn cancel_in_transaction(&self, tx: &mut Tx, message: &MessageRef) -> SqlResult<bool> {
        self.table.cancel(tx, message).map(Option::unwrap_or_default)
    }

    /// The messages with `id`, for an operator: without their replies, and with their errors redacted.
    pub async fn history(&self, id: &str) -> Result<Vec<MessageStatus>> {
        let wanted = id.to_owned();
        let mut history = Vec::new();
        for seq in self.services.store.run(move |tx| status::first_rows_with_id(tx, &wanted)).await? {
            let message = MessageRef { id: id.to_owned(), seq: Some(seq) };
            let mut status = match self.status(&message, Duration::ZERO).await {
                Err(deleted) if deleted.code == Code::NotFound => continue,
                status => status?,
            };
            for copy in status.copies.iter_mut().chain([&mut status.progress]) {
                (copy.reply, copy.error) = (None, copy.error.take().map(redact_error));
            }
            history.push(status);
        }
        Ok(history)
    }

    /// Must follow `start` at once: the store's thread blocks on it when the first owned message finishes.
    pub fn set_owner(&self, owner: Arc<dyn MessageOwner>) {
        let _ = self.table.owner.set(owner);
    }

    /// Adds `call`, whose id is new and whose body is buffered. Like a callback, it is not refused for lack of space.
    pub fn send_owned(&self, tx: &mut Tx, call: &Call, options: SendOptions) -> SqlResult<()> {
        let mut message = StoredMessage::for_outbox(&self.services.config.load(), call);
        message.timeout_ms = options.timeout.map_or(0, |timeout| millis(timeout).max(1) as u64);
        let mut new = NewMessage::new(call, &message, options.queues);
        new.callback = options.tag.map(|tag| format!("{OWNED_PREFIX}{tag}"));
        self.table.insert(tx, &new)?;
        if options.redelivered {
            tx.execute("UPDATE outbox SET redelivered = 1 WHERE id = ?", [&new.key.id])?;
        }
        Ok(())
    }

    /// Records a reply that came through a broker, unless `check` refuses it for the request's queue and action.
    /// One that answers no open message is a duplicate, and is ignored. Returns whether it is a claim that is granted.
    pub async fn record_broker_reply(
        &self,
        reply: BrokerReply,
        check: impl FnOnce(&str, &str) -> Result<()> + Send + 'static,
    ) -> Result<bool> {
        let table = self.table.clone();
        self.services.store.run(move |tx| publish::record_reply(&table, tx, &reply, check)).await?
    }

    /// Whether a broker has a message whose reply is still to come.
    pub async fn has_published(&self) -> Result<bool> {
        self.services.store.run(|tx| publish::has_published(tx)).await
    }

    /// The stores that this one has taken over, and at whose reply address a granted message is still to be answered.
    pub async fn granting_stores(&self) -> Vec<InstanceId> {
        self.services.store.run_until_committed(|tx: &mut Tx| adoption::granting_stores(tx)).await
    }

    /// Keeps a failed message from a broker as a dead letter of this sidecar, if its sender has no outbox to keep it
    /// in. A replay sends it to this sidecar's own inbox.
    pub async fn keep_dead_letter(
        &self,
        call: &Call,
        message: &StoredMessage,
        outcome: &Outcome,
    ) -> Result<()> {
        // If a user's share refused it, it would hold up the messages of others at the broker.
        let new = NewMessage { user: None, ..NewMessage::new(call, message, vec![LOCAL_QUEUE.to_owned()]) };
        let (table, outcome) = (self.table.clone(), outcome.encode_to_vec().into());
        let insert = move |tx: &mut Tx| match table.submit(tx, new)? {
            Ok(submitted) => table.finish(tx, submitted.seq, 0, &outcome).map(Ok),
            Err(refusal) => Ok(Err(refusal)),
        };
        self.services.store.run(insert).await?
    }

    /// Makes the messages that an earlier process had in flight ready again.
    pub fn recover(&self, tx: &Tx) -> SqlResult<()> {
        entry::requeue_all(tx)
    }

    /// After `recover`, starts sending the backlog, and loads the index of the messages that await a reply.
    pub async fn resume(&self) {
        self.wake_queues();
        self.table.awaiting.load(&self.services.store).await;
    }

    /// Wakes each queue that has unfinished messages.
    pub fn wake_queues(&self) {
        for (queue, _) in self.queue_totals().filter(|(_, totals)| totals.unfinished > 0) {
            self.table.queues.wake(&queue);
        }
    }

    /// Each queue's name and totals.
    pub fn queue_totals(&self) -> impl Iterator<Item = (String, AccountTotals)> + use<> {
        let accounts = self.services.store.totals().into_iter();
        accounts.filter(|(account, _)| !inbox::is_account(account) && !account.starts_with(OWNED_PREFIX))
    }

    pub fn has_backlog_for_peers(&self) -> bool {
        self.queue_totals().any(|(queue, totals)| totals.unfinished > 0 && !queue.starts_with(LOCAL_QUEUE))
    }

    /// Ends messages whose reply is overdue, up to `limit` of each kind. Returns whether there may be more.
    pub fn expire_overdue(&self, tx: &mut Tx, limit: usize) -> SqlResult<bool> {
        self.table.read_replies.flush(tx)?;
        Ok(expiry::expire_published(&self.table, tx, limit)? == limit
            || expiry::expire_accepted(&self.table, tx, limit)? == limit)
    }

    /// Deletes up to `limit` finished messages whose retention has passed. Returns how many.
    pub fn delete_expired(&self, tx: &mut Tx, limit: usize) -> SqlResult<usize> {
        let tasks = self.table.task_owner.wait().delete_expired(tx, limit)?;
        expiry::delete_expired(&self.table, tx, limit).map(|messages| messages.max(tasks))
    }

    /// Copies the messages of a stopped replica's store, and the rows of their owner. Returns the number of messages
    /// that are still to be sent.
    pub fn adopt(&self, tx: &mut Tx, orphan: &OrphanStore, clock_shift: i64) -> SqlResult<i64> {
        let map_tag = self.table.owner.wait().clone().adopt(tx, orphan, clock_shift)?;
        self.table.task_owner.wait().adopt(tx, orphan, clock_shift)?;
        adoption::copy_messages(&self.table, tx, orphan, clock_shift, &map_tag)
    }

    pub async fn report_metrics(&self, gauges: &mut Gauges) {
        self.table.outcomes.report(gauges);
        metrics::report_queues(&self.services.store, self.queue_totals().collect(), gauges).await;
    }
}

impl LocalOutbox for Outbox {
    fn take_as_reply<'a>(
        &'a self,
        config: &'a Config,
        call: &'a mut Call,
    ) -> BoxFuture<'a, Result<Option<Response<Bytes>>>> {
        Box::pin(async {
            let response = self.follow_ups.take_as_reply(config, call).await?;
            Ok(response.map(|response| response.map(|body| body.whole().cloned().unwrap_or_default())))
        })
    }

    fn flush_read_replies(&self, tx: &Tx) -> SqlResult<()> {
        self.table.read_replies.flush(tx)
    }
}

pub fn check_store_is_persistent(config: &Config) -> Result<()> {
    if config.state_volatile && !config.delivery.ephemeral {
        let cause =
            "this sidecar's store would be lost with it; give it a persistent volume, or accept that risk";
        return Err(Code::NotDurable.because(cause).key("delivery.ephemeral"));
    }
    Ok(())
}
