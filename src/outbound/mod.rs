//! Sends a call to a peer: resolve its recipient, pick an instance, attempt, retry, fall back.
//!
//! `call` has those steps in order. `resolver` offers them one by one to the outbox, which does its own retrying.

pub mod action;
mod adaptive_timeouts;
mod attempt;
mod balance;
mod call;
mod dialer;
mod directory;
pub mod fault;
mod inspect;
mod instance;
mod list_tasks;
pub mod lookup;
mod outage;
mod picker;
mod replicas;
mod resolver;
mod resources;
mod retry;
mod service;
#[cfg(test)]
mod tests;
mod timeouts;

use std::sync::Arc;

use bytes::Bytes;
use http::Response;
use http::uri::Authority;
use tokio::net::TcpStream;
use tokio::time::Instant;

use self::call::OutboundCall;
use self::dialer::Connector;
pub use self::dialer::Dialer;
use self::directory::Directory;
pub use self::inspect::InstanceState;
use self::outage::Outages;
use self::picker::InstancePicker;
use self::resolver::PeerResolver;
pub use self::resolver::{PeerLookup, ResolvedPeer};
use self::resources::Resources;
use crate::config::{Config, Fault, Seal, SharedConfig};
use crate::context::{InstanceId, SharedContext};
use crate::discovery::Discovery;
use crate::discovery::registry::wire::MeshedService;
use crate::envelope::Agent;
use crate::error::Result;
use crate::seal::Sealer;
use crate::telemetry::{CallRecord, Gauges};
use crate::transport::{Body, BodyBuffer, Call};

pub struct Outbound {
    pub sealer: Arc<Sealer>,
    resources: Resources,
}

impl Outbound {
    pub fn new(
        config: SharedConfig,
        discovery: Arc<Discovery>,
        connector: impl Connector,
        sealer: Sealer,
        context: Arc<SharedContext>,
        buffer: BodyBuffer,
    ) -> Self {
        fault::log_configured(&config.load(), None);
        let (directory, sealer) = (Arc::new(Directory::new(config, discovery, connector)), Arc::new(sealer));
        let resources = Resources {
            outages: Outages::watch(directory.clone()),
            directory,
            context,
            sealer: sealer.clone(),
            buffer,
            adaptive_timeouts: Default::default(),
            faults: Default::default(),
        };
        Self { sealer, resources }
    }

    /// Sends `call`, whose body must have been through `Body::make_replayable`. After a response, the envelope's
    /// recipient is the agent that gave it.
    pub async fn send(
        &self,
        config: &Config,
        to: &Agent,
        call: &mut Call,
        record: &mut CallRecord,
    ) -> Result<Response<Body>> {
        let mut call = OutboundCall::new(&self.resources, config, config.outbound.get(to), call, record);
        match call.send_to(to).await {
            Err(error) => Box::pin(call.fall_back(error)).await,
            response => response,
        }
    }

    /// A connection to the Service at `address`, if the mesh cannot take its calls now and the Service can.
    pub async fn connect_around_mesh(
        &self,
        config: &Config,
        service: &MeshedService,
        address: &Authority,
    ) -> Option<TcpStream> {
        service::connect_around_mesh(
            &self.resources,
            config,
            &service.agent,
            service.backends.as_ref(),
            address,
        )
        .await
    }

    /// For the outbox, which must know a message's instance before it sends.
    pub async fn resolver<'a>(&'a self, config: &'a Config, to: &'a Agent) -> PeerResolver<'a> {
        let view = self.resources.directory.view(to, Instant::now(), false).await;
        PeerResolver(InstancePicker::new(&self.resources, config.outbound.get(to), to, view))
    }

    /// For the outbox: which of several replicas has the request, task or context that `call` names, if any.
    pub async fn replica_for(&self, config: &Config, to: &Agent, call: &mut Call) -> Option<InstanceId> {
        replicas::replica_for(&self.resources, config.outbound.get(to), to, call).await
    }

    /// Seals `call`, whose body is whole, for `peer`.
    pub fn seal_for(&self, peer: &ResolvedPeer, call: Call, level: Seal) -> Result<Call> {
        peer.seal(&self.sealer, call, level)
    }

    /// Posts `body` to the peer sidecar itself, and returns the response's body.
    pub async fn send_control(
        &self,
        peer: &ResolvedPeer,
        control: &'static str,
        body: Bytes,
        fault: Option<Fault>,
    ) -> Result<Body> {
        peer.send_control(&self.resources.buffer, control, body, fault).await
    }

    /// Counts and logs a fault that is injected into a durable message.
    pub fn record_fault(&self, fault: &Fault, call: &Call) {
        self.resources.faults.record(fault, call);
    }

    /// Whether a call to `to` has any instance to go to. An error says why discovery cannot tell.
    pub async fn is_known(&self, to: &Agent) -> Result<bool, String> {
        let view = self.resources.directory.view(to, Instant::now(), false).await;
        let is_known = view.instances.groups.iter().any(|group| group.weight > 0);
        view.failure.clone().filter(|_| !is_known).map_or(Ok(is_known), Err)
    }

    /// The cached instances of `to`. It does not ask discovery.
    pub fn last_instances(&self, to: &Agent) -> Vec<InstanceState> {
        let view = self.resources.directory.last_view(to);
        view.map(|view| inspect::instance_states(&view)).unwrap_or_default()
    }

    /// The instances that a call to `to` would have now, or the error that it would get.
    pub async fn find_instances(&self, config: &Config, to: &Agent) -> Result<Vec<InstanceState>> {
        let view = self.resources.directory.view(to, Instant::now(), true).await;
        let states = inspect::instance_states(&view);
        if !states.iter().any(|state| state.gets_calls) {
            InstancePicker::new(&self.resources, config.outbound.get(to), to, view).pick().await?;
        }
        Ok(states)
    }

    pub fn report(&self, gauges: &mut Gauges) {
        self.resources.adaptive_timeouts.report(gauges);
        self.resources.faults.report(gauges);
        inspect::report(&self.resources.directory.all_instances(), gauges);
    }
}
