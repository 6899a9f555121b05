//! NATS JetStream. An address is a stream with a subject for each shard. A shard's consumer lets one message be
//! unacknowledged, which keeps its order however many replicas pull from it.

mod reader;
mod records;
mod unreadable;

use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::consumer::{self, DeliverPolicy, PullConsumer, pull};
use async_nats::jetstream::context::{CreateStreamErrorKind, PublishErrorKind};
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream::{self, DiscardPolicy, RawMessageErrorKind, RetentionPolicy};
use async_nats::jetstream::{self, AckKind, ErrorCode};
use async_nats::{ConnectOptions, Event};
use futures_util::StreamExt;
use futures_util::future::{BoxFuture, try_join_all};
use futures_util::stream::select_all;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::reader::{incoming, read};
use self::records::SharedRecords;
use super::address::{Address, AddressKind};
use super::driver::{
    CAUSE_HEADER, Driver, MessageStream, OutgoingMessage, REPLY_TTL, broker_error, too_large,
};
use crate::config;
use crate::error::Result;

/// How long the messages of a replica that has crashed wait before they go to another.
const ACK_WAIT: Duration = Duration::from_secs(10);
/// An idle reader asks again after this long. A lease counts from its pull, and must leave time for its first renewal.
const PULL_EXPIRY: Duration = Duration::from_secs(5);
const PING_INTERVAL: Duration = Duration::from_secs(10);

struct NatsDriver {
    streams: Streams,
    /// The client would reconnect by itself, but what was under way would be missed only after a timeout.
    disconnected: CancellationToken,
}

#[derive(Clone)]
struct Streams {
    context: jetstream::Context,
    replicas: Option<usize>,
}

impl Streams {
    /// Unless `replicas` is set, a new stream has three copies in a cluster that has room for them.
    async fn ensure(&self, config: stream::Config) -> Result<stream::Stream> {
        let make = |num_replicas| {
            self.context.get_or_create_stream(stream::Config { num_replicas, ..config.clone() })
        };
        if self.replicas.is_none() && self.context.client().server_info().cluster.is_some() {
            let lacks_room = |kind| {
                let codes = [
                    ErrorCode::CLUSTER_NO_PEERS,
                    ErrorCode::INSUFFICIENT_RESOURCES,
                    ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED,
                ];
                matches!(kind, CreateStreamErrorKind::JetStream(error) if codes.contains(&error.error_code()))
            };
            match make(3).await {
                Err(error) if lacks_room(error.kind()) => {
                    tracing::warn!(stream = config.name, cause = %error, "the stream gets only one replica");
                }
                made => return made.map_err(broker_error),
            }
        }
        make(self.replicas.unwrap_or(1)).await.map_err(broker_error)
    }

    /// Makes the reader's consumers unless they are there: first the one without sessions, then each shard's.
    async fn consumers(&self, from: &Address) -> Result<Vec<PullConsumer>> {
        let stream = &self.context.get_stream(stream_name(from)).await.map_err(broker_error)?;
        let consumers = from.suffixes().into_iter().map(|suffix| async move {
            let (name, config) = consumer_config(from, &suffix);
            let consumer = stream.get_or_create_consumer(&name, config).await.map_err(broker_error)?;
            self.unblock(stream, consumer.cached_info()).await.map(|()| consumer)
        });
        try_join_all(consumers).await
    }

    /// A server that crashes can forget an acknowledgement whose message it has deleted. Before 2.12.7 it then waits
    /// for that forever, and a shard delivers nothing more. So this acknowledges it again.
    async fn unblock(&self, stream: &stream::Stream, info: &consumer::Info) -> Result<()> {
        let consumer::Info { stream_name, name, delivered, .. } = info;
        let (sequence, delivery) = (delivered.stream_sequence, delivered.consumer_sequence);
        let is_blocked = info.config.max_ack_pending == 1
            && info.num_ack_pending > 0
            && sequence <= stream.cached_info().state.last_sequence
            && stream
                .get_raw_message(sequence)
                .await
                .is_err_and(|error| error.kind() == RawMessageErrorKind::NoMessageFound);
        if !is_blocked {
            return Ok(());
        }
        let subject = format!("$JS.ACK.{stream_name}.{name}.1.{sequence}.{delivery}.0.0");
        self.context.client().publish(subject, AckKind::Ack.into()).await.map_err(broker_error)
    }
}

pub async fn connect(urls: &str, config: &config::Broker) -> Result<Box<dyn Driver>> {
    let disconnected = CancellationToken::new();
    let on_loss = disconnected.clone();
    let mut options =
        ConnectOptions::new().name("a2a-sidecar").ping_interval(PING_INTERVAL).event_callback(move |event| {
            if matches!(event, Event::Disconnected) {
                on_loss.cancel();
            }
            async {}
        });
    if let (Some(name), Some(password)) = (&config.username, &config.password) {
        options = options.user_and_password(name.clone(), password.0.clone());
    }
    if let Some(token) = &config.token {
        options = options.token(token.0.clone());
    }
    if let Some(file) = &config.credentials {
        options = options
            .credentials(&String::from_utf8_lossy(&super::driver::read_file(file)?))
            .map_err(broker_error)?;
    }
    if let Some(tls) = config.tls.clone() {
        options = tls.ca.into_iter().fold(options.require_tls(true), ConnectOptions::add_root_certificates);
        if let (Some(cert), Some(key)) = (tls.cert, tls.key) {
            options = options.add_client_certificate(cert, key);
        }
    }
    let client = options.connect(Vec::from_iter(urls.split(','))).await.map_err(broker_error)?;
    let replicas = config.replicas.map(|replicas| replicas.get().into());
    Ok(Box::new(NatsDriver { streams: Streams { context: jetstream::new(client), replicas }, disconnected }))
}

impl Driver for NatsDriver {
    fn declare<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, Result<()>> {
        let mut config = stream::Config {
            name: stream_name(address),
            subjects: address.suffixes().iter().map(|suffix| format!("{}{suffix}", address.name)).collect(),
            retention: RetentionPolicy::WorkQueue,
            // Under a limit that an operator sets, refuse new messages and keep those that were confirmed.
            discard: DiscardPolicy::New,
            ..Default::default()
        };
        match address.kind {
            AddressKind::Agent | AddressKind::DeadLetters => {}
            AddressKind::Topic => config.retention = RetentionPolicy::Interest,
            AddressKind::Replies => {
                (config.subjects, config.max_age) =
                    (vec![format!("a2a.reply.{}.*", address.reader)], REPLY_TTL);
            }
        }
        Box::pin(async { self.streams.ensure(config).await.map(drop) })
    }

    fn publish<'a>(&'a self, to: &'a Address, outgoing: &'a OutgoingMessage) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let mut message = PublishMessage::build().payload(outgoing.document.clone());
            if let Some(cause) = &outgoing.cause {
                message = message.header(CAUSE_HEADER, cause.as_str());
            }
            let send = async {
                self.streams.context.send_publish(to.route(outgoing.session.as_deref()), message).await?.await
            };
            let Err(error) = self.disconnected.run_until_cancelled(send).await.ok_or_else(connection_lost)?
            else {
                return Ok(());
            };
            let refusal =
                std::error::Error::source(&error).and_then(|e| e.downcast_ref::<jetstream::Error>());
            let is_too_large = error.kind() == PublishErrorKind::MaxPayloadExceeded
                || refusal.is_some_and(|e| e.error_code() == ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM);
            Err(if is_too_large { too_large(outgoing, error) } else { broker_error(error) })
        })
    }

    fn register<'a>(&'a self, topic: &'a Address) -> BoxFuture<'a, Result<()>> {
        Box::pin(async { self.streams.consumers(topic).await.map(drop) })
    }

    fn consume<'a>(&'a self, from: &'a Address, prefetch: u16) -> BoxFuture<'a, Result<MessageStream>> {
        Box::pin(async move {
            let records = Arc::new(SharedRecords::new(&self.streams, &from.reader));
            let windows = std::iter::once(prefetch).chain(std::iter::repeat(1));
            let consumers = self.streams.consumers(from).await?.into_iter().zip(windows);
            let messages = select_all(consumers.flat_map(|(consumer, window)| {
                let context = self.streams.context.clone();
                let unreadable = unreadable::messages(context.clone(), consumer.cached_info().clone());
                let (pulled, records) = (read(context, consumer, window, records.clone()), records.clone());
                [
                    unreadable
                        .map(move |message| Ok(incoming(message, &records, Instant::now(), None)))
                        .boxed(),
                    pulled,
                ]
            }));
            Ok(messages.take_until(self.disconnected.clone().cancelled_owned()).boxed())
        })
    }
}

fn connection_lost() -> crate::error::Error {
    broker_error("the connection was lost")
}

/// A stream's name may not contain a dot. All replicas of an agent have their replies in one stream.
fn stream_name(address: &Address) -> String {
    match address.kind {
        AddressKind::Replies => format!("a2a_reply_{}", address.reader),
        _ => address.name.replace('_', "U").replace('.', "_"),
    }
}

fn consumer_config(from: &Address, suffix: &str) -> (String, pull::Config) {
    let is_replies = from.kind == AddressKind::Replies;
    let name = format!("{}{suffix}", if is_replies { &from.name } else { &from.reader }).replace('.', "_");
    let config = pull::Config {
        durable_name: Some(name.clone()),
        filter_subject: format!("{}{suffix}", from.name),
        deliver_policy: if from.kind == AddressKind::Topic { DeliverPolicy::New } else { DeliverPolicy::All },
        ack_wait: ACK_WAIT,
        max_ack_pending: if suffix.is_empty() { -1 } else { 1 },
        inactive_threshold: if is_replies { REPLY_TTL } else { Duration::ZERO },
        ..Default::default()
    };
    (name, config)
}
