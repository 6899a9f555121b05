//! Passes what an agent streams to those who follow its task. None of it is stored here: the reply has all of it.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::broadcast;
use tokio::sync::broadcast::error::RecvError;

use crate::delivery::{StreamEvent, StreamUpdate};
use crate::protocol::progress::Progress;

/// How many updates a follower may lag behind before it misses some.
const BACKLOG: usize = 64;
/// The most tasks whose last progress is remembered, and the most bytes of it.
const MAX_REMEMBERED: usize = 4096;
const MAX_PROGRESS: usize = 4 << 10;

#[derive(Clone)]
pub enum Update {
    Progress(Progress),
    /// Events of the agent's own stream, of which `first` came before these.
    Output {
        first: usize,
        events: Arc<[StreamEvent]>,
    },
}

#[derive(Default)]
pub struct UpdateHub {
    followed: Mutex<HashMap<String, broadcast::Sender<Update>>>,
    progress: Mutex<HashMap<String, Progress>>,
}

impl UpdateHub {
    pub fn subscribe(self: &Arc<Self>, id: &str) -> Updates {
        let mut followed = self.followed.lock();
        let receiver =
            followed.entry(id.to_owned()).or_insert_with(|| broadcast::Sender::new(BACKLOG)).subscribe();
        Updates { hub: self.clone(), id: id.to_owned(), receiver }
    }

    pub fn publish(&self, id: &str, StreamUpdate { first, events, progress }: &StreamUpdate) {
        let update = match serde_json::from_str::<Progress>(progress) {
            Ok(report) => {
                let mut remembered = self.progress.lock();
                if remembered.len() >= MAX_REMEMBERED {
                    remembered.clear();
                }
                if progress.len() <= MAX_PROGRESS {
                    remembered.insert(id.to_owned(), report.clone());
                }
                Update::Progress(report)
            }
            Err(_) => Update::Output { first: *first as usize, events: events.as_slice().into() },
        };
        if let Some(followers) = self.followed.lock().get(id) {
            let _ = followers.send(update);
        }
    }

    pub fn last_progress(&self, id: &str) -> Option<Progress> {
        self.progress.lock().get(id).cloned()
    }

    pub fn forget_progress(&self, id: &str) {
        self.progress.lock().remove(id);
    }
}

pub struct Updates {
    hub: Arc<UpdateHub>,
    id: String,
    receiver: broadcast::Receiver<Update>,
}

impl Updates {
    /// Skips those that a slow follower has missed. It loses nothing if it is cancelled.
    pub async fn next(&mut self) -> Update {
        loop {
            match self.receiver.recv().await {
                Ok(update) => return update,
                Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => std::future::pending().await,
            }
        }
    }
}

impl Drop for Updates {
    fn drop(&mut self) {
        let mut followed = self.hub.followed.lock();
        if followed.get(&self.id).is_some_and(|followers| followers.receiver_count() == 1) {
            followed.remove(&self.id);
        }
    }
}
