//! `app`: the agent behind the sidecar.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::str::FromStr;

use http::{HeaderValue, Uri};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::listen::{DEFAULT_OUTBOUND, Listen};
use super::openapi::{OpenApi, Operations};
use crate::config::values::{Bind, Dial, MediaType};
use crate::config::yaml::ConfigError;
use crate::error::quoted;
use crate::scalar::{self, keywords};

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct App {
    /// `http://HOST:PORT`, or a port on localhost, over IPv4 or IPv6.
    #[serde(default = "AppUrl::none", skip_serializing_if = "AppUrl::is_none")]
    pub url: AppUrl,
    /// In place of `url`: the agent is an MCP server on the standard input and output of the command after `run --`.
    #[serde(default)]
    pub stdio: bool,
    /// Where gRPC calls go, for an agent that serves them on a second port.
    pub grpc_url: Option<AppUrl>,
    /// Declares that something else protects the agent's port, so it may be reachable from the network although there are access rules.
    #[serde(default)]
    pub exposed: bool,
    #[serde(default)]
    pub speaks: Speaks,
    /// The agent's OpenAPI description, whose operations become skills: a file, or a path on the agent.
    pub openapi: Option<OpenApi>,
    /// Which of those operations count, and where they are served.
    #[serde(default, skip_serializing_if = "Operations::is_default")]
    pub operations: Operations,
    /// The `Host` that the agent sees: the caller's, or its own. The default is `own` for MCP.
    pub host: Option<HostMode>,
    /// A path that answers 2xx or 3xx while the agent is healthy. Without one, the port must accept connections.
    pub health: Option<String>,
    /// The payload encodings that the agent reads. Payloads in another are converted to the first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub accepts: Vec<MediaType>,
    /// For A2A and MCP: the only path that accepts JSON-RPC. By default the paths in the agent card, or MCP's usual paths.
    pub rpc_path: Option<String>,
    /// For A2A: whether a signed card gets the caller's address and loses its signatures, or is kept as it is.
    #[serde(default)]
    pub signed_card: SignedCard,
    /// How header names are spelled to the agent.
    #[serde(default)]
    pub header_case: HeaderCase,
}

keywords! {
    #[derive(Default)]
    Speaks { #[default] Http = "http", Envelope = "envelope", Grpc = "grpc", A2a = "a2a", Mcp = "mcp" }
}

keywords! {
    #[derive(Default)]
    SignedCard { #[default] Rewrite = "rewrite", Keep = "keep" }
}

keywords! {
    HostMode { Preserve = "preserve", Own = "own" }
}

keywords! {
    #[derive(Default)]
    HeaderCase { #[default] Lower = "lower", Title = "title" }
}

impl App {
    /// Fails for the other protocols, whose bodies are messages of their own and not payloads.
    pub(super) fn check_has_payloads(&self, key: &[&str]) -> Result<(), ConfigError> {
        match self.speaks {
            Speaks::Http | Speaks::Envelope => Ok(()),
            _ => Err(ConfigError::at(key, "needs `speaks: http` or `speaks: envelope`")),
        }
    }

    /// Fails if the agent's address is one of the sidecar's own, which would pass each call to itself.
    pub(super) fn check_is_not_own_listener(&self, listen: &Listen) -> Result<(), ConfigError> {
        let named = [
            ("outbound", listen.outbound.or(Some(DEFAULT_OUTBOUND))),
            ("inbound", listen.inbound),
            ("admin", listen.admin),
            ("metrics", listen.metrics),
        ];
        let ports = listen.ports.keys().map(|&port| ("ports", Some(Bind::loopback(port))));
        for (listener, bind) in named.into_iter().chain(ports) {
            for (key, url) in [("url", Some(&self.url)), ("grpc_url", self.grpc_url.as_ref())] {
                if let Some((url, bind)) = url.zip(bind).filter(|(url, bind)| url.reaches(*bind)) {
                    let cause = format!(
                        "{url} is the sidecar's own listener, `listen.{listener}` at {bind}; give the port that the \
                         agent itself listens on, or move that listener"
                    );
                    return Err(ConfigError::at(&["app", key], cause));
                }
            }
        }
        Ok(())
    }

    /// `folder` is that of the file that names the description.
    pub(super) fn complete_openapi(&mut self, folder: &Path) -> Result<(), ConfigError> {
        match &mut self.openapi {
            Some(openapi) => openapi.complete(folder)?,
            None if self.operations.is_default() => return Ok(()),
            None => return Err(ConfigError::at(&["app", "operations"], "needs `app.openapi`")),
        }
        self.check_has_payloads(&["app", "openapi"])?;
        self.operations.complete()
    }

    pub(super) fn complete(&mut self) -> Result<(), ConfigError> {
        if self.stdio {
            self.complete_stdio()?;
        } else if self.url.is_none() {
            return Err(ConfigError::at(
                &["app"],
                "needs `url`, or `stdio: true` for an MCP server with no port",
            ));
        }
        // MCP servers reject a foreign `Host`, to guard against DNS rebinding.
        self.host.get_or_insert(if self.speaks == Speaks::Mcp { HostMode::Own } else { HostMode::Preserve });
        if self.rpc_path.is_some() && !matches!(self.speaks, Speaks::A2a | Speaks::Mcp) {
            return Err(ConfigError::at(&["app", "rpc_path"], "needs `speaks: a2a` or `speaks: mcp`"));
        }
        if self.signed_card == SignedCard::Keep && self.speaks != Speaks::A2a {
            return Err(ConfigError::at(&["app", "signed_card"], "needs `speaks: a2a`"));
        }
        if !self.accepts.is_empty() {
            self.check_has_payloads(&["app", "accepts"])?;
        }
        check_path("health", self.health.as_deref(), "/healthz", &[])?;
        check_path("rpc_path", self.rpc_path.as_deref(), "/mcp", &['?', '#'])
    }

    fn complete_stdio(&mut self) -> Result<(), ConfigError> {
        if self.speaks != Speaks::Mcp {
            return Err(ConfigError::at(&["app", "stdio"], "needs `speaks: mcp`"));
        }
        let for_a_port = [
            ("url", !self.url.is_none()),
            ("grpc_url", self.grpc_url.is_some()),
            ("health", self.health.is_some()),
        ];
        if let Some((key, _)) = for_a_port.into_iter().find(|(_, is_set)| *is_set) {
            return Err(ConfigError::at(
                &["app", key],
                "is for an agent with a port, and one with `stdio` has none",
            ));
        }
        self.rpc_path.get_or_insert_with(|| "/mcp".into());
        Ok(())
    }
}

fn check_path(key: &str, path: Option<&str>, example: &str, unwanted: &[char]) -> Result<(), ConfigError> {
    match path {
        Some(path) if !path.starts_with('/') || path.contains(unwanted) || path.parse::<Uri>().is_err() => {
            Err(ConfigError::at(&["app", key], format!("{} is not a path such as {example}", quoted(path))))
        }
        _ => Ok(()),
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct AppUrl {
    pub address: Dial,
    pub host: HeaderValue,
    /// `localhost:PORT`, if only a port was given.
    localhost: Option<Box<str>>,
}

impl AppUrl {
    /// For an agent with no port. A user cannot write this address, and nothing can listen there.
    fn none() -> Self {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into();
        Self { address, host: HeaderValue::from_static("localhost"), localhost: None }
    }

    fn is_none(&self) -> bool {
        *self == Self::none()
    }

    /// What to connect to. A port alone is on localhost, in whichever address family the agent has chosen.
    pub fn dial(&self) -> &str {
        self.localhost.as_deref().unwrap_or(self.address.as_str())
    }

    fn reaches(&self, Bind(listener): Bind) -> bool {
        if self.is_none() {
            return false;
        }
        let Some(host) = self.dial().strip_suffix(&format!(":{}", listener.port())) else { return false };
        let (v4, v6) = (IpAddr::from(Ipv4Addr::LOCALHOST), IpAddr::from(Ipv6Addr::LOCALHOST));
        let ips = match self.dial().parse::<SocketAddr>().map(|address| address.ip().to_canonical()) {
            Ok(ip) if ip.is_unspecified() => vec![if ip.is_ipv4() { v4 } else { v6 }],
            Ok(ip) => vec![ip],
            Err(_) if host == "localhost" => vec![v4, v6],
            Err(_) => Vec::new(),
        };
        // A listener on `::` takes IPv4 too.
        let own = listener.ip();
        ips.iter().any(|ip| {
            *ip == own || own.is_unspecified() && ip.is_loopback() && (own.is_ipv6() || ip.is_ipv4())
        })
    }
}

impl FromStr for AppUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || {
            format!(
                "{} is not the agent's address; write a port, or http://HOST:PORT with no path",
                quoted(text)
            )
        };
        let lower = text.to_ascii_lowercase();
        let authority = lower.strip_prefix("http://").unwrap_or(&lower).trim_end_matches('/');
        let address: Dial = match authority.parse::<u64>() {
            Ok(port) => format!("127.0.0.1:{port}").parse(),
            Err(_) if lower.starts_with("http://") => {
                authority.parse().or_else(|_| format!("{authority}:80").parse())
            }
            Err(_) => authority.parse(),
        }
        .map_err(|_| invalid())?;
        let localhost = authority.parse::<u16>().ok().map(|port| format!("localhost:{port}").into());
        Ok(Self { host: address.as_str().parse().map_err(|_| invalid())?, address, localhost })
    }
}

impl fmt::Display for AppUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_none() { f.write_str("stdio") } else { write!(f, "http://{}", self.address) }
    }
}

impl<'de> Deserialize<'de> for AppUrl {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        scalar::parse(from)
    }
}

/// A port stays a port, as its URL would name one address family.
impl Serialize for AppUrl {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self.localhost.as_ref().and_then(|address| address.rsplit_once(':')?.1.parse().ok()) {
            Some(port) => to.serialize_u16(port),
            None => to.collect_str(self),
        }
    }
}

impl JsonSchema for AppUrl {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "AppUrl".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"type": ["string", "integer"], "examples": ["http://127.0.0.1:8080", 8080]})
    }
}
