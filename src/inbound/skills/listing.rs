//! Answers a peer that asks for the agent's skills.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::permissions::workflows_for;
use super::{Offer, Source};
use crate::config::{Config, SharedConfig};
use crate::envelope::Agent;
use crate::error::{Code, Result};
use crate::inbound::Inbound;
use crate::skills::{Listing, ListingRequest, ListingResponse, MAX_LISTING, Skill, SkillSet};

/// How long a request waits for a change.
const LONG_POLL: Duration = Duration::from_secs(10);

/// One listing is written at a time, however many peers ask.
static WRITING: Semaphore = Semaphore::const_new(1);

impl Inbound {
    /// A `ListingResponse`, as JSON.
    pub async fn list_skills(
        &self,
        config: &SharedConfig,
        sender: &Agent,
        request: ListingRequest,
    ) -> Result<Vec<u8>> {
        let mut health = self.greetings();
        let draining = async { drop(health.wait_for(|_| self.is_draining()).await) };
        let answer = tokio::select! {
            biased;
            () = draining => Ok(Vec::new()),
            answer = self.next_listing(config, sender, request) => answer,
        };
        self.check_not_draining(&config.load()).and(answer)
    }

    async fn next_listing(
        &self,
        config: &SharedConfig,
        sender: &Agent,
        request: ListingRequest,
    ) -> Result<Vec<u8>> {
        let (deadline, mut health) = (Instant::now() + LONG_POLL, self.greetings());
        loop {
            // Before anything is read, so that no change is missed.
            let reloaded = self.skills.reloaded();
            let config = config.load_full();
            // Not `check_sender`, which logs a refusal: a catalog asks every agent.
            if !config.inbound.allow.iter().any(|rule| rule.from.covers(sender)) {
                return Err(Code::Forbidden
                    .because(format!("{sender} may not call {}", config.agent))
                    .key("inbound.allow"));
            }
            let offer = self.skills.get().await.ok();
            let listing = self.listing(&config, sender, offer.as_deref())?;
            // Thousands of schemas take a while to write out.
            let (known, permit) = (request.known.clone(), WRITING.acquire().await);
            let response = tokio::task::spawn_blocking(move || {
                let _permit = permit;
                respond(offer, listing, known)
            });
            let (json, has_changed) = response.await.map_err(|error| Code::Overloaded.because(error))?;
            if has_changed || Instant::now() >= deadline {
                return Ok(json);
            }
            tokio::select! {
                () = reloaded => {}
                _ = health.changed() => {}
                () = tokio::time::sleep_until(deadline) => {}
            }
        }
    }

    fn listing(&self, config: &Config, sender: &Agent, offer: Option<&Offer>) -> Result<Listing> {
        if !config.takes_calls() && offer.is_none_or(|offer| offer.skills.is_empty()) {
            self.app(config).map_err(|error| error.with_code(Code::NotFound))?;
        }
        Ok(Listing {
            description: config
                .description
                .clone()
                .or_else(|| offer?.description.clone())
                .unwrap_or_default(),
            speaks: config.speaks().to_string(),
            up: self.is_up() || config.app.is_none(),
            error: self.skills.error().map(|error| error.detail.clone()).or_else(|| offer?.why_hidden()),
            skills: with_workflows(
                config,
                sender,
                offer.map(|offer| offer.skills_for(config, sender)).unwrap_or_default(),
            ),
            mcp: offer.and_then(Offer::mcp_endpoint),
        })
    }
}

/// A workflow that is a skill hides the agent's own of its name.
fn with_workflows(config: &Config, sender: &Agent, own: SkillSet) -> SkillSet {
    if config.workflows.is_empty() {
        return own;
    }
    let is_hidden = |name: &str| config.workflows.get(name).is_some_and(|workflow| workflow.allow.is_some());
    let own = own.iter().filter(|skill| !is_hidden(&skill.name)).map(|skill| (**skill).clone());
    Vec::from_iter(workflows_for(config, sender).into_iter().chain(own)).into()
}

/// Also says whether the listing differs from the `known` version.
fn respond(offer: Option<Arc<Offer>>, mut listing: Listing, known: Option<String>) -> (Vec<u8>, bool) {
    let version = version(offer.as_deref(), &listing);
    if known.as_ref() == Some(&version) {
        return (serde_json::to_vec(&ListingResponse { version, listing: None }).unwrap_or_default(), false);
    }
    let write = |listing: &Listing, limit| {
        let response = ListingResponse { version: version.clone(), listing: Some(listing.clone()) };
        let mut json = Bounded { bytes: Vec::new(), limit };
        serde_json::to_writer(&mut json, &response).ok().map(|()| json.bytes)
    };
    let json = write(&listing, MAX_LISTING / 2)
        .or_else(|| {
            // The replies' schemas are most of a large API, and a caller can do without them.
            let shorter =
                listing.skills.iter().map(|skill| Skill { output_schema: None, ..(**skill).clone() });
            listing.skills = Vec::from_iter(shorter).into();
            write(&listing, MAX_LISTING)
        })
        .or_else(|| {
            // As a listing and not as an error, so that the peer waits for a change before it asks for all this again.
            listing.error = Some(format!("the list of its skills is over {} MiB", MAX_LISTING >> 20));
            listing.skills = SkillSet::default();
            write(&listing, usize::MAX)
        });
    (json.unwrap_or_default(), true)
}

/// Each operation's schema has its own copy of the types that it shares, so a small description can give gigabytes.
struct Bounded {
    bytes: Vec<u8>,
    limit: usize,
}

impl io::Write for Bounded {
    fn write(&mut self, more: &[u8]) -> io::Result<usize> {
        match self.bytes.len() + more.len() > self.limit {
            true => Err(io::ErrorKind::FileTooLarge.into()),
            false => self.bytes.write(more),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn version(offer: Option<&Offer>, listing: &Listing) -> String {
    let mut hasher = DefaultHasher::new();
    (&listing.description, &listing.speaks, listing.up, &listing.error, &listing.mcp).hash(&mut hasher);
    for skill in listing.skills.iter() {
        (&skill.name, &skill.description).hash(&mut hasher);
        // A workflow is in no offer.
        if offer.is_none_or(|offer| offer.skills.get(&skill.name).is_none()) {
            skill.input_schema.text().get().hash(&mut hasher);
        }
    }
    offer.map(Offer::digest).hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

impl Offer {
    fn why_hidden(&self) -> Option<String> {
        matches!(&self.source, Source::Mcp(server) if server.needs_login()).then(|| {
            "the MCP server lists its tools only after a login; call one by name, with a token".into()
        })
    }

    fn digest(&self) -> u64 {
        *self.digest.get_or_init(|| {
            let mut hasher = DefaultHasher::new();
            self.skills.iter().for_each(|skill| skill.hash(&mut hasher));
            self.api().map(|api| api.digest).hash(&mut hasher);
            hasher.finish()
        })
    }
}
