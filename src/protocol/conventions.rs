//! Sets a sampled call's span attributes, following OpenTelemetry's semantic conventions for HTTP, RPC, MCP and
//! A2A.
//!
//! Only names and ids are recorded, never payload content. For a call that is not sampled, each function returns at
//! once.

use bytes::Bytes;
use http::{HeaderValue, Response};
use http_body::Frame;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use super::a2a::{self, methods};
use super::inspect::dialect_for;
use super::mcp;
use super::wire::{json_scan, jsonrpc};
use crate::config::{Config, Speaks};
use crate::envelope::json::{self, RawObject};
use crate::envelope::{HeaderText, Recipient, TraceContext, names};
use crate::telemetry::{CallRecord, Side, SpanAttributes};
use crate::transport::{Body, BodyObserver, Call, Head};

const REDACTED: &str = "REDACTED";
const HTTP_METHODS: [&str; 10] =
    ["GET", "POST", "PUT", "DELETE", "PATCH", "HEAD", "OPTIONS", "CONNECT", "TRACE", "QUERY"];
const TASK_STATES: [&str; 8] = [
    "SUBMITTED",
    "WORKING",
    "INPUT_REQUIRED",
    "AUTH_REQUIRED",
    "COMPLETED",
    "FAILED",
    "CANCELED",
    "REJECTED",
];
/// The methods whose response is about one task.
const TASK_METHODS: [&str; 5] =
    [methods::SEND, methods::STREAM, methods::GET, methods::CANCEL, methods::SUBSCRIBE];

/// Describes the request as HTTP or gRPC.
#[inline]
pub fn describe_request(side: Side, call: &Call, record: &CallRecord) {
    if let Some(span) = record.attributes() {
        set_http_attributes(span, side, call);
    }
}

/// Adds the attributes of the protocol that the recipient `speaks`. Call it after `inspect`, which buffers the
/// body.
#[inline]
pub fn describe_message(speaks: Speaks, call: &Call, record: &CallRecord) {
    if let Some(span) = record.attributes() {
        set_message_attributes(span, speaks, call);
    }
}

/// For the receiving sidecar: adds the route and the protocol's attributes, once the action is resolved.
#[inline]
pub fn describe_resolved(config: &Config, call: &Call, record: &CallRecord) {
    if let Some(span) = record.attributes() {
        set_route(span, config, call);
        set_message_attributes(span, config.speaks(), call);
    }
}

/// Records the task that an A2A response is about, as the body streams past.
#[inline]
pub fn watch_response(response: &mut Response<Body>, record: &CallRecord) {
    if let Some(span) = record.attributes() {
        watch_task(span, response);
    }
}

#[cold]
fn set_http_attributes(span: &SpanAttributes, side: Side, call: &Call) {
    let (head, method) = (&call.head, call.head.method.as_str());
    let is_known = HTTP_METHODS.contains(&method);
    span.set("http.request.method", if is_known { method } else { "_OTHER" });
    if !is_known {
        span.set("http.request.method_original", method);
    }
    let path = match head.is_grpc() || head.is_for_message() {
        true => head.target.path().to_owned(),
        false => format!("/{}", redact_path(head.path_action())),
    };
    let query = head.target.query().map(|_| REDACTED);
    if let Recipient::Agent(agent) = &call.envelope.recipient {
        span.set("server.address", agent.name());
        if side == Side::Outbound {
            let query = query.map(|query| format!("?{query}")).unwrap_or_default();
            span.set("url.full", &format!("https://{}{path}{query}", agent.name()));
        }
    }
    if side == Side::Inbound {
        span.set("url.scheme", "https");
        span.set("url.path", &path);
        set_some(span, "url.query", query);
    }
    if head.is_grpc() {
        span.set("rpc.system.name", "grpc");
        span.set("rpc.method", head.path_action());
    }
}

/// Keeps only the first segment, as logs do, because the rest of a path often has ids and sometimes secrets.
fn redact_path(path: &str) -> String {
    match path.split_once('/') {
        Some((first, rest)) if !rest.is_empty() => format!("{first}/{REDACTED}"),
        _ => path.to_owned(),
    }
}

#[cold]
fn set_route(span: &SpanAttributes, config: &Config, call: &Call) {
    let action = call.envelope.action.as_ref().and_then(|name| config.actions.get(&name.decode()));
    let template = action.and_then(|action| action.http.as_ref()).map(ToString::to_string);
    let path = template
        .as_deref()
        .and_then(|template| template.split([' ', '?']).find(|part| part.starts_with('/')));
    set_some(span, "http.route", path);
}

#[cold]
fn set_message_attributes(span: &SpanAttributes, speaks: Speaks, call: &Call) {
    let (head, body) = (&call.head, call.body.whole().map_or(&[][..], |body| body));
    // A durable message's recipient may be down and unable to say what it speaks, so the request's headers decide.
    let speaks = match speaks {
        Speaks::A2a | Speaks::Mcp => speaks,
        Speaks::Http if call.envelope.requires_ack && head.headers.contains_key(mcp::VERSION) => Speaks::Mcp,
        Speaks::Http if call.envelope.requires_ack && head.headers.contains_key(a2a::VERSION) => Speaks::A2a,
        Speaks::Http if call.envelope.requires_ack => speaks,
        _ => return,
    };
    if let Some(skill) =
        head.headers.get(names::SKILL).filter(|_| head.is_for_message() && speaks == Speaks::Mcp)
    {
        span.set("mcp.method.name", "tools/call");
        span.set("gen_ai.operation.name", "execute_tool");
        return span.set("gen_ai.tool.name", &HeaderText::from(skill.clone()).decode());
    }
    // A batch is described by its first member, which also gives it its action.
    let request =
        jsonrpc::read(head, body).unwrap_or_default().into_iter().next().filter(|first| first.has_version);
    let id =
        request.as_ref().and_then(|request| request.id).filter(|id| !id.get().starts_with(['n', '{', '[']));
    set_some(span, "jsonrpc.request.id", id.map(|id| json::string(id).unwrap_or(id.get().into())).as_deref());
    if speaks == Speaks::Mcp {
        return set_mcp_attributes(span, head, request.as_ref());
    }
    if let Some(request) = &request {
        span.set("rpc.system.name", "jsonrpc");
        span.set("jsonrpc.protocol.version", "2.0");
        set_some(span, "rpc.method", request.method.as_deref());
    }
    if speaks == Speaks::A2a {
        set_a2a_attributes(
            span,
            call,
            request.and_then(|request| request.params).map_or(body, |params| params.get().as_bytes()),
        );
    }
}

fn set_mcp_attributes(span: &SpanAttributes, head: &Head, request: Option<&jsonrpc::RpcMessage>) {
    span.set("network.transport", "tcp");
    span.set("network.protocol.name", "http");
    set_some(span, "mcp.protocol.version", header(head, mcp::VERSION));
    // Anyone who has the id can use the session, so record its digest, which groups spans just as well.
    let digest = |id| hex::encode(&Sha256::digest(id)[..16]);
    set_some(span, "mcp.session.id", header(head, mcp::SESSION).map(digest).as_deref());
    let Some((method, params)) =
        request.and_then(|request| request.method.as_deref().zip(request.params().ok()))
    else {
        return;
    };
    span.set("mcp.method.name", method);
    let text = |key| params.get(key).and_then(json::string);
    match method {
        "initialize" => set_some(span, "mcp.protocol.version", text("protocolVersion").as_deref()),
        "tools/call" => {
            span.set("gen_ai.operation.name", "execute_tool");
            set_some(span, "gen_ai.tool.name", text("name").as_deref());
        }
        "prompts/get" => set_some(span, "gen_ai.prompt.name", text("name").as_deref()),
        "resources/read" | "resources/subscribe" | "resources/unsubscribe" => {
            set_some(span, "mcp.resource.uri", text("uri").map(|uri| redact_uri(&uri)).as_deref());
        }
        _ => {}
    }
    // MCP's SDKs send their own span's context here, whether or not their HTTP client sends one.
    let parent = member(params.get("_meta"), "traceparent").and_then(json::string);
    if let Some(parent) = parent.and_then(|parent| TraceContext::parse(&HeaderValue::from_str(&parent).ok()?))
    {
        span.link(parent);
    }
}

/// Keeps the scheme and the host.
fn redact_uri(uri: &str) -> String {
    match url::Url::parse(uri) {
        Ok(url) if url.has_authority() => {
            let has_more = !matches!(url.path(), "" | "/") || url.query().is_some();
            let rest = if has_more { format!("/{REDACTED}") } else { String::new() };
            format!("{}://{}{rest}", url.scheme(), url.host_str().unwrap_or_default())
        }
        Ok(url) => format!("{}:{REDACTED}", url.scheme()),
        Err(_) => REDACTED.into(),
    }
}

/// `params` is JSON-RPC's member of that name, or the body in another binding.
fn set_a2a_attributes(span: &SpanAttributes, call: &Call, params: &[u8]) {
    let body = call.body.whole().map_or(&[][..], |body| body);
    let info = dialect_for(Speaks::A2a, true).inspect(&call.head, body).unwrap_or_default();
    let Some(method) = info.actions.first().filter(|method| *method != methods::CARD) else { return };
    span.set("a2a.method.name", method);
    set_some(span, "a2a.protocol.version", header(&call.head, a2a::VERSION));
    let task = info.affinity_key.as_ref().filter(|_| !info.is_reference);
    set_some(span, "a2a.task.id", task.map(|task| task.id.as_str()));
    set_some(span, "gen_ai.conversation.id", info.session.as_deref());
    if let Recipient::Agent(agent) = &call.envelope.recipient {
        span.set("gen_ai.agent.name", agent.name());
    }
    let params = RawObject::parse(params).unwrap_or_default();
    set_some(span, "a2a.tenant", params.get("tenant").and_then(json::string).as_deref());
    set_some(
        span,
        "a2a.message.id",
        member(params.get("message"), "messageId").and_then(json::string).as_deref(),
    );
}

#[cold]
fn watch_task(span: &SpanAttributes, response: &mut Response<Body>) {
    let is_about_task = span.get("a2a.method.name").is_some_and(|method| TASK_METHODS.contains(&&*method));
    let system = span.get("rpc.system.name");
    if !is_about_task || !response.status().is_success() || system.as_deref() == Some("grpc") {
        return;
    }
    // As deep as `result.task.status.state`.
    let scanner = json_scan::BodyScanner::new(response.headers(), json_scan::JsonScanner::with_literals(4));
    let watcher = TaskSpanWatcher { span: span.clone(), scanner, is_rpc: system.is_some() };
    *response.body_mut() = std::mem::take(response.body_mut()).observe(watcher);
}

struct TaskSpanWatcher {
    span: SpanAttributes,
    scanner: json_scan::BodyScanner,
    is_rpc: bool,
}

impl BodyObserver for TaskSpanWatcher {
    fn saw(&mut self, frame: &Frame<Bytes>) {
        let Some(data) = frame.data_ref() else { return };
        let mut note = |keys: &[String], text: &str| match keys {
            _ if text == "null" => {}
            [result, keys @ ..] if self.is_rpc && result == "result" => {
                set_task_attribute(&self.span, keys, text)
            }
            _ if !self.is_rpc => set_task_attribute(&self.span, keys, text),
            _ => {}
        };
        self.scanner.feed(data, &mut note);
    }
}

fn set_task_attribute(span: &SpanAttributes, keys: &[String], text: &str) {
    // Version 0.3 has no wrapper in JSON-RPC, and a task that is asked for has none in any.
    let is_wrapped = keys
        .first()
        .is_some_and(|key| ["task", "message", "statusUpdate", "artifactUpdate"].contains(&&**key));
    match &keys[usize::from(is_wrapped)..] {
        [key] if key == "id" || key == "taskId" => set_some(span, "a2a.task.id", Some(text)),
        [key] if key == "contextId" => set_some(span, "gen_ai.conversation.id", Some(text)),
        [status, state] if status == "status" && state == "state" => {
            let name = text.trim_start_matches("TASK_STATE_").to_ascii_uppercase().replace('-', "_");
            let name = name.replace("CANCELLED", "CANCELED");
            let state = TASK_STATES.into_iter().find(|state| *state == name).unwrap_or("UNSPECIFIED");
            span.set("a2a.task.state", &format!("TASK_STATE_{state}"));
        }
        _ => {}
    }
}

fn header<'a>(head: &'a Head, name: &str) -> Option<&'a str> {
    head.headers.get(name)?.to_str().ok()
}

fn member<'a>(object: Option<&'a RawValue>, key: &str) -> Option<&'a RawValue> {
    RawObject::from_raw(object?).ok()?.get(key)
}

fn set_some(span: &SpanAttributes, key: &'static str, value: Option<&str>) {
    if let Some(value) = value.filter(|value| !value.is_empty()) {
        span.set(key, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_uri_keeps_no_secret(uri in r"(db://(u:s3cret@)?host(:5)?|file://|data:|)(/s3cret|/a/s3cret|\?k=s3cret|#s3cret)") {
            assert!(!redact_uri(&uri).contains("s3cret"));
        }
    }
}
