//! The keys of `app` with which a sidecar stands in for an agent outside the mesh.

use std::collections::BTreeMap;
use std::fmt;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::str::FromStr;

use http::{HeaderName, HeaderValue};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::App;
use crate::config::values::secure_url;
use crate::config::yaml::{ConfigError, SourceMaps};
use crate::error::quoted;
use crate::scalar::{keywords, scalar};

/// The sidecar sets these itself.
const OWN_HEADERS: [&str; 6] = ["host", "content-length", "transfer-encoding", "connection", "upgrade", "te"];

/// OAuth's client credentials grant.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OAuthClient {
    pub token_url: String,
    pub client_id: String,
    pub client_secret: Secret,
    #[serde(default)]
    pub scopes: Vec<String>,
    /// Further parameters of the token request, such as `audience` or `resource`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub params: BTreeMap<String, String>,
    /// Whether the id and the secret go in the `Authorization` header or in the form.
    #[serde(default)]
    pub auth: ClientAuthMethod,
    /// A file with the authorities of `token_url`'s certificate, in PEM. By default `app.ca` on the agent's host, and else the system's.
    pub ca: Option<PathBuf>,
}

keywords! {
    #[derive(Default)]
    ClientAuthMethod { #[default] Basic = "basic", Post = "post" }
}

/// A value that is never printed.
#[derive(Clone, PartialEq)]
pub struct Secret(String);

impl Secret {
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl FromStr for Secret {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match HeaderValue::from_str(text) {
            _ if text.is_empty() => Err("is empty"),
            Ok(_) => Ok(Self(text.to_owned())),
            Err(_) => Err("has a line break or another control character"),
        }
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("hidden")
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

scalar!(Secret, {"type": ["string", "number"]});

/// What is in the files of `ca`, `cert`, `key` and `oauth.ca`.
#[derive(Clone, Default, PartialEq)]
pub struct PemFiles(BTreeMap<PathBuf, Vec<u8>>);

impl PemFiles {
    /// `check` tolerates a missing file, as a config is often checked away from its secrets.
    pub fn get(&self, file: &Option<PathBuf>) -> anyhow::Result<Option<&[u8]>> {
        let Some(file) = file else { return Ok(None) };
        let pem = self.0.get(file).ok_or_else(|| anyhow::anyhow!("{} is not there", file.display()))?;
        Ok(Some(pem))
    }
}

impl fmt::Debug for PemFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.keys()).finish()
    }
}

impl App {
    /// Whether the agent belongs to someone else, so that what is the mesh's own stays inside.
    pub fn is_outside(&self) -> bool {
        self.url.is_tls || self.has_credentials()
    }

    pub fn has_credentials(&self) -> bool {
        !self.headers.is_empty() || self.oauth.is_some() || self.cert.is_some()
    }

    /// Whether `pass_headers` has `name`.
    pub fn passes(&self, name: &str) -> bool {
        let fits = |listed: &String| {
            listed.strip_suffix('*').map_or(listed == name, |start| name.starts_with(start))
        };
        self.pass_headers.iter().any(fits)
    }

    pub fn pem_files(&self) -> impl Iterator<Item = PathBuf> {
        let of_oauth = self.oauth.as_ref().and_then(|oauth| oauth.ca.clone());
        [self.ca.clone(), self.cert.clone(), self.key.clone(), of_oauth].into_iter().flatten()
    }

    pub(super) fn complete_credentials(&mut self, source_maps: &SourceMaps) -> Result<(), ConfigError> {
        let invalid = |key, cause: &str| Err(ConfigError::at(&["app", key], cause));
        let for_tls = [("ca", &self.ca), ("cert", &self.cert), ("key", &self.key)];
        if let Some((key, _)) = for_tls.into_iter().find(|(_, file)| file.is_some() && !self.url.is_tls) {
            return invalid(key, "needs an `app.url` with https://");
        } else if self.cert.is_some() != self.key.is_some() {
            return invalid(if self.cert.is_some() { "cert" } else { "key" }, "give both `cert` and `key`");
        } else if self.grpc_url.as_ref().is_some_and(|url| self.is_outside() || !url.is_plain()) {
            return invalid(
                "grpc_url",
                "is for a second plain port; an outside agent gets gRPC at `app.url`",
            );
        } else if self.stdio && self.is_outside() {
            return invalid(
                "stdio",
                "takes no `headers` or `oauth`; give the server its secrets in variables",
            );
        }
        self.pass_headers.iter_mut().for_each(|name| name.make_ascii_lowercase());
        self.check_headers()?;
        if let Some(oauth) = &self.oauth {
            secure_url(&oauth.token_url)
                .map_err(|cause| ConfigError::at(&["app", "oauth", "token_url"], cause))?;
        }
        let of_oauth = self.oauth.as_mut().map(|oauth| (&["app", "oauth", "ca"][..], &mut oauth.ca));
        let own = [
            (&["app", "ca"][..], &mut self.ca),
            (&["app", "cert"], &mut self.cert),
            (&["app", "key"], &mut self.key),
        ];
        for (key, file) in own.into_iter().chain(of_oauth) {
            let Some(file) = file else { continue };
            *file = source_maps.folder_of(key).join(&*file);
            match std::fs::read(&*file) {
                Ok(pem) => drop(self.pem.0.insert(file.clone(), pem)),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(ConfigError::at(key, format!("{}: {error}", file.display()))),
            }
        }
        Ok(())
    }

    fn check_headers(&self) -> Result<(), ConfigError> {
        for name in self.headers.keys() {
            let cause = match HeaderName::try_from(name) {
                Err(_) => format!("{} is not a header's name", quoted(name)),
                Ok(name) if OWN_HEADERS.contains(&name.as_str()) => {
                    "the sidecar sets this header itself".into()
                }
                Ok(name) if name == "authorization" && self.oauth.is_some() => {
                    "`oauth` sets this header".into()
                }
                Ok(_) => continue,
            };
            return Err(ConfigError::at(&["app", "headers", name], cause));
        }
        Ok(())
    }
}
