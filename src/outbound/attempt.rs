//! One attempt of a call at one instance.

use std::pin::pin;

use bytes::Bytes;
use futures_util::future::Either;
use http::uri::{Authority, Scheme};
use http::{HeaderMap, HeaderValue, Request, Response, Uri};
use tokio::time::Instant;

use super::adaptive_timeouts::SharedAdaptiveTimeout;
use super::fault;
use super::instance::InstanceLease;
use super::timeouts::{UploadProgress, limit_stream, reply_within};
use crate::config::{Fault, Timeouts};
use crate::envelope::{HeaderText, names};
use crate::error::{Code, Delivered, Result};
use crate::transport::{self, Body, BodyBuffer, Call, Head};

/// An error's JSON is far smaller.
const MAX_ERROR_BODY: usize = 16 << 10;

/// What the recipient's sidecar said about the call's action, in a response or with an error.
#[derive(Default)]
pub struct ActionInfo {
    pub action: Option<HeaderText>,
    pub idempotent: bool,
}

/// The timeouts of one attempt, and the fault to inject into it.
#[derive(Clone, Copy)]
pub struct AttemptOptions<'a> {
    pub timeouts: &'a Timeouts,
    pub adaptive_timeout: Option<&'a SharedAdaptiveTimeout>,
    pub fault: Option<&'a Fault>,
}

/// Sends `call` with `body`. An error that the peer sidecar made comes back as an `Error` again.
pub async fn attempt(
    lease: InstanceLease,
    call: &Call,
    body: Body,
    options: AttemptOptions<'_>,
    buffer: &BodyBuffer,
    action_info: &mut ActionInfo,
) -> Result<Response<Body>> {
    let mut headers = call.head.headers.clone();
    call.envelope.write_for_peer(&mut headers);
    transport::headers::keep_ids_unindexed(&mut headers);
    let (mut response, upload) = exchange(&lease, request(&call.head, headers, body)?, options).await?;

    if response.headers().keys().any(|name| name.as_str().starts_with("sidecar-")) {
        action_info.action = response.headers_mut().remove(names::RESOLVED_ACTION).map(HeaderText::from);
        action_info.idempotent = response.headers_mut().remove(names::IDEMPOTENT).is_some();
        if response.headers_mut().remove(names::DRAINING).is_some() {
            lease.instance.mark_down();
        }
        Box::pin(check_sidecar_error(&mut response, buffer)).await?;
    }
    let (idle, deadline) = (options.timeouts.idle.0, call.envelope.deadline);
    Ok(response.map(|body| limit_stream(body, Some(lease), upload, idle, deadline)))
}

/// A request for the peer sidecar itself. `control` says what it is.
pub fn control_request(control: &'static str, body: Bytes) -> Result<Request<Body>> {
    let headers = HeaderMap::from_iter([(names::CONTROL, HeaderValue::from_static(control))]);
    request(&Head::for_message(Authority::from_static("sidecar"), HeaderMap::new()), headers, body.into())
}

fn request(head: &Head, headers: HeaderMap, body: Body) -> Result<Request<Body>> {
    let mut uri = http::uri::Parts::default();
    (uri.scheme, uri.authority, uri.path_and_query) =
        (Some(Scheme::HTTPS), Some(head.host.clone()), Some(head.target.clone()));
    let mut request = Request::new(body);
    *request.uri_mut() = Uri::from_parts(uri).map_err(|error| Code::InvalidRequest.because(error))?;
    *request.method_mut() = head.method.clone();
    *request.headers_mut() = headers;
    Ok(request)
}

/// Waits for the response to start.
pub async fn exchange(
    lease: &InstanceLease,
    mut request: Request<Body>,
    AttemptOptions { timeouts, adaptive_timeout: adaptive, fault }: AttemptOptions<'_>,
) -> Result<(Response<Body>, Option<UploadProgress>)> {
    let upload = UploadProgress::watch(request.body_mut());
    let response = pin!(match fault {
        None => Either::Left(lease.connection.send(request)),
        Some(fault) => Either::Right(Box::pin(fault::inject(fault, lease.connection.send(request)))),
    });
    let learned =
        adaptive.and_then(|adaptive| adaptive.lock().limit(timeouts.min_reply.0, timeouts.max_reply.0));
    let start = adaptive.map(|_| Instant::now());
    let response = match learned.or(timeouts.max_reply_timeout()) {
        None => response.await,
        Some(limit) => reply_within(limit, upload.as_ref(), response).await.unwrap_or_else(|late| {
            adaptive.inspect(|adaptive| adaptive.lock().timed_out(limit));
            Err(late)
        }),
    };
    let response = response.map_err(|error| lease.instance.annotate(error))?;
    // A sidecar's own error says nothing about the agent's latency.
    if let Some((adaptive, start)) =
        adaptive.zip(start).filter(|_| !response.headers().contains_key(names::ERROR))
    {
        adaptive.lock().answered(upload.as_ref().map_or(start, UploadProgress::last).elapsed());
    }
    Ok((response, upload))
}

/// Fails if the response is a sidecar's error.
pub async fn check_sidecar_error(response: &mut Response<Body>, buffer: &BodyBuffer) -> Result<()> {
    let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok()).map(str::to_owned);
    let (Some(code), delivered) = (header(names::ERROR), header(names::DELIVERED)) else { return Ok(()) };
    let body = buffer.peek(response.body_mut(), MAX_ERROR_BODY).await.ok().flatten().unwrap_or_default();
    // A response to HEAD has only the headers, and a later release may have codes unknown here.
    Err(serde_json::from_slice(&body).unwrap_or_else(|_| {
        let known = code.parse().unwrap_or(if response.status().is_client_error() {
            Code::InvalidRequest
        } else {
            Code::Unreachable
        });
        let delivered = delivered.and_then(|header| header.parse().ok()).unwrap_or(Delivered::Maybe);
        known.because(format!("the recipient's sidecar answered `{code}`")).delivered(delivered)
    }))
}
