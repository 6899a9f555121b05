//! A base URL, `/agent/NAME/VERSION`, is a prefix that the recipient does not know of. This module keeps its
//! redirects, cookies and logins under that prefix.

use std::net::SocketAddr;

use http::header::{COOKIE, Entry, LOCATION, SET_COOKIE};
use http::uri::Authority;
use http::{HeaderMap, HeaderValue};

use crate::config::is_loopback;
use crate::envelope::{ANY_VERSION, Agent, names};
use crate::protocol::mcp::well_known;
use crate::transport::Head;
use crate::transport::headers::split_url;

pub const BASE: &str = "/agent/";

/// Clients discard a cookie named `__Host-…` unless its path is `/`, and would send one with that path to every
/// agent. So such a cookie gets the base URL's path like any other, and this before its name.
const RENAMED: &str = "sidecar.";

pub fn base_path(agent: &Agent) -> String {
    format!("{BASE}{}/{}", agent.name(), agent.version().unwrap_or(ANY_VERSION))
}

/// A browser cannot log in at a host name that only this sidecar knows. So a request for OAuth metadata by host
/// name tells the recipient its base URL here.
pub fn offer_for_login(local_address: SocketAddr, agent: &Agent, head: &mut Head) {
    if well_known::split(head.target.path()).is_some() && !is_loopback(&head.host) {
        let base = format!("http://{local_address}{}", base_path(agent));
        head.headers.extend(base.parse().map(|base: HeaderValue| (names::BASE_URL, base)));
    }
}

/// Puts the paths in a response's headers under the base URL that the caller used.
pub fn prefix_paths(headers: &mut HeaderMap, host: &Authority, prefix: &HeaderValue) {
    prefix_location(headers, host, prefix);
    // All base URLs have one host, so a client would send a cookie for `/` to every other agent.
    if headers.contains_key(SET_COOKIE)
        && let (Entry::Occupied(mut cookies), Ok(prefix)) = (headers.entry(SET_COOKIE), prefix.to_str())
    {
        for cookie in cookies.iter_mut() {
            if let Ok(prefixed) = HeaderValue::from_bytes(&prefix_cookie(cookie.as_bytes(), prefix)) {
                *cookie = prefixed;
            }
        }
    }
}

fn prefix_cookie(cookie: &[u8], prefix: &str) -> Vec<u8> {
    let prefixed = |attribute: &[u8]| {
        let (name, path) = str::from_utf8(attribute).ok()?.split_once('=')?;
        let path = path.trim();
        let is_path = name.trim().eq_ignore_ascii_case("path") && path.starts_with('/');
        (is_path && !has_prefix(path, prefix))
            .then(|| format!("{name}={prefix}{}", if path == "/" { "" } else { path }).into_bytes())
    };
    let parts = cookie.split(|byte| *byte == b';').enumerate();
    let parts =
        parts.map(|(index, part)| prefixed(part).filter(|_| index > 0).unwrap_or_else(|| part.into()));
    let prefixed = parts.collect::<Vec<_>>().join(&b';');
    match is_host_cookie(cookie) && prefixed != cookie {
        true => [RENAMED.as_bytes(), &prefixed].concat(),
        false => prefixed,
    }
}

fn is_host_cookie(cookie: &[u8]) -> bool {
    cookie.get(..7).is_some_and(|start| start.eq_ignore_ascii_case(b"__Host-"))
}

/// Gives a request's `__Host-` cookies back the names that `prefix_paths` changed.
pub fn restore_cookie_names(headers: &mut HeaderMap) {
    fn restore(pair: &[u8]) -> Option<&[u8]> {
        pair.trim_ascii_start().strip_prefix(RENAMED.as_bytes()).filter(|rest| is_host_cookie(rest))
    }
    if headers.contains_key(COOKIE)
        && let Entry::Occupied(mut values) = headers.entry(COOKIE)
    {
        for value in values.iter_mut() {
            let pairs = value.as_bytes().split(|byte| *byte == b';');
            if pairs.clone().any(|pair| restore(pair).is_some()) {
                let pairs: Vec<_> =
                    pairs.map(|pair| restore(pair).unwrap_or(pair.trim_ascii_start())).collect();
                if let Ok(restored) = HeaderValue::from_bytes(&pairs.join(&b"; "[..])) {
                    *value = restored;
                }
            }
        }
    }
}

/// An agent that reads `X-Forwarded-Prefix` has added it already.
fn has_prefix(path: &str, prefix: &str) -> bool {
    path.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with(['/', '?', '#']))
}

fn prefix_location(headers: &mut HeaderMap, host: &Authority, prefix: &HeaderValue) {
    let (Some(location), Ok(prefix)) = (headers.get(LOCATION), prefix.to_str()) else { return };
    let Ok(location) = str::from_utf8(location.as_bytes()) else { return };
    let path = match split_url(location) {
        Some((authority, rest)) if authority.eq_ignore_ascii_case(host.as_str()) => rest,
        None if location.starts_with('/') => location,
        _ => return,
    };
    if has_prefix(path, prefix) {
        return;
    }
    if let Ok(prefixed) = HeaderValue::from_bytes(
        format!("{}{prefix}{path}", &location[..location.len() - path.len()]).as_bytes(),
    ) {
        headers.insert(LOCATION, prefixed);
    }
}
