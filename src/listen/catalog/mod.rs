//! The catalog: the agents that this one may call, with their skills.
//!
//! Only an agent's own sidecar knows who may call what, so each is asked, and then watched for as long as the catalog is
//! in use. A sidecar whose catalog is never used asks nobody.

mod roster;
mod snapshot;
mod watcher;

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use self::roster::{Roster, Target};
pub use self::snapshot::{Entry, Match, Snapshot};
use self::watcher::{Sources, Watcher};
use crate::config::{Dial, SharedConfig};
use crate::discovery::Discovery;
use crate::envelope::Agent;
use crate::error::{Class, Code, Result};
use crate::identity::Identity;
use crate::outbound::Outbound;
use crate::timeout;

const MAX_AGENTS: usize = 4096;
/// How long the list of all waits for the first answer of an agent.
const FIRST_ANSWER_WAIT: Duration = Duration::from_secs(1);
/// Longer than an agent may take to list its skills.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(35);
/// The list of agents is this old at most, for one who asks and for one who waits for changes.
const ROSTER_TTL: Duration = Duration::from_millis(500);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(2);
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Catalog {
    sources: Arc<Sources>,
    outbound: Arc<Outbound>,
    watchers: Mutex<Watchers>,
    roster: tokio::sync::Mutex<Option<Roster>>,
    /// With the value of `Sources::changes` that it was made at.
    snapshot: Mutex<Option<(u64, Arc<Snapshot>)>>,
}

#[derive(Default)]
struct Watchers {
    by_target: HashMap<Target, Watcher>,
    /// `None` while the upkeep task is not running.
    last_used: Option<Instant>,
}

impl Catalog {
    pub fn new(
        config: SharedConfig,
        identity: Arc<Identity>,
        discovery: Arc<Discovery>,
        outbound: Arc<Outbound>,
    ) -> Arc<Self> {
        let sources = Arc::new(Sources::new(config, identity, discovery));
        Arc::new(Self {
            sources,
            outbound,
            watchers: Mutex::default(),
            roster: Default::default(),
            snapshot: Mutex::default(),
        })
    }

    /// The version of `to` that a call would go to. An agent that is down has the skills that it last had.
    pub async fn agent(self: &Arc<Self>, to: &Agent) -> Result<Arc<Entry>> {
        let (target, address) = self.choose_version(to).await?;
        let mut answers = {
            let mut watchers = self.watchers.lock();
            self.mark_used(&mut watchers);
            self.watch(&mut watchers, target, address)?.answers()
        };
        let answer = async {
            let answer = answers.wait_for(Option::is_some).await.ok().and_then(|answer| answer.clone());
            answer.unwrap_or_else(|| Err(Code::UnknownAgent.because("it has left the mesh")))
        };
        timeout::within(LOOKUP_TIMEOUT, answer).await.map_err(|error| error.about(to))
    }

    /// Like `agent`, but one that has left the mesh while the catalog was in use has the skills that it last had.
    pub async fn agent_or_last_known(self: &Arc<Self>, to: &Agent) -> Result<Arc<Entry>> {
        self.agent(to).await.or_else(|error| {
            let mut watchers = self.watchers.lock();
            let is_wanted =
                |entry: &Arc<Entry>| error.code.class() != Class::Business && to.covers(&entry.agent);
            let known = watchers.by_target.values_mut().find_map(|watcher| {
                watcher.entry().filter(is_wanted).inspect(|_| watcher.used = Instant::now())
            });
            known.ok_or(error)
        })
    }

    async fn choose_version(&self, to: &Agent) -> Result<(Target, Dial)> {
        let mut instances = match self.outbound.is_known(to).await {
            Ok(true) => self.outbound.last_instances(to),
            // For the error that a call would get.
            _ => self.outbound.find_instances(&self.sources.config.load_full(), to).await?,
        };
        instances.retain(|instance| instance.gets_calls);
        let chosen = instances.into_iter().min_by_key(|instance| instance.state == "down");
        let chosen = chosen.ok_or_else(|| Code::UnknownAgent.because(format!("{to} has no instance")))?;
        Ok((Target::new(&chosen.agent, &chosen.address), chosen.address))
    }

    /// All agents. One that is slow to answer is missing until it does, which is a change.
    pub async fn all(self: &Arc<Self>) -> Arc<Snapshot> {
        self.mark_used(&mut self.watchers.lock());
        let mut roster = self.roster.lock().await;
        if roster.as_ref().is_none_or(|roster| roster.listed_at.elapsed() >= ROSTER_TTL) {
            self.relist(&mut roster).await;
        }
        let version = *self.sources.changes.borrow();
        let mut snapshot = self.snapshot.lock();
        match &*snapshot {
            Some((made_at, snapshot)) if *made_at == version => snapshot.clone(),
            _ => {
                let watchers = self.watchers.lock();
                let targets = roster.iter().flat_map(|roster| roster.targets.keys());
                let entries = targets.filter_map(|target| watchers.by_target.get(target)?.entry()).collect();
                let error = roster.as_ref().and_then(|roster| roster.error.clone());
                snapshot.insert((version, Arc::new(Snapshot::new(entries, error)))).1.clone()
            }
        }
    }

    /// Changes whenever an answer of `agent` or `all` may have. While a receiver lives, the catalog stays in use.
    pub fn changes(&self) -> watch::Receiver<u64> {
        self.sources.changes.subscribe()
    }

    async fn relist(&self, roster: &mut Option<Roster>) {
        let new = Roster::list(&self.sources, roster.as_ref()).await;
        let mut unanswered = Vec::new();
        {
            let mut watchers = self.watchers.lock();
            let gone =
                roster.iter().flat_map(|old| old.targets.keys()).filter(|old| !new.targets.contains_key(old));
            gone.for_each(|target| drop(watchers.by_target.remove(target)));
            for (target, address) in &new.targets {
                let watcher = self.watch(&mut watchers, target.clone(), address.clone());
                unanswered.extend(
                    watcher.ok().filter(|watcher| watcher.is_new(FIRST_ANSWER_WAIT)).map(Watcher::answers),
                );
            }
        }
        let is_same = |old: &Roster| old.targets.keys().eq(new.targets.keys()) && old.error == new.error;
        if !roster.as_ref().is_some_and(is_same) {
            self.sources.count_change();
        }
        *roster = Some(new);
        let deadline = Instant::now() + FIRST_ANSWER_WAIT;
        for mut answers in unanswered {
            let _ =
                tokio::time::timeout_at(deadline, async { answers.wait_for(Option::is_some).await.is_ok() })
                    .await;
        }
    }

    /// `address` is where a new watcher asks first.
    fn watch<'a>(&self, watchers: &'a mut Watchers, target: Target, address: Dial) -> Result<&'a Watcher> {
        if watchers.by_target.len() >= MAX_AGENTS && !watchers.by_target.contains_key(&target) {
            return Err(Code::Overloaded.because(format!("the catalog is full, with {MAX_AGENTS} agents")));
        }
        let start = |target: &Target| Watcher::start(self.sources.clone(), target.clone(), address);
        let watcher = watchers.by_target.entry(target).or_insert_with_key(start);
        watcher.used = Instant::now();
        Ok(watcher)
    }

    fn mark_used(self: &Arc<Self>, watchers: &mut Watchers) {
        if watchers.last_used.replace(Instant::now()).is_none() {
            tokio::spawn(self.clone().keep_up());
        }
    }

    /// Follows the mesh for those who wait for changes, and lets go of what is idle.
    async fn keep_up(self: Arc<Self>) {
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            let mut roster = self.roster.lock().await;
            let is_followed = self.sources.changes.receiver_count() > 0;
            if is_followed && roster.is_some() {
                self.relist(&mut roster).await;
            }
            let mut watchers = self.watchers.lock();
            // No roster ends those that only a lookup began. Whoever still follows one looks it up again.
            let count = watchers.by_target.len();
            watchers.by_target.retain(|_, watcher| watcher.used.elapsed() < IDLE_TIMEOUT);
            if watchers.by_target.len() < count {
                self.sources.count_change();
            }
            if !is_followed && watchers.last_used.is_none_or(|used| used.elapsed() >= IDLE_TIMEOUT) {
                *watchers = Watchers::default();
                drop(watchers);
                (*roster, *self.snapshot.lock()) = (None, None);
                return;
            }
        }
    }
}
