//! The skills of this sidecar's own agent: where they come from, and who may see them.

mod actions;
mod cache;
mod listing;
mod openapi;
mod permissions;
mod survey;

use std::sync::{Arc, OnceLock};

pub use self::cache::AgentSkills;
pub use self::openapi::Api;
pub use self::survey::survey;
use super::Inbound;
use crate::config::{Config, Speaks};
use crate::error::Result;
use crate::skills::SkillSet;

/// What the agent offers, to any caller.
pub struct Offer {
    /// The agent's own. The config's `description` replaces it.
    pub description: Option<String>,
    pub skills: SkillSet,
    pub source: Source,
    /// Of `skills`, once a peer has asked for them.
    digest: OnceLock<u64>,
}

/// Where the skills came from, with what it takes to run them.
pub enum Source {
    Actions,
    OpenApi(Box<Api>),
}

impl Offer {
    pub fn new(description: Option<String>, skills: impl Into<SkillSet>, source: Source) -> Arc<Self> {
        Arc::new(Self { description, skills: skills.into(), source, digest: OnceLock::new() })
    }
}

/// Finds out what the agent offers now. `previous` was loaded under the same config, and a source returns it again if
/// the agent has not changed.
async fn load(inbound: &Inbound, config: &Arc<Config>, previous: Option<Arc<Offer>>) -> Result<Arc<Offer>> {
    if let Some(source) = config.openapi() {
        return openapi::load(inbound, config, source, previous).await;
    }
    match config.speaks() {
        Speaks::Http | Speaks::Envelope => {
            Ok(previous.unwrap_or_else(|| Offer::new(None, actions::skills(config), Source::Actions)))
        }
        Speaks::Mcp | Speaks::A2a | Speaks::Grpc => Ok(Offer::new(None, Vec::new(), Source::Actions)),
    }
}
