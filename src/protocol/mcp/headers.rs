//! The HTTP headers of MCP's transports.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::header::ACCEPT;
use http::{HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;

use crate::protocol::affinity_key::{AffinityKey, AffinityKind};
use crate::transport::headers::tokens;

pub const SESSION: &str = "mcp-session-id";
pub const VERSION: &str = "mcp-protocol-version";

pub fn accepts_events(headers: &HeaderMap) -> bool {
    accepts(headers, "text/event-stream")
}

/// Whether the request accepts a reply both as JSON and as events, as every request of a Streamable HTTP client must.
pub fn accepts_json_and_events(headers: &HeaderMap) -> bool {
    accepts(headers, "application/json") && accepts_events(headers)
}

fn accepts(headers: &HeaderMap, media_type: &str) -> bool {
    tokens(headers, ACCEPT).any(|kind| kind.starts_with(media_type))
}

pub fn session_key(headers: &HeaderMap) -> Option<AffinityKey> {
    Some(AffinityKey::new(AffinityKind::McpSession, headers.get(SESSION)?.to_str().ok()?))
}

/// Fails if the header `name` contradicts the body, because a server or a gateway may route by the header alone.
pub fn check_header(headers: &HeaderMap, name: &str, in_body: &str) -> Result<(), String> {
    let agrees = |value: &[u8]| match value.strip_prefix(b"=?base64?").and_then(|v| v.strip_suffix(b"?=")) {
        Some(encoded) => BASE64_STANDARD.decode(encoded).is_ok_and(|value| value == in_body.as_bytes()),
        None => value == in_body.as_bytes(),
    };
    // CGI and WSGI read `_` as `-`.
    let mut given = headers.iter().filter(|(key, _)| key.as_str().split(['-', '_']).eq(name.split('-')));
    match given.all(|(_, value)| agrees(value.as_bytes())) {
        true => Ok(()),
        false => Err(format!("the header `{name}` contradicts the body")),
    }
}

/// The value of `Mcp-Name` or an `Mcp-Param-*` header: the text itself, or in Base64 if HTTP would change it.
pub fn header_value(text: &str) -> HeaderValue {
    let is_plain = text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
        && text.trim() == text
        && !(text.starts_with("=?base64?") && text.ends_with("?="));
    let value = match is_plain {
        true => text.try_into(),
        false => format!("=?base64?{}?=", BASE64_STANDARD.encode(text)).try_into(),
    };
    value.unwrap_or(HeaderValue::from_static(""))
}

/// The arguments that a tool wants repeated in headers: each one's JSON Pointer, and its header.
#[derive(Default)]
pub struct ParamHeaders(Vec<(String, HeaderName)>);

impl ParamHeaders {
    /// Finds the `x-mcp-header` marks in a tool's input schema. The error says why they make the tool invalid.
    pub fn from_schema(schema: &Value) -> Result<Self, &'static str> {
        let mut found = Self::default();
        found.collect(schema, "").map(|()| found)
    }

    fn collect(&mut self, schema: &Value, pointer: &str) -> Result<(), &'static str> {
        for (key, property) in schema["properties"].as_object().into_iter().flatten() {
            let pointer = format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1"));
            if let Some(mark) = property.get("x-mcp-header") {
                let name = mark.as_str().filter(|name| !name.is_empty());
                let name = name.and_then(|name| format!("mcp-param-{name}").parse().ok());
                let name: HeaderName = name.ok_or("an `x-mcp-header` is not the name of a header")?;
                if self.0.iter().any(|(_, earlier)| *earlier == name) {
                    return Err("two of its arguments have the same `x-mcp-header`");
                }
                self.0.push((pointer.clone(), name));
            }
            self.collect(property, &pointer)?;
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each header that `arguments` call for, with the text that it repeats.
    pub fn values(&self, arguments: &Value) -> impl Iterator<Item = (&HeaderName, String)> {
        self.0.iter().filter_map(|(pointer, name)| match arguments.pointer(pointer)? {
            Value::String(text) => Some((name, text.clone())),
            value @ (Value::Number(_) | Value::Bool(_)) => Some((name, value.to_string())),
            _ => None,
        })
    }

    pub fn write(&self, arguments: &Value, headers: &mut HeaderMap) {
        for (name, text) in self.values(arguments) {
            headers.insert(name, header_value(&text));
        }
    }
}
