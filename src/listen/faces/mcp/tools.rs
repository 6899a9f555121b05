//! Skills as tools: lists them, and finds the one that a call names.

use std::sync::Arc;

use serde_json::{Value, json};

use super::reply::RpcResult;
use super::server::Server;
use super::{names, schemas, search};
use crate::config::{Speaks, mcp};
use crate::envelope::Agent;
use crate::error::{Code, Result, nearest_hint, quoted, similar};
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
    let Some((to, skill)) = server.split_name(name) else {
        return Box::pin(find_by_listed_name(server, name, None)).await;
    };
    let entry = server.last_entry(&to).await;
    if let Ok(entry) = &entry
        && let Some(skill) = entry.skills.get(skill)
    {
        return Ok(Tool::new(server, entry, skill));
    }
    let failure = entry.as_ref().map_or_else(|error| Some(error.clone()), |entry| entry.check_known().err());
    let error = match Box::pin(find_by_listed_name(server, name, entry.ok())).await {
        Ok(tool) => return Ok(tool),
        Err(error) => error,
    };
    if let Some(tool) = failure.as_ref().and_then(|_| Tool::of_absent_agent(server, to, name, skill)) {
        return Ok(tool);
    }
    match failure {
        Some(failure) if !matches!(failure.code, Code::UnknownAgent | Code::NotFound) => Err(failure),
        _ => Err(error),
    }
}

/// For a name that was shortened, or is wrong. `last` is the agent that it names, which may have left the mesh.
async fn find_by_listed_name(server: &Server, wanted: &str, last: Option<Arc<Entry>>) -> Result<Tool> {
    let mut entries = Vec::from_iter(last);
    if server.only.is_none() || entries.is_empty() {
        entries.extend(server.entries().await?);
    }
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
    Err(Code::UnknownAction.because(format!("there is no tool {}{hint}", quoted(wanted))))
}

impl Tool {
    /// A durable message waits for an agent that is away, even if its skills were never seen. But a model's
    /// misspelling must not, so the URL or a route has to name the agent.
    fn of_absent_agent(server: &Server, to: Agent, wanted: &str, skill: &str) -> Option<Self> {
        let (routes, route) = (&server.config.outbound, server.config.outbound.get(&to));
        let is_named = server.only.is_some() || !std::ptr::eq(route, routes.default_route());
        let mut routed =
            route.actions.keys().map(|action| mcp::split(action).map_or(&**action, |(_, tool)| tool));
        let routed = routed.find(|action| names::tool_name(server.prefix(&to), action) == wanted);
        let name = routed.or(Some(skill).filter(|_| !names::may_be_shortened(wanted)))?;
        let skill = Arc::new(Skill { name: name.into(), ..Skill::default() });
        (is_named && server.caller.may_see(&to) && server.is_durable_tool(&to, name)).then_some(Self {
            to,
            skill,
            speaks: None,
        })
    }

    fn new(server: &Server, entry: &Entry, skill: &Arc<Skill>) -> Self {
        Self { to: server.recipient(entry), skill: skill.clone(), speaks: entry.speaks.parse().ok() }
    }
}
