//! The HTTP+SSE transport, in which one stream carries the answers to all of a session's requests.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use http::{Response, StatusCode};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use url::{Position, Url};

use super::exchange::Source;
use crate::error::Result;
use crate::inbound::rpc::{Answer, RpcMessage};
use crate::panics;
use crate::protocol::EventReader;
use crate::transport::{Body, BodyBuffer};

pub const SSE_PATH: &str = "/sse";
/// In place of a request's id: for the messages that belong to no request.
pub const UNASKED: u64 = 0;
const QUEUE: usize = 64;

/// By request id. `None` once the stream has ended.
type Subscribers = Arc<Mutex<Option<HashMap<u64, mpsc::Sender<Bytes>>>>>;

/// Reads the event with which the stream starts. Only its path and query are used, whatever host it names.
pub async fn read_endpoint(
    response: Response<Body>,
    buffer: &BodyBuffer,
) -> Result<Result<(EventReader, String), Answer>> {
    if !response.status().is_success() {
        return Answer::from_failure(response, buffer).await.map(Err);
    }
    let mut reader = EventReader::new(response, buffer);
    let event = if reader.is_stream() { reader.next().await? } else { None };
    let target = event.filter(|event| event.name == "endpoint").and_then(|event| {
        let url = Url::parse("http://agent/").ok()?.join(str::from_utf8(&event.data).ok()?.trim()).ok()?;
        Some(url[Position::BeforePath..Position::AfterQuery].to_owned())
    });
    Ok(target.map(|target| (reader, target)).ok_or_else(|| Answer::not_rpc(StatusCode::OK, Bytes::new())))
}

pub struct SseChannel {
    subscribers: Subscribers,
    _reading: AbortOnDropHandle<()>,
}

impl SseChannel {
    pub fn new(reader: EventReader) -> Self {
        let subscribers = Arc::new(Mutex::new(Some(HashMap::new())));
        let reading = tokio::spawn(panics::contained(distribute(reader, subscribers.clone())));
        Self { subscribers, _reading: AbortOnDropHandle::new(reading) }
    }

    pub fn is_closed(&self) -> bool {
        self.subscribers.lock().is_none()
    }

    pub fn subscribe(&self, id: u64) -> Subscription {
        let (sender, messages) = mpsc::channel(QUEUE);
        if let Some(subscribers) = &mut *self.subscribers.lock() {
            subscribers.retain(|_, sender| !sender.is_closed());
            subscribers.insert(id, sender);
        }
        Subscription(messages)
    }
}

pub struct Subscription(mpsc::Receiver<Bytes>);

impl Subscription {
    pub async fn next(&mut self) -> Option<Bytes> {
        self.0.recv().await
    }
}

impl From<Subscription> for Source {
    fn from(subscription: Subscription) -> Self {
        Self::Channel(subscription)
    }
}

async fn distribute(mut reader: EventReader, subscribers: Subscribers) {
    while let Ok(Some(event)) = reader.next().await {
        let Some(message) = RpcMessage::parse(&event.data) else { continue };
        let id = match &message.method {
            None => message.id.and_then(|id| id.get().parse().ok()),
            Some(_) => message.params.and_then(|params| {
                serde_json::from_str::<Value>(params.get()).ok()?["progressToken"].as_u64()
            }),
        };
        let sender = subscribers.lock().as_ref().and_then(|subscribers| {
            let mut open = subscribers.values().filter(|sender| !sender.is_closed());
            // Any reader can act on a message that belongs to no request.
            id.map_or_else(|| open.next(), |id| subscribers.get(&id)).cloned()
        });
        // A caller that reads slowly loses progress, and holds up no other call. One place is kept for its answer.
        if let Some(sender) = sender.filter(|sender| message.method.is_none() || sender.capacity() > 1) {
            let _ = sender.try_send(event.data.clone());
        }
    }
    *subscribers.lock() = None;
}
