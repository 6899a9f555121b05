//! `agents`: the catalog.

use std::num::NonZeroUsize;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use http::Method;
use serde_json::Value;

use super::client::{self, SidecarSelector};
use super::terminal::{self, BAD, FAINT, STRONG, cell, items, paint, print_error, table};
use crate::listen::api::agents::PATH;

/// Of a description, in characters. `--json` has all of it.
const MAX_SUMMARY: usize = 100;
const MAX_FIELDS: usize = 6;

#[derive(clap::Args)]
pub struct Agents {
    /// Show the skills that best match these words
    words: Vec<String>,
    /// How many skills a search shows [default: 20]
    #[arg(long, value_name = "N", requires = "words")]
    limit: Option<NonZeroUsize>,
    /// Print JSON, with each skill's schemas
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sidecar: SidecarSelector,
}

impl Agents {
    pub fn run(self) -> Result<ExitCode> {
        let limit = self.limit.map(|limit| format!("&limit={limit}")).unwrap_or_default();
        let target = format!("{PATH}?q={}{limit}", client::encode(&self.words.join(" ")));
        let json = client::json(&self.sidecar.outbound()?, Method::GET, &target)?;
        if self.json {
            return terminal::print(&json);
        }
        let catalog: Value = serde_json::from_str(&json)?;
        if let Some(cause) = catalog["error"].as_str() {
            print_error(terminal::NOTABLE, "warning", &anyhow!("agents may be missing: {cause}"));
        }
        let mut parts = Vec::from_iter(items(&catalog["agents"]).iter().map(describe_agent));
        match (parts.is_empty(), catalog["more"].as_u64()) {
            (true, None) => parts.push("There is no agent that this one may call.".into()),
            (true, Some(_)) => parts.push("Nothing matches.".into()),
            (false, Some(more @ 1..)) => parts.push(format!("{more} more match; see them with --limit N")),
            (false, _) => {}
        }
        terminal::show(&parts.join("\n\n"))
    }
}

fn describe_agent(agent: &Value) -> String {
    let mut title = vec![paint(STRONG, cell(&agent["agent"])), paint(FAINT, cell(&agent["speaks"]))];
    title.extend((agent["up"] == false).then(|| paint(BAD, "down")));
    title.push(summary(&agent["description"]));
    let mut lines = vec![title.join("  ").trim_end().to_owned()];
    lines.extend(agent.get("error").map(|cause| format!("  {}", paint(BAD, cell(cause)))));
    let row = |skill: &Value| {
        vec![
            format!("  {}({})", cell(&skill["name"]), fields(&skill["input_schema"])),
            summary(&skill["description"]),
        ]
    };
    match items(&agent["skills"]) {
        [] if agent.get("error").is_none() => lines.push(paint(FAINT, "  no skills")),
        [] => {}
        skills => lines.push(table(&[], skills.iter().map(row).collect())),
    }
    lines.join("\n")
}

/// The payload's fields: the required ones first, and the others with a `?`.
fn fields(schema: &Value) -> String {
    let names = schema["properties"].as_object().into_iter().flat_map(|fields| fields.keys());
    let is_optional = |name: &String| !items(&schema["required"]).iter().any(|required| required == name);
    let mut names = Vec::from_iter(names.map(|name| (is_optional(name), name.as_str())));
    names.sort_by_key(|(is_optional, _)| *is_optional);
    let shown = names.iter().take(MAX_FIELDS);
    let shown = shown.map(|&(is_optional, name)| cell(&name.into()) + if is_optional { "?" } else { "" });
    Vec::from_iter(shown.chain((names.len() > MAX_FIELDS).then(|| "…".into()))).join(", ")
}

/// The start of a description's first line.
fn summary(description: &Value) -> String {
    let line = description.as_str().and_then(|text| text.trim().lines().next()).unwrap_or_default();
    match line.char_indices().nth(MAX_SUMMARY) {
        Some((end, _)) => cell(&line[..end].into()) + "…",
        None => cell(&line.into()),
    }
}
