//! Connections to hosts outside the mesh: through the proxy of the sidecar's own environment, and with the web's TLS.

use std::sync::{Arc, LazyLock};

use anyhow::Context;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::uri::Authority;
use http::{Method, Request, Uri};
use hyper_rustls::ConfigBuilderExt;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio_rustls::TlsConnector;

use super::http1::client::{CONNECT_TIMEOUT, connect};
use super::{Body, Io};
use crate::config::is_loopback;
use crate::error::{Code, Error, Result, with_sources};
use crate::proxy_env::upstream::{self, Traffic, UpstreamProxy};
use crate::{identity, panics, timeout};

/// The protocols' names in TLS.
pub const HTTP1: &[u8] = b"http/1.1";
pub const HTTP2: &[u8] = b"h2";

/// `ca` replaces the system's authorities, and `own` is a certificate and its key. All are in PEM.
pub fn tls_config(ca: Option<&[u8]>, own: Option<(&[u8], &[u8])>) -> anyhow::Result<Arc<ClientConfig>> {
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let builder =
        ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
    let builder = match ca {
        Some(ca) => builder.with_root_certificates(identity::roots(ca).context("`ca`")?),
        None => builder.with_native_roots().context("the system has no trusted authorities")?,
    };
    let Some((cert, key)) = own else { return Ok(builder.with_no_client_auth().into()) };
    let (chain, key) =
        (identity::certificates(cert).context("`cert`")?, identity::private_key(key).context("`key`")?);
    Ok(builder.with_client_auth_cert(chain, key).context("`key` does not belong to `cert`")?.into())
}

/// Opens connections to the server of one URL.
#[derive(Clone)]
pub struct Dialer {
    /// With its port.
    host: Authority,
    tls: Option<Arc<ClientConfig>>,
    may_use_proxy: bool,
}

impl Dialer {
    /// `tls` is for an `https` URL, and by default trusts the system's authorities. Only such a URL uses a proxy.
    pub fn new(url: &Uri, tls: Option<Arc<ClientConfig>>) -> Result<Self> {
        static SYSTEM: LazyLock<Result<Arc<ClientConfig>>> = LazyLock::new(|| {
            tls_config(None, None)
                .map_err(|error| Code::Unreachable.because(format!("cannot set up TLS: {error:#}")))
        });
        let is_tls = url.scheme_str() == Some("https");
        let port = url.port_u16().unwrap_or(if is_tls { 443 } else { 80 });
        let host = format!("{}:{port}", url.host().unwrap_or_default()).parse();
        Ok(Self {
            host: host.map_err(|_| Code::InvalidRequest.because("the URL has no host"))?,
            tls: is_tls.then(|| tls.map_or_else(|| SYSTEM.clone(), Ok)).transpose()?,
            may_use_proxy: is_tls,
        })
    }

    /// For `HOST:PORT`, with no TLS.
    pub fn plain(address: &str) -> Self {
        Self {
            host: address.parse().unwrap_or(Authority::from_static("localhost:0")),
            tls: None,
            may_use_proxy: false,
        }
    }

    pub fn without_proxy(self) -> Self {
        Self { may_use_proxy: false, ..self }
    }

    pub fn is_tls(&self) -> bool {
        self.tls.is_some()
    }

    /// Offers `protocols` in TLS, and says whether the server chose HTTP/2.
    pub async fn dial(&self, protocols: &[&[u8]]) -> Result<(Box<dyn Io>, bool)> {
        let proxy = if self.may_use_proxy { proxy_for(&self.host, Traffic::HttpsTunnel)? } else { None };
        let stream = open(&self.host, proxy).await.map_err(|error| match proxy {
            Some(proxy) => error.about(format_args!("through the proxy {}", proxy.host)),
            None => error,
        })?;
        let Some(tls) = &self.tls else { return Ok((stream, false)) };
        let failure =
            |cause: &dyn std::fmt::Display| Code::Unreachable.because(format!("TLS failed: {cause}"));
        let name = ServerName::try_from(self.host.host().trim_matches(['[', ']']).to_owned());
        let connector = TlsConnector::from(tls.clone());
        let connector = connector.with_alpn(protocols.iter().map(|protocol| protocol.to_vec()).collect());
        let handshake = connector.connect(name.map_err(|error| failure(&error))?, stream);
        let handshake = async { handshake.await.map_err(|error| failure(&error)) };
        let stream = timeout::within_or(CONNECT_TIMEOUT, handshake, no_answer).await?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(HTTP2);
        Ok((Box::new(stream), is_http2))
    }
}

/// The proxy that leads to `host`, if any.
pub fn proxy_for(host: &Authority, traffic: Traffic) -> Result<Option<&'static UpstreamProxy>> {
    let Some(setting) = upstream::setting_for(host, traffic).filter(|_| !is_loopback(host)) else {
        return Ok(None);
    };
    // The value stays out of the message, as it may contain a password.
    let proxy = setting.proxy.as_ref().ok_or_else(|| {
        Code::Unreachable.because(format!(
            "the sidecar's `{}` is not http://[USER:PASSWORD@]HOST:PORT, with the password percent-encoded; it can \
             use no other kind of proxy",
            setting.name
        ))
    })?;
    Ok(Some(proxy))
}

/// A stream of bytes to `host`.
pub async fn open(host: &Authority, proxy: Option<&UpstreamProxy>) -> Result<Box<dyn Io>> {
    match proxy {
        None => Ok(Box::new(connect(&address(host)).await?)),
        Some(proxy) => timeout::within_or(CONNECT_TIMEOUT, tunnel_through(proxy, host), no_answer).await,
    }
}

async fn tunnel_through(proxy: &UpstreamProxy, host: &Authority) -> Result<Box<dyn Io>> {
    let failure = |error: hyper::Error| Code::Unreachable.because(with_sources(&error));
    let mut request =
        Request::builder().method(Method::CONNECT).uri(address(host)).header(HOST, address(host));
    if let Some(credentials) = &proxy.credentials {
        request = request.header(PROXY_AUTHORIZATION, credentials);
    }
    let request = request.body(Body::default()).map_err(|error| Code::InvalidRequest.because(error))?;
    let stream = TokioIo::new(connect(&address(&proxy.host)).await?);
    let handshake = hyper::client::conn::http1::Builder::new().title_case_headers(true).handshake(stream);
    let (mut sender, connection) = handshake.await.map_err(failure)?;
    tokio::spawn(panics::contained(connection.with_upgrades()));
    let response = sender.send_request(request).await.map_err(failure)?;
    if !response.status().is_success() {
        return Err(Code::Unreachable.because(format!("it answered {}", response.status())));
    }
    Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await.map_err(failure)?)))
}

pub fn address(host: &Authority) -> String {
    format!("{}:{}", host.host(), host.port_u16().unwrap_or(80))
}

fn no_answer() -> Error {
    Code::Unreachable.because(timeout::no_answer(CONNECT_TIMEOUT))
}
