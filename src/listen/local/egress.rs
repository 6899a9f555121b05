//! Passes proxied requests for hosts outside the mesh, and opens `CONNECT` tunnels. Both go through the proxy of the
//! sidecar's own environment, which the agent would have used.

use http::header::{HOST, PROXY_AUTHORIZATION};
use http::uri::{Authority, Scheme};
use http::{HeaderValue, Request, Response, Uri};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use crate::config::Config;
use crate::context::OpenCall;
use crate::error::{Code, Error, Result};
use crate::listen::drain::DrainGuard;
use crate::panics;
use crate::proxy_env::upstream::{Traffic, UpstreamProxy};
use crate::telemetry::Side;
use crate::transport::http1::client::Client;
use crate::transport::outside::{self, address, proxy_for};
use crate::transport::{Body, Head, Io};

pub async fn forward(config: &Config, head: Head, mut body: Body, open: OpenCall) -> Result<Response<Body>> {
    let mut drain_guard = DrainGuard::new(Side::Outbound, &head, &mut body);
    let Head { method, host, target, mut headers } = head;
    let proxy = proxy_for(&host, Traffic::Request).map_err(|error| with_destination(error, &host, None))?;
    tracing::debug!(through_proxy = proxy.is_some(), "forwarding a request to a host outside the mesh");
    headers.extend(HeaderValue::from_str(host.as_str()).map(|host| (HOST, host)));
    headers.extend(proxy.and_then(|proxy| Some((PROXY_AUTHORIZATION, proxy.credentials.clone()?))));
    let uri = match proxy {
        None => Ok(target.into()),
        Some(_) => Uri::builder().scheme(Scheme::HTTP).authority(host.clone()).path_and_query(target).build(),
    };
    let mut request = Request::new(body);
    (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) =
        (method, uri.map_err(|error| Code::InvalidRequest.because(error))?, headers);
    // A client for each request, so that connections to hosts outside the mesh are not pooled.
    let next_hop = address(proxy.map_or(&host, |proxy| &proxy.host));
    let client = Client::new(&next_hop, (&config.limits).into(), true);
    let mut response = client.send(request).await.map_err(|error| with_destination(error, &host, proxy))?;
    drain_guard.on_response(b"", &mut response);
    Ok(response.map(|body| body.with_guard((open, drain_guard))))
}

pub async fn tunnel(head: &Head, upgrade: OnUpgrade, open: OpenCall) -> Result<Response<Body>> {
    let host = &head.host;
    let proxy = proxy_for(host, Traffic::of_tunnel(host, &head.headers))
        .map_err(|error| with_destination(error, host, None))?;
    tracing::debug!(through_proxy = proxy.is_some(), "opening a tunnel to a host outside the mesh");
    let upstream = outside::open(host, proxy).await.map_err(|error| with_destination(error, host, proxy))?;
    Ok(join(upgrade, upstream, open))
}

/// Answers a `CONNECT`, and passes its bytes to `upstream` and back.
pub fn join(upgrade: OnUpgrade, mut upstream: impl Io, open: OpenCall) -> Response<Body> {
    tokio::spawn(panics::contained(async move {
        if let Ok(downstream) = upgrade.await {
            let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(downstream), &mut upstream).await;
        }
        drop(open);
    }));
    Response::default()
}

pub fn with_destination(error: Error, host: &Authority, proxy: Option<&UpstreamProxy>) -> Error {
    let through =
        proxy.map(|proxy| format!(", through the proxy {}", address(&proxy.host))).unwrap_or_default();
    error.about(format_args!("{}, which is outside the mesh{through}", address(host)))
}
