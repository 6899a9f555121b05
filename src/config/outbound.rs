//! `outbound`: timeouts, retries, the breaker, splits and fallbacks, by recipient and action.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::{Map, Value, json};

use super::yaml::{self, Invalid};
use super::{Fault, HopEncoding, ReplyTimeout, Seal, Share, Span, Table, Timeout};
use crate::envelope::{Agent, Recipient};
use crate::scalar::{keywords, scalar};

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(transparent)]
pub struct Routes {
    by_key: Table<RouteKey, Route>,
    #[serde(skip)]
    any_durable: bool,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Route {
    pub timeouts: Timeouts,
    pub retry: Retry,
    pub breaker: Breaker,
    /// `durable` sends every call through the outbox, as `requires_ack` does.
    pub delivery: Mode,
    /// The broker that durable messages go through, by its name under `brokers`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transport: Option<String>,
    /// `msgpack` packs JSON payloads for the way between the two sidecars.
    pub encoding: HopEncoding,
    /// `sign` signs each message with the certificate, and `encrypt` also encrypts it to its recipient.
    pub seal: Seal,
    /// Whether calls are safe to repeat even if the agent may have seen them.
    pub idempotent: bool,
    /// Where a call goes after a system error: another agent, or a fixed `{status, body}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallback: Option<Fallback>,
    /// Failures on purpose, to rehearse real ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<Fault>,
    /// The weight of each version.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub split: BTreeMap<String, u32>,
    /// Policy for single actions, merged over the route's.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub actions: BTreeMap<String, Route>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    /// For TCP, TLS and the peer's greeting.
    pub connect: Timeout,
    /// From the last byte of the request until the response starts. `adaptive` follows each action's P99.
    pub reply: ReplyTimeout,
    /// The floor and the ceiling of an adaptive `reply`.
    pub min_reply: Span,
    pub max_reply: Span,
    /// For a started response while no byte moves in either direction.
    pub idle: Timeout,
    /// For the whole call, with its retries and its response's body.
    pub total: Timeout,
}

impl Default for Timeouts {
    fn default() -> Self {
        // An agent may think for a long time, and what worked directly must still work.
        let hour = Duration::from_secs(3600);
        Self {
            connect: Timeout(Some(Duration::from_secs(1))),
            reply: ReplyTimeout::Fixed(Timeout(Some(hour))),
            // Above the pauses of a garbage collector or a busy machine.
            min_reply: Span::secs(1),
            max_reply: Span(hour),
            idle: Timeout(Some(hour)),
            total: Timeout(None),
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Retry {
    /// Tries in all, counting the first.
    pub attempts: NonZeroU32,
    /// The wait before the first retry. It doubles each time, with jitter.
    pub backoff: Span,
    pub max_backoff: Span,
    /// Retries as a share of recent calls to the recipient, on top of 10 a second.
    pub budget: Share,
}

impl Default for Retry {
    fn default() -> Self {
        let attempts = NonZeroU32::MIN.saturating_add(2);
        Self { attempts, backoff: Span::millis(25), max_backoff: Span::millis(250), budget: Share(0.2) }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Breaker {
    /// Consecutive failures that open an instance's breaker.
    pub failures: NonZeroU32,
    /// How long it stays open before a probe. It doubles with each failed probe.
    pub open: Span,
    pub max_open: Span,
    /// Whether the agent's own 5xx responses are failures. `spare` never shuts out the last instance.
    pub on_5xx: On5xx,
}

impl Default for Breaker {
    fn default() -> Self {
        let failures = NonZeroU32::MIN.saturating_add(6);
        Self { failures, open: Span::secs(1), max_open: Span::secs(60), on_5xx: On5xx::Spare }
    }
}

keywords! {
    #[derive(Default)]
    Mode { #[default] Direct = "direct", Durable = "durable" }
}

keywords! {
    On5xx { Spare = "spare", Always = "always", Never = "never" }
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Fallback {
    Agent(Agent),
    Fixed(FixedReply),
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FixedReply {
    #[serde(default = "default_status")]
    pub status: u16,
    /// A string is sent as text, and anything else as JSON.
    #[serde(default)]
    pub body: Value,
}

fn default_status() -> u16 {
    200
}

// By hand, since an untagged enum would only say that no variant matched.
impl<'de> Deserialize<'de> for Fallback {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let fallback = match Value::deserialize(from)? {
            uri @ Value::String(_) => Agent::deserialize(uri).map(Self::Agent),
            reply => FixedReply::deserialize(reply).map(Self::Fixed),
        };
        match fallback.map_err(de::Error::custom)? {
            Self::Fixed(reply) if !(200..600).contains(&reply.status) => {
                Err(de::Error::custom("`status` must be 200 to 599"))
            }
            fallback => Ok(fallback),
        }
    }
}

impl Default for Routes {
    fn default() -> Self {
        Self { by_key: Table::from_iter([(RouteKey::Default, Route::default())]), any_durable: false }
    }
}

impl Routes {
    /// The policy for calls to `to`: its own route's, its name's, or the default.
    pub fn get(&self, to: &Agent) -> &Route {
        let own = || self.exact(to).or_else(|| self.exact(&to.unversioned()));
        let own = if self.by_key.len() > 1 { own() } else { None };
        own.unwrap_or_else(|| self.default_route())
    }

    pub fn default_route(&self) -> &Route {
        static DEFAULT: std::sync::LazyLock<Route> = std::sync::LazyLock::new(Route::default);
        self.by_key.get(&RouteKey::Default).unwrap_or(&DEFAULT)
    }

    /// The policy for one action of `to`. A topic's is the default.
    pub fn for_action(&self, to: &Recipient, action: &str) -> Option<&Route> {
        let route = match to {
            Recipient::Agent(agent) => self.get(agent),
            Recipient::Topic(_) => self.by_key.get(&RouteKey::Default)?,
        };
        route.actions.get(action).or(Some(route))
    }

    /// The split for `to`. One on `agent://NAME` leaves callers who pin a version alone.
    pub fn split(&self, to: &Agent) -> Option<&BTreeMap<String, u32>> {
        self.exact(to).map(|route| &route.split).filter(|split| !split.is_empty())
    }

    /// Each route, with its key.
    pub fn iter(&self) -> impl Iterator<Item = (String, &Route)> {
        self.by_key.iter().map(|(key, route)| (key.to_string(), route))
    }

    /// Each broker that a route or one of its actions names, with the route's key.
    pub fn transports(&self) -> impl Iterator<Item = (String, &str)> {
        self.iter().flat_map(|(key, route)| {
            let all = route.actions.values().chain([route]);
            all.filter_map(move |route| Some((key.clone(), route.transport.as_deref()?)))
        })
    }

    fn exact(&self, to: &Agent) -> Option<&Route> {
        self.by_key.get(&RouteKey::To(to.clone()))
    }

    /// Whether any route or action has `delivery: durable`.
    pub fn any_durable(&self) -> bool {
        self.any_durable
    }

    pub(super) fn check(&mut self) -> Result<(), Invalid> {
        self.by_key.sort_keys();
        for (key, route) in &self.by_key {
            self.any_durable |=
                route.actions.values().chain([route]).any(|route| route.delivery == Mode::Durable);
            let invalid =
                |at: &str, cause: &str| Err(Invalid::at(&["outbound", &key.to_string(), at], cause));
            if route.actions.values().any(|action| !action.split.is_empty() || !action.actions.is_empty()) {
                return invalid("actions", "`split` and `actions` belong to the route, not to one action");
            }
            let actions = route.actions.iter().map(|(name, action)| (vec!["actions", name.as_str()], action));
            for (path, route) in [(Vec::new(), route)].into_iter().chain(actions) {
                let invalid = |at, cause| {
                    Invalid::at(&[&["outbound", &key.to_string()], &path[..], &[at]].concat(), cause)
                };
                route.timeouts.check().map_err(|cause| invalid("timeouts", cause))?;
                route.fault.iter().try_for_each(Fault::check).map_err(|cause| invalid("fault", cause))?;
            }
            if route.split.is_empty() {
                continue;
            }
            if *key == RouteKey::Default {
                return invalid("split", "a split belongs to one agent's route, such as `agent://NAME`");
            }
            if route.split.values().all(|&weight| weight == 0) {
                return invalid("split", "give at least one version a weight above zero");
            }
            if let Some(cause) = route.split.keys().find_map(|version| Agent::new("a", Some(version)).err()) {
                return invalid("split", &cause);
            }
        }
        Ok(())
    }
}

/// Fills each route from the wider one (default, then name, then version), and each action from its route.
pub(super) fn inherit(routes: &mut Map<String, Value>) -> Result<(), Invalid> {
    let mut own = BTreeMap::new();
    for (spelling, route) in std::mem::take(routes) {
        let key: RouteKey = spelling.parse().map_err(|cause| Invalid::at(&["outbound", &spelling], cause))?;
        if own.insert(key.clone(), (spelling.clone(), route)).is_some() {
            return Err(Invalid::at(&["outbound", &spelling], format!("the route {key} is given twice")));
        }
    }
    own.entry(RouteKey::Default).or_insert(("default".into(), json!({})));
    // In key order, a wider route is complete before those that inherit from it.
    let mut complete: BTreeMap<RouteKey, Value> = BTreeMap::new();
    for (key, (spelling, route)) in own {
        let name = match &key {
            RouteKey::To(agent) => complete.get(&RouteKey::To(agent.unversioned())),
            RouteKey::Default => None,
        };
        let mut route = laid_over(name.or(complete.get(&RouteKey::Default)), &["split"], route);
        complete.insert(key, route.clone());
        let wider = route.clone();
        for action in
            route.get_mut("actions").and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut)
        {
            *action = laid_over(Some(&wider), &["split", "actions"], action.take());
        }
        routes.insert(spelling, route);
    }
    Ok(())
}

fn laid_over(wider: Option<&Value>, not_inherited: &[&str], own: Value) -> Value {
    let mut merged = wider.and_then(Value::as_object).cloned().unwrap_or_default();
    merged.retain(|key, _| {
        !not_inherited.contains(&key.as_str())
            && (!["fallback", "fault"].contains(&key.as_str()) || own.get(key).is_none())
    });
    let mut merged = Value::Object(merged);
    yaml::merge(&mut merged, own);
    merged
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum RouteKey {
    Default,
    To(Agent),
}

impl FromStr for RouteKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("default") {
            return Ok(Self::Default);
        }
        text.parse().map(Self::To).map_err(|cause| format!("{cause}, or `default`"))
    }
}

impl fmt::Display for RouteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::To(agent) => agent.fmt(f),
        }
    }
}

scalar!(RouteKey, {"type": "string", "examples": ["default", "agent://inventory"]});

#[cfg(test)]
mod tests {
    use crate::config::{Config, Span};

    #[test]
    fn routes_inherit_key_by_key_from_wider_ones() {
        let config = Config::from_yaml(
            "agent: a\noutbound:
              agent://b/v2: {actions: {slow: {retry: {max_backoff: 9s}}}}
              agent://b: {retry: {attempts: 5}, split: {v1: 1}}
              default: {retry: {backoff: 1s}}",
        )
        .unwrap();
        let pinned = "agent://b/v2".parse().unwrap();
        let retry = &config.outbound.get(&pinned).actions["slow"].retry;
        assert_eq!(
            (retry.attempts.get(), retry.backoff, retry.max_backoff),
            (5, Span::secs(1), Span::secs(9))
        );
        assert!(config.outbound.split(&pinned).is_none());
        assert_eq!(config.outbound.get(&"agent://b/v7".parse().unwrap()).retry.attempts.get(), 5);
        assert_eq!(config.outbound.get(&"agent://c/v1".parse().unwrap()).retry.attempts.get(), 3);
    }
}
