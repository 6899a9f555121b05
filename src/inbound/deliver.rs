//! Hands an admitted call to the agent.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either};
use http::{Method, Response};

use super::app::AppClient;
use super::loops::Queueing;
use super::upload::Upload;
use super::{Inbound, mcp, runs_workflow, skills, stdio};
use crate::config::{Config, Speaks};
use crate::context::Chain;
use crate::envelope::{ANONYMOUS, Envelope, HeaderText, names};
use crate::error::{Code, Delivered, Result};
use crate::future::boxed;
use crate::protocol::affinity::{AffinityLearner, OnAffinityKey};
use crate::telemetry::{CallRecord, debug_call};
use crate::transport::{Body, Call, Head};
use crate::{payload, protocol, timeout};

impl Inbound {
    /// Waits for a permit under the concurrency limit, then for the agent's response to start. After the first
    /// wait, a durable message is marked as redelivered if it `may_have_run` elsewhere by then.
    pub async fn deliver(
        &self,
        config: &Config,
        call: &mut Call,
        record: &mut CallRecord,
        may_have_run: Option<&(dyn Fn() -> bool + Sync)>,
    ) -> Result<Response<Body>> {
        if runs_workflow(call) {
            return Box::pin(self.run_workflow(config, call, record)).await;
        }
        let app = self.app(config)?;
        self.health.check_ready()?;
        let chain = Chain::take(&call.envelope, &mut call.head.headers);
        let queueing = self.loops.check(config, &call.envelope, &chain, || match self.limiter.is_full() {
            true => self.chains.active_ancestors(&call.envelope, &chain),
            false => 0,
        })?;
        let requirements =
            if payload::is_inspected(config) { payload::ReplyRequirements::take(config, call) } else { None };
        let learner = AffinityLearner::for_request(config.speaks(), &call.head, &[record.action().encoded()]);

        let (deadline, reached_agent) = (call.envelope.deadline, AtomicBool::new(false));
        let mut outcome = {
            let work = pin!(async {
                let mut permit = match queueing {
                    Queueing::Normal => self.limiter.acquire(&config.inbound, &call.envelope).await?,
                    Queueing::Bypass => self.limiter.acquire_over_limit(),
                };
                if may_have_run.is_some_and(|may_have_run| may_have_run()) {
                    call.envelope.mark_redelivered();
                }
                let active = self.chains.serve(&call.envelope, chain, &mut call.head.headers);
                record.started(if app.stdio.is_some() { "stdio" } else { app.config.url.address.as_str() });
                reached_agent.store(true, Relaxed);
                let (is_get, upload) = (call.head.method == Method::GET, Upload::of(&mut call.body));
                let exchange = pin!(self.forward(&app, config, call));
                let response = match upload {
                    None => exchange.await,
                    Some(upload) => Box::pin(upload.during(exchange, &mut permit)).await,
                };
                let response =
                    permit.release_on_answer(response, is_get)?.map(|body| body.with_guard(active));
                match requirements {
                    None => Ok(response),
                    Some(requirements) => boxed(|| requirements.apply(&self.buffer, response)).await,
                }
            });
            let timed_out = || {
                let delivered = if reached_agent.load(Relaxed) { Delivered::Maybe } else { Delivered::No };
                let cause = "the call's time ran out at its recipient";
                Code::Timeout.because(cause).key("timeouts.total").delivered(delivered)
            };
            timeout::until(deadline, work, timed_out).await
        };

        self.record_outcome(config, call, record, &mut outcome);
        match learner {
            Some(learner) => outcome.map(|response| learner.watch(response, self.issued_id_learner())),
            None => outcome,
        }
    }

    /// Calls the agent in the form that it speaks.
    pub(super) fn forward<'a>(
        &'a self,
        app: &'a AppClient,
        config: &'a Config,
        call: &'a mut Call,
    ) -> impl Future<Output = Result<Response<Body>>> {
        if skills::is_converted(config.speaks()) {
            let (envelope, is_skill_call) = (&call.envelope, call.head.headers.contains_key(names::SKILL));
            // An agent that acts for several users may use one session of its own for them all.
            let user = if is_skill_call { envelope.user.as_ref() } else { envelope.calling_user() };
            match user.cloned() {
                Some(user) if app.stdio.is_some() => {
                    let id = if user.is_anonymous() { ANONYMOUS } else { user.id() };
                    call.head.headers.insert(names::USER_ID, HeaderText::from_encoded(id).into());
                }
                Some(user) if !is_skill_call => {
                    return Either::Left(self.forward_for_user(app, config, call, user).boxed());
                }
                _ => {}
            }
            if is_skill_call {
                return Either::Left(self.deliver_skill_call(app, config, call));
            } else if app.stdio.is_some() && call.head.method == Method::POST {
                let exchange = async move {
                    self.refuse_anonymous_list(config, call).await?;
                    stdio::replace_own_meta(&self.buffer, call).await?;
                    self.forward_request(app, config, call).await
                };
                return Either::Left(exchange.boxed());
            }
        } else if config.speaks() == Speaks::Http && call.envelope.calling_user().is_some() {
            return Either::Left(self.forward_http_for_user(app, config, call).boxed());
        }
        self.forward_request(app, config, call)
    }

    /// For a call that is a request in the agent's own protocol.
    pub(super) fn forward_request<'a>(
        &'a self,
        app: &'a AppClient,
        config: &'a Config,
        call: &'a mut Call,
    ) -> Either<BoxFuture<'a, Result<Response<Body>>>, impl Future<Output = Result<Response<Body>>>> {
        let Self { buffer, serves_card, mcp_rules, .. } = self;
        if config.speaks() == Speaks::Mcp {
            return Either::Left(FutureExt::boxed(mcp::exchange(
                app,
                config,
                buffer,
                serves_card,
                mcp_rules.load_full(),
                call,
            )));
        }
        let send = move |head, body| app.send(head, body);
        Either::Right(protocol::forward_to_agent(&app.config, config, buffer, serves_card, call, send))
    }

    fn record_outcome(
        &self,
        config: &Config,
        call: &Call,
        record: &mut CallRecord,
        outcome: &mut Result<Response<Body>>,
    ) {
        record.finished(outcome.as_ref().map(Response::status));
        match outcome {
            Ok(response) => {
                debug_call!(call.envelope.message_id, status = response.status().as_u16(), "agent answered");
                self.health.agent_answered();
                protocol::outcome::watch(config.speaks(), response, record);
            }
            Err(error) => {
                debug_call!(
                    call.envelope.message_id,
                    error = error.code.as_str(),
                    key = error.key,
                    cause = error.detail,
                    "no answer from the agent"
                );
                if error.code == Code::AppUnreachable {
                    self.health.check_soon();
                }
            }
        }
    }

    fn issued_id_learner(&self) -> OnAffinityKey {
        let issued = self.issued.clone();
        Box::new(move |key| issued.insert(key.digest()))
    }

    /// Sends the agent a request of this sidecar's own, such as a callback, exactly as it is.
    pub async fn post(
        &self,
        config: &Config,
        envelope: &Envelope,
        mut head: Head,
        body: Body,
    ) -> Result<Response<Body>> {
        let app = self.app(config)?;
        let permit = self.limiter.acquire(&config.inbound, envelope).await?;
        // So that the calls which the agent makes for it are the user's too.
        let serve = || self.chains.serve(envelope, Chain::default(), &mut head.headers);
        let active = envelope.user.is_some().then(serve);
        let response = app.send(head, body).await;
        permit.release(&response);
        response.map(|response| response.map(|body| body.with_guard(active)))
    }
}
