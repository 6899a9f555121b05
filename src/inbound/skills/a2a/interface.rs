//! Writes requests for the binding and the version of A2A that the agent's card offers.

use std::borrow::Cow;

use bytes::Bytes;
use http::{HeaderValue, Method};
use percent_encoding::utf8_percent_encode;
use serde_json::{Value, json};

use super::MESSAGE;
use crate::config::PATH_SEGMENT;
use crate::envelope::Envelope;
use crate::envelope::json::{self, ObjectWriter, RawObject};
use crate::error::{Code, Result};
use crate::inbound::rpc;
use crate::protocol::a2a::CardInterfaces;
use crate::protocol::a2a::methods::{CANCEL, GET, SEND, SPELLINGS, STREAM};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    /// Version 1.0, whose messages are the same in both bindings.
    V1,
    /// Version 0.3 over JSON-RPC, in which each object has a `kind`.
    Tagged,
    /// Version 0.3 over REST, which is the JSON of its Protobuf messages.
    Protobuf,
}

#[derive(Debug, PartialEq)]
pub struct Interface {
    pub form: Form,
    pub is_rest: bool,
    path: String,
    tenant: Option<String>,
}

pub struct Request {
    pub method: Method,
    pub target: String,
    pub body: Bytes,
}

pub struct Outgoing<'a> {
    skill: &'a str,
    /// JSON.
    payload: &'a [u8],
    id: Cow<'a, str>,
    /// The task that the payload itself names.
    pub named_task: Option<String>,
    pub context_id: Option<&'a str>,
    pub task_id: Option<&'a str>,
}

impl<'a> Outgoing<'a> {
    /// An object with nothing but `text` stands for that text. For the skill `message`, it may also have `task_id`.
    pub fn new(skill: &'a str, payload: &'a [u8], envelope: &'a Envelope) -> Self {
        let object = RawObject::parse(payload).unwrap_or_default();
        let is_known = |key: &str| key == "text" || key == "task_id" && skill == MESSAGE;
        let text = object.get("text").filter(|text| text.get().starts_with('"'));
        let text = text.filter(|_| object.0.iter().all(|(key, _)| is_known(key)));
        Self {
            skill,
            payload: text.map_or(payload, |text| text.get().as_bytes()),
            id: envelope.message_id.decode(),
            named_task: text
                .and(object.get("task_id"))
                .and_then(json::string)
                .filter(|id| !id.is_empty())
                .map(Into::into),
            context_id: None,
            task_id: None,
        }
    }
}

impl Interface {
    /// The card's first interface of version 1, or else of 0.3. `rpc_path` replaces the path of JSON-RPC.
    pub fn choose(card: &Value, rpc_path: Option<&str>) -> Option<Self> {
        let list = |key| card.get(key).and_then(Value::as_array).into_iter().flatten();
        let current =
            list("supportedInterfaces").chain(list("supported_interfaces")).map(|entry| (entry, "1.0"));
        let earlier = [card].into_iter().chain(list("additionalInterfaces")).map(|entry| (entry, "0.3"));
        let all = current.chain(earlier).filter_map(|(entry, version)| Self::read(entry, version, rpc_path));
        all.min_by_key(|interface| (interface.form != Form::V1, interface.is_rest && rpc_path.is_some()))
    }

    fn read(entry: &Value, usual_version: &str, rpc_path: Option<&str>) -> Option<Self> {
        let text =
            |keys: &[&str]| keys.iter().filter_map(|key| entry[key].as_str()).find(|text| !text.is_empty());
        let binding = text(&["protocolBinding", "protocol_binding", "preferredTransport", "transport"]);
        let is_rest = match &*binding.unwrap_or("JSONRPC").to_ascii_uppercase() {
            "JSONRPC" => false,
            "HTTP+JSON" | "REST" => true,
            _ => return None,
        };
        // Only version 1.0 has a list in which each interface names its own version.
        let version = text(&["protocolVersion", "protocol_version"]).filter(|_| usual_version == "1.0");
        let form = match (version.unwrap_or(usual_version).split('.').next()?, is_rest) {
            ("1", _) => Form::V1,
            ("0", false) => Form::Tagged,
            ("0", true) => Form::Protobuf,
            _ => return None,
        };
        let path = CardInterfaces::path_of(text(&["url"])?)?.split('#').next()?;
        let path = match (is_rest, rpc_path) {
            (true, _) => path.split('?').next()?.trim_end_matches('/'),
            (false, configured) => configured.unwrap_or(path),
        };
        let tenant = text(&["tenant"]).filter(|_| form == Form::V1).map(Into::into);
        Some(Self { form, is_rest, path: path.into(), tenant })
    }

    pub fn version(&self) -> HeaderValue {
        HeaderValue::from_static(if self.form == Form::V1 { "1.0" } else { "0.3" })
    }

    /// A new task is not waited for, since its id is needed to cancel it. A task that is continued is, since an early
    /// answer could still show its last question.
    pub fn send(&self, message: &Outgoing, is_stream: bool) -> Result<Request> {
        let mut params = self.params();
        params.raw("message", &self.message(message)?);
        if !is_stream {
            let waits = message.task_id.is_some();
            let configuration = match self.form {
                Form::V1 => json!({"returnImmediately": !waits, "historyLength": 0}),
                _ => json!({"blocking": waits}),
            };
            params.raw("configuration", configuration.to_string().as_bytes());
        }
        let (method, route) = if is_stream { (STREAM, "message:stream") } else { (SEND, "message:send") };
        Ok(self.request(method, route, params))
    }

    pub fn get_task(&self, id: &str) -> Request {
        let request = self.about_task(GET, id, "");
        if self.is_rest { Request { method: Method::GET, body: Bytes::new(), ..request } } else { request }
    }

    pub fn cancel_task(&self, id: &str) -> Request {
        self.about_task(CANCEL, id, ":cancel")
    }

    fn about_task(&self, method: &str, id: &str, verb: &str) -> Request {
        let mut params = self.params();
        if !self.is_rest {
            params.string("id", id);
        }
        self.request(method, &format!("tasks/{}{verb}", utf8_percent_encode(id, PATH_SEGMENT)), params)
    }

    fn params(&self) -> ObjectWriter {
        let mut params = ObjectWriter::with_capacity(256);
        self.tenant.iter().for_each(|tenant| params.string("tenant", tenant));
        params
    }

    fn request(&self, method: &str, route: &str, params: ObjectWriter) -> Request {
        let (path, params) = (&self.path, params.finish());
        let (target, body) = match (self.is_rest, self.form, &self.tenant) {
            (true, Form::V1, Some(tenant)) => {
                (format!("{path}/{}/{route}", utf8_percent_encode(tenant, PATH_SEGMENT)), params.into())
            }
            (true, Form::V1, None) => (format!("{path}/{route}"), params.into()),
            (true, ..) => (format!("{path}/v1/{route}"), params.into()),
            (false, Form::V1, _) => (path.clone(), rpc::request(1, method, &params)),
            (false, ..) => {
                let earlier =
                    SPELLINGS.iter().find(|names| names[0] == method).and_then(|names| names.get(1));
                (path.clone(), rpc::request(1, earlier.unwrap_or(&method), &params))
            }
        };
        Request { method: Method::POST, target, body }
    }

    fn message(&self, outgoing: &Outgoing) -> Result<Vec<u8>> {
        let mut message = ObjectWriter::with_capacity(outgoing.payload.len() + 256);
        if self.form == Form::Tagged {
            message.string("kind", "message");
        }
        message.string("messageId", &outgoing.id);
        message.string("role", if self.form == Form::Tagged { "user" } else { "ROLE_USER" });
        outgoing.context_id.into_iter().for_each(|id| message.string("contextId", id));
        outgoing.task_id.into_iter().for_each(|id| message.string("taskId", id));
        let parts = [b"[", &*self.part(outgoing.payload)?, b"]"].concat();
        message.raw(if self.form == Form::Protobuf { "content" } else { "parts" }, &parts);
        if outgoing.skill != MESSAGE {
            message.raw("metadata", json!({"skill": outgoing.skill}).to_string().as_bytes());
        }
        Ok(message.finish())
    }

    fn part(&self, content: &[u8]) -> Result<Vec<u8>> {
        let kind = if content.starts_with(b"\"") { "text" } else { "data" };
        if kind == "data" && self.form != Form::V1 && !content.starts_with(b"{") {
            let cause = "the payload must be a string or an object, as the agent speaks A2A 0.3";
            return Err(Code::InvalidPayload.because(cause).path(String::new()));
        }
        let mut part = ObjectWriter::with_capacity(content.len() + 32);
        if self.form == Form::Tagged {
            part.string("kind", kind);
        }
        match (kind, self.form) {
            ("data", Form::Protobuf) => part.raw(kind, &[br#"{"data":"#, content, b"}"].concat()),
            _ => part.raw(kind, content),
        }
        Ok(part.finish())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_usable_interface_is_chosen() {
        let entry = |url: &str, binding: &str, version: &str| json!({"url": url, "protocolBinding": binding, "protocolVersion": version, "tenant": "a b"});
        let card = json!({"url": "http://h/old", "supportedInterfaces": [
            entry("h:1", "GRPC", "1.0"),
            entry("http://h/next", "JSONRPC", "2.0"),
            entry("http://h/compatible", "JSONRPC", "0.3"),
            entry("https://elsewhere.example/api/", "HTTP+JSON", "1.0"),
        ]});
        assert_eq!(
            Interface::choose(&card, None).unwrap().cancel_task("t/1").target,
            "/api/a%20b/tasks/t%2F1:cancel"
        );
        let earlier = Interface::choose(&json!({"url": "http://h/old"}), Some("/rpc")).unwrap();
        assert_eq!((earlier.form, &*earlier.get_task("t").target), (Form::Tagged, "/rpc"));
        assert_eq!(Interface::choose(&json!({"url": "h:1", "preferredTransport": "GRPC"}), None), None);
    }
}
