//! Finds how many calls an agent can serve at once, from how long they take.
//!
//! Up to its capacity, more calls at once take no longer. Beyond it they only queue inside the agent, where
//! no priority applies. So the limit grows while calls are as quick as ever. It shrinks only after a *dip*,
//! a round at half the load, has shown that fewer calls are quicker: an agent may also be slow by nature.

use std::time::Duration;

#[cfg(test)]
mod tests;

const FIRST_LIMIT: usize = 32;
/// The limit as a multiple of the capacity, so that the agent never waits for its next call.
const HEADROOM: f64 = 1.5;
/// Calls that take this many times their unhindered time are queueing, and below it the gap may be chance.
const QUEUEING: f64 = 1.25;
/// Calls that take this many times as long call for a dip at once.
const ALARMING: f64 = 2.5;
/// A dip that keeps this much of the throughput may not have emptied the agent's queue, so it goes deeper.
const STILL_BUSY: f64 = 0.88;
/// What is left of the limit after a round in which most calls failed.
const RETREAT: f64 = 0.8;
/// Calls at the limit between two dips, for each call in a dip. A dip runs at about 75% of the capacity.
const DIP_EVERY: f64 = 20.0;
/// A round ends when its mean time is known this exactly, within these bounds on its calls.
const PRECISION: f64 = 0.05;
const MIN_CALLS: f64 = 20.0;
const MAX_CALLS: f64 = 1000.0;

/// How a call left the agent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Answered,
    /// The agent said that it is too busy.
    Refused,
    /// It broke off, or its caller gave up.
    Unanswered,
}

#[derive(Debug)]
pub struct Capacity {
    limit: usize,
    /// The seconds that a call takes when it need not queue in the agent.
    unhindered: Option<f64>,
    round: Round,
    /// Calls that began under an earlier limit, and so say nothing of this one.
    stale: usize,
    /// Calls at the limit until the next dip.
    until_dip: f64,
    dip: Option<Dip>,
    /// Whether any dip has found the agent queueing.
    has_found_queue: bool,
}

/// Sums over the calls that have ended under one limit.
#[derive(Debug, Default)]
struct Round {
    answered: f64,
    failed: f64,
    seconds: f64,
    squares: f64,
    load: f64,
    at_limit: f64,
}

#[derive(Debug)]
struct Dip {
    limit_before: usize,
    time_before: f64,
    /// The most calls a second of any of its rounds.
    best_rate: f64,
}

impl Default for Capacity {
    fn default() -> Self {
        let round = Round::default();
        Self {
            limit: FIRST_LIMIT,
            unhindered: None,
            round,
            stale: 0,
            until_dip: 0.0,
            dip: None,
            has_found_queue: false,
        }
    }
}

impl Capacity {
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Notes a call that began as one of `load`, `took` so long, and leaves `others` at the agent. By the load
    /// at their end, a burst's first calls would look quick in a queue that they never stood in.
    pub fn ended(&mut self, ending: Ending, took: Duration, load: usize, others: usize) {
        if self.stale > 0 {
            self.stale -= 1;
            return;
        }
        let (round, seconds) = (&mut self.round, took.as_secs_f64().max(1e-6));
        match ending {
            Ending::Answered => {
                round.answered += 1.0;
                round.seconds += seconds;
                round.squares += seconds * seconds;
            }
            // An impatient caller is not the agent's fault.
            Ending::Unanswered if self.unhindered.is_some_and(|usual| seconds < usual * ALARMING) => return,
            Ending::Refused | Ending::Unanswered => round.failed += 1.0,
        }
        round.load += load as f64;
        round.at_limit += f64::from(load >= self.limit);
        if self.is_round_over() {
            let round = std::mem::take(&mut self.round);
            let limit = self.next_limit(&round).max(1);
            if std::mem::replace(&mut self.limit, limit) != limit {
                self.stale = others;
            }
        }
    }

    fn is_round_over(&self) -> bool {
        let round = &self.round;
        round.calls() >= MIN_CALLS.max(round.mean_load())
            && (round.has_failed()
                || round.calls() >= MAX_CALLS
                || round.error() <= PRECISION
                || self.has_room())
    }

    /// Whether the round shows already that the agent has room. One that has never been seen to queue is
    /// held back no longer than that.
    fn has_room(&self) -> bool {
        let (time, error) = (self.round.mean_time(), self.round.error());
        match (&self.dip, self.unhindered) {
            _ if self.has_found_queue => false,
            (Some(dip), _) => time * (1.0 - error) * QUEUEING > dip.time_before,
            (None, Some(usual)) => {
                self.round.is_at_limit()
                    && (usual / QUEUEING..usual * QUEUEING / (1.0 + error)).contains(&time)
            }
            (None, None) => false,
        }
    }

    fn next_limit(&mut self, round: &Round) -> usize {
        let (load, is_at_limit) = (round.mean_load(), round.is_at_limit());
        if round.has_failed() {
            self.dip = None;
            return if is_at_limit { (self.limit as f64 * RETREAT) as usize } else { self.limit };
        }
        let time = round.mean_time();
        // By Little's law.
        let rate = load / time;
        let (half, can_halve) = (load.round() as usize / 2, load >= 1.5);
        let fitting = |rate: f64, unhindered: f64| (rate * unhindered * HEADROOM).ceil() as usize;

        if let Some(dip) = self.dip.take() {
            let best_rate = dip.best_rate.max(rate);
            if can_halve && rate >= best_rate * STILL_BUSY {
                self.dip = Some(Dip { best_rate, ..dip });
                return half;
            }
            let was_queueing = dip.time_before > time * QUEUEING;
            let limit = fitting(best_rate, time).min(dip.limit_before);
            let limit = if was_queueing { limit } else { dip.limit_before };
            // A limit that was far too high may still be.
            let is_settled = limit as f64 * QUEUEING >= dip.limit_before as f64;
            self.until_dip = if is_settled { DIP_EVERY * round.calls() } else { 0.0 };
            self.unhindered = Some(time.min(dip.time_before));
            self.has_found_queue |= was_queueing;
            return limit;
        }

        if is_at_limit {
            self.until_dip -= round.calls();
        }
        let is_dip_due = is_at_limit && self.until_dip <= 0.0;
        let unhindered = match self.unhindered {
            _ if !can_halve => *self.unhindered.insert(time),
            Some(usual) if time < usual * ALARMING && !is_dip_due => usual,
            _ => {
                self.dip = Some(Dip { limit_before: self.limit, time_before: time, best_rate: rate });
                return half;
            }
        };
        if time * QUEUEING < unhindered {
            // The agent has become quicker, so it may be queueing at what used to be its best.
            (self.unhindered, self.until_dip) = (Some(time), 0.0);
        } else if is_at_limit && time < unhindered * QUEUEING {
            return fitting(rate, unhindered.min(time)).max(self.limit);
        }
        self.limit
    }
}

impl Round {
    fn calls(&self) -> f64 {
        self.answered + self.failed
    }

    fn has_failed(&self) -> bool {
        self.failed > self.answered
    }

    fn is_at_limit(&self) -> bool {
        self.at_limit * 2.0 > self.calls()
    }

    fn mean_load(&self) -> f64 {
        self.load / self.calls()
    }

    fn mean_time(&self) -> f64 {
        self.seconds / self.answered
    }

    /// The standard error of the mean time, as a part of it.
    fn error(&self) -> f64 {
        (self.squares / self.seconds.powi(2) - 1.0 / self.answered).max(0.0).sqrt()
    }
}
