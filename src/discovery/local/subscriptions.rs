//! The local mesh's subscriptions: `subscriptions/NAME.VERSION.json` for each agent that has served.
//!
//! The files outlive their sidecars, so that a subscriber that is down gets its events later.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::envelope::{Agent, Topic};
use crate::identity::write_new;

const FORMAT: u32 = 1;
/// File times are coarse, so a folder that changed this recently may change again under the same time.
const UNSETTLED: Duration = Duration::from_millis(100);

#[derive(Deserialize, Serialize)]
struct Subscriber {
    format: u32,
    agent: Agent,
    topics: Vec<Topic>,
}

type Subscribers = BTreeMap<Topic, Vec<Agent>>;

pub struct Subscriptions {
    folder: PathBuf,
    /// Each topic's subscribers, and the folder's time when they were read.
    known: Mutex<(Option<SystemTime>, Subscribers)>,
}

impl Subscriptions {
    pub(super) fn new(folder: PathBuf) -> Self {
        Self { folder, known: Mutex::default() }
    }

    /// Replaces what `agent` subscribes to.
    pub fn announce<'a>(&self, agent: &Agent, topics: impl Iterator<Item = &'a Topic>) -> Result<()> {
        let file = self.folder.join(format!("{}.{}.json", agent.name(), agent.version().unwrap_or_default()));
        let json = serde_json::to_vec(&Subscriber {
            format: FORMAT,
            agent: agent.clone(),
            topics: topics.cloned().collect(),
        })?;
        if fs::read(&file).is_ok_and(|old| old == json) {
            return Ok(());
        }
        fs::create_dir_all(&self.folder).with_context(|| format!("cannot make {}", self.folder.display()))?;
        write_new(&file, &json, 0o600)
    }

    /// For each subscribing name, `agent://NAME` if all its versions subscribe, and else the lowest that does.
    pub fn subscribers(&self, topic: &Topic) -> Vec<Agent> {
        let changed = self.folder.metadata().and_then(|folder| folder.modified()).ok();
        let mut known = self.known.lock();
        if known.0.is_none() || known.0 != changed {
            let is_settled = |time: &SystemTime| time.elapsed().is_ok_and(|age| age > UNSETTLED);
            *known = (changed.filter(is_settled), self.read());
        }
        known.1.get(topic).cloned().unwrap_or_default()
    }

    fn read(&self) -> Subscribers {
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|file| file.path());
        let files = files.filter(|file| file.extension().is_some_and(|extension| extension == "json"));
        let mut all: Vec<Subscriber> =
            files.filter_map(|file| serde_json::from_slice(&fs::read(file).ok()?).ok()).collect();
        all.retain(|subscriber| subscriber.format == FORMAT);
        all.sort_by(|a, b| a.agent.cmp(&b.agent));
        let mut by_topic = BTreeMap::<Topic, Vec<Agent>>::new();
        for versions in all.chunk_by(|a, b| a.agent.name() == b.agent.name()) {
            for (agent, topic) in
                versions.iter().flat_map(|version| version.topics.iter().map(|topic| (&version.agent, topic)))
            {
                let subscribers = by_topic.entry(topic.clone()).or_default();
                if subscribers.last().is_none_or(|last| last.name() != agent.name()) {
                    let all_do = versions.iter().all(|version| version.topics.contains(topic));
                    subscribers.push(if all_do { agent.unversioned() } else { agent.clone() });
                }
            }
        }
        by_topic
    }
}
