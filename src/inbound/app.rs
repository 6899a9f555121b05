//! The client that calls this sidecar's own agent.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use http::header::{HOST, LOCATION, USER_AGENT};
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode};

use super::endpoint_cache::{CacheKey, EndpointCache, EndpointQuery};
use super::outside::OutsideAgent;
use super::stdio::StdioBridge;
use crate::config::{App, AppUrl, HeaderCase, HostMode, Limits};
use crate::error::{Code, Error, Result};
use crate::protocol::paths;
use crate::timeout;
use crate::transport::headers::{ParserLimits, strip_internal};
use crate::transport::outside::Dialer;
use crate::transport::{Body, Head, WebClient, http1};

/// For a request that the sidecar itself makes to its agent.
const OWN_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

const CARD_PATHS: [&str; 2] = ["/.well-known/agent-card.json", "/.well-known/agent.json"];

pub struct AppClient {
    pub config: App,
    pub endpoints: EndpointCache,
    /// With `app.stdio`, this takes the place of the connections below.
    pub stdio: Option<Arc<StdioBridge>>,
    http1: http1::client::Client,
    /// For gRPC, which alone needs HTTP/2.
    grpc: WebClient,
    /// For an outside agent, this takes the place of those two.
    outside: Option<Result<OutsideAgent>>,
}

impl AppClient {
    pub fn new(config: &App, limits: ParserLimits, stdio: Option<Arc<StdioBridge>>) -> Self {
        let http1 =
            http1::client::Client::new(config.url.dial(), limits, config.header_case == HeaderCase::Title);
        Self {
            config: config.clone(),
            endpoints: EndpointCache::default(),
            stdio,
            http1,
            grpc: WebClient::new(
                Dialer::plain(config.grpc_url.as_ref().unwrap_or(&config.url).dial()),
                limits,
                false,
            ),
            outside: config.is_outside().then(|| {
                OutsideAgent::new(config, limits)
                    .map_err(|error| Code::AppUnreachable.because(format!("{error:#}")).key("app"))
            }),
        }
    }

    /// A request of the sidecar's own. `host` is by default the agent's address.
    pub fn own_request(&self, method: Method, host: Option<&Authority>, target: &str) -> Result<Head> {
        let invalid = |error| Code::InvalidRequest.because(error);
        let host =
            host.cloned().map_or_else(|| self.config.url.address.as_str().parse(), Ok).map_err(invalid)?;
        let headers = HeaderMap::from_iter([(USER_AGENT, HeaderValue::from_static("a2a-sidecar"))]);
        Ok(Head { method, host, target: Head::target(target).map_err(invalid)?, headers })
    }

    /// Gives up on an agent that does not answer the sidecar's own requests.
    pub async fn with_timeout<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let cause =
            || format!("the agent at {}: {}", self.config.url, timeout::no_answer(OWN_REQUEST_TIMEOUT));
        timeout::within_or(OWN_REQUEST_TIMEOUT, request, || Code::AppUnreachable.because(cause())).await
    }

    /// The key under which `endpoints` keeps the answer to `query` for a call with this `head`.
    pub fn cache_key(&self, head: &Head, query: EndpointQuery) -> CacheKey {
        ((self.config.host != Some(HostMode::Own)).then(|| head.host.clone()), query)
    }

    pub async fn send(&self, head: Head, body: Body) -> Result<Response<Body>> {
        if let Some(stdio) = &self.stdio {
            return Box::pin(stdio.send(self.config.rpc_path.as_deref().unwrap_or_default(), head, body))
                .await;
        }
        if self.config.url.base.is_empty() {
            return self.send_as_it_is(head, body).await;
        }
        Box::pin(self.send_under_base(head, body)).await
    }

    async fn send_under_base(&self, head: Head, body: Body) -> Result<Response<Body>> {
        let outside_base = |_| {
            Code::Forbidden
                .because("a path with `.` or `..` could leave the agent's base path")
                .key("app.url")
        };
        paths::refuse_dot_segments(&paths::readings(head.target.path())).map_err(outside_base)?;
        let target = Head::target(&self.config.url.base.prepend(head.target.as_str()));
        let target = target.map_err(|error| Code::InvalidRequest.because(error))?;
        let response = self.send_as_it_is(Head { target, ..head.clone() }, body).await?;
        // A card's usual place is at the root of its host.
        let is_for_card = head.method == Method::GET && CARD_PATHS.contains(&head.target.path());
        match is_for_card && response.status() == StatusCode::NOT_FOUND {
            true => self.send_as_it_is(head, Body::default()).await,
            false => Ok(response),
        }
    }

    async fn send_as_it_is(&self, head: Head, body: Body) -> Result<Response<Body>> {
        let is_grpc = head.is_grpc();
        let url = self.config.grpc_url.as_ref().filter(|_| is_grpc).unwrap_or(&self.config.url);
        let host = match self.config.host {
            Some(HostMode::Own) => url.host.clone(),
            _ => HeaderValue::from_str(head.host.as_str()).unwrap_or_else(|_| url.host.clone()),
        };
        let response = match &self.outside {
            Some(outside) => Box::pin(outside.as_ref().map_err(Error::clone)?.send(host, head, body)).await,
            None => {
                let mut request = Request::new(body);
                (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) =
                    (head.method, head.target.into(), head.headers);
                if is_grpc {
                    Box::pin(self.grpc.send(host, request)).await
                } else {
                    request.headers_mut().insert(HOST, host);
                    self.http1.send(request).await
                }
            }
        };
        let mut response = response.map_err(|error| attribute_to_agent(error, url))?;
        strip_internal(response.headers_mut());
        make_location_relative(response.headers_mut(), url);
        Ok(response)
    }
}

/// Fails if the certificates of an outside agent cannot be used.
pub fn check_app(app: &App) -> anyhow::Result<()> {
    if app.is_outside() {
        OutsideAgent::new(app, (&Limits::default()).into()).context("`app`")?;
    }
    Ok(())
}

fn attribute_to_agent(error: Error, url: &AppUrl) -> Error {
    match error.code {
        Code::Unreachable => {
            error.with_code(Code::AppUnreachable).about(format_args!("the agent at {url}")).key("app.url")
        }
        _ => error,
    }
}

/// A redirect to the agent's own address would lead around the mesh, or nowhere.
fn make_location_relative(headers: &mut HeaderMap, own: &AppUrl) {
    let Some(location) = headers.get(LOCATION).and_then(|location| str::from_utf8(location.as_bytes()).ok())
    else {
        return;
    };
    let Some((authority, rest)) = crate::transport::headers::split_url(location) else { return };
    let (own_host, own_port) = own.address.as_str().rsplit_once(':').unwrap_or_default();
    let (host, port) =
        authority.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).unwrap_or((authority, "80"));
    let is_local = |host: &str| {
        ["localhost", "127.0.0.1", "[::1]", "0.0.0.0"].iter().any(|name| host.eq_ignore_ascii_case(name))
    };
    if port == own_port
        && (host.eq_ignore_ascii_case(own_host) || is_local(host) && is_local(own_host))
        && !rest.starts_with("//")
        && let Ok(relative) =
            HeaderValue::from_bytes(format!("/{}", rest.strip_prefix('/').unwrap_or(rest)).as_bytes())
    {
        headers.insert(LOCATION, relative);
    }
}
