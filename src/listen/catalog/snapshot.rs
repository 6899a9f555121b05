//! The catalog at one moment, and its search.

use std::sync::{Arc, OnceLock};

use crate::config::Speaks;
use crate::envelope::Agent;
use crate::error::{Code, Result};
use crate::skills::{Hit, Listing, SearchIndex, Searchable, Skill};

/// One version of an agent, with the skills that this sidecar's agent may call.
pub struct Entry {
    pub agent: Agent,
    pub listing: Listing,
}

impl Entry {
    pub fn is_mcp(&self) -> bool {
        self.speaks == Speaks::Mcp.as_str()
    }

    /// Fails if it has no skills only because they could not be read.
    pub fn check_known(&self) -> Result<()> {
        match self.error.as_ref().filter(|_| self.skills.is_empty()) {
            Some(cause) => {
                Err(Code::AppUnreachable
                    .because(format!("the skills of {} are not known: {cause}", self.agent)))
            }
            None => Ok(()),
        }
    }
}

impl std::ops::Deref for Entry {
    type Target = Listing;

    fn deref(&self) -> &Listing {
        &self.listing
    }
}

pub struct Snapshot {
    /// By name, and the lowest version first.
    pub entries: Vec<Arc<Entry>>,
    /// Why agents may be missing.
    pub error: Option<String>,
    index: OnceLock<SearchIndex>,
}

pub struct Match<'a> {
    pub entry: &'a Arc<Entry>,
    /// `None` for an agent that has no skills.
    pub skill: Option<&'a Arc<Skill>>,
}

impl Snapshot {
    /// Of several entries for one version, one that is up is kept.
    pub(super) fn new(mut entries: Vec<Arc<Entry>>, error: Option<String>) -> Self {
        entries.sort_by(|a, b| a.agent.cmp(&b.agent).then(b.up.cmp(&a.up)));
        entries.dedup_by(|a, b| a.agent == b.agent);
        Self { entries, error, index: OnceLock::new() }
    }

    /// The best `limit` matches, the best first, and how many there are in all.
    pub async fn search<'a>(self: &'a Arc<Self>, words: &str, limit: usize) -> (Vec<Match<'a>>, usize) {
        if self.index.get().is_none() {
            // A large mesh takes long enough to hold up calls.
            let this = self.clone();
            let _ = tokio::task::spawn_blocking(move || _ = this.index()).await;
        }
        let (hits, total) = self.index().search(words, limit);
        let found = |Hit { agent, skill }| {
            let entry = self.entries.get(agent)?;
            Some(Match { entry, skill: skill.and_then(|at| entry.skills.iter().nth(at)) })
        };
        (hits.into_iter().filter_map(found).collect(), total)
    }

    fn index(&self) -> &SearchIndex {
        self.index.get_or_init(|| {
            SearchIndex::new(self.entries.iter().map(|entry| Searchable {
                name: entry.agent.name(),
                description: &entry.description,
                skills: &entry.skills,
            }))
        })
    }
}
