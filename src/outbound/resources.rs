//! What all outbound calls share.

use std::sync::Arc;

use tokio::time::Instant;

use super::adaptive_timeouts::AdaptiveTimeouts;
use super::directory::Directory;
use super::fault::FaultCounter;
use super::outage::Outages;
use super::picker::MAX_CONCURRENT_REPLICAS;
use crate::config::Config;
use crate::context::SharedContext;
use crate::envelope::{Agent, Backends};
use crate::seal::Sealer;
use crate::transport::BodyBuffer;

pub struct Resources {
    pub directory: Arc<Directory>,
    pub outages: Arc<Outages>,
    pub context: Arc<SharedContext>,
    pub sealer: Arc<Sealer>,
    pub buffer: BodyBuffer,
    pub adaptive_timeouts: AdaptiveTimeouts,
    pub faults: FaultCounter,
}

impl Resources {
    /// Whether an instance of `to` among `backends` takes calls. Connects to find out, if none is known to.
    pub async fn is_serving(&self, config: &Config, to: &Agent, backends: Option<&Backends>) -> bool {
        let view = self.directory.view(to, Instant::now(), false).await.among(backends);
        if view.instances.iter().any(|instance| instance.is_connected() && instance.is_serving()) {
            return true;
        }
        let timeout = config.outbound.get(to).timeouts.connect.0;
        for instance in Vec::from_iter(view.instances.iter().take(MAX_CONCURRENT_REPLICAS)) {
            if instance.is_serving() && instance.lease(timeout).await.is_ok() && instance.is_serving() {
                return true;
            }
        }
        false
    }
}
