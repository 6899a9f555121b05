//! `tools/call`.

use std::borrow::Cow;

use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use http::HeaderMap;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::content::{self, Presenter};
use super::exchange::{self, Answer, Step};
use super::reply::{Message, Reply, Responder, RpcError, notification};
use super::request::{Request, member_object, require_header};
use super::search::{self, CALL_TOOL, SEARCH_TOOL};
use super::server::Server;
use super::tools::{self, Tool};
use super::{schemas, tasks};
use crate::config::Speaks;
use crate::envelope::json::{self, RawObject};
use crate::error::{Code, Result};
use crate::protocol::mcp::ParamHeaders;
use crate::protocol::progress::Progress;
use crate::transport::Call;

/// Whatever a model could correct, or should know of, is a result with `isError`: a client shows it no other error.
pub async fn run(server: &Server, request: &Request<'_>, responder: &Responder) -> Result<Reply, RpcError> {
    let failed = |error| Ok(responder.reply(Ok(content::error(&error))));
    let (mut name, mut arguments) = (request.string("name")?, request.params.get("arguments"));
    if arguments.is_some_and(|arguments| !is_object(arguments)) {
        return Err(RpcError::invalid_params("`params.arguments` must be an object"));
    }
    let is_direct = server.only.is_some() || name != SEARCH_TOOL && name != CALL_TOOL;
    if !is_direct {
        let outer = member_object(&request.params, "arguments").map_err(RpcError::invalid_params)?;
        if name == SEARCH_TOOL {
            return Box::pin(search::run(server, &outer))
                .await
                .map_or_else(failed, |found| Ok(responder.reply(Ok(found))));
        }
        (name, arguments) = match inner_call(&outer) {
            Ok(inner) => inner,
            Err(error) => return failed(error),
        };
    }
    let tool = match tools::find(server, &name).await {
        Ok(tool) => tool,
        Err(error) if is_direct && error.code == Code::UnknownAction => return Err(error.into()),
        Err(error) => return failed(error),
    };
    if is_direct && responder.is_stateless && tool.speaks == Some(Speaks::Mcp) {
        check_param_headers(&server.head.headers, &tool, arguments)?;
    }
    let mut call = match new_call(server, request, &tool, arguments) {
        Ok(call) => call,
        Err(error) => return failed(error),
    };
    let qualifies_uris = server.only.is_none();
    let presenter = Presenter {
        tool,
        is_stateless: responder.is_stateless,
        qualifies_uris,
        has_listed_schema: is_direct,
    };
    if presenter.tool.speaks == Some(Speaks::A2a) {
        // So that the next call answers a task that waits for input.
        exchange::join_session(server, &mut call);
    }
    let Tool { to, skill, .. } = &presenter.tool;
    if server.is_durable_tool(to, &skill.name) {
        let task =
            Box::pin(tasks::submit(server, to, call, skill.idempotent || skill.read_only, is_direct)).await;
        return task
            .and_then(|started| tasks::reply(server, request, started, presenter, responder.clone()))
            .or_else(failed);
    }
    let token = request.progress_token();
    if token.is_some() {
        exchange::ask_for_progress(&mut call);
    }
    let outcome = match (exchange::send(server, &mut call).await, token) {
        (Ok(answer), Some(token)) if answer.is_stream() => {
            return Ok(with_progress(answer, ProgressWriter::new(token), presenter, responder.clone()));
        }
        (Ok(answer), _) => answer.reply().await,
        (Err(error), _) => Err(error),
    };
    Ok(responder.reply(Ok(presenter.present(outcome))))
}

fn is_object(value: &RawValue) -> bool {
    value.get().starts_with('{')
}

/// The name and the arguments that the call tool is given.
fn inner_call<'a>(outer: &RawObject<'a>) -> Result<(Cow<'a, str>, Option<&'a RawValue>)> {
    let invalid = |cause| Code::InvalidPayload.because(cause);
    if outer.0.iter().any(|(key, _)| key != "name" && key != "arguments") {
        return Err(invalid(
            "it takes only `name` and `arguments`; put the tool's own arguments in `arguments`",
        ));
    }
    let name = outer.get("name").and_then(json::string).ok_or_else(|| invalid("`name` must be a string"))?;
    match outer.get("arguments") {
        Some(arguments) if !is_object(arguments) => Err(invalid("`arguments` must be an object")),
        arguments => Ok((name, arguments)),
    }
}

/// A tool's schema may ask for some arguments to be repeated in headers, which must then agree with them.
fn check_param_headers(
    headers: &HeaderMap,
    tool: &Tool,
    arguments: Option<&RawValue>,
) -> Result<(), RpcError> {
    let schema = &tool.skill.input_schema;
    if !schema.text().get().contains("x-mcp-header") {
        return Ok(());
    }
    let arguments: Value =
        arguments.and_then(|json| serde_json::from_str(json.get()).ok()).unwrap_or_default();
    let marks = ParamHeaders::from_schema(&schema.to_value()).unwrap_or_default();
    marks.values(&arguments).try_for_each(|(name, value)| require_header(headers, name.as_str(), &value))
}

fn new_call(server: &Server, request: &Request, tool: &Tool, arguments: Option<&RawValue>) -> Result<Call> {
    let mut payload = arguments.map_or("{}", RawValue::get);
    if schemas::needs_wrapping(&tool.skill.input_schema) {
        let wrapper =
            RawObject::parse(payload.as_bytes()).map_err(|cause| Code::InvalidPayload.because(cause))?;
        let missing =
            || Code::InvalidPayload.because(format!("the argument `{}` is required", schemas::PAYLOAD));
        payload = wrapper.0.iter().find(|(key, _)| key == schemas::PAYLOAD).ok_or_else(missing)?.1.get();
    }
    let payload = Bytes::copy_from_slice(payload.as_bytes());
    let mut call = exchange::new_call(server, request, tool.to.clone(), &tool.skill.name, payload)?;
    if tool.speaks.is_none_or(|speaks| speaks == Speaks::Mcp) {
        exchange::ask_for_whole_result(&mut call);
    }
    Ok(call)
}

fn with_progress(
    answer: Answer,
    progress: ProgressWriter,
    presenter: Presenter,
    responder: Responder,
) -> Reply {
    let messages = stream::unfold(Some((answer, progress, presenter, responder)), async |state| {
        let (mut answer, mut progress, presenter, responder) = state?;
        let outcome = match answer.next().await {
            Ok(Step::Progress(step)) => {
                return Some((progress.write(step), Some((answer, progress, presenter, responder))));
            }
            Ok(Step::End(reply)) => Ok(reply),
            Err(error) => Err(error),
        };
        Some((responder.message(Ok(presenter.present(outcome))), None))
    });
    Reply::Stream(messages.boxed())
}

pub struct ProgressWriter {
    token: Box<RawValue>,
    last: Option<f64>,
}

impl ProgressWriter {
    pub fn new(token: &RawValue) -> Self {
        Self { token: token.to_owned(), last: None }
    }

    /// MCP needs a number that grows each time, and an agent may give none.
    pub fn write(&mut self, Progress { progress, total, message }: Progress) -> Message {
        let given = progress.unwrap_or_else(|| self.last.unwrap_or(0.0).floor() + 1.0);
        let progress = *self.last.insert(self.last.map_or(given, |last| given.max(last.next_up())));
        let mut params = json!({"progressToken": self.token, "progress": progress});
        total.into_iter().for_each(|total| params["total"] = total.into());
        message.into_iter().for_each(|message| params["message"] = message.into());
        notification("notifications/progress", params)
    }
}
