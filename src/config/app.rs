//! `app`: the agent behind the sidecar.

use std::fmt;
use std::str::FromStr;

use http::{HeaderValue, Uri};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Dial;
use super::yaml::Invalid;
use crate::error::quoted;
use crate::scalar::{keywords, scalar};

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct App {
    /// `http://HOST:PORT`, or a port on loopback.
    pub url: AppUrl,
    /// Where gRPC calls go, for an agent that serves them on a second port.
    pub grpc_url: Option<AppUrl>,
    #[serde(default)]
    pub speaks: Speaks,
    /// The `Host` that the agent sees: the caller's, or its own. The default is `own` for MCP.
    pub host: Option<HostMode>,
    /// A path that answers 2xx or 3xx while the agent is well. Without one, the port must accept.
    pub health: Option<String>,
    /// How header names are spelled to the agent.
    #[serde(default)]
    pub header_case: HeaderCase,
}

keywords! {
    #[derive(Default)]
    Speaks { #[default] Http = "http", Envelope = "envelope", Grpc = "grpc" }
}

keywords! {
    HostMode { Preserve = "preserve", Own = "own" }
}

keywords! {
    #[derive(Default)]
    HeaderCase { #[default] Lower = "lower", Title = "title" }
}

impl App {
    pub(super) fn complete(&mut self) -> Result<(), Invalid> {
        self.host.get_or_insert(HostMode::Preserve);
        match &self.health {
            Some(path) if !path.starts_with('/') || path.parse::<Uri>().is_err() => Err(Invalid::at(
                &["app", "health"],
                format!("{} is not a path such as /healthz", quoted(path)),
            )),
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct AppUrl {
    pub address: Dial,
    pub host: HeaderValue,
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
        Ok(Self { host: address.as_str().parse().map_err(|_| invalid())?, address })
    }
}

impl fmt::Display for AppUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http://{}", self.address)
    }
}

scalar!(AppUrl, {"type": ["string", "integer"], "examples": ["http://127.0.0.1:8080", 8080]});
