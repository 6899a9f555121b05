//! What became of each attempt to compensate a call. It is kept only to be shown.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::failure::RunFailure;
use super::run::{Run, ValueKey};
use crate::delivery::{format_date, millis};
use crate::envelope::unix_time;
use crate::scalar::keywords;
use crate::store::{SqlResult, Tx};

/// The first attempt is kept, and the latest of the others.
const MAX_ATTEMPTS: usize = 10;
/// A larger payload is not kept.
const MAX_PAYLOAD: usize = 4 << 10;

keywords! {
    AttemptState { Running = "running", Completed = "completed", Failed = "failed", Skipped = "skipped" }
}

/// As it is stored and shown.
#[derive(Default, Deserialize, Serialize)]
pub struct CompensationLog {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub payload: Option<Box<RawValue>>,
    pub attempts: Vec<Attempt>,
}

#[derive(Deserialize, Serialize)]
pub struct Attempt {
    state: AttemptState,
    is_retry: bool,
    /// Absent if nothing was sent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message_id: Option<String>,
    time: String,
    /// Since the run's start.
    started_ms: i64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    ended_ms: Option<i64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<RunFailure>,
}

/// Adds an attempt. It has no `payload` if that could not be evaluated.
pub fn began(
    tx: &Tx,
    run: &mut Run,
    (step_index, call): (usize, usize),
    is_retry: bool,
    payload: Option<&[u8]>,
) -> SqlResult<()> {
    let retries = run.record.machine.steps[step_index].retries;
    let message_id = payload.map(|_| run.message_id(step_index, call, Some(retries)));
    update(tx, run, (step_index, call), |log, now| {
        let kept = payload.filter(|payload| payload.len() <= MAX_PAYLOAD);
        log.payload = kept.and_then(|payload| serde_json::from_slice(payload).ok());
        log.attempts.push(Attempt { message_id, ..Attempt::new(AttemptState::Running, is_retry, now) });
    })
}

pub fn ended(tx: &Tx, run: &mut Run, call: (usize, usize), failure: Option<&RunFailure>) -> SqlResult<()> {
    update(tx, run, call, |log, now| {
        if let Some(attempt) = log.attempts.last_mut().filter(|last| last.state == AttemptState::Running) {
            attempt.state = if failure.is_some() { AttemptState::Failed } else { AttemptState::Completed };
            (attempt.ended_ms, attempt.error) = (Some(now.max(attempt.started_ms)), failure.cloned());
        }
    })
}

pub fn skipped(tx: &Tx, run: &mut Run, call: (usize, usize)) -> SqlResult<()> {
    update(tx, run, call, |log, now| {
        log.attempts.push(Attempt { ended_ms: Some(now), ..Attempt::new(AttemptState::Skipped, true, now) });
    })
}

/// `change` is also given the milliseconds since the run's start.
fn update(
    tx: &Tx,
    run: &mut Run,
    (step_index, call): (usize, usize),
    change: impl FnOnce(&mut CompensationLog, i64),
) -> SqlResult<()> {
    let key = ValueKey::CompensationLog(step_index, call);
    let stored = run.get(tx, key)?.and_then(|json| serde_json::from_slice(&json).ok());
    let mut log: CompensationLog = stored.unwrap_or_default();
    change(&mut log, (tx.now - run.record.created).max(0));
    if log.attempts.len() > MAX_ATTEMPTS {
        log.attempts.remove(1);
    }
    run.clear(tx, key)?;
    run.put(tx, key, &serde_json::to_vec(&log).unwrap_or_default())
}

impl Attempt {
    fn new(state: AttemptState, is_retry: bool, started_ms: i64) -> Self {
        let time = format_date(millis(unix_time()));
        Self { state, is_retry, message_id: None, time, started_ms, ended_ms: None, error: None }
    }
}
