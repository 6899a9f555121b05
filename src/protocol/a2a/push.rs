//! Points a push notification URL that names an agent of the mesh at the notifying agent's own sidecar.
//!
//! As its caller wrote it, the URL would need a client that follows `HTTP_PROXY`, or would name a port of
//! the caller's machine.

use std::net::{IpAddr, SocketAddr};

use http::header::CONTENT_LENGTH;
use serde_json::value::RawValue;

use super::ids::plain_key;
use super::methods::{self, CREATE_PUSH};
use super::{is_send, splice, split_url};
use crate::envelope::json::{self, Object};
use crate::envelope::{ANY_VERSION, Agent};
use crate::protocol::{paths, protobuf};
use crate::transport::{Call, Head};

/// The members that lead to a push config, in either version.
const WAY: [&str; 6] = [
    "params",
    "configuration",
    "config",
    "taskpushnotificationconfig",
    "pushnotificationconfig",
    "pushnotification",
];
const MAX_DEPTH: usize = 3;

/// `call` must have been named, which also holds its body. `outbound` is this sidecar's listener.
pub fn redirect(call: &mut Call, outbound: SocketAddr) {
    let method = call.envelope.action.as_ref().map(|action| action.decode()).unwrap_or_default();
    let Some(body) = call.body.whole().filter(|_| is_send(&method) || method == CREATE_PUSH) else { return };
    let redirected = match call.head.is_grpc() {
        true => in_grpc(&call.head, is_send(&method), body, outbound),
        false => in_json(body, outbound),
    };
    let Some(redirected) = redirected else { return };
    if let Some(length) = call.head.headers.get_mut(CONTENT_LENGTH) {
        *length = redirected.len().into();
    }
    call.body = redirected.into();
}

fn in_json(body: &[u8], outbound: SocketAddr) -> Option<bytes::Bytes> {
    let old = find_url(&Object::parse(body).ok()?, 0)?;
    let new = serde_json::to_vec(&through(outbound, &json::string(old)?)?).ok()?;
    splice(body, old, &new).map(Into::into)
}

fn find_url<'a>(object: &Object<'a>, depth: usize) -> Option<&'a RawValue> {
    let mut ways = object.0.iter().filter(|(key, _)| depth < MAX_DEPTH && WAY.contains(&&*plain_key(key)));
    ways.find_map(|(_, inner)| find_url(&Object::of(inner).ok()?, depth + 1)).or(object.get("url"))
}

fn in_grpc(head: &Head, is_send: bool, body: &[u8], outbound: SocketAddr) -> Option<bytes::Bytes> {
    let path: &[u64] = match (is_send, methods::is_older_grpc(head)) {
        (true, false) => &[3, 2, 4],
        (true, true) => &[2, 2, 2],
        (false, false) => &[4],
        (false, true) => &[3, 2, 2],
    };
    let message = protobuf::unframe(body)?;
    let url = through(outbound, protobuf::string(message, path)?)?;
    Some(protobuf::frame(&protobuf::replace(message, path, &url)?))
}

/// `url` as a base URL of this sidecar, if it names an agent.
fn through(mut outbound: SocketAddr, url: &str) -> Option<String> {
    let (scheme, authority, rest) = split_url(url)?;
    let host = authority.parse::<http::uri::Authority>().ok()?.host().to_ascii_lowercase();
    let is_loopback =
        host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let (name, (version, rest)) = match (&*scheme, host.strip_suffix(".agent")) {
        ("agent", _) => (&*host, first_segment(rest)?),
        ("http", Some(labels)) => match labels.split_once('.') {
            Some((version, name)) => (name, (version, rest)),
            None => (labels, (ANY_VERSION, rest)),
        },
        ("http", None) if is_loopback => {
            let (name, rest) = first_segment(rest.strip_prefix("/agent")?)?;
            (name, first_segment(rest)?)
        }
        _ => return None,
    };
    Agent::new(name, Some(version)).ok()?;
    // With `..` it could leave that agent for the sidecar's own routes.
    paths::refuse_dot_segments(&paths::readings(rest.split(['?', '#']).next()?)).ok()?;
    if outbound.ip().is_unspecified() {
        outbound.set_ip([127, 0, 0, 1].into());
    }
    Some(format!("http://{outbound}/agent/{name}/{version}{rest}"))
}

fn first_segment(path: &str) -> Option<(&str, &str)> {
    let path = path.strip_prefix('/')?;
    Some(path.split_at(path.find(['/', '?', '#']).unwrap_or(path.len())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_url_that_names_an_agent_is_changed() {
        let through = |url| through("127.0.0.1:9".parse().unwrap(), url);
        for url in ["http://v2.a.agent/x?y", "agent://a/v2/x?y", "http://localhost:15001/agent/a/v2/x?y"] {
            assert_eq!(through(url).unwrap(), "http://127.0.0.1:9/agent/a/v2/x?y");
        }
        assert_eq!(through("http://A.agent:80").unwrap(), "http://127.0.0.1:9/agent/a/any");
        for url in [
            "http://a.example/agent/a/v1/",
            "http://localhost/x",
            "http://a.agent/../x",
            "http://.agent",
            "x",
        ] {
            assert_eq!(through(url), None);
        }
    }
}
