//! Finds a running sidecar and talks to it.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::header::{CONTENT_TYPE, HOST};
use http::{HeaderMap, Method, Request, Response};
use percent_encoding::utf8_percent_encode;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::config::{AppUrl, Bind, DEFAULT_ADMIN, DEFAULT_OUTBOUND, Limits, PATH_SEGMENT, Size};
use crate::discovery::{LocalMesh, SidecarAddresses};
use crate::envelope::Agent;
use crate::error::Error;
use crate::timeout::no_answer;
use crate::transport::{Body, BodyBuffer, http1};

/// A sidecar that takes longer for a trivial request gets no other, which it might carry out much later.
const PING_TIMEOUT: Duration = Duration::from_secs(5);

/// Which sidecar a command is for.
#[derive(clap::Args)]
pub struct SidecarSelector {
    /// Use the sidecars of this agent
    #[arg(long, global = true, value_name = "NAME", value_parser = any_version)]
    pub agent: Option<Agent>,
    /// Use the sidecar with this admin address. With --agent, it finds and reaches the others
    #[arg(long, global = true, value_name = "ADDR")]
    pub admin: Option<Bind>,
}

/// `NAME` for any of its versions, `NAME/VERSION`, or a URI.
pub fn any_version(text: &str) -> Result<Agent, String> {
    if text.contains("://") { text.parse() } else { format!("agent://{text}").parse() }
}

impl SidecarSelector {
    /// The local listener's address. With no flag it is `A2A_SIDECAR_URL`'s, or else the default.
    pub fn outbound(&self) -> Result<String> {
        if let Some(admin) = self.admin {
            let entry = request(&admin.to_string(), Method::GET, "/sidecar", Bytes::new())?;
            let entry: SidecarAddresses = serde_json::from_slice(entry.body())
                .with_context(|| format!("{admin} is not a sidecar's admin address"))?;
            if let Some(agent) = self.agent.as_ref().filter(|agent| !agent.covers(&entry.agent)) {
                bail!("the sidecar at {admin} is of {}, and not of {agent}", entry.agent);
            }
            return Ok(entry.outbound.to_string());
        }
        if self.agent.is_some() {
            return Ok(self.local()?[0].outbound.to_string());
        }
        match std::env::var("A2A_SIDECAR_URL") {
            Ok(url) => Ok(url
                .parse::<AppUrl>()
                .ok()
                .filter(AppUrl::is_plain)
                .context("A2A_SIDECAR_URL must be like http://127.0.0.1:15001")?
                .address
                .to_string()),
            Err(_) => Ok(DEFAULT_OUTBOUND.to_string()),
        }
    }

    /// The admin address. With no flag it is that of the local mesh's only sidecar, or else the default.
    pub fn admin(&self) -> Result<String> {
        let mut admins = self.admins()?;
        if self.agent.is_none() && admins.len() > 1 {
            let choices = self
                .local()?
                .into_iter()
                .map(|entry| format!("\n  {} (--admin {})", entry.agent, entry.admin));
            bail!(
                "several sidecars run here; pick one with --agent NAME or --admin ADDR:{}",
                choices.collect::<String>()
            );
        }
        Ok(admins.swap_remove(0))
    }

    /// The admin addresses of all the sidecars that match the flags. There is at least one.
    pub fn admins(&self) -> Result<Vec<String>> {
        if let Some(admin) = self.admin {
            return Ok(vec![admin.to_string()]);
        }
        let all: Vec<_> = self.local()?.iter().map(|entry| entry.admin.to_string()).collect();
        Ok(if all.is_empty() { vec![DEFAULT_ADMIN.to_string()] } else { all })
    }

    /// The local mesh's sidecars of `--agent`, of which there must be one, or else all. Lowest version first.
    fn local(&self) -> Result<Vec<SidecarAddresses>> {
        let mut entries = match &self.agent {
            None => LocalMesh::open().map(|mesh| mesh.all()).unwrap_or_default(),
            Some(agent) => {
                let entries = LocalMesh::open()?.entries(agent);
                ensure!(
                    !entries.is_empty(),
                    "no sidecar of {agent} runs in the local mesh; start one, or give --admin ADDR"
                );
                entries
            }
        };
        entries.sort_by_key(|entry| (entry.agent.clone(), entry.admin));
        Ok(entries)
    }
}

/// A user's text as a segment of a path, or a parameter's value.
pub fn encode(text: &str) -> String {
    utf8_percent_encode(text, PATH_SEGMENT).to_string()
}

/// A query of the pairs that have a value, or nothing.
pub fn query(pairs: &[(&str, Option<&str>)]) -> String {
    let given = pairs.iter().filter_map(|(name, value)| Some(format!("{name}={}", encode((*value)?))));
    given.enumerate().map(|(i, pair)| format!("{}{pair}", if i == 0 { '?' } else { '&' })).collect()
}

/// One request with a JSON body, and its whole response.
pub fn request(address: &str, method: Method, target: &str, body: Bytes) -> Result<Response<Bytes>> {
    block_on(async {
        read_response(address, open(address, method, target, HeaderMap::new(), body).await?).await
    })
}

/// Sends a request with no body. Returns the response's JSON, or fails with the sidecar's error.
pub fn json(address: &str, method: Method, target: &str) -> Result<String> {
    json_with(address, method, target, HeaderMap::new(), Bytes::new())
}

/// Like `json`, for a response without payloads, which parsing could change.
pub fn value(address: &str, method: Method, target: &str) -> Result<Value> {
    Ok(serde_json::from_str(&json(address, method, target)?)?)
}

/// Like `json`, for a trivial `GET`, which a frozen sidecar must not hold up.
pub async fn ping(address: &str, target: &str) -> Result<String> {
    timed_get(address, target).await?
}

/// Fails only if the sidecar is silent. Any other fault shows in the request that follows.
pub fn check_not_frozen(address: &str) -> Result<()> {
    block_on(timed_get(address, "/sidecar"))
        .map(drop)
        .with_context(|| format!("the sidecar at {address} is frozen or overloaded"))
}

/// The outer error is the timeout.
async fn timed_get(address: &str, target: &str) -> Result<Result<String>> {
    let answer = exchange(address, Method::GET, target, HeaderMap::new(), Bytes::new());
    tokio::time::timeout(PING_TIMEOUT, answer).await.map_err(|_| anyhow!(no_answer(PING_TIMEOUT)))
}

/// Like `json`, for a request with headers and a body.
pub fn json_with(
    address: &str,
    method: Method,
    target: &str,
    headers: HeaderMap,
    body: Bytes,
) -> Result<String> {
    block_on(exchange(address, method, target, headers, body))
}

async fn exchange(
    address: &str,
    method: Method,
    target: &str,
    headers: HeaderMap,
    body: Bytes,
) -> Result<String> {
    let response = read_response(address, open(address, method, target, headers, body).await?).await?;
    if !response.status().is_success() || serde_json::from_slice::<IgnoredAny>(response.body()).is_err() {
        return Err(response_error(address, &response));
    }
    Ok(String::from_utf8_lossy(response.body()).into_owned())
}

/// The lines of a response that stays open. They end when it ends or breaks.
pub async fn lines(address: &str, target: &str) -> Result<impl Stream<Item = String> + use<>> {
    let response = open(address, Method::GET, target, HeaderMap::new(), Bytes::new()).await?;
    if response.headers().get(CONTENT_TYPE).is_none_or(|kind| kind != "application/x-ndjson") {
        return Err(response_error(address, &read_response(address, response).await?));
    }
    let chunks = stream::unfold((response.into_body(), Vec::new()), async |(mut body, mut unread)| {
        let mut lines = Vec::new();
        for part in body.data().await?.ok()?.split_inclusive(|&byte| byte == b'\n') {
            unread.extend_from_slice(part);
            if part.ends_with(b"\n") {
                lines.push(String::from_utf8_lossy(&std::mem::take(&mut unread)).into_owned());
            }
        }
        Some((stream::iter(lines), (body, unread)))
    });
    Ok(chunks.flatten())
}

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// `address` may go on with a path, which then comes before `target`.
async fn open(
    address: &str,
    method: Method,
    target: &str,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response<Body>> {
    let (address, prefix) = address.split_at(address.find('/').unwrap_or(address.len()));
    let request = Request::builder().method(method).uri(format!("{prefix}{target}")).header(HOST, address);
    let mut request = request.header(CONTENT_TYPE, "application/json").body(Body::from(body))?;
    request.headers_mut().extend(headers);
    let client = http1::client::Client::new(address, (&Limits::default()).into(), false);
    client.send(request).await.map_err(|error| unreachable_error(address, &error))
}

async fn read_response(address: &str, response: Response<Body>) -> Result<Response<Bytes>> {
    let limits = Limits { held_body: Size(usize::MAX), held_total: Size(usize::MAX), ..Limits::default() };
    let (head, mut body) = response.into_parts();
    let body = BodyBuffer::new(&limits)
        .read_all(&mut body)
        .await
        .map_err(|error| unreachable_error(address, &error))?;
    Ok(Response::from_parts(head, body))
}

fn unreachable_error(address: &str, error: &Error) -> anyhow::Error {
    let advice = "start one with `a2a-sidecar run`, or pick one with --agent or --admin";
    anyhow!("no sidecar answers at {address}: {}; {advice}", error.detail)
}

fn response_error(address: &str, response: &Response<Bytes>) -> anyhow::Error {
    match serde_json::from_slice::<Error>(response.body()) {
        // This is what a sidecar's other listeners answer to a route of the admin API.
        Ok(error) if !error.detail.contains(" has no route ") => error.into(),
        _ => anyhow!(
            "{address} answered {}, and is not a sidecar's admin address; give the `admin` of its log's `ready` line, \
             or upgrade that sidecar if it is older than this command",
            response.status()
        ),
    }
}
