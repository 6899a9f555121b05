//! Which skills a caller may call. The access rules decide each call; this only keeps the others out of its sight.

use super::Offer;
use crate::config::{Config, Rule, Unmatched};
use crate::envelope::Agent;
use crate::inbound::conditions::ConditionInput;
use crate::skills::SkillSet;

impl Offer {
    /// The skills for which some payload of `sender`'s would be allowed.
    pub fn skills_for(&self, config: &Config, sender: &Agent) -> SkillSet {
        self.skills.filter(|skill| may_call(config, sender, &skill.name))
    }
}

fn may_call(config: &Config, sender: &Agent, action: &str) -> bool {
    let may_pass = |rules: &[Rule]| {
        let may_hold = |when| {
            ConditionInput::for_expected_call(sender, action.to_owned(), None).evaluate(when) != Some(false)
        };
        rules.iter().any(|rule| rule.from.covers(sender) && rule.when.as_ref().is_none_or(may_hold))
    };
    may_pass(&config.inbound.allow)
        && match config.actions.get(action) {
            Some(action) => action.allow.as_deref().is_none_or(may_pass),
            None => !config.actions.have_access_rules() || config.inbound.unmatched != Unmatched::Deny,
        }
}
