//! Skills as tools: lists them, and finds the one that a call names.

use std::sync::Arc;

use serde_json::{Value, json};

use super::reply::RpcResult;
use super::server::Server;
use super::{names, schemas, search};
use crate::config::Speaks;
use crate::envelope::Agent;
use crate::error::{Code, Error, Result, nearest_hint, quoted, similar};
use crate::listen::catalog::Entry;
use crate::skills::{Schema, Skill};

const MAX_SUMMARY: usize = 200;

pub struct Tool {
    /// Where its calls go.
    pub to: Agent,
    pub skill: Arc<Skill>,
    /// `None` if the agent is away, and its skills are not known.
    pub speaks: Option<Speaks>,
}

/// Whether the search tool and the call tool stand in for the tools of `entries`.
pub fn are_too_many(server: &Server, entries: &[Arc<Entry>]) -> bool {
    let count: usize = entries.iter().map(|entry| entry.skills.len()).sum();
    server.only.is_none() && count > server.config.limits.mcp_tools
}

pub fn list(server: &Server, entries: &[Arc<Entry>], is_stateless: bool) -> RpcResult {
    if are_too_many(server, entries) {
        return RpcResult::new().with("tools", &search::definitions()).cacheable();
    }
    let skills = entries.iter().flat_map(|entry| entry.skills.iter().map(move |skill| (entry, skill)));
    // One at a time, as a schema takes many times more memory as a `Value` than as text.
    let written = |(entry, skill): (&Arc<Entry>, &Arc<Skill>)| {
        let mut tool = definition(server, entry, skill);
        if let Some(schema) = output_schema(skill, is_stateless) {
            tool["outputSchema"] = schemas::output(schema);
        }
        serde_json::value::to_raw_value(&tool).ok()
    };
    RpcResult::new().with("tools", &Vec::from_iter(skills.filter_map(written))).cacheable()
}

/// What a model needs in order to call the tool.
pub fn definition(server: &Server, entry: &Entry, skill: &Skill) -> Value {
    json!({
        "name": name(server, entry, skill),
        "description": description(entry, skill),
        "inputSchema": schemas::input(&skill.input_schema, entry.is_mcp()),
        "annotations": {"readOnlyHint": skill.read_only, "idempotentHint": skill.idempotent},
    })
}

/// Some clients refuse a tool that has none.
fn description(entry: &Entry, skill: &Skill) -> String {
    match (&*skill.description, &*entry.description) {
        ("", "") => format!("A skill of {}", entry.agent),
        ("", agent) => format!("A skill of {}: {}", entry.agent, summary(agent)),
        (own, _) => own.into(),
    }
}

/// The start of an agent's description, which may be a whole manual.
pub fn summary(description: &str) -> &str {
    &description[..description.floor_char_boundary(MAX_SUMMARY)]
}

/// The output schema that a client is told of.
pub fn output_schema(skill: &Skill, is_stateless: bool) -> Option<&Schema> {
    skill.output_schema.as_ref().filter(|schema| is_stateless || schemas::is_of_object(schema))
}

fn name(server: &Server, entry: &Entry, skill: &Skill) -> String {
    names::tool_name(server.prefix(&entry.agent), &skill.name).into_owned()
}

/// Fails with `unknown_action` if there is no such tool, and with another code if that cannot be known.
pub async fn find(server: &Server, name: &str) -> Result<Tool> {
    let target = server.split_name(name);
    let mut failure = None;
    if let Some((to, skill)) = &target {
        match server.entry(to).await {
            Ok(entry) => match entry.skills.get(skill) {
                Some(skill) => return Ok(Tool::new(server, &entry, skill)),
                None => failure = entry.check_known().err(),
            },
            Err(error) => failure = Some(error),
        }
    }
    // A durable message waits for an agent that is down, and whose skills are therefore unknown.
    if let Some((to, skill)) = target.filter(|(to, skill)| {
        failure.is_some() && server.caller.may_see(to) && server.is_durable_tool(to, skill)
    }) {
        let skill = Arc::new(Skill { name: skill.into(), ..Skill::default() });
        return Ok(Tool { to, skill, speaks: None });
    }
    Box::pin(find_by_listed_name(server, name, failure)).await
}

/// For a name that was shortened, or is wrong.
async fn find_by_listed_name(server: &Server, wanted: &str, failure: Option<Error>) -> Result<Tool> {
    let entries = server.entries().await?;
    let is_owner =
        |entry: &&Arc<Entry>| server.only.is_some() || names::may_belong_to(wanted, entry.agent.name());
    let owners = Vec::from_iter(entries.iter().filter(is_owner).cloned());
    let mut known = Vec::new();
    for entry in if owners.is_empty() { &entries } else { &owners } {
        for skill in entry.skills.iter() {
            match name(server, entry, skill) {
                name if name == wanted => return Ok(Tool::new(server, entry, skill)),
                other => known.push(other),
            }
        }
    }
    let hint = nearest_hint(&similar(wanted, known.iter().map(String::as_str)));
    Err(match failure {
        Some(failure) if !matches!(failure.code, Code::UnknownAgent | Code::NotFound) => failure,
        _ => Code::UnknownAction.because(format!("there is no tool {}{hint}", quoted(wanted))),
    })
}

impl Tool {
    fn new(server: &Server, entry: &Entry, skill: &Arc<Skill>) -> Self {
        Self { to: server.recipient(entry), skill: skill.clone(), speaks: entry.speaks.parse().ok() }
    }
}
