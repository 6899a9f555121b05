//! The prompts and resources of the mesh's MCP agents. Each request is sent as a skill call whose action is the method.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::content::qualify_block;
use super::reply::{RpcError, RpcResult};
use super::request::Request;
use super::server::Server;
use super::{exchange, names, tasks};
use crate::config::mcp::{COMPLETE, PROMPT, READ};
use crate::envelope::Agent;
use crate::error::quoted;
use crate::listen::catalog::Entry;

/// How long the whole mesh's list waits for its agents.
const LIST_WAIT: Duration = Duration::from_secs(2);
const LIST_CONCURRENCY: usize = 64;
/// Of one agent's list.
const MAX_PAGES: usize = 100;
const MAX_ITEMS: usize = 10_000;
/// Before 2026-07-28.
const RESOURCE_NOT_FOUND: i64 = -32002;

struct List {
    method: &'static str,
    capability: &'static str,
    /// The result's member with the items, and the item's member that identifies it.
    items: &'static str,
    key: &'static str,
}

const LISTS: [List; 3] = [
    List { method: "prompts/list", capability: "prompts", items: "prompts", key: "name" },
    List { method: "resources/list", capability: "resources", items: "resources", key: "uri" },
    List {
        method: "resources/templates/list",
        capability: "resources",
        items: "resourceTemplates",
        key: "uriTemplate",
    },
];

pub fn has_method(method: &str) -> bool {
    [PROMPT, READ, COMPLETE].contains(&method) || LISTS.iter().any(|list| list.method == method)
}

pub async fn run(server: &Server, request: &Request<'_>, is_stateless: bool) -> Result<RpcResult, RpcError> {
    let method = request.method();
    if let Some(list) = LISTS.iter().find(|list| list.method == method) {
        request.refuse_cursor()?;
        return Ok(RpcResult::new().with(list.items, &list.gather(server, request).await?).cacheable());
    }
    let mut params = json!({});
    for (key, value) in request.params.0.iter().filter(|(key, _)| key != "_meta") {
        params[&**key] =
            serde_json::from_str(value.get()).map_err(|cause| RpcError::invalid_params(cause.to_string()))?;
    }
    let answered = async {
        let to = take_agent(server, method, &mut params).await?;
        Ok::<_, RpcError>((ask(server, request, &to, method, &params).await?, to))
    };
    let (mut result, to) = answered.await.map_err(|error| match method {
        READ => for_resource(error, request, is_stateless),
        _ => error,
    })?;
    if let Some(agent) = server.prefix(&to) {
        for item in items(&mut result, "contents") {
            qualify(agent, item, "uri");
        }
        let blocks = items(&mut result, "messages").filter_map(|message| message.get_mut("content"));
        blocks.for_each(|block| qualify_block(agent, block));
    }
    let is_own = |key: &str| ["contents", "description", "messages", "completion"].contains(&key);
    let members = result.as_object().into_iter().flatten().filter(|(key, _)| is_own(key));
    let result = members.fold(RpcResult::new(), |result, (key, value)| result.with(key, value));
    Ok(if method == READ { result.cacheable() } else { result })
}

fn items<'a>(result: &'a mut Value, key: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    result.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten()
}

fn qualify(agent: &str, item: &mut Value, key: &str) {
    if let Some(Value::String(id)) = item.get_mut(key) {
        *id = if key == "name" { names::qualified(agent, id) } else { names::qualified_uri(agent, id) };
    }
}

/// The code for a missing resource depends on the client's version, and not on the agent's.
fn for_resource(error: RpcError, request: &Request, is_stateless: bool) -> RpcError {
    match request.string("uri") {
        Ok(uri) if [RESOURCE_NOT_FOUND, RpcError::INVALID_PARAMS].contains(&error.code) => {
            let code = if is_stateless { RpcError::INVALID_PARAMS } else { RESOURCE_NOT_FOUND };
            RpcError { code, ..error }.with_data(json!({"uri": uri}))
        }
        _ => error,
    }
}

/// Finds the agent whose prompt or resource `params` name, and puts the agent's own name for it there.
async fn take_agent(server: &Server, method: &str, params: &mut Value) -> Result<Agent, RpcError> {
    let pointer = match method {
        PROMPT => "/name",
        READ => "/uri",
        _ if params["ref"]["type"] == "ref/prompt" => "/ref/name",
        _ => "/ref/uri",
    };
    let Some(Value::String(id)) = params.pointer_mut(pointer) else {
        return Err(RpcError::invalid_params(format!(
            "`params{}` must be a string",
            pointer.replace('/', ".")
        )));
    };
    let (kind, split) = match pointer.ends_with("uri") {
        true if server.only.is_none() => ("resource", names::split_uri(id)),
        true => ("resource", server.split_name(id)),
        false => ("prompt", server.split_name(id)),
    };
    let unknown = || RpcError::invalid_params(format!("there is no {kind} {}", quoted(id)));
    let (to, own) = split.ok_or_else(unknown)?;
    let entry = Some(server.entry(&to).await?).filter(|entry| entry.is_mcp()).ok_or_else(unknown)?;
    *id = own.to_owned();
    Ok(server.recipient(&entry))
}

async fn ask(
    server: &Server,
    request: &Request<'_>,
    to: &Agent,
    method: &str,
    params: &Value,
) -> Result<Value, RpcError> {
    let mut call = exchange::new_call(server, request, to.clone(), method, params.to_string().into())?;
    let reply = match server.is_durable(to, &[method]) {
        true => tasks::wait(server, tasks::submit(server, to, call, true, false).await?)?.await?,
        false => exchange::send(server, &mut call).await?.reply().await?,
    };
    let result: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
    if reply.is_success && result.is_object() {
        return Ok(result);
    }
    let error = &result["error"];
    let message =
        error["message"].as_str().map_or_else(|| format!("{to} answered {}", reply.status), str::to_owned);
    Err(RpcError::new(error["code"].as_i64().unwrap_or(RpcError::INTERNAL_ERROR), message)
        .with_data(error["data"].clone()))
}

impl List {
    /// In the whole mesh's list, an agent that fails or is slow has the items that it gave in time.
    async fn gather(&self, server: &Server, request: &Request<'_>) -> Result<Vec<Value>, RpcError> {
        let has_list = |entry: &Arc<Entry>| {
            entry.mcp.as_ref().is_some_and(|mcp| mcp.capabilities.iter().any(|name| name == self.capability))
        };
        let entries = Vec::from_iter(server.entries().await?.into_iter().filter(has_list));
        let deadline = Instant::now() + LIST_WAIT;
        let mut lists = Vec::new();
        for entry in entries.iter().filter(|entry| entry.up || server.only.is_some()) {
            lists.push(async move {
                let mut found = Vec::new();
                let reading = self.read(server, request, entry, &mut found);
                if server.only.is_some() {
                    reading.await?;
                } else if !matches!(tokio::time::timeout_at(deadline, reading).await, Ok(Ok(()))) {
                    tracing::debug!(agent = %entry.agent, method = self.method, "an agent is missing from a list");
                }
                Ok::<_, RpcError>(found)
            });
        }
        let (mut lists, mut all) = (stream::iter(lists).buffered(LIST_CONCURRENCY), Vec::new());
        while let Some(found) = lists.next().await {
            all.extend(found?.into_iter().take(MAX_ITEMS - all.len()));
        }
        Ok(all)
    }

    async fn read(
        &self,
        server: &Server,
        request: &Request<'_>,
        entry: &Entry,
        found: &mut Vec<Value>,
    ) -> Result<(), RpcError> {
        let (to, mut params) = (server.recipient(entry), json!({}));
        for _ in 0..MAX_PAGES {
            let mut page = ask(server, request, &to, self.method, &params).await?;
            for item in items(&mut page, self.items).filter(|item| item[self.key].is_string()) {
                server.prefix(&to).into_iter().for_each(|agent| qualify(agent, item, self.key));
                found.push(item.take());
            }
            match page["nextCursor"].as_str().filter(|cursor| !cursor.is_empty() && found.len() < MAX_ITEMS) {
                Some(cursor) => params = json!({"cursor": cursor}),
                None => break,
            }
        }
        Ok(())
    }
}
