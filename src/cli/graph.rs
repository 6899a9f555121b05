//! `graph`.

use std::collections::{HashMap, HashSet};
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use http::Method;
use serde_json::Value;

use super::client::{self, SidecarSelector};
use super::terminal::{self, BAD, FAINT, NOTABLE, TRAFFIC_TITLES, cell, items, paint, print, table};

#[derive(clap::Args)]
pub struct Graph {
    /// How to write it
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    #[command(flatten)]
    sidecar: SidecarSelector,
    /// The same as `--format json`
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Dot,
    Mermaid,
    Json,
}

impl Graph {
    pub fn run(self) -> Result<ExitCode> {
        // Every sidecar of a mesh gives the same graph.
        let mut admin = Err(anyhow!("no sidecar runs"));
        for candidate in self.sidecar.admins()? {
            admin = admin.or_else(|_| client::check_not_frozen(&candidate).map(|()| candidate));
        }
        let json = client::json(&admin?, Method::GET, "/graph")?;
        let graph: Value = serde_json::from_str(&json)?;
        match if self.json { Format::Json } else { self.format } {
            Format::Text => terminal::show(&text(&graph)),
            Format::Dot => print(&dot(&graph)),
            Format::Mermaid => print(&mermaid(&graph)),
            Format::Json => print(&json),
        }
    }
}

fn text(graph: &Value) -> String {
    let edges = items(&graph["edges"]);
    let row = |edge: &Value| {
        let mark = if edge["in_loop"] == true { paint(NOTABLE, "loop") } else { String::new() };
        [&[cell(&edge["from"]), cell(&edge["to"])][..], &terminal::traffic_cells(edge), &[mark]].concat()
    };
    let mut lines = vec![match edges {
        [] => "no calls yet".into(),
        _ => table(&[&["FROM", "TO"][..], &TRAFFIC_TITLES].concat(), edges.iter().map(row).collect()),
    }];
    lines.push(String::new());
    let list = |names: &mut dyn Iterator<Item = &Value>| names.map(cell).collect::<Vec<_>>().join(", ");
    for edge in edges.iter().filter(|edge| edge["recent"]["errors"] != 0) {
        let codes = edge["recent"]["codes"].as_object().into_iter().flatten();
        let codes =
            Vec::from_iter(codes.map(|(code, count)| format!("{count} {}", cell(&code.as_str().into()))));
        let (from, to) = (cell(&edge["from"]), cell(&edge["to"]));
        lines.push(paint(BAD, format!("errors from {from} to {to}: {}", codes.join(", "))));
    }
    for names in items(&graph["loops"]) {
        lines.push(paint(NOTABLE, format!("loop: {}", list(&mut items(names).iter()))));
    }
    for chain in items(&graph["returns"]) {
        let agents: Vec<_> = items(&chain["agents"]).iter().chain([&chain["agents"][0]]).map(cell).collect();
        let (count, agents) = (cell(&chain["count"]), agents.join(" -> "));
        lines.push(paint(
            NOTABLE,
            format!("calls that came back to an agent that waited for them: {count}, by {agents}"),
        ));
    }
    let ends: HashSet<_> = edges.iter().flat_map(|edge| [&edge["from"], &edge["to"]]).collect();
    let idle =
        list(&mut items(&graph["nodes"]).iter().map(|node| &node["id"]).filter(|id| !ends.contains(id)));
    if !idle.is_empty() {
        lines.push(format!("without calls: {idle}"));
    }
    lines.extend(caveats(graph).iter().map(|caveat| paint(NOTABLE, caveat)));
    lines.push(paint(FAINT, format!("sidecars that answered: {}", cell(&graph["sidecars"]))));
    lines.extend(edges.first().map(|_| paint(FAINT, terminal::LEGEND)));
    lines.join("\n")
}

/// Why the graph may be incomplete.
fn caveats(graph: &Value) -> Vec<String> {
    let missing = items(&graph["missing"]).iter().map(|missing| {
        let [agent, address, cause] = ["agent", "address", "cause"].map(|name| cell(&missing[name]));
        format!("no answer from {agent} at {address}: {cause}")
    });
    let scope = "only this sidecar's calls; the others are known only in a local mesh or from a registry";
    missing.chain((graph["scope"] != "mesh").then(|| scope.to_owned())).collect()
}

/// A node's name with only what a URI can have, so that it needs no escape in either notation.
fn name(id: &Value) -> String {
    let id = id.as_str().unwrap_or_default();
    id.strip_prefix("agent://")
        .unwrap_or(id)
        .replace(|c: char| !c.is_ascii_alphanumeric() && !":/-_.".contains(c), "_")
}

fn label(edge: &Value) -> String {
    let number = |name: &str| edge["recent"][name].as_f64().unwrap_or_default();
    let mut label = format!("{:.2}/s", number("rate"));
    if number("errors") > 0.0 {
        label += &format!(", {} failed", number("errors"));
    }
    label + if edge["in_loop"] == true { ", loop" } else { "" }
}

fn dot(graph: &Value) -> String {
    let mut lines = vec!["digraph mesh {".to_owned(), "rankdir=LR;".into()];
    lines.extend(caveats(graph).iter().map(|caveat| format!("// {caveat}.")));
    for name in items(&graph["nodes"]).iter().map(|node| name(&node["id"])) {
        lines.push(format!(
            "\"{name}\" [shape={}];",
            if name.starts_with("topic:") { "ellipse" } else { "box" }
        ));
    }
    for edge in items(&graph["edges"]) {
        let (from, to) = (name(&edge["from"]), name(&edge["to"]));
        let mark = if edge["in_loop"] == true { ", color=red, penwidth=2" } else { "" };
        lines.push(format!("\"{from}\" -> \"{to}\" [label=\"{}\"{mark}];", label(edge)));
    }
    lines.join("\n  ") + "\n}"
}

/// Nodes are numbered, as a name such as `end` is a keyword of Mermaid.
fn mermaid(graph: &Value) -> String {
    let (mut lines, mut numbers) = (vec!["flowchart LR".to_owned()], HashMap::new());
    // A brace could start a directive, even in a comment.
    lines.extend(caveats(graph).iter().map(|caveat| format!("%% {}", caveat.replace(['{', '}'], ""))));
    for (number, node) in items(&graph["nodes"]).iter().enumerate() {
        let name = name(&node["id"]);
        let (open, close) = if name.starts_with("topic:") { ("([", "])") } else { ("[", "]") };
        lines.push(format!("n{number}{open}\"{name}\"{close}"));
        numbers.insert(&node["id"], number);
    }
    for edge in items(&graph["edges"]) {
        let [from, to] = ["from", "to"].map(|end| numbers.get(&edge[end]).copied().unwrap_or_default());
        let arrow = if edge["in_loop"] == true { "==>" } else { "-->" };
        lines.push(format!("n{from} {arrow}|\"{}\"| n{to}", label(edge)));
    }
    lines.join("\n  ")
}
