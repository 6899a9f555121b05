//! Reads a client's message, and checks its version and the headers that repeat its body.

use std::borrow::Cow;

use http::HeaderMap;
use serde_json::json;
use serde_json::value::RawValue;

use super::reply::{Responder, RpcError};
use super::tasks;
use crate::config::mcp::{CALL, PROMPT, READ};
use crate::envelope::json::{self, RawObject};
use crate::error::quoted;
use crate::protocol::mcp::{STATELESS, VERSION, WITH_HANDSHAKE, check_header};

/// Newest first. All but the first have a handshake.
pub const VERSIONS: [&str; 5] = [STATELESS, WITH_HANDSHAKE, "2025-06-18", "2025-03-26", "2024-11-05"];
pub const METHOD_HEADER: &str = "mcp-method";
pub const NAME_HEADER: &str = "mcp-name";
const VERSION_KEY: &str = "io.modelcontextprotocol/protocolVersion";
const CAPABILITIES_KEY: &str = "io.modelcontextprotocol/clientCapabilities";
/// An id is kept for as long as its request is open.
const MAX_ID: usize = 1024;

/// A request, a notification, or a response to a server's request.
pub struct Request<'a> {
    pub id: Option<&'a RawValue>,
    /// `None` in a response.
    pub method: Option<Cow<'a, str>>,
    pub params: RawObject<'a>,
    pub meta: RawObject<'a>,
}

impl<'a> Request<'a> {
    /// The error comes with as much of a `Responder` as could be read.
    pub fn parse(message: &'a [u8]) -> Result<Self, Box<(Responder, RpcError)>> {
        let object = RawObject::parse(message).map_err(|cause| {
            let is_json = serde_json::from_slice::<&RawValue>(message).is_ok();
            let code = if is_json { RpcError::INVALID_REQUEST } else { RpcError::PARSE_ERROR };
            (
                Responder::default(),
                RpcError::bad_request(code, format!("this is no JSON-RPC message: {cause}")),
            )
        })?;
        let id = object.get("id").filter(|id| is_id(id));
        Self::from_object(&object, id).map_err(|cause| {
            let responder = Responder { id: id.map(ToOwned::to_owned), is_stateless: false };
            Box::new((responder, RpcError::bad_request(RpcError::INVALID_REQUEST, cause)))
        })
    }

    fn from_object(object: &RawObject<'a>, id: Option<&'a RawValue>) -> Result<Self, String> {
        let has = |key| object.0.iter().any(|(name, _)| name == key);
        let method = object.get("method").and_then(json::string);
        if object.get("jsonrpc").and_then(json::string).as_deref() != Some("2.0") {
            return Err(r#"`jsonrpc` must be "2.0""#.into());
        }
        if method.is_none() && !has("result") && !has("error") {
            return Err("`method` must be a string".into());
        }
        if method.is_some() && has("id") && id.is_none() {
            return Err(format!("`id` must be a number, or a string of up to {MAX_ID} bytes"));
        }
        let params = member_object(object, "params")?;
        Ok(Self { id, method, meta: member_object(&params, "_meta")?, params })
    }

    pub fn method(&self) -> &str {
        self.method.as_deref().unwrap_or_default()
    }

    /// Whether it expects a response.
    pub fn is_request(&self) -> bool {
        self.id.is_some() && self.method.is_some()
    }

    pub fn string(&self, key: &str) -> Result<Cow<'a, str>, RpcError> {
        let text = self.params.get(key).and_then(json::string);
        text.ok_or_else(|| RpcError::invalid_params(format!("`params.{key}` must be a string")))
    }

    /// Every list has one page.
    pub fn refuse_cursor(&self) -> Result<(), RpcError> {
        match self.params.get("cursor").filter(|cursor| cursor.get() != r#""""#) {
            Some(_) => Err(RpcError::invalid_params("`params.cursor` is not one that this server gave")),
            None => Ok(()),
        }
    }

    /// The version that a request without a handshake states.
    pub fn version(&self) -> Option<Cow<'a, str>> {
        self.meta.get(VERSION_KEY).and_then(json::string)
    }

    /// What `Mcp-Name` repeats.
    pub fn name(&self) -> Option<Cow<'a, str>> {
        let key = match self.method() {
            CALL | PROMPT => "name",
            READ => "uri",
            method if tasks::METHODS.contains(&method) => "taskId",
            _ => return None,
        };
        self.string(key).ok()
    }

    pub fn progress_token(&self) -> Option<&'a RawValue> {
        self.meta.get("progressToken").filter(|token| is_id(token))
    }

    pub fn declares_extension(&self, name: &str) -> bool {
        let capabilities = member_object(&self.meta, CAPABILITIES_KEY).unwrap_or_default();
        member_object(&capabilities, "extensions").is_ok_and(|extensions| extensions.get(name).is_some())
    }

    pub fn responder(&self, headers: &HeaderMap) -> Responder {
        let is_stateless = self.meta.get(VERSION_KEY).is_some()
            || headers.get(VERSION).is_some_and(|version| version == VERSIONS[0]);
        Responder { id: self.id.map(ToOwned::to_owned), is_stateless }
    }

    /// The checks of a request that follows no handshake.
    pub fn check_stateless(&self, headers: &HeaderMap) -> Result<(), RpcError> {
        let missing = |key| {
            RpcError::bad_request(RpcError::INVALID_PARAMS, format!("`params._meta` must have `{key}`"))
        };
        let version = self.version().ok_or_else(|| missing(VERSION_KEY))?;
        require_header(headers, VERSION, &version)?;
        if version != VERSIONS[0] {
            return Err(unsupported_version(&version));
        }
        if !self.meta.get(CAPABILITIES_KEY).is_some_and(|given| given.get().starts_with('{')) {
            return Err(missing(CAPABILITIES_KEY));
        }
        require_header(headers, METHOD_HEADER, self.method())?;
        self.name().map_or(Ok(()), |name| require_header(headers, NAME_HEADER, &name))
    }
}

/// The check of a request that follows a handshake. A client of 2025-03-26 sends no version.
pub fn check_version_header(headers: &HeaderMap) -> Result<(), RpcError> {
    match headers.get(VERSION).filter(|given| !VERSIONS.iter().any(|version| given == version)) {
        Some(unknown) => Err(unsupported_version(&String::from_utf8_lossy(unknown.as_bytes()))),
        None => Ok(()),
    }
}

pub fn require_header(headers: &HeaderMap, name: &str, in_body: &str) -> Result<(), RpcError> {
    let checked = match headers.contains_key(name) {
        true => check_header(headers, name, in_body),
        false => Err(format!("the header `{name}` is missing")),
    };
    checked.map_err(|cause| RpcError::bad_request(RpcError::HEADER_MISMATCH, cause))
}

fn unsupported_version(requested: &str) -> RpcError {
    let cause = format!(
        "the version {} is not supported: use {}, or one of {} after `initialize`",
        quoted(requested),
        VERSIONS[0],
        VERSIONS[1..].join(", ")
    );
    RpcError::bad_request(RpcError::UNSUPPORTED_VERSION, cause)
        .with_data(json!({"supported": VERSIONS, "requested": requested}))
}

/// Whether it can be a request's id or a progress token.
fn is_id(value: &RawValue) -> bool {
    value.get().len() <= MAX_ID && matches!(value.get().as_bytes().first(), Some(b'"' | b'-' | b'0'..=b'9'))
}

/// An absent object is an empty one.
pub fn member_object<'a>(object: &RawObject<'a>, key: &str) -> Result<RawObject<'a>, String> {
    let member = object.get(key).map(RawObject::from_raw).transpose();
    member.map(Option::unwrap_or_default).map_err(|cause| format!("`{key}`: {cause}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::{select, subsequence};
    use serde_json::Value;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_message_is_read_or_gets_a_well_formed_error(
            keys in subsequence(vec!["jsonrpc", "id", "method", "params", "result"], 0..=5),
            values in prop::collection::vec(select(vec![r#""2.0""#, "7", "null", "[]", "{}", r#"{"_meta":1}"#, "{"]), 5),
        ) {
            let members: Vec<_> = keys.iter().zip(values).map(|(key, value)| format!(r#""{key}":{value}"#)).collect();
            let message = format!("{{{}}}", members.join(","));
            let sent = serde_json::from_str::<Value>(&message);
            match Request::parse(message.as_bytes()) {
                Ok(request) => {
                    let sent = sent.unwrap();
                    assert_eq!(request.is_request(), sent["method"].is_string() && sent.get("id").is_some());
                }
                Err(refusal) => {
                    let (responder, error) = *refusal;
                    let reply: Value = serde_json::from_slice(&responder.message(Err(error))).unwrap();
                    assert_eq!(reply["error"]["code"] == RpcError::PARSE_ERROR, sent.is_err());
                    assert!(reply["id"].is_null() || reply["id"] == sent.unwrap()["id"]);
                }
            }
        }
    }
}
