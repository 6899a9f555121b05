//! How an operation's body is encoded: as JSON, a form, multipart, text or bytes.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use http::HeaderValue;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::Result;
use super::document::{Resolver, items};
use super::request::{Fault, Pairs};
use super::reserved::Reserved;
use super::style::{self, Kind, Style};
use crate::envelope::json::{self, RawObject};
use crate::protocol::paths;

const BYTES: &str = "application/octet-stream";
/// An optional list of files is a `$ref` to `anyOf` a list of `$ref`s.
const MAX_FILE_DEPTH: usize = 4;

/// In the order of preference, for an operation that takes several.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    Json,
    Form,
    Multipart,
    Text,
    Bytes,
}

impl Format {
    /// Also returns the `Content-Type` to send, as `media_type` may be a range.
    pub fn of(media_type: &str, is_file: bool) -> (Self, &str) {
        let essence = media_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
        let is_json = essence.ends_with("/json") || essence.ends_with("+json");
        match &*essence {
            "application/x-www-form-urlencoded" => (Self::Form, media_type),
            "multipart/form-data" | "multipart/*" => (Self::Multipart, "multipart/form-data"),
            "*/*" | "application/*" | "application/*+json" if !is_file => (Self::Json, "application/json"),
            "text/*" => (Self::Text, "text/plain"),
            _ if essence.contains('*') => (Self::Bytes, BYTES),
            _ if is_json => (Self::Json, media_type),
            _ if essence.starts_with("text/") => (Self::Text, media_type),
            _ if !is_file
                && ["xml", "yaml", "json", "jsonl", "graphql"].iter().any(|end| essence.ends_with(end)) =>
            {
                (Self::Text, media_type)
            }
            _ => (Self::Bytes, media_type),
        }
    }
}

/// Whether a schema is that of a file's bytes, or of a list of such.
pub fn is_file(resolver: &Resolver, schema: &Value) -> bool {
    is_file_within(resolver, schema, MAX_FILE_DEPTH)
}

fn is_file_within(resolver: &Resolver, schema: &Value, depth: usize) -> bool {
    let is_inner = |inner: &Value| depth > 0 && is_file_within(resolver, inner, depth - 1);
    let target = schema["$ref"].as_str().and_then(|reference| resolver.target(reference).ok());
    schema["type"] == "file"
        || schema["format"] == "binary"
        || schema["contentMediaType"].as_str().is_some_and(|kind| !kind.ends_with("json"))
            && schema.get("contentEncoding").is_none()
        || target.is_some_and(|target| is_inner(&target.value))
        || schema.get("items").is_some_and(is_inner)
        || ["allOf", "anyOf", "oneOf"].iter().any(|key| items(&schema[key]).any(is_inner))
}

pub fn base64_schema() -> Value {
    json!({"type": "string", "contentEncoding": "base64"})
}

/// A file in a multipart body, as a payload has it.
pub fn file_schema() -> Value {
    let text = json!({"type": "string"});
    let properties = json!({"content": base64_schema(), "filename": text, "content_type": text});
    let named = json!({"type": "object", "properties": properties, "required": ["content"], "additionalProperties": false});
    json!({"anyOf": [base64_schema(), named]})
}

/// A declared field of a form.
pub struct FormField {
    pub name: String,
    /// Without one, a list is repeated and an object is JSON.
    pub style: Option<Style>,
    pub content_type: Option<String>,
    pub is_file: bool,
}

pub struct BodyEncoding {
    pub format: Format,
    pub content_type: HeaderValue,
    pub fields: Vec<FormField>,
}

impl BodyEncoding {
    /// `value` is the body as JSON. Returns it with its `Content-Type`.
    pub fn encode(
        &self,
        value: Vec<u8>,
        reserved: &Reserved,
        limit: usize,
    ) -> Result<(HeaderValue, Vec<u8>), Fault> {
        let text = || serde_json::from_slice::<String>(&value).map_err(|_| "it is not a string".to_owned());
        let body = match self.format {
            Format::Json => value,
            Format::Text => text()?.into(),
            Format::Bytes => decode(&text()?)?,
            Format::Form => self.form(&RawObject::parse(&value)?, reserved, limit)?,
            Format::Multipart => return self.multipart(&RawObject::parse(&value)?, reserved, limit),
        };
        Ok((self.content_type.clone(), body))
    }

    fn field(&self, name: &str) -> Option<&FormField> {
        self.fields.iter().find(|field| field.name == name)
    }

    /// A name that the description does not declare might be read as a credential.
    fn check_name(&self, name: &str, reserved: &Reserved) -> Result<()> {
        match paths::is_method_field(name) || self.field(name).is_none() && reserved.has_field(name) {
            true => Err(super::request::RESERVED.into()),
            false => Ok(()),
        }
    }

    fn form(&self, members: &RawObject, reserved: &Reserved, limit: usize) -> Result<Vec<u8>, Fault> {
        let mut form = Pairs::new(limit);
        for (name, value) in members.0.iter().filter(|(_, value)| !json::is_null(value)) {
            let kind = if value.get().starts_with('{') { Kind::Json } else { Kind::Delimited(',') };
            let style =
                self.field(name).and_then(|field| field.style).unwrap_or(Style { kind, explode: true });
            let mut add = |name: &str, value: &str| {
                self.check_name(name, reserved).and_then(|()| form.add(name, value))
            };
            style.pairs(name, value, &mut add).map_err(|cause| Fault::at(name, cause))?;
        }
        Ok(form.text.into())
    }

    fn multipart(
        &self,
        members: &RawObject,
        reserved: &Reserved,
        limit: usize,
    ) -> Result<(HeaderValue, Vec<u8>), Fault> {
        let (mut parts, mut size) = (Vec::new(), 0);
        for (name, value) in members.0.iter().filter(|(_, value)| !json::is_null(value)) {
            let mut add = |part: Vec<u8>| {
                size += part.len();
                parts.push(part);
                if size > limit { Err(super::request::TOO_LONG.to_owned()) } else { Ok(()) }
            };
            self.check_name(name, reserved)
                .and_then(|()| self.parts(name, value, &mut add))
                .map_err(|cause| Fault::at(name, cause))?;
        }
        // No content can contain its own digest, and the same payload always gives the same request.
        let digest = parts.iter().fold(Sha256::new(), |digest, part| digest.chain_update(part)).finalize();
        let boundary = hex::encode(&digest[..16]);
        let mut body = Vec::with_capacity(size);
        for part in parts {
            body.extend([&b"--"[..], boundary.as_bytes(), b"\r\n", &part, b"\r\n"].concat());
        }
        body.extend(format!("--{boundary}--\r\n").bytes());
        let content_type = HeaderValue::try_from(format!("multipart/form-data; boundary={boundary}"));
        Ok((content_type.map_err(|error| error.to_string())?, body))
    }

    fn parts(&self, name: &str, value: &RawValue, add: &mut dyn FnMut(Vec<u8>) -> Result<()>) -> Result<()> {
        let field = self.field(name);
        let content_type = field.and_then(|field| field.content_type.as_deref());
        let is_file = field.is_some_and(|field| field.is_file);
        if let Some(style) = field.and_then(|field| field.style).filter(|style| !style.explode && !is_file) {
            return add(part(name, None, None, style.text(name, value, |text| text.into())?.as_bytes())?);
        }
        let is_json = content_type.is_some_and(|kind| kind.ends_with("json")) && !is_file;
        let is_repeated = value.get().starts_with('[') && !is_json;
        for item in if is_repeated { style::list(value)? } else { vec![value] } {
            add(match item.get().starts_with(['{', '[']) {
                _ if is_file => file_part(name, item, content_type)?,
                true => part(name, None, content_type.or(Some("application/json")), item.get().as_bytes())?,
                false if is_json => part(name, None, content_type, item.get().as_bytes())?,
                false => part(name, None, content_type, style::scalar(item).as_bytes())?,
            })?;
        }
        Ok(())
    }
}

fn file_part(name: &str, file: &RawValue, content_type: Option<&str>) -> Result<Vec<u8>> {
    let members = RawObject::from_raw(file).unwrap_or_default();
    let member = |key| members.get(key).and_then(json::string);
    let content = member("content").or_else(|| json::string(file)).ok_or("it is not a file in base64")?;
    let (filename, own_type) = (member("filename"), member("content_type"));
    // Frameworks take a part for a file only if it has a file's name.
    let filename = filename.as_deref().filter(|filename| !filename.is_empty()).unwrap_or(name);
    part(name, Some(filename), own_type.as_deref().or(content_type).or(Some(BYTES)), &decode(&content)?)
}

fn part(name: &str, filename: Option<&str>, content_type: Option<&str>, content: &[u8]) -> Result<Vec<u8>> {
    let mut texts = [Some(name), filename, content_type].into_iter().flatten();
    if texts.any(|text| text.contains(char::is_control) || text.contains('\\')) {
        return Err("a part's name or type has a control character or a backslash".into());
    }
    // As browsers write it.
    let quote = |text: &str| text.replace('"', "%22");
    let mut head = format!("Content-Disposition: form-data; name=\"{}\"", quote(name));
    head.extend(filename.map(|filename| format!("; filename=\"{}\"", quote(filename))));
    head.extend(content_type.map(|kind| format!("\r\nContent-Type: {kind}")));
    Ok([head.as_bytes(), b"\r\n\r\n", content].concat())
}

fn decode(base64: &str) -> Result<Vec<u8>> {
    BASE64_STANDARD.decode(base64.replace(['\r', '\n'], "")).map_err(|_| "it is not base64".into())
}
