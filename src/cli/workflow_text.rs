//! Runs of workflows as text.

use serde_json::value::to_raw_value;
use serde_json::{Map, Value};

use super::replicas::Replicas;
use super::terminal::{BAD, FAINT, GOOD, NOTABLE, cause, cell, duration, items, paint, reply, table};
use crate::telemetry::redact_json;

fn state(subject: &Value) -> String {
    let state = cell(&subject["state"]);
    let style = match state.as_str() {
        "completed" => GOOD,
        "failed" | "compensation_failed" => BAD,
        "pending" | "skipped" => FAINT,
        _ => NOTABLE,
    };
    paint(style, state)
}

/// The error that a run first failed with, or else why it waits, and its step.
fn run_error(run: &Value) -> Option<String> {
    let error = run.get("error").or(run.get("waiting"))?;
    Some(format!(
        "{}{}",
        error.get("step").map(|step| format!("{}: ", cell(step))).unwrap_or_default(),
        cause(error)
    ))
}

pub fn format_runs(replicas: &Replicas, runs: &[Value]) -> String {
    if runs.is_empty() {
        return "no runs".into();
    }
    let row = |run: &Value| {
        let [id, workflow, created] = ["run_id", "workflow", "created"].map(|key| cell(&run[key]));
        vec![id, workflow, state(run), created, run_error(run).unwrap_or_default()]
    };
    replicas.table(&["ID", "WORKFLOW", "STATE", "CREATED", "CAUSE"], runs, row)
}

pub fn format_run(run: &Value) -> String {
    // The response to `start` comes from the local listener, which redacts nothing.
    let json = |key: &str| Some(cell(&redact_json(&to_raw_value(run.get(key)?).ok()?).get().into()));
    let facts = [
        ("id", Some(cell(&run["run_id"]))),
        ("workflow", Some(cell(&run["workflow"]))),
        ("replica", run.get("replica").map(cell)),
        ("state", Some(state(run))),
        ("evaluating", run.get("evaluating").map(cell)),
        ("cause", run_error(run)),
        ("reply", run.get("error").and_then(masked_reply)),
        ("created", Some(cell(&run["created"]))),
        ("trace", Some(cell(&run["trace_id"]))),
        ("input", json("input")),
        ("output", json("output")),
    ];
    let facts =
        table(&[], facts.into_iter().filter_map(|(name, text)| Some(vec![name.into(), text?])).collect());
    let Some(steps) = run["steps"].as_object() else { return facts };
    let row = |(name, step): (&String, &Value)| {
        let calls = items(&step["calls"]);
        let of_calls = |name| calls.iter().find_map(|call| call.get(name));
        let error = step.get("waiting").or(of_calls("compensation_error")).or(step.get("error"));
        let error = error.map(cause).or(of_calls("warning").map(cell)).unwrap_or_default();
        let kind = cell(&step["kind"]);
        vec![cell(&name.as_str().into()), kind, state(step), calls.len().to_string(), took(step), error]
    };
    let titles = ["STEP", "KIND", "STATE", "CALLS", "TOOK", "CAUSE"];
    format!("{facts}\n\n{}\n\n{}", table(&titles, steps.iter().map(row).collect()), compensations(steps))
}

/// The response to `start` comes from the local listener, which redacts nothing.
fn masked_reply(error: &Value) -> Option<String> {
    reply(&serde_json::from_str(redact_json(&to_raw_value(error).ok()?).get()).ok()?)
}

fn took(subject: &Value) -> String {
    let span = subject["ended_ms"].as_i64().zip(subject["started_ms"].as_i64());
    duration(&span.map(|(end, start)| end - start).into())
}

/// A row for each attempt to compensate a call, in the order of their starts.
fn compensations(steps: &Map<String, Value>) -> String {
    let mut attempts = Vec::new();
    for (name, step) in steps {
        for compensation in items(&step["calls"]).iter().filter_map(|call| call.get("compensation")) {
            attempts.extend(items(&compensation["attempts"]).iter().map(|one| (name, compensation, one)));
        }
    }
    attempts.sort_by_key(|(.., attempt)| attempt["started_ms"].as_i64());
    let row = |&(step, compensation, attempt): &(&String, &Value, &Value)| {
        let is_retry = attempt["is_retry"] == true && attempt["state"] != "skipped";
        let answer = masked_reply(&attempt["error"]).map(|reply| format!("; reply {reply}"));
        vec![
            cell(&step.as_str().into()),
            cell(&compensation["action"]),
            cell(&compensation["to"]),
            cell(&attempt["time"]),
            took(attempt),
            cell(&attempt["message_id"]),
            format!("{}{}", if is_retry { "retry " } else { "" }, state(attempt)),
            attempt.get("error").map(cause).unwrap_or_default() + &answer.unwrap_or_default(),
        ]
    };
    let titles = ["COMPENSATES", "ACTION", "TO", "TIME", "TOOK", "MESSAGE", "STATE", "CAUSE"];
    if attempts.is_empty() { String::new() } else { table(&titles, attempts.iter().map(row).collect()) }
}
