//! In the local mesh or with `state_shared`, a sidecar takes over the store of a replica of its agent that has stopped and not returned.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::inbox::Inbox;
use super::outbox::{self, Outbox};
use super::services::Services;
use crate::store::{OrphanScanner, OrphanStore, SqlResult, StoreOpenError, Tx};

const SCAN_INTERVAL: Duration = Duration::from_secs(1);
const DELAY_AFTER_FAILURE: Duration = Duration::from_secs(30);
const TASKS: &str = "SELECT 1 FROM tasks";
const OPEN_RUNS: &str = "SELECT 1 FROM runs WHERE state IN ('running', 'failed')";

#[derive(Clone)]
pub struct Adopter {
    services: Arc<Services>,
    outbox: Arc<Outbox>,
    inbox: Arc<Inbox>,
}

impl Adopter {
    pub fn new(services: &Arc<Services>, outbox: &Arc<Outbox>, inbox: &Arc<Inbox>) -> Self {
        Self { services: services.clone(), outbox: outbox.clone(), inbox: inbox.clone() }
    }

    pub async fn run(self, draining: CancellationToken) {
        let mut orphans = self.services.store.orphans();
        while draining.run_until_cancelled(tokio::time::sleep(SCAN_INTERVAL)).await.is_some() {
            let (adopter, runtime) = (self.clone(), tokio::runtime::Handle::current());
            let scan = move || (adopter.adopt_next(&mut orphans, &runtime), orphans);
            let Ok((adopted, scanner)) = tokio::task::spawn_blocking(scan).await else { return };
            orphans = scanner;
            if let Err(StoreOpenError::Fatal(cause) | StoreOpenError::Unavailable(cause)) = adopted {
                tracing::error!(cause, "the store of a stopped replica cannot be taken over");
                tokio::time::sleep(DELAY_AFTER_FAILURE).await;
            }
        }
    }

    fn adopt_next(
        &self,
        orphans: &mut OrphanScanner,
        runtime: &tokio::runtime::Handle,
    ) -> Result<(), StoreOpenError> {
        let has_work = match self.services.config.load().state_shared {
            // This sidecar is its successor, and is asked about its finished messages too.
            true => "SELECT 1".into(),
            // Only a store that has something that someone may be waiting for is taken over.
            false => format!("{} UNION ALL {OPEN_RUNS} UNION ALL {TASKS}", outbox::open_messages_query()),
        };
        let claimed = orphans.claim(&has_work)?;
        if claimed.is_empty() {
            return Ok(());
        }
        let adopter = self.clone();
        let merge = move |tx: &mut Tx| match tx.check_files() {
            Ok(()) => claimed.iter().try_for_each(|orphan| adopter.merge(tx, orphan)).map(Ok),
            Err(gone) => Ok(Err(gone)),
        };
        runtime
            .block_on(self.services.store.run(merge))
            .flatten()
            .map_err(|error| StoreOpenError::Unavailable(error.detail.clone()))?;
        orphans.discard()
    }

    fn merge(&self, tx: &mut Tx, orphan: &OrphanStore) -> SqlResult<()> {
        let mark_adopted = "INSERT OR IGNORE INTO adopted VALUES (?)";
        if tx.execute(mark_adopted, [orphan.id.0 as i64])? == 0 {
            return Ok(());
        }
        orphan.for_each_row("SELECT instance FROM adopted", |row| {
            tx.execute(mark_adopted, [row.get::<_, i64>(0)?]).map(drop)
        })?;
        let clock_shift = tx.now - orphan.clock;
        let messages = self.outbox.adopt(tx, orphan, clock_shift)?;
        self.inbox.adopt(tx, orphan, clock_shift)?;
        orphan.copy_caller_state(tx, clock_shift)?;
        tx.persist_clock()?;
        let (services, outbox, store) = (self.services.clone(), self.outbox.clone(), orphan.id);
        tx.after_commit(move || {
            tracing::warn!(%store, messages, "took over the store of a stopped replica");
            services.store.count_adoption();
            services.inbound.announce_adoption(store);
            outbox.wake_queues();
            outbox.took_over.notify_one();
        });
        Ok(())
    }
}
