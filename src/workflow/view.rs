//! Runs as the API shows them.

use std::convert::Infallible;
use std::str::FromStr;

use bytes::Bytes;
use foldhash::HashMap;
use rusqlite::params;
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use super::blocked::Blocked;
use super::compensation_log::CompensationLog;
use super::engine_core::EngineCore;
use super::failure::RunFailure;
use super::machine::{self, CallState, Phase, RunState};
use super::run::{Run, ValueKey};
use crate::delivery::{Delivery, format_date};
use crate::envelope::Recipient;
use crate::store::{SqlResult, Tx};
use crate::telemetry::redact_json;

const MAX_PAGE: usize = 1000;
/// A step shows the first of these that one of its calls has.
const COMPENSATION_STATES: [&str; 4] =
    ["compensating", "compensation_failed", "compensation_skipped", "compensated"];

type RawJson = Box<RawValue>;
type RunValues = HashMap<[i64; 3], Bytes>;

#[derive(Serialize)]
pub struct RunSummary {
    pub run_id: String,
    workflow: String,
    seq: i64,
    state: RunState,
    created: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    ended: Option<String>,
    trace_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<RunFailure>,
    /// The step, or `output`, whose expressions it waits for.
    #[serde(skip_serializing_if = "Option::is_none")]
    evaluating: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    waiting: Option<Blocked>,
}

#[derive(Serialize)]
pub struct RunDetails {
    #[serde(flatten)]
    summary: RunSummary,
    input: Option<RawJson>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output: Option<RawJson>,
    #[serde(serialize_with = "by_name")]
    steps: Vec<(String, StepDetails)>,
}

#[derive(Serialize)]
struct StepDetails {
    kind: &'static str,
    needs: Vec<String>,
    state: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    started_ms: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ended_ms: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output: Option<RawJson>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<RunFailure>,
    #[serde(skip_serializing_if = "Option::is_none")]
    waiting: Option<Blocked>,
    calls: Vec<CallDetails>,
}

#[derive(Serialize)]
struct CallDetails {
    #[serde(serialize_with = "as_text")]
    to: Recipient,
    action: String,
    state: &'static str,
    message_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<RawJson>,
    #[serde(skip_serializing_if = "Option::is_none")]
    compensation_error: Option<RawJson>,
    #[serde(skip_serializing_if = "Option::is_none")]
    compensation: Option<CompensationDetails>,
    #[serde(skip_serializing_if = "Option::is_none")]
    waiting: Option<Blocked>,
    /// That its event had no subscribers.
    #[serde(skip_serializing_if = "Option::is_none")]
    warning: Option<String>,
}

#[derive(Serialize)]
struct CompensationDetails {
    to: String,
    action: String,
    /// That of the latest attempt that was sent.
    message_id: Option<String>,
    #[serde(flatten)]
    log: CompensationLog,
}

fn as_text<S: Serializer>(recipient: &Recipient, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(recipient)
}

fn by_name<S: Serializer>(steps: &[(String, StepDetails)], to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(steps.iter().map(|(name, step)| (name, step)))
}

/// Which runs to list.
pub struct RunFilter {
    pub workflow: Option<String>,
    pub states: RunStates,
    pub before: i64,
    pub limit: usize,
}

/// Written with commas between them. By default, all.
pub struct RunStates(Vec<RunState>);

impl Default for RunStates {
    fn default() -> Self {
        Self(vec![RunState::Running, RunState::Completed, RunState::Compensated, RunState::Failed])
    }
}

impl FromStr for RunStates {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = text.split(',').map(|word| word.trim().parse()).collect::<Result<Vec<RunState>, _>>()?;
        Ok(Self(Self::default().0.into_iter().filter(|state| named.contains(state)).collect()))
    }
}

/// A run with all its values.
pub struct LoadedRun {
    run: Run,
    values: RunValues,
    /// By step and call.
    blocked: Vec<Vec<Option<Blocked>>>,
}

impl LoadedRun {
    pub fn load(tx: &Tx, delivery: &Delivery, run: Run) -> SqlResult<Self> {
        let of_step = |(step_index, step): (usize, &machine::StepState)| {
            (0..step.calls.len())
                .map(|call| Blocked::of_call(tx, delivery, &run, (step_index, call)))
                .collect()
        };
        let blocked = run.record.machine.steps.iter().enumerate().map(of_step).collect::<SqlResult<_>>()?;
        Ok(Self { values: values(tx, run.seq)?, blocked, run })
    }

    /// Apart from `load`, as it parses the values, which would hold up the store's thread.
    pub fn details(&self) -> RunDetails {
        let Self { run, values, blocked } = self;
        let waiting = blocked.iter().flatten().flatten().next().cloned();
        RunDetails {
            summary: RunSummary { waiting, ..RunSummary::of(run) },
            input: json(values, ValueKey::Input),
            output: json(values, ValueKey::Output),
            steps: (0..run.plan.steps.len()).map(|step_index| step(self, step_index)).collect(),
        }
    }
}

/// The runs of `workflows` that pass `filter`, the newest first, with credentials redacted. It reads at most one page
/// of the index for each workflow and state, however many runs there are.
pub fn list(
    tx: &Tx,
    core: &EngineCore,
    workflows: &[String],
    filter: &RunFilter,
) -> SqlResult<Vec<RunSummary>> {
    let limit = filter.limit.min(MAX_PAGE);
    let newest =
        "SELECT seq FROM runs WHERE workflow = ? AND state = ? AND seq < ? ORDER BY seq DESC LIMIT ?";
    let mut seqs = Vec::<i64>::new();
    for workflow in workflows {
        for state in &filter.states.0 {
            let params = params![workflow, state.as_str(), filter.before, limit as i64];
            seqs.extend(tx.query_rows(newest, params, |row| row.get::<_, i64>(0))?);
        }
    }
    seqs.sort_unstable();
    let runs =
        seqs.iter().rev().take(limit).filter_map(|&seq| Run::load(tx, &core.plan_cache, seq).transpose());
    let summary = |run: Run| {
        let waiting = Blocked::of_run(tx, &core.delivery, &run)?;
        Ok(RunSummary { waiting, ..RunSummary::of(&run) }.without_secrets())
    };
    runs.map(|run| summary(run?)).collect()
}

impl RunDetails {
    /// Redacts credentials, for an operator. Ids and the names of steps are never redacted.
    pub fn without_secrets(mut self) -> Self {
        let mut payloads = vec![&mut self.input, &mut self.output];
        for (_, step) in &mut self.steps {
            step.error = step.error.take().map(RunFailure::without_secrets);
            payloads.push(&mut step.output);
            for call in &mut step.calls {
                payloads.extend([&mut call.error, &mut call.compensation_error]);
                let Some(CompensationDetails { log, .. }) = &mut call.compensation else { continue };
                payloads.push(&mut log.payload);
                for attempt in &mut log.attempts {
                    attempt.error = attempt.error.take().map(RunFailure::without_secrets);
                }
            }
        }
        payloads.into_iter().flatten().for_each(|json| *json = redact_json(json));
        Self { summary: self.summary.without_secrets(), ..self }
    }

    /// Each recipient that may be misspelt, with the text that a suggestion belongs at the end of.
    pub fn unknown_recipients(&mut self) -> Vec<(&Recipient, &mut String)> {
        let mut unknown = Vec::from_iter(self.summary.unknown_recipient());
        for (_, step) in &mut self.steps {
            unknown.extend(step.waiting.as_mut().and_then(Blocked::unknown_recipient));
            for CallDetails { to, waiting, warning, .. } in &mut step.calls {
                unknown.extend(waiting.as_mut().and_then(Blocked::unknown_recipient));
                unknown.extend(warning.as_mut().map(|warning| (&*to, warning)));
            }
        }
        unknown
    }
}

impl RunSummary {
    pub fn unknown_recipient(&mut self) -> Option<(&Recipient, &mut String)> {
        self.waiting.as_mut()?.unknown_recipient()
    }

    fn without_secrets(self) -> Self {
        Self { error: self.error.map(RunFailure::without_secrets), ..self }
    }

    pub fn of(run: &Run) -> Self {
        Self {
            run_id: run.id.clone(),
            workflow: run.workflow.clone(),
            seq: run.seq,
            state: run.state,
            created: format_date(run.record.created_unix),
            ended: run.record.ended_unix.map(format_date),
            trace_id: run.record.traceparent.split('-').nth(1).unwrap_or_default().to_owned(),
            error: run.record.error.clone(),
            evaluating: (run.queued_task()).map(|task| {
                task.step_index().map_or("output", |step_index| &run.plan.steps[step_index].name).to_owned()
            }),
            waiting: None,
        }
    }
}

fn values(tx: &Tx, run: i64) -> SqlResult<RunValues> {
    let all = tx.query_rows("SELECT kind, step, call, json FROM run_values WHERE run = ?", [run], |row| {
        Ok(([row.get(0)?, row.get(1)?, row.get(2)?], row.get::<_, Vec<u8>>(3)?.into()))
    })?;
    Ok(all.into_iter().collect())
}

fn json(values: &RunValues, key: ValueKey) -> Option<RawJson> {
    serde_json::from_slice(values.get(&key.columns())?).ok()
}

fn step(loaded: &LoadedRun, step_index: usize) -> (String, StepDetails) {
    let LoadedRun { run, values, blocked } = loaded;
    let (planned, step) = (&run.plan.steps[step_index], &run.record.machine.steps[step_index]);
    let Ok(output) =
        run.output_of(step_index, |key| Ok::<_, Infallible>(values.get(&key.columns()).cloned()));
    // A crash can set the store's clock back a little.
    let since_start = |time: i64| (time.max(step.began.unwrap_or(time)) - run.record.created).max(0);
    let shown = StepDetails {
        kind: match planned.branch(0).call.to {
            _ if planned.is_race() => "race",
            _ if planned.for_each.is_some() => "for_each",
            Recipient::Agent(_) => "call",
            Recipient::Topic(_) => "publish",
        },
        needs: planned.needs.iter().map(|&need| run.plan.steps[need].name.clone()).collect(),
        state: step_state(step),
        started_ms: step.began.map(since_start),
        ended_ms: step.ended.map(since_start),
        output: serde_json::from_slice(&output).ok().filter(|_| step.phase == Phase::Completed),
        error: run.record.error.clone().filter(|_| step.phase == Phase::Failed),
        waiting: blocked[step_index].iter().flatten().next().cloned(),
        calls: (0..step.calls.len()).map(|index| call(loaded, step_index, index)).collect(),
    };
    (planned.name.clone(), shown)
}

fn call(LoadedRun { run, values, blocked }: &LoadedRun, step_index: usize, call: usize) -> CallDetails {
    let planned = &run.plan.steps[step_index].branch(call).call;
    let has_no_subscribers = run.record.subscribers.get(planned.to.as_str()).is_some_and(Vec::is_empty);
    CallDetails {
        to: planned.to.clone(),
        action: planned.action.clone(),
        state: call_state(run.record.machine.steps[step_index].calls[call]),
        message_id: run.message_id(step_index, call, None),
        error: json(values, ValueKey::Error(step_index, call)),
        compensation_error: json(values, ValueKey::CompensationError(step_index, call)),
        compensation: compensation(run, values, step_index, call),
        waiting: blocked[step_index][call].clone(),
        warning: has_no_subscribers
            .then(|| format!("{} had no subscribers when the run started", planned.to)),
    }
}

fn compensation(
    run: &Run,
    values: &RunValues,
    step_index: usize,
    call: usize,
) -> Option<CompensationDetails> {
    let planned = run.plan.steps[step_index].branch(call).compensation.as_ref()?;
    if !COMPENSATION_STATES.contains(&call_state(run.record.machine.steps[step_index].calls[call])) {
        return None;
    }
    let stored = values.get(&ValueKey::CompensationLog(step_index, call).columns());
    let log: CompensationLog = stored.and_then(|json| serde_json::from_slice(json).ok()).unwrap_or_default();
    Some(CompensationDetails {
        to: planned.to.to_string(),
        action: planned.action.clone(),
        message_id: log.attempts.iter().rev().find_map(|attempt| attempt.message_id.clone()),
        log,
    })
}

fn call_state(call: CallState) -> &'static str {
    match call {
        CallState::Sent | CallState::Cancelling => "running",
        CallState::Succeeded => "completed",
        CallState::Failed | CallState::FailedInDoubt => "failed",
        CallState::Cancelled | CallState::CancelledInDoubt => "cancelled",
        CallState::Compensating | CallState::CompensationCancelling | CallState::CompensationRetryDue => {
            "compensating"
        }
        CallState::Compensated => "compensated",
        CallState::CompensationFailed => "compensation_failed",
        CallState::CompensationSkipped => "compensation_skipped",
    }
}

/// Compensating a race's losers does not change the step's state, unless that fails.
fn step_state(step: &machine::StepState) -> &'static str {
    let has_standing_winner = step.winner.is_some_and(|winner| step.calls[winner] == CallState::Succeeded);
    let shows = |state: &&str| {
        step.any_call(|call| call_state(call) == *state)
            && (!has_standing_winner || *state == "compensation_failed")
    };
    COMPENSATION_STATES.into_iter().find(shows).unwrap_or(step.phase.as_str())
}
