//! RabbitMQ. An address is a routing key of one exchange, and each reader binds a queue to it and to each of its
//! shards. A shard's queue has a single active consumer, which yields to the next after each message.

mod frames;
mod liveness;
mod presence;
mod publisher;
mod reader;
mod socket;

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::select_all;
use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::uri::AMQPUri;
use lapin::{Channel, Connection, ExchangeKind};

use self::presence::Presence;
use self::publisher::AmqpPublisher;
use self::reader::{QueueReader, read_shard_queue, read_shared_queue, start_consumer};
use super::address::{Address, AddressKind};
use super::driver::{Driver, MessageStream, OutgoingMessage, REPLY_TTL, broker_error, read_file};
use crate::config;
use crate::error::Result;

const EXCHANGE: &str = "a2a";
const HEARTBEAT_SECONDS: u16 = 10;

struct AmqpDriver {
    connection: Connection,
    publisher: AmqpPublisher,
}

pub async fn connect(url: &str, config: &config::Broker) -> Result<Box<dyn Driver>> {
    let mut uri: AMQPUri = url.parse().map_err(broker_error)?;
    uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
    if let (Some(name), Some(password)) = (&config.username, &config.password) {
        (uri.authority.userinfo.username, uri.authority.userinfo.password) =
            (name.clone(), password.0.clone());
    }
    let (files, mut tls) = (config.tls.clone().unwrap_or_default(), OwnedTLSConfig::default());
    if let Some(ca) = &files.ca {
        tls.cert_chain = Some(String::from_utf8_lossy(&read_file(ca)?).into_owned());
    }
    if let (Some(cert), Some(key)) = (&files.cert, &files.key) {
        tls.identity = Some(OwnedIdentity::PKCS8 { pem: read_file(cert)?, key: read_file(key)? });
    }
    let open = async {
        let returns = Arc::default();
        let connection = socket::connect(uri, tls, Arc::clone(&returns)).await?;
        let channel = connection.create_channel().await?;
        let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
        channel
            .exchange_declare(EXCHANGE.into(), ExchangeKind::Direct, durable, FieldTable::default())
            .await?;
        channel.confirm_select(Default::default()).await?;
        lapin::Result::Ok(AmqpDriver { connection, publisher: AmqpPublisher { channel, returns } })
    };
    Ok(Box::new(open.await.map_err(broker_error)?))
}

impl AmqpDriver {
    async fn channel(&self, prefetch: u16) -> lapin::Result<Channel> {
        let channel = self.connection.create_channel().await?;
        channel.basic_qos(prefetch, Default::default()).await.map(|()| channel)
    }

    /// On a channel of its own, as a refusal closes the channel.
    async fn declare_queues(&self, address: &Address) -> lapin::Result<()> {
        let channel = self.connection.create_channel().await?;
        for suffix in address.suffixes() {
            let mut arguments = FieldTable::default();
            if !suffix.is_empty() {
                arguments.insert("x-single-active-consumer".into(), AMQPValue::Boolean(true));
                // A classic queue crashes if a message comes while it passes from one consumer to the next:
                // https://github.com/rabbitmq/rabbitmq-server/issues/5460
                arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
                // From RabbitMQ 4 on, the default drops a message that was given back 20 times.
                arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(i32::MAX));
            } else if address.kind == AddressKind::Replies {
                arguments.insert("x-expires".into(), AMQPValue::LongLongInt(REPLY_TTL.as_millis() as i64));
            }
            let (queue, key) = (queue_name(address, &suffix), format!("{}{suffix}", address.name));
            let durable = QueueDeclareOptions { durable: true, ..Default::default() };
            channel.queue_declare(queue.clone(), durable, arguments).await?;
            // The queue is also bound by its own name, so that a message can be republished to this subscriber alone.
            let own = (address.kind == AddressKind::Topic && suffix.is_empty()).then(|| queue.clone());
            for key in own.into_iter().chain([key.into()]) {
                channel
                    .queue_bind(queue.clone(), EXCHANGE.into(), key, Default::default(), Default::default())
                    .await?;
            }
        }
        Ok(())
    }
}

impl Driver for AmqpDriver {
    fn declare<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            // Each subscriber declares its own queues for a topic.
            if address.kind == AddressKind::Topic {
                Ok(())
            } else {
                self.declare_queues(address).await.map_err(broker_error)
            }
        })
    }

    fn publish<'a>(&'a self, to: &'a Address, outgoing: &'a OutgoingMessage) -> BoxFuture<'a, Result<()>> {
        Box::pin(self.publisher.send(
            to.route(outgoing.session.as_deref()).into(),
            to.kind != AddressKind::Topic,
            outgoing,
        ))
    }

    fn try_publish<'a>(
        &'a self,
        to: &'a Address,
        outgoing: &'a OutgoingMessage,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(self.publisher.send(to.route(None).into(), false, outgoing))
    }

    fn register<'a>(&'a self, topic: &'a Address) -> BoxFuture<'a, Result<()>> {
        Box::pin(async { self.declare_queues(topic).await.map_err(broker_error) })
    }

    fn consume<'a>(&'a self, from: &'a Address, prefetch: u16) -> BoxFuture<'a, Result<MessageStream>> {
        let consume = async move {
            if from.kind == AddressKind::Topic {
                self.declare_queues(from).await?;
            }
            let (channel, queue) = (self.channel(prefetch).await?, queue_name(from, ""));
            let consumer = start_consumer(&channel, &queue).await?;
            let presence = Arc::new(Presence::announce(&self.connection, queue.clone()).await?);
            let mut queues = vec![read_shared_queue(
                consumer.activate(),
                QueueReader::new(channel, queue, &presence),
                self.publisher.clone(),
            )];
            for suffix in &from.suffixes()[1..] {
                let (channel, queue) = (self.channel(1).await?, queue_name(from, suffix));
                queues.push(read_shard_queue(QueueReader::new(channel, queue, &presence)));
            }
            lapin::Result::Ok(select_all(queues).boxed())
        };
        Box::pin(async { consume.await.map_err(broker_error) })
    }
}

fn queue_name(address: &Address, suffix: &str) -> ShortString {
    match address.kind {
        AddressKind::Topic => format!("{}.For.{}{suffix}", address.name, address.reader).into(),
        _ => format!("{}{suffix}", address.name).into(),
    }
}
