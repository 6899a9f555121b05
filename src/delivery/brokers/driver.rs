//! What each kind of broker must implement, and what the implementations share.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use tokio::time::Instant;

use super::address::Address;
use super::fingerprint::Fingerprint;
use crate::error::{Code, Error, Result};

/// The broker-level header that says why a message is a dead letter.
pub const CAUSE_HEADER: &str = "sidecar-error";
/// How long replies are kept for a sidecar that does not come back.
pub const REPLY_TTL: Duration = Duration::from_secs(7 * 24 * 3600);
/// A driver may send acknowledgements in the background, but within this time.
pub const ACK_FLUSH_DELAY: Duration = Duration::from_millis(250);
/// How long a consumer that is leaving keeps its share of an address, for the messages that it still works on.
#[cfg(any(feature = "kafka", feature = "pulsar"))]
pub const HANDOVER_TIMEOUT: Duration = Duration::from_secs(30);

/// One connection to a broker. After an error that is not the message's own fault, `BrokerClient` opens another.
pub trait Driver: Send + Sync {
    /// Creates the queues, streams or topics that an address needs in order to keep messages, unless they exist.
    fn declare<'a>(&'a self, address: &'a Address) -> BoxFuture<'a, Result<()>>;

    /// Ready once the broker has confirmed that it keeps the message. Many may be in flight at once.
    fn publish<'a>(&'a self, to: &'a Address, message: &'a OutgoingMessage) -> BoxFuture<'a, Result<()>>;

    /// Like `publish`, for an address that may not exist. That must not fail other messages.
    fn try_publish<'a>(&'a self, to: &'a Address, message: &'a OutgoingMessage) -> BoxFuture<'a, Result<()>> {
        self.publish(to, message)
    }

    /// Makes a topic keep its events for `topic.reader` from now on, without consuming any.
    fn register<'a>(&'a self, topic: &'a Address) -> BoxFuture<'a, Result<()>>;

    /// Consumes an address together with its reader's other replicas, with up to `prefetch` messages unacknowledged
    /// here. Those of a session come in order, and to one replica at a time. Leases stay valid after the stream is
    /// dropped.
    fn consume<'a>(&'a self, from: &'a Address, prefetch: u16) -> BoxFuture<'a, Result<MessageStream>>;
}

pub type MessageStream = BoxStream<'static, Result<IncomingMessage>>;

pub struct OutgoingMessage {
    pub document: Bytes,
    pub session: Option<String>,
    /// The value of `CAUSE_HEADER`.
    pub cause: Option<String>,
}

pub struct IncomingMessage {
    pub document: Bytes,
    /// Set if the broker's own framing cannot be read. `document` is then the raw bytes.
    pub unreadable: Option<Error>,
    /// Whether a consumer may have had it before, if the broker can tell.
    pub redelivered: Option<bool>,
    pub lease: Box<dyn Lease>,
}

/// A consumer's claim on one message. If acknowledging it fails, the broker delivers the message again.
pub trait Lease: Send + Sync {
    /// The earliest that the broker may have started to time the lease.
    fn since(&self) -> Instant {
        Instant::now()
    }

    /// Says that the message is still being worked on, and returns whether it stays with this consumer. The default
    /// is for a broker that vouches for no message to begin with.
    fn extend(&self) -> BoxFuture<'_, bool> {
        Box::pin(async { true })
    }

    /// Whether the broker can rule out that another replica has had a copy of this message.
    fn is_first<'a>(&'a self, _: &'a Fingerprint) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async { Ok(false) })
    }

    /// Confirms `IncomingMessage::redelivered`, for a broker that can forget a delivery.
    fn is_first_delivery(&self) -> BoxFuture<'_, Result<bool>> {
        Box::pin(async { Ok(true) })
    }

    fn acknowledge(self: Box<Self>) -> BoxFuture<'static, ()>;

    /// Returns the message to the broker. This is called only after the stream is dropped, so a driver may leave it
    /// until the last lease is gone too.
    fn requeue(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async {})
    }
}

/// An error of the broker or the connection, and not of the message.
pub fn broker_error(cause: impl std::fmt::Display) -> Error {
    Code::Unreachable.because(cause)
}

pub fn too_large(message: &OutgoingMessage, cause: impl std::fmt::Display) -> Error {
    Code::TooLarge.because(format!("it takes no message of {} bytes: {cause}", message.document.len()))
}

pub fn read_file(path: &std::path::Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|error| broker_error(format!("cannot read {}: {error}", path.display())))
}
