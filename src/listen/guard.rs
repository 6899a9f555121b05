//! Keeps web pages away from the listeners that act with the agent's identity.

use http::header::ORIGIN;
use http::uri::Authority;
use http::{HeaderMap, Method};

use crate::config::{Config, is_loopback};
use crate::error::{Code, Error, Result, quoted};
use crate::transport::Head;

/// Whether `check_host` or `check_origin` made this error.
pub fn is_refusal(error: &Error) -> bool {
    error.code == Code::Forbidden && matches!(error.key.as_deref(), Some("hosts" | "listen.origins"))
}

/// Refuses a foreign `Host`, as a page sends after DNS rebinding has pointed its name at loopback.
pub fn check_host(config: &Config, host: &Authority) -> Result<()> {
    let is_host = |origin: &String| {
        origin.split_once("://").is_some_and(|(_, name)| name.eq_ignore_ascii_case(host.as_str()))
    };
    if is_loopback(host) || config.listen.origins.iter().any(is_host) {
        return Ok(());
    }
    tracing::debug!("`Host` is not loopback, an agent's, or in `hosts` or `listen.origins`");
    Err(Code::Forbidden
        .because(format!("the host {} is neither loopback nor an agent's", quoted(host.as_str())))
        .key("hosts"))
}

/// Refuses a request that a page of another site made.
pub fn check_origin(config: &Config, host: &Authority, headers: &HeaderMap) -> Result<()> {
    let cause = match headers
        .get(ORIGIN)
        .map(|origin| String::from_utf8_lossy(origin.as_bytes()).to_ascii_lowercase())
    {
        Some(origin) if config.listen.origins.contains(&origin) => return Ok(()),
        // WebSocket libraries send the URL that they call as their origin.
        Some(origin)
            if origin
                .strip_prefix("http://")
                .is_some_and(|name| name.eq_ignore_ascii_case(host.as_str())) =>
        {
            return Ok(());
        }
        Some(origin) => format!("pages from {} may not use this sidecar", quoted(&origin)),
        // An image or a link on a page has no `Origin`, but a browser still says where it came from.
        None if headers
            .get(SEC_FETCH_SITE)
            .is_some_and(|site| site == "cross-site" || site == "same-site") =>
        {
            "pages of other sites may not use this sidecar".to_owned()
        }
        None => return Ok(()),
    };
    tracing::debug!("the request comes from a web page that is not in `listen.origins`");
    Err(Code::Forbidden.because(cause).key("listen.origins"))
}

/// Whether the user has followed a link to `/` from another port of loopback, as from one sidecar's page to
/// another's. The page that links can read nothing of the response, and what serves it is on this machine.
pub fn is_local_link_to_root(head: &Head) -> bool {
    let has = |name: &str, value: &str| head.headers.get(name).is_some_and(|sent| sent == value);
    head.method == Method::GET
        && head.target.path() == "/"
        && is_loopback(&head.host)
        && has(SEC_FETCH_SITE.as_str(), "same-site")
        && has("sec-fetch-dest", "document")
}

const SEC_FETCH_SITE: http::HeaderName = http::HeaderName::from_static("sec-fetch-site");
