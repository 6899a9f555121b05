//! The machine's commands that evaluate expressions: a step's start, its compensation, and the run's output.

use bytes::Bytes;

use super::data::{NULL, items, set_item};
use super::failure::Failure;
use super::run::Slot;
use super::scope::Scope;
use super::turn::Turn;
use crate::config::{Expression, STEP_PREFIX};
use crate::delivery::millis;
use crate::store::Sql;

/// Why a command could not be carried out: a failure of the run, or one of the store.
pub enum Stop {
    Failure(Failure),
    Store(rusqlite::Error),
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Failure(failure)
    }
}

impl From<rusqlite::Error> for Stop {
    fn from(error: rusqlite::Error) -> Self {
        Self::Store(error)
    }
}

impl Turn<'_> {
    /// Nothing is sent unless all of the step's payloads can be made.
    pub fn begin(&mut self, place: usize) -> Result<(), Stop> {
        let (plan, config, mut scope) = (self.run.plan.clone(), self.config.clone(), Scope::new());
        let (step, limit, now) = (&plan.steps[place], config.limits.run_data.0, self.tx.now);
        if let Some(when) = &step.when {
            match &self.evaluate(&mut scope, Some(place), ("when", when), limit)?[..] {
                b"true" => {}
                b"false" => {
                    self.run.record.machine.skipped(place, now);
                    return Ok(());
                }
                _ => return Err(Failure::expression("it is neither true nor false").about("when").into()),
            }
        }
        let (mut members, mut count) = (Vec::new(), step.branches.len());
        if let Some(for_each) = &step.for_each {
            let list = self.evaluate(&mut scope, Some(place), ("for_each", for_each), limit)?;
            members =
                items(&list).ok_or_else(|| Failure::expression("it is not a list").about("for_each"))?;
            count = members.len();
            if count > config.limits.batch {
                let cause = format!("it has {count} items, and may have {}", config.limits.batch);
                return Err(Failure::new("too_large", cause).about("for_each").key("limits.batch").into());
            }
            self.run.keep(self.tx, Slot::Items(place), &list, limit)??;
        }
        let (mut payloads, mut room) = (Vec::new(), limit);
        for call in 0..count {
            set_item(&mut scope, &members, call);
            let payload =
                self.evaluate(&mut scope, Some(place), ("input", &step.branch(call).call.input), room)?;
            room -= payload.len();
            payloads.push(payload);
        }
        let deadline = now + millis(step.timeout.unwrap_or(config.delivery.max_age.0));
        self.run.record.machine.began(place, count, now, deadline);
        for (call, payload) in payloads.into_iter().enumerate() {
            self.send(place, call, payload, None)?;
        }
        Ok(())
    }

    pub fn undo(&mut self, place: usize, calls: Vec<(usize, bool)>) -> Sql<()> {
        let (plan, mut scope, mut room) =
            (self.run.plan.clone(), Scope::new(), self.config.limits.run_data.0);
        let step = &plan.steps[place];
        let members = self.run.get(self.tx, Slot::Items(place))?.as_ref().and_then(items).unwrap_or_default();
        for (call, is_again) in calls {
            let branch = step.branch(call);
            let Some(undo) = &branch.undo else { continue };
            let reply = self.run.get(self.tx, Slot::Reply(place, call))?;
            set_item(&mut scope, &members, call);
            scope.set(&format!("{STEP_PREFIX}{}", step.name), reply.clone().unwrap_or(NULL));
            let mut payload = self.run.evaluate(self.tx, &mut scope, Some(place), &undo.input, room)?;
            if payload.is_err() && reply.is_none() {
                // No retry would bring the reply that it reads, and the call may have run all the same.
                payload = self.run.evaluate(self.tx, &mut scope, Some(place), &branch.call.input, room)?;
            }
            if is_again {
                self.run.clear(self.tx, Slot::UndoError(place, call))?;
            }
            match payload {
                Ok(payload) => {
                    room -= payload.len();
                    self.send(place, call, payload, Some(is_again))?;
                }
                Err(failure) => self.settle(place, call, Some(failure.about("compensate.input")), false)?,
            }
        }
        Ok(())
    }

    pub fn conclude(&mut self) -> Result<(), Stop> {
        let output = match &self.run.plan.output {
            Some(output) => {
                self.evaluate(&mut Scope::new(), None, ("output", output), self.config.limits.run_data.0)?
            }
            None => NULL,
        };
        self.run.record.machine.concluded();
        Ok(self.run.put(self.tx, Slot::Output, &output)?)
    }

    fn evaluate(
        &self,
        scope: &mut Scope,
        place: Option<usize>,
        (key, expression): (&str, &Expression),
        limit: usize,
    ) -> Result<Bytes, Stop> {
        Ok(self
            .run
            .evaluate(self.tx, scope, place, expression, limit)?
            .map_err(|failure| failure.about(key))?)
    }
}
