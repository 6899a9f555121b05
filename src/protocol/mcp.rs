//! MCP over Streamable HTTP: the action is the method, or `tools/call:NAME`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::header::ACCEPT;
use http::{HeaderMap, Method, Response};

use super::jsonrpc::{self, Message};
use super::{Dialect, Learn, Meaning, paths, rules};
use crate::config::{Action, Actions};
use crate::error::{Result, quoted};
use crate::transport::headers::tokens;
use crate::transport::{Body, Head};

pub const SESSION: &str = "mcp-session-id";
pub const VERSION: &str = "mcp-protocol-version";

const CALL: &str = "tools/call";
// Names for what has no method: the GET stream, the DELETE, and an answer to the server's own request.
const LISTEN: &str = "session/listen";
const END: &str = "session/end";
const RESPONSE: &str = "response";

/// What any client does in order to call a tool, besides its notifications.
const STEPS: [&str; 7] = ["initialize", "server/discover", "ping", "tools/list", LISTEN, END, RESPONSE];
const READS: [&str; 9] = [
    "server/discover",
    "ping",
    "tools/list",
    "prompts/list",
    "prompts/get",
    "resources/list",
    "resources/templates/list",
    "resources/read",
    "completion/complete",
];

pub struct Mcp {
    /// Whether the config says that the request's path is the MCP endpoint.
    pub is_endpoint: bool,
}

impl Dialect for Mcp {
    fn reads_body(&self, head: &Head) -> bool {
        jsonrpc::may_be_held(head)
    }

    fn meaning(&self, head: &Head, body: &[u8]) -> Result<Meaning> {
        let (mut actions, state) = (Vec::new(), session(&head.headers));
        for message in jsonrpc::read(head, body)? {
            actions.extend(action(&head.headers, &message).map_err(jsonrpc::unreadable)?);
        }
        let wants_events = tokens(&head.headers, ACCEPT).any(|kind| kind.starts_with("text/event-stream"));
        match head.method {
            Method::GET if wants_events => actions.push(LISTEN.into()),
            Method::DELETE if state.is_some() => actions.push(END.into()),
            _ => {}
        }
        let idempotent = !actions.is_empty() && actions.iter().all(|name| READS.contains(&name.as_str()));
        Ok(Meaning { actions, idempotent, state, session: None })
    }

    fn matches<'a>(
        &self,
        head: &Head,
        meaning: &Meaning,
        actions: &'a Actions,
    ) -> Result<Vec<Option<&'a Action>>> {
        // Elsewhere, a request made to look like a handshake would open any route that is not declared.
        let is_endpoint = self.is_endpoint || matches!(head.target.path(), "/" | "/mcp" | "/mcp/");
        rules::matches(head, meaning, actions, |name| declared(actions, name, is_endpoint))
    }

    fn follow(&self, _: &Meaning, response: Response<Body>, learn: Learn) -> Response<Body> {
        // A replica that does not know a session may still echo its id.
        if let Some(session) = session(response.headers()).filter(|_| response.status().is_success()) {
            learn(&session);
        }
        response
    }
}

fn session(headers: &HeaderMap) -> Option<String> {
    Some(format!("mcp {}", headers.get(SESSION)?.to_str().ok()?))
}

fn action(headers: &HeaderMap, message: &Message) -> Result<Option<String>, String> {
    let Some(method) = &message.method else {
        check_header(headers, "mcp-method", RESPONSE)?;
        return Ok(message.has_version.then(|| RESPONSE.into()));
    };
    check_header(headers, "mcp-method", method)?;
    if paths::fold(method.trim()) != CALL {
        // Or it would pass for a call of that tool.
        let is_forged = method.starts_with("tools/call:");
        return if is_forged {
            Err(format!("{} is no method", quoted(method)))
        } else {
            Ok(Some(method.to_string()))
        };
    }
    let tool = message.name_in_params("name")?;
    check_header(headers, "mcp-name", &tool)?;
    Ok(Some(format!("{CALL}:{tool}")))
}

/// A server or a gateway behind the sidecar may route by the header alone.
fn check_header(headers: &HeaderMap, name: &str, in_body: &str) -> Result<(), String> {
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

/// The action of that very name. Failing that, those that a lenient server could take it for, and the
/// one that covers it.
fn declared<'a>(actions: &'a Actions, name: &str, steps_are_open: bool) -> Vec<Option<&'a Action>> {
    let is_step = STEPS.contains(&name) || name.starts_with("notifications/");
    let cover = match name.split_once(':') {
        Some((CALL, _)) => actions.get(CALL),
        _ => (is_step && steps_are_open).then(rules::open),
    };
    if let Some(action) = actions.get(name) {
        // Declaring a tool only to mark it must not lift the rule for all tools.
        return std::iter::once(action).chain(cover.filter(|_| action.allow.is_none())).map(Some).collect();
    }
    let loose = |name: &str| paths::fold(name).replace(char::is_whitespace, "");
    let wanted = loose(name);
    let alike = actions.iter().filter(|action| loose(&action.name) == wanted);
    std::iter::once(cover).chain(alike.map(Some)).collect()
}
