//! Pulls the messages of one consumer, and acknowledges them.
//!
//! The client's own `Batch` takes a message whose headers start with a status, such as `NATS/1.0 404`, for the
//! server's answer to the pull. It would skip each delivery of it, and nothing behind it in its shard would be read.

use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::consumer::PullConsumer;
use async_nats::jetstream::consumer::pull::BatchConfig;
use async_nats::jetstream::{self, AckKind};
use async_nats::{StatusCode, Subject, Subscriber};
use futures_util::future::BoxFuture;
use futures_util::stream::try_unfold;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::PULL_EXPIRY;
use super::records::{LeaseId, SharedRecords};
use crate::delivery::brokers::driver::{CAUSE_HEADER, IncomingMessage, Lease, MessageStream, broker_error};
use crate::delivery::brokers::fingerprint::Fingerprint;
use crate::error::Result;

/// How long after its expiry a request counts as lost, as with a server of a cluster that has died.
const GRACE: Duration = Duration::from_secs(5);

/// Asks only for as many messages as it has permits for. One that waited in a buffer would lose its lease.
struct PullReader {
    context: jetstream::Context,
    consumer: PullConsumer,
    window: Arc<Semaphore>,
    records: Arc<SharedRecords>,
    pull: Option<PullRequest>,
}

/// An open request.
struct PullRequest {
    inbox: Subscriber,
    /// One for each message that may still arrive.
    permits: OwnedSemaphorePermit,
    sent: Instant,
}

pub fn read(
    context: jetstream::Context,
    consumer: PullConsumer,
    window: u16,
    records: Arc<SharedRecords>,
) -> MessageStream {
    let reader = PullReader {
        context,
        consumer,
        window: Arc::new(Semaphore::new(window.into())),
        records,
        pull: None,
    };
    try_unfold(reader, |mut reader| async { Ok(Some((reader.next().await?, reader))) }).boxed()
}

impl PullReader {
    async fn next(&mut self) -> Result<IncomingMessage> {
        loop {
            if let Some(pull) = &mut self.pull
                && let Some(message) = pull.next().await?
            {
                let message = jetstream::Message { message, context: self.context.clone() };
                return Ok(incoming(message, &self.records, pull.sent, pull.permits.split(1)));
            }
            self.pull = None;
            let mut permits = self.window.clone().acquire_owned().await.map_err(broker_error)?;
            let more = self.window.clone().try_acquire_many_owned(self.window.available_permits() as u32);
            permits.merge(more.map_err(broker_error)?);

            let client = self.context.client();
            let subject = Subject::from(client.new_inbox());
            let inbox = client.subscribe(subject.clone()).await.map_err(broker_error)?;
            let batch = BatchConfig {
                batch: permits.num_permits(),
                expires: Some(PULL_EXPIRY),
                ..Default::default()
            };
            let sent = Instant::now();
            self.consumer.request_batch(batch, subject).await.map_err(broker_error)?;
            self.pull = Some(PullRequest { inbox, permits, sent });
        }
    }
}

impl PullRequest {
    /// Returns `None` once the request is filled or has expired.
    async fn next(&mut self) -> Result<Option<async_nats::Message>> {
        if self.permits.num_permits() == 0 {
            return Ok(None);
        }
        let deadline = self.sent + PULL_EXPIRY + GRACE;
        let Ok(Some(message)) = timeout_at(deadline, self.inbox.next()).await else { return Ok(None) };
        match message.status {
            // Only a delivery has a subject to acknowledge it on.
            _ if message.reply.is_some() => Ok(Some(message)),
            None | Some(StatusCode::TIMEOUT | StatusCode::NOT_FOUND) => Ok(None),
            Some(status) => Err(broker_error(format!(
                "it has ended the pull: {status} {}",
                message.description.unwrap_or_default()
            ))),
        }
    }
}

pub fn incoming(
    message: jetstream::Message,
    records: &Arc<SharedRecords>,
    pulled: Instant,
    permit: Option<OwnedSemaphorePermit>,
) -> IncomingMessage {
    let was_dead = message.headers.as_ref().is_some_and(|headers| headers.get(CAUSE_HEADER).is_some());
    IncomingMessage {
        document: message.payload.clone(),
        unreadable: None,
        redelivered: Some(was_dead || !message.info().is_ok_and(|info| info.delivered == 1)),
        lease: Box::new(NatsLease {
            message,
            id: rand::random(),
            records: records.clone(),
            pulled,
            _permit: permit,
        }),
    }
}

struct NatsLease {
    message: jetstream::Message,
    id: LeaseId,
    records: Arc<SharedRecords>,
    /// A message may have been on its way, or unread, ever since.
    pulled: Instant,
    _permit: Option<OwnedSemaphorePermit>,
}

impl Lease for NatsLease {
    fn since(&self) -> Instant {
        self.pulled
    }

    /// The client's `double_ack_with` would take the server's "no responders" for a confirmation.
    fn extend(&self) -> BoxFuture<'_, bool> {
        Box::pin(async {
            let Some(subject) = self.message.reply.clone() else { return false };
            self.message.context.client().request(subject, AckKind::Progress.into()).await.is_ok()
        })
    }

    fn is_first<'a>(&'a self, message: &'a Fingerprint) -> BoxFuture<'a, Result<bool>> {
        Box::pin(self.records.insert_message(message, self.id))
    }

    fn is_first_delivery(&self) -> BoxFuture<'_, Result<bool>> {
        Box::pin(self.records.insert_delivery(&self.message, self.id))
    }

    fn acknowledge(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move { self.message.ack().map(drop).await })
    }

    fn requeue(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move { self.message.ack_with(AckKind::Nak(None)).map(drop).await })
    }
}
