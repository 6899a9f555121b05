//! Renders a sidecar's error in the format that the caller's client understands.

use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use percent_encoding::{CONTROLS, utf8_percent_encode};
use serde_json::{Map, Value, json};

use super::guard;
use crate::envelope::{Envelope, document, names};
use crate::error::{Class, Code, Delivered, Error};
use crate::protocol::{self, ClientProtocol, JsonRpcCall};
use crate::transport::{self, Body, BodyBuffer, Head};

/// In the `_meta` of a tool's result: the members of the sidecar's error.
pub const TOOL_META_KEY: &str = "a2a-sidecar/error";
const RATE_LIMIT_RETRY_AFTER: HeaderName = HeaderName::from_static("x-ratelimit-retryafter");
/// How much of a JSON body that is still arriving is read for its id, and for how long.
const MAX_PEEK_SIZE: usize = 1 << 20;
const PEEK_TIMEOUT: Duration = Duration::from_secs(1);

pub enum ErrorFormat {
    /// RFC 9457, which is also how an error passes between sidecars.
    Problem,
    Document,
    Grpc,
    JsonRpc(Box<JsonRpcCall>),
    A2aRest,
}

impl ErrorFormat {
    /// The format that the sender of a plain request can read.
    pub async fn for_request(head: &Head, body: &mut Body, buffer: &BodyBuffer) -> Self {
        if head.is_grpc() {
            return Self::Grpc;
        }
        let mut whole = body.whole().cloned();
        if whole.is_none()
            && protocol::has_json_content_type(head)
            && !head.headers.contains_key(names::UPGRADE)
        {
            let peeked = tokio::time::timeout(PEEK_TIMEOUT, buffer.peek(body, MAX_PEEK_SIZE)).await;
            whole = peeked.ok().and_then(Result::ok).flatten();
        }
        match ClientProtocol::detect(head, &whole.unwrap_or_default()) {
            Some(ClientProtocol::JsonRpc(rpc)) => Self::JsonRpc(Box::new(rpc)),
            Some(ClientProtocol::A2aRest) => Self::A2aRest,
            None => Self::Problem,
        }
    }
}

/// `envelope` is the request's, if it got as far as having one.
pub fn render(error: &Error, format: &ErrorFormat, envelope: Option<&Envelope>) -> Response<Body> {
    let id = envelope.map(|envelope| envelope.message_id.decode());
    let (status, members) = (error.code.status(), error.to_json(id.as_deref()));
    let mut response = match format {
        ErrorFormat::Problem => {
            transport::response(status, "application/problem+json", format!("{members}\n"))
        }
        ErrorFormat::Document => in_document(status, &members, envelope),
        ErrorFormat::Grpc => grpc(error),
        ErrorFormat::JsonRpc(rpc) => json_rpc(error, members, rpc),
        ErrorFormat::A2aRest => a2a_rest(error, &members),
    };
    let headers = response.headers_mut();
    headers.insert(names::ERROR, HeaderValue::from_static(error.code.as_str()));
    headers.insert(names::DELIVERED, HeaderValue::from_static(error.delivered.as_str()));
    headers.extend(envelope.map(|envelope| (names::CORRELATION_ID, envelope.message_id.header())));
    if let Some(wait) = error.retry_after() {
        let seconds = HeaderValue::from((wait.as_millis().div_ceil(1000) as u64).max(1));
        headers.extend([(RETRY_AFTER, seconds.clone()), (RATE_LIMIT_RETRY_AFTER, seconds)]);
    }
    response
}

pub fn problem(error: &Error) -> Response<Body> {
    render(error, &ErrorFormat::Problem, None)
}

fn in_document(status: StatusCode, members: &Value, envelope: Option<&Envelope>) -> Response<Body> {
    let mut response = transport::response(status, "application/json", "");
    let headers = response.headers_mut();
    match envelope {
        Some(envelope) => envelope.write_reply(false, headers),
        None => headers.extend([
            (names::MESSAGE_ID, crate::envelope::new_id().into()),
            (names::TIMESTAMP, crate::envelope::timestamp()),
            (names::VERSION, HeaderValue::from_static(crate::envelope::VERSION)),
            (names::STATUS, HeaderValue::from_static("error")),
        ]),
    }
    *response.body_mut() = document::wrap(headers, json!({"error": members}).to_string().as_bytes()).into();
    response
}

/// The JSON-RPC code, and A2A's names for it in 1.0 and 0.3. A2A's clients show the message only of an
/// error that they know, so the sidecar's own code goes into the message and the data.
fn standard_error(error: &Error) -> (i32, &'static str, &'static str) {
    match error.code.class() {
        Class::Business => (-32600, "INVALID_REQUEST", "InvalidRequestError"),
        Class::Retryable | Class::System => (-32603, "INTERNAL_ERROR", "InternalError"),
    }
}

/// A2A 1.0's details: a `google.rpc.ErrorInfo`, whose metadata are strings.
fn error_info(error: &Error, members: &Value) -> Value {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned).into();
    let members = members.as_object().into_iter().flatten();
    let metadata: Map<_, _> = members.map(|(key, value)| (key.clone(), text(value))).collect();
    json!([{
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": standard_error(error).1,
        "domain": "a2a-protocol.org",
        "metadata": metadata,
    }])
}

/// What a model is told of an error in its tool call.
pub fn tool_text(error: &Error) -> String {
    match error.retry_after() {
        _ if error.delivered == Delivered::Maybe => format!("{error}. The tool may have run."),
        Some(wait) => format!("{error}. Try again in {} s.", wait.as_millis().div_ceil(1000).max(1)),
        None => error.to_string(),
    }
}

/// One response for each request. A tool call fails with a result, since
/// a model is shown a tool's result, whereas a JSON-RPC error is raised in the client's code.
fn rpc_responses(error: &Error, members: Value, rpc: &JsonRpcCall) -> Vec<String> {
    let result = json!({
        "content": [{"type": "text", "text": tool_text(error)}],
        "isError": true,
        "resultType": "complete",
        "_meta": {TOOL_META_KEY: members},
    });
    let content = rpc_error(error, members, rpc);
    let responses = rpc.requests.iter().map(|request| match rpc.is_mcp_client && request.is_tool_call {
        true => format!(r#"{{"jsonrpc":"2.0","id":{},"result":{result}}}"#, request.id),
        false => format!(r#"{{"jsonrpc":"2.0","id":{},"error":{content}}}"#, request.id),
    });
    responses.collect()
}

/// The JSON-RPC responses for `error`, as server-sent events.
pub fn rpc_events(error: &Error, rpc: &JsonRpcCall) -> String {
    let responses = rpc_responses(error, error.to_json(None), rpc);
    responses.iter().map(|answer| format!("event: message\ndata: {answer}\n\n")).collect()
}

fn rpc_error(error: &Error, members: Value, rpc: &JsonRpcCall) -> Value {
    let data = if rpc.is_a2a_v1 { error_info(error, &members) } else { members };
    json!({"code": standard_error(error).0, "message": error.to_string(), "data": data})
}

fn json_rpc(error: &Error, members: Value, rpc: &JsonRpcCall) -> Response<Body> {
    let body = match rpc_responses(error, members.clone(), rpc).join(",") {
        none if none.is_empty() => {
            format!(r#"{{"jsonrpc":"2.0","id":null,"error":{}}}"#, rpc_error(error, members, rpc))
        }
        all if rpc.is_batch => format!("[{all}]"),
        one => one,
    };
    // On a 404 an MCP client starts a new session and repeats the call, so the call must not have run.
    let is_gone = error.delivered == Delivered::No
        && matches!(
            error.code,
            Code::UnknownAgent | Code::Unreachable | Code::AppUnreachable | Code::CircuitOpen
        );
    // A tool's caller keeps its session: a server that has lost it says so itself, once it can be reached.
    let status = match rpc.is_mcp_client {
        // MCP requires this status for a web page's request.
        _ if guard::is_refusal(error) => StatusCode::FORBIDDEN,
        true if rpc.requests.iter().any(|request| request.is_tool_call) => StatusCode::OK,
        _ if rpc.in_mcp_session && is_gone => StatusCode::NOT_FOUND,
        true => StatusCode::OK,
        false => error.code.status(),
    };
    transport::response(status, "application/json", body)
}

/// Version 1.0 reads `error`, a `google.rpc.Status`. Version 0.3 reads the members beside it.
fn a2a_rest(error: &Error, members: &Value) -> Response<Body> {
    let (status, message, (code, _, kind)) = (error.code.status(), error.to_string(), standard_error(error));
    let current = json!({
        "code": status.as_u16(),
        "status": grpc_status(error.code).1,
        "message": message,
        "details": error_info(error, members),
    });
    transport::json_response(
        status,
        &json!({"error": current, "code": code, "type": kind, "message": message}),
    )
}

/// A trailers-only response.
fn grpc(error: &Error) -> Response<Body> {
    let mut response = transport::response(StatusCode::OK, "application/grpc", "");
    response.headers_mut().extend(grpc_trailers(Some(error)));
    response
}

/// What ends a gRPC response.
pub fn grpc_trailers(error: Option<&Error>) -> HeaderMap {
    const ESCAPED: &percent_encoding::AsciiSet = &CONTROLS.add(b'%');
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", error.map_or(0, |error| grpc_status(error.code).0).into());
    let message =
        error.and_then(|error| utf8_percent_encode(&error.to_string(), ESCAPED).to_string().parse().ok());
    trailers.extend(message.map(|message: HeaderValue| (HeaderName::from_static("grpc-message"), message)));
    trailers
}

fn grpc_status(code: Code) -> (u16, &'static str) {
    match code {
        Code::InvalidEnvelope | Code::InvalidRequest | Code::InvalidPayload | Code::UnsupportedVersion => {
            (3, "INVALID_ARGUMENT")
        }
        Code::Timeout => (4, "DEADLINE_EXCEEDED"),
        Code::NotFound => (5, "NOT_FOUND"),
        Code::IdConflict => (6, "ALREADY_EXISTS"),
        Code::Forbidden => (7, "PERMISSION_DENIED"),
        Code::TooLarge | Code::RateLimited | Code::StoreFull => (8, "RESOURCE_EXHAUSTED"),
        Code::Cycle => (9, "FAILED_PRECONDITION"),
        Code::UnknownAction => (12, "UNIMPLEMENTED"),
        Code::Unauthenticated => (16, "UNAUTHENTICATED"),
        _ => (14, "UNAVAILABLE"),
    }
}
