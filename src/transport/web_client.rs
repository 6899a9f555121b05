//! Requests to one server that is no sidecar, over HTTP/2 if it offers that and else HTTP/1.1.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http::header::HOST;
use http::{HeaderValue, Request, Response, Uri};

use super::Body;
use super::headers::{ParserLimits, is_grpc};
use super::http1::client::Client;
use super::http2::client::{Connection, Lease, Pool};
use super::outside::{Dialer, HTTP1, HTTP2};
use crate::envelope::names;
use crate::error::{Code, Result};

pub struct WebClient {
    dialer: Dialer,
    http1: Client,
    http2: Pool,
    /// Whether the server has not declined HTTP/2 yet.
    may_have_http2: AtomicBool,
    limits: ParserLimits,
}

impl WebClient {
    pub fn new(dialer: Dialer, limits: ParserLimits, title_case: bool) -> Self {
        let (http1, may_have_http2) =
            (Client::outside(dialer.clone(), limits, title_case), dialer.is_tls().into());
        Self { dialer, http1, http2: Pool::default(), may_have_http2, limits }
    }

    /// The request's URI is a path, and `host` names the server.
    pub async fn send(&self, host: HeaderValue, mut request: Request<Body>) -> Result<Response<Body>> {
        // An upgrade needs HTTP/1.1, and gRPC needs HTTP/2.
        let is_upgrade = request.headers().contains_key(names::UPGRADE);
        let is_grpc = is_grpc(request.headers());
        // What follows an upgrade is not checked, and here it would reach the agent as the call's messages.
        if is_grpc && is_upgrade {
            return Err(Code::InvalidRequest.because("a gRPC call takes no upgrade"));
        }
        if is_grpc || !is_upgrade && self.may_have_http2.load(Relaxed) {
            match self.http2.lease() {
                Some(lease) => return self.send_http2(lease, &host, request).await,
                None => match self.http2.connect(self.open_http2()).await {
                    Ok(lease) => return self.send_http2(lease, &host, request).await,
                    Err(error) if is_grpc || self.may_have_http2.load(Relaxed) => return Err(error),
                    Err(_) => {}
                },
            }
        }
        request.headers_mut().insert(HOST, host);
        self.http1.send(request).await
    }

    async fn open_http2(&self) -> Result<Connection> {
        let (io, is_http2) = self.dialer.dial(&[HTTP2, HTTP1]).await?;
        if self.dialer.is_tls() && !is_http2 {
            self.may_have_http2.store(false, Relaxed);
            return Err(Code::Unreachable.because("it does not offer HTTP/2"));
        }
        Connection::open(io, None, self.limits).await
    }

    async fn send_http2(
        &self,
        lease: Lease,
        host: &HeaderValue,
        mut request: Request<Body>,
    ) -> Result<Response<Body>> {
        let (scheme, target) =
            (if self.dialer.is_tls() { "https" } else { "http" }, request.uri().to_string());
        let uri = Uri::builder().scheme(scheme).authority(host.as_bytes()).path_and_query(target).build();
        *request.uri_mut() = uri.map_err(|error| Code::InvalidRequest.because(error))?;
        Ok(lease.send(request).await?.map(|body| body.with_guard(lease)))
    }
}
