//! Names tools, prompts and resources, so that those of many agents fit in one server.

use std::borrow::Cow;

use sha2::{Digest, Sha256};

use crate::envelope::Agent;

/// MCP allows 128 characters and dots, but common model APIs do not.
const MAX_NAME: usize = 64;
/// No agent's name has an underscore, so the first of these ends it.
const SEPARATOR: &str = "__";
/// How much of an agent's name a shortened tool name keeps.
const MAX_PREFIX: usize = 24;
const HASH_BYTES: usize = 4;
const URI_SCHEME: &str = "mesh://";

/// `AGENT__SKILL`, or `SKILL` on a server of one agent. A name that a model API would refuse is shortened, and
/// ends in a hash. It depends on no other name, so it stays the same as the mesh changes.
pub fn tool_name<'a>(agent: Option<&str>, skill: &'a str) -> Cow<'a, str> {
    let plain = agent.map_or(skill.into(), |agent| Cow::from(qualified(agent, skill)));
    if (1..=MAX_NAME).contains(&plain.len()) && plain.chars().all(is_allowed) {
        return plain;
    }
    let hash = hex::encode(&Sha256::digest(plain.as_bytes())[..HASH_BYTES]);
    let prefix = agent.map(|agent| qualified(shortened(agent), "")).unwrap_or_default();
    let readable = prefix.chars().chain(skill.chars().map(|c| if is_allowed(c) { c } else { '_' }));
    format!("{}_{hash}", readable.take(MAX_NAME - hash.len() - 1).collect::<String>()).into()
}

pub fn may_be_shortened(tool: &str) -> bool {
    let is_hash = |end: &str| end.len() == 2 * HASH_BYTES && end.bytes().all(|byte| byte.is_ascii_hexdigit());
    tool.rsplit_once('_').is_some_and(|(_, end)| is_hash(end))
}

fn is_allowed(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

fn shortened(agent: &str) -> &str {
    agent.get(..MAX_PREFIX).unwrap_or(agent)
}

/// Whether `tool` could be a name of one of this agent's skills.
pub fn may_belong_to(tool: &str, agent: &str) -> bool {
    tool.split_once(SEPARATOR).is_some_and(|(prefix, _)| prefix == agent || prefix == shortened(agent))
}

pub fn qualified(agent: &str, name: &str) -> String {
    format!("{agent}{SEPARATOR}{name}")
}

/// Undoes `qualified`.
pub fn split(name: &str) -> Option<(Agent, &str)> {
    let (agent, rest) = name.split_once(SEPARATOR)?;
    Some((Agent::new(agent, None).ok()?, rest))
}

/// `mesh://AGENT/URI`. The agent's own URI is not encoded, so that a template stays a template.
pub fn qualified_uri(agent: &str, uri: &str) -> String {
    format!("{URI_SCHEME}{agent}/{uri}")
}

/// Undoes `qualified_uri`.
pub fn split_uri(uri: &str) -> Option<(Agent, &str)> {
    let (agent, rest) = uri.strip_prefix(URI_SCHEME)?.split_once('/')?;
    Some((Agent::new(agent, None).ok()?, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn names_are_valid_and_distinct(agent in "a{1,63}", start in "[a_./é ]{0,70}", one in "[a_.]", other in "[b/]") {
            let skills = [start.clone() + &one, start + &other];
            for agent in [None, Some(agent.as_str())] {
                let [first, second] = skills.each_ref().map(|skill| tool_name(agent, skill));
                assert_ne!(first, second);
                assert!(first.len() <= MAX_NAME && first.chars().all(is_allowed));
                assert!(agent.is_none_or(|agent| may_belong_to(&first, agent)));
            }
        }
    }
}
