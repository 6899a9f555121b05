//! Messages and outcomes as they are stored and sent, in Protocol Buffers. A field's tag is part of the
//! store's format and of the protocol between sidecars: never change or reuse one.

use std::borrow::Cow;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use prost::Message as _;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::attempt_report::{AttemptReport, ErrorReply};
use crate::config::Config;
use crate::envelope::{Agent, Envelope, HeaderText, Recipient, document, names};
use crate::error::{Code, Delivered, Error, Result};
use crate::payload;
use crate::protocol::outcome::{self, ReplyFailure};
use crate::telemetry::redact_text;
use crate::transport::{Call, Head};

pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

/// A call in the form in which it is stored, and sent in a batch.
#[derive(Clone, prost::Message)]
pub struct StoredMessage {
    #[prost(string, tag = 1)]
    method: String,
    #[prost(string, tag = 2)]
    host: String,
    #[prost(string, tag = 3)]
    target: String,
    /// The request's headers and the envelope's, as `name:value` lines.
    #[prost(bytes = "bytes", tag = 4)]
    headers: Bytes,
    #[prost(bytes = "bytes", tag = 5)]
    body: Bytes,
    #[prost(string, tag = 6)]
    sender: String,
    #[prost(string, tag = 7)]
    recipient: String,
    /// The longest that one attempt may take; 0 for no limit of its own.
    #[prost(uint64, tag = 8)]
    pub timeout_ms: u64,
    /// For a callback, the path on the agent or the URL that it is posted to as it is.
    #[prost(string, tag = 9)]
    pub post_to: String,
    /// It came from a broker. Its sender is authenticated, but it has yet to pass the inbound rules.
    #[prost(bool, tag = 10)]
    pub needs_admission: bool,
    #[prost(bool, tag = 11)]
    pub is_callback: bool,
    /// In place of `method`, for a message that runs at most once. A release that would repeat it finds no method, and
    /// so refuses it.
    #[prost(string, optional, tag = 12)]
    method_if_once: Option<String>,
}

impl StoredMessage {
    /// `call`'s body must be buffered.
    pub fn from_call(call: &Call) -> Self {
        let (Call { envelope, head, body }, mut fields) = (call, HeaderMap::new());
        envelope.write_for_peer(&mut fields);
        let timeout = fields.remove(names::TIMEOUT_MS).and_then(|ms| ms.to_str().ok()?.parse::<u64>().ok());
        let is_once = envelope.runs_at_most_once();
        Self {
            method: if is_once { String::new() } else { head.method.to_string() },
            method_if_once: is_once.then(|| head.method.to_string()),
            host: head.host.to_string(),
            target: head.target.to_string(),
            // Admission may have put a field of the envelope among the headers.
            headers: encode_headers(
                head.headers.iter().filter(|(name, _)| !fields.contains_key(*name)).chain(&fields),
            ),
            body: body.whole().cloned().unwrap_or_default(),
            sender: envelope.sender.to_string(),
            recipient: envelope.recipient.to_string(),
            timeout_ms: timeout.map_or(0, |ms| ms.max(1)),
            post_to: String::new(),
            needs_admission: false,
            is_callback: false,
        }
    }

    /// Packs the payload if the route asks for that. This is done only once, so every resend has the same bytes.
    pub fn for_outbox(config: &Config, call: &Call) -> Self {
        let is_named_here = call.envelope.action.is_some() && !call.head.is_for_message();
        let is_packed = payload::hop::is_enabled(config, call);
        if !is_named_here && !is_packed {
            return Self::from_call(call);
        }
        let (mut envelope, mut head) = (call.envelope.clone(), call.head.clone());
        // A plain call's action name is for this sidecar's routes. The receiver derives its own.
        envelope.action.take_if(|_| is_named_here);
        let whole = call.body.whole().cloned().unwrap_or_default();
        let packed = is_packed.then(|| payload::hop::pack(&config.limits, &mut head.headers, &whole));
        Self::from_call(&Call { envelope, head, body: packed.flatten().unwrap_or(whole).into() })
    }

    /// Whether it was sent by a sidecar, or taken from a broker, with no caller that could ask for its reply.
    pub fn has_no_caller(&self) -> bool {
        self.is_callback || self.needs_admission || !self.post_to.is_empty()
    }

    pub fn read(stored: Bytes) -> Result<Self> {
        Self::decode(stored).map_err(unreadable)
    }

    /// Decodes a message that this sidecar has stored itself, and so need not be checked.
    pub fn read_call(stored: Bytes) -> Result<Call> {
        Self::read(stored)?.into_call(None, usize::MAX)
    }

    /// For a message from a peer, the `authenticated` sender replaces the one that it names.
    pub fn into_call(self, authenticated: Option<&Agent>, max_id: usize) -> Result<Call> {
        let sender = authenticated.cloned().map_or_else(|| self.sender.parse(), Ok).map_err(unreadable)?;
        let mut headers = decode_headers(&self.headers)?;
        let envelope = Envelope::take_from_peer(
            &mut headers,
            sender,
            self.recipient.parse().map_err(unreadable)?,
            max_id,
        )?;
        let head = Head {
            method: self.method_if_once.unwrap_or(self.method).parse().map_err(unreadable)?,
            host: self.host.parse().map_err(unreadable)?,
            target: Head::target(&self.target).map_err(unreadable)?,
            headers,
        };
        Ok(Call { envelope, head, body: self.body.into() })
    }
}

/// A call's action: the one in its envelope, or else the one that its path gives.
pub fn action_of(call: &Call) -> Cow<'_, str> {
    call.envelope.action.as_ref().map_or(call.head.path_action().into(), HeaderText::decode)
}

/// A message's identity for de-duplication, and a digest of the content that its repeats must share.
#[derive(Clone)]
pub struct MessageKey {
    pub id: String,
    pub sender: String,
    pub recipient: String,
    pub action: String,
    pub digest: [u8; 16],
}

impl MessageKey {
    pub fn from_call(call: &Call) -> Self {
        let Call { envelope, head, body } = call;
        let parts = [
            head.method.as_str().as_bytes(),
            head.target.as_str().as_bytes(),
            body.whole().map_or(&[], |body| body),
        ];
        // An agent may send the same message for two users, and the second must not get the first one's reply.
        let user = envelope.user.as_ref().map(|user| user.id().as_bytes());
        let hash = (user.into_iter().chain(parts))
            .fold(Sha256::new(), |hash, part| hash.chain_update(part).chain_update([0]))
            .finalize();
        Self {
            id: envelope.message_id.decode().into_owned(),
            sender: envelope.sender.name().to_owned(),
            recipient: envelope.recipient.to_string(),
            action: action_of(call).into_owned(),
            digest: std::array::from_fn(|i| hash[i]),
        }
    }

    /// The key in an inbox, where all versions of an agent count as one recipient.
    pub fn at_receiver(call: &Call) -> Self {
        let mut key = Self::from_call(call);
        if let Recipient::Agent(agent) = &call.envelope.recipient {
            key.recipient = agent.name().to_owned();
        }
        key
    }

    pub fn conflict(&self) -> Error {
        Code::IdConflict.because(format!(
            "the id {} was used for a message with other content",
            crate::error::quoted(&self.id)
        ))
    }
}

/// How a message ended. With neither a status nor an error, it was cancelled.
#[derive(Clone, prost::Message)]
pub struct Outcome {
    /// The HTTP status of the agent's reply.
    #[prost(uint32, tag = 1)]
    pub status: u32,
    /// The reply's response envelope and the headers that describe its body, as `name:value` lines.
    #[prost(bytes = "bytes", tag = 2)]
    pub(super) headers: Bytes,
    #[prost(bytes = "bytes", tag = 3)]
    pub body: Bytes,
    /// For a dead letter, the error as JSON.
    #[prost(string, tag = 4)]
    pub(super) error: String,
    #[prost(uint32, tag = 5)]
    pub attempts: u32,
    /// Whether the reply only promises a later one.
    #[prost(bool, tag = 6)]
    pub is_promise: bool,
    /// For a reply, a cancellation or an unclaimed message: no earlier attempt at this store may have reached the agent.
    #[prost(bool, tag = 7)]
    pub was_unseen: bool,
    /// Why a reply is not a success, as the recipient's sidecar classified it by its agent's protocol.
    #[prost(string, tag = 8)]
    pub failure: String,
    /// The reply's headers and body were delivered, and have since been dropped to make space.
    #[prost(bool, tag = 9)]
    pub is_dropped: bool,
    #[prost(message, optional, boxed, tag = 10)]
    pub last_attempt: Option<Box<AttemptReport>>,
}

impl Outcome {
    pub fn reply(status: StatusCode, headers: &HeaderMap, body: Bytes, attempts: u32) -> Self {
        let is_promise =
            status == StatusCode::ACCEPTED || status.is_success() && says_accepted(headers, &body);
        Self {
            status: status.as_u16().into(),
            headers: encode_headers(headers.iter().filter(|(name, _)| is_stored_reply_header(name))),
            body,
            attempts,
            is_promise,
            ..Self::default()
        }
    }

    /// The outcome for the agent's `response` to `request`.
    pub fn from_response(request: &Envelope, response: Response<Bytes>, attempts: u32) -> Self {
        let (mut head, body) = response.into_parts();
        request
            .write_reply(!head.status.is_client_error() && !head.status.is_server_error(), &mut head.headers);
        Self::reply(head.status, &head.headers, body, attempts)
    }

    pub fn dead_letter(error: &Error, attempts: u32) -> Self {
        Self { error: serde_json::to_string(error).unwrap_or_default(), attempts, ..Self::default() }
    }

    pub fn cancelled() -> Self {
        Self::default()
    }

    /// Of a message that runs at most once, at a store that does not run it. Another may have.
    pub fn unclaimed() -> Self {
        Self { was_unseen: true, ..Self::dead_letter(&super::interrupted(), 0) }
    }

    pub fn is_unclaimed(&self) -> bool {
        self.was_unseen && !self.error.is_empty()
    }

    pub fn read(stored: Bytes) -> Self {
        Self::decode(stored).unwrap_or_else(|error| Self::dead_letter(&unreadable(error), 0))
    }

    pub fn is_reply(&self) -> bool {
        self.status != 0
    }

    /// The kind of outcome, for a log line.
    pub fn label(&self) -> &'static str {
        match (self.is_reply(), self.error.is_empty()) {
            (true, _) => "reply",
            (false, false) => "dead letter",
            (false, true) => "cancelled",
        }
    }

    /// Why this reply is not a success. One that no sidecar has classified, such as a plain client's, is classified
    /// by its own status and body.
    pub fn failure(&self) -> Option<String> {
        if !self.failure.is_empty() {
            return Some(self.failure.clone());
        }
        let is_classified = self.last_attempt.as_ref().is_some_and(|attempt| attempt.is_success());
        if is_classified { None } else { self.classify().map(|failure| failure.to_string()) }
    }

    fn classify(&self) -> Option<ReplyFailure> {
        let (status, headers) = (StatusCode::from_u16(self.status as u16).ok()?, self.headers());
        let method =
            headers.get(names::ACTION).and_then(|action| action.as_bytes().strip_suffix(b"_response"));
        outcome::classify_stored(
            &outcome::StoredRequest { method, ..Default::default() },
            status,
            &headers,
            &self.body,
        )
    }

    /// Whether the agent is known not to have worked on the message, for a cancellation or a failure.
    pub fn has_left_no_work(&self) -> bool {
        self.was_unseen && (!self.failure.is_empty() || self.classify().is_none_or(ReplyFailure::is_refusal))
    }

    pub fn without_reply(self) -> Self {
        match self.is_reply() {
            true => Self {
                failure: self.failure().unwrap_or_default(),
                headers: Bytes::new(),
                body: Bytes::new(),
                is_dropped: true,
                ..self
            },
            false => self,
        }
    }

    /// The encoded outcome for a repeat of a finished message: the `stored` one, or an error if its reply was dropped.
    pub fn for_repeat(stored: Bytes) -> Bytes {
        let Self { is_dropped: true, status, attempts, .. } = Self::read(stored.clone()) else {
            return stored;
        };
        let cause = format!(
            "it has run before, with status {status}; that reply was delivered, and dropped for room"
        );
        let error = Code::StoreFull.because(cause).key("limits.store").delivered(Delivered::Maybe);
        Self::dead_letter(&error, attempts).encode_to_vec().into()
    }

    /// For a message whose reply nobody reads: a reply that is not a success makes it a dead letter.
    pub fn dead_letter_if_failed(self) -> Self {
        let Some(cause) = self.failure() else { return self };
        let error = Code::AgentFailed.because(cause).delivered(Delivered::Maybe);
        let reply = Some(ErrorReply::new(self.status, &self.body));
        let report = AttemptReport { reply, ..self.last_attempt.map(|report| *report).unwrap_or_default() };
        Self { last_attempt: Some(Box::new(report)), ..Self::dead_letter(&error, self.attempts) }
    }

    /// For a dead letter, what the agent answered to its last attempt.
    pub fn error_reply(&self) -> Option<&ErrorReply> {
        self.last_attempt.as_ref()?.reply.as_deref()
    }

    /// The last attempt as far as the outcome alone tells, which is all that a broker carries. A cancellation has none.
    pub fn infer_attempt(&self) -> Option<AttemptReport> {
        let code_of = |status: u32| match StatusCode::from_u16(status as u16) {
            Ok(status) if !status.is_success() => ReplyFailure::Status(status).code(),
            _ => ReplyFailure::Envelope.code(),
        };
        let (status, cause, reply) = match (self.error(), self.error_reply()) {
            (Some(error), None) => return Some(AttemptReport::from_error(&error)),
            (Some(error), Some(reply)) => {
                (reply.status, Some(error.detail.clone()), Some(reply.clone().into()))
            }
            (None, _) if self.is_reply() => (self.status, self.failure(), None),
            (None, _) => return None,
        };
        let code = if cause.is_some() { code_of(status) } else { "" }.to_owned();
        Some(AttemptReport {
            status,
            code,
            cause: cause.unwrap_or_default(),
            reply,
            ..AttemptReport::default()
        })
    }

    pub fn error(&self) -> Option<Error> {
        (!self.error.is_empty()).then(|| {
            serde_json::from_str(&self.error).unwrap_or_else(|_| Code::AgentFailed.because(&self.error))
        })
    }

    pub fn headers(&self) -> HeaderMap {
        decode_headers(&self.headers).unwrap_or_default()
    }

    /// The reply as a response envelope.
    pub fn document(&self) -> Bytes {
        document::write(&self.headers(), &self.body)
    }
}

/// Redacts the `detail` of an error in JSON form, which may quote the payload.
pub fn redact_error(mut error: Value) -> Value {
    if let Some(Value::String(detail)) = error.get_mut("detail") {
        *detail = redact_text(detail);
    }
    error
}

/// The other headers are never shown to anyone, and some are credentials, such as `Set-Cookie`.
fn is_stored_reply_header(name: &HeaderName) -> bool {
    [names::PREFIX, "content-", "trace"].iter().any(|prefix| name.as_str().starts_with(prefix))
}

fn says_accepted(headers: &HeaderMap, body: &[u8]) -> bool {
    headers.get(names::STATUS).is_some_and(|status| status == "accepted") || payload::says_accepted(body)
}

fn encode_headers<'a>(headers: impl IntoIterator<Item = (&'a HeaderName, &'a HeaderValue)>) -> Bytes {
    let mut lines = Vec::with_capacity(512);
    for (name, value) in headers {
        [name.as_ref(), &b":"[..], value.as_bytes(), b"\n"]
            .iter()
            .for_each(|part| lines.extend_from_slice(part));
    }
    lines.into()
}

fn decode_headers(lines: &Bytes) -> Result<HeaderMap> {
    let (mut headers, mut start) = (HeaderMap::with_capacity(20), 0);
    for end in memchr::memchr_iter(b'\n', lines).chain([lines.len()]) {
        let line = &lines[std::mem::replace(&mut start, end + 1)..end];
        if line.is_empty() {
            continue;
        }
        let colon = memchr::memchr(b':', line).ok_or_else(|| unreadable("a header has no value"))?;
        let name = names::parse(&line[..colon]).map_err(unreadable)?;
        let value =
            HeaderValue::from_maybe_shared(lines.slice_ref(&line[colon + 1..])).map_err(unreadable)?;
        headers.try_append(name, value).map_err(unreadable)?;
    }
    Ok(headers)
}

pub fn unreadable(cause: impl std::fmt::Display) -> Error {
    Code::InvalidEnvelope.because(format!("the stored message cannot be read: {cause}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn stored(id: &str, value: &str, body: Vec<u8>) -> Vec<u8> {
        let agent = Agent::from_shorthand("a").unwrap();
        let envelope = Envelope {
            message_id: HeaderText::new(id),
            ..Envelope::new(agent.clone(), Recipient::Agent(agent))
        };
        let headers =
            HeaderMap::from_iter([value, "b"].map(|value| (http::header::COOKIE, value.parse().unwrap())));
        let call = Call {
            envelope,
            head: Head::for_message("h".parse().unwrap(), headers),
            body: Bytes::from(body).into(),
        };
        StoredMessage::from_call(&call).encode_to_vec()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_call_survives_being_stored(id in "(?s).{1,20}", value in "[ -~]{0,9}", body: Vec<u8>) {
            let call = StoredMessage::read(stored(&id, &value, body.clone()).into())?.into_call(None, 256)?;
            prop_assert_eq!(call.envelope.message_id.decode(), id);
            prop_assert_eq!(call.head.headers.get_all("cookie").iter().collect::<Vec<_>>(), [&*value, "b"]);
            prop_assert_eq!(call.body.whole().unwrap(), &body);
        }

        #[test]
        fn a_peer_cannot_choose_its_sender(at: prop::sample::Index, byte: u8) {
            let (mut damaged, proven) = (stored("id", "a", vec![1]), Agent::from_shorthand("proven").unwrap());
            *at.get_mut(&mut damaged) = byte;
            match StoredMessage::read(damaged.into()).and_then(|message| message.into_call(Some(&proven), 256)) {
                Ok(call) => prop_assert_eq!(call.envelope.sender, proven),
                Err(error) => prop_assert_eq!(error.code, Code::InvalidEnvelope),
            }
        }
    }
}
