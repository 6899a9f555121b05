//! `egress`: what happens to proxied requests for hosts outside the mesh.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use http::uri::Authority;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::Host;
use crate::error::quoted;
use crate::scalar::{keywords, scalar};

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Egress {
    All(Verdict),
    Listed(AllowedHosts),
}

keywords! {
    Verdict { Pass = "pass", Deny = "deny" }
}

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AllowedHosts {
    /// The only hosts that may be reached: `HOST`, or `*.DOMAIN` for all below a domain. Either may end in `:PORT`.
    allow: Vec<HostPattern>,
}

impl Default for Egress {
    fn default() -> Self {
        Self::All(Verdict::Pass)
    }
}

impl Egress {
    pub fn allows(&self, host: &str, port: u16) -> bool {
        match self {
            Self::All(verdict) => *verdict == Verdict::Pass,
            Self::Listed(hosts) => hosts.allow.iter().any(|pattern| pattern.matches(host, port)),
        }
    }

    /// The key that refuses a host.
    pub fn key(&self) -> &'static str {
        match self {
            Self::All(_) => "egress",
            Self::Listed(_) => "egress.allow",
        }
    }
}

// By hand, since an untagged enum would only say that no variant matched.
impl<'de> Deserialize<'de> for Egress {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match Value::deserialize(from)? {
            listed @ Value::Object(_) => AllowedHosts::deserialize(listed).map(Self::Listed),
            Value::Array(_) => return Err(D::Error::custom("write a list of hosts as {allow: [HOST]}")),
            word => Verdict::deserialize(word).map(Self::All),
        }
        .map_err(D::Error::custom)
    }
}

impl JsonSchema for Egress {
    fn schema_name() -> Cow<'static, str> {
        "Egress".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [generator.subschema_for::<Verdict>(), generator.subschema_for::<AllowedHosts>()]})
    }
}

#[derive(Debug)]
struct HostPattern {
    /// In lower case. It starts with the dot if it stands for all names below it.
    name: String,
    port: Option<u16>,
}

impl HostPattern {
    fn matches(&self, host: &str, port: u16) -> bool {
        let host = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
        // A resolver may stop reading at a character that no name has.
        let is_name = || host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        self.port.is_none_or(|only| only == port)
            && (host == self.name || self.name.starts_with('.') && host.ends_with(&self.name) && is_name())
    }
}

impl FromStr for HostPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid =
            || format!("{} is not HOST or *.DOMAIN, with perhaps :PORT and no scheme or path", quoted(text));
        let (dot, rest) = text.strip_prefix("*.").map_or(("", text), |domain| (".", domain));
        let host: Authority =
            rest.parse::<Host>().ok().and_then(|host| host.to_string().parse().ok()).ok_or_else(invalid)?;
        let name = host.host().trim_end_matches('.');
        // The end of an IP address says nothing of whose it is.
        let is_numeric = name.rsplit('.').next().is_some_and(|last| last.parse::<u64>().is_ok());
        if name.is_empty() || name.contains('*') || name.starts_with('.') || !dot.is_empty() && is_numeric {
            return Err(invalid());
        }
        Ok(Self { name: format!("{dot}{name}"), port: host.port_u16() })
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.name.starts_with('.') { "*" } else { "" }, self.name)?;
        self.port.iter().try_for_each(|port| write!(f, ":{port}"))
    }
}

scalar!(HostPattern, {"type": "string", "examples": ["api.example.com", "*.example.com:443"]});

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_takes_its_own_hosts_only() {
        let takes = |pattern: &str, host, port| pattern.parse::<HostPattern>().unwrap().matches(host, port);
        assert!(takes("API.example.com.", "api.Example.com", 1) && takes("[::1]:81", "[::1]", 81));
        assert!(takes("*.example.com", "a.b.example.com.", 1));
        assert!(!takes("example.com:443", "example.com", 80) && !takes("example.com", "a.example.com", 1));
        for other in ["example.com", "notexample.com", "example.com.evil", "evil;.example.com"] {
            assert!(!takes("*.example.com", other, 1), "{other}");
        }
    }
}
