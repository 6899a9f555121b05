//! Sends a call to a peer: find, try, retry, fall back.

mod attempt;
mod balance;
mod directory;
mod instance;
mod place;
mod places;

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Response, StatusCode};
use serde_json::Value;
use tokio::time::Instant;
use tower::retry::budget::Budget;

use self::attempt::Notes;
use self::directory::{Directory, View};
pub use self::instance::Dialer;
use self::instance::Instance;
use self::place::{Search, Ties};
pub use self::places::{Place, Sought};
use crate::config::{self, Config, Fallback, FixedReply, On5xx, Route, Speaks};
use crate::context::Context;
use crate::discovery::Discovery;
use crate::envelope::{Agent, Recipient, Text, names};
use crate::error::{Class, Code, Delivered, Error, Result};
use crate::policy::backoff;
use crate::protocol::{self, Meaning};
use crate::telemetry::{Gauges, Record};
use crate::transport::{self, Body, Call, Holder};

pub struct Outbound {
    directory: Arc<Directory>,
    context: Arc<Context>,
    holder: Holder,
}

/// How a call has fared so far.
#[derive(Default)]
struct Tally {
    tries: u32,
    /// Whether any try may have reached an agent.
    may_have_run: bool,
    idempotent: bool,
}

impl Tally {
    fn may_repeat(&self) -> bool {
        self.idempotent || !self.may_have_run
    }
}

impl Outbound {
    pub fn new(
        config: config::Live,
        discovery: Arc<Discovery>,
        dialer: Dialer,
        context: Arc<Context>,
        holder: Holder,
    ) -> Self {
        Self { directory: Arc::new(Directory::new(config, discovery, dialer)), context, holder }
    }

    /// Sends `call`, whose body must have been made ready by `Body::keep`. After a response, the envelope's
    /// recipient is the agent that gave it.
    pub async fn send(
        &self,
        config: &Config,
        to: &Agent,
        call: &mut Call,
        record: &mut Record,
    ) -> Result<Response<Body>> {
        let (own_deadline, mut tally) = (call.envelope.deadline, Tally::default());
        let (route, outcome) = self.send_to(config, to, call, record, &mut tally).await;
        let (error, fallback) = match (outcome, &route.fallback) {
            (Err(error), Some(fallback)) if error.code.class() == Class::System && tally.may_repeat() => {
                (error, fallback)
            }
            (outcome, _) => return outcome,
        };
        let mut response = match fallback {
            Fallback::Fixed(reply) => fixed(reply),
            Fallback::Agent(other) => {
                // The route's total is spent, perhaps, but the caller's own deadline still holds.
                call.envelope.deadline = own_deadline;
                tally = Tally { tries: 0, ..tally };
                let (_, outcome) = Box::pin(self.send_to(config, other, call, record, &mut tally)).await;
                outcome.map_err(|second| {
                    second.about(format_args!("{}; then the fallback failed", error.detail))
                })?
            }
        };
        response.headers_mut().insert(names::FALLBACK, HeaderValue::from_static(error.code.as_str()));
        Ok(response)
    }

    /// Also gives the policy that applied, which may be an action's.
    async fn send_to<'a>(
        &self,
        config: &'a Config,
        to: &Agent,
        call: &mut Call,
        record: &mut Record,
        tally: &mut Tally,
    ) -> (&'a Route, Result<Response<Body>>) {
        let (start, own_deadline, whole_route) =
            (Instant::now(), call.envelope.deadline, config.outbound.get(to));
        let deadline = |route: &Route| {
            own_deadline.into_iter().chain(route.timeouts.total.0.map(|total| start + total)).min()
        };
        let mut route = for_action(whole_route, call, &Meaning::default());
        let prepare = async {
            let view = self.directory.view(to, start, false).await;
            let speaks = speaks(&view, route).await;
            Ok((view, speaks, protocol::meaning(speaks, &self.holder, call).await))
        };
        let outcome = match within(deadline(route), prepare).await {
            Ok((view, speaks, meaning)) => {
                route = for_action(whole_route, call, &meaning);
                call.envelope.deadline = deadline(route);
                tally.idempotent |= route.idempotent || meaning.idempotent || call.head.is_idempotent();
                let envelope = &call.envelope;
                let ties = Ties {
                    request: envelope.correlation_id.as_ref().map(Text::spelling),
                    state: meaning.state.as_deref().map(str::as_bytes),
                    session: envelope
                        .session_id
                        .as_ref()
                        .map(Text::spelling)
                        .or(meaning.session.as_deref().map(str::as_bytes)),
                };
                let mut search = Search { config, route, to, ties, view, tried: Vec::new() };
                let tried =
                    within(envelope.deadline, self.try_until_done(&mut search, call, record, tally)).await;
                tried.map(|(response, instance, agent)| {
                    call.envelope.recipient = Recipient::Agent(agent);
                    protocol::follow(speaks, &meaning, response, || self.learner(&instance))
                })
            }
            Err(error) => Err(error),
        };
        let delivered = if tally.may_have_run { Delivered::Maybe } else { Delivered::No };
        (route, outcome.map_err(|error| in_route(error, to).delivered(delivered)))
    }

    async fn try_until_done(
        &self,
        search: &mut Search<'_>,
        call: &Call,
        record: &mut Record,
        tally: &mut Tally,
    ) -> Result<(Response<Body>, Arc<Instance>, Agent)> {
        search.view.budget.deposit();
        loop {
            tally.tries += 1;
            let error = match self.try_once(search, call, record, tally).await {
                Ok(answered) => return Ok(answered),
                Err(error) => error,
            };
            record.finished(Err(&error));
            let Some(wait) = Box::pin(self.next_try(search, call, tally, &error)).await else {
                return Err(error);
            };
            tokio::time::sleep(wait).await;
            record.retried();
        }
    }

    async fn try_once(
        &self,
        search: &mut Search<'_>,
        call: &Call,
        record: &mut Record,
        tally: &mut Tally,
    ) -> Result<(Response<Body>, Arc<Instance>, Agent)> {
        let too_long =
            || Code::TooLarge.because("the body is too long to be sent again").key("limits.retry_body");
        let body = call.body.try_clone().ok_or_else(too_long)?;
        let link = self.place(search).await?;
        let (instance, route) = (link.instance.clone(), search.route);
        let agent = link
            .connection
            .tls
            .as_ref()
            .map_or(&instance.endpoint.agent, |session| &session.peer.agent)
            .clone();
        record.started(instance.endpoint.address.as_str());

        // Assumed until known otherwise, as the deadline may end the try at any point.
        let had_run = std::mem::replace(&mut tally.may_have_run, true);
        let mut notes = Notes::default();
        let outcome = attempt::attempt(link, call, body, &route.timeouts, &self.holder, &mut notes).await;
        if let Some(action) = notes.action {
            record.name(action);
        }
        match outcome {
            Ok(response) => {
                let counts = |rule| {
                    rule == On5xx::Always
                        || rule == On5xx::Spare && search.view.instances.has_spare(&instance, Instant::now())
                };
                match response.status().is_server_error() && counts(route.breaker.on_5xx) {
                    true => instance.failed(&route.breaker),
                    false => instance.succeeded(),
                }
                record.finished(Ok(response.status()));
                Ok((response, instance, agent))
            }
            Err(error) => {
                tally.may_have_run = had_run || error.delivered == Delivered::Maybe;
                let is_marked = |action: &Text| {
                    instance.greeting().is_some_and(|greeting| {
                        greeting.idempotent.iter().any(|name| *name == action.decode())
                    })
                };
                tally.idempotent |= notes.idempotent || call.envelope.action.as_ref().is_some_and(is_marked);
                match error.code.class() {
                    Class::System => instance.failed(&route.breaker),
                    Class::Business => instance.succeeded(),
                    Class::Retryable => {}
                }
                search.tried.push(instance);
                Err(error)
            }
        }
    }

    /// How long to wait before another try, if there is to be one.
    async fn next_try(
        &self,
        search: &mut Search<'_>,
        call: &Call,
        tally: &Tally,
        error: &Error,
    ) -> Option<Duration> {
        let retry = &search.route.retry;
        let is_final = error.code.class() == Class::Business
            || matches!(error.code, Code::UnknownAgent | Code::CircuitOpen);
        if is_final
            || tally.tries >= retry.attempts.get()
            || !tally.may_repeat()
            || call.body.try_clone().is_none()
        {
            return None;
        }
        search.view = self.directory.view(search.to, Instant::now(), true).await;
        let next = self.choose(search, Instant::now()).ok()?;
        let is_fresh = !search.tried.iter().any(|tried| Arc::ptr_eq(tried, next));
        let mut wait = backoff(tally.tries, retry.backoff.0, retry.max_backoff.0);
        match (error.code, error.retry_after()) {
            _ if is_fresh
                && search.ties.state.is_none()
                && search.ties.request.is_none()
                && search.ties.session.is_none() => {}
            // Asking a slow instance again only adds to its load.
            (Code::Timeout, _) if !is_fresh => return None,
            (_, Some(asked)) if asked > retry.max_backoff.0 => return None,
            (_, Some(asked)) => wait = wait.max(asked),
            (_, None) => {}
        }
        let has_time = call.envelope.deadline.is_none_or(|deadline| Instant::now() + wait < deadline);
        (has_time && search.view.budget.withdraw()).then_some(wait)
    }

    fn learner(&self, instance: &Instance) -> protocol::Learn {
        let (context, agent, id) = (self.context.clone(), instance.endpoint.agent.clone(), instance.id());
        Box::new(move |state| {
            id.into_iter().for_each(|id| context.conversations.pin(&agent, state.as_bytes(), id))
        })
    }

    pub fn report(&self, gauges: &mut Gauges) {
        let instances = self.directory.all_instances();
        let mut each = |name, help, value: fn(&Instance) -> f64| {
            let labels = |at: &Instance| {
                vec![("peer", at.endpoint.agent.to_string()), ("address", at.endpoint.address.to_string())]
            };
            gauges.each(name, help, instances.iter().map(|instance| (labels(instance), value(instance))));
        };
        each(
            "breaker_state",
            "0 closed, 1 half open, 2 open",
            |instance| f64::from(instance.breaker() as u8),
        );
        each("instance_up", "0 while an instance is known to be down", |instance| {
            f64::from(!instance.is_down())
        });
    }
}

/// What the recipient's agent speaks. On first contact that takes a greeting.
async fn speaks(view: &View, route: &Route) -> Speaks {
    let known = || view.instances.iter().find_map(|instance| instance.greeting());
    let mut greeting = known();
    if greeting.is_none()
        && let Some(instance) = view.instances.iter().find(|instance| instance.is_untried())
    {
        let _ = Box::pin(instance.link(route.timeouts.connect.0)).await;
        greeting = known();
    }
    greeting.and_then(|greeting| greeting.speaks.parse().ok()).unwrap_or_default()
}

fn for_action<'a>(route: &'a Route, call: &Call, meaning: &Meaning) -> &'a Route {
    if route.actions.is_empty() {
        return route;
    }
    let named = call.envelope.action.as_ref().map(Text::decode);
    let action =
        named.as_deref().or(meaning.actions.first().map(String::as_str)).unwrap_or(call.head.path_action());
    route.actions.get(action).unwrap_or(route)
}

async fn within<T>(deadline: Option<Instant>, work: impl Future<Output = Result<T>>) -> Result<T> {
    let work = std::pin::pin!(work);
    match deadline {
        None => work.await,
        Some(deadline) if deadline <= Instant::now() => Err(attempt::past_deadline()),
        Some(deadline) => {
            tokio::time::timeout_at(deadline, work).await.unwrap_or_else(|_| Err(attempt::past_deadline()))
        }
    }
}

/// Spells out a key that belongs to the route.
fn in_route(error: Error, to: &Agent) -> Error {
    match error.key.clone().filter(|key| key.starts_with("timeouts.") || key == "breaker") {
        Some(key) => error.key(format!("outbound.{to}.{key}")),
        None => error,
    }
}

fn fixed(reply: &FixedReply) -> Response<Body> {
    let status = StatusCode::from_u16(reply.status).unwrap_or_default();
    match &reply.body {
        Value::Null => transport::response(status, "text/plain; charset=utf-8", ""),
        Value::String(text) => transport::response(status, "text/plain; charset=utf-8", text.clone()),
        json => transport::response(status, "application/json", json.to_string()),
    }
}
