//! What an agent's replicas record together, in order to recognize repeats. Each record is a stream with a subject for
//! each entry, which only the first to publish there gets.

use std::time::Duration;

use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream::{DiscardPolicy, RetentionPolicy};
use async_nats::jetstream::{self, stream};
use bytes::Bytes;
use tokio::sync::Mutex;

use super::Streams;
use crate::context::stable_hash;
use crate::delivery::brokers::driver::broker_error;
use crate::delivery::brokers::fingerprint::Fingerprint;
use crate::error::Result;

/// How far a sender's clock may be ahead.
const SKEW: Duration = Duration::from_secs(crate::seal::MAX_CLOCK_SKEW_SECS);
/// Short, as the server holds each entry's subject in memory. A message that waits longer is only marked.
const MESSAGES_MAX_AGE: Duration = Duration::from_mins(15);
/// These do not expire, as an outage may be of any length. After one, the deliveries that the server has forgotten
/// are the first that it repeats.
const MAX_DELIVERIES: i64 = 100_000;

/// Tells an entry's writer, so that a retry after a lost confirmation knows the entry as its own.
pub type LeaseId = [u8; 8];

pub struct SharedRecords {
    /// Signed messages, which anyone who can publish can copy.
    messages: Record,
    /// Deliveries of unsigned messages. The server saves its own count only after it has made them, so a crash or a
    /// new leader can set that back to 1.
    deliveries: Record,
}

impl SharedRecords {
    pub fn new(streams: &Streams, reader: &str) -> Self {
        let record = |kind: &str, limits| {
            let prefix = format!("a2a.{kind}.{reader}");
            let (name, subjects) = (format!("a2a_{kind}_{reader}"), vec![format!("{prefix}.*")]);
            let config = stream::Config { name, subjects, ..limits };
            Record { streams: streams.clone(), prefix, config, max_age: Mutex::default() }
        };
        Self {
            messages: record("seen", stream::Config { max_age: MESSAGES_MAX_AGE, ..Default::default() }),
            deliveries: record(
                "delivered",
                stream::Config { max_messages: MAX_DELIVERIES, ..Default::default() },
            ),
        }
    }

    /// Records a message, and says whether it is new. One that an expired entry could have named is not.
    pub async fn insert_message(&self, message: &Fingerprint, lease: LeaseId) -> Result<bool> {
        let max_age = self.messages.insert(&message.id, lease).await?;
        Ok(max_age.is_some_and(|max_age| message.age() + SKEW < max_age))
    }

    /// Records the delivery of `message`, and says whether it is the first.
    pub async fn insert_delivery(&self, message: &jetstream::Message, lease: LeaseId) -> Result<bool> {
        let Ok(info) = message.info() else { return Ok(false) };
        // The time tells apart the messages of a stream that was made anew.
        let (sequence, stored) = (info.stream_sequence, info.published.unix_timestamp_nanos());
        let id = stable_hash(&[info.stream.as_bytes(), &sequence.to_be_bytes(), &stored.to_be_bytes()]);
        Ok(self.deliveries.insert(&format!("{id:x}"), lease).await?.is_some())
    }
}

struct Record {
    streams: Streams,
    prefix: String,
    config: stream::Config,
    /// The stream's own, which its operator may have changed, once the stream is known to be there.
    max_age: Mutex<Option<Duration>>,
}

impl Record {
    /// Returns how long entries are kept, or `None` if another lease has the entry `id`.
    async fn insert(&self, id: &str, lease: LeaseId) -> Result<Option<Duration>> {
        let insert = async {
            let max_age = self.declare().await?;
            Ok(self.claim(format!("{}.{id}", self.prefix), lease).await?.then_some(max_age))
        };
        let result: Result<_> = insert.await;
        if result.is_err() {
            *self.max_age.lock().await = None;
        }
        result.map_err(|error| error.about(format_args!("cannot publish to {}.*", self.prefix)))
    }

    async fn declare(&self) -> Result<Duration> {
        let mut known = self.max_age.lock().await;
        if let Some(max_age) = *known {
            return Ok(max_age);
        }
        let stream = Box::pin(self.streams.ensure(self.config.clone())).await?;
        let max_age = keeps_entries_for(&stream.cached_info().config);
        if max_age.is_zero() && !keeps_entries_for(&self.config).is_zero() {
            tracing::warn!(
                stream = self.config.name,
                cause = "it needs `retention: limits`, and `discard: new` with a limit on its size",
                "the stream may forget entries early, so all its messages count as possible copies"
            );
        }
        Ok(*known.insert(max_age))
    }

    async fn claim(&self, subject: String, lease: LeaseId) -> Result<bool> {
        let context = &self.streams.context;
        let entry =
            PublishMessage::build().payload(Bytes::copy_from_slice(&lease)).expected_last_subject_sequence(0);
        match context.send_publish(subject.clone(), entry).await.map_err(broker_error)?.await {
            Err(error) if error.kind() == PublishErrorKind::WrongLastSequence => {
                let stream = context.get_stream_no_info(&self.config.name).await.map_err(broker_error)?;
                let entry = stream.get_last_raw_message_by_subject(&subject).await;
                Ok(entry.is_ok_and(|entry| entry.payload == lease[..]))
            }
            confirmed => confirmed.map(|_| true).map_err(broker_error),
        }
    }
}

/// How long a stream is sure to keep an entry.
fn keeps_entries_for(config: &stream::Config) -> Duration {
    let has_size_limit = config.max_messages > 0 || config.max_bytes > 0;
    if config.retention != RetentionPolicy::Limits || has_size_limit && config.discard == DiscardPolicy::Old {
        Duration::ZERO
    } else if config.max_age.is_zero() {
        Duration::MAX
    } else {
        config.max_age
    }
}
