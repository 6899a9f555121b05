//! The registry's three routes, as a sidecar serves them to its own agent.

use std::time::Duration;

use http::{Method, Response, StatusCode};
use serde::Deserialize;
use serde_json::json;

use crate::config::{AppUrl, Config, Speaks};
use crate::discovery::registry::wire;
use crate::envelope::{ANY_VERSION, Agent, MESSAGE_PATH};
use crate::error::{Code, Result};
use crate::listen::Node;
use crate::timeout;
use crate::transport::{Body, Head, json_response};

/// How long a reload may take to put a registration in force.
const RELOAD_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
struct Registration {
    agent_id: Agent,
    endpoint: String,
    speaks: Option<Speaks>,
}

pub fn has_route(method: &Method, path: &str) -> bool {
    match *method {
        Method::POST => path == "/register",
        Method::GET => path == "/route" || path.starts_with("/lookup/"),
        _ => false,
    }
}

/// Handles a request that `has_route` accepts.
pub async fn handle(node: &Node, config: &Config, head: &Head, body: &mut Body) -> Result<Response<Body>> {
    if head.method == Method::POST {
        register(node, config, wire::parse_body(&node.buffer.read_request(body).await?)?).await?;
        return Ok(json_response(StatusCode::OK, &json!({"status": "ok"})));
    }
    let agent = wire::requested_agent(&head.target)?;
    let known = node.outbound.is_known(&agent).await;
    if !known.map_err(|cause| Code::UnknownAgent.because(format!("{agent} cannot be looked up: {cause}")))? {
        return Ok(wire::agent_not_found());
    }
    // One URL stands for all instances, as this sidecar balances each call to it.
    let version = agent.version().unwrap_or(ANY_VERSION);
    let url = format!("http://{}/agent/{}/{version}", node.local_address, agent.name());
    let route =
        json!({"endpoint": url, "endpoints": [url], "agent_id": agent, "versions": wire::own_versions()});
    Ok(json_response(StatusCode::OK, &route))
}

/// Makes the endpoint the sidecar's `app`, unless the config gives one.
async fn register(
    node: &Node,
    config: &Config,
    Registration { agent_id, endpoint, speaks }: Registration,
) -> Result<()> {
    if !agent_id.covers(&config.agent) {
        return Err(Code::Forbidden
            .because(format!("this sidecar may register only {}, not {agent_id}", config.agent)));
    }
    let registered = &node.discovery.registered_app;
    if config.app.is_some() && registered.borrow().is_none() {
        return Ok(());
    }
    let (url, default_speaks) = match endpoint.strip_suffix(MESSAGE_PATH) {
        Some(url) => (url, Speaks::Envelope),
        None => (&*endpoint, Speaks::Http),
    };
    let url: AppUrl =
        url.parse().map_err(|cause| Code::InvalidRequest.because(format!("`endpoint`: {cause}")))?;
    if !url.is_plain() {
        return Err(Code::InvalidRequest.because("`endpoint`: write http://HOST:PORT with no path"));
    }
    let speaks = speaks.unwrap_or(default_speaks);
    let is_in_force =
        || node.config.load().app.as_ref().is_some_and(|app| app.url == url && app.speaks == speaks);
    if is_in_force() {
        return Ok(());
    }
    registered.send_replace(Some(json!({"url": url, "speaks": speaks})));
    let reloaded = async {
        while !is_in_force() {
            tokio::time::sleep(RELOAD_TIMEOUT / 1000).await;
        }
        Ok(())
    };
    let not_loaded = || {
        Code::InvalidRequest
            .because("the config does not load with this endpoint; the sidecar's log says why")
    };
    timeout::within_or(RELOAD_TIMEOUT, reloaded, not_loaded).await
}
