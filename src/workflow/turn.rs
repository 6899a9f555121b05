//! One turn of a run, inside a transaction: tell its machine what happened, and do what that commands.

use std::sync::Arc;

use super::Workflows;
use super::commands::Stop;
use super::failure::Failure;
use super::machine::{Call, Command, End, State};
use super::run::{Run, Slot};
use crate::config::{Config, Span};
use crate::delivery::{Answer, Ending, Which, millis};
use crate::envelope::unix_time;
use crate::store::{Sql, Tx};

pub struct Turn<'a> {
    pub workflows: &'a Arc<Workflows>,
    pub tx: &'a mut Tx,
    pub config: Arc<Config>,
    pub run: Run,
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
