//! Keeps the agent's `Offer` current. But for a first look at an OpenAPI description, nothing is loaded while nothing
//! needs it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::{Offer, load};
use crate::config::{Config, SharedConfig};
use crate::error::{Code, Error, Result};
use crate::inbound::Inbound;
use crate::timeout;

/// An agent can change with no sign, as when a development server reloads it.
const TTL: Duration = Duration::from_secs(10);
/// After a failed load, and for a call that names an unknown skill.
const MIN_TTL: Duration = Duration::from_millis(250);
/// For a call that can do without the offer.
const OPTIONAL_WAIT: Duration = Duration::from_secs(1);
const LOAD_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct AgentSkills {
    /// `None` until the first load has ended.
    loaded: watch::Sender<Option<Loaded>>,
    /// Counts the calls of `invalidate`.
    generation: AtomicU64,
    is_wanted: Notify,
}

#[derive(Clone)]
struct Loaded {
    /// The last one, which stays in use while the agent cannot be asked.
    offer: Option<Arc<Offer>>,
    error: Option<Error>,
    config: Arc<Config>,
    generation: u64,
    ended: Instant,
}

impl Loaded {
    fn ttl(&self) -> Duration {
        if self.error.is_some() { MIN_TTL } else { TTL }
    }

    fn outcome(&self) -> Result<Arc<Offer>> {
        let unknown = || Code::AppUnreachable.because("the agent's skills are not known");
        self.offer.clone().ok_or_else(|| self.error.clone().unwrap_or_else(unknown))
    }
}

impl AgentSkills {
    /// An offer that has just expired is returned while the next one loads.
    pub async fn get(&self) -> Result<Arc<Offer>> {
        if let Some(loaded) = &*self.loaded.borrow()
            && loaded.generation == self.generation.load(Relaxed)
        {
            let age = loaded.ended.elapsed();
            if age < loaded.ttl() {
                return loaded.outcome();
            } else if age < 2 * TTL && loaded.offer.is_some() {
                self.is_wanted.notify_one();
                return loaded.outcome();
            }
        }
        Box::pin(self.next()).await
    }

    /// Like `get`, for a call that can do without the offer, and so takes one of any age.
    pub async fn get_optional(&self) -> Option<Arc<Offer>> {
        if let Some(loaded) = &*self.loaded.borrow()
            && loaded.generation == self.generation.load(Relaxed)
        {
            if loaded.ended.elapsed() >= loaded.ttl() {
                self.is_wanted.notify_one();
            }
            return loaded.offer.clone();
        }
        tokio::time::timeout(OPTIONAL_WAIT, Box::pin(self.next())).await.ok()?.ok()
    }

    /// Like `get`, but asks the agent again if it is not known to have the skill `name`.
    pub async fn get_with(&self, name: &str) -> Result<Arc<Offer>> {
        let offer = self.get().await?;
        if offer.skills.get(name).is_some() {
            return Ok(offer);
        }
        Box::pin(self.next()).await
    }

    /// Waits for a load that ends after now, and began after the last `invalidate`.
    async fn next(&self) -> Result<Arc<Offer>> {
        let (mut loads, generation) = (self.loaded.subscribe(), self.generation.load(Relaxed));
        loop {
            self.is_wanted.notify_one();
            // It cannot fail, as `self` is the sender.
            let _ = loads.changed().await;
            if let Some(loaded) =
                loads.borrow_and_update().as_ref().filter(|loaded| loaded.generation >= generation)
            {
                return loaded.outcome();
            }
        }
    }

    /// Says that the skills may have changed.
    pub fn invalidate(&self) {
        self.generation.fetch_add(1, Relaxed);
        if self.loaded.receiver_count() > 0 {
            self.is_wanted.notify_one();
        }
    }

    /// Why the last load failed.
    pub fn error(&self) -> Option<Error> {
        self.loaded.borrow().as_ref()?.error.clone()
    }

    /// Ready at the end of the next load, counted from this call.
    pub fn reloaded(&self) -> impl Future<Output = ()> + use<> {
        let mut loads = self.loaded.subscribe();
        async move { drop(loads.changed().await) }
    }

    /// Does the loading, for as long as the sidecar runs. So a load goes on if the call that wanted it has gone.
    pub async fn keep_current(&self, inbound: &Inbound, config: SharedConfig) {
        let (mut health, mut was_up) = (inbound.greetings(), true);
        health.mark_changed();
        loop {
            tokio::select! {
                () = self.is_wanted.notified() => self.reload(inbound, &config).await,
                Ok(()) = health.changed() => {
                    let is_up = health.borrow_and_update().up;
                    if !std::mem::replace(&mut was_up, is_up) && is_up {
                        self.invalidate();
                    }
                    // A description is read at once, so that its faults are in the log before the first call.
                    let (config, generation) = (config.load_full(), self.generation.load(Relaxed));
                    if config.openapi().is_some()
                        && self.loaded.borrow().as_ref().is_none_or(|loaded| loaded.generation != generation)
                        && inbound.check_health(&config).await.is_ok()
                    {
                        self.is_wanted.notify_one();
                    }
                }
            }
        }
    }

    async fn reload(&self, inbound: &Inbound, config: &SharedConfig) {
        let last = self.loaded.borrow().clone();
        if let Some(last) = &last {
            tokio::time::sleep_until(last.ended + MIN_TTL).await;
        }
        // The generation is read first, so that a reload of the config in between leaves this stale and not wrong.
        let (generation, config) = (self.generation.load(Relaxed), config.load_full());
        let (previous, had_failed) = match last {
            Some(last) if Arc::ptr_eq(&last.config, &config) => (last.offer, last.error.is_some()),
            _ => (None, false),
        };
        let timed_out = || Code::AppUnreachable.because(timeout::no_answer(LOAD_TIMEOUT));
        let loading = Box::pin(load(inbound, &config, previous.clone()));
        let (offer, error) = match timeout::within_or(LOAD_TIMEOUT, loading, timed_out).await {
            Ok(offer) => (Some(offer), None),
            Err(error) => {
                if !had_failed {
                    tracing::warn!(
                        cause = error.detail,
                        key = error.key,
                        "the agent's skills cannot be read"
                    );
                }
                (previous, Some(error.about("the agent's skills cannot be read")))
            }
        };
        // Those who asked during this load are served by it, or ask again.
        self.is_wanted.notified().now_or_never();
        self.loaded.send_replace(Some(Loaded { offer, error, config, generation, ended: Instant::now() }));
    }
}
