//! Which skills a caller may call. The access rules decide each call; this only keeps the others out of its sight.

use super::Offer;
use crate::config::{Action, Config, Rule, Unmatched};
use crate::envelope::Agent;
use crate::inbound::conditions::ConditionInput;
use crate::skills::SkillSet;

impl Offer {
    /// The skills for which some payload of `sender`'s would be allowed.
    pub fn skills_for(&self, config: &Config, sender: &Agent) -> SkillSet {
        self.skills.filter(|skill| match self.api() {
            Some(api) => api.actions_for(config, sender, &skill.name).is_some_and(|actions| {
                actions.into_iter().all(|action| may_call(config, sender, &skill.name, Some(action)))
            }),
            None => may_call(config, sender, &skill.name, config.actions.get(&skill.name)),
        })
    }
}

fn may_call(config: &Config, sender: &Agent, name: &str, action: Option<&Action>) -> bool {
    let may_pass = |rules: &[Rule]| {
        let may_hold = |when| {
            ConditionInput::for_expected_call(sender, name.to_owned(), None).evaluate(when) != Some(false)
        };
        rules.iter().any(|rule| rule.from.covers(sender) && rule.when.as_ref().is_none_or(may_hold))
    };
    may_pass(&config.inbound.allow)
        && match action {
            Some(action) => action.allow.as_deref().is_none_or(may_pass),
            None => !config.actions.have_access_rules() || config.inbound.unmatched != Unmatched::Deny,
        }
}
