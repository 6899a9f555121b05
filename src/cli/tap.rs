//! `tap`.

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Result, anyhow, bail};
use futures_util::{StreamExt, stream};
use serde_json::Value;

use super::client;
use super::replicas::{Replica, ReplicaSelector, Replicas};
use super::terminal::{self, BAD, FAINT, GOOD, NOTABLE, cell, paint, sanitize};
use crate::admin::RecipientArgument;

#[derive(clap::Args)]
pub struct Tap {
    /// Only calls to or from this agent or topic
    #[arg(long, value_name = "URI")]
    peer: Option<RecipientArgument>,
    /// Only this action
    #[arg(long)]
    action: Option<String>,
    /// Only this session
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// Only these outcomes, with commas: a status (503), a class (5xx), an error code (timeout), error or ok
    #[arg(long)]
    status: Option<String>,
    /// Also show the first 4 KiB of each request and response
    #[arg(long)]
    payloads: bool,
    /// Stop after this many calls
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<std::num::NonZeroU64>,
    #[command(flatten)]
    replicas: ReplicaSelector,
    /// Print a line of JSON for each call, for programs
    #[arg(long)]
    json: bool,
}

impl Tap {
    pub fn run(self) -> Result<ExitCode> {
        let replicas = self.replicas.find()?;
        client::block_on(self.watch(&replicas))
    }

    async fn watch(&self, replicas: &Replicas) -> Result<ExitCode> {
        let query = client::query(&[
            ("payloads", self.payloads.then_some("true")),
            ("peer", self.peer.as_ref().map(|RecipientArgument(peer)| peer.as_str())),
            ("action", self.action.as_deref()),
            ("session", self.session.as_deref()),
            ("status", self.status.as_deref()),
        ]);
        // Each stream ends with a `None`, which tells that its sidecar has stopped.
        let (mut streams, mut failures) = (stream::SelectAll::new(), Vec::new());
        for replica in &replicas.all {
            match client::lines(&replica.admin, &format!("/tap{query}")).await {
                Ok(lines) => streams.push(Box::pin(
                    lines.map(Some).chain(stream::iter([None])).map(move |line| (replica, line)),
                )),
                Err(error) => failures.push((replica, error)),
            }
        }
        for (replica, error) in failures {
            if streams.is_empty() {
                return Err(error);
            }
            replicas.report_missed(&replica.name, error);
        }
        let mut left = self.count.map_or(u64::MAX, u64::from);
        while let Some((replica, json)) = streams.next().await {
            let Some(json) = json else {
                if replicas.are_several {
                    replicas.report_missed(&replica.name, anyhow!("it has stopped"));
                }
                continue;
            };
            let event: Value = serde_json::from_str(&json)?;
            left -= u64::from(event["event"] == "call");
            if !self.print(replicas, replica, event)? || left == 0 {
                return Ok(replicas.exit_code());
            }
        }
        bail!("the sidecar has stopped; run `tap` again once it is back")
    }

    /// Returns false if the pipe is closed.
    fn print(&self, replicas: &Replicas, replica: &Replica, event: Value) -> Result<bool> {
        let name = replicas.are_several.then(|| cell(&replica.name.as_str().into()));
        let text = match event["event"].as_str() {
            Some("watching") => {
                let place = name.map(|name| format!(" at {name}")).unwrap_or_default();
                let _ =
                    writeln!(std::io::stderr(), "watching {}{place}; Ctrl-C stops", cell(&event["agent"]));
                return Ok(true);
            }
            _ if self.json => return terminal::emit(&sanitize(&replicas.label(replica, event).to_string())),
            Some("call") => line(&event) + &payload(&event, "request") + &payload(&event, "response"),
            Some("lost") => {
                let count = cell(&event["count"]);
                paint(NOTABLE, format!("{count} calls were not shown, as they came too fast; add a filter"))
            }
            _ => return Ok(true),
        };
        terminal::emit(&(name.map(|name| paint(FAINT, name + "  ")).unwrap_or_default() + &text))
    }
}

/// A call that has ended.
pub fn line(call: &Value) -> String {
    let [time, peer, action, status, id, session] =
        ["time", "peer", "action", "status", "message_id", "session_id"].map(|name| cell(&call[name]));
    let time = paint(FAINT, time.split_once('T').map_or(&*time, |(_, of_day)| of_day));
    let way = if call["side"] == "outbound" { "to  " } else { "from" };
    let outcome = match call["error"].as_str() {
        None => paint(GOOD, status),
        Some("agent_4xx") => paint(NOTABLE, status),
        Some("agent_5xx") => paint(BAD, status),
        Some(_) => paint(BAD, format!("{status} {}", cell(&call["error"]))),
    };
    let mut notes = format!("id={id}");
    if session != id {
        notes += &format!(" session={session}");
    }
    if call["durable"] == true {
        notes += " durable";
    }
    if let Some(attempts @ 2..) = call["tries"].as_u64() {
        notes += &format!(" attempts={attempts}");
    }
    let cause = call["cause"].as_str().map(|_| format!("  {}", cell(&call["cause"]))).unwrap_or_default();
    let duration = terminal::duration(&call["duration_ms"]);
    format!("{time}  {way} {peer}  {action}  {outcome}  {duration}  {}{cause}", paint(FAINT, notes))
}

fn payload(call: &Value, name: &str) -> String {
    let (payload, bytes) = (&call[name], cell(&call[name]["bytes"]));
    let text = match &payload["text"] {
        _ if payload.is_null() || payload["bytes"] == 0 => return String::new(),
        Value::Null => paint(FAINT, format!("({bytes} bytes, not text)")),
        text if payload["truncated"] == true => cell(text) + &paint(FAINT, format!("… ({bytes} bytes)")),
        text => cell(text),
    };
    format!("\n  {} {text}", paint(FAINT, format!("{name:8}")))
}
