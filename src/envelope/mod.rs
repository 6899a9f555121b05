//! The envelope: a message's ids, sender, recipient, action, priority, deadline and trace context.
//!
//! Inside a sidecar it is in header form. `document` converts to and from the JSON form at the edges.

mod address;
pub mod document;
pub mod json;
pub mod names;
pub mod payload;
mod text;
mod trace;
mod user;

use std::cell::RefCell;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::{HeaderMap, HeaderName, HeaderValue};
use tokio::time::Instant;

pub use self::address::{ANY_VERSION, Agent, Recipient, Topic};
pub use self::text::HeaderText;
pub use self::trace::TraceContext;
pub use self::user::{ANONYMOUS, STATEMENT_LIFETIME, StatementClaims, User, UserClaims};
use crate::error::{Code, Error, Result, quoted};
use crate::scalar::keywords;

/// The envelope version that this sidecar writes. It reads every version with the same major number.
pub const VERSION: &str = "1.0";
/// Where documents are posted, to a sidecar and to an agent that speaks envelopes.
pub const MESSAGE_PATH: &str = "/api/v1/message";
/// Longer timeouts are capped at this, because adding them to the clock could overflow.
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

keywords! {
    #[derive(Default)]
    Priority { Low = "low", #[default] Normal = "normal", High = "high" }
}

/// The addresses of the pods that a Kubernetes Service selects.
pub type Backends = Arc<[IpAddr]>;

/// The Kubernetes Service that a call was addressed to.
#[derive(Debug)]
pub struct CalledService {
    pub address: http::uri::Authority,
    /// `None` if it selects every pod of the agent.
    pub backends: Option<Backends>,
    /// As the agent sent them, in case the call must go to the Service itself.
    pub original_headers: HeaderMap,
}

#[derive(Clone, Debug)]
pub struct Envelope {
    pub message_id: HeaderText,
    /// Whether this sidecar generated the id, because the caller gave none.
    pub has_generated_id: bool,
    /// Without one, a message is a session of its own and has no affinity.
    pub session_id: Option<HeaderText>,
    pub correlation_id: Option<HeaderText>,
    pub sender: Agent,
    pub recipient: Recipient,
    /// It never leaves this sidecar.
    pub service: Option<Arc<CalledService>>,
    /// Set by the sender of a document. A plain HTTP call has none until the receiving sidecar resolves it.
    pub action: Option<HeaderText>,
    pub priority: Priority,
    pub requires_ack: bool,
    /// Whether a call that the sending agent is serving may be waiting for this one. Only the sender's own sidecar
    /// sets it.
    pub is_awaited: bool,
    pub deadline: Option<Instant>,
    pub trace: TraceContext,
    /// The outside caller that the call is made for. No agent can set it.
    pub user: Option<User>,
    /// Fields that are passed on without being interpreted: the timestamp, the version, and all unknown ones.
    pub passthrough: Vec<(HeaderName, HeaderValue)>,
}

impl Envelope {
    pub fn new(sender: Agent, recipient: Recipient) -> Self {
        Self::with_ids(None, TraceContext::new_root(), sender, recipient)
    }

    /// If set, only the recipient's instances at these addresses may get the call.
    pub fn backends(&self) -> Option<&Backends> {
        self.service.as_ref()?.backends.as_ref()
    }

    fn with_ids(
        message_id: Option<HeaderText>,
        trace: TraceContext,
        sender: Agent,
        recipient: Recipient,
    ) -> Self {
        Self {
            has_generated_id: message_id.is_none(),
            message_id: message_id.unwrap_or_else(new_id),
            session_id: None,
            correlation_id: None,
            sender,
            recipient,
            service: None,
            action: None,
            priority: Priority::Normal,
            requires_ack: false,
            is_awaited: false,
            deadline: None,
            trace,
            user: None,
            passthrough: Vec::new(),
        }
    }

    /// Moves the envelope out of `headers`, and fills in the id and trace where they are missing.
    /// The sender and the recipient are the ones given, and there is no user, whatever the headers say.
    pub fn take_from_headers(
        headers: &mut HeaderMap,
        sender: Agent,
        recipient: Recipient,
        max_id: usize,
    ) -> Result<Self> {
        Self::take(headers, sender, recipient, max_id, false)
    }

    /// Like `take_from_headers`, for what `write_for_peer` has written. The user is not verified yet.
    pub fn take_from_peer(
        headers: &mut HeaderMap,
        sender: Agent,
        recipient: Recipient,
        max_id: usize,
    ) -> Result<Self> {
        Self::take(headers, sender, recipient, max_id, true)
    }

    fn take(
        headers: &mut HeaderMap,
        sender: Agent,
        recipient: Recipient,
        max_id: usize,
        may_have_user: bool,
    ) -> Result<Self> {
        let id = |name: &HeaderName, value: HeaderValue| {
            let id = HeaderText::from(value);
            if id.encoded().len() > max_id && id.decode().len() > max_id {
                let cause = format!("`{}` is longer than {max_id} bytes", field_name(name));
                return Err(Code::TooLarge.because(cause).key("limits.id"));
            }
            Ok(Some(id).filter(|id| !id.encoded().is_empty()))
        };
        let message_id = take_single(headers, &names::MESSAGE_ID)?.map(|value| id(&names::MESSAGE_ID, value));
        let message_id = message_id.transpose()?.flatten();
        let trace = headers.remove(names::TRACEPARENT).and_then(|value| TraceContext::parse(&value));
        let mut envelope =
            Self::with_ids(message_id, trace.unwrap_or_else(TraceContext::new_root), sender, recipient);

        let fields: Vec<HeaderName> =
            headers.keys().filter(|name| is_envelope_header(name)).cloned().collect();
        for name in fields {
            let Some(value) = take_single(headers, &name)? else { continue };
            match &name.as_str()[names::PREFIX.len()..] {
                "user_statement" if may_have_user && name == names::USER_STATEMENT => {
                    envelope.user = Some(User::read(value.as_bytes())?);
                }
                // CGI and WSGI read `_` as `-`, so such a spelling could pose as a field.
                _ if name.as_str().contains('_') => {}
                "sender" | "recipient" | "redelivered" | "user" | "user-issuer" => {}
                "session-id" => envelope.session_id = id(&name, value)?,
                "correlation-id" => envelope.correlation_id = id(&name, value)?,
                "action" => envelope.action = id(&name, value)?,
                "priority" => envelope.priority = parse_field(&name, &value, "low, normal or high")?,
                "requires-ack" => envelope.requires_ack = parse_field(&name, &value, "true or false")?,
                "timeout-ms" => {
                    let timeout =
                        Duration::from_millis(parse_field(&name, &value, "a whole number of milliseconds")?);
                    envelope.deadline = Some(Instant::now() + timeout.min(MAX_TIMEOUT));
                }
                "version" => envelope.passthrough.push((name, check_version(value)?)),
                _ => envelope.passthrough.push((name, value)),
            }
        }
        Ok(envelope)
    }

    /// Writes the fields that a receiving sidecar cannot derive.
    pub fn write_for_peer(&self, headers: &mut HeaderMap) {
        self.write_shared(headers);
        if let Some(user) = &self.user {
            headers.insert(names::USER_STATEMENT, user.header());
        }
    }

    fn write_shared(&self, headers: &mut HeaderMap) {
        headers.insert(names::MESSAGE_ID, self.message_id.header());
        headers.insert(names::TRACEPARENT, self.trace.header());
        let texts = [
            (names::SESSION_ID, &self.session_id),
            (names::CORRELATION_ID, &self.correlation_id),
            (names::ACTION, &self.action),
        ];
        for (name, text) in texts {
            if let Some(text) = text {
                headers.insert(name, text.header());
            }
        }
        if self.priority != Priority::Normal {
            headers.insert(names::PRIORITY, HeaderValue::from_static(self.priority.as_str()));
        }
        if self.requires_ack {
            headers.insert(names::REQUIRES_ACK, HeaderValue::from_static("true"));
        }
        if let Some(deadline) = self.deadline {
            let left = deadline.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000);
            headers.insert(names::TIMEOUT_MS, (left as u64).into());
        }
        for (name, value) in &self.passthrough {
            headers.insert(name, value.clone());
        }
    }

    /// Writes every field, as an agent sees them.
    pub fn write_for_agent(&self, headers: &mut HeaderMap) {
        headers.reserve(10);
        if self.session_id.is_none() {
            headers.insert(names::SESSION_ID, self.message_id.header());
        }
        headers.insert(names::TIMESTAMP, timestamp());
        headers.insert(names::SENDER, self.sender.header());
        headers.insert(names::RECIPIENT, self.recipient.header().clone());
        headers.insert(names::VERSION, HeaderValue::from_static(VERSION));
        headers.insert(names::PRIORITY, HeaderValue::from_static(self.priority.as_str()));
        self.write_shared(headers);
        if let Some(user) = &self.user {
            user.write_for_agent(headers);
        }
    }

    /// Adds the reply's envelope fields to `headers`, which belong to the response to this message.
    pub fn write_reply(&self, success: bool, headers: &mut HeaderMap) {
        let action = self.action.as_ref().map(HeaderText::decode).unwrap_or_default();
        headers.reserve(12);
        remove_user(headers);
        let status = HeaderValue::from_static(if success { "success" } else { "error" });
        headers.entry(names::MESSAGE_ID).or_insert_with(|| new_id().into());
        if headers.get(names::MESSAGE_ID).is_some_and(|id| id.as_bytes() == self.message_id.encoded()) {
            headers.insert(names::MESSAGE_ID, new_id().into());
        }
        headers.entry(names::SESSION_ID).or_insert_with(|| self.session().header());
        headers.insert(names::CORRELATION_ID, self.message_id.header());
        headers.entry(names::TIMESTAMP).or_insert_with(timestamp);
        headers.insert(names::SENDER, self.recipient.header().clone());
        headers.insert(names::RECIPIENT, self.sender.header());
        headers.insert(names::ACTION, HeaderText::new(&[&action, "_response"].concat()).into());
        headers.entry(names::VERSION).or_insert(HeaderValue::from_static(VERSION));
        headers.entry(names::PRIORITY).or_insert(HeaderValue::from_static(self.priority.as_str()));
        if !success || !headers.contains_key(names::STATUS) {
            headers.insert(names::STATUS, status);
        }
        headers.insert(names::TRACEPARENT, self.trace.header());
        for (name, value) in
            self.passthrough.iter().filter(|(name, _)| [names::TRACE_ID, names::SPAN_ID].contains(name))
        {
            headers.entry(name).or_insert_with(|| value.clone());
        }
    }

    pub fn session(&self) -> &HeaderText {
        self.session_id.as_ref().unwrap_or(&self.message_id)
    }

    /// The value of `names::TASK`, if it is the message of a task.
    pub fn task_mode(&self) -> Option<&HeaderValue> {
        self.passthrough.iter().find(|(name, _)| name == names::TASK).map(|(_, mode)| mode)
    }

    pub fn runs_at_most_once(&self) -> bool {
        self.task_mode().is_some_and(|mode| mode == names::TASK_ONCE)
    }

    pub fn is_redelivered(&self) -> bool {
        self.passthrough.iter().any(|(name, _)| name == names::REDELIVERED)
    }

    pub fn mark_redelivered(&mut self) {
        if !self.is_redelivered() {
            self.passthrough.push((names::REDELIVERED, HeaderValue::from_static("true")));
        }
    }

    pub fn believed_user(&self) -> Option<&User> {
        self.user.as_ref().filter(|user| user.is_believed())
    }

    /// The user, if they have written this call themselves: its sender is their gateway, not an agent that acts for them.
    pub fn calling_user(&self) -> Option<&User> {
        self.user.as_ref().filter(|user| user.statement().gateway.name() == self.sender.name())
    }
}

/// A reply has no user, whatever its agent has written.
pub fn remove_user(reply: &mut HeaderMap) {
    reply.remove(names::USER);
    reply.remove(names::USER_ISSUER);
}

/// A UUIDv7.
pub fn new_id() -> HeaderText {
    let id = uuid::Builder::from_unix_timestamp_millis(unix_time().as_millis() as u64, &rand::random());
    HeaderText::from_encoded(id.as_uuid().hyphenated().encode_lower(&mut [0; uuid::fmt::Hyphenated::LENGTH]))
}

pub fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The current time in RFC 3339. It is formatted once a second and cached.
pub fn timestamp() -> HeaderValue {
    thread_local! {
        static LAST: RefCell<(u64, HeaderValue)> = const { RefCell::new((0, HeaderValue::from_static(""))) };
    }
    let now = unix_time();
    LAST.with_borrow_mut(|(second, text)| {
        if *second != now.as_secs() {
            let formatted = humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + now).to_string();
            (*second, *text) = (now.as_secs(), HeaderText::from_encoded(&formatted).into());
        }
        text.clone()
    })
}

fn is_envelope_header(name: &HeaderName) -> bool {
    name.as_str().strip_prefix("envelope").is_some_and(|rest| rest.starts_with(['-', '_']))
}

/// The name that a header's field has in a document.
fn field_name(name: &HeaderName) -> String {
    name.as_str().strip_prefix(names::PREFIX).unwrap_or_default().replace('-', "_")
}

fn take_single(headers: &mut HeaderMap, name: &HeaderName) -> Result<Option<HeaderValue>> {
    let before = headers.len();
    let first = headers.remove(name);
    if before - headers.len() > 1 {
        return Err(invalid_envelope(format!("the header `{name}` is given twice")));
    }
    Ok(first)
}

fn parse_field<T: std::str::FromStr>(name: &HeaderName, value: &HeaderValue, expected: &str) -> Result<T> {
    let text = text::decode(value);
    let parsed = text.to_ascii_lowercase().parse();
    parsed.map_err(|_| {
        invalid_envelope(format!("`{}` must be {expected}, not {}", field_name(name), quoted(&text)))
    })
}

fn check_version(value: HeaderValue) -> Result<HeaderValue> {
    let text = text::decode(&value);
    if !text.split('.').all(|part| part.parse::<u32>().is_ok()) {
        return Err(invalid_envelope(format!(
            "`version` must be a version such as \"{VERSION}\", not {}",
            quoted(&text)
        )));
    }
    if text.split('.').next() != VERSION.split('.').next() {
        let cause =
            format!("envelope version {} is not read here; on offer: {VERSION} and any 1.x", quoted(&text));
        return Err(Code::UnsupportedVersion.because(cause));
    }
    Ok(value)
}

fn invalid_envelope(cause: impl std::fmt::Display) -> Error {
    Code::InvalidEnvelope.because(cause)
}
