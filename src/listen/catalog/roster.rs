//! Which agents the catalog asks: all that discovery can list, and those that the config names.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::MAX_AGENTS;
use super::watcher::Sources;
use crate::config::{Config, Dial};
use crate::discovery::Endpoint;
use crate::envelope::Agent;
use crate::timeout;

const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(1);

/// What one watcher follows: a version of an agent, through any of its replicas. Where discovery gives no version, only
/// an instance's certificate tells, so each address is followed.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Target {
    pub agent: Agent,
    pub address: Option<Dial>,
}

impl Target {
    pub fn new(agent: &Agent, address: &Dial) -> Self {
        Self { agent: agent.clone(), address: agent.version().is_none().then(|| address.clone()) }
    }
}

pub struct Roster {
    /// Each with the address of one instance.
    pub targets: BTreeMap<Target, Dial>,
    /// Why agents may be missing.
    pub error: Option<String>,
    pub listed_at: Instant,
}

impl Roster {
    /// If a source fails, its targets in `previous` stay.
    pub async fn list(sources: &Sources, previous: Option<&Self>) -> Self {
        let (config, discovery) = (sources.config.load_full(), &sources.discovery);
        let listed = async {
            let all = async { discovery.all_endpoints().await.unwrap_or(Ok(Vec::new())) };
            timeout::within(DISCOVERY_TIMEOUT, all)
                .await
                .map_err(|error| format!("the registry: {}", error.detail))
        };
        let named = named_agents(&config);
        let resolved = named.iter().map(async |agent| {
            let answer = tokio::time::timeout(DISCOVERY_TIMEOUT, discovery.resolve(&config, agent)).await;
            let answer = answer.unwrap_or_else(|_| Err(timeout::no_answer(DISCOVERY_TIMEOUT)));
            answer.map(|answer| answer.endpoints).map_err(|cause| format!("{agent}: {cause}"))
        });
        let (listed, resolved) = tokio::join!(listed, join_all(Vec::from_iter(resolved)));

        let (mut targets, mut error) = (BTreeMap::new(), None);
        for (asked, answer) in [(None, listed)].into_iter().chain(named.iter().map(Some).zip(resolved)) {
            if let Some(previous) = previous.filter(|_| answer.is_err()) {
                let is_own = |target: &Target| asked.is_none_or(|asked| asked.name() == target.agent.name());
                let own = previous.targets.iter().filter(|(target, _)| is_own(target));
                targets.extend(own.map(|(target, address)| (target.clone(), address.clone())));
            }
            let endpoints = answer.map_err(|cause| error.get_or_insert(cause)).unwrap_or_default();
            targets.extend(
                endpoints
                    .into_iter()
                    .map(|Endpoint { agent, address }| (Target::new(&agent, &address), address)),
            );
        }
        if targets.len() > MAX_AGENTS {
            targets = targets.into_iter().take(MAX_AGENTS).collect();
            error = Some(format!("the mesh has more than {MAX_AGENTS} agents"));
        }
        Self { targets, error, listed_at: Instant::now() }
    }
}

fn named_agents(config: &Config) -> BTreeSet<Agent> {
    let mut named = BTreeSet::from_iter(config.discovery.listed.keys().cloned());
    // A registry or the local mesh lists its agents itself, so only DNS needs to be asked for more.
    if config.discovery.dns.is_none() {
        return named;
    }
    named.extend(config.hosts.values().chain(config.listen.ports.values()).cloned());
    for (agent, route) in
        config.outbound.iter().filter_map(|(key, route)| Some((key.parse::<Agent>().ok()?, route)))
    {
        named.extend(route.split.keys().filter_map(|version| Agent::new(agent.name(), Some(version)).ok()));
        named.insert(agent);
    }
    for step in config.workflows.values().flat_map(|workflow| workflow.steps.values()) {
        let racers = step.race.iter().flatten().map(|racer| &racer.call);
        named.extend(step.call.iter().chain(racers).cloned());
    }
    named
}
