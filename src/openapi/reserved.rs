//! The headers and fields that no payload may set: credentials, and whatever redirects or reframes a request.

use super::document::{Document, Resolver, Version, members};
use crate::protocol::paths;

const HEADERS: [&str; 25] = [
    // OpenAPI says to ignore parameters with these names.
    "accept",
    "content-type",
    // The message's framing, and its connection.
    "accept-encoding",
    "connection",
    "content-encoding",
    "content-length",
    "expect",
    "http2-settings",
    "keep-alive",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    // Where a request goes, and where it came from.
    "forwarded",
    "host",
    "proxy",
    "via",
    "x-host",
    "x-real-ip",
    "x-rewrite-url",
    "x-script-name",
    // The method, besides those that start with `x-http-method`.
    "x-method-override",
    // The trace, which also carries the handle of the call.
    "baggage",
    "traceparent",
    "tracestate",
];
const HEADER_STARTS: [&str; 6] =
    ["envelope-", "sidecar-", "proxy-", "x-forwarded-", "x-http-method", "x-original-"];
/// Credentials, even where the description has no security scheme for them.
const HEADER_ENDINGS: [&str; 6] =
    ["authorization", "cookie", "api-key", "apikey", "auth-token", "access-token"];

#[derive(Default)]
pub struct Reserved {
    /// Those of the description's security schemes, each in its `canonical` form.
    headers: Vec<String>,
    fields: Vec<String>,
}

impl Reserved {
    pub fn new(document: &Document) -> Self {
        let pointer = match document.version {
            Version::Swagger2 => "/securityDefinitions",
            _ => "/components/securitySchemes",
        };
        let (mut reserved, resolver) = (Self::default(), Resolver::new(document));
        for (_, scheme) in members(&document.get(pointer).unwrap_or_default()) {
            let scheme = resolver.resolve(scheme.clone()).unwrap_or_default();
            let word = |key: &str| canonical(scheme[key].as_str().unwrap_or_default());
            match (&*word("type"), &*word("in")) {
                ("apikey", "header") => reserved.headers.push(word("name")),
                ("apikey", "query") => reserved.fields.push(word("name")),
                // RFC 6750 lets a bearer token come in a query or a form.
                ("oauth2" | "openidconnect" | "http", _) => reserved.fields.push(canonical("access_token")),
                _ => {}
            }
        }
        reserved
    }

    pub fn has_header(&self, name: &str) -> bool {
        let name = canonical(name);
        HEADERS.contains(&&*name)
            || HEADER_STARTS.iter().any(|start| name.starts_with(start))
            || HEADER_ENDINGS.iter().any(|ending| name.ends_with(ending))
            || self.headers.contains(&name)
    }

    /// For a name in a query or a form.
    pub fn has_field(&self, name: &str) -> bool {
        paths::is_method_field(name) || !self.fields.is_empty() && self.fields.contains(&field_name(name))
    }
}

/// The field that a server may read `name` as. Many make `a[]` and `a[b]` a part of `a`.
pub fn field_name(name: &str) -> String {
    canonical(name.split(['[', ']', '\0']).find(|part| !part.is_empty()).unwrap_or_default())
}

/// CGI and PHP read `-`, `_`, `.` and a space alike, and ASP.NET ignores letter case.
fn canonical(name: &str) -> String {
    name.trim().to_lowercase().replace(['_', '.', ' '], "-")
}
