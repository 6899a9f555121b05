//! The client that calls this sidecar's own agent.

use std::sync::Arc;
use std::time::Duration;

use http::header::{HOST, LOCATION, USER_AGENT};
use http::uri::{Authority, Scheme};
use http::{HeaderMap, HeaderValue, Method, Request, Response, Uri};

use super::endpoint_cache::{CacheKey, EndpointCache, EndpointQuery};
use super::stdio::StdioBridge;
use crate::config::{App, AppUrl, HeaderCase, HostMode};
use crate::envelope::names;
use crate::error::{Code, Error, Result};
use crate::timeout;
use crate::transport::headers::{ParserLimits, strip_internal};
use crate::transport::http2::client::{Connection, Pool};
use crate::transport::{Body, Head, http1};

/// For a request that the sidecar itself makes to its agent.
const OWN_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub struct AppClient {
    pub config: App,
    pub endpoints: EndpointCache,
    /// With `app.stdio`, this takes the place of the connections below.
    pub stdio: Option<Arc<StdioBridge>>,
    http1: http1::client::Client,
    /// For gRPC, which alone needs HTTP/2.
    http2: Pool,
    limits: ParserLimits,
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
            http2: Pool::default(),
            limits,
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
        let is_grpc = head.is_grpc();
        let url = self.config.grpc_url.as_ref().filter(|_| is_grpc).unwrap_or(&self.config.url);
        let Head { method, host, target, headers } = head;
        let host = match self.config.host {
            Some(HostMode::Own) => url.host.clone(),
            _ => HeaderValue::from_str(host.as_str()).unwrap_or_else(|_| url.host.clone()),
        };
        let mut request = Request::new(body);
        (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) =
            (method, target.into(), headers);
        let response = if is_grpc {
            Box::pin(self.send_grpc(url, &host, request)).await
        } else {
            request.headers_mut().insert(HOST, host);
            self.http1.send(request).await
        };
        let mut response = response.map_err(|error| attribute_to_agent(error, url))?;
        strip_internal(response.headers_mut());
        make_location_relative(response.headers_mut(), url);
        Ok(response)
    }

    async fn send_grpc(
        &self,
        url: &AppUrl,
        host: &HeaderValue,
        mut request: Request<Body>,
    ) -> Result<Response<Body>> {
        // What follows an upgrade is not checked, and here it would reach the agent as the call's messages.
        if request.headers().contains_key(names::UPGRADE) {
            return Err(Code::InvalidRequest.because("a gRPC call takes no upgrade"));
        }
        let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
        let uri =
            Uri::builder().scheme(Scheme::HTTP).authority(host.as_bytes()).path_and_query(target).build();
        *request.uri_mut() = uri.map_err(|error| Code::InvalidRequest.because(error))?;
        let open = async {
            Connection::open(Box::new(http1::client::connect(url.dial()).await?), None, self.limits).await
        };
        let lease = match self.http2.lease() {
            Some(lease) => lease,
            None => self.http2.connect(open).await?,
        };
        Ok(lease.send(request).await?.map(|body| body.with_guard(lease)))
    }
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
