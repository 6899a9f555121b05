//! One direct call, from its route to its response: resolve, send with retries, wait for an instance, fall back.
//!
//! Rare steps are boxed, as the future of every call has room for its largest step.

use std::pin::pin;
use std::sync::Arc;

use http::{HeaderValue, Response, StatusCode};
use serde_json::Value;
use tokio::time::Instant;

use super::directory::RecipientView;
use super::instance::Instance;
use super::picker::{Affinity, InstancePicker, pin_session};
use super::resources::Resources;
use super::retry::{PeerResponse, RetryLoop, RetrySafety};
use super::timeouts::deadline_exceeded;
use super::{action, replicas, service};
use crate::config::{Config, Fallback, FixedReply, HopEncoding, ReplyTimeout, Route, Seal, Speaks};
use crate::envelope::{Agent, HeaderText, Recipient, names};
use crate::error::{Class, Delivered, Error, Result};
use crate::payload::hop;
use crate::protocol::a2a::methods::LIST;
use crate::protocol::a2a::{ListTasksCall, MergedPageToken};
use crate::protocol::affinity::{AffinityLearner, OnAffinityKey};
use crate::protocol::{self, RequestInfo};
use crate::telemetry::{CallRecord, debug_call};
use crate::transport::{self, Body, Call};
use crate::{seal, timeout};

pub struct OutboundCall<'a> {
    resources: &'a Resources,
    config: &'a Config,
    call: &'a mut Call,
    record: &'a mut CallRecord,
    /// The policy in force: the recipient's route, or that of one of its `actions`.
    route: &'a Route,
    /// The deadline that the call came with, before `timeouts.total` was applied.
    caller_deadline: Option<Instant>,
    safety: RetrySafety,
    is_fallback: bool,
}

/// How a wait for a healthy instance ended.
enum Wait {
    Recovered,
    TimedOut,
    Skipped,
}

impl<'a> OutboundCall<'a> {
    pub fn new(
        resources: &'a Resources,
        config: &'a Config,
        route: &'a Route,
        call: &'a mut Call,
        record: &'a mut CallRecord,
    ) -> Self {
        let (caller_deadline, safety) = (call.envelope.deadline, RetrySafety::default());
        Self { resources, config, call, record, route, caller_deadline, safety, is_fallback: false }
    }

    /// Sends the call to one recipient, and waits for a healthy instance if it has none.
    pub async fn send_to(&mut self, to: &Agent) -> Result<Response<Body>> {
        let (route, start) = (self.route, Instant::now());
        // Only an agent that takes calls can get a later reply.
        if self.config.app.is_some() {
            self.resources.context.sent.insert(to, self.call.envelope.message_id.encoded());
        }
        if self.call.body.whole().is_none() {
            Box::pin(self.wait_to_stream(to, start)).await;
        }
        let outcome = match self.resolve_and_send(to, start).await {
            Err(error) => Box::pin(self.wait_and_resend(to, route, start, error)).await,
            response => response,
        };
        let delivered = if self.safety.may_have_run { Delivered::Maybe } else { Delivered::No };
        outcome.map_err(|error| qualify_key(error, to).delivered(delivered))
    }

    async fn resolve_and_send(&mut self, to: &Agent, start: Instant) -> Result<Response<Body>> {
        let (view, speaks, mut info) = self.resolve(to, start).await?;
        if replicas::needs_replica_lookup(&view, speaks, self.call, &info)
            && let Some(response) = Box::pin(self.consult_replicas(to, &view, speaks, &mut info)).await?
        {
            return Ok(response);
        }
        if self.route.seal != Seal::None && !seal::is_stream(&self.call.head) {
            Box::pin(self.buffer_body()).await?;
        }
        let answered = match self.route.encoding {
            HopEncoding::MessagePack => Box::pin(self.send_packed(to, view, &info)).await?,
            _ => self.retry_loop(to, view, &info).run().await?,
        };
        Ok(self.watch_response(to, speaks, &info, answered))
    }

    /// Finds the recipient's instances and protocol, reads the request in that protocol, and applies the policy
    /// of its action.
    async fn resolve(
        &mut self,
        to: &Agent,
        start: Instant,
    ) -> Result<(Arc<RecipientView>, Speaks, RequestInfo)> {
        let (resources, route) = (self.resources, self.route);
        // The method is not known until an instance has greeted, so the policy for the path bounds that wait.
        self.apply_policy(action::policy(route, self.call, &[]), start);
        let (deadline, policy) = (self.call.envelope.deadline, self.route);
        let (view, speaks, info) = timeout::until(
            deadline,
            pin!(async {
                let view = resources.directory.view(to, start, false).await;
                let view = view.among(self.call.envelope.backends());
                let speaks = replicas::recipient_protocol(&view, policy).await;
                Ok((view, speaks, protocol::inspect(speaks, &resources.buffer, self.call).await))
            }),
            deadline_exceeded,
        )
        .await?;
        protocol::conventions::describe_message(speaks, self.call, self.record);
        if !info.actions.is_empty() {
            self.apply_policy(action::policy(route, self.call, &info.actions), start);
        }
        self.safety.idempotent |= is_idempotent(route, self.call, speaks, &info);
        debug_call!(
            self.call.envelope.message_id,
            %to,
            action = &*self.record.action().decode(),
            policy = policy_key(self.config, route, self.route),
            speaks = speaks.as_str(),
            instances = view.instances.iter().count(),
            idempotent = self.safety.idempotent,
            "route chosen"
        );
        Ok((view, speaks, info))
    }

    /// Puts `route` in force, with its `timeouts.total` counted from `start`.
    fn apply_policy(&mut self, route: &'a Route, start: Instant) {
        let total = route.timeouts.total.0.map(|total| start + total);
        self.call.envelope.deadline = self.caller_deadline.into_iter().chain(total).min();
        self.route = route;
    }

    /// Returns the merged response to A2A's `ListTasks`, which all replicas answer together. For any other call it
    /// looks up the replica that has the task, session or request which the call names.
    async fn consult_replicas(
        &mut self,
        to: &Agent,
        view: &Arc<RecipientView>,
        speaks: Speaks,
        info: &mut RequestInfo,
    ) -> Result<Option<Response<Body>>> {
        let (picker, call) = (InstancePicker::new(self.resources, self.route, to, view.clone()), &*self.call);
        let deadline = call.envelope.deadline;
        if speaks == Speaks::A2a
            && info.actions == [LIST]
            && let Some(listing) =
                call.body.whole().and_then(|body| ListTasksCall::parse(&call.head, body.clone()))
            && !call.head.is_for_message()
            && let Some(token) = MergedPageToken::parse(&listing.page_token)?
            && (view.instances.has_replicas() || !token.is_first_page())
        {
            debug_call!(call.envelope.message_id, "merging the task lists of all replicas");
            self.record.set_action(HeaderText::from_encoded(LIST));
            self.record.started(to.as_str());
            let listed =
                timeout::until(deadline, picker.list_tasks(call, &listing, token), deadline_exceeded).await;
            self.record.finished(listed.as_ref().map(Response::status));
            self.safety.may_have_run |= !listed.as_ref().is_err_and(|error| error.delivered == Delivered::No);
            self.safety.no_healthy_instance = listed.is_err() && view.instances.are_all_down();
            let mut response = listed?;
            protocol::outcome::watch(speaks, &mut response, self.record);
            return Ok(Some(response));
        }
        if view.instances.has_replicas() {
            let locate = async {
                replicas::locate(picker, speaks, call, info).await;
                Ok(())
            };
            timeout::until(deadline, pin!(locate), deadline_exceeded).await?;
        }
        Ok(None)
    }

    /// A seal covers the whole body.
    async fn buffer_body(&mut self) -> Result<()> {
        let read = self.resources.buffer.read_request(&mut self.call.body);
        self.call.body = timeout::until(self.call.envelope.deadline, read, deadline_exceeded).await?.into();
        Ok(())
    }

    /// Sends the payload as MessagePack. The call gets its JSON back afterwards, as a fallback may need that.
    async fn send_packed(
        &mut self,
        to: &Agent,
        view: Arc<RecipientView>,
        info: &RequestInfo,
    ) -> Result<PeerResponse> {
        let (limits, buffer, deadline) =
            (&self.config.limits, &self.resources.buffer, self.call.envelope.deadline);
        let pack = async { Ok(hop::pack_request(limits, buffer, self.call).await) };
        let unpacked = timeout::until(deadline, pack, deadline_exceeded).await?;
        let answered = self.retry_loop(to, view, info).run().await;
        unpacked.restore(self.call);
        let answered = answered?;
        self.safety.may_have_run = true;
        Ok(PeerResponse {
            response: hop::unpack_response(limits, buffer, answered.response).await?,
            ..answered
        })
    }

    fn retry_loop<'b>(
        &'b mut self,
        to: &'b Agent,
        view: Arc<RecipientView>,
        info: &'b RequestInfo,
    ) -> RetryLoop<'b> {
        let (call, route) = (&*self.call, self.route);
        let adaptive_timeout = (route.timeouts.reply == ReplyTimeout::Adaptive).then(|| {
            let method = info.actions.first().map(String::as_str);
            self.resources.adaptive_timeouts.for_call(self.config, &route.timeouts, to, call, method)
        });
        RetryLoop {
            picker: InstancePicker {
                affinity: Affinity::of(call, info),
                message_id: Some(&call.envelope.message_id),
                ..InstancePicker::new(self.resources, route, to, view)
            },
            call,
            record: self.record,
            safety: &mut self.safety,
            has_caller_deadline: call.envelope.deadline == self.caller_deadline,
            adaptive_timeout,
        }
    }

    /// Reads the response as it streams past, for the agent's failures and for the ids that pin later calls.
    fn watch_response(
        &mut self,
        to: &Agent,
        speaks: Speaks,
        info: &RequestInfo,
        answered: PeerResponse,
    ) -> Response<Body> {
        let PeerResponse { mut response, instance, agent } = answered;
        self.call.envelope.recipient = Recipient::Agent(agent);
        // The reply of a skill is not in its agent's protocol: its status tells the outcome.
        let is_plain_reply = matches!(speaks, Speaks::Mcp | Speaks::A2a)
            && self.call.head.is_for_message()
            && info.actions.is_empty()
            && !protocol::progress::is_stream(response.headers());
        protocol::outcome::watch(
            if is_plain_reply { Speaks::Http } else { speaks },
            &mut response,
            self.record,
        );
        // Only a success pins a context. A call with a bad token also had its lookup refused, and so may be at a
        // replica that does not have the context.
        if let Some(context) = &info.session
            && response.status().is_success()
            && !self.record.has_agent_failed()
        {
            pin_session(&self.resources.context.conversations, to, context.as_bytes(), &instance);
        }
        // A skill call without a session starts one, in which its sender may answer the task's question.
        if speaks == Speaks::A2a && self.call.head.is_for_message() && self.call.envelope.session_id.is_none()
        {
            pin_session(
                &self.resources.context.conversations,
                to,
                self.call.envelope.session().encoded(),
                &instance,
            );
        }
        match AffinityLearner::for_request(speaks, &self.call.head, &info.actions) {
            Some(learner) => learner.watch(response, self.pin_to(&instance)),
            None => response,
        }
    }

    fn pin_to(&self, instance: &Instance) -> OnAffinityKey {
        let (context, agent, id) =
            (self.resources.context.clone(), instance.endpoint.agent.clone(), instance.id());
        Box::new(move |key| {
            id.into_iter().for_each(|id| context.conversations.pin(&agent, key.table_key().as_bytes(), id))
        })
    }

    /// Unless its Service takes the call, sends it again each time that an instance recovers. It starts over from the
    /// recipient's `route`, since only an instance can say what its agent speaks, and so which action's policy applies.
    async fn wait_and_resend(
        &mut self,
        to: &Agent,
        route: &'a Route,
        start: Instant,
        mut error: Error,
    ) -> Result<Response<Body>> {
        while std::mem::take(&mut self.safety.no_healthy_instance)
            && self.safety.may_repeat()
            && self.call.body.try_clone().is_some()
        {
            if let Some(outcome) = self.resend_around_mesh(to).await {
                return outcome;
            }
            match self.wait_for_instance(to, start).await {
                Wait::Recovered => {}
                Wait::Skipped if self.call.envelope.backends().is_none() => break,
                // The Service may have chosen the pod that is gone. For a call to only some pods, which cannot
                // wait, this is the one second chance.
                _ => return self.resend_around_mesh(to).await.unwrap_or(Err(error)),
            }
            self.route = route;
            self.record.retried();
            match self.resolve_and_send(to, start).await {
                Err(next) => error = next,
                response => return response,
            }
        }
        Err(error)
    }

    async fn resend_around_mesh(&mut self, to: &Agent) -> Option<Result<Response<Body>>> {
        let Self { resources, config, route, call, record, safety, .. } = self;
        service::resend_around_mesh(resources, config, &route.timeouts, to, call, record, safety).await
    }

    /// A long body can be sent only once, so it waits before its first attempt if no instance is healthy.
    async fn wait_to_stream(&mut self, to: &Agent, start: Instant) {
        let route = self.route;
        if self.resources.directory.last_view(to).is_some_and(|view| view.instances.are_all_down()) {
            self.apply_policy(action::policy(route, self.call, &[]), start);
            self.wait_for_instance(to, start).await;
            self.route = route;
        }
    }

    /// Waits for up to `timeouts.wait`.
    async fn wait_for_instance(&mut self, to: &Agent, start: Instant) -> Wait {
        let (wait, envelope) = (self.route.timeouts.wait.0, &self.call.envelope);
        let outage = if wait.is_zero() {
            Err("`timeouts.wait` is zero")
        } else if self.is_fallback || self.route.fallback.is_some() {
            Err("a route with a fallback does not wait")
        } else if envelope.backends().is_some() {
            Err("a call to only some of an agent's pods does not wait")
        } else {
            self.resources.outages.join(to).ok_or("too many recipients are down at once")
        };
        let outage = match outage {
            Ok(outage) => outage,
            Err(reason) => {
                debug_call!(envelope.message_id, reason, "not waiting for a healthy instance");
                return Wait::Skipped;
            }
        };
        // Also counted from the call's start, or an agent that keeps crashing would make it wait for ever.
        let limit = outage.since.min(start) + wait;
        let (limit, key) = match envelope.deadline {
            Some(deadline) if deadline < limit => (deadline, "timeouts.total"),
            _ => (limit, "timeouts.wait"),
        };
        let time_left = limit.saturating_duration_since(Instant::now());
        debug_call!(
            envelope.message_id,
            limit_ms = time_left.as_millis() as u64,
            key,
            "waiting for a healthy instance"
        );
        let recovered = outage.ends_by(limit).await;
        debug_call!(envelope.message_id, recovered, "wait ended");
        match recovered {
            true => Wait::Recovered,
            false if time_left.is_zero() => Wait::Skipped,
            false => Wait::TimedOut,
        }
    }

    /// Takes the route's `fallback` after a system error, if the call is safe to repeat.
    pub async fn fall_back(&mut self, error: Error) -> Result<Response<Body>> {
        let (Some(fallback), id) = (&self.route.fallback, &self.call.envelope.message_id) else {
            return Err(error);
        };
        let obstacle = match error.code.class() {
            Class::System if self.safety.may_repeat() => None,
            Class::System => Some(RetrySafety::NOT_IDEMPOTENT),
            _ => Some("the error is not of the class `system`"),
        };
        if let Some(reason) = obstacle {
            debug_call!(id, reason, "not falling back");
            return Err(error);
        }
        let mut response = match fallback {
            Fallback::Fixed(reply) => {
                debug_call!(id, to = "a fixed reply", error = error.code.as_str(), "falling back");
                let mut response = fixed_response(reply);
                protocol::outcome::watch(Speaks::default(), &mut response, self.record);
                response
            }
            Fallback::Agent(other) => {
                debug_call!(id, to = other.as_str(), error = error.code.as_str(), "falling back");
                (self.route, self.is_fallback) = (self.config.outbound.get(other), true);
                self.call.envelope.service = None;
                let both =
                    |second: Error| second.about(format_args!("{}; then the fallback failed", error.detail));
                self.send_to(other).await.map_err(both)?
            }
        };
        response.headers_mut().insert(names::FALLBACK, HeaderValue::from_static(error.code.as_str()));
        Ok(response)
    }
}

/// The config key of `policy`, which is `route` or one of its `actions`. Only for the log.
fn policy_key(config: &Config, route: &Route, policy: &Route) -> String {
    let key = config.outbound.iter().find(|(_, other)| std::ptr::eq(*other, route)).map(|(key, _)| key);
    let key = key.unwrap_or_else(|| "default".into());
    match route.actions.iter().find(|(_, other)| std::ptr::eq(*other, policy)) {
        Some((action, _)) => format!("outbound.{key}.actions.{action}"),
        None => format!("outbound.{key}"),
    }
}

fn is_idempotent(route: &Route, call: &Call, speaks: Speaks, info: &RequestInfo) -> bool {
    let is_marked = match &info.actions[..] {
        [] => action::policy(route, call, &[]).idempotent,
        // A batch is only as safe as its least safe member.
        methods => methods.chunks(1).all(|method| action::policy(route, call, method).idempotent),
    };
    is_marked || info.idempotent || protocol::has_idempotent_method(speaks, &call.head)
}

/// Makes a key of the route, such as `timeouts.reply`, a full config key.
fn qualify_key(error: Error, to: &Agent) -> Error {
    match error.key.clone().filter(|key| key.starts_with("timeouts.") || key == "breaker" || key == "fault") {
        Some(key) => error.key(format!("outbound.{to}.{key}")),
        None => error,
    }
}

fn fixed_response(reply: &FixedReply) -> Response<Body> {
    let status = StatusCode::from_u16(reply.status).unwrap_or_default();
    match &reply.body {
        Value::Null => transport::response(status, "text/plain; charset=utf-8", ""),
        Value::String(text) => transport::response(status, "text/plain; charset=utf-8", text.clone()),
        json => transport::response(status, "application/json", json.to_string()),
    }
}
