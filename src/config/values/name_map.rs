//! Maps the names that another system gives, such as a token's subject or a SPIFFE id, to agents.

use std::fmt;
use std::str::FromStr;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::envelope::Agent;
use crate::error::quoted;
use crate::scalar::scalar;

const PLACEHOLDERS: [&str; 2] = ["{name}", "{version}"];

/// From patterns to agents. `{name}` and `{version}` in a pattern each stand for a DNS label in lower case, and may be
/// used in its agent. The first pattern that fits decides.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "IndexMap<NamePattern, String>")]
pub struct NameMap(IndexMap<NamePattern, String>);

impl NameMap {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The agent for the first pattern that any of `names` fits.
    pub fn agent_for(&self, names: &[&str]) -> Option<Agent> {
        self.0.iter().find_map(|(pattern, agent)| {
            names.iter().find_map(|name| fill(agent, &pattern.captures(name)?).ok())
        })
    }
}

fn fill(agent: &str, captures: &[(&str, &str)]) -> Result<Agent, String> {
    let text =
        captures.iter().fold(agent.to_owned(), |text, (placeholder, label)| text.replace(placeholder, label));
    let agent = Agent::from_shorthand(&text)?;
    agent.version().is_some().then_some(agent).ok_or_else(|| format!("{} names no version", quoted(&text)))
}

impl TryFrom<IndexMap<NamePattern, String>> for NameMap {
    type Error = String;

    fn try_from(entries: IndexMap<NamePattern, String>) -> Result<Self, String> {
        for (pattern, agent) in &entries {
            let used = PLACEHOLDERS.into_iter().filter(|placeholder| pattern.0.contains(placeholder));
            fill(agent, &Vec::from_iter(used.map(|placeholder| (placeholder, "x"))))
                .map_err(|cause| format!("the agent for {}: {cause}", quoted(&pattern.0)))?;
        }
        Ok(Self(entries))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NamePattern(String);

fn is_in_label(c: char) -> bool {
    c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-'
}

impl NamePattern {
    /// What each placeholder stands for in `name`.
    fn captures<'a>(&self, name: &'a str) -> Option<Vec<(&'static str, &'a str)>> {
        let (mut pattern, mut name, mut captures) = (self.0.as_str(), name, Vec::new());
        while let Some((literal, placeholder, rest)) = split_at_placeholder(pattern) {
            name = name.strip_prefix(literal)?;
            // The pattern may go on within the label, as in `{name}-agent`.
            let own_end = rest.find(|c| !is_in_label(c)).unwrap_or(rest.len());
            let end = name
                .find(|c| !is_in_label(c))
                .unwrap_or(name.len())
                .checked_sub(own_end)
                .filter(|end| *end > 0)?;
            captures.push((placeholder, &name[..end]));
            (pattern, name) = (rest, &name[end..]);
        }
        (pattern == name).then_some(captures)
    }
}

/// The text before the first placeholder, that placeholder, and the text after it.
fn split_at_placeholder(pattern: &str) -> Option<(&str, &'static str, &str)> {
    let found =
        PLACEHOLDERS.into_iter().filter_map(|placeholder| Some((pattern.find(placeholder)?, placeholder)));
    found.min().map(|(at, placeholder)| (&pattern[..at], placeholder, &pattern[at + placeholder.len()..]))
}

impl FromStr for NamePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = |cause| Err(format!("{} {cause}", quoted(text)));
        if PLACEHOLDERS
            .iter()
            .fold(text.to_owned(), |text, own| text.replacen(own, "", 1))
            .contains(['{', '}', '*'])
        {
            return invalid("may have `{name}` and `{version}` once each, and no other braces or `*`");
        }
        let second = split_at_placeholder(text).and_then(|(_, _, rest)| split_at_placeholder(rest));
        if second.is_some_and(|(between, ..)| between.chars().all(is_in_label)) {
            return invalid("needs a character such as `/` or `.` between `{name}` and `{version}`");
        }
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

scalar!(NamePattern, {"type": "string"});

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        /// So two names that their issuer tells apart never have the same captures.
        #[test]
        fn a_name_fits_only_if_it_is_the_pattern_filled_in(
            pattern in "[a/é]{0,2}\\{name\\}[a-]{0,2}([/.]a?\\{version\\}[a/]?)?",
            name in "[aA/.é-]{0,8}",
            label in "[a-]{1,3}",
        ) {
            let parsed: NamePattern = pattern.parse().unwrap();
            if let Some(captures) = parsed.captures(&name) {
                assert_eq!(captures.iter().fold(pattern.clone(), |text, (from, to)| text.replace(from, to)), name);
            }
            let filled = pattern.replace("{name}", &label).replace("{version}", "v1");
            assert_eq!(parsed.captures(&filled).unwrap()[0], ("{name}", label.as_str()));
        }
    }
}
