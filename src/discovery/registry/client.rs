//! An HTTP/2 client of the registry, which fails over between its URLs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response};
use rustls::ClientConfig;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::wire::{self, REGISTRY_NAME};
use crate::config::{HttpsUrl, Limits};
use crate::error::{Class, Code, Error, Result};
use crate::identity::{Identity, Naming};
use crate::timeout::within;
use crate::transport::http2::client::{Connection, Lease, Pool};
use crate::transport::{Body, BodyBuffer, tls};

/// Long enough for a few lost packets, and short enough to try another replica within one lease.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// Above the registry's own timeouts for Redis and Kubernetes, so that its error arrives.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(6);

/// How a client authenticates itself and verifies the registry.
pub enum ClientAuth {
    Certificate(Arc<Identity>),
    /// A client that is requesting a certificate.
    Anonymous {
        client: Arc<ClientConfig>,
        trust_domain: String,
    },
}

pub struct RegistryClient {
    pub urls: Vec<HttpsUrl>,
    /// An index into `urls`, modulo their number. It is incremented when a URL fails.
    current_url: AtomicUsize,
    pub(super) auth: ClientAuth,
    pool: Pool,
}

impl RegistryClient {
    pub fn new(urls: &[HttpsUrl], auth: ClientAuth) -> Self {
        // A random start spreads the sidecars over the registry's replicas.
        let current_url = usize::from(rand::random::<u8>()).into();
        Self { urls: urls.to_vec(), current_url, auth, pool: Pool::default() }
    }

    /// Posts `body`, and parses the JSON response.
    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<Response<T>> {
        let body = serde_json::to_vec(body).map_err(|error| Code::InvalidRequest.because(error))?;
        self.call(Method::POST, path, body.into()).await
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Bytes,
    ) -> Result<Response<T>> {
        let (response, _lease) = self.open(method, path, body).await?;
        let (head, body) = response.into_parts();
        let parsed = serde_json::from_slice(&within(RESPONSE_TIMEOUT, read_body(body)).await?);
        let parsed = parsed.map_err(|error| {
            Code::Unreachable.because(format!("the registry's response is malformed: {error}"))
        })?;
        Ok(Response::from_parts(head, parsed))
    }

    /// A successful response, and the lease of its connection, which must be kept while the body is read.
    pub async fn open(&self, method: Method, path: &str, body: Bytes) -> Result<(Response<Body>, Lease)> {
        let request = Request::builder().method(method).uri(format!("https://{REGISTRY_NAME}.agent{path}"));
        let request = request.body(body.into()).map_err(|error| Code::InvalidRequest.because(error))?;
        let lease = match self.pool.lease() {
            Some(lease) => lease,
            None => self.pool.connect(self.connect()).await?,
        };
        let exchange = async {
            let response = lease.send(request).await.map_err(tls::explain_first_failure)?;
            let status = response.status();
            if status.is_success() {
                return Ok(response);
            }
            let refusal = serde_json::from_slice::<Error>(&read_body(response.into_body()).await?);
            Err(refusal.unwrap_or_else(|_| Code::Unreachable.because(format!("it answered {status}"))))
        };
        match within(RESPONSE_TIMEOUT, exchange).await {
            Ok(response) => Ok((response, lease)),
            Err(error) => {
                // Only this connection or this replica may be at fault, so the next request uses another.
                if error.code.class() == Class::System && !lease.retired().is_cancelled() {
                    lease.retired().cancel();
                    self.current_url.fetch_add(1, Relaxed);
                }
                Err(error.about("the registry"))
            }
        }
    }

    async fn connect(&self) -> Result<Connection> {
        let mut failure = Code::Unreachable.because("no registry is configured");
        for _ in &self.urls {
            let url = &self.urls[self.current_url.load(Relaxed) % self.urls.len()];
            match within(CONNECT_TIMEOUT, self.connect_to(url.0.as_str())).await {
                Ok(connection) => {
                    tracing::debug!(%url, "connected to the registry");
                    return Ok(connection);
                }
                Err(error) => failure = error.about(format_args!("the registry at {url}")),
            }
            self.current_url.fetch_add(1, Relaxed);
        }
        Err(failure)
    }

    async fn connect_to(&self, address: &str) -> Result<Connection> {
        let registry = wire::reserved_agent(REGISTRY_NAME)?;
        let (io, session) = match &self.auth {
            ClientAuth::Certificate(identity) => {
                let (io, session) = tls::connect(identity.credentials(), address, &registry).await?;
                (io, Some(session))
            }
            ClientAuth::Anonymous { client, trust_domain } => (
                tls::connect_with(client.clone(), &Naming::in_domain(trust_domain), address, &registry)
                    .await?
                    .0,
                None,
            ),
        };
        Connection::open(io, session, (&Limits::default()).into()).await
    }
}

async fn read_body(mut body: Body) -> Result<Bytes> {
    BodyBuffer::new(&Limits::default()).read_all(&mut body).await
}
