//! RabbitMQ. An address is a routing key of one exchange, and each reader binds a queue to it and to each of its
//! shards. A shard's queue has a single active consumer, which makes way for the next after each message.

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::{select_all, try_unfold};
use lapin::message::Delivery;
use lapin::options::{BasicNackOptions, BasicPublishOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::uri::AMQPUri;
use lapin::{Acker, BasicProperties, Channel, Confirmation, Connection, Consumer, ExchangeKind};
use tokio::sync::oneshot;

use super::address::{Address, Kind};
use super::{Broker, CAUSE, Lease, Messages, Post, REPLY_LIFE, Received, read_file, too_large, trouble};
use crate::config;
use crate::error::Result;

const EXCHANGE: &str = "a2a";
const PERSISTENT: u8 = 2;
const HEARTBEAT_SECONDS: u16 = 10;

struct Amqp {
    connection: Connection,
    publisher: Channel,
}

pub async fn connect(url: &str, config: &config::Broker) -> Result<Box<dyn Broker>> {
    let mut uri: AMQPUri = url.parse().map_err(trouble)?;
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
        let connection = lapin::DefaultConnectionBuilder::new()?.with_uri(uri).with_tls_config(tls);
        let connection = connection.connect().await?;
        let publisher = connection.create_channel().await?;
        let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
        publisher
            .exchange_declare(EXCHANGE.into(), ExchangeKind::Direct, durable, FieldTable::default())
            .await?;
        publisher.confirm_select(Default::default()).await?;
        lapin::Result::Ok(Amqp { connection, publisher })
    };
    Ok(Box::new(open.await.map_err(trouble)?))
}

impl Amqp {
    /// On a channel of its own, as a refusal closes the channel.
    async fn make_queues(&self, address: &Address) -> lapin::Result<()> {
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
            } else if address.kind == Kind::Replies {
                arguments.insert("x-expires".into(), AMQPValue::LongLongInt(REPLY_LIFE.as_millis() as i64));
            }
            let (queue, key) = (queue_name(address, &suffix), format!("{}{suffix}", address.name));
            let durable = QueueDeclareOptions { durable: true, ..Default::default() };
            channel.queue_declare(queue.clone(), durable, arguments).await?;
            channel
                .queue_bind(queue, EXCHANGE.into(), key.into(), Default::default(), Default::default())
                .await?;
        }
        Ok(())
    }
}

impl Broker for Amqp {
    fn declare<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            // A topic's queues are its subscribers' to make.
            if address.kind == Kind::Topic {
                Ok(())
            } else {
                self.make_queues(address).await.map_err(trouble)
            }
        })
    }

    fn publish<'a>(&'a self, to: &'a Address, post: &'a Post) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let mut properties = BasicProperties::default()
                .with_delivery_mode(PERSISTENT)
                .with_content_type("application/json".into());
            if let Some(cause) = &post.cause {
                let mut headers = FieldTable::default();
                headers.insert(CAUSE.into(), AMQPValue::LongString(cause.as_str().into()));
                properties = properties.with_headers(headers);
            }
            let options = BasicPublishOptions { mandatory: to.kind != Kind::Topic, ..Default::default() };
            let key = to.route(post.session.as_deref()).into();
            let send =
                self.publisher.basic_publish(EXCHANGE.into(), key, options, &post.document, properties);
            match async { send.await?.await }.await {
                Ok(Confirmation::Ack(None)) => Ok(()),
                Ok(Confirmation::Ack(Some(_))) => Err(trouble(format!("the queue {} is gone", to.name))),
                Ok(_) => Err(trouble(format!("the queue {} is full or failing", to.name))),
                // It closes the channel for that, so all that were under way get the same error.
                Err(error)
                    if error.to_string().contains(&format!("message size {} ", post.document.len())) =>
                {
                    Err(too_large(post, error))
                }
                Err(error) => Err(trouble(error)),
            }
        })
    }

    fn consume<'a>(&'a self, from: &'a Address, prefetch: u16) -> BoxFuture<'a, Result<Messages>> {
        let consume = async move {
            if from.kind == Kind::Topic {
                self.make_queues(from).await?;
            }
            let mut queues = Vec::new();
            for suffix in from.suffixes() {
                let (channel, queue) = (self.connection.create_channel().await?, queue_name(from, &suffix));
                channel.basic_qos(if suffix.is_empty() { prefetch } else { 1 }, Default::default()).await?;
                queues.push(match suffix.is_empty() {
                    true => shared(join(&channel, &queue).await?, channel),
                    false => in_turns(channel, queue),
                });
            }
            lapin::Result::Ok(select_all(queues).boxed())
        };
        Box::pin(async { consume.await.map_err(trouble) })
    }
}

fn queue_name(address: &Address, suffix: &str) -> ShortString {
    match address.kind {
        Kind::Topic => format!("{}.For.{}{suffix}", address.name, address.reader).into(),
        _ => format!("{}{suffix}", address.name).into(),
    }
}

async fn join(channel: &Channel, queue: &ShortString) -> lapin::Result<Consumer> {
    channel.basic_consume(queue.clone(), "".into(), Default::default(), Default::default()).await
}

async fn next(consumer: &mut Consumer) -> Result<Delivery> {
    consumer.next().await.ok_or_else(|| trouble("it has cancelled the subscription"))?.map_err(trouble)
}

fn shared(consumer: Consumer, channel: Channel) -> Messages {
    let messages = try_unfold((consumer, channel), |(mut consumer, channel)| async move {
        let message = received(next(&mut consumer).await?, channel.clone(), None);
        Ok(Some((message, (consumer, channel))))
    });
    messages.boxed()
}

/// Joins the line of a shard's consumers again after each message, so that replicas share its work.
fn in_turns(channel: Channel, queue: ShortString) -> Messages {
    let messages = try_unfold(None::<oneshot::Receiver<()>>, move |last| {
        let (channel, queue) = (channel.clone(), queue.clone());
        async move {
            if let Some(settled) = last {
                let _ = settled.await;
            }
            let mut consumer = join(&channel, &queue).await.map_err(trouble)?;
            let (delivery, (turn, settled)) = (next(&mut consumer).await?, oneshot::channel());
            Ok(Some((received(delivery, channel, Some((consumer, turn))), Some(settled))))
        }
    });
    messages.boxed()
}

fn received(delivery: Delivery, channel: Channel, turn: Option<(Consumer, oneshot::Sender<()>)>) -> Received {
    let was_dead = delivery.properties.headers().as_ref().is_some_and(|headers| headers.contains_key(CAUSE));
    Received {
        document: delivery.data.into(),
        redelivered: delivery.redelivered || was_dead,
        lease: Box::new(Held { acker: delivery.acker, channel, turn }),
    }
}

struct Held {
    acker: Acker,
    channel: Channel,
    /// For a shard, the consumer whose turn it is, and what tells its stream that the turn is over.
    turn: Option<(Consumer, oneshot::Sender<()>)>,
}

impl Lease for Held {
    fn acknowledge(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            // First, or the acknowledgement would bring the next message to this consumer.
            if let Some((consumer, _)) = &self.turn {
                let _ = self.channel.basic_cancel(consumer.tag(), Default::default()).await;
            }
            let _ = self.acker.ack(Default::default()).await;
        })
    }

    fn give_back(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            match self.turn {
                // In one step, or the next consumer would get the next message before this one.
                Some(_) => drop(self.channel.close(200, "".into()).await),
                None => drop(self.acker.nack(BasicNackOptions { requeue: true, multiple: false }).await),
            }
        })
    }
}
