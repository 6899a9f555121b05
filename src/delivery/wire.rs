//! The protocol between an outbox and an inbox.
//!
//! The outbox posts a `Batch`. The response is a stream of `BatchEvent`s: first that each message is stored, then
//! each attempt that is to be retried and what the agent streams for a task, then its outcome.
//!
//! If the stream breaks, the outbox posts what is unfinished again. The inbox knows a message
//! by its key, so a repeat only subscribes to its events again, and a message that the inbox has lost is restored.

use bytes::{Buf, Bytes, BytesMut};
use prost::Message as _;

use super::attempt_report::AttemptReport;
use super::message::unreadable;
use crate::error::{Code, Error, Result};
use crate::protocol::sse::SseEvent;
use crate::transport::Body;

/// The value of `sidecar-control` on a batch.
pub const BATCH_CONTROL: &str = "deliver";
pub const MAX_ITEMS: usize = 256;
pub const MAX_CONFIRMATIONS: usize = 2048;
/// A batch is no larger than this, unless it is one message.
pub const MAX_BYTES: usize = 1 << 20;

#[derive(Clone, prost::Message)]
pub struct Batch {
    /// The store that the batch is meant for.
    #[prost(fixed64, tag = 1)]
    pub store: u64,
    /// The sender's own store.
    #[prost(fixed64, tag = 2)]
    pub origin: u64,
    /// The largest event that the sender reads.
    #[prost(uint64, tag = 3)]
    pub max_event: u64,
    #[prost(message, repeated, tag = 4)]
    pub items: Vec<BatchItem>,
    /// Identifies this batch in its renewals.
    #[prost(fixed64, tag = 5)]
    pub token: u64,
    /// Set in a renewal, which has no items: `failover_ms` starts again for the batch with this token.
    #[prost(uint64, tag = 6)]
    pub renew_ms: u64,
    /// Outcomes of earlier batches that the sender has stored, so that the inbox may drop their replies.
    #[prost(message, repeated, tag = 7)]
    pub confirmations: Vec<Confirmation>,
}

#[derive(Clone, prost::Message)]
pub struct Confirmation {
    /// From the outcome's `BatchEvent`.
    #[prost(int64, tag = 1)]
    pub row: i64,
    /// The message's id, as the row may have been reused.
    #[prost(string, tag = 2)]
    pub id: String,
}

#[derive(Clone, prost::Message)]
pub struct BatchItem {
    /// An encoded `StoredMessage`.
    #[prost(bytes = "bytes", tag = 1)]
    pub message: Bytes,
    #[prost(message, required, tag = 2)]
    pub terms: DeliveryTerms,
    /// How often it was sent anew from the start. A later round runs again what ended without success.
    #[prost(uint32, tag = 3)]
    pub round: u32,
    /// It was sent to this store before, so if the store does not have it, it may have run and been lost.
    #[prost(bool, tag = 4)]
    pub resent: bool,
    /// It may have run elsewhere.
    #[prost(bool, tag = 5)]
    pub redelivered: bool,
    #[prost(bool, tag = 6)]
    pub cancel: bool,
}

/// The sender's policy. It has durations and not dates, so that the two clocks need not agree.
#[derive(Clone, Copy, prost::Message)]
pub struct DeliveryTerms {
    /// What is left of `max_age`.
    #[prost(uint64, tag = 1)]
    pub life_ms: u64,
    /// For one attempt; 0 for none.
    #[prost(uint64, tag = 2)]
    pub timeout_ms: u64,
    #[prost(uint32, tag = 3)]
    pub max_attempts: u32,
    /// For at least this long after a batch, its messages go to no other store.
    #[prost(uint64, tag = 4)]
    pub failover_ms: u64,
    /// How long the message has waited so far.
    #[prost(uint64, tag = 5)]
    pub age_ms: u64,
    /// Only in the inbox: a broker may bring copies of it for all its life, so its outcome is kept for as long.
    #[prost(bool, tag = 14)]
    pub is_from_broker: bool,
    /// Only in the inbox: the store that sent the message, which a later reply must reach.
    #[prost(fixed64, optional, tag = 15)]
    pub origin: Option<u64>,
}

/// With neither an outcome nor a refusal, it says that the message is stored.
#[derive(prost::Message)]
pub struct BatchEvent {
    /// The message's index in the batch.
    #[prost(uint32, tag = 1)]
    pub index: u32,
    /// An encoded `Outcome`.
    #[prost(bytes = "bytes", optional, tag = 2)]
    pub outcome: Option<Bytes>,
    /// An error as JSON. With `delivered: no`, this store does not have the message.
    #[prost(string, optional, tag = 3)]
    refusal: Option<String>,
    /// With an outcome, its row in the inbox.
    #[prost(int64, tag = 4)]
    pub row: i64,
    /// An attempt that has failed, and is not the last.
    #[prost(message, optional, boxed, tag = 5)]
    pub retried: Option<Box<AttemptReport>>,
    /// Only for the message of a task.
    #[prost(message, optional, tag = 6)]
    pub update: Option<StreamUpdate>,
}

/// What an agent has streamed of a reply that has not ended: its progress, or events of its own.
#[derive(Clone, prost::Message)]
pub struct StreamUpdate {
    /// A `Progress`, as JSON.
    #[prost(string, tag = 1)]
    pub progress: String,
    /// How many events of this attempt came before `events`.
    #[prost(uint32, tag = 2)]
    pub first: u32,
    #[prost(message, repeated, tag = 3)]
    pub events: Vec<StreamEvent>,
}

#[derive(Clone, prost::Message)]
pub struct StreamEvent {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub data: String,
}

impl From<SseEvent<'_>> for StreamEvent {
    fn from(SseEvent { name, data, .. }: SseEvent) -> Self {
        Self { name: String::from_utf8_lossy(name).into(), data: String::from_utf8_lossy(data).into() }
    }
}

impl BatchEvent {
    pub fn stored(index: u32) -> Self {
        Self { index, ..Self::default() }
    }

    pub fn finished(index: u32, outcome: Bytes, row: i64) -> Self {
        Self { index, outcome: Some(outcome), row, ..Self::default() }
    }

    pub fn retried(index: u32, attempt: Box<AttemptReport>) -> Self {
        Self { index, retried: Some(attempt), ..Self::default() }
    }

    pub fn updated(index: u32, update: StreamUpdate) -> Self {
        Self { index, update: Some(update), ..Self::default() }
    }

    pub fn refused(index: u32, error: &Error) -> Self {
        Self { index, refusal: serde_json::to_string(error).ok(), ..Self::default() }
    }

    pub fn error(&self) -> Option<Error> {
        // An error code of a later release is treated as temporary.
        let unknown = |json: &str| Code::Overloaded.because(json).delivered(crate::error::Delivered::Maybe);
        self.refusal.as_deref().map(|json| serde_json::from_str(json).unwrap_or_else(|_| unknown(json)))
    }
}

/// Reads events from a response.
pub struct EventReader {
    body: Body,
    unread: BytesMut,
    max_event: usize,
}

impl EventReader {
    pub fn new(body: Body, max_event: usize) -> Self {
        Self { body, unread: BytesMut::new(), max_event }
    }

    /// All events that have arrived, at least one. It loses nothing if it is cancelled.
    pub async fn next(&mut self) -> Result<Vec<BatchEvent>> {
        loop {
            let events =
                std::iter::from_fn(|| self.decode_buffered().transpose()).collect::<Result<Vec<_>>>()?;
            if !events.is_empty() {
                return Ok(events);
            }
            let data = self
                .body
                .data()
                .await
                .ok_or_else(|| Code::Unreachable.because("the recipient's sidecar has stopped"));
            self.unread.extend_from_slice(&data??);
        }
    }

    fn decode_buffered(&mut self) -> Result<Option<BatchEvent>> {
        let mut rest = &self.unread[..];
        let length = match prost::decode_length_delimiter(&mut rest) {
            Ok(length) if length > self.max_event => return Err(unreadable("an event is too long")),
            Ok(length) if length <= rest.len() => length,
            // A length takes at most ten bytes.
            Err(error) if self.unread.len() >= 10 => return Err(unreadable(error)),
            _ => return Ok(None),
        };
        self.unread.advance(self.unread.len() - rest.len());
        BatchEvent::decode(self.unread.split_to(length).freeze()).map(Some).map_err(unreadable)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn events_are_read_alike_however_the_stream_is_cut(sizes in prop::collection::vec(0usize..300, 0..6), cut in 1usize..200) {
            let event = |size: &usize| BatchEvent::finished(7, vec![1; *size].into(), 1).encode_length_delimited_to_vec();
            let stream: Vec<u8> = sizes.iter().flat_map(event).collect();
            let chunks: Vec<_> = stream.chunks(cut).map(|chunk| Ok(Bytes::copy_from_slice(chunk))).collect();
            let mut events = EventReader::new(Body::stream(futures_util::stream::iter(chunks)), 1000);
            let read = std::iter::from_fn(|| events.next().now_or_never().unwrap().ok()).flatten();
            prop_assert_eq!(read.map(|event| event.outcome.unwrap().len()).collect::<Vec<_>>(), sizes);
        }
    }
}
