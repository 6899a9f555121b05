//! The MCP client with which the sidecar asks its own agent what it serves, and runs its tools.

mod connect;
mod exchange;
mod sse;

use std::sync::Arc;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method, Response};
use serde_json::Value;

pub use self::connect::Connector;
pub use self::exchange::{Exchange, Message, Request};
pub use self::sse::SSE_PATH;
use self::sse::SseChannel;
use crate::error::Result;
use crate::inbound::app::AppClient;
use crate::inbound::rpc::{self, Answer};
use crate::protocol::EventReader;
use crate::protocol::mcp::{SESSION, STATELESS, WITH_HANDSHAKE};
pub use crate::skills::McpTransport as Transport;
use crate::transport::headers::is_event_stream;
use crate::transport::{Body, BodyBuffer, Head};

const CLIENT_INFO: &str = concat!(r#"{"name":"a2a-sidecar","version":""#, env!("CARGO_PKG_VERSION"), r#""}"#);
const EVENTS: HeaderValue = HeaderValue::from_static("text/event-stream");
const MAX_PAGES: usize = 100;
const MAX_LIST: usize = 32 << 20;

/// Dropping it ends the session at the server.
pub struct McpSession {
    pub app: Arc<AppClient>,
    pub transport: Transport,
    /// The result of `initialize` or `server/discover`.
    pub server: Value,
    buffer: BodyBuffer,
    /// For a message that is part of no call. It has the headers of whoever opened the session.
    head: Head,
    /// What every request carries: the version and the session's id.
    own_headers: HeaderMap,
    channel: Option<SseChannel>,
}

impl McpSession {
    /// Where its messages are posted.
    pub fn path(&self) -> &str {
        self.head.target.path()
    }

    /// Whether `answer` says that the server does not know this session, and so has not run the request. The
    /// specification asks for 404, and the SDKs' examples answer 400.
    pub fn is_lost(&self, answer: &Answer) -> bool {
        matches!(answer.status().as_u16(), 400 | 404)
            && (self.own_headers.contains_key(SESSION) || self.channel.is_some())
    }

    /// The items in the member `kind` of `method`'s pages.
    pub async fn list(self: &Arc<Self>, method: &str, kind: &str) -> Result<Result<Vec<Value>, Answer>> {
        let (mut items, mut cursor, mut size) = (Vec::new(), None::<String>, 0);
        for _ in 0..MAX_PAGES {
            let mut request = Request::new(method);
            cursor.iter().for_each(|cursor| request.params.string("cursor", cursor));
            let result = match self.send(request).answer().await? {
                Answer::Result(result) => result,
                answer if answer.code() == Some(rpc::METHOD_NOT_FOUND) => return Ok(Ok(items)),
                answer => return Ok(Err(answer)),
            };
            size += result.len();
            if size > MAX_LIST {
                break;
            }
            let mut page: Value = serde_json::from_slice(&result).unwrap_or_default();
            cursor = page["nextCursor"].as_str().filter(|cursor| !cursor.is_empty()).map(Into::into);
            match page.get_mut(kind) {
                Some(Value::Array(more)) => items.append(more),
                _ => return Err(rpc::unreadable(format_args!("`{method}` gave no list"))),
            }
            if cursor.is_none() {
                return Ok(Ok(items));
            }
        }
        Err(rpc::unreadable(format_args!("`{method}` has over {MAX_PAGES} pages or {} MiB", MAX_LIST >> 20)))
    }

    /// Starts to listen for `notifications/tools/list_changed`. It is in effect once this returns.
    pub async fn listen(self: &Arc<Self>) -> Result<Option<Exchange>> {
        let source = match &self.channel {
            Some(channel) => return Ok(Some(Exchange::listening(self, channel.subscribe(sse::UNASKED)))),
            None if self.transport == Transport::Handshake => self.open_stream(None).await?,
            None => {
                let mut request = Request::new(crate::config::mcp::SUBSCRIPTIONS);
                request.params.raw("notifications", br#"{"toolsListChanged":true}"#);
                let mut exchange = self.send(request);
                let is_acknowledged = matches!(exchange.next().await?, Message::Notification { .. });
                return Ok(is_acknowledged.then_some(exchange));
            }
        };
        Ok(source.map(|reader| Exchange::listening(self, reader)))
    }

    /// Sends `request` once its exchange is first read.
    pub fn send(self: &Arc<Self>, request: Request) -> Exchange {
        Exchange::new(self, request)
    }

    /// Sends a notification, or the response to a request of the server.
    async fn tell(&self, message: Value) -> Result<()> {
        let response = self.post(self.head.headers.clone(), message.to_string().into()).await?;
        EventReader::new(response, &self.buffer).finish();
        Ok(())
    }

    async fn post(&self, mut headers: HeaderMap, body: Bytes) -> Result<Response<Body>> {
        headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(CONTENT_LENGTH, body.len().into());
        self.app.send(self.head_for(Method::POST, headers), body.into()).await
    }

    /// The session's `GET` stream, or with `last_id` the rest of a stream that has ended early.
    async fn open_stream(&self, last_id: Option<&str>) -> Result<Option<EventReader>> {
        let mut headers = self.head.headers.clone();
        headers.insert(ACCEPT, EVENTS);
        if let Some(id) = last_id.and_then(|id| id.parse().ok()) {
            headers.insert("last-event-id", id);
        }
        let response = self.app.send(self.head_for(Method::GET, headers), Body::default()).await?;
        let is_stream = response.status().is_success() && is_event_stream(response.headers());
        Ok(is_stream.then(|| EventReader::new(response, &self.buffer)))
    }

    fn head_for(&self, method: Method, mut headers: HeaderMap) -> Head {
        for (name, value) in &self.own_headers {
            headers.insert(name, value.clone());
        }
        Head { method, host: self.head.host.clone(), target: self.head.target.clone(), headers }
    }
}

impl Drop for McpSession {
    fn drop(&mut self) {
        if self.own_headers.contains_key(SESSION) {
            let (app, head) = (self.app.clone(), self.head_for(Method::DELETE, self.head.headers.clone()));
            rpc::in_background(async move { app.send(head, Body::default()).await });
        }
    }
}
