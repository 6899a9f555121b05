//! Reads a request in either binding and version as a method of A2A 1.0 and its parameters.

use http::Method;
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

use super::error::{A2aResult, Kind};
use super::legacy;
use super::params::Params;
use super::reply::{Form, Responder};
use crate::config::a2a;
use crate::envelope::json::without_bom;
use crate::envelope::payload::is_json;
use crate::error::quoted;
use crate::protocol::a2a::VERSION;
use crate::transport::Head;

type Request = (&'static str, Params);

/// `rest` is the path after the base URL. The `Responder` suits the request even if that cannot be read.
pub fn read(head: &Head, rest: &str, body: &[u8]) -> (Responder, A2aResult<Request>) {
    let mut responder = Responder { form: Form::Current, rpc_id: rest.is_empty().then_some(Value::Null) };
    let request = match rest {
        "" => read_rpc(head, body, &mut responder),
        _ => read_rest(head, rest, body, &mut responder),
    };
    let request = request.and_then(|(method, mut params)| {
        check_version(head)?;
        if responder.form != Form::Current {
            legacy::upgrade_params(responder.form, method, &mut params)?;
        }
        Ok((method, params))
    });
    (responder, request)
}

/// The versions share no method's name and no route, so those say which one a request is in.
fn check_version(head: &Head) -> A2aResult<()> {
    let in_header = head.headers.get(VERSION).map(|version| String::from_utf8_lossy(version.as_bytes()));
    let in_query =
        || query(head).find(|(name, _)| name.eq_ignore_ascii_case(VERSION)).map(|(_, version)| version);
    let version = in_header.or_else(in_query).unwrap_or_default();
    match Vec::from_iter(version.split('.').take(2))[..] {
        [""] | ["1", "0"] | ["0", "3"] => Ok(()),
        _ => Err(Kind::VersionNotSupported
            .because(format!("A2A {} is not served; 1.0 and 0.3 are", quoted(&version)))),
    }
}

fn query(head: &Head) -> url::form_urlencoded::Parse<'_> {
    url::form_urlencoded::parse(head.target.query().unwrap_or_default().as_bytes())
}

fn read_json(head: &Head, body: &[u8]) -> A2aResult<Value> {
    let kind =
        head.headers.get(http::header::CONTENT_TYPE).map(|kind| String::from_utf8_lossy(kind.as_bytes()));
    // `curl -d` calls any body a form.
    if let Some(kind) = kind.filter(|kind| !is_json(kind) && !kind.contains("x-www-form-urlencoded")) {
        return Err(
            Kind::ContentTypeNotSupported.because(format!("the request must be JSON, not {}", quoted(&kind)))
        );
    }
    serde_json::from_slice(without_bom(body))
        .map_err(|cause| Kind::Parse.because(format!("the request is not JSON: {cause}")))
}

fn read_rpc(head: &Head, body: &[u8], responder: &mut Responder) -> A2aResult<Request> {
    let invalid = |cause| Kind::InvalidRequest.because(cause);
    if head.method != Method::POST {
        responder.rpc_id = None;
        return Err(invalid(
            "POST JSON-RPC here, or GET the card at .well-known/agent-card.json below this URL",
        ));
    }
    let Value::Object(mut request) = read_json(head, body)? else {
        return Err(invalid("the request must be one JSON-RPC object"));
    };
    let id = request.remove("id").unwrap_or_default();
    if !(id.is_string() || id.is_number() || id.is_null()) {
        return Err(invalid("`id` must be a string or a number"));
    }
    responder.rpc_id = Some(id);
    let params = request.remove("params").unwrap_or_default();
    let (Some("2.0"), Some(spelled)) =
        (request.get("jsonrpc").and_then(Value::as_str), request.get("method").and_then(Value::as_str))
    else {
        return Err(invalid("the request needs `jsonrpc: \"2.0\"` and a `method`"));
    };
    if spelled.contains('/') {
        responder.form = Form::LegacyRpc;
    }
    let names = a2a::SPELLINGS.iter().find(|names| names[..2].contains(&spelled));
    let names = names
        .ok_or_else(|| Kind::MethodNotFound.because(format!("A2A has no method {}", quoted(spelled))))?;
    Ok((names[0], Params::new("", params)?))
}

fn read_rest(head: &Head, rest: &str, body: &[u8], responder: &mut Responder) -> A2aResult<Request> {
    let legacy_path = rest.strip_prefix("v1/").inspect(|_| responder.form = Form::LegacyRest);
    let segments =
        legacy_path.unwrap_or(rest).split('/').map(|segment| percent_decode_str(segment).decode_utf8_lossy());
    let segments = Vec::from_iter(segments);
    let (method, ids) =
        match (head.method.as_str(), &Vec::from_iter(segments.iter().map(|segment| &**segment))[..]) {
            ("POST", ["message:send"]) => (a2a::SEND, vec![]),
            ("POST", ["message:stream"]) => (a2a::STREAM, vec![]),
            ("POST", ["tasks", id]) if let Some(id) = id.strip_suffix(":cancel") => {
                (a2a::CANCEL, vec![("id", id)])
            }
            ("GET" | "POST", ["tasks", id]) if let Some(id) = id.strip_suffix(":subscribe") => {
                (a2a::SUBSCRIBE, vec![("id", id)])
            }
            ("GET", ["tasks", id]) => (a2a::GET, vec![("id", *id)]),
            ("GET", ["tasks"]) => (a2a::LIST, vec![]),
            ("POST", ["tasks", task, "pushNotificationConfigs"]) => {
                (a2a::CREATE_PUSH, vec![("taskId", *task)])
            }
            ("GET", ["tasks", task, "pushNotificationConfigs"]) => (a2a::LIST_PUSH, vec![("taskId", *task)]),
            ("GET", ["tasks", task, "pushNotificationConfigs", id]) => {
                (a2a::GET_PUSH, vec![("taskId", *task), ("id", *id)])
            }
            ("DELETE", ["tasks", task, "pushNotificationConfigs", id]) => {
                (a2a::DELETE_PUSH, vec![("taskId", *task), ("id", *id)])
            }
            ("GET", ["extendedAgentCard" | "card"]) => (a2a::EXTENDED_CARD, vec![]),
            (method, _) => {
                return Err(
                    Kind::MethodNotFound.because(format!("A2A has no route {method} {}", quoted(rest)))
                );
            }
        };
    let given = match body.trim_ascii() {
        [] => Map::from_iter(query(head).map(|(name, value)| (name.into_owned(), value.into()))).into(),
        body => read_json(head, body)?,
    };
    let mut params = Params::new("", given)?;
    ids.into_iter().for_each(|(name, id)| params.set(name, id));
    Ok((method, params))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::super::message::Message;
    use super::*;

    fn any_params() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            Just(json!(null)),
            Just(json!(true)),
            Just(json!(-1.5)),
            "[a_é]{0,2}".prop_map(Value::from)
        ];
        let name = "message|message_id|role|parts|content|text|data|file|kind|configuration|config|authentication|é_é";
        leaf.prop_recursive(5, 40, 5, move |inner| {
            let objects = prop::collection::vec((name, inner.clone()), 0..5).prop_map(Value::from_iter);
            prop_oneof![3 => objects, 1 => prop::collection::vec(inner, 0..3).prop_map(Value::from)]
        })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_parameters_are_read_or_refused_as_invalid(params in any_params(), method in 0usize..11, spelling in 0usize..2) {
            let head = Head::for_message("h".parse().unwrap(), Default::default());
            let names = a2a::SPELLINGS[method];
            let body = json!({"jsonrpc": "2.0", "id": 7, "method": names[spelling], "params": params});
            let (responder, request) = read(&head, "", body.to_string().as_bytes());
            prop_assert_eq!((responder.rpc_id, responder.form == Form::Current), (Some(json!(7)), spelling == 0));
            let read = request.and_then(|(method, params)| {
                assert_eq!(method, names[0]);
                Message::read(&params, responder.form)
            });
            if let Err(error) = read {
                let is_invalid = matches!(error, super::super::A2aError::Protocol(Kind::InvalidParams, _));
                prop_assert!(is_invalid);
            }
        }
    }
}
