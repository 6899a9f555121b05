//! The web page. Its files are part of the binary, so it works offline.

use http::header::{
    AUTHORIZATION, CACHE_CONTROL, CONTENT_SECURITY_POLICY, COOKIE, ORIGIN, REFERER, X_CONTENT_TYPE_OPTIONS,
    X_FRAME_OPTIONS,
};
use http::{HeaderMap, HeaderValue, Response, StatusCode};

use crate::transport::{self, Body};

/// The page shows agents' text and can replay and drop messages and run skills. So it runs only its own scripts, may turn no
/// string into markup, talks only to this listener, and cannot be framed.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[("/", include_str!("web/index.html")), $((concat!("/web/", $name), include_str!(concat!("web/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = files![
    "actions.js",
    "api.js",
    "call-filter.js",
    "catalog.js",
    "dead-letters.js",
    "dom.js",
    "failures.js",
    "figures.css",
    "format.js",
    "graph.js",
    "icon.svg",
    "layout.js",
    "live.js",
    "main.js",
    "mesh.js",
    "message.js",
    "overview.js",
    "page.css",
    "parts.js",
    "plot.js",
    "probe.js",
    "replicas.js",
    "run.js",
    "schema.js",
    "series.js",
    "skill.js",
    "tap.js",
    "waiting.js",
    "workflows.js",
];

/// The page runs a skill as this sidecar's agent. The recipient must not get the browser's cookies or a proxy's
/// credentials, nor refuse the call for its `Origin`.
pub fn remove_browser_headers(headers: &mut HeaderMap) {
    for name in [AUTHORIZATION, COOKIE, ORIGIN, REFERER] {
        headers.remove(name);
    }
    for part in ["dest", "mode", "site"] {
        headers.remove(format!("sec-fetch-{part}"));
    }
}

pub fn file(path: &str) -> Option<Response<Body>> {
    let &(_, text) = FILES.iter().find(|(name, _)| *name == path)?;
    let content_type = match path.rsplit_once('.') {
        Some((_, "js")) => "text/javascript; charset=utf-8",
        Some((_, "css")) => "text/css; charset=utf-8",
        Some((_, "svg")) => "image/svg+xml",
        _ => "text/html; charset=utf-8",
    };
    let mut response = transport::response(StatusCode::OK, content_type, text);
    for (name, value) in [
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_FRAME_OPTIONS, "DENY"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // After an upgrade, a browser must not mix old files with new.
        (CACHE_CONTROL, "no-cache"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    Some(response)
}
