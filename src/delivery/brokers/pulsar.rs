//! Pulsar. An address is a topic, and each reader has a `Key_Shared` subscription, with the session as the key.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use pulsar::consumer::{InitialPosition, Message};
use pulsar::proto::MessageIdData;
use pulsar::{
    Authentication, ConnectionRetryOptions, ConsumerOptions, OperationRetryOptions, ProducerOptions, SubType,
    TokioExecutor,
};
use tokio::sync::mpsc;

use super::address::{Address, Kind};
use super::{Broker, CAUSE, Lease, Messages, Post, Received, read_file, too_large, trouble};
use crate::config;
use crate::envelope::unix_time;
use crate::error::Result;

/// Past this many, the producers are made anew.
const MAX_PRODUCERS: usize = 1024;
/// A message that comes later than this after it was published may have been with another reader.
const FRESH: Duration = Duration::from_millis(500);
const HEARTBEAT: Duration = Duration::from_secs(10);

type Consumer = pulsar::Consumer<Vec<u8>, TokioExecutor>;
type Producer = tokio::sync::Mutex<Option<pulsar::Producer<TokioExecutor>>>;

struct Pulsar {
    client: pulsar::Pulsar<TokioExecutor>,
    namespace: String,
    producers: Mutex<HashMap<String, Arc<Producer>>>,
}

pub async fn connect(url: &str, config: &config::Broker) -> Result<Box<dyn Broker>> {
    let path = url.match_indices('/').nth(2).map_or(url.len(), |(at, _)| at);
    let (server, namespace) = (&url[..path], url[path..].trim_matches('/'));
    // `Link` does the retrying.
    let connections = ConnectionRetryOptions { max_retries: 0, keep_alive: HEARTBEAT, ..Default::default() };
    let operations = OperationRetryOptions { max_retries: Some(0), ..Default::default() };
    let mut builder = pulsar::Pulsar::builder(server, TokioExecutor)
        .with_connection_retry_options(connections)
        .with_operation_retry_options(operations);
    if let Some(token) = &config.token {
        builder = builder.with_auth(Authentication { name: "token".into(), data: token.0.clone().into() });
    } else if let (Some(name), Some(password)) = (&config.username, &config.password) {
        let data = format!("{name}:{}", password.0).into();
        builder = builder.with_auth(Authentication { name: "basic".into(), data });
    }
    if let Some(ca) = config.tls.as_ref().and_then(|tls| tls.ca.as_ref()) {
        builder = builder.with_certificate_chain(read_file(ca)?);
    }
    let namespace = if namespace.is_empty() { "public/default" } else { namespace }.to_owned();
    // The client only logs why a server that it reached would not do.
    let client = builder.build().await.map_err(|error| match error.to_string() {
        cause if cause.contains("fatal error") => {
            trouble(format!("{cause}; check the server's certificate (`tls.ca`) and the credentials"))
        }
        cause => trouble(cause),
    })?;
    Ok(Box::new(Pulsar { client, namespace, producers: Mutex::default() }))
}

impl Pulsar {
    fn topic(&self, address: &Address) -> String {
        format!("persistent://{}/{}", self.namespace, address.name)
    }

    async fn subscribe(&self, from: &Address, batch: u32) -> Result<Consumer> {
        let start =
            if from.kind == Kind::Topic { InitialPosition::Latest } else { InitialPosition::Earliest };
        let consumer = self
            .client
            .consumer()
            .with_topic(self.topic(from))
            .with_subscription(&from.reader)
            .with_subscription_type(SubType::KeyShared)
            .with_batch_size(batch)
            .with_options(
                ConsumerOptions::default().with_initial_position(start).with_receiver_queue_size(1),
            );
        consumer.build().await.map_err(trouble)
    }

    /// Pulsar keeps messages only for a subscription, so this makes the reader's. A client that may only publish
    /// is refused that, which is no fault.
    async fn new_producer(&self, to: &Address) -> Result<pulsar::Producer<TokioExecutor>, pulsar::Error> {
        if to.kind != Kind::Topic
            && let Ok(mut consumer) = self.subscribe(to, 1).await
        {
            consumer.close().await?;
        }
        let options = ProducerOptions { block_queue_if_full: true, ..Default::default() };
        self.client.producer().with_topic(self.topic(to)).with_options(options).build().await
    }

    fn producer(&self, to: &Address) -> Arc<Producer> {
        let mut producers = self.producers.lock();
        if producers.len() >= MAX_PRODUCERS {
            producers.clear();
        }
        producers.entry(to.name.clone()).or_default().clone()
    }
}

impl Broker for Pulsar {
    /// A topic is made by its first use.
    fn declare<'a>(&'a self, _: &'a Address) -> BoxFuture<'a, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    fn publish<'a>(&'a self, to: &'a Address, post: &'a Post) -> BoxFuture<'a, Result<()>> {
        let message = pulsar::producer::Message {
            payload: post.document.to_vec(),
            properties: post.cause.iter().map(|cause| (CAUSE.to_owned(), cause.clone())).collect(),
            // All messages without a key would go to one reader.
            partition_key: Some(post.session.clone().unwrap_or_else(|| rand::random::<u32>().to_string())),
            ..Default::default()
        };
        let send = async move {
            let producer = self.producer(to);
            let mut slot = producer.lock().await;
            let producer = match &mut *slot {
                Some(producer) => producer,
                empty => empty.insert(self.new_producer(to).await?),
            };
            let receipt = producer.send_non_blocking(message).await?;
            drop(slot);
            receipt.await
        };
        Box::pin(async move {
            send.await.map(drop).map_err(|error: pulsar::Error| match error.to_string() {
                cause if cause.contains("aximum message size") => too_large(post, cause),
                cause => trouble(cause),
            })
        })
    }

    fn consume<'a>(&'a self, from: &'a Address, prefetch: u16) -> BoxFuture<'a, Result<Messages>> {
        Box::pin(async move {
            let since = unix_time();
            let consumer = self.subscribe(from, u32::from(prefetch).div_ceil(2)).await?;
            let (messages, mut stream) = mpsc::unbounded_channel();
            tokio::spawn(read(consumer, prefetch, Novelty { since, newest: HashMap::default() }, messages));
            Ok(futures_util::stream::poll_fn(move |cx| stream.poll_recv(cx)).boxed())
        })
    }
}

/// Owns the consumer, which both reading and acknowledging need, until the stream and all leases are gone.
async fn read(
    mut consumer: Consumer,
    prefetch: u16,
    mut novelty: Novelty,
    messages: mpsc::UnboundedSender<Result<Received>>,
) {
    let (acks, mut acknowledged) = mpsc::unbounded_channel::<(String, MessageIdData)>();
    let mut open = 0;
    loop {
        tokio::select! {
            biased;
            () = messages.closed() => break,
            Some((topic, id)) = acknowledged.recv() => {
                open -= 1;
                if consumer.ack_with_id(&topic, id).await.is_err() {
                    break;
                }
            }
            message = consumer.next(), if open < prefetch => {
                let Some(message) = message else { break };
                open += 1;
                let _ = messages.send(message.map_err(trouble).map(|message| Received {
                    redelivered: !novelty.is_new(&message),
                    lease: Box::new(Held { id: message.message_id().clone(), topic: message.topic, acks: acks.clone() }),
                    document: message.payload.data.into(),
                }));
            }
        }
    }
    drop((acks, messages));
    while let Some((topic, id)) = acknowledged.recv().await {
        let _ = consumer.ack_with_id(&topic, id).await;
    }
    // The client sends acknowledgements from a task of its own, which closing would overtake.
    tokio::time::sleep(super::ACK_DELAY / 2).await;
    let _ = consumer.close().await;
}

/// Stands in for Pulsar's count of redeliveries, which is not kept on disk and which the client does not show.
struct Novelty {
    since: Duration,
    /// The place of the newest message so far, by partition.
    newest: HashMap<String, (u64, u64, i32)>,
}

impl Novelty {
    fn is_new(&mut self, message: &Message<Vec<u8>>) -> bool {
        let (id, metadata) = (message.message_id(), message.metadata());
        let place = (id.ledger_id, id.entry_id, id.batch_index.unwrap_or(0));
        let is_in_order = self.newest.get(&message.topic).is_none_or(|newest| *newest < place);
        if is_in_order {
            self.newest.insert(message.topic.clone(), place);
        }
        is_in_order
            && Duration::from_millis(metadata.publish_time)
                >= self.since.max(unix_time().saturating_sub(FRESH))
            && !metadata.properties.iter().any(|property| property.key == CAUSE)
    }
}

struct Held {
    topic: String,
    id: MessageIdData,
    acks: mpsc::UnboundedSender<(String, MessageIdData)>,
}

impl Lease for Held {
    fn acknowledge(self: Box<Self>) -> BoxFuture<'static, ()> {
        let _ = self.acks.send((self.topic, self.id));
        Box::pin(async {})
    }
}
