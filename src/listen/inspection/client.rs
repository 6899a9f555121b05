//! Asks another sidecar a question, on a connection of its own, so that no pool or breaker is touched.

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, Uri};
use serde::de::DeserializeOwned;

use crate::discovery::Endpoint;
use crate::envelope::{Agent, names};
use crate::error::{Code, Error, Result};
use crate::identity::Identity;
use crate::listen::Node;
use crate::transport::headers::ParserLimits;
use crate::transport::http2::client::Connection;
use crate::transport::{Body, BodyBuffer, tls};

/// How many sidecars are asked at once.
pub const MAX_CONCURRENT_QUERIES: usize = 64;
/// Room for as many neighbours as `limits.label_sets` allows by default, several times over.
const MAX_RESPONSE_SIZE: usize = 4 << 20;

pub struct InspectionClient {
    /// The agent that its certificate names.
    pub agent: Agent,
    connection: Connection,
}

impl InspectionClient {
    pub async fn connect(node: &Node, endpoint: &Endpoint) -> Result<Self> {
        let limits = (&node.config.load().limits).into();
        Self::dial(&node.identity, limits, endpoint).await
    }

    pub async fn dial(identity: &Identity, limits: ParserLimits, endpoint: &Endpoint) -> Result<Self> {
        let (io, session) =
            tls::connect(identity.credentials(), endpoint.address.as_str(), &endpoint.agent).await?;
        let agent = session.peer.agent.clone();
        identity.check_not_barred(&agent).map_err(|error| error.with_code(Code::IdentityMismatch))?;
        let connection =
            Connection::open(io, Some(session), limits).await.map_err(tls::explain_first_failure)?;
        Ok(Self { agent, connection })
    }

    pub async fn query<T: DeserializeOwned>(&self, node: &Node, control: &'static str) -> Result<T> {
        Ok(self.post(&node.buffer, control, Bytes::new(), MAX_RESPONSE_SIZE).await?.0)
    }

    /// Returns the answer and its size.
    pub async fn post<T: DeserializeOwned>(
        &self,
        buffer: &BodyBuffer,
        control: &'static str,
        body: Bytes,
        max_response: usize,
    ) -> Result<(T, usize)> {
        let mut response = self.send(control, body).await?;
        let body = buffer.peek(response.body_mut(), max_response).await?.unwrap_or_default();
        let unreadable =
            |_| Code::Unreachable.because(format!("its {} is no sidecar's answer", response.status()));
        if response.status().is_success() {
            Ok((serde_json::from_slice(&body).map_err(unreadable)?, body.len()))
        } else {
            Err(serde_json::from_slice::<Error>(&body).unwrap_or_else(unreadable))
        }
    }

    /// Returns the response as it starts, whatever its status.
    pub async fn send(&self, control: &'static str, body: Bytes) -> Result<Response<Body>> {
        let mut request = Request::new(Body::from(body));
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, Uri::from_static("https://sidecar/"));
        request.headers_mut().insert(names::CONTROL, HeaderValue::from_static(control));
        self.connection.send(request).await.map_err(tls::explain_first_failure)
    }
}
