//! Who may call, and which action.

use crate::config::{Action, Config, Senders, Unmatched};
use crate::envelope::Agent;
use crate::error::{Code, Result};

pub fn check_sender(config: &Config, sender: &Agent) -> Result<()> {
    if !allows(&config.inbound.allow, sender) {
        return Err(Code::Forbidden
            .because(format!("{sender} may not call {}", config.agent))
            .key("inbound.allow"));
    }
    Ok(())
}

/// Every action that the call could be must allow it.
pub fn check_actions(config: &Config, sender: &Agent, matches: &[Option<&Action>]) -> Result<()> {
    if !config.actions.are_guarded() {
        return Ok(());
    }
    let is_refused = |action: &&&Action| action.allow.as_ref().is_some_and(|allow| !allows(allow, sender));
    if let Some(Action { name, .. }) = matches.iter().flatten().find(is_refused) {
        return Err(Code::Forbidden
            .because(format!("{sender} may not call `{name}`"))
            .key(format!("actions.{name}.allow")));
    }
    if config.inbound.unmatched == Unmatched::Deny
        && (matches.is_empty() || matches.iter().any(Option::is_none))
    {
        return Err(Code::Forbidden
            .because("the call matches none of the agent's actions")
            .key("inbound.unmatched"));
    }
    Ok(())
}

fn allows(rule: &[Senders], sender: &Agent) -> bool {
    rule.iter().any(|senders| senders.covers(sender))
}
