//! Hands a message of the inbox to the agent once, and judges the answer.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, RETRY_AFTER};
use http::{HeaderName, HeaderValue, Response, StatusCode};
use tokio::sync::watch;
use tokio::time::Instant;

use super::Delivery;
use super::message::{Message, Outcome};
use super::pending::{Pending, Word};
use super::shared::Claim;
use crate::config::{self, Config, Span};
use crate::envelope::{Envelope, Recipient, names};
use crate::error::{Class, Code, Delivered, Error, Result};
use crate::telemetry::{Record, Side};
use crate::transport::{Body, Call, Holder};

pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

pub enum Verdict {
    Done(Outcome),
    /// The agent is absent or busy, and may have said for how long. This is tried until `max_age`.
    Busy(Error, Option<Duration>),
    /// This counts toward `max_attempts`.
    Failed(Error),
    /// It was not started after all.
    Interrupted,
}

impl Delivery {
    /// Waits up to `life` for the message's turn, then tries it.
    pub(super) async fn attempt(
        self: &Arc<Self>,
        pending: &mut Pending,
        word: &mut watch::Receiver<Word>,
        life: Duration,
    ) -> Verdict {
        let queue = config::Inbound { queue: usize::MAX, queue_timeout: Span(life), ..Default::default() };
        let ticket = Envelope {
            priority: pending.priority,
            ..Envelope::new(pending.sender.clone(), Recipient::Agent(pending.sender.clone()))
        };
        let turn = async { (self.gate.enter(&queue, &ticket).await, self.memory.take(pending.size).await) };
        let _turn = tokio::select! {
            biased;
            (Ok(place), memory) = turn => (place, memory),
            () = self.interruption(word) => return Verdict::Interrupted,
            () = tokio::time::sleep(life) => return Verdict::Interrupted,
        };
        if self.draining.is_cancelled() || word.borrow().is_cancelled() {
            return Verdict::Interrupted;
        }

        let config = self.config.load_full();
        let Some(shared) = &self.shared else { return self.hand_over(&config, pending, word).await };
        let lease = match shared.claim(&config, &pending.key).await {
            Ok(Claim::Done(outcome)) => return Verdict::Done(outcome),
            Ok(Claim::Ours { lease, was_seen }) => {
                pending.seen |= was_seen;
                lease
            }
            Err(error) => return judge_error(error, pending.attempts),
        };
        let verdict = lease.keep_during(self.hand_over(&config, pending, word)).await;
        let reply = if let Verdict::Done(outcome) = &verdict {
            Some(outcome).filter(|outcome| outcome.is_reply())
        } else {
            None
        };
        lease.release(&config, reply, pending.seen).await;
        verdict
    }

    async fn hand_over(
        &self,
        config: &Config,
        pending: &mut Pending,
        word: &watch::Receiver<Word>,
    ) -> Verdict {
        let (mut call, post_to) = match self.load(pending).await {
            Ok(loaded) => loaded,
            Err(error) => return judge_error(error.delivered(Delivered::No), pending.attempts),
        };
        if pending.seen || word.borrow().may_have_run_elsewhere() {
            call.envelope.carried.push((names::REDELIVERED, HeaderValue::from_static("true")));
        }
        call.head.headers.entry(IDEMPOTENCY_KEY).or_insert_with(|| call.envelope.message_id.header());
        // The reply is stored for a document, where it must be readable.
        call.head.headers.remove(ACCEPT_ENCODING);
        let timeout =
            Some(Duration::from_millis(pending.terms.timeout_ms)).filter(|timeout| !timeout.is_zero());
        call.envelope.deadline = timeout.map(|timeout| Instant::now() + timeout);
        if let Some(origin) = pending.origin {
            self.context.requests.pin(&call.envelope.sender, call.envelope.message_id.spelling(), origin);
        }

        let waited = Duration::from_millis(
            pending.terms.age_ms.saturating_add((self.store.now() - pending.created).max(0) as u64),
        );
        let label = call.label();
        self.telemetry.waited(&mut call.envelope, &label, waited);
        let mut record = Record::received(
            &self.telemetry,
            config.telemetry.access_log,
            Side::Inbound,
            &mut call.envelope,
            label,
        );
        call.body.tap(record.request_excerpt());
        let answer = self.exchange(config, &mut call, &post_to, &mut record, pending.attempts + 1).await;
        record.ended(answer.as_ref().err());
        let answer = answer.map(|reply| Outcome { was_unseen: !pending.seen, ..reply });
        pending.seen |= answer.as_ref().err().is_none_or(|error| error.delivered == Delivered::Maybe);
        answer.map_or_else(|error| judge_error(error, pending.attempts), judge_reply)
    }

    /// Gives the message, once the store says that the agent may have seen it.
    async fn load(&self, pending: &mut Pending) -> Result<(Call, String)> {
        let (seq, in_memory) = (pending.seq, pending.message.take());
        let stored = match in_memory {
            Some(message) if pending.noted => message,
            _ => {
                let load = move |tx: &mut crate::store::Tx| {
                    tx.execute("UPDATE inbox SET seen = 1 WHERE seq = ? AND NOT seen", [seq])?;
                    tx.blob(
                        tx.row("SELECT blob FROM inbox WHERE seq = ?", [seq], |row| row.get(0))?
                            .unwrap_or_default(),
                    )
                };
                self.store.run(load).await?
            }
        };
        let mut message = Message::read(stored)?;
        let post_to = std::mem::take(&mut message.post_to);
        Ok((message.into_call(None, usize::MAX)?, post_to))
    }

    async fn exchange(
        &self,
        config: &Config,
        call: &mut Call,
        post_to: &str,
        record: &mut Record,
        attempts: u32,
    ) -> Result<Outcome> {
        let deadline = call.envelope.deadline;
        let mut response = match post_to {
            "" => self.inbound.deliver(config, call, record).await?,
            _ => within(deadline, Box::pin(self.post_callback(config, post_to, call))).await?,
        };
        record.answering(response.status());
        response.body_mut().tap(record.response_excerpt());
        within(deadline, reply(&call.envelope, response, &self.holder, attempts)).await
    }
}

/// Reads a response to `request` into an outcome.
pub async fn reply(
    request: &Envelope,
    response: Response<Body>,
    holder: &Holder,
    attempts: u32,
) -> Result<Outcome> {
    let (mut head, mut body) = response.into_parts();
    let body: Bytes = holder
        .hold(&mut body)
        .await
        .map_err(|error| error.about("the agent's reply").delivered(Delivered::Maybe))?;
    request.write_reply(!head.status.is_client_error() && !head.status.is_server_error(), &mut head.headers);
    Ok(Outcome::reply(head.status, &head.headers, body, attempts))
}

async fn within<T>(deadline: Option<Instant>, work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = || Code::Timeout.because("the reply did not come in time").delivered(Delivered::Maybe);
    match deadline {
        Some(deadline) => tokio::time::timeout_at(deadline, work).await.unwrap_or_else(|_| Err(late())),
        None => work.await,
    }
}

fn judge_reply(outcome: Outcome) -> Verdict {
    let status = StatusCode::from_u16(outcome.status as u16).unwrap_or_default();
    let error =
        || Code::AgentFailed.because(format!("the agent answered {status}")).delivered(Delivered::Maybe);
    match status.as_u16() {
        408 | 429 | 503 => {
            let asked =
                outcome.headers().get(RETRY_AFTER).and_then(|seconds| seconds.to_str().ok()?.parse().ok());
            Verdict::Busy(error(), asked.map(Duration::from_secs))
        }
        500.. => Verdict::Failed(error()),
        _ => Verdict::Done(outcome),
    }
}

fn judge_error(error: Error, attempts: u32) -> Verdict {
    match (error.code.class(), error.delivered) {
        (Class::Business, delivered) => {
            Verdict::Done(Outcome::dead(&error, attempts + u32::from(delivered == Delivered::Maybe)))
        }
        (_, Delivered::No) => Verdict::Busy(error, None),
        (_, Delivered::Maybe) => Verdict::Failed(error),
    }
}
