//! Why an open call of a run cannot be sent.

use serde::Serialize;

use super::machine::CallState;
use super::run::Run;
use crate::delivery::Delivery;
use crate::envelope::Recipient;
use crate::error::Code;
use crate::store::{SqlResult, Tx};
use crate::telemetry::redact_text;

#[derive(Clone, Serialize)]
pub struct Blocked {
    step: String,
    code: Code,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
    #[serde(skip)]
    to: Recipient,
}

impl Blocked {
    /// For the call's own message, or its compensation's.
    pub fn of_call(
        tx: &Tx,
        delivery: &Delivery,
        run: &Run,
        (step_index, call): (usize, usize),
    ) -> SqlResult<Option<Self>> {
        let (planned, step) = (&run.plan.steps[step_index], &run.record.machine.steps[step_index]);
        let (to, retries) = match (step.calls[call], &planned.branch(call).compensation) {
            (CallState::Sent | CallState::Cancelling, _) => (&planned.branch(call).call.to, None),
            (state, Some(compensation)) if state.is_compensating() => (&compensation.to, Some(step.retries)),
            _ => return Ok(None),
        };
        // Most calls end here, without a query.
        if delivery.outbox.queue_error(to.as_str()).is_none() {
            return Ok(None);
        }
        let error = delivery.outbox.send_error(tx, &run.message_id(step_index, call, retries))?;
        Ok(error.map(|error| Self {
            step: planned.name.clone(),
            code: error.code,
            detail: redact_text(&error.detail),
            key: error.key.clone(),
            to: to.clone(),
        }))
    }

    /// That of the step's first call that has one.
    pub fn of_step(tx: &Tx, delivery: &Delivery, run: &Run, step_index: usize) -> SqlResult<Option<Self>> {
        let mut calls = 0..run.record.machine.steps[step_index].calls.len();
        calls.find_map(|call| Self::of_call(tx, delivery, run, (step_index, call)).transpose()).transpose()
    }

    /// That of the run's first step that has one.
    pub fn of_run(tx: &Tx, delivery: &Delivery, run: &Run) -> SqlResult<Option<Self>> {
        let mut steps = 0..run.plan.steps.len();
        steps.find_map(|step_index| Self::of_step(tx, delivery, run, step_index).transpose()).transpose()
    }

    /// The recipient, if it is not known, and the text that says so.
    pub fn unknown_recipient(&mut self) -> Option<(&Recipient, &mut String)> {
        (self.code == Code::UnknownAgent).then_some((&self.to, &mut self.detail))
    }
}
