//! Attempts a call at one recipient until it is answered, or a retry would be unsafe or pointless.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::Response;
use tokio::time::Instant;
use tower::retry::budget::Budget;

use super::adaptive_timeouts::SharedAdaptiveTimeout;
use super::attempt::{self, ActionInfo, AttemptOptions};
use super::fault;
use super::instance::Instance;
use super::picker::InstancePicker;
use super::timeouts::deadline_exceeded;
use crate::config::{On5xx, Seal};
use crate::envelope::{Agent, HeaderText};
use crate::error::{Class, Code, Delivered, Error, Result};
use crate::policy::backoff;
use crate::telemetry::{CallRecord, debug_call};
use crate::timeout;
use crate::transport::{Body, Call};

/// What decides whether a call may be sent again, to its recipient or to a fallback.
#[derive(Default)]
pub struct RetrySafety {
    /// Whether any attempt may have reached an agent.
    pub may_have_run: bool,
    pub idempotent: bool,
    /// Whether the last attempt failed for want of a healthy instance, so that waiting for one may help.
    pub no_healthy_instance: bool,
}

impl RetrySafety {
    pub const NOT_IDEMPOTENT: &str = "the agent may have seen the call, and it is not idempotent";

    pub fn may_repeat(&self) -> bool {
        self.idempotent || !self.may_have_run
    }
}

/// A response, and who gave it.
pub struct PeerResponse {
    pub response: Response<Body>,
    pub instance: Arc<Instance>,
    pub agent: Agent,
}

pub struct RetryLoop<'a> {
    pub picker: InstancePicker<'a>,
    pub call: &'a Call,
    pub record: &'a mut CallRecord,
    pub safety: &'a mut RetrySafety,
    /// Whether the call's deadline is its caller's own, and not the route's `total`.
    pub has_caller_deadline: bool,
    /// Present where the reply timeout is adaptive.
    pub adaptive_timeout: Option<Arc<SharedAdaptiveTimeout>>,
}

/// Why a failed attempt is not retried.
#[derive(Clone, Copy, Debug, PartialEq)]
enum NoRetry {
    PermanentError,
    NoInstance,
    NotIdempotent,
    BodyTooLong,
    AttemptsUsed,
    NoTimeLeft,
    SameSlowInstance,
    LongRetryAfter,
    BudgetSpent,
}

impl NoRetry {
    /// The reason for the log, and the config key that would change it.
    fn explain(self) -> (&'static str, Option<&'static str>) {
        match self {
            Self::PermanentError => ("the same call would fail again", None),
            Self::NoInstance => ("no instance is available", None),
            Self::NotIdempotent => (RetrySafety::NOT_IDEMPOTENT, Some("idempotent")),
            Self::BodyTooLong => ("the body is too long to be sent again", Some("limits.retry_body")),
            Self::AttemptsUsed => ("all attempts are used", Some("retry.attempts")),
            Self::NoTimeLeft => ("the deadline leaves no time", Some("timeouts.total")),
            Self::SameSlowInstance => ("the retry would go to an instance that has timed out", None),
            Self::LongRetryAfter => ("the instance asks for a longer wait", Some("retry.max_backoff")),
            Self::BudgetSpent => ("the retry budget is spent", Some("retry.budget")),
        }
    }
}

impl RetryLoop<'_> {
    pub async fn run(&mut self) -> Result<PeerResponse> {
        self.picker.view.retry_budget.deposit();
        let mut attempts = 0;
        loop {
            attempts += 1;
            let deadline = self.call.envelope.deadline;
            let error = match timeout::until(deadline, pin!(self.attempt()), deadline_exceeded).await {
                Ok(answered) => return Ok(answered),
                Err(error) => error,
            };
            self.record_failure(&error);
            if !Box::pin(self.back_off(attempts, &error)).await {
                return Err(error);
            }
            self.record.retried();
        }
    }

    async fn attempt(&mut self) -> Result<PeerResponse> {
        let too_long =
            || Code::TooLarge.because("the body is too long to be sent again").key("limits.retry_body");
        let mut body = self.call.body.try_clone().ok_or_else(too_long)?;
        let lease = self.picker.connect().await?;
        let (instance, agent) = (lease.instance.clone(), lease.agent().clone());
        let mut sealed = None;
        if let level @ (Seal::Sign | Seal::Encrypt) = self.picker.route.seal {
            let sealer = &self.picker.resources.sealer;
            let mut call = Box::new(sealer.seal_hop(self.call, body, level, &agent, &instance.seal_key())?);
            (body, sealed) = (std::mem::take(&mut call.body), Some(call));
        }
        self.record.started(instance.endpoint.address.as_str());

        // Assumed until known otherwise, as the deadline may end the attempt at any point.
        let had_run = std::mem::replace(&mut self.safety.may_have_run, true);
        let (mut action_info, InstancePicker { route, resources, .. }) =
            (ActionInfo::default(), &self.picker);
        let fault = fault::sample(route).inspect(|fault| resources.faults.record(fault, self.call));
        let options = AttemptOptions {
            timeouts: &route.timeouts,
            adaptive_timeout: self.adaptive_timeout.as_deref(),
            fault,
        };
        let call = sealed.as_deref().unwrap_or(self.call);
        let outcome = attempt::attempt(lease, call, body, options, &resources.buffer, &mut action_info).await;
        if let Some(action) = action_info.action {
            self.record.set_action(action);
        }
        let response = outcome.inspect_err(|error| {
            self.safety.may_have_run = had_run || error.delivered == Delivered::Maybe;
            self.safety.idempotent |= action_info.idempotent;
        })?;
        self.record_response(&instance, &response);
        Ok(PeerResponse { response, instance, agent })
    }

    fn record_response(&self, instance: &Arc<Instance>, response: &Response<Body>) {
        let policy = &self.picker.route.breaker;
        match (response.status().is_server_error(), policy.on_5xx) {
            (true, On5xx::Always) => instance.record_failure(policy),
            (true, On5xx::Spare) if self.picker.view.instances.has_spare(instance, Instant::now()) => {
                instance.record_5xx(policy)
            }
            _ => instance.record_agent_response(),
        }
        self.record.finished(Ok(response.status()));
        debug_call!(
            self.call.envelope.message_id,
            attempt = self.record.attempts(),
            status = response.status().as_u16(),
            "attempt answered"
        );
    }

    fn record_failure(&mut self, error: &Error) {
        self.record.finished(Err(error));
        debug_call!(
            self.call.envelope.message_id,
            attempt = self.record.attempts(),
            error = error.code.as_str(),
            key = error.key,
            delivered = error.delivered.as_str(),
            cause = error.detail,
            "attempt failed"
        );
        let Some(instance) = self.picker.current.take() else {
            self.safety.no_healthy_instance = self.is_outage(error);
            return;
        };
        let is_real = error.key.as_deref() != Some("fault");
        // Its greeting is about to say so, but the next attempt must not depend on which of the two comes first.
        if is_real && error.code == Code::AppUnreachable && error.delivered == Delivered::No {
            instance.mark_down();
        }
        self.safety.no_healthy_instance = is_real
            && match error.code {
                // A sidecar that exits may close its connection before a greeting has said that it is down.
                Code::Unreachable if error.delivered == Delivered::No && !instance.is_connected() => true,
                // A sidecar that drains answers `overloaded`.
                Code::Unreachable | Code::AppUnreachable | Code::Overloaded => instance.is_down(),
                _ => false,
            };
        let is_marked = |action: &HeaderText| {
            instance
                .greeting()
                .is_some_and(|greeting| greeting.idempotent.iter().any(|name| *name == action.decode()))
        };
        self.safety.idempotent |= self.call.envelope.action.as_ref().is_some_and(is_marked);
        match error.code.class() {
            // One caller's short deadline must not open the breaker for all.
            Class::System if self.has_caller_deadline && !self.has_time_for(Duration::ZERO) => {}
            Class::System => instance.record_failure(&self.picker.route.breaker),
            Class::Business => instance.record_sidecar_response(),
            Class::Retryable => {}
        }
        self.picker.tried.push(instance);
    }

    /// Whether a pick failed with `error` because the recipient's instances are gone or down.
    fn is_outage(&self, error: &Error) -> bool {
        let any_down = || self.picker.view.instances.weighted().any(|instance| instance.is_down());
        error.code == Code::UnknownAgent || error.code == Code::CircuitOpen && any_down()
    }

    /// Waits until the next attempt is due, or returns false if there is to be none.
    async fn back_off(&mut self, attempts: u32, error: &Error) -> bool {
        let id = &self.call.envelope.message_id;
        match self.retry_delay(attempts, error).await {
            Ok(delay) => {
                debug_call!(id, backoff_ms = delay.as_millis() as u64, "retrying");
                tokio::time::sleep(delay).await;
                true
            }
            Err(why) => {
                let (reason, key) = why.explain();
                debug_call!(id, reason, key, "not retrying");
                false
            }
        }
    }

    async fn retry_delay(&mut self, attempts: u32, error: &Error) -> Result<Duration, NoRetry> {
        let retry = &self.picker.route.retry;
        let require = |holds: bool, otherwise: NoRetry| holds.then_some(()).ok_or(otherwise);
        require(error.code.class() != Class::Business, NoRetry::PermanentError)?;
        require(!matches!(error.code, Code::UnknownAgent | Code::CircuitOpen), NoRetry::NoInstance)?;
        require(self.safety.may_repeat(), NoRetry::NotIdempotent)?;
        require(self.call.body.try_clone().is_some(), NoRetry::BodyTooLong)?;
        require(attempts < retry.attempts.get(), NoRetry::AttemptsUsed)?;
        require(self.has_time_for(Duration::ZERO), NoRetry::NoTimeLeft)?;

        let view = self.picker.resources.directory.view(self.picker.to, Instant::now(), true).await;
        self.picker.view = view.among(self.picker.view.backends.as_ref());
        let (next, _) = self.picker.pick().await.map_err(|error| {
            self.safety.no_healthy_instance |= self.is_outage(&error);
            NoRetry::NoInstance
        })?;
        let mut delay = backoff(attempts, retry.backoff.0, retry.max_backoff.0);
        if self.picker.tried.iter().any(|tried| Arc::ptr_eq(tried, &next)) {
            // Asking a slow instance again only adds to its load, and a long wait is for the caller to choose.
            require(error.code != Code::Timeout, NoRetry::SameSlowInstance)?;
            delay = delay.max(error.retry_after().unwrap_or_default());
            require(delay <= retry.max_backoff.0, NoRetry::LongRetryAfter)?;
        }
        require(self.has_time_for(delay), NoRetry::NoTimeLeft)?;
        require(self.picker.view.retry_budget.withdraw(), NoRetry::BudgetSpent)?;
        Ok(delay)
    }

    fn has_time_for(&self, delay: Duration) -> bool {
        self.call.envelope.deadline.is_none_or(|deadline| Instant::now() + delay < deadline)
    }
}
