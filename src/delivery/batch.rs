//! Sends one batch to one store, and records what the store says of each message.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use prost::Message as _;
use rusqlite::params;
use tokio::time::Instant;

use super::lane::{Held, Release, Ticket, release};
use super::message::Outcome;
use super::wire::{self, Batch, Event, Events, Item, Terms};
use super::{Delivery, millis};
use crate::config::Config;
use crate::context::InstanceId;
use crate::error::{Class, Delivered, Error, Result};
use crate::outbound::Place;
use crate::store::{Sql, Tx};

/// An acknowledgement only changes what a status shows, so it is recorded only if no outcome follows soon.
const ACK_DELAY: Duration = Duration::from_millis(25);

/// What the store has said of one message.
#[derive(Clone)]
enum News {
    Stored,
    Ended(Bytes),
    Returned(Release),
}

impl Delivery {
    /// Ties the messages to `store` on disk, before anything is sent. Returns once that is queued; a task
    /// does the rest. Without a `place`, the store is this sidecar's own.
    pub(super) async fn send_batch(
        self: &Arc<Self>,
        held: Held,
        store: InstanceId,
        place: Option<Place>,
        tickets: Vec<Ticket>,
    ) {
        let memory = self.memory.take(tickets.iter().map(|ticket| ticket.size).sum()).await;
        let taken = self.store.run(move |tx| {
            tickets
                .into_iter()
                .filter_map(|ticket| take(tx, ticket, store).transpose())
                .collect::<Sql<Vec<_>>>()
        });
        let delivery = self.clone();
        tokio::spawn(async move {
            let (config, taken) = match taken.await {
                Ok(taken) => (delivery.config.load_full(), taken),
                Err(error) => return held.lane.stumble(error),
            };
            let items = taken
                .iter()
                .map(|(ticket, message)| delivery.item(&config, &held, ticket, message))
                .collect();
            let max_event = config.limits.held_body.0 + wire::MAX_BYTES;
            let batch =
                Batch { store: store.0, origin: delivery.store.id.0, max_event: max_event as u64, items };
            let tickets = taken.into_iter().map(|(ticket, _)| Some(ticket)).collect();
            let response = match place {
                Some(place) => {
                    delivery.outbound.control(&place, wire::CONTROL, batch.encode_to_vec().into()).await
                }
                None => Ok(delivery.receive(&config, None, batch).await),
            };
            drop((memory, config));
            delivery.follow(held, tickets, response.map(|body| Events::new(body, max_event))).await;
        });
    }

    fn item(&self, config: &Config, held: &Held, ticket: &Ticket, message: &Bytes) -> Item {
        let route = config.outbound.get(held.lane.to.as_ref().unwrap_or(&config.agent));
        let timeouts = &route.actions.get(&ticket.action).unwrap_or(route).timeouts;
        let (policy, age) = (&config.delivery, (self.store.now() - ticket.created).max(0));
        let terms = Terms {
            life_ms: (millis(policy.max_age.0) - age).max(0) as u64,
            timeout_ms: timeouts
                .reply
                .0
                .into_iter()
                .chain(timeouts.total.0)
                .min()
                .map_or(0, |limit| millis(limit).max(1) as u64),
            max_attempts: policy.max_attempts.get(),
            failover_ms: millis(policy.failover.0) as u64,
            age_ms: age as u64,
        };
        let Ticket { round, resent, redelivered, cancel, .. } = *ticket;
        Item { message: message.clone(), terms, round, resent, redelivered, cancel }
    }

    /// `open` has a ticket for each message of the batch that is not settled yet.
    async fn follow(self: &Arc<Self>, mut held: Held, mut open: Vec<Option<Ticket>>, events: Result<Events>) {
        let error = match events {
            Ok(events) => match self.listen(&mut held, &mut open, events).await {
                Ok(()) => return,
                Err(error) => error.recode(crate::error::Code::Unreachable).delivered(Delivered::Maybe),
            },
            Err(error) => error,
        };
        let news = open
            .into_iter()
            .flatten()
            .map(|ticket| (refused(&held, &ticket, &error, !ticket.resent), ticket))
            .collect();
        self.record(news).await;
    }

    async fn listen(
        self: &Arc<Self>,
        held: &mut Held,
        open: &mut [Option<Ticket>],
        mut events: Events,
    ) -> Result<()> {
        let (mut stored, mut ack_due) = (vec![false; open.len()], None);
        while open.iter().any(Option::is_some) {
            let arrived = match ack_due {
                Some(due) => tokio::time::timeout_at(due, events.next()).await.unwrap_or(Ok(Vec::new())),
                None => events.next().await,
            };
            let mut news = Vec::new();
            for event in arrived.iter().flatten() {
                let index = event.index as usize;
                let Some(slot) = open.get_mut(index) else { continue };
                match slot.as_ref().and_then(|ticket| settled(held, ticket, event, stored[index])) {
                    Some(what) => news.extend(slot.take().map(|ticket| (what, ticket))),
                    None => {
                        stored[index] = true;
                        ack_due.get_or_insert_with(|| Instant::now() + ACK_DELAY);
                        held.lane.advance();
                    }
                }
            }
            let count = news.len();
            if ack_due.take_if(|due| *due <= Instant::now() || arrived.is_err()).is_some() {
                let acked = open
                    .iter()
                    .zip(&stored)
                    .filter_map(|(ticket, stored)| ticket.clone().filter(|_| *stored));
                news.extend(acked.map(|ticket| (News::Stored, ticket)));
            }
            if !news.is_empty() {
                self.record(news).await;
                held.settle(count);
            }
            arrived?;
        }
        Ok(())
    }

    async fn record(self: &Arc<Self>, news: Vec<(News, Ticket)>) {
        let (delivery, news) = (self.clone(), Arc::new(news));
        let record = move |tx: &mut Tx| {
            news.iter().try_for_each(|(what, ticket)| match what {
                News::Stored => tx
                    .execute("UPDATE outbox SET acked = 1 WHERE seq = ? AND state = 2", [ticket.seq])
                    .map(drop),
                News::Ended(outcome) => delivery.finish(tx, ticket.seq, ticket.round, outcome),
                News::Returned(how) => release(tx, ticket, *how),
            })
        };
        self.store.insist(record).await;
    }
}

/// Gives the message, unless it was cancelled since the lane read its ticket.
fn take(tx: &Tx, mut ticket: Ticket, store: InstanceId) -> Sql<Option<(Ticket, Bytes)>> {
    let read = "SELECT cancel, data FROM outbox JOIN blobs ON blobs.id = message WHERE seq = ? AND state = 1";
    let Some((cancel, message)) =
        tx.row(read, [ticket.seq], |row| Ok((row.get(0)?, row.get::<_, Vec<u8>>(1)?)))?
    else {
        return Ok(None);
    };
    tx.execute(
        "UPDATE outbox SET state = 2, store = ?, resent = 1 WHERE seq = ?",
        params![store.0 as i64, ticket.seq],
    )?;
    ticket.cancel = cancel;
    Ok(Some((ticket, message.into())))
}

/// What an event settles, if anything.
fn settled(held: &Held, ticket: &Ticket, event: &Event, was_stored: bool) -> Option<News> {
    match (&event.outcome, event.error()) {
        (Some(outcome), _) => Some(News::Ended(outcome.clone())),
        // A store that hands back what it had stored knows that it never ran, even if it was sent before.
        (None, Some(error)) => Some(refused(held, ticket, &error, !ticket.resent || was_stored)),
        (None, None) => None,
    }
}

/// `is_whole_story` says that no earlier sending can have left the message at the store.
fn refused(held: &Held, ticket: &Ticket, error: &Error, is_whole_story: bool) -> News {
    if error.code.class() == Class::Business {
        let delivered = if ticket.resent || ticket.redelivered { Delivered::Maybe } else { error.delivered };
        return News::Ended(Outcome::dead(&error.clone().delivered(delivered), 0).encode_to_vec().into());
    }
    held.lane.stumble(error.clone());
    News::Returned(if is_whole_story && error.delivered == Delivered::No {
        Release::Free
    } else {
        Release::Tied
    })
}
