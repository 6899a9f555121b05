//! Sends a call on to the Kubernetes Service that it named, if no meshed pod is left to take it.

use std::pin::pin;

use http::Response;

use super::resources::Resources;
use super::retry::RetrySafety;
use super::timeouts::{UploadProgress, deadline_exceeded, limit_stream, reply_within};
use crate::config::{Config, Speaks, Timeouts};
use crate::envelope::Agent;
use crate::error::{Delivered, Result};
use crate::telemetry::{CallRecord, debug_call};
use crate::transport::{self, Body, Call, Head, outside};
use crate::{capture, protocol, timeout};

/// For a call that may be sent again. Returns `None` unless the Service takes the call in the mesh's place.
pub async fn go_around_mesh(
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
        match resources.is_serving(config, to, service.backends.as_ref()).await {
            true => Ok(None),
            false => Ok(capture::probe(&address).await),
        }
    };
    let stream = timeout::until(deadline, connect, deadline_exceeded).await.ok()??;
    debug_call!(
        call.envelope.message_id,
        address,
        "no meshed pod of the Service is left; going to the Service itself"
    );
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
