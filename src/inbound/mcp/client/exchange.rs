//! One request to the server, and all that comes back for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode};
use serde_json::json;
use serde_json::value::RawValue;

use super::sse::Subscription;
use super::{CLIENT_INFO, McpSession, STATELESS, Transport};
use crate::envelope::json::ObjectWriter;
use crate::error::{Delivered, Result};
use crate::inbound::rpc::{self, Answer, RpcMessage};
use crate::protocol::EventReader;
use crate::protocol::mcp::{SESSION, header_value};

/// The wait before a stream is resumed, unless the server names one, and the least that it may name.
const RESUME_AFTER: Duration = Duration::from_secs(1);
const MIN_RESUME_AFTER: Duration = Duration::from_millis(10);

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

pub struct Request {
    pub params: ObjectWriter,
    /// The members of `params._meta`.
    pub meta: ObjectWriter,
    /// By default those of whoever opened the session.
    pub headers: Option<HeaderMap>,
    method: String,
    id: u64,
}

impl Request {
    pub fn new(method: &str) -> Self {
        let (params, meta) = (ObjectWriter::with_capacity(512), ObjectWriter::with_capacity(384));
        Self { params, meta, headers: None, method: method.into(), id: NEXT_ID.fetch_add(1, Relaxed) }
    }

    pub fn ask_for_progress(&mut self) {
        self.meta.raw("progressToken", self.id.to_string().as_bytes());
    }

    fn encode(mut self, session: &McpSession) -> (HeaderMap, Bytes) {
        let mut headers = self.headers.unwrap_or_else(|| session.head.headers.clone());
        if session.transport == Transport::Stateless {
            self.meta.string("io.modelcontextprotocol/protocolVersion", STATELESS);
            self.meta.raw("io.modelcontextprotocol/clientCapabilities", b"{}");
            self.meta.raw("io.modelcontextprotocol/clientInfo", CLIENT_INFO.as_bytes());
            headers.insert("mcp-method", header_value(&self.method));
        }
        if !self.meta.is_empty() {
            self.params.raw("_meta", &self.meta.finish());
        }
        (headers, rpc::request(self.id, &self.method, &self.params.finish()))
    }
}

pub enum Message {
    Notification { method: String, params: Bytes },
    Answer(Answer),
}

/// Dropping it before its answer cancels the request.
pub struct Exchange {
    /// The `Mcp-Session-Id` of the response.
    pub(super) issued_session: Option<HeaderValue>,
    session: Arc<McpSession>,
    id: u64,
    source: Source,
    needs_cancelling: bool,
}

pub(super) enum Source {
    Unsent(Option<Box<Request>>),
    Response(Box<EventReader>),
    Channel(Subscription),
}

impl From<EventReader> for Source {
    fn from(reader: EventReader) -> Self {
        Self::Response(Box::new(reader))
    }
}

impl Exchange {
    pub(super) fn new(session: &Arc<McpSession>, request: Request) -> Self {
        let mut exchange = Self::listening(session, Source::Unsent(None));
        (exchange.id, exchange.source) = (request.id, Source::Unsent(Some(request.into())));
        exchange
    }

    /// For the messages that no request has asked for.
    pub(super) fn listening(session: &Arc<McpSession>, source: impl Into<Source>) -> Self {
        Self {
            issued_session: None,
            session: session.clone(),
            id: 0,
            source: source.into(),
            needs_cancelling: false,
        }
    }

    /// Passes over notifications.
    pub async fn answer(&mut self) -> Result<Answer> {
        loop {
            if let Message::Answer(answer) = self.next().await? {
                return Ok(answer);
            }
        }
    }

    pub async fn next(&mut self) -> Result<Message> {
        let message = self.read().await;
        match &message {
            Ok(Message::Answer(_)) => {
                self.needs_cancelling = false;
                if let Source::Response(reader) = &mut self.source {
                    reader.finish();
                }
            }
            Err(error) if error.delivered == Delivered::No => self.needs_cancelling = false,
            _ => {}
        }
        message
    }

    async fn read(&mut self) -> Result<Message> {
        if let Source::Unsent(request) = &mut self.source
            && let Some(request) = request.take()
            && let Some(refusal) = self.start(*request).await?
        {
            return Ok(Message::Answer(refusal));
        }
        loop {
            let json = self.next_json().await?;
            let is_whole = matches!(&self.source, Source::Response(reader) if !reader.is_stream());
            let message = match RpcMessage::parse(&json) {
                Some(message) => message,
                None if is_whole => {
                    return Ok(Message::Answer(Answer::not_rpc(StatusCode::OK, json.clone())));
                }
                None => continue,
            };
            match (&message.method, message.id) {
                (Some(method), Some(id)) => self.respond(method, id).await?,
                (Some(method), None) => {
                    let params = message.params.map(|params| json.slice_ref(params.get().as_bytes()));
                    return Ok(Message::Notification {
                        method: method.to_string(),
                        params: params.unwrap_or_default(),
                    });
                }
                // An error has no id if the server could not read the request's.
                (None, id) if is_whole || id.is_none_or(|id| id.get().parse() == Ok(self.id)) => {
                    return Ok(Message::Answer(message.into_answer(StatusCode::OK, &json)));
                }
                (None, _) => {}
            }
        }
    }

    /// Returns the answer if it has an HTTP status of failure.
    async fn start(&mut self, request: Request) -> Result<Option<Answer>> {
        let session = &self.session;
        if session.channel.as_ref().is_some_and(|channel| channel.is_closed()) {
            return Ok(Some(Answer::not_rpc(StatusCode::NOT_FOUND, Bytes::new())));
        }
        // Without a session, closing the connection cancels.
        self.needs_cancelling = session.transport != Transport::Stateless && request.method != "initialize";
        let subscription = session.channel.as_ref().map(|channel| channel.subscribe(self.id));
        let (headers, body) = request.encode(session);
        let response = session.post(headers, body).await?;
        self.issued_session = response.headers().get(SESSION).cloned();
        if !response.status().is_success() {
            return Answer::from_failure(response, &session.buffer).await.map(Some);
        }
        let mut reader = EventReader::new(response, &session.buffer);
        self.source = match subscription {
            Some(subscription) => {
                reader.finish();
                subscription.into()
            }
            None => reader.into(),
        };
        Ok(None)
    }

    async fn next_json(&mut self) -> Result<Bytes> {
        loop {
            let reader = match &mut self.source {
                Source::Response(reader) => reader,
                Source::Channel(subscription) => {
                    return subscription.next().await.ok_or_else(rpc::unanswered);
                }
                Source::Unsent(_) => return Err(rpc::unanswered()),
            };
            let error = match reader.next().await {
                Ok(Some(event)) => return Ok(event.data),
                Ok(None) if !reader.is_stream() => return Ok(Bytes::new()),
                Ok(None) => rpc::unanswered(),
                Err(error) => error,
            };
            // A server that numbers its events may end a stream at any time, and send the rest on another.
            let can_resume = self.session.transport == Transport::Handshake && rpc::is_broken_stream(&error);
            let Some(last_id) = reader.last_id.take().filter(|_| can_resume) else { return Err(error) };
            let retry = reader.retry;
            tokio::time::sleep(retry.unwrap_or(RESUME_AFTER).max(MIN_RESUME_AFTER)).await;
            **reader = self.session.open_stream(Some(&last_id)).await.ok().flatten().ok_or(error)?;
            (reader.last_id, reader.retry) = (Some(last_id), retry);
        }
    }

    /// The sidecar has declared no capabilities, so the server has nothing to ask for but a sign of life.
    async fn respond(&self, method: &str, id: &RawValue) -> Result<()> {
        let unknown = json!({"code": rpc::METHOD_NOT_FOUND, "message": "this client only calls tools"});
        let (key, value) = if method == "ping" { ("result", json!({})) } else { ("error", unknown) };
        let told = self.session.tell(json!({"jsonrpc": "2.0", "id": id, key: value})).await;
        told.map_err(|error| error.delivered(Delivered::Maybe))
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if self.needs_cancelling {
            let (session, params) = (self.session.clone(), json!({"requestId": self.id}));
            let message = json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params});
            rpc::in_background(async move { session.tell(message).await });
        }
    }
}
