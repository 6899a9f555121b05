//! Goes to a Kubernetes Service itself, while no meshed pod takes its calls.

use std::pin::pin;

use http::Response;
use http::uri::Authority;
use tokio::net::TcpStream;
use tokio::time::Instant;

use super::picker::MAX_CONCURRENT_REPLICAS;
use super::resources::Resources;
use super::retry::RetrySafety;
use super::timeouts::{UploadProgress, deadline_exceeded, limit_stream, reply_within};
use crate::config::{Config, Speaks, Timeouts};
use crate::envelope::{Agent, Backends};
use crate::error::{Delivered, Result};
use crate::telemetry::{CallRecord, debug_call};
use crate::transport::{self, Body, Call, Head, outside};
use crate::{capture, protocol, timeout};

/// A connection to the Service at `address`, if it accepts one while no instance of `to` among `backends` takes calls.
pub async fn connect_around_mesh(
    resources: &Resources,
    config: &Config,
    to: &Agent,
    backends: Option<&Backends>,
    address: &Authority,
) -> Option<TcpStream> {
    let view = resources.directory.view(to, Instant::now(), false).await.among(backends);
    if view.instances.iter().any(|instance| instance.is_connected() && instance.is_serving()) {
        return None;
    }
    let timeout = config.outbound.get(to).timeouts.connect.0;
    for instance in Vec::from_iter(view.instances.iter().take(MAX_CONCURRENT_REPLICAS)) {
        if instance.is_serving() && instance.lease(timeout).await.is_ok() && instance.is_serving() {
            return None;
        }
    }
    let stream = capture::probe(&outside::address(address)).await?;
    tracing::debug!(%address, "no meshed pod of the Service is ready; going to the Service itself");
    Some(stream)
}

/// For a call that has failed in the mesh, and may be sent again. Returns `None` unless the Service takes the call in the mesh's place.
pub async fn resend_around_mesh(
    resources: &Resources,
    config: &Config,
    timeouts: &Timeouts,
    to: &Agent,
    call: &Call,
    record: &mut CallRecord,
    safety: &mut RetrySafety,
) -> Option<Result<Response<Body>>> {
    let (service, mut body) = (call.envelope.service.as_ref()?, call.body.try_clone()?);
    let (address, deadline) = (outside::address(&service.address), call.envelope.deadline);
    let connect = async {
        Ok(connect_around_mesh(resources, config, to, service.backends.as_ref(), &service.address).await)
    };
    let stream = timeout::until(deadline, connect, deadline_exceeded).await.ok()??;
    debug_call!(call.envelope.message_id, address, "sending the call again, outside the mesh");
    record.retried();
    record.started(&address);
    let head = Head { headers: service.original_headers.clone(), ..call.head.clone() };
    let upload = UploadProgress::watch(&mut body);
    let send = async {
        let response = pin!(transport::send_on(stream, (&config.limits).into(), head, body));
        let response = match timeouts.max_reply_timeout() {
            None => response.await?,
            Some(limit) => reply_within(limit, upload.as_ref(), response).await??,
        };
        Ok(response.map(|body| limit_stream(body, None, upload, timeouts.idle.0, deadline)))
    };
    let mut outcome = timeout::until(deadline, send, deadline_exceeded).await;
    record.finished(outcome.as_ref().map(Response::status));
    if let Ok(response) = &mut outcome {
        protocol::outcome::watch(Speaks::default(), response, record);
    }
    safety.may_have_run |= !outcome.as_ref().is_err_and(|error| error.delivered == Delivered::No);
    Some(outcome.map_err(|error| error.about(format_args!("{address}, which is outside the mesh"))))
}
