//! Finds the agents that a mistyped name or version may have meant.

use std::sync::LazyLock;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::client::InspectionClient;
use super::wire::{PROBE, ProbeResponse};
use crate::delivery::nearest_topics;
use crate::discovery::Endpoint;
use crate::envelope::{Agent, Recipient};
use crate::error::{Code, Error, nearest_hint, similar};
use crate::listen::Node;

/// The most that the search adds to a call that has failed.
const TIMEOUT: Duration = Duration::from_secs(1);
/// An agent that is merely down fails many calls, which must not each ask the mesh.
const CACHE_TTL: Duration = Duration::from_secs(5);
/// The most searches within `CACHE_TTL`. Further errors get no hint.
const MAX_SEARCHES: usize = 32;
const MAX_VERSIONS: usize = 5;

static CACHE: LazyLock<Mutex<HashMap<Agent, (Instant, String)>>> = LazyLock::new(Mutex::default);

/// Adds the nearest names to an `unknown_agent`.
pub async fn suggest(node: &Node, to: &Agent, error: Error) -> Error {
    match error.code {
        Code::UnknownAgent => error.with_hint(&nearest_agents(node, to).await),
        _ => error,
    }
}

/// Ends each text with the nearest names to its recipient, which is an unknown agent or a topic without subscribers.
pub async fn suggest_recipients(node: &Node, texts: Vec<(&Recipient, &mut String)>) {
    let (config, mut hints) = (node.config.load_full(), HashMap::<&str, String>::default());
    for (to, text) in texts {
        if !hints.contains_key(to.as_str()) {
            let hint = match to {
                Recipient::Agent(agent) => nearest_agents(node, agent).await,
                Recipient::Topic(topic) => nearest_topics(&node.discovery, &config, topic).await,
            };
            hints.insert(to.as_str(), hint);
        }
        text.push_str(&hints[to.as_str()]);
    }
}

/// A hint to end a message with, or nothing.
pub async fn nearest_agents(node: &Node, to: &Agent) -> String {
    {
        let mut cache = CACHE.lock();
        cache.retain(|_, (since, _)| since.elapsed() < CACHE_TTL);
        if let Some((_, hint)) = cache.get(to) {
            return hint.clone();
        } else if cache.len() >= MAX_SEARCHES {
            return String::new();
        }
        cache.insert(to.clone(), (Instant::now(), String::new()));
    }
    let hint = nearest_hint(&search(node, to, Instant::now() + TIMEOUT).await);
    CACHE.lock().entry(to.clone()).and_modify(|(_, cached)| cached.clone_from(&hint));
    hint
}

async fn search(node: &Node, to: &Agent, deadline: Instant) -> Vec<String> {
    let listed = tokio::time::timeout_at(deadline, node.discovery.all_endpoints()).await;
    let mut known = listed.ok().flatten().and_then(Result::ok).unwrap_or_default();
    for (agent, addresses) in &node.config.load().discovery.listed {
        known.extend(
            addresses.iter().map(|address| Endpoint { agent: agent.clone(), address: address.clone() }),
        );
    }
    known.retain(|endpoint| !to.covers(&endpoint.agent));
    known.sort();
    known.dedup_by(|a, b| a.agent == b.agent);
    let mut names = similar(to.name(), known.iter().map(|endpoint| endpoint.agent.name()));
    if names.first() == Some(&to.name()) {
        // Only the version is wrong.
        names.truncate(1);
    }
    let versions =
        |name| known.iter().filter(move |endpoint| endpoint.agent.name() == name).take(MAX_VERSIONS);
    let allowed = names.into_iter().flat_map(versions).map(|endpoint| async move {
        let is_allowed = tokio::time::timeout_at(deadline, may_call(node, endpoint)).await.unwrap_or(false);
        is_allowed.then(|| endpoint.agent.to_string())
    });
    join_all(allowed.collect::<Vec<_>>()).await.into_iter().flatten().collect()
}

/// Only its own sidecar knows who may call an agent, and a caller is not told of one that would refuse it.
async fn may_call(node: &Node, endpoint: &Endpoint) -> bool {
    let Ok(peer) = InspectionClient::connect(node, endpoint).await else { return false };
    peer.query::<ProbeResponse>(node, PROBE)
        .await
        .err()
        .is_none_or(|error| error.code == Code::AppUnreachable)
}
