//! `dead-letters`.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::Result;
use http::Method;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::client::{self, query};
use super::message;
use super::replicas::{ReplicaSelector, Replicas};
use super::terminal::{self, cause, cell, print};
use crate::config::ConfigDuration;
use crate::error::quoted;

#[derive(clap::Args)]
pub struct DeadLetters {
    #[command(subcommand)]
    command: DeadLetterCommand,
    #[command(flatten)]
    replicas: ReplicaSelector,
    /// Print JSON, for programs
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum DeadLetterCommand {
    /// List the dead letters
    List,
    /// Show those with an id, with their causes and payloads
    Show {
        /// The message's id
        id: String,
        /// Only the one with this SEQ in the list
        #[arg(long, value_name = "N")]
        seq: Option<i64>,
    },
    /// Send one again, or all
    Replay {
        #[command(flatten)]
        selection: Selection,
        /// Wait this long for its outcome, and fail unless it completes
        #[arg(long, value_name = "TIME", conflicts_with = "all")]
        wait: Option<ConfigDuration>,
    },
    /// Discard one, or all
    Drop(Selection),
}

#[derive(clap::Args)]
struct Selection {
    /// The message's id
    #[arg(required_unless_present = "all")]
    id: Option<String>,
    /// Its SEQ in the list, where several dead letters have the id
    #[arg(long, value_name = "N")]
    seq: Option<i64>,
    /// Every dead letter
    #[arg(long, conflicts_with_all = ["id", "seq"])]
    all: bool,
}

impl DeadLetters {
    pub fn run(self) -> Result<ExitCode> {
        let replicas = self.replicas.find()?;
        let (json, text, status) = match &self.command {
            DeadLetterCommand::List => {
                let letters = list(&replicas)?;
                (serde_json::to_string(&letters)?, table(&replicas, &letters), replicas.exit_code())
            }
            DeadLetterCommand::Show { id, seq } => {
                let letters = show(&replicas, id, *seq)?;
                let texts = letters.iter().map(|json| describe(json)).collect::<Result<Vec<_>>>()?;
                (format!("[{}]", letters.join(",")), texts.join("\n\n"), ExitCode::SUCCESS)
            }
            DeadLetterCommand::Replay { selection, wait } => {
                let (done, mut status) = selection.apply(&replicas, Method::POST, "replayed", *wait)?;
                let mut text = format!("replayed {}", done["replayed"]);
                if wait.is_some() {
                    text += &format!("\n  {}", message::progress(&done["message"]));
                    if done["message"]["state"] != "completed" {
                        status = ExitCode::FAILURE;
                    }
                }
                (done.to_string(), text, status)
            }
            DeadLetterCommand::Drop(selection) => {
                let (done, status) = selection.apply(&replicas, Method::DELETE, "dropped", None)?;
                (done.to_string(), format!("dropped {}", done["dropped"]), status)
            }
        };
        if self.json { print(&json) } else { terminal::show(&text) }.map(|_| status)
    }
}

impl Selection {
    /// Replays or drops. `count` is the member of the response that says how many.
    fn apply(
        &self,
        replicas: &Replicas,
        method: Method,
        count: &str,
        wait: Option<ConfigDuration>,
    ) -> Result<(Value, ExitCode)> {
        let end = if method == Method::POST { "/replay" } else { "" };
        let Some(id) = &self.id else {
            let all = replicas
                .ask_each(|admin| client::value(admin, method.clone(), &format!("/dead-letters{end}")))?;
            let sum: u64 = all.iter().filter_map(|(_, done)| done[count].as_u64()).sum();
            return Ok((json!({count: sum}), replicas.exit_code()));
        };
        let holder = replicas.holder(&format!("a dead letter {}", quoted(id)), |admin| {
            client::json(admin, Method::GET, &target(id, "", self.seq, None))
        })?;
        Ok((client::value(&holder.admin, method, &target(id, end, self.seq, wait))?, ExitCode::SUCCESS))
    }
}

fn target(id: &str, end: &str, seq: Option<i64>, wait: Option<ConfigDuration>) -> String {
    let (seq, wait) = (seq.map(|seq| seq.to_string()), wait.map(|wait| wait.to_string()));
    let query = query(&[("seq", seq.as_deref()), ("wait", wait.as_deref())]);
    format!("/dead-letters/{}{end}{query}", client::encode(id))
}

fn list(replicas: &Replicas) -> Result<Vec<Value>> {
    let lists = replicas.ask_each(|admin| {
        let mut letters: Vec<Value> = Vec::new();
        loop {
            let after = letters.last().map_or(0, |letter| letter["seq"].as_i64().unwrap_or(i64::MAX));
            let page = client::json(admin, Method::GET, &format!("/dead-letters?after={after}"))?;
            match serde_json::from_str::<Vec<Value>>(&page)? {
                page if page.is_empty() => return Ok(letters),
                page => letters.extend(page),
            }
        }
    })?;
    let letters = lists.into_iter().flat_map(|(replica, letters)| {
        letters.into_iter().map(move |letter| replicas.label(replica, letter))
    });
    Ok(letters.collect())
}

/// The JSON of each letter with this id.
fn show(replicas: &Replicas, id: &str, seq: Option<i64>) -> Result<Vec<String>> {
    let mut letters = Vec::new();
    for (replica, json) in
        replicas.search(|admin| client::json(admin, Method::GET, &target(id, "", seq, None)))?
    {
        let each: Vec<&RawValue> = serde_json::from_str(&json)?;
        letters.extend(each.iter().map(|letter| replicas.label_json(replica, letter.get())));
    }
    Ok(letters)
}

fn table(replicas: &Replicas, letters: &[Value]) -> String {
    if letters.is_empty() {
        return "no dead letters".into();
    }
    let columns = ["/message_id", "/seq", "/to", "/action", "/created", "/attempts", "/error/code"];
    let row =
        |letter: &Value| columns.map(|column| letter.pointer(column).map(cell).unwrap_or_default()).to_vec();
    replicas.table(&["ID", "SEQ", "TO", "ACTION", "CREATED", "ATTEMPTS", "CAUSE"], letters, row)
}

fn describe(json: &str) -> Result<String> {
    // The message stays text, as parsing would round its numbers, or fail on its depth.
    let members: BTreeMap<String, &RawValue> = serde_json::from_str(json)?;
    let parse = |(name, json): (&String, &&RawValue)| {
        let parsed = serde_json::from_str(json.get()).ok().filter(|_| name != "message");
        (name.clone(), parsed.unwrap_or_else(|| json.get().into()))
    };
    let letter = Value::Object(members.iter().map(parse).collect());
    let member = |name| letter.get(name).map(cell);
    let lines = [
        ("id", member("message_id")),
        ("seq", member("seq")),
        ("replica", member("replica")),
        ("to", member("to")),
        ("created", member("created")),
        ("attempts", member("attempts")),
        ("cause", Some(cause(&letter["error"]))),
        ("reply", terminal::reply(&letter).or_else(|| terminal::reply(&letter["error"]))),
        ("message", member("message")),
    ];
    let lines = lines.into_iter().filter_map(|(name, text)| Some(format!("{name:9}{}", text?)));
    Ok(lines.collect::<Vec<_>>().join("\n"))
}
