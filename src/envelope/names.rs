//! Header names: the envelope's fields, and the headers that sidecars add.

use http::HeaderName;

macro_rules! names {
    ($($(#[$doc:meta])* $name:ident = $text:literal;)+) => {
        $($(#[$doc])* pub const $name: HeaderName = HeaderName::from_static($text);)+

        /// Parses a header's name. One of ours, which nearly every message has many of, takes no allocation.
        pub fn parse(name: &[u8]) -> Result<HeaderName, http::header::InvalidHeaderName> {
            $(if name == $text.as_bytes() { return Ok($name); })+
            HeaderName::from_bytes(name)
        }
    };
}

pub const PREFIX: &str = "envelope-";
/// As the value of `TASK`: the agent must not see the message twice.
pub const TASK_ONCE: &str = "once";
pub const TASK_REPEATABLE: &str = "repeatable";
/// As the value of `TASK`: the message runs no skill, and cancels the A2A agent's task that waits for its sender.
pub const TASK_CANCEL: &str = "cancel";

names! {
    MESSAGE_ID = "envelope-message-id";
    SESSION_ID = "envelope-session-id";
    CORRELATION_ID = "envelope-correlation-id";
    TIMESTAMP = "envelope-timestamp";
    SENDER = "envelope-sender";
    RECIPIENT = "envelope-recipient";
    ACTION = "envelope-action";
    VERSION = "envelope-version";
    PRIORITY = "envelope-priority";
    REQUIRES_ACK = "envelope-requires-ack";
    TIMEOUT_MS = "envelope-timeout-ms";
    REDELIVERED = "envelope-redelivered";
    CALLBACK_ENDPOINT = "envelope-callback-endpoint";
    STATUS = "envelope-status";
    /// The compression of a reply's payload, if the agent compressed it without being asked to.
    CONTENT_ENCODING = "envelope-content-encoding";
    /// The query string of a plain call to an agent that speaks envelopes.
    QUERY = "envelope-query";
    /// A document's `trace.trace_id`, where that is not a W3C id.
    TRACE_ID = "envelope-trace-id";
    /// A document's `trace.span_id`, where that is not a W3C id.
    SPAN_ID = "envelope-span-id";
    /// As JSON, the unknown members of a document that no header of their own can carry.
    EXTRA = "envelope-extra";
    /// On a skill call, asks for its progress. On the response, says that it comes as a stream of events.
    PROGRESS = "envelope-progress";
    /// `whole` asks for an MCP tool's result as the server gave it.
    RESULT = "envelope-result";
    /// On the message of a task: `once`, `repeatable` or `cancel`.
    TASK = "envelope-task";
    /// On the message of a task: the `messageId` that an A2A client gave.
    A2A_MESSAGE_ID = "envelope-a2a-message-id";
    /// On the message of a task: the A2A agent's own task, whose question it answers.
    A2A_TASK_ID = "envelope-a2a-task-id";
    /// The seal: a JWS that contains the message as its sender signed it.
    SEAL = "envelope-seal";
    /// Only to an agent: the `sub` and the issuer of the user that the call is for.
    USER = "envelope-user";
    USER_ISSUER = "envelope-user-issuer";
    /// Between sidecars: a gateway's statement of who the user is. Every release drops an envelope header with a `_`,
    /// so one that does not know this one neither shows it to its agent nor passes it on from there.
    USER_STATEMENT = "envelope-user_statement";
    /// Only inside the receiver: the user whose process of an MCP server on stdio is to serve a request.
    USER_ID = "envelope-user_id";
    TRACEPARENT = "traceparent";
    TRACESTATE = "tracestate";
    FORWARDED_PREFIX = "x-forwarded-prefix";

    // Only in a document on a broker.
    REPLY_TO = "envelope-reply-to";
    /// A reply repeats it, as an id alone may name several messages, and several replays of one.
    REPLY_TAG = "envelope-reply-tag";
    /// How the reply is to be sealed, if less than the request.
    REPLY_SEAL = "envelope-reply-seal";
    EXPIRES = "envelope-expires";
    MAX_ATTEMPTS = "envelope-max-attempts";
    /// When its sender published it, more exactly than a seal says.
    PUBLISHED = "envelope-published";
    /// Of a plain call: `METHOD HOST TARGET`.
    HTTP_REQUEST = "envelope-http-request";
    /// The caller's headers as `name:value` lines, with a character for each byte.
    HTTP_HEADERS = "envelope-http-headers";
    REPLY_STATUS = "envelope-reply-status";
    ATTEMPTS = "envelope-attempts";
    /// On a reply that is a sidecar's error, and not the agent's answer.
    REPLY_ERROR = "envelope-sidecar-error";
    /// On an agent's reply that is not a success by the agent's protocol: why not.
    REPLY_FAILURE = "envelope-reply-failure";

    ERROR = "sidecar-error";
    DELIVERED = "sidecar-delivered";
    /// On a fallback's response: the code of the error that it replaces.
    FALLBACK = "sidecar-fallback";
    /// Between sidecars: a request for the sidecar itself, not for its agent.
    CONTROL = "sidecar-control";
    /// Between sidecars, on a response: the action that the receiver resolved the call to.
    RESOLVED_ACTION = "sidecar-action";
    /// Between sidecars, on an error: the receiver knows that the action is safe to repeat.
    IDEMPOTENT = "sidecar-idempotent";
    /// Between sidecars, on an error: the receiver is draining. Its greeting says so too, but may arrive later.
    DRAINING = "sidecar-draining";
    /// Between sidecars: the agents whose calls are waiting on the sender, outermost first, separated by spaces.
    CHAIN = "sidecar-chain";
    /// Between sidecars, on a request for OAuth metadata by host name: the recipient's base URL at the sender.
    BASE_URL = "sidecar-base-url";
    /// Only inside the receiver: the skill of its MCP or A2A agent that an admitted call runs.
    SKILL = "sidecar-skill";
    /// Only inside the receiver: an admitted call runs the workflow that its action names.
    WORKFLOW = "sidecar-workflow";
    /// Between sidecars: stands for `Upgrade`, and on a response for status 101, which HTTP/2 lacks.
    UPGRADE = "sidecar-upgrade";
}

/// Headers that only a sidecar may set. They are removed from what an agent sends.
pub const SIDECAR_ONLY: [HeaderName; 7] =
    [ERROR, DELIVERED, FALLBACK, CONTROL, RESOLVED_ACTION, IDEMPOTENT, DRAINING];
