//! The latest deliveries of unsigned messages to any replica of an agent, as a stream with a subject for each.
//!
//! The server saves its own count of deliveries only after it has made them, so a crash or a new leader can set that
//! back to 1. An entry here is as safe as any message that it has confirmed.

use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::{self, stream};
use bytes::Bytes;
use tokio::sync::Mutex;

use super::Streams;
use crate::context::stable_hash;
use crate::delivery::brokers::driver::broker_error;
use crate::error::Result;

/// Entries do not expire, as an outage may be of any length. After one, the deliveries that the server has forgotten
/// are the first that it repeats.
const MAX_ENTRIES: i64 = 100_000;

pub struct Deliveries {
    streams: Streams,
    reader: String,
    is_declared: Mutex<bool>,
}

impl Deliveries {
    pub fn new(streams: Streams, reader: &str) -> Self {
        Self { streams, reader: reader.to_owned(), is_declared: Mutex::default() }
    }

    /// Records the delivery of `message`, and says whether it is the first. See `NatsLease::id` for `lease`.
    pub async fn insert(&self, message: &jetstream::Message, lease: Bytes) -> Result<bool> {
        let Ok(info) = message.info() else { return Ok(false) };
        // The time tells apart the messages of a stream that was made anew.
        let (sequence, stored) = (info.stream_sequence, info.published.unix_timestamp_nanos());
        let id = stable_hash(&[info.stream.as_bytes(), &sequence.to_be_bytes(), &stored.to_be_bytes()]);
        let insert = async {
            self.declare().await?;
            let subject = format!("a2a.delivered.{}.{id:x}", self.reader);
            let entry = PublishMessage::build().payload(lease.clone()).expected_last_subject_sequence(0);
            match self.streams.context.send_publish(subject.clone(), entry).await.map_err(broker_error)?.await
            {
                Err(error) if error.kind() == PublishErrorKind::WrongLastSequence => {
                    let stream =
                        self.streams.context.get_stream_no_info(self.name()).await.map_err(broker_error)?;
                    Ok(stream
                        .get_last_raw_message_by_subject(&subject)
                        .await
                        .is_ok_and(|entry| entry.payload == lease))
                }
                confirmed => confirmed.map(|_| true).map_err(broker_error),
            }
        };
        let result: Result<bool> = insert.await;
        if result.is_err() {
            *self.is_declared.lock().await = false;
        }
        result.map_err(|error| error.about(format_args!("cannot publish to a2a.delivered.{}.*", self.reader)))
    }

    fn name(&self) -> String {
        format!("a2a_delivered_{}", self.reader)
    }

    async fn declare(&self) -> Result<()> {
        let mut is_declared = self.is_declared.lock().await;
        if !*is_declared {
            let config = stream::Config {
                name: self.name(),
                subjects: vec![format!("a2a.delivered.{}.*", self.reader)],
                max_messages: MAX_ENTRIES,
                ..Default::default()
            };
            self.streams.ensure(config).await?;
            *is_declared = true;
        }
        Ok(())
    }
}
