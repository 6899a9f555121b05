//! What all outbound calls share.

use std::sync::Arc;

use super::adaptive_timeouts::AdaptiveTimeouts;
use super::directory::Directory;
use super::fault::FaultCounter;
use super::outage::Outages;
use crate::context::SharedContext;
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
