//! The local listener, which the sidecar's own agent calls (`listen.outbound` and `listen.ports`).

pub mod addressing;
pub(super) mod base_url;
mod captured;
mod egress;
pub(super) mod plain;
mod services;
mod sse_sessions;
pub(super) mod tool_stream;
mod versionless;

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::uri::Authority;
use http::{Method, Request, Response, Version};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tower::Service;

use self::addressing::{Destination, Entrypoint};
use self::plain::PlainSender;
use self::sse_sessions::SseSessions;
pub(super) use self::versionless::add_only_version;
use super::dispatch::{FoundBy, send_posted_document};
use super::errors::{self, ErrorFormat};
use super::exchange::{refuse_local, refuse_plain};
use super::faces::Caller;
use super::faces::mcp::{self, McpFace};
use super::{Node, api, split_request};
use crate::config::Config;
use crate::discovery::registry::wire::MeshedService;
use crate::envelope::{Agent, Recipient};
use crate::error::{Code, Result};
use crate::future::boxed;
use crate::transport::headers::{check_limits, strip_internal};
use crate::transport::{Audience, Body, Head, ResponseFuture};

/// What all ports of the local listener share.
pub struct LocalListener {
    node: Arc<Node>,
    /// The sidecar's own agent.
    caller: Caller,
    sse_sessions: SseSessions,
    mcp: McpFace,
}

/// The start of the outbound request path: serves the requests of one port, or of one `CONNECT` tunnel.
#[derive(Clone)]
struct LocalService {
    listener: Arc<LocalListener>,
    entrypoint: Entrypoint,
}

impl Service<Request<Body>> for LocalService {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> ResponseFuture {
        ResponseFuture::new(|| self.listener.clone().handle(self.entrypoint.clone(), request))
    }
}

impl LocalListener {
    pub fn new(node: Arc<Node>) -> Arc<Self> {
        Arc::new(Self {
            mcp: McpFace::new(node.clone()),
            node,
            caller: Caller::default(),
            sse_sessions: SseSessions::default(),
        })
    }

    /// Serves `listen.outbound` or, with `port`, one of `listen.ports`.
    pub fn serve(self: &Arc<Self>, socket: TcpListener, port: Option<u16>) {
        let entrypoint = port.map_or(Entrypoint::MainPort, Entrypoint::AgentPort);
        let service = LocalService { listener: self.clone(), entrypoint };
        self.node.server.accept_plaintext(Audience::Agent, socket, service);
    }

    /// Every branch but the plain call is boxed, so that it adds nothing to the size of this future.
    async fn handle(self: Arc<Self>, entrypoint: Entrypoint, mut request: Request<Body>) -> Response<Body> {
        let config = self.node.config.load_full();
        let is_proxied = request.version() < Version::HTTP_2 && request.uri().authority().is_some();
        let is_tls = request.uri().scheme_str() == Some("https") && is_proxied;
        let upgrade = request.extensions_mut().remove::<OnUpgrade>();
        let (mut head, mut body) = match split_request(request) {
            Ok(parts) => parts,
            Err(error) => return refuse_local(&self.node, &config, &error, &ErrorFormat::Problem),
        };
        let destination = check_limits(&head.headers, &config.limits, 0).and_then(|()| match head.method {
            Method::CONNECT => Ok(Destination::Egress),
            _ if is_tls => Err(Code::InvalidRequest
                .because("for an https:// URL a client must send CONNECT; agents are called by http://")),
            _ => addressing::resolve(
                &config,
                self.node.services(),
                self.node.local_address.port(),
                &entrypoint,
                is_proxied,
                &mut head,
            ),
        });
        if !matches!(destination, Ok(Destination::Egress | Destination::Service(..))) {
            strip_internal(&mut head.headers);
        }
        let sender = self.sender(&config);
        let error = match destination {
            Ok(Destination::Agent(to, found_by, prefix)) => {
                base_url::offer_for_login(self.node.local_address, &to, &mut head);
                match sender.read_document(&head, &mut body).await {
                    Ok(None) => {
                        return sender.send(Recipient::Agent(to), found_by, prefix, head, body).await;
                    }
                    Ok(Some(document)) => {
                        return boxed(|| send_posted_document(&self.node, &config, head, document)).await;
                    }
                    Err(error) => error,
                }
            }
            Ok(Destination::Service(service, address)) => {
                let response =
                    boxed(|| self.call_service(&config, service.as_deref(), &address, head, body)).await;
                return response.unwrap_or_else(|error| errors::problem(&error));
            }
            Ok(Destination::Topic(topic)) => {
                let (to, head) = (Recipient::Topic(topic), Head::for_message(head.host, head.headers));
                return boxed(|| sender.send(to, FoundBy::TopicPath, None, head, body)).await;
            }
            Ok(Destination::Card(to)) => return Box::pin(self.handle_card(&config, to, head, body)).await,
            Ok(Destination::Api) if mcp::has_route(&head) => {
                return boxed(|| self.mcp.handle(config, Caller::default(), head, body)).await;
            }
            Ok(Destination::Api) => return boxed(|| api::handle(&self.node, &config, head, body)).await,
            Ok(Destination::Egress) => {
                let response = Box::pin(self.handle_egress(&config, head, body, upgrade)).await;
                return response.unwrap_or_else(|error| errors::problem(&error));
            }
            Err(error) => error,
        };
        Box::pin(refuse_plain(&self.node, &config, &error, &head, body)).await
    }

    fn sender<'a>(&'a self, config: &'a Config) -> PlainSender<'a> {
        PlainSender { node: &self.node, config, caller: &self.caller, sse_sessions: Some(&self.sse_sessions) }
    }

    /// A request for the agent card under a base URL that has lost its version.
    async fn handle_card(&self, config: &Config, to: Agent, head: Head, body: Body) -> Response<Body> {
        match add_only_version(&self.node, config, to).await {
            Ok(to) => {
                let prefix = base_url::base_path(&to).parse().ok();
                self.sender(config).send(Recipient::Agent(to), FoundBy::BaseUrl, prefix, head, body).await
            }
            Err(error) => refuse_plain(&self.node, config, &error, &head, body).await,
        }
    }

    /// The Service that `host` is a name or an alias of, and the address to reach it by.
    async fn service_at(&self, host: &Authority) -> Option<(Arc<MeshedService>, Authority)> {
        let services = self.node.services()?;
        if let Some(service) = services.by_host(host) {
            return Some((service, host.clone()));
        }
        let address = services.resolve_alias(host).await?;
        Some((services.by_address(address)?, address.to_string().parse().ok()?))
    }

    /// A `CONNECT`, or a proxied request for a host outside the mesh.
    async fn handle_egress(
        self: &Arc<Self>,
        config: &Config,
        head: Head,
        body: Body,
        upgrade: Option<OnUpgrade>,
    ) -> Result<Response<Body>> {
        let open_call = || self.node.context.open_call(config.limits.streams);
        if head.method != Method::CONNECT {
            if let Some((service, address)) = self.service_at(&head.host).await {
                return self.call_service(config, Some(&service), &address, head, body).await;
            }
            return egress::forward(config, head, body, open_call()?).await;
        }
        let upgrade = upgrade.ok_or_else(|| Code::InvalidRequest.because("CONNECT needs HTTP/1.1"))?;
        let agent = addressing::by_host(config, &head.host)?;
        let is_own = addressing::is_own_address(&head.host, self.node.local_address.port());
        let entrypoint = if agent.is_some() || is_own {
            Entrypoint::Tunnel(head.host)
        } else if let Some((service, address)) = self.service_at(&head.host).await {
            match self.node.outbound.connect_around_mesh(config, &service, &address).await {
                Some(upstream) => return Ok(egress::join(upgrade, upstream, open_call()?)),
                None => Entrypoint::Service(address),
            }
        } else {
            addressing::check_egress(config, &head.host)?;
            return egress::tunnel(&head, upgrade, open_call()?).await;
        };
        tracing::debug!(
            agent = agent.as_ref().map(Agent::as_str),
            "serving the requests inside a CONNECT tunnel"
        );
        let server = self.node.server.clone();
        let service = LocalService { listener: self.clone(), entrypoint };
        self.node.server.spawn(async move {
            if let Ok(io) = upgrade.await {
                server.serve_tunneled(TokioIo::new(io), service).await;
            }
        });
        Ok(Response::default())
    }
}
