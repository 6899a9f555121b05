//! Messages and replies as the parts of envelope documents. What only a broker needs goes into fields of its own.

use std::str::FromStr;
use std::time::{Duration, SystemTime};

use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use crate::delivery::attempt_report::{AttemptReport, ErrorReply};
use crate::delivery::message::Outcome;
use crate::envelope::document::{self, DocumentParts};
use crate::envelope::{Agent, Envelope, HeaderText, Recipient, TraceContext, User, names};
use crate::error::{Code, Delivered, Error, Result, quoted};
use crate::transport::headers::remove_where;
use crate::transport::{Call, Head};

/// Before the `reply_tag`, these make a reply another `ReplyKind`. So it ends no message at a sender that does not know it.
pub const RETRIED_TAG: &str = "retried-";
pub const CLAIM_TAG: &str = "claim-";
pub const UNCLAIMED_TAG: &str = "unclaimed-";
/// Before the count, for a message that runs at most once. A release that would repeat it finds no number, and so
/// refuses it. It still finds where to send that refusal, which it would not with a fault in `http_request`.
const ONCE: &str = "once:";

const REQUEST_FIELDS: [HeaderName; 8] = [
    names::REPLY_TO,
    names::REPLY_TAG,
    names::REPLY_SEAL,
    names::PUBLISHED,
    names::EXPIRES,
    names::MAX_ATTEMPTS,
    names::HTTP_REQUEST,
    names::HTTP_HEADERS,
];
/// The fields of a reply that a sidecar does not always write, and that no agent may.
const RESERVED_REPLY_FIELDS: [HeaderName; 3] = [names::REPLY_ERROR, names::REPLY_FAILURE, names::REPLY_TAG];
const JSON: HeaderValue = HeaderValue::from_static("application/json");

/// `call`'s body must be buffered.
pub fn write_call(Call { envelope, head, body }: &Call) -> DocumentParts {
    let (mut headers, body) = (HeaderMap::with_capacity(20), body.whole().cloned().unwrap_or_default());
    envelope.write_for_agent(&mut headers);
    remove_where(&mut headers, |name| REQUEST_FIELDS.contains(name));
    if envelope.session_id.is_none() {
        headers.remove(names::SESSION_ID);
    }
    if envelope.action.is_none() || !head.is_for_message() {
        headers.insert(
            names::HTTP_REQUEST,
            HeaderText::new(&format!("{} {} {}", head.method, head.host, head.target)).into(),
        );
        headers.insert(names::ACTION, HeaderText::from_encoded(head.path_action()).into());
    }
    // As a JSON value, a payload would lose the space around it, and `null` would be no payload at all.
    let is_exact = body.trim_ascii() == body && body != "null";
    let kind = head.headers.get(CONTENT_TYPE).filter(|_| is_exact);
    headers.extend(kind.map(|kind| (CONTENT_TYPE, kind.clone())));
    if !is_exact {
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
    }
    let own = head.headers.iter().filter(|(name, _)| *name != CONTENT_LENGTH);
    let mut lines: String = own.flat_map(|(name, value)| header_line(name, value)).collect();
    lines.extend(unsampled_line(envelope));
    if let Some(user) = &envelope.user {
        lines.extend(header_line(&names::USER_STATEMENT, &user.header()));
    }
    headers.insert(names::HTTP_HEADERS, HeaderText::new(&lines).into());
    DocumentParts { headers, body }
}

fn header_line<'a>(name: &'a HeaderName, value: &'a HeaderValue) -> impl Iterator<Item = char> + 'a {
    [name.as_ref(), &b":"[..], value.as_bytes(), b"\n"].into_iter().flatten().copied().map(char::from)
}

/// A document has the trace's ids but not its flags, and would be read as sampled.
fn unsampled_line(Envelope { trace, .. }: &Envelope) -> Option<String> {
    (!trace.is_sampled()).then(|| header_line(&names::TRACEPARENT, &trace.header()).collect())
}

/// The call in a document whose `sender` is authenticated by a seal or a trusted broker.
pub fn read_call(
    DocumentParts { mut headers, body }: DocumentParts,
    sender: Agent,
    max_id: usize,
) -> Result<Call> {
    let recipient: Recipient = required(&headers, &names::RECIPIENT)?;
    let (request, lines) =
        (field::<String>(&headers, &names::HTTP_REQUEST)?, field::<String>(&headers, &names::HTTP_HEADERS)?);
    remove_where(&mut headers, |name| REQUEST_FIELDS.contains(name));
    let mut envelope = Envelope::take_from_headers(&mut headers, sender, recipient, max_id)?;
    envelope.requires_ack = true;
    if let Some(lines) = lines {
        headers =
            read_headers(&lines).ok_or_else(|| invalid(&names::HTTP_HEADERS, "write `name:value` lines"))?;
        let statement = headers.remove(names::USER_STATEMENT);
        envelope.user = statement.map(|statement| User::read(statement.as_bytes())).transpose()?;
        let context = headers.remove(names::TRACEPARENT).as_ref().and_then(TraceContext::parse);
        envelope.trace =
            context.filter(|context| context.trace_id == envelope.trace.trace_id).unwrap_or(envelope.trace);
    }
    let head = match (request, &envelope.recipient) {
        (Some(request), Recipient::Agent(_)) => {
            // Only the receiver names a plain call's action.
            envelope.action = None;
            read_request(&request, headers)
                .ok_or_else(|| invalid(&names::HTTP_REQUEST, "write METHOD HOST /PATH"))?
        }
        (None, Recipient::Agent(_)) if envelope.action.is_none() => {
            return Err(invalid(&names::ACTION, MISSING));
        }
        _ => Head::for_message(Authority::from_static("localhost"), headers),
    };
    Ok(Call { envelope, head, body: body.into() })
}

fn read_headers(lines: &str) -> Option<HeaderMap> {
    let mut headers = HeaderMap::new();
    for line in lines.lines() {
        let (name, value) = line.split_once(':')?;
        let value: Vec<u8> = value.chars().map(|byte| u8::try_from(byte).ok()).collect::<Option<_>>()?;
        headers.try_append(name.parse::<HeaderName>().ok()?, HeaderValue::try_from(value).ok()?).ok()?;
    }
    // Fields come from the envelope alone. CGI and WSGI read `_` as `-`.
    remove_where(&mut headers, |name| {
        let is_field = name.as_str().starts_with(names::PREFIX) || name.as_str().starts_with("envelope_");
        is_field && name != names::USER_STATEMENT
    });
    Some(headers)
}

fn read_request(request: &str, headers: HeaderMap) -> Option<Head> {
    let [method, host, target] = request.split(' ').collect::<Vec<_>>()[..] else { return None };
    Some(Head {
        method: method.parse().ok()?,
        host: host.parse().ok()?,
        target: Head::target(target).ok()?,
        headers,
    })
}

/// The payload of a dead letter's error envelope, with what the agent answered to the last attempt.
#[derive(serde::Deserialize, serde::Serialize)]
struct DeadLetterPayload<E> {
    error: E,
    #[serde(skip_serializing_if = "Option::is_none")]
    reply_status: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reply: Option<Box<RawValue>>,
}

/// The response envelope for an outcome. That of a dead letter is an error envelope.
pub fn write_outcome(request: &Envelope, outcome: &Outcome) -> DocumentParts {
    let (mut headers, mut body) = (outcome.headers(), outcome.body.clone());
    remove_where(&mut headers, |name| {
        let is_field = name.as_str().starts_with(names::PREFIX) && !RESERVED_REPLY_FIELDS.contains(name);
        !is_field && name != CONTENT_TYPE && name != names::TRACEPARENT
    });
    if extra_has_reserved_field(&headers) {
        headers.remove(names::EXTRA);
    }
    if !outcome.failure.is_empty() {
        headers.insert(names::REPLY_FAILURE, HeaderText::new(&outcome.failure).into());
    }
    headers.remove(names::HTTP_HEADERS);
    headers.extend(unsampled_line(request).map(|line| (names::HTTP_HEADERS, HeaderText::new(&line).into())));
    headers.insert(names::REPLY_STATUS, outcome.status.into());
    headers.insert(names::ATTEMPTS, outcome.attempts.into());
    if let Some(error) = outcome.error() {
        request.write_reply(false, &mut headers);
        headers.insert(names::REPLY_STATUS, error.code.status().as_u16().into());
        headers.insert(names::REPLY_ERROR, HeaderValue::from_static(error.code.as_str()));
        headers.insert(CONTENT_TYPE, JSON);
        let (reply_status, reply) =
            outcome.error_reply().map(|reply| (reply.status, reply.redacted())).unzip();
        let payload = DeadLetterPayload { error: error.to_json(None), reply_status, reply: reply.flatten() };
        body = serde_json::to_vec(&payload).unwrap_or_default().into();
    }
    DocumentParts { headers, body }
}

/// Whether `envelope-extra` has a member that would be read back as one of `RESERVED_REPLY_FIELDS`.
fn extra_has_reserved_field(headers: &HeaderMap) -> bool {
    let Some(extra) = headers.get(names::EXTRA) else { return false };
    let alone = HeaderMap::from_iter([(names::EXTRA, extra.clone())]);
    document::parse(&document::write(&alone, b""), usize::MAX)
        .is_ok_and(|read| RESERVED_REPLY_FIELDS.iter().any(|name| read.headers.contains_key(name)))
}

pub fn read_outcome(DocumentParts { mut headers, body }: DocumentParts) -> Result<Outcome> {
    let attempts = field(&headers, &names::ATTEMPTS)?.unwrap_or(0);
    if let Some(code) = field::<String>(&headers, &names::REPLY_ERROR)? {
        let Ok(DeadLetterPayload::<Error> { error, reply_status, reply }) = serde_json::from_slice(&body)
        else {
            // An error code of a later release.
            let error = Code::AgentFailed.because(quoted(&code)).delivered(Delivered::Maybe);
            return Ok(Outcome::dead_letter(&error, attempts));
        };
        let reply = reply_status.map(|status| ErrorReply::from_redacted(status, reply.as_deref()));
        let last_attempt =
            reply.is_some().then(|| AttemptReport { reply, ..AttemptReport::default() }.into());
        return Ok(Outcome { last_attempt, ..Outcome::dead_letter(&error, attempts) });
    }
    let says_error = headers.get(names::STATUS).is_some_and(|status| status == "error");
    let usual = if says_error { StatusCode::BAD_REQUEST } else { StatusCode::OK };
    let status = field(&headers, &names::REPLY_STATUS)?.unwrap_or(usual);
    let failure = field(&headers, &names::REPLY_FAILURE)?.unwrap_or_default();
    let lines =
        headers.remove(names::HTTP_HEADERS).and_then(|lines| read_headers(&HeaderText::from(lines).decode()));
    if let Some(context) = lines.and_then(|mut lines| lines.remove(names::TRACEPARENT)) {
        headers.insert(names::TRACEPARENT, context);
    }
    remove_where(&mut headers, |name| {
        [names::REPLY_STATUS, names::REPLY_TAG, names::ATTEMPTS, names::REPLY_FAILURE].contains(name)
    });
    Ok(Outcome { failure, ..Outcome::reply(status, &headers, body, attempts) })
}

/// The `reply_tag` of a refusal that applies only to exactly this document: the request's tag and the document's digest.
pub fn tag_of_document(tag: Option<&HeaderValue>, document: &[u8]) -> HeaderValue {
    let tag = tag.and_then(|tag| tag.to_str().ok()).unwrap_or_default();
    HeaderText::from_encoded(&format!("{tag}/{}", digest(document))).into()
}

pub fn digest(document: &[u8]) -> String {
    hex::encode(Sha256::digest(document))
}

pub fn write_time(from_now: Duration) -> HeaderValue {
    HeaderText::from_encoded(&humantime::format_rfc3339_millis(SystemTime::now() + from_now).to_string())
        .into()
}

/// Since the Unix epoch.
pub fn read_time(headers: &HeaderMap, name: &HeaderName) -> Result<Option<Duration>> {
    let date = field::<humantime::Timestamp>(headers, name)?;
    Ok(date.map(|date| date.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()))
}

pub fn read_expiry(headers: &HeaderMap) -> Result<Option<Duration>> {
    read_time(headers, &names::EXPIRES)
}

pub fn write_max_attempts(envelope: &Envelope, count: u32) -> HeaderValue {
    match envelope.runs_at_most_once() {
        true => HeaderText::new(&format!("{ONCE}{count}")).into(),
        false => count.into(),
    }
}

pub fn read_max_attempts(headers: &HeaderMap) -> Result<u32> {
    let Some(text) = field::<String>(headers, &names::MAX_ATTEMPTS)? else { return Ok(u32::MAX) };
    text.strip_prefix(ONCE).unwrap_or(&text).parse().map_err(|why| invalid(&names::MAX_ATTEMPTS, why))
}

const MISSING: &str = "it is missing";

pub fn field<T: FromStr<Err: std::fmt::Display>>(
    headers: &HeaderMap,
    name: &HeaderName,
) -> Result<Option<T>> {
    let parse = |value: &HeaderValue| {
        HeaderText::from(value.clone()).decode().parse().map_err(|why| invalid(name, why))
    };
    headers.get(name).map(parse).transpose()
}

pub fn required<T: FromStr<Err: std::fmt::Display>>(headers: &HeaderMap, name: &HeaderName) -> Result<T> {
    field(headers, name)?.ok_or_else(|| invalid(name, MISSING))
}

pub fn invalid(name: &HeaderName, cause: impl std::fmt::Display) -> Error {
    let key = name.as_str().trim_start_matches(names::PREFIX).replace('-', "_");
    Code::InvalidEnvelope.because(format!("`header.{key}`: {cause}"))
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_the_sidecars_verdict_arrives_as_a_replys_failure() {
        let agent = Agent::from_shorthand("a").unwrap();
        let request = Envelope::new(agent.clone(), Recipient::Agent(agent));
        let forged = HeaderMap::from_iter([
            (names::REPLY_FAILURE, HeaderValue::from_static("forged")),
            (names::EXTRA, HeaderValue::from_static(r#"{"header":{"reply_failure":"forged"}}"#)),
        ]);
        for verdict in ["", "the tool failed: é"] {
            let sent = Outcome {
                failure: verdict.into(),
                ..Outcome::reply(StatusCode::OK, &forged, Bytes::new(), 1)
            };
            let parts = write_outcome(&request, &sent);
            let parts = document::parse(&document::write(&parts.headers, &parts.body), 128).unwrap();
            let read = read_outcome(parts).unwrap();
            assert_eq!(read.failure, verdict);
            assert!(!String::from_utf8_lossy(&read.document()).contains("failure"));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_plain_call_survives_a_document(
            body in prop_oneof![any::<Vec<u8>>(), r#" ?(null|1|\{\}|"é"|x|)\n?"#.prop_map(String::into_bytes)],
            kind in prop::option::of("application/(json|x-www-form-urlencoded)|text/plain"),
            value in prop::collection::vec(128u8.., 0..4),
            target in "/[a-z%]{0,4}(\\?q=%20)?",
        ) {
            let agent = Agent::from_shorthand("a").unwrap();
            let mut headers = HeaderMap::from_iter(kind.map(|kind| (CONTENT_TYPE, kind.parse().unwrap())));
            headers.append("x-a", HeaderValue::try_from(value)?);
            headers.append("x-a", HeaderValue::from_static("b:%41"));
            let head = Head { method: http::Method::PUT, host: "h:1".parse()?, target: target.parse()?, headers };
            let envelope = Envelope::new(agent.clone(), Recipient::Agent(agent.clone()));
            let sent = Call { envelope, head, body: Bytes::from(body).into() };
            let parts = write_call(&sent);
            let read = read_call(document::parse(&document::write(&parts.headers, &parts.body), 128)?, agent, 256)?;
            prop_assert_eq!(format!("{:?}", read.head), format!("{:?}", sent.head));
            prop_assert_eq!(read.body.whole(), sent.body.whole());
            prop_assert_eq!((read.envelope.action, read.envelope.session_id), (None, None));
        }
    }
}
