//! Who gets a copy of an event.

use super::Delivery;
use crate::config::Config;
use crate::envelope::{Agent, Recipient, Topic};
use crate::error::{Code, Result};

impl Delivery {
    /// The lanes that a message for `recipient` goes to.
    pub async fn lanes_of(&self, config: &Config, recipient: &Recipient) -> Result<Vec<String>> {
        match recipient {
            Recipient::Agent(agent) => Ok(vec![agent.to_string()]),
            Recipient::Topic(topic) => {
                Ok(self.subscribers(config, topic).await?.iter().map(Agent::to_string).collect())
            }
        }
    }

    /// One address for each subscribing name.
    async fn subscribers(&self, config: &Config, topic: &Topic) -> Result<Vec<Agent>> {
        let policy = config.topics.get(topic);
        if policy.is_some_and(|policy| !policy.lets_publish(&config.agent)) {
            return Err(Code::Forbidden
                .because(format!("{} may not publish to {topic}", config.agent))
                .key(format!("topics.{topic}.allow")));
        }
        let mut subscribers = policy.map(|policy| policy.subscribers.clone()).unwrap_or_default();
        if let Some(local) = &self.discovery.local {
            subscribers.extend(local.subscriptions.subscribers(topic));
        }
        if let Some(registry) = &self.discovery.registry {
            let unknown = |cause| {
                Code::Overloaded
                    .because(format!("the subscribers of {topic} are not known: {cause}"))
                    .key("discovery.registry")
            };
            subscribers
                .extend(registry.notice(topic.as_str()).await.map_err(unknown)?.subscribers.iter().cloned());
        }
        subscribers.retain(|agent| policy.is_none_or(|policy| policy.lets_subscribe(agent)));
        // A stable sort, so that what the config lists wins over what discovery found.
        subscribers.sort_by(|a, b| a.name().cmp(b.name()));
        subscribers.dedup_by(|a, b| a.name() == b.name());
        Ok(subscribers)
    }
}
