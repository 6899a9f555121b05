//! Reads one queue of RabbitMQ, and acknowledges its messages.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::try_unfold;
use lapin::message::Delivery;
use lapin::options::BasicNackOptions;
use lapin::types::{AMQPValue, ShortString};
use lapin::{Acker, Channel, Consumer};
use tokio::sync::oneshot;

use super::frames::REPLACED;
use super::liveness::Liveness;
use super::presence::Presence;
use super::publisher::AmqpPublisher;
use crate::delivery::brokers::driver::{
    CAUSE_HEADER, IncomingMessage, Lease, MessageStream, OutgoingMessage, broker_error,
};
use crate::delivery::brokers::fingerprint::Fingerprint;
use crate::error::Result;

/// A message that a quorum queue has delivered this often is published again. RabbitMQ 4 drops it after 20 times.
const MAX_DELIVERIES: i64 = 3;

/// In a task of its own: if `basic_consume` is dropped midway, lapin keeps a consumer that no one reads or cancels.
pub async fn start_consumer(channel: &Channel, queue: &ShortString) -> lapin::Result<StandbyConsumer> {
    let (channel, queue) = (channel.clone(), queue.clone());
    let starting = tokio::spawn(async move {
        let consumer =
            channel.basic_consume(queue, "".into(), Default::default(), Default::default()).await?;
        Ok(StandbyConsumer { consumer, channel: Some(channel) })
    });
    starting.await.map_err(std::io::Error::from)?
}

async fn next(consumer: &mut Consumer) -> Result<Delivery> {
    consumer
        .next()
        .await
        .ok_or_else(|| broker_error("it has cancelled the subscription"))?
        .map_err(broker_error)
}

#[derive(Clone)]
pub struct QueueReader {
    channel: Channel,
    queue: ShortString,
    presence: Arc<Presence>,
    liveness: Arc<Liveness>,
}

impl QueueReader {
    pub fn new(channel: Channel, queue: ShortString, presence: &Arc<Presence>) -> Self {
        Self { channel, queue, presence: presence.clone(), liveness: Arc::default() }
    }
}

pub fn read_shared_queue(consumer: Consumer, reader: QueueReader, publisher: AmqpPublisher) -> MessageStream {
    let messages =
        try_unfold((consumer, reader, publisher), |(mut consumer, reader, publisher)| async move {
            loop {
                let delivery = next(&mut consumer).await?;
                if !republish_if_near_limit(&delivery, &reader.queue, &publisher).await {
                    return Ok(Some((
                        incoming(delivery, reader.clone(), None),
                        (consumer, reader, publisher),
                    )));
                }
            }
        });
    messages.boxed()
}

/// Replaces a message that nears the delivery limit with a copy, whose count starts at 0. The queue may be a quorum
/// queue by its virtual host's default, and the arguments of a queue that exists cannot be changed.
async fn republish_if_near_limit(
    delivery: &Delivery,
    queue: &ShortString,
    publisher: &AmqpPublisher,
) -> bool {
    let header = |name: &str| delivery.properties.headers().as_ref()?.inner().get(name);
    // The cause has the copy marked as redelivered.
    let cause = match (header("x-delivery-count").and_then(AMQPValue::as_long_long_int), header(CAUSE_HEADER))
    {
        (Some(count), _) if count >= MAX_DELIVERIES => Some(format!("it was given back {count} times")),
        // Its count was lost with its properties.
        (_, Some(AMQPValue::LongString(cause))) if cause.as_bytes() == REPLACED.as_bytes() => {
            Some("its properties were left out".to_owned())
        }
        _ => return false,
    };
    let copy = OutgoingMessage { document: delivery.data.clone().into(), session: None, cause };
    publisher.send(queue.clone(), true, &copy).await.is_ok()
        && delivery.acker.ack(Default::default()).await.is_ok()
}

/// Consumes a shard's queue, and subscribes again behind the other consumers after each message, so that replicas share its work.
pub fn read_shard_queue(reader: QueueReader) -> MessageStream {
    let messages = try_unfold(None::<oneshot::Receiver<()>>, move |last| {
        let reader = reader.clone();
        async move {
            if let Some(settled) = last {
                let _ = settled.await;
            }
            let mut standby = start_consumer(&reader.channel, &reader.queue).await.map_err(broker_error)?;
            let (delivery, (turn, settled)) = (next(&mut standby.consumer).await?, oneshot::channel());
            let consumer = standby.activate();
            Ok(Some((incoming(delivery, reader, Some((consumer, turn))), Some(settled))))
        }
    });
    messages.boxed()
}

/// A consumer that waits for its turn. If it is dropped, its channel is closed before lapin can cancel it.
///
/// A cancelled consumer keeps a message that is on its way to it, while the next one gets the message after that.
pub struct StandbyConsumer {
    consumer: Consumer,
    /// Until the turn has come.
    channel: Option<Channel>,
}

impl StandbyConsumer {
    pub fn activate(mut self) -> Consumer {
        self.channel = None;
        self.consumer.clone()
    }
}

impl Drop for StandbyConsumer {
    fn drop(&mut self) {
        if let (Some(channel), Ok(runtime)) = (self.channel.take(), tokio::runtime::Handle::try_current()) {
            let consumer = self.consumer.clone();
            runtime.spawn(async move {
                let _ = channel.close(200, "".into()).await;
                drop(consumer);
            });
        }
    }
}

fn incoming(
    delivery: Delivery,
    reader: QueueReader,
    turn: Option<(Consumer, oneshot::Sender<()>)>,
) -> IncomingMessage {
    let was_dead =
        delivery.properties.headers().as_ref().is_some_and(|headers| headers.contains_key(CAUSE_HEADER));
    IncomingMessage {
        document: delivery.data.into(),
        unreadable: None,
        redelivered: Some(delivery.redelivered || was_dead),
        lease: Box::new(AmqpLease { acker: delivery.acker, reader, turn }),
    }
}

struct AmqpLease {
    acker: Acker,
    reader: QueueReader,
    /// For a shard, the consumer whose turn it is, and what tells its stream that the turn is over.
    turn: Option<(Consumer, oneshot::Sender<()>)>,
}

impl Lease for AmqpLease {
    fn extend(&self) -> BoxFuture<'_, bool> {
        Box::pin(self.reader.liveness.check(&self.reader.channel, &self.reader.queue))
    }

    fn is_first<'a>(&'a self, message: &'a Fingerprint) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async {
            let alone_since = self.reader.presence.alone_since().await.map_err(broker_error)?;
            Ok(alone_since.is_some_and(|since| since <= message.published))
        })
    }

    fn acknowledge(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            // First, or the acknowledgement would bring the next message to this consumer.
            if let Some((consumer, _)) = &self.turn {
                let _ = self.reader.channel.basic_cancel(consumer.tag(), Default::default()).await;
            }
            let _ = self.acker.ack(Default::default()).await;
        })
    }

    fn requeue(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            match self.turn {
                // In one step, or the next consumer would get the next message before this one.
                Some(_) => drop(self.reader.channel.close(200, "".into()).await),
                None => drop(self.acker.nack(BasicNackOptions { requeue: true, multiple: false }).await),
            }
        })
    }
}
