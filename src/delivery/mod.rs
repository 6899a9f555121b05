//! Durable messages: calls that are synced to disk before they are acknowledged, and retried until they have
//! an outcome.
//!
//! - The [`Outbox`] stores what this sidecar sends, delivers it to an inbox or a broker, and records the outcome.
//! - The [`Inbox`] stores what this sidecar receives, and delivers it to the agent.
//! - [`Brokers`] carry messages between an outbox and an inbox, in place of a direct connection.
//!
//! Imports go one way, `brokers` → `outbox` → `inbox`. Calls in the other direction go through two traits:
//! `outbox::BrokerPublisher` and `inbox::LocalOutbox`. Each table is queried only in its own folder.

// These work on the outbox and the inbox together, in one transaction.
mod adoption;
mod backlog;
mod sweeper;

mod brokers;
mod inbox;
mod outbox;

// What the three share.
mod attempt_report;
mod memory;
mod message;
mod services;
mod space;
mod time;
mod topics;
mod waiting_message;
mod wire;

#[cfg(any(fuzzing, test))]
pub mod fuzz;
#[cfg(test)]
mod sql_tests;

use std::sync::Arc;
use std::time::Duration;

use self::adoption::Adopter;
pub use self::attempt_report::ErrorReply;
pub use self::backlog::{BacklogFilter, Cursor, MAX_PAGE as MAX_BACKLOG_PAGE};
use self::brokers::{Brokers, Publisher};
use self::inbox::Inbox;
pub use self::inbox::{check_notification_egress, interrupted};
pub use self::message::IDEMPOTENCY_KEY;
use self::outbox::Outbox;
pub use self::outbox::tasks::{
    Notification, NotificationTarget, TaskMessage, TaskOutcome, TaskOwner, TaskReply,
};
pub use self::outbox::{
    DeliveryResult, MessageOwner, MessageRef, OWNED_PREFIX, OwnedOutcome, Receipt, SendOptions, TagMapper,
    check_store_is_persistent,
};
use self::services::Lifecycle;
pub use self::services::Services;
use self::sweeper::Sweeper;
pub use self::time::{format_date, millis};
pub use self::topics::{keep_public_headers, nearest_topics};
pub use self::waiting_message::{Cancellations, WaitState, WaitingMessage};
pub use self::wire::{BATCH_CONTROL, StreamEvent, StreamUpdate};
use crate::config::Config;
use crate::store::{SqlResult, Store, Tx};
use crate::telemetry::Gauges;

const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Owns the outbox, the inbox and the brokers, and starts, configures and drains them.
pub struct Delivery {
    pub services: Arc<Services>,
    pub outbox: Arc<Outbox>,
    pub inbox: Arc<Inbox>,
    pub brokers: Brokers,
    sweeper: Sweeper,
    lifecycle: Lifecycle,
}

impl Delivery {
    pub fn start(services: Services) -> anyhow::Result<Arc<Self>> {
        let (services, lifecycle) = (Arc::new(services), Lifecycle::default());
        let inbox = Inbox::new(&services, &lifecycle)?;
        let publisher = Publisher::new(&services);
        let outbox = Outbox::start(&services, &lifecycle, &inbox, publisher.clone());
        let brokers = Brokers::new(&services, &lifecycle, publisher, &outbox, &inbox);
        let sweeper = Sweeper::new(&services, &outbox, &inbox);
        let delivery = Arc::new(Self { services, outbox, inbox, brokers, sweeper, lifecycle });
        delivery.recover_and_maintain();
        Ok(delivery)
    }

    /// Resumes what an earlier process left in the store, then starts the background tasks.
    fn recover_and_maintain(self: &Arc<Self>) {
        let delivery = self.clone();
        let recover = move |tx: &mut Tx| {
            tx.reclaim = Some(reclaim);
            delivery.outbox.recover(tx)?;
            delivery.inbox.recover(tx)
        };
        // Queued before any listener runs, so that it comes before all other work.
        let (first_attempt, delivery) = (self.store().run(recover.clone()), self.clone());
        tokio::spawn(async move {
            let Self { services, outbox, inbox, sweeper, lifecycle, .. } = &*delivery;
            if first_attempt.await.is_err() {
                services.store.run_until_committed(recover).await;
            }
            lifecycle.recovered.cancel();
            outbox.resume().await;
            if services.config.load().state_dir.is_none() || services.config.load().state_shared {
                tokio::spawn(Adopter::new(services, outbox, inbox).run(lifecycle.draining.clone()));
            }
            sweeper.run().await;
        });
    }

    pub fn configure(&self, config: &Config) {
        self.brokers.configure(config);
        self.inbox.configure(config);
        self.sweeper.wake();
    }

    pub fn store(&self) -> &Store {
        &self.services.store
    }

    /// Starts no more attempts, and returns to their senders the messages that the agent has not seen.
    pub fn drain(&self) {
        self.lifecycle.draining.cancel();
        self.store().announce_leaving();
    }

    /// Waits for the attempts in flight, and until the outbox has nothing left for any peer.
    pub async fn wait_until_drained(&self) {
        self.inbox.wait_for_attempts().await;
        self.brokers.flush().await;
        while self.outbox.has_backlog_for_peers() {
            tokio::time::sleep(DRAIN_POLL_INTERVAL).await;
        }
    }

    /// Ends long polls and the responses to batches.
    pub fn stop(&self) {
        self.lifecycle.stopped.cancel();
    }

    pub async fn report_metrics(&self, gauges: &mut Gauges) {
        self.brokers.report_metrics(gauges);
        gauges.one("inbox_backlog", "Durable messages that wait for the agent", self.inbox.backlog() as f64);
        let bytes: i64 = self.store().totals().iter().map(|(_, totals)| totals.bytes).sum();
        gauges.one("store_bytes", "What counts toward the store's limit", bytes as f64);
        self.outbox.report_metrics(gauges).await;
    }
}

/// Called by the store when `account` needs space.
fn reclaim(tx: &mut Tx, account: &str, wanted: i64) -> SqlResult<i64> {
    let queries = if inbox::is_account(account) { inbox::reply_queries() } else { outbox::reply_queries() };
    space::drop_delivered_replies(tx, &queries, account, wanted)
}
