//! Renders a sidecar's error in the caller's own dialect.

use http::header::RETRY_AFTER;
use http::{HeaderName, HeaderValue, Response, StatusCode};
use percent_encoding::{CONTROLS, utf8_percent_encode};
use serde_json::{Value, json};

use crate::envelope::{Envelope, document, names};
use crate::error::{Code, Error};
use crate::transport::{self, Body, Head, Holder};

const RATE_LIMIT_RETRY_AFTER: HeaderName = HeaderName::from_static("x-ratelimit-retryafter");

pub enum Form {
    /// RFC 9457, which is also how an error passes between sidecars.
    Problem,
    Document,
    Grpc,
}

impl Form {
    /// The form that the sender of a plain request can read.
    pub async fn of(head: &Head, _body: &mut Body, _holder: &Holder) -> Self {
        if head.is_grpc() { Self::Grpc } else { Self::Problem }
    }
}

/// `envelope` is the request's, if it got as far as having one.
pub fn render(error: &Error, form: &Form, envelope: Option<&Envelope>) -> Response<Body> {
    let (status, members) = (error.code.status(), members(error, envelope));
    let mut response = match form {
        Form::Problem => transport::response(status, "application/problem+json", format!("{members}\n")),
        Form::Document => in_document(status, &members, envelope),
        Form::Grpc => grpc(error),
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
    render(error, &Form::Problem, None)
}

/// What every form says of an error.
pub fn members(error: &Error, envelope: Option<&Envelope>) -> Value {
    let status = error.code.status();
    let mut members =
        json!({"title": status.canonical_reason(), "status": status.as_u16(), "class": error.code.class()});
    if let (Some(members), Ok(Value::Object(details))) =
        (members.as_object_mut(), serde_json::to_value(error))
    {
        members.extend(details);
        members.extend(envelope.map(|envelope| ("message_id".into(), envelope.message_id.decode().into())));
    }
    members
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

/// A trailers-only response.
fn grpc(error: &Error) -> Response<Body> {
    const ESCAPED: &percent_encoding::AsciiSet = &CONTROLS.add(b'%');
    let mut response = transport::response(StatusCode::OK, "application/grpc", "");
    let message = HeaderValue::try_from(utf8_percent_encode(&error.to_string(), ESCAPED).to_string());
    response.headers_mut().insert("grpc-status", grpc_status(error.code).into());
    response.headers_mut().extend(message.map(|message| (HeaderName::from_static("grpc-message"), message)));
    response
}

fn grpc_status(code: Code) -> u16 {
    match code {
        Code::InvalidEnvelope | Code::InvalidRequest | Code::InvalidPayload | Code::UnsupportedVersion => 3, // INVALID_ARGUMENT
        Code::Timeout => 4,                                        // DEADLINE_EXCEEDED
        Code::NotFound => 5,                                       // NOT_FOUND
        Code::IdConflict => 6,                                     // ALREADY_EXISTS
        Code::Forbidden => 7,                                      // PERMISSION_DENIED
        Code::TooLarge | Code::RateLimited | Code::StoreFull => 8, // RESOURCE_EXHAUSTED
        Code::UnknownAction => 12,                                 // UNIMPLEMENTED
        Code::Unauthenticated => 16,                               // UNAUTHENTICATED
        _ => 14,                                                   // UNAVAILABLE
    }
}
