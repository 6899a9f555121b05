//! The SQLite store. One thread runs all jobs, and commits those that are waiting together with one sync.
//!
//! The tables are in `schema.sql`. Their queries are with the modules that own them: `delivery` and `workflow`.

mod blobs;
mod clock;
mod compact;
mod error;
mod files;
mod handover;
mod ledger;
mod open;
mod orphans;
mod reserve;
mod shared_dir;
mod shares;
mod state_dir;
#[cfg(test)]
mod tests;
mod transaction;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

pub use self::blobs::MAX_COPIED_BLOB;
use self::clock::StoreClock;
pub use self::error::StoreOpenError;
pub use self::files::DatabaseFiles;
pub use self::ledger::AccountTotals;
pub use self::orphans::{OrphanScanner, OrphanStore};
use self::shared_dir::SharedDir;
pub use self::shares::{Charge, RowKind};
pub use self::state_dir::StateDir;
use self::transaction::{Job, SharedState};
pub use self::transaction::{SqlResult, Tx};
use crate::context::InstanceId;
use crate::error::{Code, Delivered, Result};

const RETRY_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Store {
    pub id: InstanceId,
    /// Bounded by its users, each of which waits for its job.
    jobs: mpsc::UnboundedSender<Job>,
    shared: Arc<SharedState>,
    path: PathBuf,
    shared_dir: Option<SharedDir>,
    adoptions: Arc<AtomicU64>,
}

impl Store {
    /// Opens the store in `folder`, or creates it. Its accounts may take `limit` bytes together.
    pub fn open(folder: StateDir, limit: usize) -> Result<Self, StoreOpenError> {
        let opened = open::open(&folder)?;
        let clock = StoreClock::resume_from(opened.clock);
        let shared =
            Arc::new(SharedState { clock, totals: Mutex::new(opened.totals), failure: Mutex::default() });
        let (path, shared_dir) = (folder.path.clone(), folder.shared.clone());
        let tx = Tx::new(opened.connection, &path, limit as i64, shared.clone());
        let jobs = writer::start(tx, folder);
        Ok(Self {
            id: opened.id,
            jobs: jobs.map_err(|error| StoreOpenError::Unavailable(error.to_string()))?,
            shared,
            path,
            shared_dir,
            adoptions: Arc::default(),
        })
    }

    /// Queues `work` at once, and returns its result when that is on disk. Jobs run in the order of these
    /// calls, and run even if the future is dropped. One job's SQL error rolls back its whole group.
    pub fn run<T, W>(&self, work: W) -> impl Future<Output = Result<T>> + use<T, W>
    where
        T: Send + 'static,
        W: FnOnce(&mut Tx) -> SqlResult<T> + Send + 'static,
    {
        let (sender, result) = oneshot::channel();
        let _ = self.jobs.send(Box::new(move |tx| {
            let value = work(tx)?;
            tx.after_commit(move || drop(sender.send(value)));
            Ok(())
        }));
        let shared = self.shared.clone();
        async move {
            result.await.map_err(|_| {
                let cause = format!("the store cannot be written: {}", shared.failure.lock());
                // A sync that reports failure may still have reached the disk.
                Code::StoreFull.because(cause).key("state_dir").delivered(Delivered::Maybe)
            })
        }
    }

    /// Retries `work` until it is on disk, for a write that must not be lost.
    pub async fn run_until_committed<T, W>(&self, work: W) -> T
    where
        T: Send + 'static,
        W: FnOnce(&mut Tx) -> SqlResult<T> + Clone + Send + 'static,
    {
        loop {
            match self.run(work.clone()).await {
                Ok(value) => return value,
                Err(_) => tokio::time::sleep(RETRY_INTERVAL).await,
            }
        }
    }

    /// Removes deleted data from the files now, as before a shutdown.
    pub async fn compact(&self) {
        let _ = self.run(|tx| Ok(std::mem::replace(&mut tx.compaction_requested, true))).await;
    }

    pub fn orphans(&self) -> OrphanScanner {
        OrphanScanner::beside(&self.path, self.shared_dir.clone())
    }

    pub fn now(&self) -> i64 {
        self.shared.clock.now()
    }

    /// Each account's totals, as of the last commit.
    pub fn totals(&self) -> Vec<(String, AccountTotals)> {
        self.shared.totals.lock().iter().map(|(account, totals)| (account.clone(), *totals)).collect()
    }
}
