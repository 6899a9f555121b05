//! Turns a tool's result into a reply's payload.

use std::borrow::Cow;

use bytes::Bytes;
use http::HeaderValue;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use crate::envelope::json::ObjectWriter;
use crate::envelope::names;
use crate::error::Result;
use crate::inbound::rpc;
use crate::inbound::skills::reply::Reply;
use crate::protocol::outcome::ReplyFailure;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ToolResult<'a> {
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    #[serde(borrow)]
    structured_content: Option<&'a RawValue>,
    is_error: Option<bool>,
    #[serde(borrow)]
    result_type: Option<Cow<'a, str>>,
    input_requests: Option<serde_json::Map<String, serde_json::Value>>,
    request_state: Option<String>,
    task: Option<Task>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Task {
    task_id: String,
}

#[derive(Deserialize)]
struct Block<'a> {
    #[serde(borrow, rename = "type")]
    kind: Cow<'a, str>,
    #[serde(borrow)]
    text: Cow<'a, str>,
}

pub enum Step {
    Done,
    /// The tool wants to be called again with this state.
    Again(String),
    /// The result will be that of the task with this id.
    Task(String),
}

impl<'a> ToolResult<'a> {
    pub fn parse(json: &'a [u8]) -> Result<Self> {
        serde_json::from_slice(json).map_err(|_| rpc::unreadable("the tool's result is not valid MCP"))
    }

    pub fn step(&mut self) -> Step {
        let asks_nothing = self.input_requests.as_ref().is_none_or(|requests| requests.is_empty());
        match (self.request_state.take(), self.task.take()) {
            (Some(state), _) if self.is_unfinished() && asks_nothing => Step::Again(state),
            (_, Some(task)) if self.content.is_none() => Step::Task(task.task_id),
            _ => Step::Done,
        }
    }

    fn is_unfinished(&self) -> bool {
        self.result_type.as_deref().is_some_and(|kind| kind != "complete")
    }

    /// `json` is what this was parsed from.
    pub fn into_reply(self, json: &Bytes, is_whole: bool) -> Reply {
        if self.is_unfinished() {
            let error =
                json!({"message": "the tool asks its client for input, which a skill call cannot give"});
            return Reply::from_error(error, ReplyFailure::NeedsInput);
        }
        let payload = match self.structured_content {
            _ if is_whole => json.clone(),
            Some(structured) => json.slice_ref(structured.get().as_bytes()),
            None => unstructured(self.content.map_or("[]", RawValue::get)).into(),
        };
        let mut reply = Reply::new(payload, self.is_error.unwrap_or_default().then_some(ReplyFailure::Tool));
        reply.headers.extend(is_whole.then_some((names::RESULT, HeaderValue::from_static("whole"))));
        reply
    }
}

fn unstructured(content: &str) -> Vec<u8> {
    let mut payload = ObjectWriter::with_capacity(content.len() + 16);
    match serde_json::from_str::<Vec<Block>>(content) {
        Ok(blocks) if blocks.iter().all(|block| block.kind == "text") => {
            payload.string("text", &Vec::from_iter(blocks.iter().map(|block| &*block.text)).join("\n"));
        }
        _ => payload.raw("content", content.as_bytes()),
    }
    payload.finish()
}
