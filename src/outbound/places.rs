//! For the outbox, which must know a message's instance before it sends, and does its own retrying.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::uri::Authority;
use http::{HeaderMap, HeaderValue};
use tokio::time::Instant;

use super::attempt::{self, Terms};
use super::instance::Instance;
use super::search::{Search, Ties};
use super::{Outbound, fault};
use crate::config::{Breaker, Config, Fault, Seal, Timeouts};
use crate::context::InstanceId;
use crate::envelope::{Agent, names};
use crate::error::{Class, Code, Result};
use crate::transport::{Body, Call, Head};

/// An instance that has just been reached.
#[derive(Clone)]
pub struct Place {
    pub id: InstanceId,
    instance: Arc<Instance>,
    connect: Option<Duration>,
    breaker: Breaker,
}

pub enum Sought {
    Found(Place),
    Away,
    /// A new store has taken its place, so it will not come back.
    Replaced,
}

/// The instances of one recipient.
pub struct Places<'a>(Search<'a>);

impl Outbound {
    pub async fn places<'a>(&'a self, config: &'a Config, to: &'a Agent) -> Places<'a> {
        let view = self.directory.view(to, Instant::now(), false).await;
        Places(Search::new(self, config, config.outbound.get(to), to, view))
    }

    /// `call`, whose body is whole, sealed for the sidecar at `place`.
    pub fn seal_for(&self, place: &Place, mut call: Call, level: Seal) -> Result<Call> {
        let (body, instance) = (std::mem::take(&mut call.body), &place.instance);
        self.sealer.seal_hop(&call, body, level, &instance.endpoint.agent, &instance.seal_key())
    }

    /// Posts `body` to the sidecar at `place` itself, and gives the response's body.
    pub async fn control(
        &self,
        place: &Place,
        control: &'static str,
        body: Bytes,
        fault: Option<Fault>,
    ) -> Result<Body> {
        let link = place.instance.link(place.connect).await?;
        let headers = HeaderMap::from_iter([(names::CONTROL, HeaderValue::from_static(control))]);
        let head = Head::for_message(Authority::from_static("sidecar"), HeaderMap::new());
        let answer = async {
            let request = attempt::request(&head, headers, body.into())?;
            let (timeouts, fault) = (Timeouts::default(), fault.map(fault::as_error));
            let terms = Terms { timeouts: &timeouts, pace: None, fault: fault.as_ref() };
            let (mut response, _) = attempt::exchange(&link, request, terms).await?;
            attempt::check(&mut response, &self.holder).await.map(|()| response)
        };
        match answer.await {
            Ok(response) => {
                place.instance.succeeded();
                Ok(response.into_body().keeping(link))
            }
            Err(error) => {
                if error.code.class() == Class::System {
                    place.instance.failed(&place.breaker);
                }
                Err(error)
            }
        }
    }
}

impl Places<'_> {
    /// The instance that a direct call of this session would go to.
    pub async fn choose(&self, session: Option<&str>) -> Result<Place> {
        let ties = Ties { session: session.map(str::as_bytes), ..Ties::default() };
        let mut search = Search { ties, ..self.0.clone() };
        let link = search.link().await.inspect_err(|_| {
            search.awaited.iter().for_each(|instance| instance.failed(&search.route.breaker))
        })?;
        self.place(&link.instance).ok_or_else(|| Code::Unreachable.because("it sent no greeting"))
    }

    /// The instance with this id, whatever its agent's health and its breaker say.
    pub async fn seek(&self, id: InstanceId) -> Sought {
        let (view, connect) = (&self.0.view, self.0.route.timeouts.connect.0);
        // Starts the rechecks of those that are down, any of which may have come back as another.
        view.instances.iter().for_each(|instance| _ = instance.standing(Instant::now()));
        if let Some(instance) = self.0.find(id).await
            && instance.link(connect).await.is_ok()
            && let Some(place) = self.place(&instance).filter(|place| place.id == id)
        {
            return Sought::Found(place);
        }
        if view.instances.iter().filter_map(|instance| instance.id()).any(|other| other.replaces(id)) {
            Sought::Replaced
        } else {
            Sought::Away
        }
    }

    fn place(&self, instance: &Arc<Instance>) -> Option<Place> {
        let route = self.0.route;
        Some(Place {
            id: instance.id()?,
            instance: instance.clone(),
            connect: route.timeouts.connect.0,
            breaker: route.breaker.clone(),
        })
    }
}
