//! The recipient's side of a claim, which keeps a message that runs at most once from running at two replicas.
//!
//! A broker may give copies of a message to several. So each asks the sender first, whose outbox grants the message to
//! one store only (`outbox::claims`). The answer comes to this store's own reply address.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::responder::{ReplyTarget, Responder};
use super::subscription::Subscription;
use crate::config::{Config, Seal};
use crate::delivery::services::Services;
use crate::delivery::time::CLAIM_RENEWAL;
use crate::envelope::{Agent, new_id};
use crate::timeout;

/// The `reply_tag` of the answers to a claim.
pub const GRANTED: &str = "granted";
pub const REFUSED: &str = "refused";

/// How long a replica waits for a grant, and then for an agent that is down. It is short, as the task holds up its shard
/// meanwhile, and under the time after which Kafka and Pulsar hand a leaving consumer's messages to another.
pub fn claim_timeout(config: &Config) -> Duration {
    config.delivery.failover.0.min(Duration::from_secs(15))
}

struct OpenClaim {
    sender: Agent,
    level: Seal,
    answer: oneshot::Sender<bool>,
}

pub struct Claims {
    services: Arc<Services>,
    responder: Responder,
    /// By the claim's own id. Each has a consumed message, so the subscriptions' `prefetch` bounds them.
    open: Mutex<HashMap<String, OpenClaim>>,
}

impl Claims {
    pub fn new(services: &Arc<Services>) -> Arc<Self> {
        Arc::new(Self {
            services: services.clone(),
            responder: Responder::new(services),
            open: Mutex::default(),
        })
    }

    /// Whether the sender at `target` lets this store run its message.
    pub async fn claim(&self, from: &Subscription, target: &ReplyTarget) -> bool {
        let (config, client) = (self.services.config.load_full(), &from.client);
        let (own, id) = (self.responder.own_address(), new_id());
        let (key, (answer, answered)) = (id.decode().into_owned(), oneshot::channel());
        let (sender, level) = (target.sender().unversioned(), target.level.min(Seal::Sign));
        self.open.lock().insert(key.clone(), OpenClaim { sender, level, answer });
        client.awaits_replies.cancel();

        let publish = || async {
            client.register(&own).await?;
            self.responder.claim(client, target, &id).await
        };
        let ask = timeout::within(claim_timeout(&config), async {
            // After a failure it still waits, or the sender would publish the message again and again without a pause.
            if let Some(Err(error)) = from.retry(publish).await {
                tracing::warn!(broker = client.name, cause = error.detail, "cannot publish a claim");
            }
            Ok(answered.await == Ok(true))
        });
        let result = from.ended.run_until_cancelled(ask).await;
        self.open.lock().remove(&key);
        if let Some(Err(error)) = &result {
            let (sender, cause) = (target.sender().to_string(), &error.detail);
            tracing::warn!(broker = client.name, sender, cause, "a claim is unanswered; its task goes back");
        }
        matches!(result, Some(Ok(true)))
    }

    /// Repeats a claim until the future is dropped. A broker also takes messages from a replica that is still at work, and
    /// the sender then waits only while it hears from this store.
    pub async fn renew(&self, from: &Subscription, target: &ReplyTarget) -> Infallible {
        loop {
            tokio::time::sleep(CLAIM_RENEWAL).await;
            if let Err(error) = self.responder.claim(&from.client, target, &new_id()).await {
                tracing::debug!(broker = from.client.name, cause = error.detail, "cannot renew a claim");
            }
        }
    }

    /// Takes an answer from the authenticated `sender`. One that comes too late is ignored.
    pub fn record_answer(&self, id: &str, sender: &Agent, level: Seal, is_granted: bool) {
        let mut open = self.open.lock();
        if open.get(id).is_some_and(|claim| claim.sender.covers(sender) && claim.level <= level)
            && let Some(claim) = open.remove(id)
        {
            let _ = claim.answer.send(is_granted);
        }
    }
}
