//! The events of a task, for a client that follows it.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{Stream, stream};
use serde_json::{Value, json};

use super::reply::Answer;
use super::view::{self, Detail, Output};
use crate::envelope::new_id;
use crate::error::Result;
use crate::protocol::progress::Progress;
use crate::tasks::{Task, TaskState, Tasks, Update, Updates};

/// Below the 5 s for which httpx waits by default.
const KEEP_ALIVE: Duration = Duration::from_secs(3);

struct Follower {
    tasks: Arc<Tasks>,
    owner: String,
    task: Arc<Task>,
    updates: Updates,
    /// `None` once the last event is in `ready`.
    change: Option<BoxFuture<'static, Result<Task>>>,
    ready: VecDeque<Answer>,
    sent: SentParts,
}

/// The parts of the result that the client has, in a row, from before the reply was whole.
#[derive(Default)]
struct SentParts {
    count: usize,
    /// The number of the event that would follow them.
    next: usize,
    hasher: DefaultHasher,
}

/// Starts with `task`, and ends when it ends or needs input. One that needs input already is followed further, unless it
/// `is_answer` to the client's message. A `None` says that nothing has happened for a while.
pub fn follow(
    tasks: &Arc<Tasks>,
    owner: &str,
    task: Task,
    detail: Detail,
    is_answer: bool,
) -> impl Stream<Item = Option<Answer>> + Send + use<> {
    let mut follower = Follower {
        tasks: tasks.clone(),
        owner: owner.to_owned(),
        updates: tasks.updates(&task),
        change: None,
        ready: [Answer::Event("task", view::task(&task, detail))].into(),
        sent: SentParts::default(),
        task: Arc::new(task),
    };
    match is_answer && follower.task.state != TaskState::Working {
        true => follower.push_status(Output::of(&follower.task).remark),
        false => follower.expect_change(),
    }
    stream::unfold(follower, async |mut follower| Some((follower.next().await?, follower)))
}

impl Follower {
    async fn next(&mut self) -> Option<Option<Answer>> {
        while self.ready.is_empty() {
            let change = self.change.as_mut()?;
            tokio::select! {
                biased;
                update = self.updates.next() => self.push_update(update),
                changed = change => {
                    self.change = None;
                    // With no change, the sidecar is stopping. The client can subscribe again after its restart.
                    self.push_change(changed.ok().filter(|task| task.version != self.task.version)?);
                }
                () = tokio::time::sleep(KEEP_ALIVE) => return Some(None),
            }
        }
        Some(self.ready.pop_front())
    }

    fn expect_change(&mut self) {
        let (tasks, owner, task) = (self.tasks.clone(), self.owner.clone(), self.task.clone());
        self.change = Some(Box::pin(async move { tasks.wait_for_change(&owner, &task).await }));
    }

    fn push_update(&mut self, update: Update) {
        match update {
            Update::Progress(Progress { progress, total, message }) => {
                let mut status =
                    view::status(&self.task, Vec::from_iter(message.map(|text| json!({"text": text}))));
                status["state"] = view::state_name(TaskState::Working).into();
                if let Some(message) = status.get_mut("message") {
                    message["messageId"] = new_id().to_string().into();
                }
                let figures = [("progress", progress), ("total", total)];
                let metadata: Value =
                    figures.into_iter().filter_map(|(name, figure)| Some((name, figure?))).collect();
                self.push("statusUpdate", json!({"status": status, "metadata": metadata}));
            }
            Update::Output { first, events } => {
                // After a gap, or in another attempt, the artifact starts anew.
                if first != self.sent.next {
                    self.sent = SentParts { next: first, ..SentParts::default() };
                }
                for part in events.iter().map(view::event_part) {
                    part.hash(&mut self.sent.hasher);
                    self.push_artifact(view::artifact(vec![part]), self.sent.count > 0, false);
                    (self.sent.count, self.sent.next) = (self.sent.count + 1, self.sent.next + 1);
                }
            }
        }
    }

    fn push_change(&mut self, task: Task) {
        self.task = Arc::new(task);
        let (Output { artifacts, remark }, sent) = (Output::of(&self.task), std::mem::take(&mut self.sent));
        for mut artifact in artifacts {
            let is_begun = artifact["parts"].as_array_mut().is_some_and(|parts| sent.remove_from(parts));
            if artifact["parts"].get(0).is_some() {
                self.push_artifact(artifact, is_begun, true);
            }
        }
        self.push_status(remark);
        if self.task.state == TaskState::Working {
            self.expect_change();
        }
    }

    fn push_artifact(&mut self, artifact: Value, append: bool, is_last: bool) {
        let mut event = json!({"append": append, "lastChunk": is_last});
        event["artifact"] = artifact;
        self.push("artifactUpdate", event);
    }

    fn push_status(&mut self, remark: Vec<Value>) {
        let (status, metadata) = (view::status(&self.task, remark), view::metadata(&self.task));
        self.push("statusUpdate", json!({"status": status, "metadata": metadata}));
    }

    fn push(&mut self, name: &'static str, event: Value) {
        self.ready.push_back(Answer::Event(name, view::in_task(&self.task, event)));
    }
}

impl SentParts {
    /// Removes these from the start of `parts`, and says whether they were there.
    fn remove_from(&self, parts: &mut Vec<Value>) -> bool {
        let mut hasher = DefaultHasher::new();
        parts.iter().take(self.count).for_each(|part| part.hash(&mut hasher));
        let are_first = (1..=parts.len()).contains(&self.count) && hasher.finish() == self.hasher.finish();
        parts.drain(..if are_first { self.count } else { 0 });
        are_first
    }
}
