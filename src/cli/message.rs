//! `status --message ID`.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use http::Method;
use serde_json::Value;

use super::terminal::{self, BAD, GOOD, NOTABLE, STRONG, cause, cell, items, paint, print};
use super::{client, tap};
use crate::error::{Code, Error, quoted};

/// Shows what each of these sidecars knows of the message.
pub fn run(admins: &[String], id: &str, as_json: bool) -> Result<ExitCode> {
    let mut known: Vec<Value> = Vec::new();
    for admin in admins {
        let target = format!("/messages/{}", client::encode(id));
        match client::check_not_frozen(admin).and_then(|()| client::json(admin, Method::GET, &target)) {
            Ok(json) => known.push(serde_json::from_str(&json)?),
            Err(error) if error.downcast_ref::<Error>().is_some_and(|error| error.code == Code::NotFound) => {
            }
            Err(error) if admins.len() > 1 => terminal::print_error(NOTABLE, "warning", &error),
            Err(error) => return Err(error),
        }
    }
    let (id, asked) = (
        quoted(id),
        match admins {
            [only] => format!("the sidecar at {only} has no"),
            all => format!("none of the {} sidecars here has a", all.len()),
        },
    );
    ensure!(
        !known.is_empty(),
        "{asked} durable message or recent failure with the id {id}\nA direct call that succeeded leaves no \
         record; watch the next one with `a2a-sidecar tap`, or set `telemetry.access_log: all`"
    );
    // The sender before the recipient.
    known.sort_by_key(|history| items(&history["sent"]).is_empty());
    match as_json {
        true => print(&known.iter().map(Value::to_string).collect::<Vec<_>>().join("\n")),
        false => terminal::show(&known.iter().map(describe).collect::<Vec<_>>().join("\n\n")),
    }
}

fn describe(history: &Value) -> String {
    let mut lines = vec![paint(STRONG, format!("at {}", cell(&history["agent"])))];
    for sent in items(&history["sent"]) {
        let [created, action, recipient] = ["created", "action", "recipient"].map(|name| cell(&sent[name]));
        lines.push(format!("  {created}  sent {action} to {recipient}"));
        let copies = sent.get("copies").map_or(std::slice::from_ref(sent), items);
        for copy in copies {
            let subscriber =
                copy.get("subscriber").map(|name| format!("{}: ", cell(name))).unwrap_or_default();
            lines.push(format!("    {subscriber}{}", progress(copy)));
        }
    }
    for received in items(&history["received"]) {
        let [time, action, sender] = ["received", "action", "sender"].map(|name| cell(&received[name]));
        lines.push(format!("  {time}  received {action} from {sender}"));
        lines.push(format!("    {}", progress(received)));
    }
    let failures = items(&history["failures"]);
    // A message that waits for its agent fails repeatedly, so only the last failures are shown.
    let (earlier, last) = failures.split_at(failures.len().saturating_sub(5));
    if !failures.is_empty() {
        let more = if earlier.is_empty() { String::new() } else { format!(", after {} more", earlier.len()) };
        lines.push(format!("  failed calls{more}:"));
    }
    lines.extend(last.iter().map(|call| format!("    {}", tap::line(call))));
    lines.join("\n")
}

pub fn progress(progress: &Value) -> String {
    let (style, meaning) = match progress["state"].as_str().unwrap_or_default() {
        "sending" => (NOTABLE, ", in this outbox until the recipient's sidecar takes it"),
        "delivered" => (NOTABLE, ", in the recipient's inbox until its agent answers"),
        "waiting" => (NOTABLE, ", in this inbox until the agent answers"),
        "accepted" => (NOTABLE, ", and the agent's reply is still to come"),
        "dead" => (BAD, ", until `a2a-sidecar dead-letters replay` or `drop`"),
        "completed" => (GOOD, ""),
        _ => (BAD, ""),
    };
    let mut text = paint(style, cell(&progress["state"])) + meaning;
    if let Some(status) = progress["reply_status"].as_u64() {
        text += &format!(", the agent answered {status}");
    }
    if let Some(attempts @ 2..) = progress["attempts"].as_u64() {
        text += &format!(", {attempts} attempts");
    }
    if !progress["error"].is_null() {
        text += &format!("\n      {}", cause(&progress["error"]));
    }
    text
}
