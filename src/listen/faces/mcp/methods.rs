//! Answers one JSON-RPC message.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use http::StatusCode;
use serde_json::json;
use serde_json::value::RawValue;

use super::changes::{self, Fingerprint};
use super::reply::{Reply, Responder, RpcError, RpcResult, SERVER_INFO};
use super::request::{Request, VERSIONS, check_version_header};
use super::server::Server;
use super::{call, prompts_and_resources, tasks, tools};
use crate::config::mcp::{CALL, SUBSCRIPTIONS};
use crate::error::{Code, quoted};

const MESH_INSTRUCTIONS: &str = "Each tool is a skill of an agent in a mesh, and is named AGENT__SKILL. The tools change as agents come and go.";

pub async fn answer(server: &Arc<Server>, message: &[u8]) -> Reply {
    let request = match Request::parse(message) {
        Ok(request) => request,
        Err(refusal) => return refusal.0.reply(Err(refusal.1)),
    };
    let (headers, responder) = (&server.head.headers, request.responder(&server.head.headers));
    let checked = match responder.is_stateless {
        true if request.is_request() => request.check_stateless(headers),
        true => Ok(()),
        false if request.method() == "initialize" => Ok(()),
        false => check_version_header(headers).and_then(|()| server.check_session()),
    };
    if let Err(error) = checked {
        return responder.reply(Err(error));
    }
    if !request.is_request() {
        if request.method() == "notifications/cancelled"
            && let (Some(session), Some(id)) = (server.session, request.params.get("requestId"))
        {
            server.sessions.cancel(session, id);
        }
        return Reply::Accepted;
    }
    let run =
        async { run(server, &request, &responder).await.unwrap_or_else(|error| responder.reply(Err(error))) };
    // Without a session, a client cancels by closing the connection, which drops all of this.
    let Some(session) = server.session else { return run.await };
    let mut cancelled = server.sessions.open(session, request.id);
    tokio::select! {
        biased;
        reply = run => match reply {
            Reply::Stream(messages) => Reply::Stream(messages.take_until(cancelled).boxed()),
            reply => reply,
        },
        () = &mut cancelled => Reply::Stream(stream::empty().boxed()),
    }
}

async fn run(server: &Arc<Server>, request: &Request<'_>, responder: &Responder) -> Result<Reply, RpcError> {
    match request.method() {
        CALL => call::run(server, request, responder).await,
        // Boxed, so that they add nothing to the size of a tool call's future.
        _ => Box::pin(run_other(server, request, responder)).await,
    }
}

async fn run_other(
    server: &Arc<Server>,
    request: &Request<'_>,
    responder: &Responder,
) -> Result<Reply, RpcError> {
    let result = match (request.method(), responder.is_stateless) {
        ("initialize", false) => {
            let message = responder.message(Ok(initialize(server, request).await?));
            return Ok(Reply::Initialized(server.sessions.start(&server.caller), message));
        }
        ("ping", false) => RpcResult::new(),
        ("server/discover", true) => {
            describe(server, true).await.with("supportedVersions", &VERSIONS).cacheable()
        }
        (SUBSCRIPTIONS, true) => return changes::subscribe(server, request).await,
        (method, true) if tasks::METHODS.contains(&method) => tasks::run(server, request).await?,
        ("tools/list", is_stateless) => {
            request.refuse_cursor()?;
            list_tools(server.clone(), is_stateless).await?
        }
        (method, _) if prompts_and_resources::has_method(method) && server.has_mcp_agents().await => {
            prompts_and_resources::run(server, request, responder.is_stateless).await?
        }
        (method, is_stateless) => {
            let error =
                RpcError::new(RpcError::METHOD_NOT_FOUND, format!("there is no method {}", quoted(method)));
            return Err(RpcError {
                status: if is_stateless { StatusCode::NOT_FOUND } else { error.status },
                ..error
            });
        }
    };
    Ok(responder.reply(Ok(result)))
}

async fn list_tools(server: Arc<Server>, is_stateless: bool) -> Result<RpcResult, RpcError> {
    let entries = server.entries().await?;
    let write = move || {
        if let Some(session) = server.session {
            changes::remember(&server, session, Fingerprint::of(&server, &entries));
        }
        tools::list(&server, &entries, is_stateless)
    };
    // The schemas of a large API take long enough to hold up calls.
    Ok(tokio::task::spawn_blocking(write).await.map_err(|error| Code::Overloaded.because(error))?)
}

async fn initialize(server: &Server, request: &Request<'_>) -> Result<RpcResult, RpcError> {
    let wanted = request.string("protocolVersion")?;
    let version = VERSIONS[1..].iter().find(|version| **version == wanted).unwrap_or(&VERSIONS[1]);
    let info = serde_json::from_str::<&RawValue>(SERVER_INFO).ok();
    Ok(describe(server, false).await.with("protocolVersion", version).with("serverInfo", &info))
}

/// What `initialize` and `server/discover` have in common.
async fn describe(server: &Server, is_stateless: bool) -> RpcResult {
    let mut capabilities = json!({"tools": {"listChanged": true}});
    if server.has_mcp_agents().await {
        capabilities["prompts"] = json!({"listChanged": true});
        capabilities["resources"] = json!({"listChanged": true});
        capabilities["completions"] = json!({});
    }
    if is_stateless && server.node.tasks().is_ok() {
        capabilities["extensions"] = json!({tasks::EXTENSION: {}});
    }
    let instructions = match &server.only {
        Some(to) => server.entry(to).await.map(|entry| entry.description.clone()).unwrap_or_default(),
        None => MESH_INSTRUCTIONS.into(),
    };
    RpcResult::new().with("capabilities", &capabilities).with("instructions", &instructions)
}
