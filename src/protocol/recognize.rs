//! Recognizes a request of A2A or MCP to an agent whose `app.speaks` names neither.

use super::a2a::methods::{self, CARD, EXTENDED_CARD, GET, LIST, SEND, SPELLINGS, VERSION};
use super::a2a::starts_like_json;
use super::mcp::SESSION;
use super::named_state::uncheckable_for_user;
use super::wire::request::has_json_content_type;
use super::wire::{compression, jsonrpc};
use crate::config::mcp;
use crate::error::Result;
use crate::transport::{BodyBuffer, Call};

/// More than any method's name takes, even with each letter escaped.
const MAX_ESCAPED_NAME: usize = 256;

/// In the order of certainty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Recognized {
    Neither,
    /// Such as `GET /tasks`, which many other APIs have too. It could change no task.
    PossiblyA2a,
    A2a,
    Mcp,
}

/// Buffers a body that may be JSON.
pub async fn recognize(buffer: &BodyBuffer, call: &mut Call) -> Result<Recognized> {
    let Call { head, body, .. } = call;
    // CGI and WSGI read `_` as `-`.
    if head.headers.keys().any(|name| name.as_str().split(['-', '_']).eq(SESSION.split('-'))) {
        return Ok(Recognized::Mcp);
    }
    let by_route = methods::possible_routes(head).into_iter().map(|route| match &*route.method {
        CARD | EXTENDED_CARD => Recognized::Neither,
        GET | LIST if !methods::may_be_grpc(head) => Recognized::PossiblyA2a,
        _ => Recognized::A2a,
    });
    let mut found = by_route.max().unwrap_or(Recognized::Neither);
    let is_compressed = compression::is_compressed(&head.headers);
    if jsonrpc::can_buffer_body(head)
        && if is_compressed { has_json_content_type(head) } else { starts_like_json(body).await }
    {
        let json = compression::decompress_body(&head.headers, buffer.read_request(body).await?);
        found = found.max(by_body(&json.map_err(uncheckable_for_user)?));
    }
    let has_version = head.headers.contains_key(VERSION);
    Ok(if found == Recognized::PossiblyA2a && has_version { Recognized::A2a } else { found })
}

fn by_body(body: &[u8]) -> Recognized {
    // Most have neither the key `method`, in any case and encoding, nor an escape that could spell it.
    let has_key = || body.windows(4).any(|text| text.eq_ignore_ascii_case(b"meth"));
    if !body.contains(&0) && !body.contains(&b'\\') && !has_key() {
        return Recognized::Neither;
    }
    let found = match jsonrpc::parse(body) {
        Ok(messages) => {
            let requests = messages.iter().filter(|message| message.has_version || message.params.is_some());
            let by_request = |request: &jsonrpc::RpcMessage| match request.method.as_deref() {
                Some("initialize") if request.name_in_params("protocolVersion").is_ok() => Recognized::Mcp,
                // Many services have a method of this name, but not with a message that is an object.
                Some(SEND) if !may_have_message(request) => Recognized::PossiblyA2a,
                method => by_method(method.unwrap_or_default()),
            };
            requests.map(by_request).max()
        }
        // A server may still read it, as with a repeated key, `NaN` or UTF-16. Then any string could be its method.
        Err(_) => {
            let text = String::from_utf8_lossy(body).replace('\0', "");
            let strings = text.split('"').filter(|text| text.len() <= MAX_ESCAPED_NAME);
            let names =
                strings.filter_map(|text| serde_json::from_str::<String>(&format!("\"{text}\"")).ok());
            names.map(|name| by_method(&name)).max()
        }
    };
    found.unwrap_or(Recognized::Neither)
}

fn may_have_message(request: &jsonrpc::RpcMessage) -> bool {
    let message = request.params().and_then(|params| jsonrpc::member(&params, "message"));
    !message.is_ok_and(|message| message.is_none_or(|message| !message.get().starts_with('{')))
}

fn by_method(name: &str) -> Recognized {
    match SPELLINGS.iter().find(|names| names.contains(&name)).map(|names| names[0]) {
        // Without a slash, these may be of any JSON-RPC service.
        Some(GET | LIST | EXTENDED_CARD) if !name.contains('/') => Recognized::PossiblyA2a,
        Some(_) => Recognized::A2a,
        None if name.contains('/') && mcp::is_method(name) => Recognized::Mcp,
        None => Recognized::Neither,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_spelling_hides_a_method(
            member in r#""(m|\\u006d)ethod": "(t|\\u0074)asks(/|\\/)get""#,
            before in r#"("method": "x", |"x": NaN, |"x": "\\"", )?"#,
            is_utf16: bool,
        ) {
            let text = format!(r#"{{{before}{member}, "params": {{}}}}"#);
            let body = if is_utf16 { text.bytes().flat_map(|byte| [byte, 0]).collect() } else { text.into_bytes() };
            prop_assert_eq!(by_body(&body), Recognized::A2a);
        }
    }
}
