//! A sidecar's side of the registry: what it hears of others, and how it gets its certificate.

mod enrol;
mod feed;
mod link;
pub mod wire;

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

pub use self::enrol::{enrol, keep_renewed};
pub use self::feed::Feed;
pub use self::link::{Caller, Link, Pauses, Trouble};
use self::wire::{Listed, Notice};
use super::Endpoint;
use crate::config::Config;
use crate::envelope::{self, Agent};
use crate::identity::Identity;

/// Past this many names and topics, the half that was asked for longest ago is no longer followed.
const MAX_FEEDS: usize = 4096;

pub struct Registry {
    pub link: Arc<Link>,
    feeds: Mutex<HashMap<String, (Feed, Instant)>>,
}

impl Registry {
    pub fn new(config: &Config, identity: &Arc<Identity>) -> Option<Self> {
        let urls = &config.discovery.registry;
        let link = (!urls.is_empty()).then(|| Link::new(urls, Caller::Known(identity.clone())))?;
        Some(Self { link: link.into(), feeds: Mutex::default() })
    }

    /// What is known of a topic or of all versions of an agent, which is followed from now on.
    ///
    /// Nothing here keeps a notice that is out of date, so a `Weak` of it tells whether it still holds.
    pub async fn notice(&self, uri: &str) -> Result<Arc<Notice>, String> {
        self.feed(uri).latest().await
    }

    fn feed(&self, uri: &str) -> Feed {
        let (mut feeds, now) = (self.feeds.lock(), Instant::now());
        if feeds.len() >= MAX_FEEDS && !feeds.contains_key(uri) {
            let mut times: Vec<_> = feeds.values().map(|(_, asked)| *asked).collect();
            let median = *times.select_nth_unstable(MAX_FEEDS / 2).1;
            feeds.retain(|_, (_, asked)| *asked > median);
        }
        let start = || (Feed::start(self.link.clone(), Some(uri)), now);
        let (feed, asked) = feeds.entry(uri.to_owned()).or_insert_with(start);
        *asked = now;
        feed.clone()
    }

    pub async fn resolve(&self, agent: &Agent) -> Result<Vec<Endpoint>, String> {
        usable(&self.notice(agent.unversioned().as_str()).await?.instances, agent)
    }
}

/// The instances of `agent` that read an envelope version that is written here.
fn usable(instances: &[Listed], agent: &Agent) -> Result<Vec<Endpoint>, String> {
    let major = |version: &str| version.split('.').next().map(str::to_owned);
    let reads_ours = |listed: &&Listed| {
        listed.instance.versions.iter().any(|version| major(version) == major(envelope::VERSION))
    };
    let (mut readers, others): (Vec<_>, Vec<_>) =
        instances.iter().filter(|listed| agent.covers(&listed.instance.agent_id)).partition(reads_ours);
    if let ([], [other, ..]) = (&readers[..], &others[..]) {
        let (theirs, ours) = (other.instance.versions.join(", "), envelope::VERSION);
        return Err(format!("it reads only envelope version {theirs}, and this sidecar writes {ours}"));
    }
    // A lapsed instance may only be cut off from the registry, so it is better than none.
    if readers.iter().any(|listed| !listed.lapsed) {
        readers.retain(|listed| !listed.lapsed);
    }
    let endpoint = |Listed { instance, .. }: &Listed| Endpoint {
        agent: instance.agent_id.clone(),
        address: instance.endpoint.0.clone(),
    };
    Ok(readers.into_iter().map(endpoint).collect())
}
