//! Calls to Kubernetes Services. Each goes through the mesh to a pod that the Service selects or, while none of those
//! is ready, on to the Service itself, which may have pods that are not in the mesh.

use std::sync::Arc;

use http::uri::Authority;
use http::{Response, StatusCode};
use tokio::net::TcpStream;

use super::{LocalListener, base_url, egress};
use crate::capture;
use crate::config::Config;
use crate::discovery::registry::wire::MeshedService;
use crate::envelope::{CalledService, Recipient, names};
use crate::error::{Class, Code, Delivered, Result};
use crate::listen::dispatch::FoundBy;
use crate::transport::headers::strip_internal;
use crate::transport::http1::client::connect_with;
use crate::transport::{Body, Head, outside};

impl LocalListener {
    /// A connection to the Service at `address`, if the mesh cannot take its calls now and the Service can.
    pub(super) async fn around_mesh(
        &self,
        config: &Config,
        service: &MeshedService,
        address: &Authority,
    ) -> Option<TcpStream> {
        if self.node.outbound.is_serving(config, &service.agent, service.backends.as_ref()).await {
            return None;
        }
        let stream = capture::probe(&outside::address(address)).await?;
        tracing::debug!(%address, "no meshed pod of the Service is ready; going to the Service itself");
        Some(stream)
    }

    /// Without `service`, the one at `address` has left the mesh since the connection was made.
    pub(super) async fn call_service(
        &self,
        config: &Config,
        service: Option<&MeshedService>,
        address: &Authority,
        head: Head,
        mut body: Body,
    ) -> Result<Response<Body>> {
        let Some(service) = service else {
            let upstream = Box::pin(connect_with(capture::connect(&outside::address(address)))).await;
            let upstream = upstream.map_err(|error| egress::with_destination(error, &head.host, None))?;
            return Box::pin(self.forward(config, upstream, head, body)).await;
        };
        if let Some(upstream) = Box::pin(self.around_mesh(config, service, address)).await {
            return Box::pin(self.forward(config, upstream, head, body)).await;
        }
        body.make_replayable(config.limits.retry_body.0).await?;
        let copy = body.try_clone().unwrap_or_default();
        let response = self.through_mesh(config, service, address, head.clone(), copy).await;
        // The last meshed pod may have stopped while the call was on its way.
        if found_no_agent(&response)
            && let Some(body) = body.try_clone()
            && let Some(upstream) = Box::pin(self.around_mesh(config, service, address)).await
        {
            return Box::pin(self.forward(config, upstream, head, body)).await;
        }
        Ok(response)
    }

    async fn through_mesh(
        &self,
        config: &Config,
        service: &MeshedService,
        address: &Authority,
        mut head: Head,
        body: Body,
    ) -> Response<Body> {
        strip_internal(&mut head.headers);
        base_url::offer_for_login(self.node.local_address, &service.agent, &mut head);
        let called = Arc::new(CalledService { address: address.clone(), backends: service.backends.clone() });
        let to = Recipient::Agent(service.agent.clone());
        self.sender(config).send_among(Some(called), to, FoundBy::Host, None, head, body).await
    }

    async fn forward(
        &self,
        config: &Config,
        upstream: TcpStream,
        head: Head,
        body: Body,
    ) -> Result<Response<Body>> {
        let open = self.node.context.open_call(config.limits.streams)?;
        egress::forward(config, Some(upstream), head, body, open).await
    }
}

/// Whether a sidecar has answered that no agent got the call, which another pod could still take. After a 202, the
/// client has that error on its event stream.
fn found_no_agent(response: &Response<Body>) -> bool {
    let header = |name| response.headers().get(name)?.to_str().ok();
    let code = header(names::ERROR).and_then(|code| code.parse::<Code>().ok());
    code.is_some_and(|code| code.class() != Class::Business && code != Code::Timeout)
        && header(names::DELIVERED) == Some(Delivered::No.as_str())
        && response.status() != StatusCode::ACCEPTED
}
