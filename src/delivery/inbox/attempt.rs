//! Delivers a message of the inbox to the agent once, and classifies the result.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, RETRY_AFTER};
use http::{HeaderValue, Response};
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::debug;

use super::callback::{CHECKED_URL, CallbackClient};
#[cfg(feature = "redis")]
use super::dedup::{Claim, SharedDedup};
use super::pending::{PendingMessage, SenderState};
use super::redirect::{self, MAX_REDIRECTS};
use super::table;
use super::task::{self, Handling};
use crate::config::{Config, Speaks};
use crate::delivery::attempt_report::{AttemptReport, ErrorReply};
use crate::delivery::message::{IDEMPOTENCY_KEY, Outcome, StoredMessage, unreadable};
use crate::delivery::services::Services;
use crate::envelope::{Envelope, HeaderText, Recipient, names};
use crate::error::{Class, Code, Delivered, Error, Result};
use crate::future::boxed;
use crate::protocol::conventions;
use crate::protocol::outcome::{self, KnownOutcome, ReplyFailure};
use crate::store::Tx;
use crate::telemetry::{CallRecord, Side};
use crate::timeout;
use crate::transport::{Body, Call, Head};

pub enum AttemptResult {
    Finished(Outcome),
    /// The agent is down or busy, and may have sent `Retry-After`. This is retried until `max_age`.
    Unavailable(Error, Option<Duration>),
    /// This counts toward `max_attempts`.
    Failed(Error),
}

enum AgentResponse {
    Reply(Response<Bytes>, Option<ReplyFailure>),
    /// A redirect that cannot be followed, which leaves the work undone.
    UnfollowedRedirect(Error),
}

pub struct AgentCaller {
    services: Arc<Services>,
    #[cfg(feature = "redis")]
    dedup: Option<SharedDedup>,
    callbacks: CallbackClient,
}

impl AgentCaller {
    pub fn new(services: &Arc<Services>) -> anyhow::Result<Self> {
        #[cfg(feature = "redis")]
        let dedup = services.config.load().delivery.dedup.as_deref().map(SharedDedup::new).transpose()?;
        Ok(Self {
            services: services.clone(),
            #[cfg(feature = "redis")]
            dedup,
            callbacks: CallbackClient::new(services.inbound.clone()),
        })
    }

    pub async fn attempt(
        &self,
        message: &mut PendingMessage,
        senders: &watch::Receiver<SenderState>,
    ) -> AttemptResult {
        let config = self.services.config.load_full();
        message.last_attempt = None;
        #[cfg(feature = "redis")]
        if let Some(dedup) = &self.dedup {
            return Box::pin(self.deliver_under_lease(dedup, &config, message, senders)).await;
        }
        self.deliver(&config, message, senders).await
    }

    /// With `delivery.dedup`, the attempt is made under a lease that keeps other replicas from running the message.
    #[cfg(feature = "redis")]
    async fn deliver_under_lease(
        &self,
        dedup: &SharedDedup,
        config: &Config,
        message: &mut PendingMessage,
        senders: &watch::Receiver<SenderState>,
    ) -> AttemptResult {
        let lease = match dedup.claim(config, &message.key, message.round).await {
            Ok(Claim::Done(outcome)) => {
                debug!(message_id = message.key.id, "another replica has run it; using that outcome");
                return AttemptResult::Finished(outcome);
            }
            Ok(Claim::Acquired { lease, was_seen }) => {
                message.seen |= was_seen;
                lease
            }
            Err(error) => return classify_error(error, message.attempts),
        };
        let result = lease.renew_during(self.deliver(config, message, senders)).await;
        let reply = match &result {
            AttemptResult::Finished(outcome) if outcome.is_reply() => Some(outcome),
            _ => None,
        };
        lease.release(config, reply, message.seen).await;
        result
    }

    async fn deliver(
        &self,
        config: &Config,
        message: &mut PendingMessage,
        senders: &watch::Receiver<SenderState>,
    ) -> AttemptResult {
        let Services { context, telemetry, store, .. } = &*self.services;
        let (mut call, post_to) = match self.load(message).await {
            Ok(loaded) => loaded,
            Err(error) => return classify_error(error.delivered(Delivered::No), message.attempts),
        };
        if let Err(error) = self.services.inbound.check_user(config, &mut call) {
            let delivered = if message.seen { Delivered::Maybe } else { Delivered::No };
            return AttemptResult::Finished(Outcome::dead_letter(
                &error.delivered(delivered),
                message.attempts,
            ));
        }
        let Handling { is_task, at_most_once, runs_workflow } = message.handling;
        // Any other store gets such a message marked, and so does not run it. Only a broker's copy comes unmarked,
        // and with no time in which it is this store's alone.
        let redelivered = message.seen
            || match at_most_once {
                true => message.terms.failover_ms == 0,
                false => senders.borrow().may_have_run_elsewhere(),
            };
        if redelivered && at_most_once {
            return AttemptResult::Finished(Outcome::dead_letter(&task::interrupted(), message.attempts));
        }
        if redelivered {
            call.envelope.mark_redelivered();
        }
        call.head.headers.entry(IDEMPOTENCY_KEY).or_insert_with(|| call.envelope.message_id.header());
        call.envelope.is_awaited = message.is_reply || senders.borrow().is_awaited;
        // The reply may be put into an envelope document later, so it must not be compressed.
        call.head.headers.remove(ACCEPT_ENCODING);
        let timeout = match runs_workflow {
            true => Some(message.time_left(store.now())),
            false => {
                Some(Duration::from_millis(message.terms.timeout_ms)).filter(|timeout| !timeout.is_zero())
            }
        };
        call.envelope.deadline = timeout.map(|timeout| Instant::now() + timeout);
        if let Some(origin) = message.origin {
            context.requests.pin(&call.envelope.sender, call.envelope.message_id.encoded(), origin);
        }
        debug!(message_id = message.key.id, attempt = message.attempts + 1, redelivered, "attempt started");

        let waited = Duration::from_millis(
            message.terms.age_ms.saturating_add((store.now() - message.created).max(0) as u64),
        );
        let (label, log) = (call.label(), config.telemetry.access_log);
        telemetry.record_wait(&mut call.envelope, &label, waited);
        let mut record = CallRecord::received(telemetry, log, Side::Inbound, &mut call.envelope, label);
        // Its publisher's call ended at the topic, and the broker makes this one.
        if let Recipient::Topic(topic) = &call.envelope.recipient
            && config.topics.get(topic).is_some_and(|policy| policy.transport.is_some())
        {
            record.set_peer(call.envelope.recipient.header().clone());
        }
        conventions::describe_request(Side::Inbound, &call, &record);
        conventions::describe_resolved(config, &call, &record);
        call.body.tap(record.request_excerpt());
        let handling = message.handling;
        let sent = boxed(|| {
            self.send_following_redirects(config, &mut call, post_to, handling, senders, &mut record)
        });
        let response = tokio::select! {
            biased;
            response = sent => response,
            () = task::cancellation(senders), if is_task || runs_workflow => {
                message.seen = true;
                return AttemptResult::Finished(Outcome::cancelled());
            }
        };
        record.ended(response.as_ref().err());
        let was_unseen = !message.seen;
        message.seen |= response.as_ref().err().is_none_or(|error| error.delivered == Delivered::Maybe);
        let report = message.last_attempt.insert(AttemptReport::from_record(&record).into());
        match response {
            Ok(AgentResponse::Reply(response, failure)) => {
                let reply =
                    failure.map(|_| ErrorReply::new(response.status().as_u16().into(), response.body()));
                debug!(message_id = message.key.id, status = response.status().as_u16(), "attempt answered");
                let attempts = message.attempts + 1;
                let result = match at_most_once || runs_workflow {
                    true => final_reply(&call.envelope, response, failure, attempts, was_unseen),
                    false => classify_reply(&call.envelope, response, failure, attempts, was_unseen),
                };
                // An outcome has the whole reply.
                report.reply = reply.filter(|_| !matches!(result, AttemptResult::Finished(_)));
                result
            }
            Ok(AgentResponse::UnfollowedRedirect(error)) => {
                // Without its body, which often repeats the `Location` and so may hold a credential.
                report.reply = Some(ErrorReply::new(report.status, &[]));
                AttemptResult::Finished(Outcome::dead_letter(&error, message.attempts + 1))
            }
            Err(error)
                if at_most_once && message.seen || runs_workflow && error.code == Code::AgentFailed =>
            {
                AttemptResult::Finished(Outcome::dead_letter(&error, message.attempts + 1))
            }
            Err(error) => classify_error(error, message.attempts),
        }
    }

    /// Returns the call and its `post_to`, but only once the store records that the agent may have seen it.
    async fn load(&self, message: &mut PendingMessage) -> Result<(Call, String)> {
        let seq = message.seq;
        let encoded = match message.cached.take() {
            Some(encoded) if message.is_seen_stored => encoded,
            _ => {
                let load = move |tx: &mut Tx| {
                    table::mark_seen(tx, seq)?;
                    table::load_message(tx, seq)
                };
                self.services.store.run(load).await?
            }
        };
        let mut stored = StoredMessage::read(encoded)?;
        let post_to = std::mem::take(&mut stored.post_to);
        Ok((stored.into_call(None, usize::MAX)?, post_to))
    }

    /// Sends the call to the agent, or to `post_to` if it is a callback. A task's `senders` get its reply's events.
    async fn send_following_redirects(
        &self,
        config: &Config,
        call: &mut Call,
        mut post_to: String,
        handling: Handling,
        senders: &watch::Receiver<SenderState>,
        record: &mut CallRecord,
    ) -> Result<AgentResponse> {
        let (inbound, followers) = (&self.services.inbound, handling.is_task.then_some(senders));
        let may_have_run = || !handling.at_most_once && senders.borrow().may_have_run_elsewhere();
        let (deadline, body) = (call.envelope.deadline, call.body.whole().cloned().unwrap_or_default());
        let mut redirects = 0;
        loop {
            let head = call.head.clone();
            let mut response = match &*post_to {
                "" => inbound.deliver(config, call, record, Some(&may_have_run)).await?,
                _ => {
                    timeout::until(deadline, Box::pin(self.callbacks.post(config, &post_to, call)), timed_out)
                        .await?
                }
            };
            let status = response.status();
            let location = match redirect::preserves_request(status) {
                true if redirects == MAX_REDIRECTS => Err("has redirected it too often"),
                true => redirect::location(config, &head, &post_to, response.headers()),
                false => Err("only 307 and 308 are followed"),
            };
            let why_not_followed = match location {
                Err(why) => why,
                Ok(location) => {
                    (call.head, call.body, redirects) = (head, body.clone().into(), redirects + 1);
                    if post_to.is_empty() {
                        call.head.target = Head::target(&location).map_err(unreadable)?;
                        Box::pin(redirect::admit(inbound, config, call)).await?;
                    } else {
                        call.head.headers.remove(CHECKED_URL);
                        post_to = location;
                    }
                    continue;
                }
            };
            record.responding(status);
            response.body_mut().tap(record.response_excerpt());
            // Not `timeout::until`: a reply that is whole is kept even past the deadline, or its message would run again.
            let (buffering, left) =
                (self.buffer_reply(response, followers), deadline.map(|at| at - Instant::now()));
            let mut response =
                timeout::within_or(left.unwrap_or(Duration::MAX), buffering, timed_out).await?;
            // The response to a callback is not in the agent's protocol.
            let speaks = if post_to.is_empty() { config.speaks() } else { Default::default() };
            let method = call.envelope.action.as_ref().map(HeaderText::encoded);
            let request = outcome::StoredRequest { speaks, method, body: &body };
            let failure = match response.extensions().get() {
                Some(KnownOutcome(failure)) => *failure,
                None => {
                    outcome::classify_stored(&request, response.status(), response.headers(), response.body())
                }
            };
            let is_converted = response.extensions().get::<KnownOutcome>().is_some();
            if followers.is_some()
                && is_converted
                && speaks == Speaks::A2a
                && !crate::inbound::runs_workflow(call)
            {
                response.headers_mut().insert(names::RESULT, HeaderValue::from_static("task"));
            }
            failure.into_iter().for_each(|failure| record.agent_failed(failure.into()));
            return Ok(match failure {
                Some(ReplyFailure::Status(_)) if status.is_redirection() => {
                    AgentResponse::UnfollowedRedirect(redirect::unfollowed(status, why_not_followed))
                }
                _ => AgentResponse::Reply(response, failure),
            });
        }
    }

    async fn buffer_reply(
        &self,
        mut response: Response<Body>,
        followers: Option<&watch::Receiver<SenderState>>,
    ) -> Result<Response<Bytes>> {
        if let Some(followers) = followers {
            response = Box::pin(task::relay_events(&self.services.buffer, response, followers)).await?;
        }
        let (head, mut body) = response.into_parts();
        let body = self.services.buffer.read_all(&mut body).await;
        let body = body.map_err(|error| error.about("the agent's reply").delivered(Delivered::Maybe))?;
        Ok(Response::from_parts(head, body))
    }
}

fn timed_out() -> Error {
    Code::Timeout.because("the reply did not come in time").delivered(Delivered::Maybe)
}

/// `was_unseen` says that no earlier attempt can have reached the agent.
fn classify_reply(
    request: &Envelope,
    response: Response<Bytes>,
    failure: Option<ReplyFailure>,
    attempts: u32,
    was_unseen: bool,
) -> AttemptResult {
    let status = response.status();
    let error = || {
        Code::AgentFailed.because(failure.unwrap_or(ReplyFailure::Status(status))).delivered(Delivered::Maybe)
    };
    match status.as_u16() {
        408 | 429 | 503 => {
            let retry_after =
                response.headers().get(RETRY_AFTER).and_then(|seconds| seconds.to_str().ok()?.parse().ok());
            AttemptResult::Unavailable(error(), retry_after.map(Duration::from_secs))
        }
        500.. => AttemptResult::Failed(error()),
        // As when the agent is stopped in the middle of a call.
        _ if failure == Some(ReplyFailure::Unanswered) => AttemptResult::Failed(error()),
        _ => final_reply(request, response, failure, attempts, was_unseen),
    }
}

fn final_reply(
    request: &Envelope,
    response: Response<Bytes>,
    failure: Option<ReplyFailure>,
    attempts: u32,
    was_unseen: bool,
) -> AttemptResult {
    // A tool's or a task's result is final, whatever it says.
    let is_result = response.extensions().get::<KnownOutcome>().is_some();
    let mut outcome = Outcome::from_response(request, response, attempts);
    // Any failure other than a refusal may have left the work half done.
    outcome.was_unseen = was_unseen && failure.is_none_or(ReplyFailure::is_refusal);
    outcome.is_promise &= failure.is_none() && !is_result;
    outcome.failure = failure.map(|failure| failure.to_string()).unwrap_or_default();
    AttemptResult::Finished(outcome)
}

fn classify_error(error: Error, attempts: u32) -> AttemptResult {
    match (error.code.class(), error.delivered) {
        (Class::Business, delivered) => AttemptResult::Finished(Outcome::dead_letter(
            &error,
            attempts + u32::from(delivered == Delivered::Maybe),
        )),
        (_, Delivered::No) => AttemptResult::Unavailable(error, None),
        (_, Delivered::Maybe) => AttemptResult::Failed(error),
    }
}
