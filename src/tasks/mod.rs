//! Tasks: skill calls on the durable path, which their callers come back to. This module knows no protocol.
//!
//! A task is a row of the table `tasks` (`table`), and a message in the outbox for each input that runs a skill. The
//! message keeps the reply, and its end changes the task's state in the same transaction. An open task takes no memory
//! beyond its message's. What an agent streams before its reply ends is passed on and not stored (`updates`).

mod adoption;
mod cancel;
mod record;
mod table;
mod task;
mod updates;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::ACCEPT;
use http::{HeaderValue, StatusCode};

pub use self::record::{AgentTask, Watcher};
use self::record::{InputRecord, TaskRecord, digest};
use self::table::TaskRow;
pub use self::table::{TaskCursor, TaskFilter};
pub use self::task::{Task, TaskState};
use self::updates::UpdateHub;
pub use self::updates::{Update, Updates};
use crate::config::Config;
use crate::delivery::{
    Delivery, MessageRef, Notification, Services, StreamUpdate, TaskMessage, TaskOutcome, TaskOwner, millis,
};
use crate::envelope::{Agent, HeaderText, User, names, new_id};
use crate::error::{Code, Result, quoted};
use crate::protocol::conventions;
use crate::store::{OrphanStore, SqlResult, Tx};
use crate::telemetry::{CallRecord, Side};
use crate::transport::Call;

const MAX_INPUTS: usize = 100;
const MAX_WATCHERS: usize = 10;
/// A larger input is left out of the task's history, which cannot be dropped when the store needs space.
const MAX_KEPT_INPUT: usize = 8 << 10;
/// A page of a list ends once its tasks have this many bytes.
const MAX_PAGE_BYTES: usize = 8 << 20;
const FOREVER: Duration = Duration::from_secs(365 * 24 * 3600);

/// Makes the notification for a task's new state from a watcher's `config`.
pub type Notifier = Box<dyn Fn(&Config, &Task, &[u8]) -> Option<Notification> + Send + Sync>;

/// What a caller says, to start a task or to go on with one.
#[derive(Clone)]
pub struct Input {
    /// Only this caller can see the task. It is empty for the sidecar's own agent.
    pub owner: String,
    pub agent: Agent,
    /// The task that waits for this input.
    pub task: Option<String>,
    /// The conversation, whose tasks are one session. By default a new task begins its own.
    pub context: Option<String>,
    /// The caller's id for this input. A repeat gets the first one's task.
    pub key: Option<String>,
    /// The input in the caller's form, for the task's history. A repeat must have the same.
    pub content: Bytes,
    pub watcher: Option<Watcher>,
    /// The id of the user that the sidecar's own agent acts for, which `submit` finds. A repeat must have the same.
    pub acts_for: Option<String>,
}

/// What an input leads to.
pub enum Step {
    Run(Box<SkillRun>),
    /// The task waits for an answer. `skill` is empty if none is chosen yet.
    Ask {
        question: String,
        skill: String,
    },
}

pub struct SkillRun {
    /// A skill call. The task sets its id.
    pub call: Call,
    /// Otherwise it runs at most once.
    pub is_repeatable: bool,
    /// Whether the task takes the state of an A2A agent's own, and so may come to need input.
    pub reports_state: bool,
}

pub struct TaskPage {
    pub tasks: Vec<Task>,
    /// Of all pages.
    pub total: i64,
    pub next: Option<TaskCursor>,
}

pub struct Tasks {
    delivery: Arc<Delivery>,
    updates: Arc<UpdateHub>,
    notifier: Notifier,
}

impl Input {
    pub fn new(owner: &str, agent: Agent) -> Self {
        let owner = owner.to_owned();
        Self {
            owner,
            agent,
            task: None,
            context: None,
            key: None,
            content: Bytes::new(),
            watcher: None,
            acts_for: None,
        }
    }

    /// A key always gives the same id, so that the agent's sidecar also knows a repeat from another replica of this one.
    fn task_id(&self, own: &Agent) -> String {
        match (&self.task, &self.key) {
            (Some(id), _) => id.clone(),
            (None, Some(key)) => {
                let hash = digest(&[own.name(), &self.owner, self.agent.name(), key].map(str::as_bytes));
                uuid::Builder::from_custom_bytes(hash).into_uuid().to_string()
            }
            (None, None) => new_id().to_string(),
        }
    }
}

impl Tasks {
    pub fn start(delivery: &Arc<Delivery>, notifier: Notifier) -> Arc<Self> {
        let tasks = Arc::new(Self { delivery: delivery.clone(), updates: Arc::default(), notifier });
        delivery.outbox.set_task_owner(tasks.clone());
        tasks
    }

    /// Returns the task once `input` is on disk.
    pub async fn submit(self: &Arc<Self>, config: &Config, mut input: Input, step: Step) -> Result<Task> {
        for (what, id) in [("the message's id", &input.key), ("the context's id", &input.context)] {
            if id.as_ref().is_some_and(|id| id.len() > config.limits.id.0) {
                let cause = format!("{what} is longer than {}", config.limits.id);
                return Err(Code::TooLarge.because(cause).key("limits.id"));
            }
        }
        let (id, mut record) = (input.task_id(&config.agent), TaskRecord::new(&input));
        let mut run = match step {
            Step::Run(run) => run,
            Step::Ask { question, skill } => {
                (record.question, record.skill) = (Some(question), skill);
                return self.commit(id, input, record, None).await;
            }
        };
        mark_as_task(&mut run, &id, &input);
        let (call, Services { inbound, telemetry, .. }) = (&mut run.call, &*self.delivery.services);
        inbound.chains.inherit(&mut call.envelope, &mut call.head.headers).await;
        let user = call.envelope.user.as_ref().filter(|user| !user.is_caller());
        input.acts_for = user.map(|user| user.id().to_owned());
        record.acts_for = input.acts_for.clone();
        record.user = user.filter(|_| run.reports_state).map(User::to_stored);
        (record.skill, record.message_id) = (call.label().to_string(), call.envelope.message_id.to_string());
        (record.is_repeatable, record.reports_state) = (run.is_repeatable, run.reports_state);

        let (label, log) = (call.label(), config.telemetry.access_log);
        let mut report = CallRecord::received(telemetry, log, Side::Outbound, &mut call.envelope, label);
        call.body.tap(report.request_excerpt());
        let task = match self.delivery.outbox.prepare_task(config, call).await {
            Ok(message) => self.commit(id, input, record, Some(message)).await,
            Err(error) => Err(error),
        };
        conventions::describe_message(Default::default(), call, &report);
        if task.is_ok() {
            report.stored();
            report.responding(StatusCode::ACCEPTED);
        }
        report.ended(task.as_ref().err());
        task
    }

    async fn commit(
        self: &Arc<Self>,
        id: String,
        input: Input,
        record: TaskRecord,
        message: Option<TaskMessage>,
    ) -> Result<Task> {
        let tasks = self.clone();
        self.delivery.store().run(move |tx| tasks.apply(tx, id, input, record, message)).await?
    }

    /// Adds an input to its task. `record` is what the task would be if this were its first.
    fn apply(
        &self,
        tx: &mut Tx,
        id: String,
        input: Input,
        record: TaskRecord,
        message: Option<TaskMessage>,
    ) -> SqlResult<Result<Task>> {
        let mut row = match (table::find(tx, &input.owner, &id)?, &input.task) {
            (Err(_), None) => TaskRow::new(id, &input, record),
            (Err(missing), Some(_)) => return Ok(Err(missing)),
            (Ok(mut row), _) => match row.record.is_repeat(&input) {
                Ok(true) => return self.load(tx, row, true).map(Ok),
                Ok(false) if row.state.awaits_input() => {
                    row.record.continue_with(record);
                    row
                }
                Ok(false) => {
                    return Ok(Err(Code::InvalidRequest.because("the task does not wait for input")));
                }
                Err(conflict) => return Ok(Err(conflict)),
            },
        };
        if row.record.inputs.len() >= MAX_INPUTS {
            return Ok(Err(Code::TooLarge.because(format!("a task takes at most {MAX_INPUTS} messages"))));
        }
        row.record.inputs.push(InputRecord::new(&input, MAX_KEPT_INPUT));
        if let Some(Err(too_many)) =
            input.watcher.map(|watcher| row.record.add_watcher(watcher, MAX_WATCHERS))
        {
            return Ok(Err(too_many));
        }
        let (state, stored) = match message {
            Some(message) => {
                (TaskState::Working, self.delivery.outbox.send_task(tx, message, row.space_needed())?)
            }
            None => (TaskState::InputRequired, row.ensure_space(tx)?),
        };
        if let Err(full) = stored {
            return Ok(Err(full));
        }
        self.change_state(tx, &mut row, state)?;
        self.load(tx, row, false).map(Ok)
    }

    /// The task of an earlier input that `input` repeats, for a caller that cannot make its `Step` any more.
    pub async fn find_repeat(self: &Arc<Self>, input: &Input) -> Option<Task> {
        let id = input.task_id(&self.delivery.services.config.load().agent);
        let (owner, input) = (input.owner.clone(), input.clone());
        let found = self.with_row(&owner, &id, move |tasks, tx, row| match row.record.is_repeat(&input) {
            Ok(true) => tasks.load(tx, row, true).map(|task| Ok(Some(task))),
            _ => Ok(Ok(None)),
        });
        found.await.ok()?
    }

    /// Fails with `not_found` for a task of another owner too.
    pub async fn get(self: &Arc<Self>, owner: &str, id: &str) -> Result<Task> {
        let read = || self.with_row(owner, id, |tasks, tx, row| tasks.load(tx, row, true).map(Ok));
        self.delivery.store().find(read).await
    }

    /// Waits until the task has ended or needs input. It is still working if `limit` passes or the sidecar stops first.
    pub async fn wait(self: &Arc<Self>, owner: &str, id: &str, limit: Option<Duration>) -> Result<Task> {
        let has_stopped = |task: &Task| task.state != TaskState::Working;
        self.delivery
            .outbox
            .long_poll(id, limit.unwrap_or(FOREVER), || self.get(owner, id), has_stopped)
            .await
    }

    /// Waits until the task has changed from `known`, or the sidecar stops.
    pub async fn wait_for_change(self: &Arc<Self>, owner: &str, known: &Task) -> Result<Task> {
        let read =
            || async { self.get(owner, &known.id).await.map(|task| (task.version != known.version, task)) };
        Ok(self.delivery.outbox.long_poll(&known.id, FOREVER, read, |(has_changed, _)| *has_changed).await?.1)
    }

    /// What the agent streams from now on. The caller must have read the task as its owner.
    pub fn updates(&self, task: &Task) -> Updates {
        self.updates.subscribe(&task.id)
    }

    /// The tasks that changed last come first.
    pub async fn list(self: &Arc<Self>, filter: TaskFilter) -> Result<TaskPage> {
        let tasks = self.clone();
        let read = move |tx: &mut Tx| {
            let mut page = TaskPage { tasks: Vec::new(), total: table::count(tx, &filter)?, next: None };
            let (mut bytes, mut last) = (0, None);
            for cursor in table::page(tx, &filter)? {
                if page.tasks.len() == filter.limit || bytes > MAX_PAGE_BYTES {
                    page.next = last;
                    break;
                }
                let Some(row) = table::read(tx, cursor.seq)? else { continue };
                bytes += row.size as usize;
                let task = tasks.load(tx, row, false)?;
                bytes += task.reply.as_ref().map_or(0, |reply| reply.body.len());
                page.tasks.push(task);
                last = Some(cursor);
            }
            Ok(page)
        };
        self.delivery.store().run(read).await
    }

    /// Adds a watcher, or replaces the one with its id. It is told at once of a task that is not working.
    pub async fn watch(self: &Arc<Self>, owner: &str, id: &str, watcher: Watcher) -> Result<()> {
        let add = |tasks: &Self, tx: &mut Tx, mut row: TaskRow| {
            let added = row.record.add_watcher(watcher, MAX_WATCHERS);
            if let Err(error) = added.and(row.ensure_space(tx)?) {
                return Ok(Err(error));
            }
            let added = row.record.watchers.len() - 1;
            match tasks.notify(tx, &mut row, Some(added))? {
                Ok(()) => row.save(tx).map(Ok),
                full => Ok(full),
            }
        };
        self.with_row(owner, id, add).await
    }

    /// Removes a watcher, if the task has it, and the notifications that have yet to reach it.
    pub async fn unwatch(self: &Arc<Self>, owner: &str, id: &str, watcher: String) -> Result<()> {
        let remove = move |tasks: &Self, tx: &mut Tx, mut row: TaskRow| {
            let removed: Vec<_> = row.record.watchers.extract_if(.., |known| known.id == watcher).collect();
            for id in removed.iter().flat_map(|watcher| &watcher.notifications) {
                tasks.delivery.outbox.cancel_in_transaction(tx, &MessageRef { id: id.clone(), seq: None })?;
            }
            row.save(tx).map(Ok)
        };
        self.with_row(owner, id, remove).await
    }

    async fn with_row<T: Send + 'static>(
        self: &Arc<Self>,
        owner: &str,
        id: &str,
        work: impl FnOnce(&Self, &mut Tx, TaskRow) -> SqlResult<Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (tasks, owner, id) = (self.clone(), owner.to_owned(), id.to_owned());
        let job = move |tx: &mut Tx| match table::find(tx, &owner, &id)? {
            Ok(row) => work(&tasks, tx, row),
            Err(missing) => Ok(Err(missing)),
        };
        self.delivery.store().run(job).await?
    }

    /// `is_read` says that the task's reply is being given to its caller.
    fn load(&self, tx: &Tx, row: TaskRow, is_read: bool) -> SqlResult<Task> {
        let outcome = match &*row.record.message_id {
            "" => TaskOutcome::default(),
            id => self.delivery.outbox.task_outcome(tx, &row.record.agent, id, is_read)?,
        };
        let progress = self.updates.last_progress(&row.id).filter(|_| row.state == TaskState::Working);
        Ok(Task::new(row, outcome, progress))
    }

    fn change_state(&self, tx: &mut Tx, row: &mut TaskRow, state: TaskState) -> SqlResult<()> {
        row.set_state(tx, state);
        let _ = self.notify(tx, row, None)?;
        let (outbox, updates, id) = (self.delivery.outbox.clone(), self.updates.clone(), row.id.clone());
        tx.after_commit(move || {
            tracing::debug!(task_id = id, ?state, "the task has changed");
            updates.forget_progress(&id);
            outbox.notify_changed(&id);
        });
        row.save(tx)
    }

    /// Tells the watchers of a task that has ended or needs input. For `only` one that was just added, this needs space.
    fn notify(&self, tx: &mut Tx, row: &mut TaskRow, only: Option<usize>) -> SqlResult<Result<()>> {
        if row.record.watchers.is_empty() || row.state == TaskState::Working {
            return Ok(Ok(()));
        }
        let (task, config) = (self.load(tx, row.clone(), false)?, self.delivery.services.config.load());
        let user = row.record.user_id().map(str::to_owned);
        for watcher in row.record.watchers.iter_mut().skip(only.unwrap_or(0)) {
            let Some(notification) = (self.notifier)(&config, &task, &watcher.config) else { continue };
            let (id, session) = (new_id().to_string(), derived_id(&task.id, &watcher.id));
            if let Err(full) = self.delivery.outbox.send_notification(
                tx,
                &id,
                &session,
                user.as_deref(),
                notification,
                only.is_some(),
            )? {
                return Ok(Err(full));
            }
            watcher.notifications.push(id);
        }
        Ok(Ok(()))
    }
}

impl TaskOwner for Tasks {
    fn ended(
        &self,
        tx: &mut Tx,
        message_id: &str,
        outcome: TaskOutcome,
        may_have_run: bool,
    ) -> SqlResult<()> {
        let row = table::find_any(tx, task_of(message_id))?;
        let Some(mut row) = row.filter(|row| row.record.message_id == message_id) else { return Ok(()) };
        row.record.may_have_run = may_have_run && outcome.reply.is_none();
        // Only the agent's sidecar knows that a payload is an A2A agent's task.
        let result = outcome.reply.as_ref().and_then(|reply| reply.headers.get(names::RESULT));
        row.record.reports_state &= result.is_some_and(|result| result == "task");
        let state = TaskState::after(&outcome, &row.record);
        let question = outcome.reply.as_ref().filter(|_| state.awaits_input());
        row.record.agent_task =
            question.and_then(|reply| AgentTask::in_reply(&reply.body, &row.record.skill));
        self.change_state(tx, &mut row, state)
    }

    fn updated(&self, message_id: &str, update: &StreamUpdate) {
        self.updates.publish(task_of(message_id), update);
    }

    fn delete_expired(&self, tx: &mut Tx, limit: usize) -> SqlResult<usize> {
        let retention = millis(self.delivery.services.config.load().delivery.dedup_window.0);
        let (deleted, outbox) = (table::delete_idle(tx, retention, limit)?, self.delivery.outbox.clone());
        let count = deleted.len();
        tx.after_commit(move || deleted.iter().for_each(|id| outbox.notify_changed(id)));
        Ok(count)
    }

    fn adopt(&self, tx: &mut Tx, orphan: &OrphanStore, shift: i64) -> SqlResult<()> {
        adoption::adopt_tasks(tx, orphan, shift)
    }
}

/// Makes a skill call the message of the task `id`.
fn mark_as_task(SkillRun { call, is_repeatable, .. }: &mut SkillRun, id: &str, input: &Input) {
    let Call { envelope, head, .. } = call;
    envelope.message_id = HeaderText::new(&match (&input.task, &input.key) {
        (None, _) => id.to_owned(),
        (Some(_), key) => derived_id(id, &key.clone().unwrap_or_else(|| new_id().to_string())),
    });
    envelope.requires_ack = true;
    let context = input.context.as_deref().unwrap_or(id);
    envelope.session_id.get_or_insert_with(|| match &*input.owner {
        "" => HeaderText::new(context),
        // Two owners may choose the same context, and must not share a session.
        owner => HeaderText::new(&hex::encode(digest(&[owner.as_bytes(), context.as_bytes()]))),
    });
    let mode = if *is_repeatable { names::TASK_REPEATABLE } else { names::TASK_ONCE };
    envelope.passthrough.retain(|(name, _)| name != names::TASK && name != names::PROGRESS);
    envelope.passthrough.push((names::TASK, HeaderValue::from_static(mode)));
    envelope.passthrough.push((names::PROGRESS, HeaderValue::from_static("true")));
    head.headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream, */*;q=0.8"));
}

/// `base`, a dot, and a short hash of `name`.
fn derived_id(base: &str, name: &str) -> String {
    format!("{base}.{}", hex::encode(&digest(&[name.as_bytes()])[..8]))
}

fn task_of(message_id: &str) -> &str {
    message_id.split('.').next().unwrap_or_default()
}

pub fn not_found(id: &str) -> crate::error::Error {
    let cause = format!("this sidecar has no task {}; finished ones are forgotten in time", quoted(id));
    Code::NotFound.because(cause).key("delivery.dedup_window")
}
