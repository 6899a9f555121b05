//! `messages`.

use std::process::ExitCode;

use anyhow::{Result, bail};
use http::Method;
use serde_json::{Value, json};

use super::client::{self, encode, query};
use super::replicas::{ReplicaSelector, Replicas, note};
use super::terminal::{self, BAD, FAINT, cause, cell, items, paint, print};
use crate::delivery::{MAX_BACKLOG_PAGE, WaitState};
use crate::error::{Code, quoted};

#[derive(clap::Args)]
pub struct Messages {
    #[command(subcommand)]
    command: MessageCommand,
    #[command(flatten)]
    replicas: ReplicaSelector,
    /// Print JSON, for programs
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum MessageCommand {
    /// Show what waits and why, by peer and state
    List {
        #[command(flatten)]
        filter: Filter,
        /// How many at most of each sidecar
        #[arg(long, value_name = "N", default_value_t = 20)]
        limit: usize,
        /// List all of them
        #[arg(long, conflicts_with = "limit")]
        all: bool,
    },
    /// Cancel one, or all of a peer
    Cancel {
        /// The message's id
        #[arg(required_unless_present = "peer", conflicts_with_all = ["peer", "state"])]
        id: Option<String>,
        /// Its SEQ in the list, where several messages have the id
        #[arg(long, value_name = "N", conflicts_with = "peer")]
        seq: Option<i64>,
        #[command(flatten)]
        filter: Filter,
    },
}

#[derive(clap::Args)]
struct Filter {
    /// Only those of this peer
    #[arg(long, value_name = "URI")]
    peer: Option<String>,
    /// Only those that are queued, sending, delivered, published, accepted or received
    #[arg(long)]
    state: Option<WaitState>,
}

impl Filter {
    fn query(&self, more: &[(&str, Option<&str>)]) -> String {
        let own = [("peer", self.peer.as_deref()), ("state", self.state.map(WaitState::as_str))];
        query(&[&own, more].concat())
    }
}

impl Messages {
    pub fn run(self) -> Result<ExitCode> {
        let replicas = self.replicas.find()?;
        match &self.command {
            MessageCommand::List { filter, limit, all } => {
                self.list(&replicas, filter, if *all { usize::MAX } else { *limit })?
            }
            MessageCommand::Cancel { id: Some(id), seq, .. } => return self.cancel(&replicas, id, *seq),
            MessageCommand::Cancel { filter, .. } => {
                let target = format!("/messages{}", filter.query(&[]));
                let answers = replicas.ask_each(|admin| client::value(admin, Method::DELETE, &target))?;
                let sum = |name| answers.iter().filter_map(|(_, done)| done[name].as_u64()).sum::<u64>();
                self.show_cancelled(&json!({"cancelled": sum("cancelled"), "requested": sum("requested")}))?;
            }
        }
        Ok(replicas.exit_code())
    }

    /// Prints each page as it comes, so that a long list needs no more memory than a short one.
    fn list(&self, replicas: &Replicas, filter: &Filter, limit: usize) -> Result<()> {
        if !self.json {
            let peers = backlog(replicas, filter)?;
            if peers.is_empty() {
                return terminal::show("no messages wait").map(drop);
            }
            terminal::show(&replicas.table(&["PEER", "STATE", "MESSAGES", "CAUSE"], &peers, peer_row))?;
        }
        let mut has_more = false;
        for replica in &replicas.all {
            let (mut left, mut after) = (limit, None::<String>);
            while left > 0 {
                let size = left.min(MAX_BACKLOG_PAGE).to_string();
                let query = filter.query(&[("limit", Some(&size)), ("after", after.as_deref())]);
                let mut page = match client::value(&replica.admin, Method::GET, &format!("/messages{query}"))
                {
                    Ok(page) => page,
                    Err(error) if !replicas.are_several => return Err(error),
                    Err(error) => {
                        replicas.report_missed(&replica.name, error);
                        break;
                    }
                };
                let rows = page["messages"].as_array_mut().map(std::mem::take).unwrap_or_default();
                let rows: Vec<_> = rows.into_iter().map(|row| replicas.label(replica, row)).collect();
                if !rows.is_empty() && !terminal::emit(&self.format_page(replicas, &rows))? {
                    return Ok(());
                }
                let Some(next) = page["next"].as_str() else { break };
                (left, after) = (left.saturating_sub(rows.len()), Some(next.to_owned()));
                has_more |= left == 0;
            }
        }
        let end = format!("the list stops at {limit}; --limit N or --all goes on");
        match (has_more, self.json) {
            (true, true) => note(end),
            (true, false) => terminal::show(&paint(FAINT, format!("\n{end}"))).map(drop)?,
            (false, _) => {}
        }
        Ok(())
    }

    fn format_page(&self, replicas: &Replicas, rows: &[Value]) -> String {
        if self.json {
            return terminal::sanitize(&rows.iter().map(Value::to_string).collect::<Vec<_>>().join("\n"));
        }
        let titles = ["ID", "SEQ", "PEER", "ACTION", "CREATED", "STATE", "WHY"];
        format!("\n{}", replicas.table(&titles, rows, message_row))
    }

    fn cancel(&self, replicas: &Replicas, id: &str, seq: Option<i64>) -> Result<ExitCode> {
        let path = format!("/messages/{}", encode(id));
        let holder = replicas.holder(&format!("a waiting message {}", quoted(id)), |admin| {
            let waits = |sent: &Value| {
                let mut copies = sent.get("copies").map_or(std::slice::from_ref(sent), items).iter();
                copies
                    .any(|copy| matches!(copy["state"].as_str(), Some("sending" | "delivered" | "accepted")))
            };
            if !items(&client::value(admin, Method::GET, &path)?["sent"]).iter().any(waits) {
                bail!(Code::NotFound.because(format!("no message {} waits in the outbox", quoted(id))));
            }
            Ok(())
        })?;
        let query = query(&[("seq", seq.map(|seq| seq.to_string()).as_deref())]);
        self.show_cancelled(&client::value(&holder.admin, Method::DELETE, &format!("{path}{query}"))?)
    }

    fn show_cancelled(&self, done: &Value) -> Result<ExitCode> {
        let (cancelled, requested) = (cell(&done["cancelled"]), cell(&done["requested"]));
        match done["requested"].as_u64() {
            _ if self.json => print(&done.to_string()),
            Some(1..) => print(&format!(
                "cancelled {cancelled}; {requested} had already been sent, and may have run or still run"
            )),
            _ => print(&format!("cancelled {cancelled}")),
        }
    }
}

/// One object for each sidecar, peer and state that passes `filter`.
fn backlog(replicas: &Replicas, filter: &Filter) -> Result<Vec<Value>> {
    let target = format!("/backlog{}", filter.query(&[]));
    let mut rows = Vec::new();
    for (replica, peers) in replicas.ask_each(|admin| client::value(admin, Method::GET, &target))? {
        for peer in items(&peers) {
            for (state, count) in peer["states"].as_object().into_iter().flatten() {
                let mut row = replicas.label(replica, peer.clone());
                (row["state"], row["count"]) = (state.as_str().into(), count.clone());
                rows.push(row);
            }
        }
    }
    Ok(rows)
}

fn peer(subject: &Value) -> String {
    format!("{} {}", if subject["side"] == "outbound" { "to" } else { "from" }, cell(&subject["peer"]))
}

fn peer_row(row: &Value) -> Vec<String> {
    let state = cell(&row["state"]);
    let is_capped = row["capped"] == true && matches!(&*state, "published" | "accepted");
    let count = format!("{}{}", if is_capped { "at least " } else { "" }, cell(&row["count"]));
    let has_cause = !row["error"].is_null() && matches!(&*state, "queued" | "sending" | "received");
    vec![peer(row), state, count, if has_cause { paint(BAD, cause(&row["error"])) } else { String::new() }]
}

fn message_row(message: &Value) -> Vec<String> {
    let [id, seq, action, created, mut state, mut why] =
        ["message_id", "seq", "action", "created", "state", "reason"].map(|name| cell(&message[name]));
    if message["cancelling"] == true {
        state += ", cancelling";
    }
    match &message["error"] {
        Value::Null => {}
        // The table of peers has the rest.
        error if matches!(message["state"].as_str(), Some("queued" | "sending")) => {
            why += &format!(" ({})", cell(&error["code"]))
        }
        error => why += &format!(" ({})", cause(error)),
    }
    vec![id, seq, peer(message), action, created, state, why]
}
