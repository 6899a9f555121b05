//! Finds a running sidecar and talks to it.

use std::net::SocketAddr;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use http::header::{CONTENT_TYPE, HOST};
use http::{Method, Request, Response};

use crate::config::{AppUrl, Bind, DEFAULT_ADMIN, DEFAULT_OUTBOUND, Limits, Size};
use crate::discovery::{Entry, LocalMesh};
use crate::envelope::Agent;
use crate::transport::{Body, Holder, http1_client};

/// Which sidecar a command is for.
#[derive(clap::Args)]
pub struct Which {
    /// Use the local mesh's sidecar of this agent
    #[arg(long, global = true, value_name = "NAME", value_parser = any_version, conflicts_with = "admin")]
    agent: Option<Agent>,
    /// Use the sidecar with this admin address
    #[arg(long, global = true, value_name = "ADDR")]
    admin: Option<Bind>,
}

/// `NAME` for any of its versions, `NAME/VERSION`, or a URI.
pub fn any_version(text: &str) -> Result<Agent, String> {
    if text.contains("://") { text.parse() } else { format!("agent://{text}").parse() }
}

impl Which {
    /// The outbound address. With no flag it is `A2A_SIDECAR_URL`'s, or else the default.
    pub fn outbound(&self) -> Result<String> {
        if let Some(admin) = self.admin {
            let entry = request(&admin.to_string(), Method::GET, "/sidecar", Bytes::new())?;
            let entry: Entry = serde_json::from_slice(entry.body())
                .with_context(|| format!("{admin} is not a sidecar's admin address"))?;
            return Ok(entry.outbound.to_string());
        }
        if let Some(address) = self.named(|entry| entry.outbound)? {
            return Ok(address);
        }
        match std::env::var("A2A_SIDECAR_URL") {
            Ok(url) => Ok(url
                .parse::<AppUrl>()
                .map_err(|_| anyhow!("A2A_SIDECAR_URL must be like http://127.0.0.1:15001"))?
                .address
                .to_string()),
            Err(_) => Ok(DEFAULT_OUTBOUND.to_string()),
        }
    }

    /// The admin address. With no flag it is that of the local mesh's only sidecar, or else the default.
    pub fn admin(&self) -> Result<String> {
        if let Some(address) = self.admin.map(|admin| admin.to_string()).or(self.named(|entry| entry.admin)?)
        {
            return Ok(address);
        }
        match &LocalMesh::open().map(|mesh| mesh.all()).unwrap_or_default()[..] {
            [] => Ok(DEFAULT_ADMIN.to_string()),
            [only] => Ok(only.admin.to_string()),
            several => {
                let choices: Vec<_> = several
                    .iter()
                    .map(|entry| format!("{} (--admin {})", entry.agent, entry.admin))
                    .collect();
                bail!(
                    "several sidecars run here; pick one with --agent NAME or --admin ADDR: {}",
                    choices.join(", ")
                )
            }
        }
    }

    fn named(&self, address: impl Fn(&Entry) -> SocketAddr) -> Result<Option<String>> {
        let Some(agent) = &self.agent else { return Ok(None) };
        match LocalMesh::open()?.entries(agent).iter().min_by_key(|entry| (entry.agent.clone(), entry.admin))
        {
            Some(entry) => Ok(Some(address(entry).to_string())),
            None => bail!("no sidecar of {agent} runs in the local mesh; start one, or give --admin ADDR"),
        }
    }
}

/// One request with a JSON body, and its whole response.
pub fn request(address: &str, method: Method, target: &str, body: Bytes) -> Result<Response<Bytes>> {
    let request = Request::builder()
        .method(method)
        .uri(target)
        .header(HOST, address)
        .header(CONTENT_TYPE, "application/json");
    let request = request.body(Body::from(body))?;
    let limits = Limits { held_body: Size(usize::MAX), held_total: Size(usize::MAX), ..Limits::default() };
    let exchange = async {
        let (head, mut body) =
            http1_client::Client::new(address, (&limits).into(), false).send(request).await?.into_parts();
        Ok(Response::from_parts(head, Holder::new(&limits).hold(&mut body).await?))
    };
    let response: crate::error::Result<_> =
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(exchange);
    response.map_err(|error| anyhow!("no sidecar answers at {address}: {}; start one with `a2a-sidecar run`, or pick one with --agent or --admin", error.detail))
}

/// The JSON that a request with no body is answered with, or the sidecar's error.
pub fn json(address: &str, method: Method, target: &str) -> Result<String> {
    let response = request(address, method, target, Bytes::new())?;
    if !response.status().is_success() {
        let error = serde_json::from_slice::<crate::error::Error>(response.body());
        return Err(error
            .with_context(|| format!("{address} answered {}, and is no sidecar", response.status()))?
            .into());
    }
    Ok(String::from_utf8_lossy(response.body()).into_owned())
}
