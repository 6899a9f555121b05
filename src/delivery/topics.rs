//! Who gets a copy of an event.

use super::{Delivery, brokers};
use crate::config::{Config, TopicPolicy};
use crate::envelope::{Agent, Recipient, Topic};
use crate::error::{Code, Result};

impl Delivery {
    /// The lanes that a message for `recipient` goes to.
    pub async fn lanes_of(&self, config: &Config, recipient: &Recipient) -> Result<Vec<String>> {
        match recipient {
            Recipient::Agent(agent) => Ok(vec![agent.to_string()]),
            Recipient::Topic(topic) => match config.topics.get(topic) {
                Some(policy) if !policy.lets_publish(&config.agent) => Err(Code::Forbidden
                    .because(format!("{} may not publish to {topic}", config.agent))
                    .key(format!("topics.{topic}.allow"))),
                Some(TopicPolicy { transport: Some(broker), .. }) => Ok(vec![brokers::event_lane(broker)]),
                _ => Ok(self.subscribers(config, topic).await?.iter().map(Agent::to_string).collect()),
            },
        }
    }

    /// One address for each subscribing name.
    pub(super) async fn subscribers(&self, config: &Config, topic: &Topic) -> Result<Vec<Agent>> {
        let policy = config.topics.get(topic);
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
