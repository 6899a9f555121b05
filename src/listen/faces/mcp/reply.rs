//! Writes JSON-RPC results, errors and notifications, and the HTTP responses that carry them.

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use http::header::CACHE_CONTROL;
use http::{HeaderValue, Response, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::envelope::json::ObjectWriter;
use crate::error::{Class, Error};
use crate::protocol::mcp::SESSION;
use crate::transport::{self, Body};

pub const SERVER_INFO_KEY: &str = "io.modelcontextprotocol/serverInfo";
pub const SERVER_INFO: &str =
    concat!(r#"{"name":"a2a-sidecar","version":""#, env!("CARGO_PKG_VERSION"), r#""}"#);
/// Well below the idle timeouts of clients and load balancers, which start at 60 s.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// One JSON-RPC message.
pub type Message = Vec<u8>;

/// What a client's message gets.
pub enum Reply {
    /// It was a notification.
    Accepted,
    Single(StatusCode, Message),
    /// With the id of the session that it starts.
    Initialized(Option<HeaderValue>, Message),
    /// Notifications, and then the response, unless the request is cancelled.
    Stream(BoxStream<'static, Message>),
    /// Notifications, for as long as the client listens.
    Listening(BoxStream<'static, Message>),
}

impl Reply {
    pub fn into_stream(self) -> BoxStream<'static, Message> {
        match self {
            Self::Accepted => stream::empty().boxed(),
            Self::Single(_, message) | Self::Initialized(_, message) => stream::iter([message]).boxed(),
            Self::Stream(messages) | Self::Listening(messages) => messages,
        }
    }

    pub fn into_response(self) -> Response<Body> {
        match self {
            Self::Accepted => empty(StatusCode::ACCEPTED),
            Self::Single(status, message) => transport::response(status, "application/json", message),
            Self::Initialized(session, message) => {
                let mut response = Self::Single(StatusCode::OK, message).into_response();
                session.into_iter().for_each(|id| drop(response.headers_mut().insert(SESSION, id)));
                response
            }
            Self::Stream(messages) | Self::Listening(messages) => event_stream(messages),
        }
    }
}

pub fn empty(status: StatusCode) -> Response<Body> {
    let mut response = Response::new(Body::default());
    *response.status_mut() = status;
    response
}

fn event_stream(messages: BoxStream<'static, Message>) -> Response<Body> {
    let comment = || Bytes::from_static(b":\n\n");
    let events = stream::unfold(messages, move |mut messages| async move {
        let event = match tokio::time::timeout(KEEP_ALIVE, messages.next()).await {
            Ok(message) => [b"event: message\ndata: ", &on_one_line(message?)[..], b"\n\n"].concat().into(),
            Err(_) => comment(),
        };
        Some((event, messages))
    });
    let mut response = transport::response(StatusCode::OK, "text/event-stream", "");
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
    // Some clients report the response only once its body has begun.
    *response.body_mut() = Body::stream(stream::iter([comment()]).chain(events).map(Ok).fuse());
    response
}

/// In JSON a line break can only be white space.
pub fn on_one_line(mut message: Message) -> Message {
    message.iter_mut().for_each(|byte| *byte = if matches!(*byte, b'\n' | b'\r') { b' ' } else { *byte });
    message
}

pub fn notification(method: &str, params: Value) -> Message {
    json!({"jsonrpc": "2.0", "method": method, "params": params}).to_string().into()
}

/// A result's members. `Responder` adds those that depend on the client's version.
pub struct RpcResult {
    pub members: ObjectWriter,
    pub meta: ObjectWriter,
    pub kind: &'static str,
    is_cacheable: bool,
}

impl RpcResult {
    pub fn new() -> Self {
        Self::with_capacity(0)
    }

    pub fn with_capacity(bytes: usize) -> Self {
        let (members, meta) = (ObjectWriter::with_capacity(bytes + 256), ObjectWriter::with_capacity(128));
        Self { members, meta, kind: "complete", is_cacheable: false }
    }

    pub fn with(mut self, key: &str, value: &(impl Serialize + ?Sized)) -> Self {
        self.members.serialize(key, value);
        self
    }

    /// For the results that must say how they may be cached.
    pub fn cacheable(self) -> Self {
        Self { is_cacheable: true, ..self }
    }

    pub fn finish(mut self, is_stateless: bool) -> Vec<u8> {
        if is_stateless {
            self.members.string("resultType", self.kind);
            self.meta.raw(SERVER_INFO_KEY, SERVER_INFO.as_bytes());
        }
        if is_stateless && self.is_cacheable {
            // The mesh can change at any time, and each caller has its own view of it.
            self.members.raw("ttlMs", b"0");
            self.members.string("cacheScope", "private");
        }
        if !self.meta.is_empty() {
            self.members.raw("_meta", &self.meta.finish());
        }
        self.members.finish()
    }
}

#[derive(Deserialize, Serialize)]
pub struct RpcError {
    pub code: i64,
    pub message: String,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub data: Value,
    /// The error's HTTP status. Most clients read no body after any but 200, so only those that MCP requires are used.
    #[serde(skip)]
    pub status: StatusCode,
}

impl RpcError {
    pub const PARSE_ERROR: i64 = -32700;
    pub const INVALID_REQUEST: i64 = -32600;
    pub const METHOD_NOT_FOUND: i64 = -32601;
    pub const INVALID_PARAMS: i64 = -32602;
    pub const INTERNAL_ERROR: i64 = -32603;
    pub const HEADER_MISMATCH: i64 = -32020;
    pub const MISSING_CAPABILITY: i64 = -32021;
    pub const UNSUPPORTED_VERSION: i64 = -32022;

    pub fn new(code: i64, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), data: Value::Null, status: StatusCode::OK }
    }

    pub fn bad_request(code: i64, message: impl Into<String>) -> Self {
        Self { status: StatusCode::BAD_REQUEST, ..Self::new(code, message) }
    }

    pub fn invalid_params(message: impl Into<String>) -> Self {
        Self::new(Self::INVALID_PARAMS, message)
    }

    pub fn with_data(self, data: Value) -> Self {
        Self { data, ..self }
    }
}

impl From<Error> for RpcError {
    fn from(error: Error) -> Self {
        let code = match error.code.class() {
            Class::Business => Self::INVALID_PARAMS,
            Class::Retryable | Class::System => Self::INTERNAL_ERROR,
        };
        Self::new(code, error.to_string()).with_data(error.to_json(None))
    }
}

/// Writes the response to one request.
#[derive(Clone, Default)]
pub struct Responder {
    /// `None` if the request has none that can be read.
    pub id: Option<Box<RawValue>>,
    pub is_stateless: bool,
}

impl Responder {
    pub fn message(&self, outcome: Result<RpcResult, RpcError>) -> Message {
        let (key, value) = match outcome {
            Ok(result) => ("result", result.finish(self.is_stateless)),
            Err(error) => ("error", serde_json::to_vec(&error).unwrap_or_default()),
        };
        let mut message = ObjectWriter::with_capacity(value.len() + 96);
        message.string("jsonrpc", "2.0");
        message.serialize("id", &self.id);
        message.raw(key, &value);
        message.finish()
    }

    pub fn reply(&self, outcome: Result<RpcResult, RpcError>) -> Reply {
        Reply::Single(
            outcome.as_ref().map_or_else(|error| error.status, |_| StatusCode::OK),
            self.message(outcome),
        )
    }
}
