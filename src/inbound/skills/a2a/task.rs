//! Folds what an agent says about a task, in any version and binding, into a reply's payload.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::interface::Form;
use crate::error::{Code, Delivered, Result};
use crate::inbound::rpc;
use crate::inbound::skills::reply::Reply;
use crate::protocol::outcome::{ReplyFailure, TaskEnd};
use crate::scalar::keywords;

/// An id is kept between calls, and may become part of a path.
const MAX_ID: usize = 1024;
/// What a part or an artifact takes beside its content.
const OVERHEAD: usize = 128;

keywords! {
    #[derive(Default)]
    State {
        #[default]
        Working = "working",
        Completed = "completed",
        Failed = "failed",
        Canceled = "canceled",
        Rejected = "rejected",
        InputRequired = "input_required",
        AuthRequired = "auth_required",
    }
}

impl State {
    /// Protobuf's JSON may also give a state by its number.
    fn read(state: &Value) -> Self {
        let text =
            state.as_str().map_or_else(|| state.to_string(), str::to_ascii_lowercase).replace('-', "_");
        match text.trim_start_matches("task_state_") {
            "3" => Self::Completed,
            "4" => Self::Failed,
            "5" | "cancelled" => Self::Canceled,
            "6" => Self::InputRequired,
            "7" => Self::Rejected,
            "8" => Self::AuthRequired,
            name => name.parse().unwrap_or_default(),
        }
    }

    pub fn is_interrupted(self) -> bool {
        matches!(self, Self::InputRequired | Self::AuthRequired)
    }
}

/// A task, a message or an update, or else an object that wraps one.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Item {
    #[serde(alias = "message", alias = "msg", alias = "statusUpdate", alias = "status_update")]
    #[serde(alias = "artifactUpdate", alias = "artifact_update")]
    task: Option<Box<Item>>,
    id: Option<String>,
    #[serde(alias = "task_id")]
    task_id: Option<String>,
    #[serde(alias = "context_id")]
    context_id: Option<String>,
    status: Option<Status>,
    artifacts: Option<Vec<Artifact>>,
    artifact: Option<Artifact>,
    append: Option<bool>,
    #[serde(alias = "message_id")]
    message_id: Option<String>,
    #[serde(alias = "content")]
    parts: Option<Vec<Part>>,
}

#[derive(Deserialize)]
struct Status {
    #[serde(default)]
    state: Value,
    #[serde(alias = "update")]
    message: Option<Box<Item>>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Artifact {
    #[serde(alias = "artifactId")]
    artifact_id: Option<String>,
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    description: Option<String>,
    parts: Vec<Part>,
}

#[derive(Clone, Deserialize, Serialize)]
struct Part {
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<Box<RawValue>>,
    #[serde(alias = "bytes", alias = "fileWithBytes", skip_serializing_if = "Option::is_none")]
    raw: Option<String>,
    #[serde(alias = "uri", alias = "fileWithUri", skip_serializing_if = "Option::is_none")]
    url: Option<String>,
    #[serde(alias = "mediaType", alias = "mimeType", skip_serializing_if = "Option::is_none")]
    media_type: Option<String>,
    #[serde(alias = "name", skip_serializing_if = "Option::is_none")]
    filename: Option<String>,
    /// Version 0.3 has the four members above in here.
    #[serde(skip_serializing)]
    file: Option<Box<Part>>,
}

impl Part {
    /// Gives it the shape that it has in version 1.0.
    fn normalize(&mut self, form: Form) {
        #[derive(Deserialize)]
        struct DataPart {
            data: Option<Box<RawValue>>,
        }
        if let Some(file) = self.file.take() {
            *self = *file;
        }
        if form == Form::Protobuf
            && let Some(DataPart { data }) =
                self.data.as_ref().and_then(|data| serde_json::from_str(data.get()).ok())
        {
            self.data = data.or(self.data.take());
        }
    }

    fn size(&self) -> usize {
        let texts = [&self.text, &self.raw, &self.url, &self.media_type, &self.filename];
        OVERHEAD + length(texts) + self.data.as_ref().map_or(0, |data| data.get().len())
    }
}

impl Artifact {
    fn size(&self) -> usize {
        let parts: usize = self.parts.iter().map(Part::size).sum();
        OVERHEAD + length([&self.artifact_id, &self.name, &self.description]) + parts
    }
}

fn length<const N: usize>(texts: [&Option<String>; N]) -> usize {
    texts.into_iter().flatten().map(String::len).sum()
}

/// What an event was.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Update {
    /// The whole task.
    Snapshot,
    Status,
    Artifact,
}

pub struct Task {
    pub id: Option<String>,
    pub context_id: Option<String>,
    pub state: State,
    form: Form,
    has_status: bool,
    /// The message of its status, or the agent's answer if it made no task.
    message: Vec<Part>,
    artifacts: Vec<Artifact>,
    positions: HashMap<Option<String>, usize>,
    size: usize,
    max_size: usize,
}

impl Task {
    pub fn new(form: Form, max_size: usize) -> Self {
        Self {
            id: None,
            context_id: None,
            state: State::Working,
            form,
            has_status: false,
            message: Vec::new(),
            artifacts: Vec::new(),
            positions: HashMap::new(),
            size: 0,
            max_size,
        }
    }

    pub fn apply(&mut self, json: &[u8]) -> Result<Update> {
        let invalid = || rpc::unreadable("the agent's answer is no task, message or update of A2A");
        let mut item: Item = serde_json::from_slice(json).map_err(|_| invalid())?;
        if let Some(wrapped) = item.task.take() {
            item = *wrapped;
        }
        let is_snapshot = item.id.is_some() && item.task_id.is_none();
        let usable = |id: Option<String>| id.filter(|id| (1..=MAX_ID).contains(&id.len()));
        self.id = usable(item.task_id.or(item.id)).or(self.id.take());
        self.context_id = usable(item.context_id).or(self.context_id.take());
        if let Some(artifact) = item.artifact {
            return self.add(artifact, item.append.unwrap_or_default()).map(|()| Update::Artifact);
        }
        let message = match item.status {
            Some(status) => {
                (self.state, self.has_status) = (State::read(&status.state), true);
                status.message.and_then(|message| message.parts)
            }
            None if item.message_id.is_none() && item.parts.is_none() => return Err(invalid()),
            None if self.has_status => item.parts,
            None => {
                self.state = State::Completed;
                item.parts
            }
        };
        self.message = message.unwrap_or_default();
        self.message.iter_mut().for_each(|part| part.normalize(self.form));
        if let Some(artifacts) = item.artifacts.filter(|artifacts| !artifacts.is_empty()) {
            (self.artifacts, self.positions, self.size) = Default::default();
            artifacts.into_iter().try_for_each(|artifact| self.add(artifact, true))?;
        }
        Ok(if is_snapshot { Update::Snapshot } else { Update::Status })
    }

    fn add(&mut self, mut artifact: Artifact, append: bool) -> Result<()> {
        artifact.parts.iter_mut().for_each(|part| part.normalize(self.form));
        self.size += artifact.size();
        let at = *self.positions.entry(artifact.artifact_id.clone()).or_insert(self.artifacts.len());
        match self.artifacts.get_mut(at) {
            Some(known) if append => known.parts.append(&mut artifact.parts),
            Some(known) => self.size -= std::mem::replace(known, artifact).size(),
            None => self.artifacts.push(artifact),
        }
        if self.size > self.max_size {
            let cause = "the task's artifacts must be held in memory, and are too large";
            return Err(Code::TooLarge.because(cause).key("limits.held_body").delivered(Delivered::Maybe));
        }
        Ok(())
    }

    /// What the agent last said about the task.
    pub fn status_text(&self) -> Option<String> {
        Some(join(&self.message, "\n")).filter(|text| !text.is_empty())
    }

    pub fn reply(&self) -> Reply {
        let failure = match self.state {
            State::Completed => None,
            State::Failed => Some(ReplyFailure::Task(TaskEnd::Failed)),
            State::Canceled => Some(ReplyFailure::Task(TaskEnd::Canceled)),
            State::Rejected => Some(ReplyFailure::Task(TaskEnd::Rejected)),
            State::InputRequired | State::AuthRequired => Some(ReplyFailure::NeedsInput),
            State::Working => Some(ReplyFailure::Unanswered),
        };
        Reply::new(self.payload(), failure)
    }

    /// `text` and `data` are the result of a completed task, and otherwise the agent's question or its reason.
    fn payload(&self) -> Vec<u8> {
        #[derive(Serialize)]
        struct Payload<'a> {
            state: State,
            task_id: &'a Option<String>,
            text: String,
            data: Option<&'a RawValue>,
            artifacts: Vec<&'a Artifact>,
        }
        // The parts of one artifact are often the chunks of one text.
        let texts =
            self.artifacts.iter().map(|artifact| join(&artifact.parts, "")).filter(|text| !text.is_empty());
        let mut texts = [Vec::from_iter(texts).join("\n"), join(&self.message, "\n")];
        let mut data =
            [first_data(self.artifacts.iter().flat_map(|one| &one.parts)), first_data(&self.message)];
        if self.state != State::Completed {
            texts.reverse();
            data.reverse();
        }
        let data = data.into_iter().flatten().next();
        // So that a message's files and further data are not lost.
        let is_shown = |part: &Part| {
            part.text.is_some()
                || part.data.as_deref().zip(data).is_some_and(|(own, shown)| std::ptr::eq(own, shown))
        };
        let has_more = !self.message.iter().all(is_shown);
        let message = has_more.then(|| Artifact { parts: self.message.clone(), ..Artifact::default() });
        let payload = Payload {
            state: self.state,
            task_id: &self.id,
            text: texts.into_iter().find(|text| !text.is_empty()).unwrap_or_default(),
            data,
            artifacts: self.artifacts.iter().chain(&message).collect(),
        };
        serde_json::to_vec(&payload).unwrap_or_default()
    }
}

fn join(parts: &[Part], separator: &str) -> String {
    Vec::from_iter(parts.iter().filter_map(|part| part.text.as_deref())).join(separator)
}

fn first_data<'a>(parts: impl IntoIterator<Item = &'a Part>) -> Option<&'a RawValue> {
    parts.into_iter().find_map(|part| part.data.as_deref())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn updates_give_the_same_reply_as_the_finished_task(
            updates in prop::collection::vec((0..3usize, "[a-c]{1,3}", any::<bool>()), 0..12),
        ) {
            let (mut streamed, mut whole) = (Task::new(Form::V1, 1 << 20), Task::new(Form::V1, 1 << 20));
            let mut artifacts = Vec::<Value>::new();
            for (id, text, append) in updates {
                let artifact = json!({"artifactId": id.to_string(), "parts": [{"text": text}]});
                let update = json!({"artifactUpdate": {"taskId": "t", "artifact": artifact, "append": append}});
                prop_assert_eq!(streamed.apply(update.to_string().as_bytes()).unwrap(), Update::Artifact);
                match artifacts.iter_mut().find(|known| known["artifactId"] == artifact["artifactId"]) {
                    Some(known) if append => known["parts"].as_array_mut().unwrap().push(json!({"text": text})),
                    Some(known) => *known = artifact,
                    None => artifacts.push(artifact),
                }
            }
            streamed.apply(br#"{"statusUpdate": {"taskId": "t", "status": {"state": 3}}}"#).unwrap();
            let task = json!({"id": "t", "status": {"state": "TASK_STATE_COMPLETED"}, "artifacts": artifacts});
            whole.apply(task.to_string().as_bytes()).unwrap();
            prop_assert_eq!(streamed.payload(), whole.payload());
        }
    }
}
