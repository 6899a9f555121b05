//! The config in force, as an operator is shown it.

use serde_json::{Map, Value, json};

use crate::config::{Config, Source, yaml};
use crate::telemetry::hide_in_config;

/// All of it but its secrets.
pub fn shown(config: &Config) -> Value {
    let mut shown = json!(config);
    hide_in_config(&mut shown);
    shown
}

/// The keys that someone chose: those that differ from their default, or from what they inherit.
pub fn chosen(config: &Config) -> Value {
    let (mut shown, mut required) = (shown(config), json!({"agent": config.agent}));
    if let Some(app) = &config.app {
        required["app"] = json!({"url": app.url});
    }
    let plainest = Source { overrides: required.clone(), ..Source::default() }.load();
    let mut defaults = plainest.map(|plainest| json!(plainest)).unwrap_or_default();
    for (key, route) in members(&shown["outbound"]) {
        let mut inherited = if key == "default" { &defaults } else { &shown }["outbound"]["default"].clone();
        for (action, _) in members(&route["actions"]) {
            inherited["actions"][action] = route.clone();
        }
        defaults["outbound"][key] = inherited;
    }
    prune(&mut shown, &defaults);
    yaml::merge(&mut required, shown);
    required
}

fn prune(value: &mut Value, default: &Value) {
    let Value::Object(own) = value else { return };
    own.retain(|key, member| {
        let Some(default) = default.get(key).filter(|default| !default.is_null()) else {
            prune(member, &Value::Null);
            return !matches!(member, Value::Null | Value::Bool(false));
        };
        prune(member, default);
        member != default && member.as_object().is_none_or(|members| !members.is_empty())
    });
}

fn members(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flat_map(Map::iter)
}
