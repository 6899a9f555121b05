//! A lane empties the outbox toward one recipient. Each has its own task and window, so a slow or absent
//! recipient holds up no other, and only a window's worth of its backlog is ever in memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use prost::Message as _;
use rusqlite::params;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::message::Outcome;
use super::outbox::session_of;
use super::wire::{MAX_BYTES, MAX_ITEMS};
use super::{Delivery, millis};
use crate::config::Config;
use crate::context::InstanceId;
use crate::envelope::{Agent, Priority};
use crate::error::{Code, Error};
use crate::outbound::{Place, Sought};
use crate::policy::backoff;
use crate::store::{Sql, Tx};

/// Messages that may be at the recipient without an outcome.
const WINDOW: usize = 1024;
/// High priority may pass a full window by this many.
const HIGH_EXTRA: usize = 256;
/// Messages that may wait in memory for a replica that is away.
const MAX_PARKED: usize = 16 * WINDOW;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LAST_PAUSE: Duration = Duration::from_secs(1);
/// A lane with nothing to do ends after this long.
const LINGER: Duration = Duration::from_secs(30);

pub struct Lane {
    pub name: String,
    /// None for a lane into this sidecar's own inbox.
    pub to: Option<Agent>,
    wake: Notify,
    in_window: AtomicUsize,
    parked: AtomicUsize,
    trouble: Mutex<Trouble>,
}

#[derive(Default)]
struct Trouble {
    last: Option<Error>,
    failures: u32,
    pause_until: Option<Instant>,
}

/// What a lane knows of a message without loading it.
#[derive(Clone)]
pub struct Ticket {
    pub seq: i64,
    pub round: u32,
    pub size: usize,
    pub created: i64,
    pub action: String,
    session: Option<String>,
    store: Option<InstanceId>,
    pub resent: bool,
    pub redelivered: bool,
    pub cancel: bool,
}

/// Counts messages in one of a lane's bounds, until they are settled or it is dropped.
pub struct Held {
    pub lane: Arc<Lane>,
    count: usize,
    counter: fn(&Lane) -> &AtomicUsize,
}

impl Held {
    fn new(lane: &Arc<Lane>, count: usize, counter: fn(&Lane) -> &AtomicUsize) -> Self {
        counter(lane).fetch_add(count, Relaxed);
        Self { lane: lane.clone(), count, counter }
    }

    pub fn settle(&mut self, count: usize) {
        let count = count.min(self.count);
        self.count -= count;
        (self.counter)(&self.lane).fetch_sub(count, Relaxed);
        self.lane.wake.notify_one();
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.settle(self.count);
    }
}

impl Lane {
    /// Notes a failure, and pauses the lane for what the error asks or else for longer each time.
    pub fn stumble(&self, error: Error) {
        let mut trouble = self.trouble.lock();
        trouble.failures = trouble.failures.saturating_add(1);
        let pause = error.retry_after().unwrap_or_else(|| backoff(trouble.failures, FIRST_PAUSE, LAST_PAUSE));
        trouble.pause_until = Some(Instant::now() + pause.clamp(FIRST_PAUSE, LAST_PAUSE));
        if trouble.last.as_ref().is_none_or(|last| last.code != error.code) {
            tracing::warn!(
                peer = self.name,
                error = error.code.as_str(),
                cause = error.detail,
                "durable messages wait"
            );
        }
        trouble.last = Some(error);
    }

    /// The recipient has stored a message.
    pub fn advance(&self) {
        let mut trouble = self.trouble.lock();
        if trouble.pause_until.is_none_or(|until| until + LAST_PAUSE < Instant::now()) {
            *trouble = Trouble::default();
        }
    }

    pub fn last_error(&self) -> Option<Error> {
        self.trouble.lock().last.clone()
    }
}

/// What is to become of the messages of one pass.
#[derive(Default)]
struct Plan {
    send: Vec<(InstanceId, Option<Place>, Vec<Ticket>)>,
    park: HashMap<InstanceId, Vec<Ticket>>,
    end: Vec<(Ticket, Outcome)>,
}

impl Delivery {
    /// Tells a lane that it has work, and starts it if it is not running.
    pub(super) fn wake(self: &Arc<Self>, name: &str) {
        let mut lanes = self.lanes.lock();
        if let Some(lane) = lanes.get(name) {
            return lane.wake.notify_one();
        }
        let (in_window, parked, trouble) = Default::default();
        let lane = Arc::new(Lane {
            name: name.to_owned(),
            to: name.parse().ok(),
            wake: Notify::new(),
            in_window,
            parked,
            trouble,
        });
        lanes.insert(name.to_owned(), lane.clone());
        tokio::spawn(self.clone().drive(lane));
    }

    async fn drive(self: Arc<Self>, lane: Arc<Lane>) {
        loop {
            let pause = lane.trouble.lock().pause_until;
            if let Some(until) = pause.filter(|until| *until > Instant::now()) {
                tokio::time::sleep_until(until).await;
            }
            match self.pass(&lane).await {
                Ok(true) => continue,
                Ok(false) => {}
                Err(error) => {
                    lane.stumble(error);
                    continue;
                }
            }
            while tokio::time::timeout(LINGER, lane.wake.notified()).await.is_err() {
                // Under the lock that `wake` takes, so that no wake-up is lost.
                let mut lanes = self.lanes.lock();
                if futures_util::FutureExt::now_or_never(lane.wake.notified()).is_some() {
                    break;
                }
                if Arc::strong_count(&lane) == 2 {
                    lanes.remove(&lane.name);
                    return;
                }
            }
        }
    }

    /// Takes the next ready messages in hand. Says whether there may be more.
    async fn pass(self: &Arc<Self>, lane: &Arc<Lane>) -> Result<bool, Error> {
        let (in_window, name) = (lane.in_window.load(Relaxed), lane.name.clone());
        let (limit, lowest) =
            if in_window < WINDOW { (WINDOW, Priority::Low) } else { (WINDOW + HIGH_EXTRA, Priority::High) };
        let room = limit.saturating_sub(in_window).min(MAX_ITEMS);
        if room == 0 || lane.parked.load(Relaxed) >= MAX_PARKED {
            return Ok(false);
        }
        let tickets = self.store.run(move |tx| ready(tx, &name, lowest, room)).await?;
        let (config, is_full) = (self.config.load_full(), tickets.len() == room);
        let (plan, trouble) = self.plan(&config, lane, tickets).await;

        for (ticket, outcome) in &plan.end {
            let (delivery, &Ticket { seq, round, .. }, outcome) =
                (self.clone(), ticket, outcome.encode_to_vec().into());
            drop(self.store.run(move |tx| delivery.finish(tx, seq, round, &outcome)));
        }
        for (store, tickets) in plan.park {
            let (held, seqs) = (
                Held::new(lane, tickets.len(), |lane| &lane.parked),
                Vec::from_iter(tickets.iter().map(|t| t.seq)),
            );
            let take = move |tx: &mut Tx| {
                seqs.iter().try_for_each(|seq| {
                    tx.execute("UPDATE outbox SET state = 2 WHERE seq = ? AND state = 1", [seq]).map(drop)
                })
            };
            self.store.run(take).await?;
            tokio::spawn(self.clone().await_store(held, store, tickets));
        }
        for (store, place, tickets) in plan.send {
            let mut rest = &tickets[..];
            while !rest.is_empty() {
                let mut bytes = 0;
                let count = rest
                    .iter()
                    .take_while(|ticket| (bytes += ticket.size, bytes <= MAX_BYTES).1)
                    .count()
                    .max(1);
                let held = Held::new(lane, count, |lane| &lane.in_window);
                self.send_batch(held, store, place.clone(), rest[..count].to_vec()).await;
                rest = &rest[count..];
            }
        }
        match trouble {
            Some(error) if plan.end.is_empty() => Err(error),
            _ => Ok(is_full || trouble.is_some()),
        }
    }

    /// Also gives the reason why some messages must stay where they are.
    async fn plan(&self, config: &Config, lane: &Lane, tickets: Vec<Ticket>) -> (Plan, Option<Error>) {
        let (mut plan, mut trouble) = (Plan::default(), None::<Error>);
        let places = match &lane.to {
            Some(to) if !tickets.is_empty() => Some(self.outbound.places(config, to).await),
            _ => None,
        };
        for ticket in tickets {
            if let Some(outcome) = self.is_over(config, lane, &ticket) {
                plan.end.push((ticket, outcome));
                continue;
            }
            let found = match (&places, ticket.store) {
                (None, _) => None,
                (Some(_), Some(store)) if plan.park.contains_key(&store) => {
                    plan.park.entry(store).or_default().push(ticket);
                    continue;
                }
                (Some(places), Some(store)) => match places.seek(store).await {
                    Sought::Found(place) => Some(place),
                    Sought::Away | Sought::Replaced => {
                        plan.park.entry(store).or_default().push(ticket);
                        continue;
                    }
                },
                (Some(_), None) if trouble.is_some() => continue,
                (Some(places), None) => {
                    match places.choose(ticket.session.as_deref().map(session_of)).await {
                        Ok(place) => Some(place),
                        Err(error) => {
                            trouble = Some(error);
                            continue;
                        }
                    }
                }
            };
            let store = found.as_ref().map_or(self.store.id, |place| place.id);
            match plan.send.iter_mut().find(|(known, ..)| *known == store) {
                Some((.., tickets)) => tickets.push(ticket),
                None => plan.send.push((store, found, vec![ticket])),
            }
        }
        (plan, trouble)
    }

    /// The outcome of a message that need not be sent. One that a store may have is for that store to judge.
    fn is_over(&self, config: &Config, lane: &Lane, ticket: &Ticket) -> Option<Outcome> {
        let max_age = config.delivery.max_age;
        if ticket.resent {
            None
        } else if ticket.cancel {
            Some(Outcome::cancelled())
        } else if self.store.now() - ticket.created >= millis(max_age.0) {
            let last =
                lane.last_error().map(|error| format!("; the last error was {error}")).unwrap_or_default();
            let error = Code::Expired
                .because(format!("it was not delivered within {max_age}{last}"))
                .key("delivery.max_age");
            Some(Outcome::dead(
                &if ticket.redelivered { error.delivered(crate::error::Delivered::Maybe) } else { error },
                0,
            ))
        } else {
            None
        }
    }

    /// Holds messages that are tied to a store until it is back, or until they may go elsewhere.
    async fn await_store(self: Arc<Self>, held: Held, store: InstanceId, tickets: Vec<Ticket>) {
        let (since, Some(to)) = (Instant::now(), &held.lane.to) else { return };
        let oldest = tickets.iter().map(|ticket| ticket.created).min().unwrap_or_default();
        let mut looks = 0;
        let is_back = loop {
            let config = self.config.load_full();
            let policy = &config.delivery;
            match self.outbound.places(&config, to).await.seek(store).await {
                Sought::Found(_) => break true,
                Sought::Replaced => break false,
                // Even past `max_age`, or the next of its session could overtake it at a store that comes back.
                Sought::Away if since.elapsed() >= policy.failover.0 => break false,
                Sought::Away
                    if self.store.now() - oldest >= millis(policy.max_age.0)
                        && !tickets.iter().any(|t| t.resent) =>
                {
                    break false;
                }
                Sought::Away => looks += 1,
            }
            tokio::time::sleep(backoff(looks, FIRST_PAUSE, LAST_PAUSE)).await;
        };
        if !is_back {
            tracing::warn!(peer = held.lane.name, %store, messages = tickets.len(), "failover: a store is gone, and its messages go elsewhere");
        }
        let how = if is_back { Release::Tied } else { Release::FailedOver };
        self.store.insist(move |tx| tickets.iter().try_for_each(|ticket| release(tx, ticket, how))).await;
    }
}

fn ready(tx: &Tx, lane: &str, lowest: Priority, most: usize) -> Sql<Vec<Ticket>> {
    let next = "SELECT seq, round, size, created, action, session, store, resent, redelivered, cancel FROM outbox
                WHERE state = 1 AND lane = ? AND priority >= ? AND forget IS NULL ORDER BY priority DESC, seq LIMIT ?";
    tx.rows(next, params![lane, lowest as u8, most as i64], |row| {
        Ok(Ticket {
            seq: row.get(0)?,
            round: row.get(1)?,
            size: row.get::<_, i64>(2)? as usize,
            created: row.get(3)?,
            action: row.get(4)?,
            session: row.get(5)?,
            store: row.get::<_, Option<i64>>(6)?.map(|store| InstanceId(store as u64)),
            resent: row.get(7)?,
            redelivered: row.get(8)?,
            cancel: row.get(9)?,
        })
    })
}

/// What is known of a message that goes back from its lane's hands to being ready.
#[derive(Clone, Copy)]
pub enum Release {
    /// Its store may have it, so it goes only there.
    Tied,
    /// Its store does not have it and never ran it.
    Free,
    /// Its store is given up for lost, with whatever it did.
    FailedOver,
}

pub fn release(tx: &Tx, ticket: &Ticket, how: Release) -> Sql<()> {
    let update = match how {
        Release::Tied => "UPDATE outbox SET state = 1 WHERE seq = ? AND round = ? AND state = 2",
        Release::Free => "UPDATE outbox SET state = 1, store = NULL, resent = 0, acked = 0 WHERE seq = ? AND round = ? AND state = 2",
        Release::FailedOver => {
            "UPDATE outbox SET state = 1, store = NULL, redelivered = redelivered OR resent, resent = 0, acked = 0
             WHERE seq = ? AND round = ? AND state = 2"
        }
    };
    tx.execute(update, params![ticket.seq, ticket.round]).map(drop)
}
