//! Answers a peer that asks for the agent's skills.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Offer;
use super::permissions::workflows_for;
use crate::config::{Config, SharedConfig};
use crate::envelope::Agent;
use crate::error::{Code, Result};
use crate::inbound::Inbound;
use crate::skills::{Listing, ListingRequest, ListingResponse, MAX_LISTING, Skill, SkillSet};

/// How long a request waits for a change.
const LONG_POLL: Duration = Duration::from_secs(10);

impl Inbound {
    /// A `ListingResponse`, as JSON.
    pub async fn list_skills(
        &self,
        config: &SharedConfig,
        sender: &Agent,
        request: ListingRequest,
    ) -> Result<Vec<u8>> {
        let (deadline, mut health) = (Instant::now() + LONG_POLL, self.greetings());
        loop {
            let config = config.load_full();
            self.check_not_draining(&config)?;
            // Not `check_sender`, which logs a refusal: a catalog asks every agent.
            if !config.inbound.allow.iter().any(|rule| rule.from.covers(sender)) {
                return Err(Code::Forbidden
                    .because(format!("{sender} may not call {}", config.agent))
                    .key("inbound.allow"));
            }
            let offer = self.skills.get().await.ok();
            let reloaded = self.skills.reloaded();
            let listing = self.listing(&config, sender, offer.as_deref())?;
            // Thousands of schemas take a while to write out.
            let known = request.known.clone();
            let response = tokio::task::spawn_blocking(move || respond(offer, listing, known)).await;
            let (json, has_changed) = response.map_err(|error| Code::Overloaded.because(error))??;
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
            error: self.skills.error().map(|error| error.detail.clone()),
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
fn respond(offer: Option<Arc<Offer>>, listing: Listing, known: Option<String>) -> Result<(Vec<u8>, bool)> {
    let version = version(offer.as_deref(), &listing);
    let has_changed = known.as_ref() != Some(&version);
    let mut response = ListingResponse { version, listing: has_changed.then_some(listing) };
    let mut json = serde_json::to_vec(&response).unwrap_or_default();
    if let Some(Listing { skills, .. }) = response.listing.as_mut().filter(|_| json.len() > MAX_LISTING / 2) {
        // The replies' schemas are most of a large API, and a caller can do without them.
        *skills =
            Vec::from_iter(skills.iter().map(|skill| Skill { output_schema: None, ..(**skill).clone() }))
                .into();
        json = serde_json::to_vec(&response).unwrap_or_default();
    }
    match json.len() > MAX_LISTING {
        true => {
            Err(Code::TooLarge.because(format!("the list of its skills is over {} MiB", MAX_LISTING >> 20)))
        }
        false => Ok((json, has_changed)),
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
    fn digest(&self) -> u64 {
        *self.digest.get_or_init(|| {
            let mut hasher = DefaultHasher::new();
            self.skills.iter().for_each(|skill| serde_json::to_vec(skill).ok().hash(&mut hasher));
            hasher.finish()
        })
    }
}
