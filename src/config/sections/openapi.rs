//! `app.openapi` and `app.operations`: the agent's OpenAPI description, and which of its operations count.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use http::uri::PathAndQuery;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::yaml::ConfigError;
use crate::error::quoted;
use crate::scalar::scalar;

/// Where an OpenAPI description is.
#[derive(Clone, Debug, PartialEq)]
pub enum OpenApi {
    File(PathBuf),
    OnAgent(PathAndQuery),
}

impl OpenApi {
    pub fn file(&self) -> Option<&Path> {
        match self {
            Self::File(file) => Some(file),
            Self::OnAgent(_) => None,
        }
    }

    /// Makes a file's path relative to `folder`, and fails if there is no such file.
    pub(super) fn complete(&mut self, folder: &Path) -> Result<(), ConfigError> {
        let Self::File(file) = self else { return Ok(()) };
        *file = folder.join(&*file);
        let cause = format!("{} is no file; a path on the agent starts with `/`", file.display());
        if file.is_file() { Ok(()) } else { Err(ConfigError::at(&["app", "openapi"], cause)) }
    }
}

impl FromStr for OpenApi {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains("://") {
            return Err(
                "a URL is never fetched; write a file, or a path on the agent such as /openapi.json".into()
            );
        }
        match text.starts_with('/') && !Path::new(text).is_file() {
            true => text
                .parse()
                .map(Self::OnAgent)
                .map_err(|_| format!("{} is no file and no path", quoted(text))),
            false => Ok(Self::File(text.into())),
        }
    }
}

impl fmt::Display for OpenApi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(file) => file.display().fmt(f),
            Self::OnAgent(path) => path.fmt(f),
        }
    }
}

scalar!(OpenApi, {"type": "string", "examples": ["/openapi.json", "openapi.yaml"]});

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Operations {
    /// Only these count. Each is a name, `tag:TAG` or `METHOD /path`, in which `*` stands for any text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub include: Option<Vec<String>>,
    /// These do not count, even if they are included.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub exclude: Vec<String>,
    /// What goes before each path, in place of the path of the description's first server. `/` is nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base_path: Option<String>,
    /// That of `app.url`, which is left out of each route.
    #[serde(skip)]
    pub app_base: crate::config::BasePath,
}

impl Operations {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn complete(&mut self) -> Result<(), ConfigError> {
        for pattern in self.include.iter_mut().flatten().chain(&mut self.exclude) {
            *pattern = match pattern.split_once(" /") {
                Some((method, path)) => {
                    format!("{} /{}", method.trim().to_ascii_uppercase(), path.trim_end())
                }
                None => pattern.trim().to_owned(),
            };
        }
        let is_path = |path: &str| {
            path.starts_with('/')
                && !path.contains(['?', '#', '{', '}', '*'])
                && path.parse::<PathAndQuery>().is_ok()
        };
        match self.base_path.as_deref().filter(|path| !is_path(path)) {
            Some(path) => Err(ConfigError::at(
                &["app", "operations", "base_path"],
                format!("{} is not a path such as /v1", quoted(path)),
            )),
            None => Ok(()),
        }
    }
}
