//! Kafka. An address is a topic, each reader is a consumer group, and the session is the key.
//!
//! A subscription has a thread, as librdkafka blocks. Messages end in any order, so a partition's offset moves
//! only up to the oldest that is not acknowledged.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use parking_lot::{Condvar, Mutex};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Kafka};
use rdkafka::message::{BorrowedMessage, Header, Headers, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use rdkafka::{ClientConfig, ClientContext, Message, Offset, TopicPartitionList};
use tokio::sync::mpsc;

use super::address::{Address, Kind, SHARDS};
use super::{Broker, CAUSE, Lease, Messages, Post, Received, too_large, trouble};
use crate::config;
use crate::error::Result;

const TIMEOUT: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(50);
/// Pausing drops what was fetched, so a reader with no room waits this long first.
const PAUSE_AFTER: Duration = Duration::from_secs(1);
/// How long a rebalance waits for the messages that are being worked on.
const HANDOVER: Duration = Duration::from_secs(30);

struct Cluster {
    settings: ClientConfig,
    replicas: i32,
    producer: FutureProducer<LastError>,
}

/// Calls only say that they timed out. The reason, such as a bad certificate, comes here.
#[derive(Clone, Default)]
struct LastError(Arc<Mutex<Option<String>>>);

impl ClientContext for LastError {
    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(Kafka::AllBrokersDown) {
            *self.0.lock() = Some(reason.to_owned());
        }
    }
}

fn settings(servers: &str, config: &config::Broker) -> ClientConfig {
    let protocol = match (&config.username, &config.tls) {
        (Some(_), Some(_)) => "sasl_ssl",
        (Some(_), None) => "sasl_plaintext",
        (None, Some(_)) => "ssl",
        (None, None) => "plaintext",
    };
    let mut settings = ClientConfig::new();
    settings
        .set("bootstrap.servers", servers)
        .set("security.protocol", protocol)
        .set("client.id", "a2a-sidecar")
        // The server would give a topic its default of one partition, which only one replica can read.
        .set("allow.auto.create.topics", "false")
        .set("reconnect.backoff.max.ms", "1000")
        .set(
            "message.max.bytes",
            config.max_message().0.saturating_add(16 << 10).min(1_000_000_000).to_string(),
        )
        .set("message.timeout.ms", "10000")
        .set("linger.ms", "1")
        // As the Java client places keys.
        .set("partitioner", "murmur2_random")
        .set("sticky.partitioning.linger.ms", "0")
        .set("session.timeout.ms", "10000")
        .set("heartbeat.interval.ms", "1000")
        .set("queued.max.messages.kbytes", "8192")
        .set("fetch.queue.backoff.ms", "10");
    if let (Some(name), Some(password)) = (&config.username, &config.password) {
        settings.set("sasl.mechanism", "PLAIN").set("sasl.username", name).set("sasl.password", &password.0);
    }
    let tls = config.tls.clone().unwrap_or_default();
    let files =
        [("ssl.ca.location", tls.ca), ("ssl.certificate.location", tls.cert), ("ssl.key.location", tls.key)];
    settings.extend(
        files.into_iter().filter_map(|(name, file)| Some((name.into(), file?.display().to_string()))),
    );
    settings.extend(config.options.iter().map(|(name, value)| (name.clone(), value.0.clone())));
    // After `options`, as the guarantees rest on these.
    settings
        .set("enable.idempotence", "true")
        .set("enable.auto.commit", "true")
        .set("enable.auto.offset.store", "false")
        .set("auto.commit.interval.ms", (super::ACK_DELAY / 2).as_millis().to_string())
        .set("auto.offset.reset", "earliest");
    settings
}

pub async fn connect(servers: &str, config: &config::Broker) -> Result<Box<dyn Broker>> {
    let (settings, replicas) = (settings(servers, config), config.replicas.map_or(-1, |n| n.get().into()));
    let connect = move || -> Result<Box<dyn Broker>> {
        let last = LastError::default();
        let producer: FutureProducer<_> = settings.create_with_context(last.clone()).map_err(unusable)?;
        if producer.client().fetch_cluster_id(TIMEOUT).is_none() {
            return Err(trouble(last.0.lock().as_deref().unwrap_or("no answer")));
        }
        Ok(Box::new(Cluster { settings, replicas, producer }))
    };
    tokio::task::spawn_blocking(connect).await.map_err(trouble)?
}

/// The library's own words would hold a refused property's value, which may be a secret.
fn unusable(error: KafkaError) -> crate::error::Error {
    match error {
        KafkaError::ClientConfig(_, cause, ..) => trouble(cause),
        error => trouble(error),
    }
}

impl Broker for Cluster {
    fn declare<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let (producer, name) = (self.producer.clone(), address.name.clone());
            let exists = move || {
                let metadata = producer.client().fetch_metadata(Some(&name), TIMEOUT).map_err(trouble)?;
                Result::<_>::Ok(metadata.topics().iter().any(|topic| !topic.partitions().is_empty()))
            };
            if tokio::task::spawn_blocking(exists).await.map_err(trouble)?? {
                return Ok(());
            }
            let admin: AdminClient<_> =
                self.settings.create_with_context(LastError::default()).map_err(unusable)?;
            let partitions = if address.has_sessions() { SHARDS.into() } else { 1 };
            let topics = [NewTopic::new(&address.name, partitions, TopicReplication::Fixed(self.replicas))];
            let made =
                admin.create_topics(&topics, &AdminOptions::new().request_timeout(Some(TIMEOUT))).await;
            tokio::task::spawn_blocking(|| drop(admin));
            match made.map_err(trouble)?.pop() {
                Some(Err((_, refusal))) if refusal != Kafka::TopicAlreadyExists => Err(trouble(refusal)),
                _ => Ok(()),
            }
        })
    }

    fn publish<'a>(&'a self, to: &'a Address, post: &'a Post) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let mut record = FutureRecord::to(&to.name).payload(&post.document[..]);
            record.key = post.session.as_deref();
            record.headers = post
                .cause
                .as_ref()
                .map(|cause| OwnedHeaders::new().insert(Header { key: CAUSE, value: Some(cause) }));
            self.producer.send(record, TIMEOUT).await.map(drop).map_err(|(error, _)| {
                match error.rdkafka_error_code() {
                    Some(Kafka::MessageSizeTooLarge) => too_large(post, error),
                    _ => trouble(error),
                }
            })
        })
    }

    fn consume<'a>(&'a self, from: &'a Address, prefetch: u16) -> BoxFuture<'a, Result<Messages>> {
        let (mut settings, from) = (self.settings.clone(), from.clone());
        settings.set("group.id", format!("{}.For.{}", from.name, from.reader));
        let subscribe = move || {
            let consumer: BaseConsumer<Group> = settings.create_with_context(Group::default())?;
            if from.kind == Kind::Topic {
                start_at_the_end(&consumer, &from.name)?;
            }
            consumer.subscribe(&[&from.name]).map(|()| consumer)
        };
        Box::pin(async move {
            let consumer =
                tokio::task::spawn_blocking(subscribe).await.map_err(trouble)?.map_err(unusable)?;
            let (messages, mut stream) = mpsc::unbounded_channel();
            let thread = std::thread::Builder::new().name("kafka".into());
            thread.spawn(move || read(Arc::new(consumer), prefetch.into(), messages)).map_err(trouble)?;
            Ok(futures_util::stream::poll_fn(move |cx| stream.poll_recv(cx)).boxed())
        })
    }
}

/// A new subscriber gets the events from now on, and not all that the topic retains.
fn start_at_the_end(consumer: &BaseConsumer<Group>, topic: &str) -> KafkaResult<()> {
    let (metadata, mut all) = (consumer.fetch_metadata(Some(topic), TIMEOUT)?, TopicPartitionList::new());
    for partition in metadata.topics().iter().flat_map(|topic| topic.partitions()) {
        all.add_partition(topic, partition.id());
    }
    let mut ends = consumer.committed_offsets(all, TIMEOUT)?;
    if ends.elements().iter().all(|partition| partition.offset() == Offset::Invalid) {
        ends.set_all_offsets(Offset::End)?;
        consumer.commit(&consumer.offsets_for_times(ends, TIMEOUT)?, CommitMode::Sync)?;
    }
    Ok(())
}

/// What a subscription's thread shares with its leases.
#[derive(Default)]
struct Group {
    state: Mutex<State>,
    settled: Condvar,
}

#[derive(Default)]
struct State {
    partitions: HashMap<i32, Partition>,
    leases: usize,
    /// Partitions were taken away while their messages were being worked on.
    is_overtaken: bool,
}

#[derive(Default)]
struct Partition {
    /// Its end when it was assigned. Kafka does not say which messages before that a reader has had.
    fresh_from: Option<i64>,
    unacknowledged: BTreeSet<i64>,
    next: i64,
}

impl ClientContext for Group {}

impl ConsumerContext for Group {
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        if let Rebalance::Assign(assigned) = rebalance {
            let mut ends = (*assigned).clone();
            let ends =
                ends.set_all_offsets(Offset::End).and_then(|()| consumer.offsets_for_times(ends, TIMEOUT));
            for end in ends.iter().flat_map(TopicPartitionList::elements) {
                let fresh_from = end.offset().to_raw().filter(|offset| *offset >= 0);
                self.state
                    .lock()
                    .partitions
                    .insert(end.partition(), Partition { fresh_from, ..Default::default() });
            }
        } else {
            let mut state = self.state.lock();
            self.settled.wait_while_for(&mut state, |state| state.leases > 0, HANDOVER);
            state.is_overtaken |= state.leases > 0;
            state.partitions.clear();
        }
    }
}

/// Runs until the stream is dropped or the subscription fails, and then until all leases are gone.
fn read(
    consumer: Arc<BaseConsumer<Group>>,
    prefetch: usize,
    messages: mpsc::UnboundedSender<Result<Received>>,
) {
    let (group, mut was_full) = (consumer.context().clone(), false);
    while !messages.is_closed() && !group.state.lock().is_overtaken {
        let has_no_room = |state: &mut State| state.leases >= prefetch;
        let is_full =
            group.settled.wait_while_for(&mut group.state.lock(), has_no_room, PAUSE_AFTER).timed_out();
        // It must go on polling, or the group would take it for dead.
        if is_full || was_full {
            let toggle = |all| if is_full { consumer.pause(&all) } else { consumer.resume(&all) };
            if consumer.assignment().and_then(toggle).is_err() {
                break;
            }
        }
        was_full = is_full;
        match consumer.poll(POLL) {
            Some(Ok(message)) => drop(messages.send(Ok(received(&consumer, &message)))),
            // One of the cluster's servers is away, which the library deals with.
            Some(Err(error)) if error.rdkafka_error_code() == Some(Kafka::BrokerTransportFailure) => {}
            Some(Err(error)) => drop(messages.send(Err(trouble(error)))),
            None => {}
        }
    }
    drop(messages);
    group.settled.wait_while(&mut group.state.lock(), |state| state.leases > 0);
}

fn received(consumer: &Arc<BaseConsumer<Group>>, message: &BorrowedMessage) -> Received {
    let (mut state, offset) = (consumer.context().state.lock(), message.offset());
    state.leases += 1;
    let partition = state.partitions.entry(message.partition()).or_default();
    partition.unacknowledged.insert(offset);
    partition.next = offset + 1;
    let was_dead = message.headers().is_some_and(|headers| headers.iter().any(|header| header.key == CAUSE));
    Received {
        document: Bytes::copy_from_slice(message.payload().unwrap_or_default()),
        redelivered: was_dead || partition.fresh_from.is_none_or(|fresh| offset < fresh),
        lease: Box::new(Held {
            consumer: Arc::downgrade(consumer),
            group: consumer.context().clone(),
            place: (message.topic().to_owned(), message.partition(), offset),
        }),
    }
}

struct Held {
    /// Weak, so that it is the thread that closes it, which blocks.
    consumer: std::sync::Weak<BaseConsumer<Group>>,
    group: Arc<Group>,
    place: (String, i32, i64),
}

impl Lease for Held {
    fn acknowledge(self: Box<Self>) -> BoxFuture<'static, ()> {
        let (topic, number, offset) = &self.place;
        if let Some(consumer) = self.consumer.upgrade()
            && let Some(partition) = self.group.state.lock().partitions.get_mut(number)
            && partition.unacknowledged.remove(offset)
        {
            let (mut offsets, resume_at) =
                (TopicPartitionList::new(), *partition.unacknowledged.first().unwrap_or(&partition.next));
            let _ = offsets.add_partition_offset(topic, *number, Offset::Offset(resume_at));
            let _ = consumer.store_offsets(&offsets);
        }
        Box::pin(async {})
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.group.state.lock().leases -= 1;
        self.group.settled.notify_all();
    }
}
