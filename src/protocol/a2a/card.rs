//! Points an agent's card at the address that its caller used. Clients call the URLs in a card, so one
//! that is left alone leads around the mesh.

use http::header::{CONTENT_LENGTH, ETAG};
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use http_body::Frame;
use http_body_util::StreamBody;
use serde_json::value::RawValue;

use super::ids::plain_key;
use super::{methods, splice, split_url};
use crate::config::SignedCard;
use crate::envelope::json::{self, Object, Writer};
use crate::envelope::{ANY_VERSION, names};
use crate::error::{Delivered, Result};
use crate::protocol::protobuf::{self, Edit};
use crate::transport::{Body, Head, Holder};

/// The numbers of a card's fields in protobuf.
struct Fields {
    /// Version 0.3's own URL, and its transport.
    main: Option<(u64, u64)>,
    interfaces: u64,
    signatures: u64,
}

const CURRENT: Fields = Fields { main: None, interfaces: 3, signatures: 13 };
const OLDER: Fields = Fields { main: Some((3, 14)), interfaces: 15, signatures: 17 };

/// How a card was asked for.
pub struct Caller {
    host: Authority,
    /// `/agent/NAME/VERSION`, or nothing.
    prefix: String,
    grpc: Option<Fields>,
    is_head: bool,
}

impl Caller {
    pub fn of(head: &Head) -> Self {
        let prefix = head.headers.get(names::FORWARDED_PREFIX).and_then(|prefix| prefix.to_str().ok());
        Self {
            host: head.host.clone(),
            prefix: prefix
                .filter(|prefix| prefix.starts_with('/'))
                .unwrap_or_default()
                .trim_end_matches('/')
                .into(),
            grpc: head.is_grpc().then(|| if methods::is_older_grpc(head) { OLDER } else { CURRENT }),
            is_head: head.method == Method::HEAD,
        }
    }

    /// A response that is no card passes as it is.
    pub async fn rewrite(
        self,
        signed: SignedCard,
        holder: &Holder,
        mut response: Response<Body>,
    ) -> Result<Response<Body>> {
        if response.status() != StatusCode::OK {
            return Ok(response);
        }
        if self.is_head {
            response.headers_mut().remove(CONTENT_LENGTH);
            return Ok(response);
        }
        let held = holder.hold(response.body_mut()).await;
        let held = held.map_err(|error| error.about("the agent's card").delivered(Delivered::Maybe))?;
        let card = match &self.grpc {
            Some(fields) => protobuf::unframe(&held)
                .and_then(|card| self.in_protobuf(card, fields, signed))
                .map(|card| protobuf::frame(&card)),
            None => self.in_json(&held, signed).map(Into::into),
        };
        let Some(card) = card else { return Ok(response) };
        describe(response.headers_mut(), card.len());
        let body = response.body_mut();
        let _held_again = body.frame().await;
        *body = match body.frame().await {
            Some(trailers) => {
                Body::new(StreamBody::new(futures_util::stream::iter([Ok(Frame::data(card)), trailers])))
            }
            None => card.into(),
        };
        Ok(response)
    }

    fn url(&self, old: &str, binding: &str) -> String {
        let Self { host, prefix, .. } = self;
        let parts = split_url(old);
        if binding.eq_ignore_ascii_case("grpc") {
            let had_scheme = parts.is_some_and(|(scheme, ..)| scheme.starts_with("http"));
            return format!("{}{}", if had_scheme { "http://" } else { "" }, self.grpc_target());
        }
        let (scheme, path) = match &parts {
            Some((scheme, _, path)) if scheme == "http" || scheme == "https" => ("http", *path),
            Some((scheme, _, path)) if scheme == "ws" || scheme == "wss" => ("ws", *path),
            None if old.starts_with('/') => ("http", old),
            // A binding that a sidecar cannot carry.
            _ => return old.into(),
        };
        // An agent that reads `X-Forwarded-Prefix` has added it already.
        let bare = path.strip_prefix(prefix).filter(|rest| rest.is_empty() || rest.starts_with(['/', '?']));
        format!("{scheme}://{host}{prefix}{}", bare.unwrap_or(path))
    }

    /// gRPC has no base URLs, so the agent that a prefix names is named by a host.
    fn grpc_target(&self) -> String {
        match self.prefix.strip_prefix("/agent/").and_then(|agent| agent.split_once('/')) {
            Some((name, ANY_VERSION)) => format!("{name}.agent:80"),
            Some((name, version)) => format!("{version}.{name}.agent:80"),
            None => format!("{}:{}", self.host.host(), self.host.port_u16().unwrap_or(80)),
        }
    }

    /// `None` if there is nothing to change.
    fn in_json(&self, json: &[u8], signed: SignedCard) -> Option<Vec<u8>> {
        let top = Object::parse(json).ok()?;
        match top.get("result").filter(|_| top.get("jsonrpc").is_some()) {
            Some(card) => splice(json, card, &self.json_card(&Object::of(card).ok()?, signed)?),
            None => self.json_card(&top, signed),
        }
    }

    fn json_card(&self, card: &Object, signed: SignedCard) -> Option<Vec<u8>> {
        let is_signed = card.get("signatures").is_some_and(|list| list.get().contains('{'));
        if is_signed && signed == SignedCard::Keep {
            return None;
        }
        let (mut output, mut is_changed) = (Writer::with_capacity(1024), false);
        for (key, value) in card.0.iter().filter(|(key, _)| key != "signatures") {
            let new = match &*plain_key(key) {
                "url" => self.json_url(card),
                "supportedinterfaces" | "additionalinterfaces" => self.json_interfaces(value),
                _ => None,
            };
            is_changed |= new.is_some();
            output.raw(key, new.as_deref().unwrap_or(value.get().as_bytes()));
        }
        is_changed.then(|| output.finish())
    }

    fn json_interfaces(&self, list: &RawValue) -> Option<Vec<u8>> {
        let interfaces: Vec<&RawValue> = serde_json::from_str(list.get()).ok()?;
        let rewritten = |json: &[u8]| {
            let interface = Object::parse(json).ok()?;
            splice(json, interface.get("url")?, &self.json_url(&interface)?)
        };
        let old: Vec<_> = interfaces.iter().map(|interface| interface.get().as_bytes()).collect();
        let new: Vec<_> = old.iter().map(|json| rewritten(json).unwrap_or_else(|| json.to_vec())).collect();
        (new != old).then(|| [b"[", &*new.join(&b','), b"]"].concat())
    }

    /// The new `url` of a card or an interface, as JSON.
    fn json_url(&self, object: &Object) -> Option<Vec<u8>> {
        let is_binding =
            |key: &str| matches!(&*plain_key(key), "protocolbinding" | "transport" | "preferredtransport");
        let binding =
            object.0.iter().find(|(key, _)| is_binding(key)).and_then(|(_, name)| json::string(name));
        let old = json::string(object.get("url")?)?;
        let new = self.url(&old, &binding.unwrap_or_default());
        serde_json::to_vec(&new).ok().filter(|_| new != old)
    }

    fn in_protobuf(&self, card: &[u8], fields: &Fields, signed: SignedCard) -> Option<Vec<u8>> {
        let with_url = |message: &[u8], (url, binding): (u64, u64)| {
            let binding = protobuf::string(message, &[binding]).unwrap_or_default();
            protobuf::replace(message, &[url], &self.url(protobuf::string(message, &[url])?, binding))
        };
        let main = fields.main.and_then(|main| with_url(card, main));
        let mut is_signed = false;
        let pointed = protobuf::edit(main.as_deref().unwrap_or(card), |number, content| {
            is_signed |= number == fields.signatures;
            let interface = Some(content).filter(|_| number == fields.interfaces);
            interface.and_then(|interface| with_url(interface, (1, 2))).map_or(Edit::Keep, Edit::Replace)
        })?;
        if pointed == card || is_signed && signed == SignedCard::Keep {
            return None;
        }
        protobuf::edit(
            &pointed,
            |number, _| if number == fields.signatures { Edit::Drop } else { Edit::Keep },
        )
    }
}

/// Makes the headers true of the new body.
fn describe(headers: &mut HeaderMap, length: usize) {
    if let Some(old) = headers.get_mut(CONTENT_LENGTH) {
        *old = length.into();
    }
    if let Some(tag) = headers.get_mut(ETAG).filter(|tag| tag.as_bytes().starts_with(b"\""))
        && let Ok(weak) = HeaderValue::from_bytes(&[b"W/", tag.as_bytes()].concat())
    {
        *tag = weak;
    }
    for digest in ["content-digest", "repr-digest", "digest", "content-md5"] {
        headers.remove(digest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn caller(host: &str, prefix: &str) -> Caller {
        Caller { host: host.parse().unwrap(), prefix: prefix.into(), grpc: None, is_head: false }
    }

    #[test]
    fn a_url_keeps_its_path_and_gets_the_prefix_once() {
        let by_path = caller("localhost:1", "/agent/a/v1");
        assert_eq!(by_path.url("https://a.example/rpc?x", "JSONRPC"), "http://localhost:1/agent/a/v1/rpc?x");
        assert_eq!(by_path.url("http://h/agent/a/v1/rpc", ""), "http://localhost:1/agent/a/v1/rpc");
        assert_eq!(by_path.url("http://h/agent/a/v10", ""), "http://localhost:1/agent/a/v1/agent/a/v10");
        assert_eq!(by_path.url("amqp://h/queue", "AMQP"), "amqp://h/queue");
        assert_eq!(by_path.url("h:50051", "GRPC"), "v1.a.agent:80");
        assert_eq!(caller("a.agent", "").url("https://h", "GRPC"), "http://a.agent:80");
    }

    #[test]
    fn all_but_the_urls_and_signatures_keeps_its_bytes() {
        let card = br#"{"id":1,"jsonrpc":"2.0","result":{"n":1e400,"url":"http://h/","signatures":[{}]}}"#;
        let rewritten = caller("a.agent", "").in_json(card, SignedCard::Rewrite).unwrap();
        assert_eq!(rewritten, br#"{"id":1,"jsonrpc":"2.0","result":{"n":1e400,"url":"http://a.agent/"}}"#);
        assert_eq!(caller("h", "").in_json(card, SignedCard::Rewrite), None);
    }
}
