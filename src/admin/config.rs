//! `/config`: the effective config, as it is shown to an operator.

use serde_json::{Map, Value, json};

use crate::config::{Config, ConfigSource, yaml};
use crate::telemetry::redact_config;

/// A key that a reload has changed, and that takes effect only after a restart.
pub struct PendingRestart {
    /// Where it is in the config's JSON.
    pub pointer: String,
    pub in_force: Value,
}

impl PendingRestart {
    pub fn key(&self) -> String {
        self.pointer[1..].replace('/', ".")
    }
}

/// The whole config with secrets redacted. Keys that wait for a restart show their old values.
pub fn effective(config: &Config, pending: &[PendingRestart]) -> Value {
    let mut shown = json!(config);
    for PendingRestart { pointer, in_force } in pending {
        let (section, key) = pointer.rsplit_once('/').unwrap_or_default();
        if let Some(Value::Object(section)) = shown.pointer_mut(section) {
            section.insert(key.to_owned(), in_force.clone());
        }
    }
    redact_config(&mut shown);
    shown
}

/// Only the keys that differ from their default, or from what they inherit.
pub fn without_defaults(config: &Config, pending: &[PendingRestart]) -> Value {
    let (mut shown, mut required) = (effective(config, pending), json!({"agent": config.agent}));
    if let Some(app) = &config.app {
        required["app"] =
            if app.stdio { json!({"speaks": app.speaks, "stdio": true}) } else { json!({"url": app.url}) };
    }
    let minimal = ConfigSource { overrides: required.clone(), ..ConfigSource::default() }.load();
    let mut defaults = minimal.map(|minimal| json!(minimal)).unwrap_or_default();
    for (key, route) in members(&shown["outbound"]) {
        let mut inherited = if key == "default" { &defaults } else { &shown }["outbound"]["default"].clone();
        let own = members(route).filter(|(key, _)| *key != "actions");
        let own: Value = own.map(|(key, value)| (key.clone(), value.clone())).collect();
        inherited["actions"] =
            members(&route["actions"]).map(|(action, _)| (action.clone(), own.clone())).collect();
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
