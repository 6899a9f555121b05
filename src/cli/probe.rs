//! `status URI`.

use serde_json::Value;

use super::terminal::{BAD, FAINT, GOOD, NOTABLE, STRONG, cause, cell, items, paint, table};
use crate::envelope::Recipient;

/// Each step of a probe, with what to do if it fails.
const STEPS: [(&str, &str); 4] = [
    ("connection", "start its sidecar, or check its `listen.inbound` and `listen.advertise`, and firewalls"),
    ("tls", "both certificates must come from a CA that the other trusts, and this must be its inbound port"),
    (
        "access",
        "let this agent in under `inbound.allow` in the recipient's config, or run `a2a-sidecar registry unbar`",
    ),
    ("agent", "start the agent, or check `app.url` and `app.health` in the recipient's config"),
];

pub fn describe(uri: &Recipient, probe: &Value) -> String {
    match uri {
        Recipient::Agent(_) => agent(probe),
        Recipient::Topic(_) => topic(probe),
    }
}

fn topic(probe: &Value) -> String {
    let subscribers = items(&probe["subscribers"]);
    let summary = match subscribers.len() {
        _ if !probe["error"].is_null() => paint(BAD, cause(&probe["error"])),
        0 => {
            let hint = probe.get("hint").map(cell).unwrap_or_default();
            paint(BAD, format!("no subscribers; add it under `subscribe` in an agent's config{hint}"))
        }
        count => format!("subscribers: {count}"),
    };
    let head = format!("{}  {summary}", paint(STRONG, cell(&probe["uri"])));
    [head].into_iter().chain(subscribers.iter().map(agent)).collect::<Vec<_>>().join("\n\n")
}

fn agent(probe: &Value) -> String {
    let (instances, row) =
        (items(&probe["instances"]), |name: &str, text: String| vec![name.to_owned(), text]);
    let verdict =
        if probe["ok"] == true { paint(GOOD, "can be called") } else { paint(BAD, "cannot be called") };
    let mut rows = vec![vec![format!("{} {verdict}", paint(STRONG, cell(&probe["uri"])))]];

    rows.push(vec![format!("\n{} outbound.{}", paint(STRONG, "policy"), cell(&probe["route"]))]);
    for (key, value) in
        probe["policy"].as_object().into_iter().flatten().filter(|(_, value)| !value.is_null())
    {
        let text = match (key.as_str(), value) {
            ("fault", _) => paint(BAD, keys(value)),
            ("actions", Value::Object(actions)) => format!("own policy for {}", names(actions.keys())),
            _ => keys(value),
        };
        rows.push(row(&format!("  {}", cell(&key.as_str().into())), text));
    }

    rows.push(vec![format!("\n{}", paint(STRONG, "probe"))]);
    let name = match &probe["error"] {
        Value::Null => {
            format!("{}, {} found in {}", paint(GOOD, "ok"), instances.len(), cell(&probe["source"]))
        }
        error => format!("{} {}", paint(BAD, "FAILED"), cause(error)),
    };
    if let broker @ Value::String(_) = &probe["policy"]["transport"] {
        let note = format!("durable messages go through {}, which is not probed", cell(broker));
        rows.push(row("  broker", paint(NOTABLE, note)));
    }
    rows.push(row("  name", name));
    if !probe["split"].is_null() {
        rows.push(row("  split", keys(&probe["split"])));
    } else if instances.iter().any(|instance| instance["agent"] != instances[0]["agent"]) {
        rows.push(row("  split", "none, so calls go to the lowest version that is up".into()));
    }
    for instance in instances {
        let [agent, address] = ["agent", "address"].map(|name| cell(&instance[name]));
        rows.push(vec![format!("  {agent} at {address}, {}", breaker(instance))]);
        let failed = STEPS.iter().position(|(step, _)| instance["failed"] == *step).unwrap_or(STEPS.len());
        for (at, (step, advice)) in STEPS.into_iter().enumerate() {
            let text = match at.cmp(&failed) {
                std::cmp::Ordering::Less if step == "access" => access(instance),
                std::cmp::Ordering::Less => paint(GOOD, "ok"),
                std::cmp::Ordering::Equal => {
                    format!("{} {}", paint(BAD, "FAILED"), cause(&instance["error"]))
                }
                std::cmp::Ordering::Greater => paint(FAINT, "not tried"),
            };
            rows.push(row(&format!("    {step}"), text));
            rows.extend((at == failed).then(|| row("", advice.into())));
        }
    }
    table(&[], rows)
}

fn access(instance: &Value) -> String {
    let restricted: Vec<_> = items(&instance["restricted_actions"]).iter().map(cell).collect();
    match &restricted[..] {
        [] => paint(GOOD, "ok"),
        [all] if all == "*" => paint(NOTABLE, "ok for calls that meet a condition"),
        _ => paint(NOTABLE, format!("ok, but denied or under a condition: {}", restricted.join(", "))),
    }
}

pub fn breaker(instance: &Value) -> String {
    let text = format!("breaker {}", cell(&instance["breaker"]).replace('_', " "));
    if instance["breaker"] == "closed" { text } else { paint(BAD, text) }
}

/// A section of the config on one line.
pub fn keys(section: &Value) -> String {
    let Value::Object(members) = section else { return cell(section) };
    let set = members.iter().filter(|(_, value)| !value.is_null());
    set.map(|(key, value)| format!("{} {}", names([key]), cell(value))).collect::<Vec<_>>().join(", ")
}

fn names<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    cell(&names.into_iter().map(String::as_str).collect::<Vec<_>>().join(", ").into())
}
