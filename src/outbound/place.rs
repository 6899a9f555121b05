//! Finds a call its instance: the one that its conversation is at, or else the balancer's choice.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use tokio::time::Instant;

use super::Outbound;
use super::balance::Wish;
use super::directory::View;
use super::instance::{Instance, Link, Standing};
use crate::config::{Config, Route};
use crate::context::InstanceId;
use crate::envelope::Agent;
use crate::error::{Code, Error, Result};

/// How many instances are greeted at once in search of one id.
const SEARCH_WIDTH: usize = 16;

/// What ties a call to one instance, from the strongest tie to the weakest.
#[derive(Default)]
pub struct Ties<'a> {
    /// The id of the request that this call follows up.
    pub request: Option<&'a [u8]>,
    /// State of the agent's protocol, such as a task.
    pub state: Option<&'a [u8]>,
    pub session: Option<&'a [u8]>,
}

/// A call's search for an instance, over all its tries.
pub struct Search<'a> {
    pub config: &'a Config,
    pub route: &'a Route,
    pub to: &'a Agent,
    pub ties: Ties<'a>,
    pub view: Arc<View>,
    pub tried: Vec<Arc<Instance>>,
}

impl Outbound {
    /// Connects to an instance whose breaker lets the call pass.
    pub(super) async fn place(&self, search: &mut Search<'_>) -> Result<Link> {
        let mut passed_over = Vec::new();
        loop {
            let tied = match search.ties {
                Ties { request: None, state: None, session: None } => None,
                _ => Box::pin(self.tied(search)).await,
            };
            let now = Instant::now();
            let instance = match tied {
                Some(instance) => instance,
                None => self.choose(search, now)?.clone(),
            };
            let was_up = !instance.is_down();
            if !instance.admit(now) {
                continue;
            }
            let link = instance.link(search.route.timeouts.connect.0).await.inspect_err(|_| {
                instance.failed(&search.route.breaker);
                search.tried.push(instance.clone());
            })?;
            // Its greeting has only now said that its agent is down, so choose again with that known.
            if was_up
                && instance.is_down()
                && search.view.instances.iter().nth(1).is_some()
                && !passed_over.contains(&instance.endpoint)
            {
                passed_over.push(instance.endpoint.clone());
                continue;
            }
            if let (Some(session), Some(id)) = (search.ties.session, instance.id()) {
                self.context.conversations.pin(search.to, session, id);
            }
            return Ok(link);
        }
    }

    /// The instance that the call is tied to, if that one can still serve it.
    async fn tied(&self, search: &Search<'_>) -> Option<Arc<Instance>> {
        let Search { to, ties, view, .. } = search;
        let request = ties.request.and_then(|id| self.context.requests.find(to, id));
        let state = || ties.state.and_then(|state| self.context.conversations.find(to, state));
        let instance = match request.or_else(state) {
            Some(id) => self.find(view, id, search.route.timeouts.connect.0).await?,
            // A session follows its split, so that a canary can be undone at once.
            None => view.instances.find(self.context.conversations.find(to, ties.session?)?, true)?.clone(),
        };
        (instance.standing(Instant::now()) == Standing::Up).then_some(instance)
    }

    /// The instance with this id, which may take greeting those that are not known yet.
    pub(super) async fn find(
        &self,
        view: &View,
        id: InstanceId,
        timeout: Option<Duration>,
    ) -> Option<Arc<Instance>> {
        if view.instances.find(id, false).is_none() {
            let untried: Vec<_> =
                view.instances.iter().filter(|instance| instance.is_untried()).cloned().collect();
            let greet = |instance: Arc<Instance>| async move {
                instance.link(timeout).await.is_ok() && instance.id() == Some(id)
            };
            futures_util::stream::iter(untried)
                .map(greet)
                .buffer_unordered(SEARCH_WIDTH)
                .any(std::future::ready)
                .await;
        }
        view.instances.find(id, false).cloned()
    }

    pub(super) fn choose<'a>(&self, search: &'a Search, now: Instant) -> Result<&'a Arc<Instance>> {
        let wish = Wish { session: search.ties.session, tried: &search.tried };
        search.view.instances.choose(&wish, now).map_err(|wait| match wait {
            Some(wait) => {
                let cause = format!("every instance of {} has failed too often, and is rested", search.to);
                Code::CircuitOpen.because(cause).key("breaker").retry_in(wait)
            }
            None => self.unknown(search),
        })
    }

    fn unknown(&self, Search { config, to, view, .. }: &Search) -> Error {
        let split = if view.instances.is_split { ", in the versions of its split," } else { "" };
        let cause = match &view.failure {
            Some(failure) => format!("{to} cannot be looked up: {failure}"),
            None => format!(
                "{to}{split} is not in {}; is its sidecar running?",
                self.directory.discovery.sources(config)
            ),
        };
        Code::UnknownAgent.because(cause).key("discovery")
    }
}
