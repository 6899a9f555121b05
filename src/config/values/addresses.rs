//! Addresses to listen on and to connect to.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use http::Uri;
use http::uri::Authority;

use crate::error::quoted;
use crate::scalar::scalar;

/// An address to listen on. A port alone means loopback, and port 0 a free one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bind(pub SocketAddr);

impl Bind {
    pub const fn loopback(port: u16) -> Self {
        Self(SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), port))
    }

    pub const fn all_interfaces(port: u16) -> Self {
        Self(SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), port))
    }
}

impl FromStr for Bind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.to_ascii_lowercase();
        let port = lower.strip_prefix("localhost:").unwrap_or(&lower).parse().map(Self::loopback);
        port.or_else(|_| text.parse().map(Self)).map_err(|_| {
            format!("{} is not an address to listen on; write IP:PORT, as in 127.0.0.1:15001", quoted(text))
        })
    }
}

impl fmt::Display for Bind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An address to dial: a host name or IP address, and a port.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Dial(String);

impl Dial {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<SocketAddr> for Dial {
    fn from(address: SocketAddr) -> Self {
        Self(address.to_string())
    }
}

impl FromStr for Dial {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let authority = text.parse::<Authority>().ok();
        match authority.filter(|a| {
            a.port_u16().is_some_and(|port| port > 0) && !a.host().is_empty() && !text.contains('@')
        }) {
            Some(_) => Ok(Self(text.to_ascii_lowercase())),
            None => Err(format!("{} is not an address to dial; write HOST:PORT", quoted(text))),
        }
    }
}

impl fmt::Display for Dial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub fn is_loopback(host: &Authority) -> bool {
    let name = host.host();
    name == "127.0.0.1"
        || name.eq_ignore_ascii_case("localhost")
        || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

/// A URL that keys or secrets may travel to. The error does not quote it, as it may hold one.
pub fn secure_url(text: &str) -> Result<Uri, String> {
    let url = text.trim().parse::<Uri>().ok();
    let is_secure = |url: &Uri| match (url.scheme_str(), url.authority()) {
        (_, Some(host)) if host.as_str().contains('@') => false,
        (Some("https"), Some(_)) => true,
        (Some("http"), Some(host)) => is_loopback(host),
        _ => false,
    };
    url.filter(is_secure).ok_or("expected an https:// URL with no user, or http:// on loopback".into())
}

scalar!(Bind, {"type": ["string", "integer"], "examples": ["127.0.0.1:15001"]});
scalar!(Dial, {"type": "string", "examples": ["10.0.0.7:15002"]});
