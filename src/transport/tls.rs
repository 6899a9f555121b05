//! Mutual TLS between sidecars, with the agent's name checked in both directions.

use std::io;
use std::sync::Arc;

use rustls::CommonState;
use rustls::pki_types::ServerName;
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::Io;
use crate::envelope::{Agent, unix_time};
use crate::error::{Code, Error, Result};
use crate::identity::{Credentials, Subject};

/// rustls reads 4 KiB at a time, which would be a system call for each.
const READ_BUFFER: usize = 64 << 10;

/// The two certificates behind a connection.
pub struct Session {
    pub peer: Subject,
    pub own: Arc<Credentials>,
}

impl Session {
    /// Whether neither certificate has expired. A connection can outlive them, so each call asks.
    pub fn is_valid(&self) -> bool {
        let now = unix_time();
        now < self.peer.not_after && self.own.is_valid(now)
    }

    /// Whether a new connection would be no different.
    pub fn is_current(&self) -> bool {
        self.is_valid() && !self.own.superseded.is_cancelled()
    }

    fn of(state: &CommonState, own: Arc<Credentials>) -> Result<Self, String> {
        let certificate = state.peer_certificates().and_then(<[_]>::first).ok_or("it sent no certificate")?;
        Ok(Self { peer: Subject::of(certificate, &own.trust_domain)?, own })
    }
}

/// Connects to a sidecar, and makes sure that it is `expected`'s.
pub async fn connect(
    own: Arc<Credentials>,
    address: &str,
    expected: &Agent,
) -> Result<(Box<dyn Io>, Session)> {
    if unix_time() >= own.subject.not_after {
        let cause = format!("this sidecar's own certificate expired at {}", own.subject.expiry());
        return Err(Code::IdentityMismatch.because(cause).key("identity.cert"));
    }
    let stream = super::connect(address).await.map_err(|error| Code::Unreachable.because(error))?;
    let name = ServerName::try_from(format!("{}.agent", expected.name()))
        .map_err(|error| Code::Unreachable.because(error))?;
    let stream =
        TlsConnector::from(own.client.clone()).connect(name, BufReader::with_capacity(READ_BUFFER, stream));
    let stream = stream.await.map_err(|error| handshake_failure(&error))?;
    let session = Session::of(stream.get_ref().1, own);
    let session = session
        .map_err(|cause| Code::IdentityMismatch.because(format!("its certificate is no agent's: {cause}")))?;
    if !expected.covers(&session.peer.agent) {
        return Err(Code::IdentityMismatch
            .because(format!("its certificate is for {}", session.peer.agent))
            .key("discovery"));
    }
    Ok((Box::new(stream), session))
}

fn handshake_failure(error: &io::Error) -> Error {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(cause)) => Code::IdentityMismatch
            .because(format!("its certificate is not trusted: {cause}"))
            .key("identity.ca"),
        _ => Code::Unreachable
            .because(format!("TLS failed, so this may not be a sidecar's inbound port: {error}")),
    }
}

/// In TLS 1.3 a client learns only at its first read that its certificate was refused, and h2 keeps
/// nothing of that error but its text.
pub fn explain_first_failure(error: Error) -> Error {
    if !error.detail.contains("received fatal alert") {
        return error.delivered(crate::error::Delivered::No);
    }
    Code::IdentityMismatch
        .because(format!("it refused this sidecar's certificate: {}", error.detail))
        .key("identity.cert")
}

pub struct Accepted {
    pub io: Box<dyn Io>,
    pub session: Session,
    pub is_http2: bool,
}

pub async fn accept(own: Arc<Credentials>, stream: TcpStream) -> Result<Accepted, String> {
    let handshake =
        TlsAcceptor::from(own.server.clone()).accept(BufReader::with_capacity(READ_BUFFER, stream));
    let stream = match handshake.into_fallible().await {
        Ok(stream) => stream,
        Err((error, stream)) => {
            // The client is already sending, and a reset would take the alert from it.
            super::socket::close_gently(stream).await;
            return Err(if error.kind() == io::ErrorKind::InvalidData {
                error.to_string()
            } else {
                String::new()
            });
        }
    };
    let state = stream.get_ref().1;
    let is_http2 = state.alpn_protocol() == Some(b"h2");
    let session =
        Session::of(state, own).map_err(|cause| format!("the certificate is no agent's: {cause}"))?;
    Ok(Accepted { io: Box::new(stream), session, is_http2 })
}
