//! A task in the form of A2A 1.0.

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use serde_json::{Value, json};

use super::error::A2aResult;
use super::params::Params;
use crate::delivery::{StreamEvent, TaskReply};
use crate::envelope::payload::PayloadForm;
use crate::protocol::sse::{self, EventCollector};
use crate::tasks::{Task, TaskState};
use crate::transport::headers::is_event_stream;

/// The id of the artifact that holds a reply.
pub const RESULT: &str = "result";
/// The most of a failed reply that is quoted in the text of a status.
const MAX_QUOTE: usize = 4 << 10;

/// How much of a task a request asks for.
#[derive(Clone, Copy)]
pub struct Detail {
    pub history: usize,
    pub has_artifacts: bool,
}

impl Detail {
    pub const WHOLE: Self = Self { history: usize::MAX, has_artifacts: true };

    pub fn read(params: &Params) -> A2aResult<Self> {
        Ok(Self { history: params.count("historyLength")?.unwrap_or(usize::MAX), ..Self::WHOLE })
    }
}

pub fn state_name(state: TaskState) -> &'static str {
    match state {
        TaskState::Working => "TASK_STATE_WORKING",
        TaskState::InputRequired => "TASK_STATE_INPUT_REQUIRED",
        TaskState::AuthRequired => "TASK_STATE_AUTH_REQUIRED",
        TaskState::Completed => "TASK_STATE_COMPLETED",
        TaskState::Failed => "TASK_STATE_FAILED",
        TaskState::Cancelled => "TASK_STATE_CANCELED",
        TaskState::Rejected => "TASK_STATE_REJECTED",
    }
}

pub fn task(task: &Task, detail: Detail) -> Value {
    let Output { artifacts, remark } = Output::of(task);
    let mut json = json!({"id": task.id, "contextId": task.context});
    json["status"] = status(task, remark);
    if detail.has_artifacts && !artifacts.is_empty() {
        json["artifacts"] = artifacts.into();
    }
    let recent = &task.history[task.history.len().saturating_sub(detail.history)..];
    if !recent.is_empty() {
        let read = |stored: &bytes::Bytes| {
            Some(in_task(task, serde_json::from_slice::<serde_json::Map<_, _>>(stored).ok()?.into()))
        };
        json["history"] = recent.iter().filter_map(read).collect();
    }
    json["metadata"] = metadata(task);
    json
}

pub fn metadata(task: &Task) -> Value {
    let skill = (!task.skill.is_empty()).then(|| ("skill", task.skill.as_str().into()));
    let error = task.error.as_ref().map(|error| ("error", error.to_json(None)));
    let status = task.reply.as_ref().map(|reply| ("replyStatus", reply.status.as_u16().into()));
    let fate = task.is_fate_unknown.then(|| ("fate", "unknown".into()));
    [skill, error, status, fate].into_iter().flatten().collect::<Value>()
}

/// `remark` has the parts of its message.
pub fn status(task: &Task, remark: Vec<Value>) -> Value {
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(task.updated.max(0) as u64);
    let mut status = json!({"state": state_name(task.state), "timestamp": humantime::format_rfc3339_millis(time).to_string()});
    if !remark.is_empty() {
        let id = format!("{}.status.{}", task.id, task.version);
        status["message"] = in_task(task, json!({"messageId": id, "role": "ROLE_AGENT", "parts": remark}));
    }
    status
}

/// Adds the ids of `task` to a message or an event.
pub fn in_task(task: &Task, mut object: Value) -> Value {
    (object["taskId"], object["contextId"]) = (task.id.as_str().into(), task.context.as_str().into());
    object
}

/// What a task has to show.
#[derive(Default)]
pub struct Output {
    pub artifacts: Vec<Value>,
    /// The parts of its status's message.
    pub remark: Vec<Value>,
}

impl Output {
    pub fn of(task: &Task) -> Self {
        let explanation = task.explanation();
        let text = |text: String| vec![json!({"text": text})];
        let Some(reply) =
            task.reply.as_ref().filter(|reply| !matches!(reply.body.trim_ascii(), b"" | b"null"))
        else {
            return Self { artifacts: Vec::new(), remark: explanation.map(text).unwrap_or_default() };
        };
        let reported =
            task.reports_state.then(|| serde_json::from_slice::<Value>(&reply.body).ok()).flatten();
        if let Some(payload) = reported.filter(|payload| payload["state"].is_string()) {
            let mut output = Self::of_agents_task(task.state, payload);
            if output.remark.is_empty() {
                output.remark = explanation.map(text).unwrap_or_default();
            }
            return output;
        }
        let parts = reply_parts(reply);
        let Some(mut cause) = explanation else { return Self::with_result(parts) };
        if let Ok(body) = str::from_utf8(&reply.body) {
            cause = format!("{cause}: {}", body[..body.floor_char_boundary(MAX_QUOTE)].trim_end());
        }
        let data = parts.into_iter().filter(|part| part.get("data").is_some());
        Self { artifacts: Vec::new(), remark: text(cause).into_iter().chain(data).collect() }
    }

    fn with_result(parts: Vec<Value>) -> Self {
        Self { artifacts: Vec::from_iter((!parts.is_empty()).then(|| artifact(parts))), remark: Vec::new() }
    }

    /// `payload` is what the sidecar of an A2A agent has made of that agent's own task or message.
    fn of_agents_task(state: TaskState, mut payload: Value) -> Self {
        let artifacts = payload["artifacts"].take();
        let artifacts =
            Vec::from_iter(artifacts.as_array().into_iter().flatten().filter_map(agents_artifact));
        let part = |name| {
            Some(payload[name].take())
                .filter(|value| !value.is_null() && value != "")
                .map(|value| (name, value))
        };
        let said = Vec::from_iter(
            ["text", "data"].into_iter().filter_map(part).map(|part| Value::from_iter([part])),
        );
        match state {
            TaskState::Completed if artifacts.is_empty() => Self::with_result(said),
            TaskState::Completed => Self { artifacts, remark: Vec::new() },
            _ => Self { artifacts, remark: said },
        }
    }
}

/// An artifact in the payload of an A2A agent's reply, where names are in snake case.
fn agents_artifact(artifact: &Value) -> Option<Value> {
    let mut artifact = Params::new("", artifact.clone()).ok()?;
    let parts = artifact.take("parts")?;
    let parts = parts.as_array()?.iter().filter_map(|part| Params::new("", part.clone()).ok());
    artifact.set("parts", Value::from_iter(parts.map(Params::into_value)));
    if artifact.get("artifactId").is_none() {
        artifact.set("artifactId", RESULT);
    }
    Some(artifact.into_value())
}

/// The answer of an A2A agent that made no task of its own, as the message that it was.
pub fn agents_message(task: &Task) -> Option<Value> {
    let reply = task.reply.as_ref().filter(|_| task.reports_state && task.state == TaskState::Completed)?;
    let payload = serde_json::from_slice::<Value>(&reply.body).ok()?;
    payload.get("task_id").filter(|id| id.is_null())?;
    let parts = Output::of_agents_task(task.state, payload).artifacts.first_mut()?["parts"].take();
    let id = format!("{}.result", task.id);
    Some(json!({"messageId": id, "contextId": task.context, "role": "ROLE_AGENT", "parts": parts}))
}

pub fn artifact(parts: Vec<Value>) -> Value {
    Value::from_iter([("artifactId", Value::from(RESULT)), ("parts", parts.into())])
}

fn reply_parts(TaskReply { headers, body, .. }: &TaskReply) -> Vec<Value> {
    if is_event_stream(headers) {
        let mut collector = EventCollector::new(usize::MAX);
        return sse::tokens(body)
            .filter_map(|token| Some(event_part(&collector.push(token)?.into())))
            .collect();
    }
    let header =
        |name| headers.get(name).and_then(|value: &http::HeaderValue| str::from_utf8(value.as_bytes()).ok());
    let (kind, filename) = (header(CONTENT_TYPE), header(CONTENT_DISPOSITION).and_then(filename));
    let is_text = kind.is_none_or(|kind| kind.to_ascii_lowercase().starts_with("text/"));
    let inline = match PayloadForm::classify(kind, body) {
        _ if filename.is_some() => None,
        PayloadForm::Json(json) => serde_json::from_slice(json).ok().map(json_part),
        PayloadForm::Text(text) if is_text => Some(json!({"text": text})),
        _ => None,
    };
    vec![inline.unwrap_or_else(|| {
        let kind = kind.and_then(|kind| kind.split(';').next()).unwrap_or("application/octet-stream").trim();
        let mut file = json!({"raw": BASE64_STANDARD.encode(body), "mediaType": kind});
        filename.into_iter().for_each(|name| file["filename"] = name.into());
        file
    })]
}

fn json_part(json: Value) -> Value {
    Value::from_iter([(if json.is_string() { "text" } else { "data" }, json)])
}

/// An event of an agent's own stream. Only an object or a list counts as JSON, as a piece of text may look like a number.
pub fn event_part(StreamEvent { name, data }: &StreamEvent) -> Value {
    let json = serde_json::from_str::<Value>(data).ok().filter(|json| json.is_object() || json.is_array());
    let mut part = json.map_or_else(|| json!({"text": data}), json_part);
    if name != "message" {
        part["metadata"] = json!({"event": name});
    }
    part
}

/// The name in a `Content-Disposition`.
fn filename(disposition: &str) -> Option<String> {
    let parameter = |name| Some(disposition.split_once(name)?.1.trim_start());
    let encoded = parameter("filename*=").and_then(|rest| rest.split(';').next()?.splitn(3, '\'').nth(2));
    match (encoded, parameter("filename=")) {
        (Some(name), _) => Some(percent_encoding::percent_decode_str(name).decode_utf8_lossy().into_owned()),
        (None, Some(rest)) if let Some(quoted) = rest.strip_prefix('"') => {
            quoted.split('"').next().map(Into::into)
        }
        (None, rest) => rest?.split(';').next().map(|name| name.trim().into()),
    }
}
