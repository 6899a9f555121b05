//! Keeps a subscription to an address, and runs a task for each message that it delivers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::address::{Address, AddressKind};
use super::claims::Claims;
use super::client::BrokerClient;
use super::driver::{IncomingMessage, MessageStream, broker_error};
use super::publisher::Publisher;
use super::replies::ReplyHandler;
use super::requests::RequestHandler;
use super::subscription::{ConsumedMessage, Subscription};
use crate::delivery::inbox::Inbox;
use crate::delivery::outbox::Outbox;
use crate::delivery::services::Services;
use crate::delivery::time::{MAX_BACKOFF, MIN_BACKOFF, transport_backoff};
use crate::error::Result;
use crate::future::boxed;

/// A reply needs only a write to the store, and many share one sync.
const REPLY_PREFETCH: u16 = 256;
/// The most messages whose seals are verified together. Calls wait meanwhile, and at worst each seal costs a signature.
const MAX_BATCH: usize = 32;

pub struct Consumer {
    services: Arc<Services>,
    outbox: Arc<Outbox>,
    inbox: Arc<Inbox>,
    requests: RequestHandler,
    replies: ReplyHandler,
}

impl Consumer {
    pub fn new(
        services: &Arc<Services>,
        publisher: &Arc<Publisher>,
        outbox: &Arc<Outbox>,
        inbox: &Arc<Inbox>,
    ) -> Arc<Self> {
        let claims = Claims::new(services);
        Arc::new(Self {
            services: services.clone(),
            outbox: outbox.clone(),
            inbox: inbox.clone(),
            requests: RequestHandler::new(services, outbox, inbox, &claims),
            replies: ReplyHandler::new(services, publisher, outbox, &claims),
        })
    }

    /// Consumes `address` until the future is dropped, and subscribes again after each failure.
    pub async fn run(
        self: Arc<Self>,
        client: Arc<BrokerClient>,
        address: Address,
        recovered: CancellationToken,
    ) {
        recovered.cancelled().await;
        if address.kind == AddressKind::Agent {
            self.services.outbound.sealer.ensure_own_key(&self.services.config.load_full()).await;
        } else if address.kind == AddressKind::Replies && !self.outbox.has_published().await.unwrap_or(true) {
            client.awaits_replies.cancelled().await;
        }
        let prefetch =
            if address.kind == AddressKind::Replies { REPLY_PREFETCH } else { client.config.prefetch() };
        let (mut failures, mut last_cause) = (0, None);
        loop {
            let subscribe = async {
                self.wait_for_agent(&client, &address).await?;
                client.consume(&address, prefetch).await
            };
            let error = match subscribe.await {
                Ok((messages, connection)) => {
                    tracing::info!(broker = client.name, address = address.name, "consuming");
                    let (since, result) = (Instant::now(), self.read(&client, &address, messages).await);
                    if result.is_ok() || since.elapsed() > MAX_BACKOFF {
                        (failures, last_cause) = (0, None);
                    }
                    match result {
                        Ok(()) => continue,
                        Err(error) => client.connection_failed(&connection, error),
                    }
                }
                Err(error) => error,
            };
            if last_cause.replace(error.detail.clone()).is_none_or(|last| last != error.detail) {
                tracing::warn!(
                    broker = client.name,
                    address = address.name,
                    cause = error.detail,
                    "cannot consume"
                );
            }
            failures += 1;
            tokio::time::sleep(transport_backoff(failures)).await;
        }
    }

    fn needs_agent(&self, address: &Address) -> bool {
        address.kind != AddressKind::Replies && self.services.config.load().takes_calls()
    }

    /// A broker counts each delivery, so nothing is consumed for an agent that is unhealthy.
    async fn wait_for_agent(&self, client: &BrokerClient, address: &Address) -> Result<()> {
        let Services { inbound, config, .. } = &*self.services;
        // `is_up` is also true before the first health check.
        let is_ready = || async {
            !self.needs_agent(address)
                || inbound.is_up() && inbound.check_health(&config.load_full()).await.is_ok()
        };
        if is_ready().await {
            return Ok(());
        } else if inbound.is_draining() {
            return std::future::pending().await;
        }
        client.register(address).await?;
        tracing::info!(broker = client.name, address = address.name, "waiting for the agent");
        while !is_ready().await {
            tokio::time::sleep(MIN_BACKOFF).await;
            self.wait_for_health(true).await;
        }
        Ok(())
    }

    async fn wait_for_health(&self, up: bool) {
        let _ = self.services.inbound.greetings().wait_for(|greeting| greeting.up == up).await;
    }

    /// Runs until the stream fails, or until the agent is unhealthy and the messages are better left to other replicas.
    async fn read(
        self: &Arc<Self>,
        client: &Arc<BrokerClient>,
        address: &Address,
        messages: MessageStream,
    ) -> Result<()> {
        let ended = CancellationToken::new();
        let _end = ended.clone().drop_guard();
        let from = Arc::new(Subscription { client: client.clone(), address: address.clone(), ended });
        let (needs_agent, mut batches) = (self.needs_agent(address), messages.ready_chunks(MAX_BATCH));
        let mut agent_down = std::pin::pin!(self.wait_for_health(false));
        // For each session that has messages here, a channel that closes when the last of them is done.
        let mut sessions: HashMap<_, oneshot::Receiver<()>> = HashMap::default();
        loop {
            let batch = tokio::select! {
                biased;
                () = &mut agent_down, if needs_agent => return Ok(()),
                batch = batches.next() => batch.unwrap_or_else(|| vec![Err(broker_error("the subscription has ended"))]),
            };
            for consumed in self.parse_and_verify(&from, batch) {
                let consumed = consumed?;
                client.consumed.fetch_add(1, Relaxed);
                let (done, end) = oneshot::channel();
                let previous =
                    consumed.ordering_scope().filter(|_| address.has_sessions()).and_then(|session| {
                        sessions.retain(|_, end| end.try_recv() == Err(TryRecvError::Empty));
                        sessions.insert(session, end)
                    });
                let process = boxed(|| self.clone().process(from.clone(), consumed, previous));
                tokio::spawn(process.map(|()| drop(done)));
            }
        }
    }

    fn parse_and_verify(
        &self,
        from: &Subscription,
        batch: Vec<Result<IncomingMessage>>,
    ) -> Vec<Result<ConsumedMessage>> {
        let (config, mut verifier) =
            (self.services.config.load(), self.services.outbound.sealer.batch_verifier());
        let parse = |incoming| ConsumedMessage::parse(incoming, from, &config.limits);
        let mut batch = Vec::from_iter(batch.into_iter().map(|incoming| incoming.map(parse)));
        batch.iter_mut().rev().flatten().for_each(|consumed| consumed.verify_seal(&mut verifier));
        batch
    }

    /// Handles a message after the `previous` one of its session, then acknowledges it or returns it to the broker.
    async fn process(
        self: Arc<Self>,
        from: Arc<Subscription>,
        consumed: ConsumedMessage,
        previous: Option<oneshot::Receiver<()>>,
    ) {
        let work = async {
            if let Some(previous) = previous {
                let _ = previous.await;
            }
            if from.ended.is_cancelled() {
                return None;
            }
            match from.address.kind {
                AddressKind::Replies => {
                    boxed(|| self.replies.handle(&from, &consumed)).await.map(|()| self.inbox.drain_guard())
                }
                _ => boxed(|| self.requests.handle(&from, &consumed)).await,
            }
        };
        let handled = tokio::select! { biased; handled = work => handled, never = consumed.keep_lease() => match never {} };
        match handled {
            Some(_drain_guard) => consumed.lease.acknowledge().await,
            None => consumed.lease.requeue().await,
        }
    }
}
