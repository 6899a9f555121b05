//! Finds out whether the server starts, and in which manner it speaks MCP, with processes that serve no caller.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::connection::{Connection, failure};
use super::message::{DISCOVER, INITIALIZE, UNSUPPORTED_VERSION};
use super::pool::{Pool, Purpose};
use super::versions::{STATELESS, WITH_HANDSHAKE, client_info, request_meta};
use crate::error::{Code, Delivered, Error, Result, quoted};
use crate::policy::backoff;
use crate::timeout::{no_answer, within_or};

/// Long enough for `npx` or `uvx` to download the server first.
const START_TIMEOUT: Duration = Duration::from_secs(120);
const DISCOVER_TIMEOUT: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const MAX_RETRY: Duration = Duration::from_secs(30);

/// Work that many callers may wait for, and that goes on if they give up.
pub type Background<T> = Shared<BoxFuture<'static, Result<T>>>;

pub fn in_background<T>(work: impl Future<Output = Result<T>> + Send + 'static) -> Background<T>
where
    T: Clone + Send + 'static,
{
    let stopped = |_| Err(failure("was stopped with its sidecar"));
    tokio::spawn(work).map(move |outcome| outcome.unwrap_or_else(stopped)).boxed().shared()
}

#[derive(Clone, Copy)]
pub struct Started {
    pub has_handshake: bool,
}

#[derive(Default)]
pub struct Probes(Mutex<Findings>);

#[derive(Default)]
struct Findings {
    /// With the time before which a failed start is not tried again.
    start: Option<(Background<Started>, Instant)>,
    attempts: u32,
    is_stateless: Option<Background<bool>>,
}

impl Probes {
    /// Starts a process only at first, and after one has failed to start.
    pub async fn started(&self, pool: &Arc<Pool>) -> Result<Started> {
        let probe = self.0.lock().start(pool);
        probe.await
    }

    /// Whether the server takes requests without a handshake. It is asked only once a client needs that, since
    /// servers that do not know the question log an error, or even exit.
    pub async fn is_stateless(&self, pool: &Arc<Pool>) -> Result<bool> {
        if !self.started(pool).await?.has_handshake {
            return Ok(true);
        }
        let probe = {
            let known = &mut self.0.lock().is_stateless;
            known.take_if(|probe| matches!(probe.peek(), Some(Err(_))));
            known.get_or_insert_with(|| in_background(probe_stateless(pool.clone()))).clone()
        };
        probe.await
    }
}

impl Findings {
    fn start(&mut self, pool: &Arc<Pool>) -> Background<Started> {
        if let Some((probe, retry_at)) = &self.start {
            match probe.peek() {
                Some(Ok(_)) if pool.take_failed_start() => self.attempts = 0,
                Some(Err(_)) if Instant::now() >= *retry_at => {}
                _ => return probe.clone(),
            }
        }
        self.attempts = self.attempts.saturating_add(1);
        let probe = in_background(probe_start(pool.clone()).inspect(|outcome| {
            if let Some(error) = outcome.as_ref().err().filter(|error| error.code != Code::Overloaded) {
                tracing::error!(cause = error.detail, "the MCP server cannot start");
            }
        }));
        self.start = Some((probe.clone(), Instant::now() + backoff(self.attempts, FIRST_RETRY, MAX_RETRY)));
        self.is_stateless = None;
        probe
    }
}

async fn probe_start(pool: Arc<Pool>) -> Result<Started> {
    let connection = &pool.start(&None, Purpose::Probe).await?.connection;
    let _end = connection.end_on_drop("has been checked");
    // No caller's request has reached the server.
    let response = initialize(connection).await.map_err(|error| error.delivered(Delivered::No))?;
    let has_handshake = response["result"].is_object();
    if has_handshake || discover(connection).await {
        Ok(Started { has_handshake })
    } else {
        Err(refusal(&response))
    }
}

async fn probe_stateless(pool: Arc<Pool>) -> Result<bool> {
    let connection = &pool.start(&None, Purpose::Probe).await?.connection;
    let _end = connection.end_on_drop("has been checked");
    Ok(discover(connection).await)
}

async fn discover(connection: &Arc<Connection>) -> bool {
    // An answer to a later request tells a server that passes over unknown methods from one that is slow to start.
    let is_passed_over = async {
        sleep(DISCOVER_TIMEOUT).await;
        let _ = first_answer(connection.ask("ping", json!({}))).await;
        sleep(DISCOVER_TIMEOUT).await;
    };
    let params = json!({"_meta": request_meta(&json!({}), &client_info())});
    let response = tokio::select! {
        biased;
        response = connection.ask(DISCOVER, params) => response.unwrap_or_default(),
        () = is_passed_over => return false,
    };
    // Versions are dates. A server may know the method, and yet have only versions with a handshake.
    let versions = response["result"]["supportedVersions"].as_array().into_iter().flatten();
    versions.filter_map(Value::as_str).any(|version| version >= STATELESS)
        || response["error"]["code"] == UNSUPPORTED_VERSION
}

/// Opens the sidecar's own handshake, with no capabilities, so that the server asks nothing back.
pub async fn initialize(connection: &Arc<Connection>) -> Result<Value> {
    let params = json!({"protocolVersion": WITH_HANDSHAKE, "capabilities": {}, "clientInfo": client_info()});
    first_answer(connection.ask(INITIALIZE, params)).await
}

/// For a process's first request, which also waits for its start.
pub async fn first_answer<T>(request: impl Future<Output = Result<T>>) -> Result<T> {
    within_or(START_TIMEOUT, request, || failure(&format!("gave {} of its start", no_answer(START_TIMEOUT))))
        .await
}

pub fn refusal(response: &Value) -> Error {
    failure(&format!(
        "refused the handshake: {}",
        quoted(response["error"]["message"].as_str().unwrap_or_default())
    ))
}
