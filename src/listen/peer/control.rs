//! Requests with the header `sidecar-control`, which are for this sidecar and not for its agent.

use http::{HeaderValue, Response, StatusCode};

use crate::config::{Config, Rule};
use crate::delivery::BATCH_CONTROL;
use crate::envelope::{Agent, HeaderText};
use crate::error::{Code, Result};
use crate::inbound::check_sender;
use crate::listen::errors::{self, ErrorFormat};
use crate::listen::inspection::{self, ProbeResponse};
use crate::listen::{Node, exchange};
use crate::outbound::lookup::{self, LookupRequest, LookupResponse, MAX_MESSAGE};
use crate::protocol::affinity;
use crate::skills;
use crate::telemetry::Side;
use crate::transport::{self, Body, json_response};

/// `control` is the value of the header.
pub async fn handle(
    node: &Node,
    config: &Config,
    sender: &Agent,
    control: &HeaderValue,
    body: Body,
) -> Response<Body> {
    let outcome = match control.to_str().unwrap_or_default() {
        BATCH_CONTROL => {
            let refuse =
                |error| exchange::refuse(node, config, Side::Inbound, sender, &error, &ErrorFormat::Problem);
            return handle_batch(node, config, sender, body).await.unwrap_or_else(refuse);
        }
        lookup::CONTROL => handle_lookup(node, config, sender, body).await,
        skills::CONTROL => handle_skills(node, sender, body).await,
        inspection::ADMIN => inspection::handle_admin(node, config, sender, body).await,
        inspection::PROBE => handle_probe(node, config, sender).await,
        inspection::NEIGHBOURS => Ok(json_response(StatusCode::OK, &inspection::neighbours(node, config))),
        _ => Err(Code::InvalidRequest.because("this sidecar does not know that `sidecar-control`")),
    };
    outcome.unwrap_or_else(|error| {
        tracing::debug!(%sender, code = %error.code, key = error.key, "refused a control request");
        errors::problem(&error)
    })
}

/// A batch of durable messages from the peer's outbox.
async fn handle_batch(node: &Node, config: &Config, sender: &Agent, body: Body) -> Result<Response<Body>> {
    node.delivery()?.inbox.handle_batch(config, sender, body).await.map(Response::new)
}

/// Says whether this instance has the task or session, or sent the request, that the peer asks about.
async fn handle_lookup(
    node: &Node,
    config: &Config,
    sender: &Agent,
    mut body: Body,
) -> Result<Response<Body>> {
    check_sender(config, sender, None)?;
    let json = node.buffer.peek_request(&mut body, MAX_MESSAGE).await?.unwrap_or_default();
    let request = serde_json::from_slice(&json)
        .map_err(|error| Code::InvalidRequest.because(format!("the lookup cannot be read: {error}")))?;
    let response = match request {
        // The rules would refuse the call itself, so its sender learns nothing.
        LookupRequest::State { kind, .. } if !affinity::may_look_up(kind, config, sender) => {
            LookupResponse::default()
        }
        LookupRequest::State { kind, digest } => LookupResponse {
            is_here: node.inbound.issued.contains(digest),
            may_probe: affinity::may_probe(kind, config, sender),
        },
        LookupRequest::Request { id } => {
            LookupResponse { is_here: has_sent(node, sender, &id).await, may_probe: false }
        }
    };
    Ok(json_response(StatusCode::OK, &response))
}

/// Lists the skills that the peer may call.
async fn handle_skills(node: &Node, sender: &Agent, mut body: Body) -> Result<Response<Body>> {
    let json = node.buffer.peek_request(&mut body, MAX_MESSAGE).await?.unwrap_or_default();
    let request = serde_json::from_slice(&json).unwrap_or_default();
    let listing = node.inbound.list_skills(&node.config, sender, request).await?;
    Ok(transport::response(StatusCode::OK, "application/json", listing))
}

async fn has_sent(node: &Node, to: &Agent, id: &str) -> bool {
    match &node.delivery {
        _ if node.context.sent.contains(to, id.as_bytes()) => true,
        Ok(delivery) => {
            delivery.outbox.follow_ups.awaits_reply(to, &HeaderText::from_encoded(id).decode()).await
        }
        Err(_) => false,
    }
}

/// Says whether a call from `sender` would be admitted and would find the agent healthy.
async fn handle_probe(node: &Node, config: &Config, sender: &Agent) -> Result<Response<Body>> {
    check_sender(config, sender, None)?;
    node.inbound.check_health(config).await?;
    let restricts =
        |rules: &[Rule]| !rules.iter().any(|rule| rule.when.is_none() && rule.from.covers(sender));
    let restricted_actions = if restricts(&config.inbound.allow) {
        vec!["*".to_owned()]
    } else {
        let restricted =
            config.actions.iter().filter(|action| action.allow.as_deref().is_some_and(restricts));
        restricted.map(|action| action.name.clone()).collect()
    };
    Ok(json_response(StatusCode::OK, &ProbeResponse { restricted_actions }))
}
