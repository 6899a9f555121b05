//! `dead-letters`.

use std::process::ExitCode;

use anyhow::Result;
use http::Method;
use percent_encoding::utf8_percent_encode;
use serde_json::Value;

use super::client::{self, Which};
use super::print;
use crate::config::SEGMENT;

#[derive(clap::Args)]
pub struct DeadLetters {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    which: Which,
    /// Print JSON, for programs
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// List the messages that were given up
    List,
    /// Show one, with its cause and its payload
    Show { id: String },
    /// Send one again, or all
    Replay(Chosen),
    /// Discard one, or all
    Drop(Chosen),
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Chosen {
    /// The message's id
    id: Option<String>,
    /// Every dead letter
    #[arg(long)]
    all: bool,
}

impl DeadLetters {
    pub fn run(self) -> Result<ExitCode> {
        let admin = self.which.admin()?;
        let ask = |method, id: Option<&String>, end: &str| {
            let id = id.map(|id| format!("/{}", utf8_percent_encode(id, SEGMENT))).unwrap_or_default();
            client::json(&admin, method, &format!("/dead-letters{id}{end}"))
        };
        let (json, text) = match &self.verb {
            Verb::List => {
                let mut letters: Vec<Value> = Vec::new();
                loop {
                    let after = letters.last().map_or(0, |letter| letter["seq"].as_i64().unwrap_or(i64::MAX));
                    let page: Vec<Value> =
                        serde_json::from_str(&ask(Method::GET, None, &format!("?after={after}"))?)?;
                    if page.is_empty() {
                        break (serde_json::to_string(&letters)?, table(&letters));
                    }
                    letters.extend(page);
                }
            }
            Verb::Show { id } => {
                let json = ask(Method::GET, Some(id), "")?;
                let letters: Vec<Shown> = serde_json::from_str(&json)?;
                let text = letters.iter().map(Shown::text).collect::<Vec<_>>().join("\n\n");
                (json, text)
            }
            Verb::Replay(chosen) => counted(ask(Method::POST, chosen.id.as_ref(), "/replay")?, "replayed")?,
            Verb::Drop(chosen) => counted(ask(Method::DELETE, chosen.id.as_ref(), "")?, "dropped")?,
        };
        print(if self.json { &json } else { &text })
    }
}

fn counted(json: String, what: &str) -> Result<(String, String)> {
    let text = format!("{what} {}", serde_json::from_str::<Value>(&json)?[what]);
    Ok((json, text))
}

/// An agent's text with nothing in it that a terminal would act on.
fn plain(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

fn cell(value: &Value) -> String {
    plain(&value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

fn table(letters: &[Value]) -> String {
    if letters.is_empty() {
        return "no dead letters".into();
    }
    let columns = ["/message_id", "/to", "/action", "/created", "/attempts", "/error/code"];
    let row = |letter: &Value| columns.map(|column| letter.pointer(column).map(cell).unwrap_or_default());
    let titles = ["ID", "TO", "ACTION", "CREATED", "ATTEMPTS", "CAUSE"].map(String::from);
    let rows: Vec<_> = std::iter::once(titles).chain(letters.iter().map(row)).collect();
    let widths: [usize; 6] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; 6]| {
        row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>()
    };
    rows.iter().map(|row| line(row).trim_end().to_owned()).collect::<Vec<_>>().join("\n")
}

#[derive(serde::Deserialize)]
struct Shown {
    message_id: Value,
    to: Value,
    created: Value,
    attempts: Value,
    error: Value,
    message: Option<Box<serde_json::value::RawValue>>,
}

impl Shown {
    fn text(&self) -> String {
        let cause = format!("{}: {}", cell(&self.error["code"]), cell(&self.error["detail"]));
        let message = plain(self.message.as_ref().map_or("", |message| message.get()));
        let Self { message_id, to, created, attempts, .. } = self;
        let lines = [
            ("id", cell(message_id)),
            ("to", cell(to)),
            ("created", cell(created)),
            ("attempts", cell(attempts)),
            ("cause", cause),
            ("message", message),
        ];
        lines.map(|(name, text)| format!("{name:9}{text}")).join("\n")
    }
}
