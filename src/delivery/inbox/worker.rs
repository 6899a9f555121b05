//! The task that takes one message from its acknowledgement to its outcome: when it is attempted, when it is
//! retried, and when it becomes a dead letter.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use prost::Message as _;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::debug;

use super::attempt::{AgentCaller, AttemptResult};
use super::pending::{EventSink, PendingMessage, PendingMessages, SenderState};
use super::slots::Slots;
use super::table;
use crate::config::ConfigDuration;
use crate::delivery::message::Outcome;
use crate::delivery::services::Services;
use crate::delivery::time::millis;
use crate::error::{Code, Delivered, Error};
use crate::future::boxed;
use crate::policy::backoff;
use crate::store::Tx;

/// After a restart, how long a message waits for its sender to say whether it has gone elsewhere meanwhile.
const RECONNECT_GRACE: Duration = Duration::from_secs(3);

/// How a message's task ends.
enum TaskEnd {
    Finished(Outcome),
    /// It never ran, and its sender is to find another replica for it.
    ReturnedToSender(Error),
    /// It stays in the store until the sidecar starts again.
    Suspended,
}

pub struct Worker {
    services: Arc<Services>,
    pending: Arc<PendingMessages>,
    slots: Arc<Slots>,
    caller: AgentCaller,
    draining: CancellationToken,
    /// What a drain waits for.
    pub tasks: TaskTracker,
}

impl Worker {
    pub fn new(
        services: &Arc<Services>,
        pending: &Arc<PendingMessages>,
        slots: &Arc<Slots>,
        draining: CancellationToken,
    ) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            services: services.clone(),
            pending: pending.clone(),
            slots: slots.clone(),
            caller: AgentCaller::new(services)?,
            draining,
            tasks: TaskTracker::new(),
        }))
    }

    /// Acknowledges a stored message on `sink`, and spawns its task.
    pub fn start(self: &Arc<Self>, message: PendingMessage, sink: Option<EventSink>) {
        let senders = self.pending.insert(&message, sink);
        self.tasks.spawn(boxed(|| self.clone().run(message, senders)));
    }

    async fn run(self: Arc<Self>, mut message: PendingMessage, mut senders: watch::Receiver<SenderState>) {
        if message.origin.is_none() {
            let joined = self.draining.run_until_cancelled(senders.wait_for(SenderState::has_joined));
            let _ = tokio::time::timeout(RECONNECT_GRACE, async { joined.await.is_some() }).await;
        }
        let end = self.retry_loop(&mut message, &mut senders).await;
        let PendingMessage { seq, key, terms, .. } = message;
        if let (true, TaskEnd::Finished(outcome)) = (message.handling.runs_workflow, &end)
            && !outcome.is_reply()
            && outcome.error().is_none_or(|error| error.code == Code::Expired)
            && let Ok(workflows) = self.services.inbound.workflows.runner()
        {
            // Nobody waits for the run any more.
            workflows.cancel(&key.action, &key.sender, &key.id).await;
        }
        let result = match end {
            TaskEnd::Finished(mut outcome) => {
                outcome.last_attempt = message.last_attempt.or(outcome.last_attempt);
                let (status, attempts) = (outcome.status, outcome.attempts);
                debug!(
                    message_id = key.id,
                    outcome = outcome.label(),
                    status,
                    attempts,
                    "finished in the inbox"
                );
                Ok((Bytes::from(outcome.encode_to_vec()), outcome.is_reply()))
            }
            TaskEnd::ReturnedToSender(error) => {
                debug!(
                    message_id = key.id,
                    error = error.code.as_str(),
                    "returned to its sender without running"
                );
                Err(error)
            }
            TaskEnd::Suspended => {
                return debug!(message_id = key.id, "left in the inbox until the next start");
            }
        };
        let worker = self.clone();
        let record = move |tx: &mut Tx| {
            match &result {
                Ok((outcome, is_reply)) => {
                    table::store_outcome(
                        tx,
                        &worker.services.config.load(),
                        seq,
                        &key,
                        terms,
                        outcome,
                        *is_reply,
                    )?;
                }
                Err(_) => table::delete(tx, seq)?,
            }
            // As an effect of the transaction, so that a sender that joins finds either this task or the outcome.
            tx.after_commit(move || worker.pending.finish(seq, result.as_ref().map(|(outcome, _)| outcome)));
            Ok(())
        };
        self.services.store.run_until_committed(record).await;
    }

    async fn retry_loop(
        &self,
        message: &mut PendingMessage,
        senders: &mut watch::Receiver<SenderState>,
    ) -> TaskEnd {
        let store = &self.services.store;
        let (since, mut retries, mut last_error) = (Instant::now(), 0, None::<Error>);
        loop {
            let time_left = message.time_left(store.now());
            let may_return = !message.seen && senders.borrow().is_connected();
            if senders.borrow_and_update().is_cancelled() {
                message.last_attempt = None;
                return TaskEnd::Finished(Outcome { was_unseen: !message.seen, ..Outcome::cancelled() });
            } else if self.draining.is_cancelled() {
                return if may_return {
                    TaskEnd::ReturnedToSender(
                        Code::Overloaded.because("the recipient's sidecar is shutting down"),
                    )
                } else {
                    TaskEnd::Suspended
                };
            } else if time_left.is_zero() {
                return TaskEnd::Finished(expired(message, last_error));
            } else if let Some(error) = last_error
                .take_if(|_| may_return && since.elapsed().as_millis() as u64 >= message.terms.failover_ms)
            {
                return TaskEnd::ReturnedToSender(error);
            }

            let Some(result) = self.attempt(message, senders, time_left).await else { continue };
            let (error, retry_after) = match result {
                AttemptResult::Finished(outcome) => return TaskEnd::Finished(outcome),
                AttemptResult::Unavailable(error, retry_after) => (error, retry_after),
                // The agent is probably being stopped too, which is not the message's fault.
                AttemptResult::Failed(error) if self.draining.is_cancelled() => (error, None),
                AttemptResult::Failed(error) => {
                    message.attempts += 1;
                    if message.attempts >= message.terms.max_attempts {
                        let error = error
                            .about(format_args!("after {} attempts", message.attempts))
                            .key("delivery.max_attempts");
                        return TaskEnd::Finished(Outcome::dead_letter(&error, message.attempts));
                    }
                    (error, None)
                }
            };
            if let Some(attempt) = &message.last_attempt {
                senders.borrow().report_retried(attempt);
            }
            // So that a restart knows the count, and does not mark as redelivered what the agent never saw.
            let (seq, attempts, seen) = (message.seq, message.attempts, message.seen);
            let recorded = store.run(move |tx| table::record_attempts(tx, seq, attempts, seen)).await;
            message.is_seen_stored = recorded.is_ok() && seen;

            retries += 1;
            let config = self.services.config.load_full();
            let (first, max) = (config.delivery.backoff.0, config.delivery.max_backoff.0);
            // Without an exclusive time, the delay is what keeps it from going back and forth without a pause.
            let exclusive = Duration::from_millis(message.terms.failover_ms);
            let will_return = may_return && !seen && !exclusive.is_zero();
            let until_return =
                if will_return { exclusive.saturating_sub(since.elapsed()) } else { time_left };
            let delay = retry_after
                .map_or_else(|| backoff(retries, first, max), |asked| asked.clamp(first.min(max), max))
                .min(until_return)
                .min(time_left);
            debug!(
                message_id = message.key.id,
                error = error.code.as_str(),
                counted_attempts = attempts,
                delay_ms = millis(delay),
                "attempt failed; retrying after a delay"
            );
            boxed(|| self.wait_before_retry(delay, senders, error.delivered == Delivered::No)).await;
            last_error = Some(error);
        }
    }

    /// Waits up to `time_left` for a slot, then makes one attempt. Returns `None` if it was not started.
    async fn attempt(
        &self,
        message: &mut PendingMessage,
        senders: &mut watch::Receiver<SenderState>,
        time_left: Duration,
    ) -> Option<AttemptResult> {
        if message.handling.runs_workflow {
            // It takes no slot, which the run's steps may need, and a drain does not wait for the run.
            let result =
                self.draining.run_until_cancelled(boxed(|| self.caller.attempt(message, senders))).await;
            message.seen |= result.is_none();
            return result;
        }
        let slot = self.slots.acquire(message, senders.clone(), time_left);
        let _slot = tokio::select! {
            biased;
            Some(slot) = slot => slot,
            () = self.interrupted(senders) => return None,
            () = tokio::time::sleep(time_left) => return None,
        };
        if self.draining.is_cancelled() || senders.borrow().is_cancelled() {
            return None;
        }
        // Only now, so that the many messages which wait for a slot take little memory.
        Some(boxed(|| self.caller.attempt(message, senders)).await)
    }

    /// Ends early if an agent that was down becomes healthy, or if the message is interrupted.
    async fn wait_before_retry(
        &self,
        delay: Duration,
        senders: &mut watch::Receiver<SenderState>,
        agent_was_down: bool,
    ) {
        let mut greetings = self.services.inbound.greetings();
        let agent_recovers = async {
            let _ = greetings.wait_for(|greeting| !greeting.up).await;
            let _ = greetings.wait_for(|greeting| greeting.up).await;
        };
        tokio::select! {
            () = tokio::time::sleep(delay) => {}
            () = agent_recovers, if agent_was_down => {}
            () = self.interrupted(senders) => {}
        }
    }

    /// Ready once no attempt should start: the message is cancelled, or the sidecar drains.
    async fn interrupted(&self, senders: &mut watch::Receiver<SenderState>) {
        self.draining.run_until_cancelled(senders.wait_for(SenderState::is_cancelled)).await;
    }
}

fn expired(message: &PendingMessage, last_error: Option<Error>) -> Outcome {
    let age = ConfigDuration::millis((message.terms.life_ms + message.terms.age_ms).next_multiple_of(100));
    let last = last_error.map(|error| format!("; the last error was {error}")).unwrap_or_default();
    let error = Code::Expired
        .because(format!("the agent did not take it within {age}{last}"))
        .key("delivery.max_age");
    Outcome::dead_letter(
        &error.delivered(if message.seen { Delivered::Maybe } else { Delivered::No }),
        message.attempts,
    )
}
