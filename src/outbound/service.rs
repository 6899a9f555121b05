//! Sends a call on to the Kubernetes Service that it named, if the last meshed pod has stopped while it was on its way.

use http::Response;

use super::attempt::deadline_exceeded;
use super::resources::Resources;
use super::retry::RetrySafety;
use crate::config::{Config, Speaks};
use crate::envelope::Agent;
use crate::error::{Delivered, Result};
use crate::telemetry::{CallRecord, debug_call};
use crate::transport::{self, Body, Call, Head, outside};
use crate::{capture, protocol, timeout};

/// Returns `None` unless the Service takes the call in the mesh's place.
pub async fn go_around_mesh(
    resources: &Resources,
    config: &Config,
    to: &Agent,
    call: &Call,
    record: &mut CallRecord,
    safety: &mut RetrySafety,
) -> Option<Result<Response<Body>>> {
    let service =
        call.envelope.service.as_ref().filter(|_| safety.no_healthy_instance && safety.may_repeat())?;
    let (headers, body) = (service.original_headers.clone()?, call.body.try_clone()?);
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
    let send =
        transport::send_on(stream, (&config.limits).into(), Head { headers, ..call.head.clone() }, body);
    let mut outcome =
        timeout::until(deadline, send, || deadline_exceeded().delivered(Delivered::Maybe)).await;
    record.finished(outcome.as_ref().map(Response::status));
    if let Ok(response) = &mut outcome {
        protocol::outcome::watch(Speaks::default(), response, record);
    }
    safety.may_have_run |= !outcome.as_ref().is_err_and(|error| error.delivered == Delivered::No);
    Some(outcome.map_err(|error| error.about(format_args!("{address}, which is outside the mesh"))))
}
