//! A JSON-RPC message as one line. It is parsed once, and edited without copying its payload.

use bytes::Bytes;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::envelope::json::{self, ObjectWriter};

/// For an id or a progress token, which is kept while its request is open.
const MAX_ID: usize = 1024;

pub const CANCELLED: &str = "notifications/cancelled";
pub const INITIALIZE: &str = "initialize";
pub const DISCOVER: &str = "server/discover";
pub const ACKNOWLEDGED: &str = "notifications/subscriptions/acknowledged";

pub const INVALID_REQUEST: i64 = -32600;
pub const METHOD_NOT_FOUND: i64 = -32601;
pub const INVALID_PARAMS: i64 = -32602;
pub const INTERNAL_ERROR: i64 = -32603;
pub const HEADER_MISMATCH: i64 = -32020;
pub const UNSUPPORTED_VERSION: i64 = -32022;

#[derive(Deserialize)]
pub struct Message<'a> {
    #[serde(skip)]
    text: Bytes,
    #[serde(rename = "jsonrpc")]
    _version: &'a RawValue,
    pub id: Option<&'a RawValue>,
    pub method: Option<String>,
    #[serde(borrow)]
    params: Option<Params<'a>>,
    pub result: Option<&'a RawValue>,
    pub error: Option<&'a RawValue>,
}

/// The members of `params`, or of a result, that routing needs.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Params<'a> {
    #[serde(borrow, rename = "_meta")]
    pub meta: Option<Meta<'a>>,
    #[serde(borrow)]
    pub progress_token: Option<&'a RawValue>,
    #[serde(borrow)]
    pub request_id: Option<&'a RawValue>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub struct Meta<'a> {
    #[serde(borrow, rename = "progressToken")]
    pub progress_token: Option<&'a RawValue>,
    #[serde(borrow, rename = "io.modelcontextprotocol/subscriptionId")]
    pub subscription_id: Option<&'a RawValue>,
    #[serde(borrow, rename = "io.modelcontextprotocol/protocolVersion")]
    pub version: Option<&'a RawValue>,
    #[serde(borrow, rename = "io.modelcontextprotocol/logLevel")]
    pub log_level: Option<&'a RawValue>,
}

/// A part of a message's own text, and what replaces it.
pub type Edit<'a> = (&'a str, Bytes);

impl<'a> Message<'a> {
    pub fn parse(text: &'a Bytes) -> Result<Self, String> {
        let trimmed = json::without_bom(text).trim_ascii();
        if !trimmed.starts_with(b"{") {
            return Err("it is not one JSON object".into());
        }
        let json = str::from_utf8(trimmed).map_err(|error| error.to_string())?;
        let mut message: Self = serde_json::from_str(json).map_err(|error| error.to_string())?;
        if message.id.iter().chain(&message.meta().progress_token).any(|id| id.get().len() > MAX_ID) {
            return Err(format!("its id or progress token is over {MAX_ID} bytes"));
        }
        if message.id.is_none() && message.method.is_none() && message.error.is_none() {
            return Err("it has neither a method nor an id".into());
        }
        message.text = text.slice_ref(trimmed);
        Ok(message)
    }

    pub fn is_request(&self) -> bool {
        self.id.is_some() && self.method.is_some()
    }

    pub fn is(&self, method: &str) -> bool {
        self.method.as_deref() == Some(method)
    }

    pub fn text(&self) -> &Bytes {
        &self.text
    }

    pub fn params(&self) -> Params<'a> {
        self.params.unwrap_or_default()
    }

    pub fn meta(&self) -> Meta<'a> {
        self.params().meta.unwrap_or_default()
    }

    /// All of it, for the few small messages that the sidecar answers itself.
    pub fn to_value(&self) -> Value {
        serde_json::from_slice(&self.text).unwrap_or_default()
    }

    pub fn error_code(&self) -> Option<i64> {
        serde_json::from_str::<Value>(self.error?.get()).ok()?["code"].as_i64()
    }

    pub fn line(&self) -> Line {
        self.edited(Vec::new())
    }

    pub fn edited(&self, mut edits: Vec<Edit>) -> Line {
        edits.sort_by_key(|(part, _)| part.as_ptr());
        let (mut pieces, mut done) = (Vec::with_capacity(2 * edits.len() + 1), 0);
        for (part, replacement) in edits {
            let start = part.as_ptr().addr() - self.text.as_ptr().addr();
            pieces.extend([self.text.slice(done..start), replacement]);
            done = start + part.len();
        }
        pieces.push(self.text.slice(done..));
        Line(pieces.into_iter().map(without_line_ends).collect())
    }
}

/// In valid JSON they are only white space, but they would end a line on stdio or in an event.
fn without_line_ends(json: Bytes) -> Bytes {
    if !json.contains(&b'\n') && !json.contains(&b'\r') {
        return json;
    }
    json.iter().map(|&byte| if matches!(byte, b'\n' | b'\r') { b' ' } else { byte }).collect()
}

/// A message's text in pieces, with no line end in it.
#[derive(Clone)]
pub struct Line(Vec<Bytes>);

impl Line {
    pub fn notification(method: &str, params: Value) -> Self {
        json!({"jsonrpc": "2.0", "method": method, "params": params}).into()
    }

    pub fn result(id: Option<&RawValue>, result: &Value) -> Self {
        Self::response(id, "result", result)
    }

    pub fn error(id: Option<&RawValue>, code: i64, message: &str) -> Self {
        Self::response(id, "error", &json!({"code": code, "message": message}))
    }

    pub fn response(id: Option<&RawValue>, member: &str, value: &Value) -> Self {
        let mut response = ObjectWriter::with_capacity(128);
        response.string("jsonrpc", "2.0");
        response.raw("id", id.map_or("null", RawValue::get).as_bytes());
        response.raw(member, value.to_string().as_bytes());
        Self(vec![without_line_ends(response.finish().into())])
    }

    pub fn into_pieces(self) -> Vec<Bytes> {
        self.0
    }

    pub fn to_bytes(&self) -> Bytes {
        self.0.concat().into()
    }

    pub fn to_value(&self) -> Value {
        serde_json::from_slice(&self.to_bytes()).unwrap_or_default()
    }
}

impl From<Value> for Line {
    fn from(message: Value) -> Self {
        Self(vec![message.to_string().into()])
    }
}
