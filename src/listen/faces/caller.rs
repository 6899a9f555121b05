//! Who a face serves.

use std::sync::Arc;

use crate::envelope::Agent;

/// By default it is the sidecar's own agent, which sees every agent that it may call.
#[derive(Clone, Default)]
pub struct Caller {
    user: Option<Arc<str>>,
    /// The only agents that it may see.
    exposed: Option<Arc<[Agent]>>,
}

impl Caller {
    /// Sessions and tasks belong to this. It is empty for the sidecar's own agent.
    pub fn owner(&self) -> &str {
        self.user.as_deref().unwrap_or_default()
    }

    pub fn may_see(&self, agent: &Agent) -> bool {
        self.exposed.as_ref().is_none_or(|exposed| exposed.iter().any(|allowed| allowed.covers(agent)))
    }
}
