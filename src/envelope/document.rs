//! Converts requests and responses between the envelope's two forms: one JSON document, or `envelope-*` headers
//! with the payload as the body.

use bytes::{Bytes, BytesMut};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue};
use serde_json::value::RawValue;

use super::json::{self, ObjectWriter, RawObject};
use super::payload::{self, PayloadForm};
use super::trace::parse_w3c_id;
use super::{Code, HeaderText, Result, TraceContext, field_name, invalid_envelope, names, quoted, text};

const SECTIONS: [&str; 3] = ["header", "payload", "trace"];
const TRACE_IDS: [&str; 2] = ["trace_id", "span_id"];
const BOOLEAN_FIELDS: [&str; 2] = ["requires_ack", "redelivered"];
const STRING_FIELDS: [&str; 15] = [
    "message_id",
    "session_id",
    "correlation_id",
    "timestamp",
    "sender",
    "recipient",
    "user",
    "user_issuer",
    "action",
    "version",
    "priority",
    "status",
    "callback_endpoint",
    "content_type",
    "payload_encoding",
];
/// Unknown fields beyond this count, or with names longer than this, go into the one `envelope-extra` header.
const MAX_FIELD_HEADERS: usize = 64;

/// A message in header form: the document's fields as headers, and its payload as the body.
pub struct DocumentParts {
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl DocumentParts {
    /// Merges the fields into `headers`, which are those that the document arrived with, and returns the new body.
    pub fn merge_into(self, headers: &mut HeaderMap) -> Bytes {
        headers.remove(CONTENT_TYPE);
        headers.insert(CONTENT_LENGTH, self.body.len().into());
        // If both name the same trace, keep the HTTP header, which also has the caller's sampling decision.
        let parent = |headers: &HeaderMap| {
            headers.get(names::TRACEPARENT).and_then(TraceContext::parse).map(|t| t.trace_id)
        };
        let same_trace = parent(headers) == parent(&self.headers);
        for (name, value) in
            self.headers.iter().filter(|(name, _)| !same_trace || *name != names::TRACEPARENT)
        {
            headers.insert(name, value.clone());
        }
        self.body
    }
}

/// Whether `body` is JSON with one of `fields` under `header`, which marks it as a document.
pub fn has_header_field(body: &[u8], fields: &[&str]) -> bool {
    #[derive(serde::Deserialize)]
    struct HeaderKeys {
        header: std::collections::HashMap<String, serde::de::IgnoredAny>,
    }
    let body = json::without_bom(body);
    // Serde would also read an array as a struct, member by member.
    body.trim_ascii_start().starts_with(b"{")
        && serde_json::from_slice::<HeaderKeys>(body)
            .is_ok_and(|outline| fields.iter().any(|field| outline.header.contains_key(*field)))
}

pub fn parse(document: &Bytes, max_depth: usize) -> Result<DocumentParts> {
    if json::is_deeper_than(max_depth, document) {
        let cause = format!("the envelope nests deeper than {max_depth} levels");
        return Err(Code::TooLarge.because(cause).key("limits.json_depth"));
    }
    let top = RawObject::parse(json::without_bom(document))
        .map_err(|cause| invalid_envelope(format!("the envelope is not valid: {cause}")))?;
    let section = |name: &str| {
        let members = top.get(name).map(RawObject::from_raw).transpose();
        members.map_err(|cause| invalid_envelope(format!("`{name}` is not valid: {cause}")))
    };
    let mut extra = unknown_members(&top, &SECTIONS)?;
    let header = section("header")?.ok_or_else(|| invalid_envelope("the envelope has no `header` object"))?;

    let mut headers = HeaderMap::with_capacity(12);
    let mut nest = |name: &str, members: ObjectWriter| {
        if !members.is_empty() {
            extra.raw(name, &members.finish());
        }
    };
    nest("header", read_header(&header, &mut headers)?);
    if let Some(trace) = section("trace")? {
        read_trace(&trace, &mut headers)?;
        nest("trace", unknown_members(&trace, &TRACE_IDS)?);
    }
    if !extra.is_empty() {
        headers.insert(names::EXTRA, HeaderText::new(&String::from_utf8_lossy(&extra.finish())).into());
    }

    let content_type = header.get("content_type").and_then(json::string).unwrap_or(payload::JSON.into());
    let is_base64 = match header.get("payload_encoding").and_then(json::string) {
        Some(encoding) if encoding.eq_ignore_ascii_case(payload::BASE64) => true,
        Some(other) => {
            return Err(invalid_envelope(format!(
                "`payload_encoding` must be base64, not {}",
                quoted(&other)
            )));
        }
        None => false,
    };
    let Some(payload) = top.get("payload") else { return Ok(DocumentParts { headers, body: Bytes::new() }) };
    let kind = HeaderValue::from_str(&content_type)
        .map_err(|_| invalid_envelope("`content_type` is not a media type"))?;
    headers.insert(CONTENT_TYPE, kind);
    Ok(DocumentParts { headers, body: payload::to_body(document, payload, &content_type, is_base64)? })
}

/// Inserts a header for each field, and returns the fields that cannot be a header.
fn read_header(header: &RawObject, headers: &mut HeaderMap) -> Result<ObjectWriter> {
    let mut extra = ObjectWriter::with_capacity(0);
    // After a smaller one is used up, `bytes` would allocate for each further field.
    let mut buffer = BytesMut::with_capacity(1024);
    for (key, value) in &header.0 {
        let text = if is_known_field(key) {
            if json::is_null(value) {
                continue;
            }
            Some(known_field_value(key, value)?)
        } else {
            refuse_lookalike(key, is_known_field)?;
            json::string(value).filter(|_| fits_a_header(key) && headers.len() < MAX_FIELD_HEADERS)
        };
        match (text, header_name(key)) {
            _ if key == "content_type" || key == "payload_encoding" => {}
            (Some(text), Some(name)) => {
                drop(headers.insert(name, HeaderText::new_in(&mut buffer, &text).into()))
            }
            _ => extra.raw(key, value.get().as_bytes()),
        }
    }
    Ok(extra)
}

fn known_field_value<'a>(key: &str, value: &'a RawValue) -> Result<std::borrow::Cow<'a, str>> {
    let raw = value.get();
    let is_number = raw.starts_with(|c: char| c.is_ascii_digit());
    // Accept a float: in many languages, seconds times 1000 is one.
    if let ("timeout_ms", true, Ok(millis)) = (key, is_number, raw.parse::<f64>()) {
        return Ok((millis.ceil() as u64).to_string().into());
    }
    let (is_literal, expected) = match key {
        _ if BOOLEAN_FIELDS.contains(&key) => (matches!(raw, "true" | "false"), "true or false"),
        "timeout_ms" => (false, "a number of milliseconds"),
        "version" | "timestamp" => (is_number, "a string"),
        _ => (false, "a string"),
    };
    let text = json::string(value).or(is_literal.then_some(raw.into()));
    text.ok_or_else(|| invalid_envelope(format!("`header.{key}` must be {expected}")))
}

fn read_trace(trace: &RawObject, headers: &mut HeaderMap) -> Result<()> {
    let id = |key: &str| {
        let text = trace.get(key).map(|id| {
            json::string(id).ok_or_else(|| invalid_envelope(format!("`trace.{key}` must be a string")))
        });
        text.transpose().map(|id| id.filter(|id| !id.is_empty()))
    };
    let (trace_id, span_id) = (id("trace_id")?, id("span_id")?);
    if let Some(trace_id) = &trace_id {
        headers.insert(names::TRACEPARENT, TraceContext::from_ids(trace_id, span_id.as_deref()).header());
    }
    if let Some(id) = trace_id.filter(|id| parse_w3c_id::<16>(id.as_bytes()).is_none()) {
        headers.insert(names::TRACE_ID, HeaderText::new(&id).into());
    }
    if let Some(id) = span_id.filter(|id| parse_w3c_id::<8>(id.as_bytes()).is_none()) {
        headers.insert(names::SPAN_ID, HeaderText::new(&id).into());
    }
    Ok(())
}

fn unknown_members(object: &RawObject, known: &[&str]) -> Result<ObjectWriter> {
    let mut unknown = ObjectWriter::with_capacity(0);
    for (key, value) in object.0.iter().filter(|(key, _)| !known.contains(&&**key)) {
        refuse_lookalike(key, |key| known.contains(&key))?;
        unknown.raw(key, value.get().as_bytes());
    }
    Ok(unknown)
}

/// An agent whose JSON reader ignores letter case would take `Sender` for `sender`.
fn refuse_lookalike(key: &str, is_known: impl Fn(&str) -> bool) -> Result<()> {
    if key.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
        return Ok(());
    }
    match json::fold_case(key) {
        folded if is_known(&folded) => {
            Err(invalid_envelope(format!("the key {} must be spelled `{folded}`", quoted(key))))
        }
        _ => Ok(()),
    }
}

fn is_known_field(key: &str) -> bool {
    STRING_FIELDS.contains(&key) || BOOLEAN_FIELDS.contains(&key) || key == "timeout_ms"
}

fn header_name(key: &str) -> Option<HeaderName> {
    let mut name = [0; names::PREFIX.len() + MAX_FIELD_HEADERS];
    let name = name.get_mut(..names::PREFIX.len() + key.len())?;
    let (prefix, field) = name.split_at_mut(names::PREFIX.len());
    prefix.copy_from_slice(names::PREFIX.as_bytes());
    field.iter_mut().zip(key.bytes()).for_each(|(to, byte)| *to = if byte == b'_' { b'-' } else { byte });
    names::parse(name).ok()
}

fn fits_a_header(key: &str) -> bool {
    (1..=MAX_FIELD_HEADERS).contains(&key.len())
        && key.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'_')
        && key != "extra"
        && !TRACE_IDS.contains(&key)
}

/// Moves the envelope out of `headers` into a document around `body`, and updates the remaining headers to describe
/// that document.
pub fn wrap(headers: &mut HeaderMap, body: &[u8]) -> Bytes {
    let document = write(headers, body);
    let mut others = HeaderMap::with_capacity(12);
    for (name, value) in headers.iter().filter(|(name, _)| !name.as_str().starts_with(names::PREFIX)) {
        others.append(name, value.clone());
    }
    *headers = others;
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(payload::JSON));
    headers.insert(CONTENT_LENGTH, document.len().into());
    document
}

pub fn write(headers: &HeaderMap, body: &[u8]) -> Bytes {
    let extra = headers.get(names::EXTRA).map(text::decode);
    let extra = extra.as_ref().and_then(|extra| RawObject::parse(extra.as_bytes()).ok()).unwrap_or_default();
    let nested =
        |name| extra.get(name).and_then(|members| RawObject::from_raw(members).ok()).unwrap_or_default();
    let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let payload = PayloadForm::classify(content_type, body);

    let mut header = ObjectWriter::with_capacity(512);
    let mut last = None;
    for (name, value) in headers {
        // As in a request, a header spelled with `_` is not a field. If a header is repeated, its first value
        // counts.
        let field =
            name.as_str().strip_prefix(names::PREFIX).filter(|field| !field.as_bytes().contains(&b'_'));
        let Some(field) = field.filter(|_| last.replace(name) != Some(name)) else { continue };
        match field {
            "extra" | "trace-id" | "span-id" | "content-type" | "payload-encoding" => {}
            "requires-ack" | "redelivered" => {
                header.field(field, if text::decode(value) == "true" { b"true" } else { b"false" })
            }
            "timeout-ms" => {
                header.field(field, text::decode(value).parse().unwrap_or(0u64).to_string().as_bytes())
            }
            _ => header.text_field(field, value),
        }
    }
    if !headers.contains_key(names::REQUIRES_ACK) {
        header.raw("requires_ack", b"false");
    }
    payload.write_type_fields(content_type, &mut header);
    let is_written = |key: &str| {
        let has_own = |name| headers.contains_key(&name) && field_name(&name) == key;
        key != "extra" && !TRACE_IDS.contains(&key) && header_name(key).is_some_and(has_own)
    };
    write_unknown(&nested("header"), &mut header, |key| {
        is_known_field(&json::fold_case(key)) || is_written(key)
    });

    let mut trace = ObjectWriter::with_capacity(96);
    let context = headers.get(names::TRACEPARENT).filter(|context| TraceContext::parse(context).is_some());
    let mut w3c = context
        .and_then(|context| str::from_utf8(context.as_bytes().get(3..52)?).ok())
        .into_iter()
        .flat_map(|ids| ids.split('-'));
    for (key, name) in TRACE_IDS.into_iter().zip([names::TRACE_ID, names::SPAN_ID]) {
        if let Some(id) = headers.get(name).map(text::decode).or(w3c.next().map(Into::into)) {
            trace.string(key, &id);
        }
    }
    write_unknown(&nested("trace"), &mut trace, |key| TRACE_IDS.contains(&&*json::fold_case(key)));

    let header = header.finish();
    let mut document = ObjectWriter::with_capacity(header.len() + body.len() + 256);
    document.raw("header", &header);
    payload.write(&mut document);
    document.raw("trace", &trace.finish());
    write_unknown(&extra, &mut document, |key| SECTIONS.contains(&&*json::fold_case(key)));
    document.finish().into()
}

/// A caller can set `envelope-extra` itself, so a member of it must never override a real field.
fn write_unknown(members: &RawObject, to: &mut ObjectWriter, is_taken: impl Fn(&str) -> bool) {
    for (key, value) in members.0.iter().filter(|(key, _)| !is_taken(key)) {
        to.raw(key, value.get().as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn there_and_back(document: &str) -> String {
        let parts = parse(&Bytes::from(document.to_owned()), 128).unwrap();
        String::from_utf8(write(&parts.headers, &parts.body).into()).unwrap()
    }

    #[test]
    fn the_payload_keeps_its_bytes() {
        let payload = r#"{"z": 123456789012345678901234567890, "a": "\u00e9", "n": 1.10}"#;
        assert!(there_and_back(&format!(r#"{{"header": {{}}, "payload": {payload}}}"#)).contains(payload));
    }

    #[test]
    fn no_headers_name_needs_escaping_in_a_document() {
        for name in (0..0x20).chain(*b"\"\\").map(|byte| [b'a', byte]) {
            assert!(http::HeaderName::from_lowercase(&name).is_err());
            assert!(http::HeaderName::from_bytes(&name).is_err());
        }
    }

    #[test]
    fn extra_cannot_forge_a_field() {
        let mut headers = HeaderMap::new();
        headers.insert(names::SENDER, HeaderValue::from_static("agent://a/v1"));
        headers.insert(
            names::EXTRA,
            HeaderValue::from_static(r#"{"header":{"Sender":"x","action":"x"},"Payload":1}"#),
        );
        let document: Value = serde_json::from_slice(&write(&headers, b"")).unwrap();
        let header = json!({"sender": "agent://a/v1", "requires_ack": false});
        assert_eq!(document, json!({"header": header, "payload": null, "trace": {}}));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn unknown_members_and_odd_ids_are_kept(key in "x[a-zA-Z_é -]{0,4}", text in "(?s).{1,12}", number: i64) {
            let document = json!({
                "header": {"message_id": text, "requires_ack": true, "timeout_ms": 5, &key: text, "n": [number], "extra": text},
                "payload": {"n": number},
                "trace": {"trace_id": text, "span_id": text, &key: number},
                &key: {"deep": text},
            });
            prop_assert_eq!(serde_json::from_str::<Value>(&there_and_back(&document.to_string()))?, document);
        }

        #[test]
        fn any_body_survives_a_document(
            body in prop_oneof![any::<Vec<u8>>(), ".{1,9}".prop_map(String::into_bytes)],
            kind in "application/json|text/plain|image/png",
        ) {
            prop_assume!(body.trim_ascii() == body);
            let headers = HeaderMap::from_iter([(CONTENT_TYPE, kind.parse()?)]);
            prop_assert_eq!(parse(&write(&headers, &body), 128)?.body, body);
        }

        #[test]
        fn damaged_documents_are_read_or_refused(at in 0usize..70, byte: u8) {
            let mut document = br#"{"header":{"action":"a","priority":"low"},"payload":[1],"trace":{"trace_id":"t"}}"#.to_vec();
            document[at] = byte;
            match parse(&document.into(), 128) {
                Ok(parts) => prop_assert!(serde_json::from_slice::<Value>(&write(&parts.headers, &parts.body)).is_ok()),
                Err(error) => prop_assert_eq!(error.code, Code::InvalidEnvelope),
            }
        }
    }
}
