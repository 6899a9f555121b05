//! Reads an MCP server's OAuth metadata, in the places where its clients would look.

use bytes::Bytes;
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, USER_AGENT, WWW_AUTHENTICATE};
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, Method, Response};
use serde_json::{Map, Value};
use url::{Host, Url};

use super::client::SSE_PATH;
use crate::config::Config;
use crate::error::{Code, Result, quoted};
use crate::inbound::app::AppClient;
use crate::inbound::endpoint_cache::{AuthServer, EndpointInfo, EndpointQuery};
use crate::protocol::mcp::well_known::{OPENID, RESOURCE, SERVER};
use crate::protocol::paths;
use crate::timeout;
use crate::transport::outside::Dialer;
use crate::transport::{Body, BodyBuffer, Head, web};

const MAX_DOCUMENT: usize = 256 << 10;
/// The endpoints of an authorization server that a client uses.
pub(super) const ENDPOINTS: [&str; 4] =
    ["authorization_endpoint", "token_endpoint", "registration_endpoint", "revocation_endpoint"];

pub(super) type OAuthMetadata = Map<String, Value>;

/// The authorization server that the agent itself serves, if any.
pub(super) async fn own_server(
    app: &AppClient,
    config: &Config,
    buffer: &BodyBuffer,
    head: &Head,
) -> Result<Option<AuthServer>> {
    let key = app.cache_key(head, EndpointQuery::AuthServer);
    let ask = || async {
        let server = app.with_timeout(find_own_server(app, config, buffer)).await?;
        Ok(server.map_or(EndpointInfo::None, EndpointInfo::AuthServer))
    };
    let is_found = |answer: &EndpointInfo| matches!(answer, EndpointInfo::AuthServer(_));
    match &*app.endpoints.get_or_ask(key, &is_found, ask).await? {
        EndpointInfo::AuthServer(server) => Ok(Some(server.clone())),
        _ => Ok(None),
    }
}

async fn find_own_server(
    app: &AppClient,
    config: &Config,
    buffer: &BodyBuffer,
) -> Result<Option<AuthServer>> {
    let client = MetadataClient { app, config, buffer, host: None };
    let mut resource = None;
    for path in client.mcp_paths() {
        resource = client.resource(path).await?;
        if resource.is_some() {
            break;
        }
    }
    let resource = resource.unwrap_or_default();
    let named = issuers(&resource).next().and_then(|issuer| Url::parse(issuer).ok());
    for path in metadata_paths(named.as_ref().map_or("", Url::path)) {
        let Some(document) = client.ask_agent(&path).await? else { continue };
        // Some servers also serve a copy of another authorization server's metadata.
        let is_own = |issuer: &Url| {
            client.is_agent(issuer)
                || url_in(&resource, "resource").is_some_and(|own| own.origin() == issuer.origin())
        };
        return Ok(url_in(&document, "issuer").filter(is_own).map(|issuer| {
            let endpoints = ENDPOINTS.iter().filter_map(|key| url_in(&document, key));
            let paths =
                endpoints.filter(|url| url.origin() == issuer.origin()).map(|url| url.path().to_owned());
            AuthServer { paths: paths.collect(), issuer }
        }));
    }
    Ok(None)
}

pub(super) struct MetadataClient<'a> {
    pub app: &'a AppClient,
    pub config: &'a Config,
    pub buffer: &'a BodyBuffer,
    /// By default the agent's address.
    pub host: Option<&'a Authority>,
}

impl MetadataClient<'_> {
    fn mcp_paths(&self) -> Vec<&str> {
        self.app.config.rpc_path.as_deref().map_or(vec!["/mcp", SSE_PATH, "/"], |path| vec![path])
    }

    /// Whether `url` has the address at which the agent is called.
    pub fn is_agent(&self, url: &Url) -> bool {
        let authority =
            format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(0));
        let is_local = match url.host() {
            Some(Host::Domain(name)) => name == "localhost",
            Some(Host::Ipv4(ip)) => ip.is_loopback() || ip.is_unspecified(),
            Some(Host::Ipv6(ip)) => ip.is_loopback() || ip.is_unspecified(),
            None => false,
        };
        let own = self.app.config.url.address.as_str();
        authority == own
            || is_local && own.rsplit(':').next() == authority.rsplit(':').next()
            || self.host.is_some_and(|host| url.authority() == host.as_str())
    }

    /// The metadata of the resource at `path`.
    pub async fn resource(&self, path: &str) -> Result<Option<OAuthMetadata>> {
        if !path.is_empty() && !is_plain(path) {
            return Ok(None);
        }
        let is_resource = |document: &OAuthMetadata| document.contains_key("resource");
        let named = self.challenge(path).await?;
        let usual = [format!("{RESOURCE}{}", path.trim_end_matches('/')), RESOURCE.to_owned()];
        for candidate in named.iter().map(Url::path).chain(usual.iter().map(String::as_str)) {
            if let Some(document) = self.ask_agent(candidate).await?.filter(is_resource) {
                return Ok(Some(document));
            }
        }
        // Asked again without the caller's `Host`, from which an agent may make that URL.
        let named = if named.is_some() {
            MetadataClient { host: None, ..*self }.challenge(path).await?
        } else {
            None
        };
        match named.filter(|url| !self.is_agent(url)) {
            Some(url) => Ok(self.ask_outside(&url).await?.filter(is_resource)),
            None => Ok(None),
        }
    }

    /// Where the MCP endpoint says that its metadata is. Nothing is posted to any other path.
    async fn challenge(&self, path: &str) -> Result<Option<Url>> {
        const PING: &[u8] = br#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#;
        if !self.mcp_paths().iter().any(|known| paths::is_same(known, path)) {
            return Ok(None);
        }
        let mut head = self.app.own_request(Method::GET, self.host, path)?;
        head.headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        let mut body = Body::default();
        if path != SSE_PATH {
            (head.method, body) = (Method::POST, Bytes::from_static(PING).into());
            head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            head.headers.insert(CONTENT_LENGTH, PING.len().into());
        }
        let response = self.app.with_timeout(self.app.send(head, body)).await?;
        let mut challenges = response.headers().get_all(WWW_AUTHENTICATE).iter();
        Ok(challenges.find_map(|challenge| Url::parse(metadata_url(challenge.to_str().ok()?)?).ok()))
    }

    /// The metadata of an authorization server other than the agent.
    pub async fn server(&self, issuer: &str) -> Result<OAuthMetadata> {
        let missing = || Code::NotFound.because(format!("the issuer {} has no metadata", quoted(issuer)));
        let mut url = Url::parse(issuer).map_err(|_| missing())?;
        for path in metadata_paths(url.path()) {
            url.set_path(&path);
            let is_its = |document: &OAuthMetadata| {
                document
                    .get("issuer")
                    .and_then(Value::as_str)
                    .is_some_and(|named| paths::is_same(named, issuer))
            };
            if let Some(document) = self.ask_outside(&url).await?.filter(is_its) {
                return Ok(document);
            }
        }
        Err(missing())
    }

    pub async fn ask_agent(&self, path: &str) -> Result<Option<OAuthMetadata>> {
        let mut head = self.app.own_request(Method::GET, self.host, path)?;
        head.headers.extend(wants_json());
        self.app
            .with_timeout(async { self.document(self.app.send(head, Body::default()).await?).await })
            .await
    }

    async fn ask_outside(&self, url: &Url) -> Result<Option<OAuthMetadata>> {
        self.document(self.send_outside(Method::GET, url, HeaderMap::new(), Bytes::new()).await?).await
    }

    /// `url` must come from the agent's metadata, never from a caller. The response is whole.
    pub async fn send_outside(
        &self,
        method: Method,
        url: &Url,
        mut headers: HeaderMap,
        body: Bytes,
    ) -> Result<Response<Body>> {
        const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);
        let origin = url.origin().ascii_serialization();
        if !self
            .config
            .egress
            .allows(url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(0))
        {
            return Err(Code::Forbidden
                .because(format!("{origin} is outside the mesh"))
                .key(self.config.egress.key()));
        }
        headers.extend(wants_json());
        let uri = url.as_str().parse().map_err(|error| Code::AppUnreachable.because(error))?;
        let exchange = async {
            let mut response = web::send(Dialer::new(&uri, None)?, method, &uri, headers, body).await?;
            let buffered = self.buffer.peek(response.body_mut(), MAX_DOCUMENT).await?;
            buffered.map(|_| response).ok_or_else(|| Code::TooLarge.because("its response is over 256 KiB"))
        };
        // Not of the class `system`, since the agent's instance is not at fault.
        timeout::within(TIMEOUT, exchange).await.map_err(|error| {
            error.with_code(Code::Overloaded).about(format_args!("the authorization server {origin}"))
        })
    }

    async fn document(&self, mut response: Response<Body>) -> Result<Option<OAuthMetadata>> {
        if !response.status().is_success() || crate::transport::headers::is_event_stream(response.headers()) {
            return Ok(None);
        }
        let buffered = self.buffer.peek(response.body_mut(), MAX_DOCUMENT).await?;
        Ok(buffered.and_then(|json| serde_json::from_slice(&json).ok()))
    }
}

fn wants_json() -> HeaderMap {
    let headers = [(ACCEPT, "application/json"), (ACCEPT_ENCODING, "identity"), (USER_AGENT, "a2a-sidecar")];
    headers.map(|(name, value)| (name, HeaderValue::from_static(value))).into_iter().collect()
}

/// In the order in which MCP has a client try them.
fn metadata_paths(issuer_path: &str) -> Vec<String> {
    let path = issuer_path.trim_end_matches('/');
    let mut paths = vec![format!("{SERVER}{path}"), format!("{OPENID}{path}"), format!("{path}{OPENID}")];
    paths.dedup();
    paths
}

pub(super) fn issuers(resource: &OAuthMetadata) -> impl Iterator<Item = &str> {
    resource
        .get("authorization_servers")
        .and_then(Value::as_array)
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
}

pub(super) fn url_in(document: &OAuthMetadata, key: &str) -> Option<Url> {
    Url::parse(document.get(key)?.as_str()?).ok()
}

/// The `resource_metadata` of a `WWW-Authenticate` header.
pub(super) fn metadata_url(challenge: &str) -> Option<&str> {
    let (_, value) = challenge.split_once("resource_metadata=")?;
    let url = match value.strip_prefix('"') {
        Some(quoted) => quoted.split('"').next(),
        None => value.split([',', ' ']).next(),
    };
    url.filter(|url| !url.is_empty())
}

/// Whether every server reads the path as it is written.
pub(super) fn is_plain(path: &str) -> bool {
    path.starts_with('/')
        && path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-_.~".contains(&byte))
        && !path.split('/').any(|segment| segment == "." || segment == "..")
}
