//! One turn of a run, inside a transaction: tell its machine what happened, and do what that commands.

use std::sync::Arc;

use bytes::Bytes;

use super::Workflows;
use super::data::{NULL, items, set_item};
use super::failure::Failure;
use super::machine::{Call, Command, End, State};
use super::run::{Run, Slot};
use super::scope::Scope;
use crate::config::{Config, Expression, STEP_PREFIX, Span};
use crate::delivery::{Answer, Ending, Which, millis};
use crate::envelope::unix_time;
use crate::store::{Sql, Tx};

pub struct Turn<'a> {
    pub workflows: &'a Arc<Workflows>,
    pub tx: &'a mut Tx,
    pub config: Arc<Config>,
    pub run: Run,
}

/// Why a command could not be carried out: a failure of the run, or one of the store.
enum Stop {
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
    /// Takes the run as far as it can go, and stores it.
    pub fn finish(mut self) -> Sql<()> {
        let (plan, mut recalled) = (self.run.plan.clone(), Vec::new());
        let patience = millis(self.config.delivery.max_age.0);
        while let Some(command) = self.run.record.machine.next(&plan, self.tx.now, patience) {
            match command {
                Command::Begin(place) => {
                    let began = self.begin(place);
                    self.fail_if(began, Some(place))?;
                }
                Command::Conclude => {
                    let concluded = self.conclude();
                    self.fail_if(concluded, None)?;
                }
                Command::TimedOut(place) => self.blame(Some(place), self.lateness(place)),
                Command::Undo(place, calls) => self.undo(place, calls)?,
                Command::Recall(place, calls) => {
                    let step = &self.run.record.machine.steps[place];
                    let retries = |call: usize| step.calls[call].is_undoing().then_some(step.retries);
                    recalled.extend(
                        calls.into_iter().map(|call| self.run.message_id(place, call, retries(call))),
                    );
                }
            }
        }
        self.save()?;
        // Last, as a message that has not left ends at once, and that is a turn of its own.
        let cancel = |id| self.workflows.delivery.cancel_in(self.tx, &Which { id, seq: None }).map(drop);
        recalled.into_iter().try_for_each(cancel)
    }

    /// Turns the run back, if it is going forward.
    pub fn fail(&mut self, place: Option<usize>, failure: Failure) {
        if self.run.record.machine.fail(place, self.tx.now) {
            self.blame(place, failure);
        }
    }

    fn fail_if(&mut self, outcome: Result<(), Stop>, place: Option<usize>) -> Sql<()> {
        match outcome {
            Ok(()) => {}
            Err(Stop::Failure(failure)) => self.fail(place, failure),
            Err(Stop::Store(error)) => return Err(error),
        }
        Ok(())
    }

    fn blame(&mut self, place: Option<usize>, failure: Failure) {
        self.run.record.error =
            Some(failure.at_step(place.map(|place| self.run.plan.steps[place].name.as_str())));
    }

    fn lateness(&self, place: usize) -> Failure {
        let step = &self.run.plan.steps[place];
        let (limit, key) = match step.timeout {
            Some(timeout) => {
                (Span(timeout), format!("workflows.{}.steps.{}.timeout", self.run.workflow, step.name))
            }
            None => (self.config.delivery.max_age, "delivery.max_age".into()),
        };
        Failure::new("timeout", format!("the step did not end within {limit}")).key(key)
    }

    /// The open message of a call, or of its compensation, has ended.
    pub fn ended(&mut self, place: usize, call: usize, Ending { answer, may_have_run }: Ending) -> Sql<()> {
        let (was, is_cancelled) = (self.call(place, call), matches!(answer, Answer::Cancelled));
        let mut answer = Failure::check(answer);
        if let (Ok(reply), false) = (&answer, was.is_undoing()) {
            let kept =
                self.run.keep(self.tx, Slot::Reply(place, call), reply, self.config.limits.run_data.0)?;
            answer = kept.and(answer);
        }
        if is_cancelled && was == Call::UndoRecalled {
            answer =
                Err(Failure::new("timeout", "the compensation did not end in time").key("delivery.max_age"));
        }
        self.settle(place, call, answer.err(), may_have_run)
    }

    fn call(&self, place: usize, call: usize) -> Call {
        self.run.record.machine.steps[place].calls[call]
    }

    pub fn settle(
        &mut self,
        place: usize,
        call: usize,
        failure: Option<Failure>,
        may_have_run: bool,
    ) -> Sql<()> {
        let Some(failure) = failure else {
            self.run.record.machine.ended(&self.run.plan, (place, call), End::Success, self.tx.now);
            return Ok(());
        };
        let is_undo = self.call(place, call).is_undoing();
        let slot = if is_undo { Slot::UndoError(place, call) } else { Slot::Error(place, call) };
        self.run.put(self.tx, slot, &serde_json::to_vec(&failure).unwrap_or_default())?;
        let end = if may_have_run { End::Doubt } else { End::Failure };
        if self.run.record.machine.ended(&self.run.plan, (place, call), end, self.tx.now) {
            self.blame(Some(place), failure);
        }
        Ok(())
    }

    /// Nothing is sent unless all of the step's payloads can be made.
    fn begin(&mut self, place: usize) -> Result<(), Stop> {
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

    fn undo(&mut self, place: usize, calls: Vec<(usize, bool)>) -> Sql<()> {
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

    fn conclude(&mut self) -> Result<(), Stop> {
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

    fn save(&mut self) -> Sql<()> {
        let Self { workflows, tx, config, run } = self;
        let state = run.record.machine.state(&run.plan);
        let due = match state {
            State::Running => run.record.machine.deadline(),
            State::Failed => None,
            _ if state == run.state => run.due,
            // To the second, so that many are forgotten in one transaction.
            _ => Some((tx.now + millis(config.delivery.dedup_window.0)) / 1000 * 1000 + 1000),
        };
        if state != run.state {
            run.record.ended_unix = (state != State::Running).then(|| millis(unix_time()));
            workflows.announce_after(tx, run, state);
        }
        if let Some(due) = due.filter(|&due| Some(due) != run.due) {
            let workflows = Arc::clone(workflows);
            tx.after(move || workflows.alarm.set_by(due));
        }
        run.save(tx, state, due)
    }
}
