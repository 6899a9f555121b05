//! The time between a sidecar's drain and the merging of its store, in which its successor may be asked for its ids.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::Store;
use super::orphans::CLAIMED;
use crate::error::{Code, Result};

/// How long a request for an unknown id waits for a handover.
const MAX_WAIT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

impl Store {
    /// Tells the sidecars with the same `state_dir` that this one is about to stop. Without that, they take over later.
    pub fn announce_leaving(&self) {
        if let Some(Err(error)) = self.shared_dir.as_ref().map(|shared| shared.set_leaving(&self.path)) {
            tracing::warn!(cause = %error, "cannot tell the other sidecars to take over this store");
        }
    }

    /// How many stores this process has merged into its own.
    pub fn adoptions(&self) -> u64 {
        self.adoptions.load(Relaxed)
    }

    pub fn count_adoption(&self) {
        self.adoptions.fetch_add(1, Relaxed);
    }

    /// Waits while another sidecar's store is on its way to being merged. Fails if that takes too long.
    pub async fn wait_for_handover(&self) -> Result<()> {
        let Some(shared) = &self.shared_dir else { return Ok(()) };
        let deadline = Instant::now() + MAX_WAIT;
        loop {
            let (shared, own) = (shared.clone(), self.path.clone());
            // In the order in which a folder moves.
            let is_pending = move || shared.is_another_leaving(&own) || own.join(CLAIMED).exists();
            if !tokio::task::spawn_blocking(is_pending).await.unwrap_or(false) {
                return Ok(());
            }
            if Instant::now() >= deadline {
                let cause = "the id may be in the store of a replica that is still stopping";
                return Err(Code::Overloaded.because(cause).key("drain").retry_in(Duration::from_secs(1)));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Gives what `read` finds, here or in a store that is being handed over. It may also change what it finds.
    pub async fn find<T, F: Future<Output = Result<T>>>(&self, read: impl Fn() -> F) -> Result<T> {
        let adoptions = self.adoptions();
        match read().await {
            Err(error) if error.code == Code::NotFound => {
                self.wait_for_handover().await?;
                if self.adoptions() == adoptions { Err(error) } else { read().await }
            }
            outcome => outcome,
        }
    }
}
