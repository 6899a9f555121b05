//! Workflows, on top of durable messages.
//!
//! A `plan` is a compiled workflow, and a `run` is one execution of it, kept as rows in the store. Each event of a
//! run (its start, the outcome of a message, a deadline, a command) is handled in one `turn`, inside the transaction
//! that records the event: the pure `machine` says what comes next, and `send` puts that in the outbox. Between
//! turns a run has no task and takes no memory.
//!
//! Two kinds of background task start turns: `sweep` for deadlines, and a `worker` for each `queue` of evaluations
//! that are too costly for a transaction.

mod adoption;
mod blocked;
mod compensation_log;
mod definitions;
mod ended;
mod engine_core;
mod evaluation;
mod failure;
mod machine;
mod plan;
mod queue;
mod run;
mod send;
mod skill;
mod sweep;
mod timer;
mod turn;
mod view;
mod worker;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use bytes::Bytes;
use rusqlite::params;
use serde_json::value::RawValue;

use self::engine_core::{EngineCore, poll_key};
use self::failure::RunFailure;
use self::machine::{RunMachine, RunState};
use self::plan::Plan;
pub use self::plan::{Plans, compile_plans};
use self::queue::EvaluationQueue;
pub use self::run::RunName;
use self::run::{Run, RunRecord, ValueKey};
use self::turn::Turn;
use self::view::LoadedRun;
pub use self::view::{RunDetails, RunFilter, RunSummary};
use crate::config::Config;
use crate::delivery::{self, Delivery, MessageOwner, OWNED_PREFIX, OwnedOutcome, TagMapper, millis};
use crate::envelope::{Envelope, HeaderText, Recipient, User, json, new_id, unix_time};
use crate::error::{Code, Result, quoted};
use crate::store::{AccountTotals, OrphanStore, SqlResult, Tx};
use crate::telemetry::Gauges;

pub struct WorkflowEngine {
    core: Arc<EngineCore>,
    /// Those of the config in force, for new runs.
    plans: ArcSwap<Plans>,
}

impl WorkflowEngine {
    pub fn start(delivery: &Arc<Delivery>, plans: Plans) -> Arc<Self> {
        let core = Arc::new(EngineCore::new(delivery.clone()));
        let engine = Arc::new(Self { core: core.clone(), plans: ArcSwap::from_pointee(plans) });
        delivery.outbox.set_owner(engine.clone());
        delivery.services.inbound.workflows.set_runner(engine.clone());
        tokio::spawn(sweep::sweep_when_due(core.clone()));
        for queue in [EvaluationQueue::Short, EvaluationQueue::Long] {
            tokio::spawn(worker::serve_queue(core.clone(), queue));
        }
        engine
    }

    /// Sets the plans of new runs, after a reload. A run that has started keeps its plan.
    pub fn set_plans(&self, plans: Plans) {
        self.plans.store(Arc::new(plans));
    }

    /// For a caller that does not wait, and so must know that the run will last.
    pub async fn start_run(
        self: &Arc<Self>,
        config: &Config,
        workflow: &str,
        request: Envelope,
        body: &Bytes,
    ) -> Result<RunSummary> {
        delivery::check_store_is_persistent(config)?;
        self.commit_run(config, workflow, request, body).await
    }

    /// Commits a new run with its first messages. Its id, priority, user and trace are those of `request`.
    async fn commit_run(
        self: &Arc<Self>,
        config: &Config,
        workflow: &str,
        mut request: Envelope,
        body: &Bytes,
    ) -> Result<RunSummary> {
        let plan = self.plans.load().get(workflow).cloned().ok_or_else(|| {
            Code::NotFound
                .because(format!("this sidecar has no workflow {}", quoted(workflow)))
                .key("workflows")
        })?;
        let input = read_input(config, body)?;
        let mut subscribers = BTreeMap::new();
        for topic in plan.calls().map(|call| &call.to).filter(|to| matches!(to, Recipient::Topic(_))) {
            subscribers.insert(topic.to_string(), self.core.delivery.outbox.queues_for(config, topic).await?);
        }
        self.core.delivery.services.telemetry.run_started(&mut request, &HeaderText::new(workflow));
        let id = request.message_id.decode().into_owned();
        let record = RunRecord {
            token: if request.has_generated_id { id.clone() } else { new_id().to_string() },
            traceparent: HeaderText::from(request.trace.header()).to_string(),
            priority: request.priority,
            user: request.user.as_ref().map(User::to_stored),
            created: 0,
            created_unix: millis(unix_time()),
            ended_unix: None,
            subscribers,
            data: input.len(),
            error: None,
            machine: RunMachine::new(&plan),
            queued: None,
        };
        // The same id and input for another user is no repeat, and must not get the first one's run.
        let digest = match &request.user {
            Some(user) => plan::digest(&[user.id().as_bytes(), b"\0", &input].concat()),
            None => plan::digest(&input),
        };
        let (engine, name) = (self.clone(), (workflow.to_owned(), id));
        let start = move |tx: &mut Tx| engine.start_run_in(tx, name, plan, (&input, digest), record);
        self.core.delivery.store().run(start).await?
    }

    fn start_run_in(
        &self,
        tx: &mut Tx,
        (workflow, id): (String, String),
        plan: Arc<Plan>,
        (input, digest): (&Bytes, [u8; 16]),
        record: RunRecord,
    ) -> SqlResult<Result<RunSummary>> {
        let same = "SELECT digest = ? FROM runs WHERE id = ? AND workflow = ?";
        match tx.query_row(same, params![digest, id, workflow], |row| row.get::<_, bool>(0))? {
            Some(true) => {
                let first = Run::find(tx, &self.core.plan_cache, &RunName { id, workflow: Some(workflow) })?;
                return Ok(first.map(|run| RunSummary::of(&run)));
            }
            Some(false) => {
                let cause = format!("the id {} was used for a run with another input", quoted(&id));
                return Ok(Err(Code::IdConflict.because(cause)));
            }
            None => {}
        }
        let size = run::initial_size(&id, &plan, &record) + input.len() as i64;
        let share = tx.ensure_share(run::user_of(&record).as_ref().map(User::id), size)?;
        if let Err(full) =
            share.and_then(|()| tx.ensure_files_and_space([run::account(&workflow).as_str()], size))
        {
            return Ok(Err(full));
        }
        self.core.plan_cache.put(&plan);
        let record = RunRecord { created: tx.now, ..record };
        let mut run = Run::insert(tx, (workflow, id), digest, plan, record)?;
        run.put(tx, ValueKey::Input, input)?;
        let summary = RunSummary::of(&run);
        Turn::new(&self.core, tx, run).finish().map(|()| Ok(summary))
    }

    pub async fn cancel(&self, name: &RunName) -> Result<()> {
        self.core.delivery.store().find(|| self.cancel_own_run(name)).await
    }

    /// Does not wait for a store that is being handed over.
    async fn cancel_own_run(&self, name: &RunName) -> Result<()> {
        self.apply_command(name, |turn| {
            turn.fail(None, RunFailure::new("cancelled", "the run was cancelled"));
            Ok(Ok(()))
        })
        .await
    }

    /// Sends the run's failed compensations again or, with `skip`, skips them.
    pub async fn retry(&self, name: &RunName, skip: bool) -> Result<()> {
        let retry = move |turn: &mut Turn| {
            let cause = format!("the run is {}, and has no failed compensation to retry", turn.run.state);
            Ok(if turn.retry(skip)? { Ok(()) } else { Err(Code::InvalidRequest.because(cause)) })
        };
        self.core.delivery.store().find(|| self.apply_command(name, retry)).await
    }

    async fn apply_command(
        &self,
        name: &RunName,
        act: impl FnOnce(&mut Turn) -> SqlResult<Result<()>> + Send + 'static,
    ) -> Result<()> {
        let (core, name) = (self.core.clone(), name.clone());
        let command = move |tx: &mut Tx| {
            let mut turn = match Run::find(tx, &core.plan_cache, &name)? {
                Ok(run) => Turn::new(&core, tx, run),
                Err(error) => return Ok(Err(error)),
            };
            match act(&mut turn)? {
                Ok(()) => turn.finish().map(Ok),
                refused => Ok(refused),
            }
        };
        self.core.delivery.store().run(command).await?
    }

    /// Waits up to `wait` for the run to end.
    pub async fn show(&self, name: &RunName, wait: Duration) -> Result<RunDetails> {
        if !wait.is_zero() {
            // Only the state, so that a long poll keeps none of the run's data in memory.
            let read_state = || self.read_run(name, |_, _, run| Ok(run.state));
            let has_ended = |state: &RunState| *state != RunState::Running;
            self.core.delivery.outbox.long_poll(&poll_key(&name.id), wait, read_state, has_ended).await?;
        }
        Ok(self.read_run(name, LoadedRun::load).await?.details())
    }

    async fn read_run<T: Send + 'static>(
        &self,
        name: &RunName,
        read: fn(&Tx, &Delivery, Run) -> SqlResult<T>,
    ) -> Result<T> {
        self.core.delivery.store().find(|| self.read_own_run(name, read)).await
    }

    async fn read_own_run<T: Send + 'static>(
        &self,
        name: &RunName,
        read: fn(&Tx, &Delivery, Run) -> SqlResult<T>,
    ) -> Result<T> {
        let (core, name) = (self.core.clone(), name.clone());
        let job = move |tx: &mut Tx| match Run::find(tx, &core.plan_cache, &name)? {
            Ok(run) => read(tx, &core.delivery, run).map(Ok),
            Err(error) => Ok(Err(error)),
        };
        self.core.delivery.store().run(job).await?
    }

    pub async fn list(&self, filter: RunFilter) -> Result<Vec<RunSummary>> {
        let names =
            filter.workflow.clone().map_or_else(|| self.totals().into_keys().collect(), |name| vec![name]);
        let core = self.core.clone();
        self.core.delivery.store().run(move |tx| view::list(tx, &core, &names, &filter)).await
    }

    /// The totals of each workflow that is in the config or has runs in the store.
    pub fn totals(&self) -> BTreeMap<String, AccountTotals> {
        let plans = self.plans.load();
        let stored = self.core.delivery.store().totals().into_iter();
        let stored = stored
            .filter_map(|(account, totals)| Some((account.strip_prefix(OWNED_PREFIX)?.to_owned(), totals)));
        plans.keys().map(|name| (name.clone(), AccountTotals::default())).chain(stored).collect()
    }

    pub fn report_metrics(&self, gauges: &mut Gauges) {
        let labels = |workflow: &str, state: &str| {
            vec![("workflow", workflow.to_owned()), ("state", state.to_owned())]
        };
        let kept = self.totals().into_iter().flat_map(|(workflow, totals)| {
            [(RunState::Running, totals.unfinished), (RunState::Failed, totals.dead)]
                .map(|(state, count)| (labels(&workflow, state.as_str()), count as f64))
        });
        gauges.each("workflow_runs", "Runs that are running, or wait for the retry of a compensation", kept);
        let ended = self.core.ended_counts.lock();
        let ended = ended.iter().map(|((workflow, state), count)| (labels(workflow, state), *count));
        gauges.counters("workflow_runs_ended", "Runs of workflows, by how they ended", ended);
    }
}

impl MessageOwner for WorkflowEngine {
    fn ended(self: Arc<Self>, tx: &mut Tx, tag: &str, outcome: OwnedOutcome) -> SqlResult<()> {
        ended::add(&self.core, tx, tag, outcome);
        Ok(())
    }

    fn adopt(self: Arc<Self>, tx: &mut Tx, orphan: &OrphanStore, shift: i64) -> SqlResult<TagMapper> {
        adoption::adopt_runs(self.core.clone(), tx, orphan, shift)
    }
}

fn read_input(config: &Config, body: &Bytes) -> Result<Bytes> {
    let (limits, text) =
        (&config.limits, body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii());
    if text.len() > limits.run_data.0 {
        let cause = format!("a run's input may have {}", limits.run_data);
        return Err(Code::TooLarge.because(cause).key("limits.run_data"));
    }
    if json::is_deeper_than(limits.json_depth, text) {
        let cause = format!("the input nests deeper than {} levels", limits.json_depth);
        return Err(Code::TooLarge.because(cause).key("limits.json_depth"));
    }
    if text.is_empty() {
        return Ok(Bytes::from_static(b"{}"));
    }
    match serde_json::from_slice::<&RawValue>(text) {
        Ok(_) => Ok(body.slice_ref(text)),
        Err(cause) => Err(Code::InvalidPayload.because(format!("a run's input must be JSON: {cause}"))),
    }
}
