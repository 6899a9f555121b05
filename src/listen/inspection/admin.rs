//! Serves the admin requests that a replica relays.

use futures_util::future::BoxFuture;
use http::uri::Authority;
use http::{HeaderMap, Response};

use super::wire::AdminRequest;
use crate::config::Config;
use crate::envelope::Agent;
use crate::error::{Code, Result};
use crate::listen::Node;
use crate::transport::{Body, Head};

const MAX_REQUEST_SIZE: usize = 64 << 10;

/// The part of the admin API that a replica may use.
pub trait ReplicaAdmin: Send + Sync {
    fn handle_relayed<'a>(&'a self, head: &'a Head) -> BoxFuture<'a, Result<Response<Body>>>;
}

/// Another version is refused too, as it may have another owner, and access rules can tell it apart.
pub async fn handle_admin(
    node: &Node,
    config: &Config,
    sender: &Agent,
    mut body: Body,
) -> Result<Response<Body>> {
    if *sender != config.agent {
        let own = &config.agent;
        return Err(
            Code::Forbidden.because(format!("only a sidecar of {own} may use the admin API of {own}"))
        );
    }
    if node.discovery.registry.is_none() {
        return Err(Code::Forbidden.because("admin requests are relayed only in a mesh with a registry"));
    }
    let json = node.buffer.peek_request(&mut body, MAX_REQUEST_SIZE).await?.unwrap_or_default();
    let head = serde_json::from_slice(&json).ok().and_then(|AdminRequest { method, target }| {
        let (method, target) = (method.parse().ok()?, Head::target(&target).ok()?);
        Some(Head { method, target, host: Authority::from_static("localhost"), headers: HeaderMap::new() })
    });
    let head = head.ok_or_else(|| Code::InvalidRequest.because("the admin request cannot be read"))?;
    let admin = node.admin.get().and_then(std::sync::Weak::upgrade);
    admin.ok_or_else(|| Code::Overloaded.because("the sidecar is starting"))?.handle_relayed(&head).await
}
