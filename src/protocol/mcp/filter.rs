//! Removes from a server's replies the tools, prompts and resources that the caller may not use.

use http::Response;
use http::header::{CONTENT_LENGTH, ETAG};
use serde_json::value::RawValue;

use super::event_editor::{self, EventEdit, EventEditor};
use super::rules::{ActionIndex, ActionMatches};
use crate::config::Actions;
use crate::config::mcp::{CALL, LISTEN, LISTS, PROMPT, READ, SUBSCRIPTIONS};
use crate::envelope::json::{self, ObjectWriter, RawObject};
use crate::error::{Code, Delivered, Error, Result};
use crate::protocol::wire::{compression, json_scan, jsonrpc};
use crate::transport::headers::is_event_stream;
use crate::transport::{Body, BodyBuffer, Call};

/// For each kind of list: its key in the result, the key that names an item, and the method that uses an item.
const LIST_MEMBERS: [(&str, &str, &str); 4] = [
    ("tools", "name", CALL),
    ("prompts", "name", PROMPT),
    ("resources", "uri", READ),
    ("resourceTemplates", TEMPLATE, READ),
];
const TEMPLATE: &str = "uriTemplate";
const UPDATED: &str = "notifications/resources/updated";

/// The access rules, as they apply to one caller.
pub trait CallerAccess: Send + Sync + 'static {
    fn actions(&self) -> &Actions;

    /// Whether some call of `method` for `subject`, which matches these actions, would be allowed.
    fn allows(&self, method: &str, subject: &str, matches: &ActionMatches) -> bool;
}

/// Says of a tool whether the caller's list would have it.
pub fn tool_filter(access: &impl CallerAccess) -> impl Fn(&str) -> bool {
    let index = ActionIndex::new(access.actions());
    move |tool| {
        index.for_subject(&format!("{CALL}:{tool}")).is_ok_and(|matches| access.allows(CALL, tool, &matches))
    }
}

/// Like `apply`, for the `result` of a list.
pub fn apply_to_result(access: impl CallerAccess, result: bytes::Bytes) -> Result<bytes::Bytes> {
    let filter = ReplyFilter { access, may_have_list: true };
    let index = ActionIndex::new(filter.access.actions());
    let filtered = RawObject::parse(&result).and_then(|result| filter.filter_result(&index, &result));
    Ok(filtered.map_err(uncheckable_list)?.map_or(result, Into::into))
}

/// Whether the reply to an admitted call can contain a list. That includes the `GET` stream, which carries all replies
/// of the HTTP+SSE transport, and those that a client resumes.
pub fn may_return_list(call: &Call) -> bool {
    let is_action =
        |name: &str| call.envelope.action.as_ref().is_some_and(|own| own.encoded() == name.as_bytes());
    LISTS.into_iter().chain([LISTEN, SUBSCRIPTIONS]).any(is_action)
        || call.body.whole().is_some_and(|body| jsonrpc::is_batch(body))
}

/// Filters resource updates, which a server may send on any event stream, and lists too if `may_have_list`.
pub async fn apply(
    mut response: Response<Body>,
    buffer: &BodyBuffer,
    access: impl CallerAccess,
    may_have_list: bool,
) -> Result<Response<Body>> {
    if !response.status().is_success() {
        return Ok(response);
    }
    let (filter, is_stream) = (ReplyFilter { access, may_have_list }, is_event_stream(response.headers()));
    let about = |error: Error| error.about("the agent's list").delivered(Delivered::Maybe);
    response = compression::decompress_response(response).map_err(uncheckable_list)?;
    for name in [CONTENT_LENGTH, ETAG] {
        response.headers_mut().remove(name);
    }
    if is_stream {
        return Ok(response.map(|body| event_editor::edit(body, buffer, filter)));
    }
    let content = buffer.read_all(response.body_mut()).await.map_err(about)?;
    if let EventEdit::Replace(json) = filter.edit(&content)? {
        *response.body_mut() = bytes::Bytes::from(json).into();
    }
    Ok(response)
}

fn uncheckable_list(cause: String) -> Error {
    Code::AppUnreachable
        .because(format!("the agent's list cannot be checked against its access rules: {cause}"))
        .delivered(Delivered::Maybe)
}

struct ReplyFilter<A> {
    access: A,
    may_have_list: bool,
}

impl<A: CallerAccess> EventEditor for ReplyFilter<A> {
    fn edit(&self, data: &[u8]) -> Result<EventEdit> {
        let index = ActionIndex::new(self.access.actions());
        let edit = if jsonrpc::is_batch(data) {
            self.filter_batch(&index, data)
        } else {
            self.filter_message(&index, data)
        };
        edit.or_else(
            |cause| if self.may_skip(data) { Ok(EventEdit::Keep) } else { Err(uncheckable_list(cause)) },
        )
    }

    fn may_skip(&self, start: &[u8]) -> bool {
        if !self.may_have_list {
            return true;
        }
        let mut has_list = false;
        json_scan::JsonScanner::with_literals(5).feed(start, &mut |keys: &[String], _: &str| {
            let mut keys = keys.iter().filter(|key| !key.is_empty());
            has_list |= keys.next().is_some_and(|key| key == "result")
                && keys.next().is_some_and(|key| LIST_MEMBERS.iter().any(|(list, ..)| list == key));
        });
        !has_list
    }
}

impl<A: CallerAccess> ReplyFilter<A> {
    fn filter_batch(&self, index: &ActionIndex, json: &[u8]) -> Result<EventEdit, String> {
        let mut kept = Vec::new();
        for message in items(json)? {
            match self.filter_message(index, message.get().as_bytes())? {
                EventEdit::Keep => kept.push(message.get().into()),
                EventEdit::Replace(json) => kept.push(json),
                EventEdit::Remove => {}
            }
        }
        Ok(EventEdit::Replace([b"[", &*kept.join(&b','), b"]"].concat()))
    }

    fn filter_message(&self, index: &ActionIndex, json: &[u8]) -> Result<EventEdit, String> {
        let message = RawObject::parse(json)?;
        // A subscription to a folder also brings the updates of what is in it.
        if message.get("method").and_then(json::string).is_some_and(|method| method == UPDATED) {
            let is_shown =
                message.get("params").is_some_and(|params| self.is_visible(index, params, "uri", READ));
            return Ok(if is_shown { EventEdit::Keep } else { EventEdit::Remove });
        }
        let Some(result) = message.get("result").filter(|_| self.may_have_list) else {
            return Ok(EventEdit::Keep);
        };
        let Some(result) = self.filter_result(index, &RawObject::from_raw(result)?)? else {
            return Ok(EventEdit::Keep);
        };
        let mut output = ObjectWriter::with_capacity(json.len());
        for (key, value) in &message.0 {
            output.raw(key, if key == "result" { &result } else { value.get().as_bytes() });
        }
        Ok(EventEdit::Replace(output.finish()))
    }

    /// `None` if the result is not a list. A page that becomes empty keeps its cursor.
    fn filter_result(&self, index: &ActionIndex, result: &RawObject) -> Result<Option<Vec<u8>>, String> {
        let is_tool_result = result.get("content").is_some();
        if is_tool_result || LIST_MEMBERS.iter().all(|(list, ..)| result.get(list).is_none()) {
            return Ok(None);
        }
        let mut output = ObjectWriter::with_capacity(1024);
        for (key, value) in &result.0 {
            match LIST_MEMBERS.iter().find(|(list, ..)| list == key && !json::is_null(value)) {
                Some((_, name, method)) => {
                    let items = items(value.get().as_bytes())?.into_iter();
                    let shown =
                        items.filter(|item| self.is_visible(index, item, name, method)).map(RawValue::get);
                    output.raw(key, format!("[{}]", Vec::from_iter(shown).join(",")).as_bytes());
                }
                // Even if nothing was removed, because another caller may be allowed to see less.
                None if key == "cacheScope" => output.string(key, "private"),
                None => output.raw(key, value.get().as_bytes()),
            }
        }
        Ok(Some(output.finish()))
    }

    fn is_visible(&self, index: &ActionIndex, item: &RawValue, key: &str, method: &str) -> bool {
        let Some(subject) = RawObject::from_raw(item).ok().and_then(|item| json::string(item.get(key)?))
        else {
            return false;
        };
        let allows = |subject: &str| {
            let matches = index.for_subject(&format!("{method}:{subject}"));
            matches.is_ok_and(|matches| self.access.allows(method, subject, &matches))
        };
        allows(&subject) || key == TEMPLATE && index.under_template(&subject).any(|(uri, _)| allows(uri))
    }
}

fn items(list: &[u8]) -> Result<Vec<&RawValue>, String> {
    serde_json::from_slice(list).map_err(|_| "it is not a JSON array".into())
}
