//! What the sidecar's MCP and A2A clients share: JSON-RPC requests, and the agent's answers to them.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Response, StatusCode};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::envelope::json::{ObjectWriter, without_bom};
use crate::error::{Code, Delivered, Error, Result};
use crate::panics;
use crate::transport::{Body, BodyBuffer};

pub const METHOD_NOT_FOUND: i64 = -32601;
/// For a request that no call waits for, such as a cancellation.
pub const BACKGROUND_TIMEOUT: Duration = Duration::from_secs(10);

pub fn request(id: u64, method: &str, params: &[u8]) -> Bytes {
    let mut message = ObjectWriter::with_capacity(params.len() + 96);
    message.string("jsonrpc", "2.0");
    message.raw("id", id.to_string().as_bytes());
    message.string("method", method);
    message.raw("params", params);
    message.finish().into()
}

#[derive(Deserialize)]
pub struct RpcMessage<'a> {
    #[serde(borrow)]
    pub id: Option<&'a RawValue>,
    #[serde(borrow)]
    pub method: Option<Cow<'a, str>>,
    #[serde(borrow)]
    pub params: Option<&'a RawValue>,
    #[serde(borrow)]
    result: Option<&'a RawValue>,
    #[serde(borrow)]
    error: Option<&'a RawValue>,
    #[serde(borrow)]
    jsonrpc: Option<&'a RawValue>,
}

impl<'a> RpcMessage<'a> {
    pub fn parse(json: &'a [u8]) -> Option<Self> {
        serde_json::from_slice(without_bom(json)).ok().filter(|message: &Self| message.jsonrpc.is_some())
    }

    /// `json` is what the message was parsed from.
    pub fn into_answer(self, status: StatusCode, json: &Bytes) -> Answer {
        let bytes = |member: &RawValue| json.slice_ref(member.get().as_bytes());
        match self.error {
            Some(error) => {
                let error = serde_json::from_str(error.get()).unwrap_or_default();
                Answer::Error { status, error }
            }
            None => Answer::Result(self.result.map(bytes).unwrap_or_default()),
        }
    }
}

pub enum Answer {
    Result(Bytes),
    /// With the HTTP status that it came under.
    Error {
        status: StatusCode,
        error: serde_json::Value,
    },
    /// A response that is not JSON-RPC, or whose status says more than its body, such as 401 or 503.
    Http(Box<Response<Bytes>>),
}

impl Answer {
    pub fn not_rpc(status: StatusCode, body: Bytes) -> Self {
        let mut response = Response::new(body);
        *response.status_mut() = status;
        Self::Http(response.into())
    }

    /// For a response whose status is no success.
    pub async fn from_failure(response: Response<Body>, buffer: &BodyBuffer) -> Result<Self> {
        let (head, mut body) = response.into_parts();
        let body = buffer.read_all(&mut body).await;
        let body = body.map_err(|error| error.about("the agent's reply").delivered(Delivered::Maybe))?;
        let error = RpcMessage::parse(&body).filter(|message| message.error.is_some());
        Ok(match error.filter(|_| matches!(head.status.as_u16(), 400 | 404)) {
            Some(message) => message.into_answer(head.status, &body),
            None => Self::Http(Response::from_parts(head, body).into()),
        })
    }

    pub fn status(&self) -> StatusCode {
        match self {
            Self::Result(_) => StatusCode::OK,
            Self::Error { status, .. } => *status,
            Self::Http(response) => response.status(),
        }
    }

    /// Whether it is a message of JSON-RPC, under whatever status.
    pub fn is_rpc(&self) -> bool {
        !matches!(self, Self::Http(response) if RpcMessage::parse(response.body()).is_none())
    }

    /// Of a JSON-RPC error.
    pub fn code(&self) -> Option<i64> {
        match self {
            Self::Error { error, .. } => error["code"].as_i64(),
            _ => None,
        }
    }
}

/// It has none of the agent's text, so it can be logged.
impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, self.code()) {
            (_, Some(code)) => write!(f, "the JSON-RPC error {code}"),
            (Self::Http(response), _) if self.is_rpc() => write!(f, "{}", response.status()),
            (Self::Http(response), _) => write!(f, "{}, and not in JSON-RPC", response.status()),
            _ => f.write_str("a message that is not the expected result"),
        }
    }
}

pub fn unreadable(cause: impl fmt::Display) -> Error {
    Code::AgentFailed.because(cause).delivered(Delivered::Maybe)
}

pub fn unanswered() -> Error {
    Code::AppUnreachable.because("the agent's stream ended before its answer").delivered(Delivered::Maybe)
}

/// Whether the error is about the connection, so that the work may be going on.
pub fn is_broken_stream(error: &Error) -> bool {
    matches!(error.code, Code::Unreachable | Code::AppUnreachable)
}

/// For a destructor, which cannot wait. Nothing is sent once the runtime has stopped.
pub fn in_background<T>(request: impl Future<Output = T> + Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(panics::contained(async {
            drop(tokio::time::timeout(BACKGROUND_TIMEOUT, request).await)
        }));
    }
}

/// Sends a request in the background when it is dropped, unless it has been disarmed.
pub struct OnDrop(Option<BoxFuture<'static, ()>>);

impl OnDrop {
    pub fn new(request: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(Some(Box::pin(request)))
    }

    pub fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for OnDrop {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(in_background);
    }
}
