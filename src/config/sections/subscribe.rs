//! `subscribe`: the topics whose events the agent gets.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crate::config::values::Template;
use crate::config::yaml::ConfigError;
use crate::envelope::Topic;
use crate::scalar::scalar;

/// What the agent gets for each topic; without a value, `POST /ACTION`.
pub type Subscriptions = BTreeMap<Topic, Option<Subscription>>;

/// A request such as `POST /events`, or the name of a skill.
#[derive(Clone, Debug, PartialEq)]
pub enum Subscription {
    Request(Template),
    Skill(String),
}

impl FromStr for Subscription {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // A path alone, or a method alone, is half of a request.
        let is_method = ["GET", "POST", "PUT", "PATCH", "DELETE"].contains(&text);
        match text.is_empty() || is_method || text.starts_with('/') || text.contains(char::is_whitespace) {
            true => text.parse().map(Self::Request),
            false => Ok(Self::Skill(text.into())),
        }
    }
}

impl fmt::Display for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Request(request) => request.fmt(f),
            Self::Skill(name) => f.write_str(name),
        }
    }
}

scalar!(Subscription, {"type": "string", "examples": ["POST /events/placed", "record_order"]});

pub(super) fn check(subscriptions: &Subscriptions, has_app: bool) -> Result<(), ConfigError> {
    if !subscriptions.is_empty() && !has_app {
        return Err(ConfigError::at(&["subscribe"], "events need an agent to go to; set `app.url`"));
    }
    let requests = || {
        subscriptions.iter().filter_map(|(topic, subscription)| match subscription {
            Some(Subscription::Request(request)) => Some((topic, request)),
            _ => None,
        })
    };
    if let Some((topic, _)) = requests().find(|(_, request)| request.target.contains('{')) {
        return Err(ConfigError::at(
            &["subscribe", topic.as_str()],
            "a subscription's path takes no `{field}`",
        ));
    }
    // A wildcard can match a request, but cannot make one.
    if let Some((topic, _)) = requests().find(|(_, request)| request.has_wildcard()) {
        return Err(ConfigError::at(&["subscribe", topic.as_str()], "a subscription's request takes no `*`"));
    }
    Ok(())
}
