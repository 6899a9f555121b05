//! Tells a client that listens when the mesh has changed its lists.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use serde_json::{Map, Value, json};

use super::reply::{Message, Reply, RpcError, notification};
use super::request::{Request, member_object};
use super::server::Server;
use super::sessions::{Session, SessionState};
use super::{tasks, tools};
use crate::listen::catalog::Entry;

/// Agents often start together, and a client lists everything again for each notification.
const SETTLE_TIME: Duration = Duration::from_millis(100);
/// The catalog notices by itself that an agent of the whole mesh has come, but not one that is asked for by name.
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);
const LISTS: [&str; 3] = ["tools", "prompts", "resources"];

/// A hash of what decides each list.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Fingerprint {
    tools: u64,
    /// The agents that prompts and resources come from.
    mcp_agents: u64,
}

impl Fingerprint {
    pub fn of(server: &Server, entries: &[Arc<Entry>]) -> Self {
        let (mut tools, mut mcp_agents) = (DefaultHasher::new(), DefaultHasher::new());
        let listed = if tools::are_too_many(server, entries) { &[] } else { entries };
        (listed.len() == entries.len()).hash(&mut tools);
        for entry in listed {
            for skill in entry.skills.iter() {
                (entry.agent.name(), &entry.description, serde_json::to_vec(skill).ok()).hash(&mut tools);
            }
        }
        entries
            .iter()
            .filter(|entry| entry.up && entry.mcp.is_some())
            .for_each(|entry| entry.agent.hash(&mut mcp_agents));
        Self { tools: tools.finish(), mcp_agents: mcp_agents.finish() }
    }

    fn differs_in(self, other: Self, list: &str) -> bool {
        if list == "tools" { self.tools != other.tools } else { self.mcp_agents != other.mcp_agents }
    }
}

/// The `GET` stream of a client that uses a handshake.
pub async fn listen(server: Arc<Server>) -> BoxStream<'static, Message> {
    let state = server.session.map(|session| server.sessions.state(session));
    let known = match state {
        Some(Some(SessionState::Listed(known))) => known,
        // What it was told before a restart is unknown.
        Some(None) => Fingerprint::default(),
        _ => current(&server).await.unwrap_or_default(),
    };
    let lists = offered_lists(&server).await.to_vec();
    notifications(server, known, lists, json!({}))
}

/// `subscriptions/listen`.
pub async fn subscribe(server: &Arc<Server>, request: &Request<'_>) -> Result<Reply, RpcError> {
    let filter = member_object(&request.params, "notifications").map_err(RpcError::invalid_params)?;
    if filter.get("taskIds").is_some() {
        tasks::require_extension(request)?;
    }
    let key = |list: &str| format!("{list}ListChanged");
    let is_wanted = |list: &&str| filter.get(&key(list)).is_some_and(|wanted| wanted.get() == "true");
    let lists = Vec::from_iter(offered_lists(server).await.iter().copied().filter(is_wanted));
    let params = json!({"_meta": {"io.modelcontextprotocol/subscriptionId": request.id}});
    let mut accepted = params.clone();
    accepted["notifications"] = Map::from_iter(lists.iter().map(|list| (key(list), true.into()))).into();
    let known = current(server).await.unwrap_or_default();
    let first = stream::iter([notification("notifications/subscriptions/acknowledged", accepted)]);
    Ok(Reply::Listening(first.chain(notifications(server.clone(), known, lists, params)).boxed()))
}

async fn offered_lists(server: &Server) -> &'static [&'static str] {
    if server.has_mcp_agents().await { &LISTS } else { &LISTS[..1] }
}

async fn current(server: &Server) -> Option<Fingerprint> {
    Some(Fingerprint::of(server, &server.entries().await.ok()?))
}

fn notifications(
    server: Arc<Server>,
    known: Fingerprint,
    lists: Vec<&'static str>,
    params: Value,
) -> BoxStream<'static, Message> {
    let mut changes = server.node.catalog.changes();
    changes.mark_changed();
    let steps = stream::unfold((server, changes, known), async |(server, mut changes, known)| {
        let mut seen = None::<Vec<Arc<Entry>>>;
        loop {
            let has_changed = tokio::time::timeout(RECHECK_INTERVAL, changes.changed()).await.is_ok();
            if !has_changed && server.only.is_none() {
                continue;
            }
            tokio::time::sleep(SETTLE_TIME).await;
            changes.mark_unchanged();
            let Ok(entries) = server.entries().await else { continue };
            // An entry never changes, and the hash of a large one is costly.
            if seen
                .as_ref()
                .is_some_and(|seen| seen.iter().map(Arc::as_ptr).eq(entries.iter().map(Arc::as_ptr)))
            {
                continue;
            }
            let now = Fingerprint::of(&server, seen.insert(entries));
            if now != known {
                server.session.into_iter().for_each(|session| remember(&server, session, now));
                return Some(((known, now), (server, changes, now)));
            }
        }
    });
    let tell = move |(before, now): (Fingerprint, Fingerprint)| {
        let changed = lists.iter().filter(|list| before.differs_in(now, list));
        let message = |list| notification(&format!("notifications/{list}/list_changed"), params.clone());
        stream::iter(Vec::from_iter(changed.map(message)))
    };
    steps.flat_map(tell).boxed()
}

/// So that a stream which opens later still tells of a change since.
pub fn remember(server: &Server, session: Session, known: Fingerprint) {
    server.sessions.set_state(session, SessionState::Listed(known));
}
