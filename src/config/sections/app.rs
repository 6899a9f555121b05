//! `app`: the agent behind the sidecar.

use std::collections::BTreeMap;
use std::path::Path;
use std::path::PathBuf;

use http::Uri;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::app_credentials::{OAuthClient, PemFiles, Secret};
use super::app_url::AppUrl;
use super::listen::{DEFAULT_OUTBOUND, Listen};
use super::openapi::{OpenApi, Operations};
use crate::config::values::{Bind, MediaType};
use crate::config::yaml::ConfigError;
use crate::error::quoted;
use crate::scalar::keywords;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct App {
    /// A port on localhost, over IPv4 or IPv6, or an `http://` or `https://` URL, which may have a base path.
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
    /// The `Host` that the agent sees: the caller's, or its own. The default is `own` for MCP and for an outside agent.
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
    /// For an outside agent: headers that every request gets, such as an API key. Callers never see them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, Secret>,
    /// For an outside agent: how to get its access tokens.
    pub oauth: Option<OAuthClient>,
    /// Callers' credentials and mesh headers that an outside agent gets all the same. A name may end in `*`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pass_headers: Vec<String>,
    /// A file with the authorities of the agent's HTTPS certificate, in PEM. By default the system's.
    pub ca: Option<PathBuf>,
    /// A file with a client certificate to show the agent, in PEM.
    pub cert: Option<PathBuf>,
    /// A file with that certificate's key.
    pub key: Option<PathBuf>,
    #[serde(skip)]
    pub pem: PemFiles,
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
        let needs_own_host = self.speaks == Speaks::Mcp || self.is_outside();
        self.host.get_or_insert(if needs_own_host { HostMode::Own } else { HostMode::Preserve });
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
