//! Calls on a durable route. Each is a task, which a client that declares MCP's tasks extension polls, and any other
//! waits for.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::{FutureExt, StreamExt, stream};
use http::Response;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use super::call::ProgressWriter;
use super::content::Presenter;
use super::exchange::{Answer, SkillReply};
use super::reply::{Reply, Responder, RpcError, RpcResult};
use super::request::Request;
use super::server::Server;
use super::tools::Tool;
use crate::delivery::IDEMPOTENCY_KEY;
use crate::envelope::{Agent, HeaderText};
use crate::error::{Code, Delivered, Result, quoted};
use crate::protocol::progress::Progress;
use crate::skills::Skill;
use crate::tasks::{self, Input, SkillRun, Step, Task, TaskState, Tasks, Update};
use crate::transport::{BodyBuffer, Call};

pub const EXTENSION: &str = "io.modelcontextprotocol/tasks";
pub const METHODS: [&str; 3] = ["tasks/get", "tasks/update", "tasks/cancel"];
const POLL_INTERVAL_MS: u64 = 500;
/// How long a task's result waits for its tool's output schema.
const SCHEMA_WAIT: Duration = Duration::from_secs(1);

/// The first byte of a task's input says whether its client holds the result to the tool's output schema.
const LISTED: u8 = b'L';
const UNLISTED: u8 = b'U';

pub struct Started {
    task: Task,
    /// Whether its client can come back to it by repeating the call.
    has_key: bool,
}

/// Stores `call` as a task. One that repeats an earlier call's id gets that call's task.
pub async fn submit(
    server: &Server,
    to: &Agent,
    call: Call,
    is_repeatable: bool,
    is_listed: bool,
) -> Result<Started> {
    let mut input = Input::new(server.caller.owner(), to.clone());
    input.key = match call.envelope.has_generated_id {
        true => call.head.headers.get(IDEMPOTENCY_KEY).map(|key| HeaderText::from(key.clone()).to_string()),
        false => Some(call.envelope.message_id.to_string()),
    };
    let (has_key, mut content) = (input.key.is_some(), vec![if is_listed { LISTED } else { UNLISTED }]);
    if has_key {
        let payload = call.body.whole().cloned().unwrap_or_default();
        let hash =
            Sha256::new().chain_update(call.label().encoded()).chain_update(b"\n").chain_update(payload);
        content.extend_from_slice(&hash.finalize());
    }
    input.content = content.into();
    let run = SkillRun { call, is_repeatable, reports_state: false };
    let task = server.node.tasks()?.submit(&server.config, input, Step::Run(Box::new(run))).await?;
    Ok(Started { task, has_key })
}

/// The reply to the `tools/call` that has started `task`.
pub fn reply(
    server: &Server,
    request: &Request,
    started: Started,
    presenter: Presenter,
    responder: Responder,
) -> Result<Reply> {
    if responder.is_stateless && request.declares_extension(EXTENSION) {
        let mut result = describe(server, &started.task);
        result.kind = "task";
        return Ok(responder.reply(Ok(result)));
    }
    let updates = server.node.tasks()?.updates(&started.task);
    let cancelled = cancel_on_notification(server, request, &started.task)?;
    let progress = request.progress_token().map(ProgressWriter::new);
    let end =
        wait(server, started)?.map(move |outcome| responder.message(Ok(presenter.present(outcome)))).boxed();
    let messages = stream::unfold(Some((end, updates, progress)), async |state| {
        let (mut end, mut updates, mut progress) = state?;
        let update = tokio::select! {
            biased;
            update = updates.next(), if progress.is_some() => update,
            response = &mut end => return Some((vec![response], None)),
        };
        let steps = match update {
            Update::Progress(step) => vec![step],
            Update::Output { events, .. } => events
                .iter()
                .map(|event| Progress { message: Some(event.data.clone()), ..Progress::default() })
                .collect(),
        };
        let written = steps.into_iter().filter_map(|step| Some(progress.as_mut()?.write(step))).collect();
        Some((written, Some((end, updates, progress))))
    });
    Ok(Reply::Stream(messages.flat_map(stream::iter).take_until(cancelled.cancelled_owned()).boxed()))
}

/// In a session only a notification cancels a request, and it may come after the request's connection has closed.
fn cancel_on_notification(server: &Server, request: &Request, task: &Task) -> Result<CancellationToken> {
    let token = CancellationToken::new();
    let Some(session) = server.session else { return Ok(token) };
    let (cancellation, cancelled) = (server.sessions.open(session, request.id), token.clone());
    let (tasks, owner, id) =
        (server.node.tasks()?.clone(), server.caller.owner().to_owned(), task.id.clone());
    tokio::spawn(async move {
        tokio::select! {
            _ = tasks.wait(&owner, &id, None) => return,
            () = cancellation => cancelled.cancel(),
        }
        drop(tasks.cancel(&owner, &id).await);
    });
    Ok(token)
}

/// Waits for the task's reply. Dropping this cancels the task, unless its client has a session or a key.
pub fn wait(
    server: &Server,
    Started { task, has_key }: Started,
) -> Result<impl Future<Output = Result<SkillReply>> + Send + use<>> {
    let (tasks, owner) = (server.node.tasks()?.clone(), server.caller.owner().to_owned());
    let guard = CancelOnDrop(
        (!has_key && server.session.is_none()).then(|| (tasks.clone(), owner.clone(), task.id.clone())),
    );
    let buffer = server.node.buffer.clone();
    Ok(async move {
        let ended = tasks.wait(&owner, &task.id, None).await;
        guard.disarm();
        outcome(ended?, &buffer).await
    })
}

struct CancelOnDrop(Option<(Arc<Tasks>, String, String)>);

impl CancelOnDrop {
    fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        if let (Some((tasks, owner, id)), Ok(runtime)) =
            (self.0.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(async move { drop(tasks.cancel(&owner, &id).await) });
        }
    }
}

/// For a task that is not waited for any longer.
async fn outcome(task: Task, buffer: &BodyBuffer) -> Result<SkillReply> {
    let cause = task.explanation().unwrap_or_else(|| "the call was cancelled".into());
    let delivered =
        if task.is_fate_unknown || task.reply.is_some() { Delivered::Maybe } else { Delivered::No };
    match (task.reply.filter(|reply| !reply.is_dropped), task.error) {
        _ if task.state == TaskState::Working => {
            let cause = format!(
                "this sidecar is shutting down. The call is stored as {}, and goes on",
                quoted(&task.id)
            );
            Err(Code::Unreachable.because(cause).delivered(Delivered::Maybe))
        }
        (Some(reply), _) => {
            let mut response = Response::new(reply.body.into());
            (*response.status_mut(), *response.headers_mut()) = (reply.status, reply.headers);
            Answer::new(response, buffer).reply().await
        }
        (None, Some(error)) => Err(error.delivered(delivered)),
        (None, None) => Err(Code::AgentFailed.because(cause.trim_end_matches('.')).delivered(delivered)),
    }
}

pub fn require_extension(request: &Request) -> Result<(), RpcError> {
    if request.declares_extension(EXTENSION) {
        return Ok(());
    }
    let error =
        RpcError::bad_request(RpcError::MISSING_CAPABILITY, format!("the client must declare `{EXTENSION}`"));
    Err(error.with_data(json!({"requiredCapabilities": {"extensions": {EXTENSION: {}}}})))
}

/// One of `METHODS`.
pub async fn run(server: &Server, request: &Request<'_>) -> Result<RpcResult, RpcError> {
    require_extension(request)?;
    let (tasks, owner, id) = (server.node.tasks()?, server.caller.owner(), request.string("taskId")?);
    let task = tasks.get(owner, &id).await?;
    let is_served = |to: &Agent| server.only.as_ref().is_none_or(|only| only.name() == to.name());
    let to = task.agent.parse().ok().filter(is_served).ok_or_else(|| tasks::not_found(&id))?;
    match request.method() {
        "tasks/cancel" => Ok(tasks.cancel(owner, &id).await.map(|_| RpcResult::new())?),
        // No task asks for input, so any response is one to ignore.
        "tasks/update" => Ok(RpcResult::new()),
        _ if status(&task) != "completed" => Ok(describe(server, &task)),
        _ => {
            let (mut described, presenter) = (describe(server, &task), presenter(server, to, &task).await);
            let result = presenter.present(outcome(task, &server.node.buffer).await);
            described.members.raw("result", &result.finish(true));
            Ok(described)
        }
    }
}

async fn presenter(server: &Server, to: Agent, task: &Task) -> Presenter {
    let entry = tokio::time::timeout(SCHEMA_WAIT, server.last_entry(&to)).await.ok().and_then(Result::ok);
    let skill =
        entry.and_then(|entry| entry.skills.get(&task.skill).cloned()).unwrap_or_else(Arc::<Skill>::default);
    let tool = Tool { to, skill, speaks: None };
    let has_listed_schema = task.history.first().is_some_and(|input| input.starts_with(&[LISTED]));
    Presenter { tool, is_stateless: true, qualifies_uris: server.only.is_none(), has_listed_schema }
}

/// `failed` is only for JSON-RPC errors, and a tool's failure is a result.
fn status(task: &Task) -> &'static str {
    match task.state {
        TaskState::Working => "working",
        TaskState::Cancelled => "cancelled",
        _ => "completed",
    }
}

fn describe(server: &Server, task: &Task) -> RpcResult {
    let millis = |unix: i64| Duration::from_millis(unix.try_into().unwrap_or_default());
    let date = |unix| humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + millis(unix)).to_string();
    let kept_for = millis(task.updated - task.created) + server.config.delivery.dedup_window.0;
    let result = RpcResult::new()
        .with("taskId", &task.id)
        .with("status", status(task))
        .with("createdAt", &date(task.created))
        .with("lastUpdatedAt", &date(task.updated))
        .with("ttlMs", &(task.state != TaskState::Working).then_some(kept_for.as_millis()))
        .with("pollIntervalMs", &POLL_INTERVAL_MS);
    task.explanation().iter().fold(result, |result, cause| result.with("statusMessage", cause))
}
