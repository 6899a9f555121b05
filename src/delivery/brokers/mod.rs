//! Carries durable messages through a message broker, in place of a direct connection between an outbox and an inbox.
//!
//! The outbox hands a message to the `publisher`. At the recipient, the `consumer` reads it from a `subscription`,
//! `requests` takes it through the inbox, and the `responder` publishes its reply. Only then is it acknowledged. Back
//! at the sender, `replies` gives the outcome to the outbox. A message that runs at most once waits for one of `claims`.
//!
//! `format` is what messages and replies look like on a broker. A `client` keeps the connection to one broker, through
//! the `driver` for its kind: `amqp`, `kafka`, `nats` or `pulsar`.

mod address;
mod adoption;
mod claims;
mod client;
mod consumer;
mod driver;
mod event_user;
mod fingerprint;
pub(super) mod format;
mod privacy;
mod publisher;
mod replies;
mod requests;
mod responder;
mod subscription;

#[cfg(feature = "amqp")]
mod amqp;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "nats")]
mod nats;
#[cfg(feature = "pulsar")]
mod pulsar;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio_util::sync::DropGuard;

use self::address::{Address, AddressKind};
use self::client::BrokerClient;
use self::consumer::Consumer;
use self::driver::ACK_FLUSH_DELAY;
pub use self::publisher::Publisher;
use super::inbox::Inbox;
use super::outbox::Outbox;
use super::services::{Lifecycle, Services};
use crate::config::Config;
use crate::telemetry::Gauges;

pub struct Brokers {
    services: Arc<Services>,
    lifecycle: Lifecycle,
    publisher: Arc<Publisher>,
    consumer: Arc<Consumer>,
    /// What is consumed, by broker and address. Dropping a guard ends its subscription.
    subscriptions: Mutex<BTreeMap<(String, String), DropGuard>>,
}

impl Brokers {
    pub fn new(
        services: &Arc<Services>,
        lifecycle: &Lifecycle,
        publisher: Arc<Publisher>,
        outbox: &Arc<Outbox>,
        inbox: &Arc<Inbox>,
    ) -> Self {
        let consumer = Consumer::new(services, &publisher, outbox, inbox);
        if !publisher.clients.is_empty() {
            let read = adoption::read_replies(
                services.clone(),
                lifecycle.clone(),
                publisher.clone(),
                consumer.clone(),
                outbox.clone(),
            );
            tokio::spawn(lifecycle.stopped.clone().run_until_cancelled_owned(read));
        }
        Self {
            services: services.clone(),
            lifecycle: lifecycle.clone(),
            consumer,
            publisher,
            subscriptions: Mutex::default(),
        }
    }

    /// Starts and ends subscriptions to match `config`.
    pub fn configure(&self, config: &Config) {
        let (own, mut wanted) = (&config.agent, BTreeMap::new());
        for (name, client) in &self.publisher.clients {
            let sends = config.outbound.transports().any(|(_, transport)| transport == name);
            let topics = config.subscribe.keys().filter(|topic| {
                config.topics.get(topic).is_some_and(|policy| policy.transport.as_ref() == Some(name))
            });
            let mut addresses: Vec<_> = topics.map(|topic| Address::topic(topic, own)).collect();
            addresses.push(Address::replies(own, self.services.store.id));
            if sends {
                client.awaits_replies.cancel();
            }
            // An agent that only calls still gets the replies that were promised for later.
            if config.takes_calls() || sends {
                addresses.extend([own, &own.unversioned()].map(Address::agent));
            }
            wanted.extend(
                addresses
                    .into_iter()
                    .map(|address| ((name.clone(), address.name.clone()), (client, address))),
            );
        }
        let Lifecycle { recovered, draining, stopped } = &self.lifecycle;
        let mut subscriptions = self.subscriptions.lock();
        subscriptions.retain(|key, _| wanted.contains_key(key));
        for (key, (client, address)) in wanted {
            subscriptions.entry(key).or_insert_with(|| {
                // Replies are still read during a drain.
                let stop =
                    if address.kind == AddressKind::Replies { stopped } else { draining }.child_token();
                let consume = self.consumer.clone().run(client.clone(), address, recovered.clone());
                tokio::spawn(stop.clone().run_until_cancelled_owned(consume));
                stop.drop_guard()
            });
        }
    }

    /// Waits until the acknowledgements so far have been sent.
    pub async fn flush(&self) {
        if !self.publisher.clients.is_empty() {
            tokio::time::sleep(ACK_FLUSH_DELAY).await;
        }
    }

    /// Whether there is a working connection to each broker.
    pub fn connections(&self) -> BTreeMap<&str, bool> {
        self.publisher.clients.iter().map(|(name, client)| (name.as_str(), client.is_up())).collect()
    }

    pub fn report_metrics(&self, gauges: &mut Gauges) {
        let (clients, label) =
            (&self.publisher.clients, |client: &BrokerClient| ("broker", client.name.clone()));
        let up = clients.values().map(|client| (vec![label(client)], f64::from(client.is_up())));
        gauges.each("broker_up", "1 while there is a working connection to the broker", up);
        let counts = clients.values().flat_map(|client| {
            [
                ("published", &client.published),
                ("consumed", &client.consumed),
                ("dead", &client.dead_lettered),
            ]
            .map(|(event, count)| (vec![label(client), ("event", event.to_owned())], count.load(Relaxed)))
        });
        gauges.counters("broker_messages", "Messages and replies that went through a broker", counts);
    }
}
