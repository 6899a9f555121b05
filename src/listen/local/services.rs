//! Calls to Kubernetes Services. Each goes through the mesh to a pod that the Service selects or, while none of those
//! is ready, on to the Service itself, which may have pods that are not in the mesh.

use std::sync::Arc;

use http::Response;
use http::uri::Authority;
use tokio::net::TcpStream;

use super::{LocalListener, base_url, egress};
use crate::capture;
use crate::config::Config;
use crate::discovery::registry::wire::MeshedService;
use crate::envelope::{CalledService, Recipient};
use crate::error::Result;
use crate::listen::dispatch::FoundBy;
use crate::listen::drain::DrainGuard;
use crate::telemetry::Side;
use crate::transport::headers::strip_internal;
use crate::transport::http1::client::connect_with;
use crate::transport::{self, Body, Head, outside};

impl LocalListener {
    /// Without `service`, the one at `address` has left the mesh since the connection was made.
    pub(super) async fn call_service(
        &self,
        config: &Config,
        service: Option<&MeshedService>,
        address: &Authority,
        mut head: Head,
        body: Body,
    ) -> Result<Response<Body>> {
        let Some(service) = service else {
            let upstream = Box::pin(connect_with(capture::connect(&outside::address(address)))).await;
            let upstream = upstream.map_err(|error| egress::with_destination(error, &head.host, None))?;
            return Box::pin(self.forward(config, upstream, head, body)).await;
        };
        if let Some(upstream) =
            Box::pin(self.node.outbound.connect_around_mesh(config, service, address)).await
        {
            return Box::pin(self.forward(config, upstream, head, body)).await;
        }
        let called = Arc::new(CalledService {
            address: address.clone(),
            backends: service.backends.clone(),
            original_headers: head.headers.clone(),
        });
        strip_internal(&mut head.headers);
        base_url::offer_for_login(self.node.local_address, &service.agent, &mut head);
        let to = Recipient::Agent(service.agent.clone());
        Ok(self.sender(config).send_among(Some(called), to, FoundBy::Host, None, head, body).await)
    }

    /// The call never enters the mesh, so no route applies to it, as to none on a connection that is passed on whole.
    async fn forward(
        &self,
        config: &Config,
        upstream: TcpStream,
        head: Head,
        mut body: Body,
    ) -> Result<Response<Body>> {
        let open = self.node.context.open_call(config.limits.streams)?;
        let (mut drain_guard, host) = (DrainGuard::new(Side::Outbound, &head, &mut body), head.host.clone());
        let response = transport::send_on(upstream, (&config.limits).into(), head, body).await;
        let mut response = response.map_err(|error| egress::with_destination(error, &host, None))?;
        drain_guard.on_response(b"", &mut response);
        Ok(response.map(|body| body.with_guard((open, drain_guard))))
    }
}
