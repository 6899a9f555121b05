//! The signed messages that any replica of an agent has had lately, as a stream that refuses duplicates.

use std::time::Duration;

use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream;
use bytes::Bytes;
use tokio::sync::Mutex;

use super::Streams;
use crate::delivery::brokers::driver::broker_error;
use crate::delivery::brokers::fingerprint::Fingerprint;
use crate::error::Result;

/// The server holds an entry in memory for each message of this time.
const WINDOW: Duration = Duration::from_secs(15 * 60);
/// How far a sender's clock may be ahead.
const SKEW: Duration = Duration::from_secs(crate::seal::MAX_CLOCK_SKEW_SECS);

pub struct SeenMessages {
    streams: Streams,
    reader: String,
    /// The stream's own window, once the stream is known to be there.
    window: Mutex<Option<Duration>>,
}

impl SeenMessages {
    pub fn new(streams: Streams, reader: &str) -> Self {
        Self { streams, reader: reader.to_owned(), window: Mutex::default() }
    }

    /// Records a message, and says whether it is new. One that an expired entry could have named is not. See
    /// `NatsLease::id` for `lease`.
    pub async fn insert(&self, message: &Fingerprint, lease: Bytes) -> Result<bool> {
        let subject = format!("a2a.seen.{}", self.reader);
        let insert = async {
            let window = self.window(&subject).await?;
            let entry = PublishMessage::build().payload(lease.clone()).message_id(&message.id);
            let sent =
                self.streams.context.send_publish(subject.clone(), entry).await.map_err(broker_error)?;
            let confirmed = sent.await.map_err(broker_error)?;
            let is_own = !confirmed.duplicate || {
                let stream =
                    self.streams.context.get_stream_no_info(confirmed.stream).await.map_err(broker_error)?;
                stream.get_raw_message(confirmed.sequence).await.is_ok_and(|entry| entry.payload == lease)
            };
            Result::<_>::Ok(is_own && message.age() + SKEW < window)
        };
        let result = insert.await;
        if result.is_err() {
            *self.window.lock().await = None;
        }
        result.map_err(|error| error.about(format_args!("cannot publish to {subject}")))
    }

    async fn window(&self, subject: &str) -> Result<Duration> {
        let mut known = self.window.lock().await;
        if let Some(window) = *known {
            return Ok(window);
        }
        let config = stream::Config {
            name: format!("a2a_seen_{}", self.reader),
            subjects: vec![subject.to_owned()],
            max_age: WINDOW,
            duplicate_window: WINDOW,
            ..Default::default()
        };
        Ok(*known.insert(self.streams.ensure(config).await?.cached_info().config.duplicate_window))
    }
}
