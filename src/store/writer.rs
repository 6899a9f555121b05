//! The thread that owns the connection. It commits all waiting jobs together, and compacts between commits.

use std::collections::VecDeque;
use std::sync::mpsc;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::compact::Compactor;
use super::state_dir::StateDir;
use super::transaction::{Effect, Job, Tx};

/// The most jobs in one commit.
const MAX_GROUP: usize = 1024;
/// As much as the main thread has, since jobs parse and evaluate the expressions that it has checked.
const STACK: usize = 8 << 20;

struct Writer {
    tx: Tx,
    compactor: Compactor,
    committed: UnboundedSender<Vec<Effect>>,
    /// So that a series of failed commits is logged once.
    is_failing: bool,
    /// Last, so that the lock is released after the connection is closed.
    _state_dir: StateDir,
}

/// The thread ends when the returned sender is dropped.
pub fn start(tx: Tx, state_dir: StateDir) -> std::io::Result<UnboundedSender<Job>> {
    let ((jobs, queued), (groups, queue)) = (unbounded_channel(), mpsc::channel());
    tokio::spawn(hand_over(queued, groups));
    let (committed, mut effects) = unbounded_channel::<Vec<Effect>>();
    // On the runtime, so that a whole group costs one wake-up across threads.
    tokio::spawn(async move {
        while let Some(group) = effects.recv().await {
            group.into_iter().for_each(|effect| effect());
        }
    });
    let writer =
        Writer { tx, compactor: Compactor::new(), committed, is_failing: false, _state_dir: state_dir };
    std::thread::Builder::new().name("store".into()).stack_size(STACK).spawn(move || writer.run(&queue))?;
    Ok(jobs)
}

/// Wakes the thread once for each turn of the event loop, or the turn's first job would be synced alone.
async fn hand_over(mut jobs: UnboundedReceiver<Job>, thread: mpsc::Sender<Vec<Job>>) {
    while let Some(first) = jobs.recv().await {
        tokio::task::yield_now().await;
        let others = std::iter::from_fn(|| jobs.try_recv().ok());
        let _ = thread.send(std::iter::once(first).chain(others).collect());
    }
}

impl Writer {
    fn run(mut self, queue: &mpsc::Receiver<Vec<Job>>) {
        let mut waiting = VecDeque::new();
        loop {
            match queue.recv_timeout(self.compactor.idle_timeout()) {
                Ok(jobs) => waiting.extend(jobs),
                Err(mpsc::RecvTimeoutError::Timeout) => self.compactor.compact(&self.tx.connection),
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
            while !waiting.is_empty() {
                waiting.extend(queue.try_iter().flatten());
                self.commit(waiting.drain(..waiting.len().min(MAX_GROUP)).collect());
            }
        }
    }

    fn commit(&mut self, group: Vec<Job>) {
        let Self { tx, compactor, .. } = self;
        // Dropping a job tells its sender of the failure, so those that did not run are kept until the cause is noted.
        let mut group = group.into_iter();
        match tx.commit(&mut group) {
            Ok(has_written) => {
                if has_written {
                    self.is_failing = false;
                    compactor.note_write();
                }
                if std::mem::take(&mut tx.compaction_requested) || has_written && tx.reserve.is_low() {
                    compactor.compact(&tx.connection);
                }
                let _ = self.committed.send(std::mem::take(&mut tx.effects));
                if compactor.is_overdue() {
                    compactor.compact(&tx.connection);
                }
            }
            Err(error) => {
                if !std::mem::replace(&mut self.is_failing, true) {
                    tracing::error!(cause = %error, "the store cannot be written; durable messages are refused");
                }
                tx.roll_back(&error);
                compactor.stop_zeroing(&tx.connection);
            }
        }
    }
}
