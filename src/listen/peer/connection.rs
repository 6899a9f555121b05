//! One connection to the peer listener, and the checks that each of its requests must pass.

use std::net::SocketAddr;
use std::sync::Arc;

use http::{Method, Request};
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use crate::envelope::Agent;
use crate::error::{Code, Error, Result};
use crate::listen::{Node, split_request};
use crate::transport::headers::check_limits;
use crate::transport::tls::TlsSession;
use crate::transport::{Body, ConnectionState, Head};

/// Room for the headers that the caller's sidecar adds, so that a request within its limits is within these too.
const ADDED_HEADERS: usize = 24;

pub struct PeerConnection {
    pub node: Arc<Node>,
    /// Absent if the client sent no certificate.
    pub session: Option<TlsSession>,
    /// Cancelled once this sidecar's certificate has been replaced.
    pub superseded: CancellationToken,
    pub from: Option<SocketAddr>,
    pub state: Arc<ConnectionState>,
}

impl PeerConnection {
    /// Ready when the connection should end: at shutdown, on eviction, or when the certificate is replaced.
    pub fn closing(&self) -> impl Future<Output = ()> + use<> {
        let (stopping, superseded) = (self.state.stopping(), self.superseded.clone());
        async move {
            superseded.run_until_cancelled(stopping).await;
        }
    }

    /// Refuses a barred sender, an expired certificate, a tunnel, and headers past the limits.
    pub fn check(&self, config: &Config, sender: &Agent, request: Request<Body>) -> Result<(Head, Body)> {
        self.check_sender(sender)?;
        if request.method() == Method::CONNECT {
            return Err(Code::InvalidRequest.because("the peer listener opens no tunnels"));
        }
        check_limits(request.headers(), &config.limits, ADDED_HEADERS)?;
        split_request(request)
    }

    pub fn check_sender(&self, sender: &Agent) -> Result<()> {
        self.node
            .identity
            .check_not_barred(sender)
            .inspect_err(|error| self.log_refusal(Some(sender), error))?;
        self.session.iter().try_for_each(TlsSession::check_valid)
    }

    pub fn log_refusal(&self, sender: Option<&Agent>, error: &Error) {
        let (from, rule) = (self.from.map(|from| from.to_string()), error.key.as_deref().unwrap_or("bar"));
        tracing::warn!(peer = sender.map(Agent::as_str), from, rule, cause = error.detail, "refused");
    }
}
