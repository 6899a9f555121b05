//! The concurrency limit, and the queue of calls that wait for it.

use std::hash::BuildHasher;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::config::Inbound;
use crate::envelope::Envelope;
use crate::error::{Code, Result};
use crate::policy::{FairQueue, Ticket};

pub struct Gate {
    state: Mutex<State>,
    hasher: foldhash::fast::RandomState,
}

struct State {
    limit: usize,
    inside: usize,
    waiting: FairQueue<oneshot::Sender<()>>,
}

/// One of the places, given up when dropped.
pub struct Permit<'a>(&'a Gate);

impl Gate {
    pub fn new(limit: usize) -> Self {
        Self {
            state: Mutex::new(State { limit, inside: 0, waiting: FairQueue::default() }),
            hasher: Default::default(),
        }
    }

    pub fn set_limit(&self, limit: usize) {
        let mut state = self.state.lock();
        state.limit = limit;
        state.let_in();
    }

    pub fn waiting(&self) -> usize {
        self.state.lock().waiting.len()
    }

    pub async fn enter(&self, policy: &Inbound, envelope: &Envelope) -> Result<Permit<'_>> {
        let mut waiter = {
            let mut state = self.state.lock();
            if state.inside < state.limit {
                state.inside += 1;
                return Ok(Permit(self));
            }
            let (wake, woken) = oneshot::channel();
            // Whoever is turned away finds its channel closed.
            let (ticket, _) = state.waiting.push(
                envelope.priority,
                self.hasher.hash_one(&envelope.sender),
                wake,
                policy.queue,
            );
            Waiter { gate: self, ticket, woken }
        };
        match Box::pin(tokio::time::timeout(policy.queue_timeout.0, &mut waiter.woken)).await {
            Ok(Ok(())) => Ok(Permit(self)),
            Ok(Err(_)) => Err(Code::Overloaded
                .because(format!("the agent is busy, and its queue of {} is full", policy.queue))
                .key("inbound.queue")),
            Err(_) => Err(Code::Overloaded
                .because(format!("the agent stayed busy for {}", policy.queue_timeout))
                .key("inbound.queue_timeout")),
        }
    }
}

impl State {
    fn let_in(&mut self) {
        while self.inside < self.limit
            && let Some(wake) = self.waiting.pop()
        {
            self.inside += usize::from(wake.send(()).is_ok());
        }
    }

    fn leave(&mut self) {
        self.inside -= 1;
        self.let_in();
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.0.state.lock().leave();
    }
}

struct Waiter<'a> {
    gate: &'a Gate,
    ticket: Ticket,
    woken: oneshot::Receiver<()>,
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut state = self.gate.state.lock();
        state.waiting.remove(self.ticket);
        // It was let in just as it gave up.
        if self.woken.try_recv().is_ok() {
            state.leave();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::poll;

    use super::*;
    use crate::envelope::{Agent, Recipient};

    #[tokio::test(start_paused = true)]
    async fn a_caller_that_gives_up_at_any_point_leaks_no_place() {
        let (gate, policy, agent) = (Gate::new(1), Inbound::default(), Agent::typed("a").unwrap());
        let envelope = Envelope::new(agent.clone(), Recipient::Agent(agent));
        let first = gate.enter(&policy, &envelope).await.unwrap();
        assert_eq!(
            gate.enter(&policy, &envelope).await.err().unwrap().key.as_deref(),
            Some("inbound.queue_timeout")
        );

        let mut second = Box::pin(gate.enter(&policy, &envelope));
        assert!(poll!(&mut second).is_pending());
        assert_eq!(gate.waiting(), 1);
        drop(first);
        drop(second);
        assert!(gate.enter(&policy, &envelope).await.is_ok());
    }
}
