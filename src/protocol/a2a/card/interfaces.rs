//! Where an agent serves A2A, as its card says.

use http::Method;
use serde_json::Value;

use super::json::{is_binding_key, is_interfaces_key, path_of};
use crate::envelope::json::without_bom;
use crate::protocol::a2a::methods::{self, CARD, EXTENDED_CARD};
use crate::protocol::wire::paths;
use crate::transport::Head;

/// The paths at which an agent serves JSON-RPC and REST, each without a trailing slash.
#[derive(Debug, Default)]
pub struct CardInterfaces {
    /// What comes before `/.well-known` in the card's own path.
    mount: String,
    rpc: Vec<String>,
    rest: Vec<String>,
}

impl CardInterfaces {
    /// For an agent without a card: the paths that the SDKs serve by default.
    pub fn sdk_defaults() -> Self {
        Self { mount: String::new(), rpc: vec![String::new()], rest: vec![String::new()] }
    }

    /// `None` if `json` is not a card. A card under a mount point counts only for the paths below that point.
    pub fn from_card(mount: &str, json: &[u8]) -> Option<Self> {
        let card: Value = serde_json::from_slice(without_bom(json)).ok()?;
        let lists = card.as_object()?.iter().filter(|(key, _)| is_interfaces_key(key));
        let all = lists.filter_map(|(_, list)| list.as_array()).flatten().chain([&card]);
        let all: Vec<_> = all.filter_map(|interface| Some((interface, interface["url"].as_str()?))).collect();
        let mut interfaces = Self { mount: mount.into(), ..Self::default() };
        for (interface, url) in &all {
            let path = path_of(url).and_then(|path| path.split(['?', '#']).next());
            let is_below = |path: &&str| format!("{path}/").starts_with(&format!("{mount}/"));
            let Some(path) = path.filter(is_below).map(|path| path.trim_end_matches('/')) else { continue };
            match &*binding(interface).to_ascii_uppercase() {
                "GRPC" => {}
                "HTTP+JSON" | "REST" => {
                    let tenant = interface["tenant"].as_str().map(|tenant| format!("{path}/{tenant}"));
                    interfaces.rest.extend(tenant.into_iter().chain([path.to_owned()]));
                }
                _ => interfaces.rpc.push(path.to_owned()),
            }
        }
        (!all.is_empty()).then_some(interfaces)
    }

    /// The part of an interface's URL after the host. `None` if a sidecar cannot carry its scheme.
    pub fn path_of(url: &str) -> Option<&str> {
        path_of(url)
    }

    /// Whether every A2A agent serves this request, whatever its card says.
    pub fn is_always_served(head: &Head) -> bool {
        methods::is_exact_grpc(head)
            || methods::exact_routes(head).any(|(method, before)| method == CARD && before.is_empty())
    }

    /// Whether the request, as it is written, goes to one of the interfaces.
    pub fn serves(&self, head: &Head) -> bool {
        let is_rpc = self.rpc.iter().any(|path| paths::is_same(head.target.path(), path));
        let is_under = |bases: &[String], before: &str| bases.iter().any(|base| base == before);
        is_rpc && head.method == Method::POST
            || methods::exact_routes(head).any(|(method, before)| {
                let is_card = method == CARD || method == EXTENDED_CARD;
                is_under(&self.rest, &before)
                    || before.strip_suffix("/v1").is_some_and(|before| is_under(&self.rest, before))
                    || is_card && (before == self.mount || is_under(&self.rpc, &before))
            })
    }
}

fn binding(interface: &Value) -> &str {
    let mut members = interface.as_object().into_iter().flatten();
    members.find(|(key, _)| is_binding_key(key)).and_then(|(_, name)| name.as_str()).unwrap_or_default()
}
