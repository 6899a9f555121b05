//! Takes a batch into the inbox: admits each message, syncs it, and has its sender listen for the outcome.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use prost::Message as _;
use rusqlite::params;
use tokio::sync::mpsc;

use super::message::{Key, Message, Outcome, unreadable};
use super::outbox::ROW_SIZE;
use super::pending::{Listener, Pending};
use super::wire::{self, Batch, Event, Item, Terms};
use super::{Delivery, millis};
use crate::config::Config;
use crate::context::InstanceId;
use crate::envelope::{Agent, Recipient};
use crate::error::{Code, Delivered, Result};
use crate::store::{Sql, Totals, Tx};
use crate::telemetry::{Record, Side};
use crate::transport::headers::check_limits;
use crate::transport::{Body, Call};

/// Messages of all senders that may be in the inbox without an outcome. Each has a task.
const MAX_PENDING: usize = 16_384;
/// The stored outcomes that one batch may load.
const MAX_LOADED: usize = 8 << 20;
/// A message up to this size stays in memory for its first attempt.
const SMALL: usize = 4 << 10;

/// A message that has been admitted.
struct Arrival {
    index: u32,
    key: Key,
    item: Item,
    /// The call as the agent will get it.
    call: Call,
    /// Set for a message that needs no agent.
    outcome: Option<Outcome>,
}

pub fn account(sender: &str) -> String {
    format!("from {sender}")
}

impl Delivery {
    /// Answers the batch in `body` from the proven `peer`.
    pub async fn receive_from(
        self: &Arc<Self>,
        config: &Config,
        peer: &Agent,
        mut body: Body,
    ) -> Result<Body> {
        self.inbound.check_open(config)?;
        // Each message is admitted on its own; this only keeps a stranger's batch from being held.
        if !config.inbound.allow.iter().any(|rule| rule.from.covers(peer)) {
            return Err(Code::Forbidden
                .because(format!("{peer} may not call {}", config.agent))
                .key("inbound.allow"));
        }
        let batch = Batch::decode(self.batches.hold_request(&mut body).await?).map_err(unreadable)?;
        if batch.store != self.store.id.0 {
            return Err(Code::Unreachable.because("another store is at this address now"));
        }
        if batch.items.len() > wire::MAX_ITEMS {
            return Err(Code::TooLarge.because(format!("a batch has at most {} messages", wire::MAX_ITEMS)));
        }
        Ok(self.receive(config, Some(peer), batch).await)
    }

    /// Gives the stream of events. Without a `peer`, the batch is from this sidecar's own outbox.
    pub(super) async fn receive(
        self: &Arc<Self>,
        config: &Config,
        peer: Option<&Agent>,
        batch: Batch,
    ) -> Body {
        // It holds at most two events for each message.
        let (events, mut stream) = mpsc::unbounded_channel();
        let (origin, max_event) = (InstanceId(batch.origin), batch.max_event as usize);
        let mut arrivals = Vec::with_capacity(batch.items.len());
        for (index, item) in (0..).zip(batch.items) {
            match self.admit(config, peer, index, item).await {
                Ok(arrival) => arrivals.push(arrival),
                Err(error) => drop(events.send(Event::refused(index, &error))),
            }
        }
        let (delivery, indexes, listener) =
            (self.clone(), Vec::from_iter(arrivals.iter().map(|a| a.index)), events.clone());
        let stored = self.store.run(move |tx| {
            let mut loaded = 0;
            arrivals.into_iter().try_for_each(|arrival| {
                let listener = Listener { events: listener.clone(), index: arrival.index, max_event };
                delivery.take_in(tx, arrival, origin, listener, &mut loaded)
            })
        });
        if let Err(error) = stored.await {
            indexes.into_iter().for_each(|index| drop(events.send(Event::refused(index, &error))));
        }

        let mut stop = Box::pin(self.stopped.clone().cancelled_owned());
        let events = futures_util::stream::poll_fn(move |cx| match stream.poll_recv(cx) {
            std::task::Poll::Pending => stop.as_mut().poll(cx).map(|()| None),
            event => event,
        });
        Body::stream(events.ready_chunks(wire::MAX_ITEMS).map(|events| {
            let mut chunk = Vec::new();
            events.iter().for_each(|event| _ = event.encode_length_delimited(&mut chunk));
            Ok(Bytes::from(chunk))
        }))
    }

    async fn admit(
        self: &Arc<Self>,
        config: &Config,
        peer: Option<&Agent>,
        index: u32,
        mut item: Item,
    ) -> Result<Arrival> {
        let message = Message::read(item.message.clone())?;
        let (timeout_ms, max_id) =
            (message.timeout_ms, if peer.is_some() { config.limits.id.0 } else { usize::MAX });
        let mut call = message.into_call(peer, max_id)?;
        let (key, mut outcome) = (Key::at_receiver(&call), None);
        if peer.is_some() {
            outcome = self.admit_call(config, &mut call).await.inspect_err(|error| {
                let label = call.label();
                Record::received(
                    &self.telemetry,
                    config.telemetry.access_log,
                    Side::Inbound,
                    &mut call.envelope,
                    label,
                )
                .ended(Some(error));
            })?;
            item.message = Message::of(&call).encode_to_vec().into();
        } else {
            self.inbound.check_open(config)?;
        }
        let (terms, policy) = (&mut item.terms, &config.delivery);
        terms.life_ms = terms.life_ms.min(millis(policy.max_age.0) as u64);
        terms.max_attempts = terms.max_attempts.min(policy.max_attempts.get());
        terms.timeout_ms = [terms.timeout_ms, timeout_ms]
            .into_iter()
            .filter(|&ms| ms > 0)
            .min()
            .unwrap_or(0)
            .min(u32::MAX.into());
        terms.failover_ms = terms.failover_ms.min(u32::MAX.into());
        Ok(Arrival { index, key, item, call, outcome })
    }

    /// The same admission as a direct call's. Gives an outcome if the message is only a reply to one of ours.
    async fn admit_call(self: &Arc<Self>, config: &Config, call: &mut Call) -> Result<Option<Outcome>> {
        if let Recipient::Agent(to) = &mut call.envelope.recipient {
            *to = config.agent.clone();
        }
        check_limits(&call.head.headers, &config.limits, 0)?;
        // The head did not pass an HTTP parser here, so its framing is not to be trusted.
        let body = self.holder.hold_request(&mut call.body).await?;
        crate::transport::headers::remove_where(&mut call.head.headers, |name| {
            name.as_str().starts_with("sidecar-")
                || matches!(name.as_str(), "transfer-encoding" | "connection" | "upgrade" | "expect")
        });
        if !body.is_empty() || call.head.headers.contains_key(http::header::CONTENT_LENGTH) {
            call.head.headers.insert(http::header::CONTENT_LENGTH, body.len().into());
        }
        if let Some(receipt) = self.take_as_reply(config, call).await? {
            return Ok(Some(super::attempt::reply(&call.envelope, receipt, &self.holder, 0).await?));
        }
        self.inbound.admit(config, call, None).await.map(|_| None)
    }

    fn take_in(
        self: &Arc<Self>,
        tx: &mut Tx,
        arrival: Arrival,
        origin: InstanceId,
        listener: Listener,
        loaded: &mut usize,
    ) -> Sql<()> {
        let Arrival { key, item, .. } = &arrival;
        let find = "SELECT seq, digest = ?, forget IS NOT NULL, NOT replied AND round < ?, blob FROM inbox
                    WHERE id = ? AND sender = ? AND recipient = ? AND action = ?";
        let known = tx.row(
            find,
            params![key.digest, item.round, key.id, key.sender, key.recipient, key.action],
            |row| Ok((row.get::<_, i64>(0)?, row.get(1)?, row.get(2)?, row.get(3)?, row.get(4)?)),
        )?;
        let answer = match known {
            Some((_, false, ..)) => Err(key.conflict()),
            Some((seq, _, false, ..)) => {
                let (delivery, &Item { redelivered, cancel, terms, .. }) = (self.clone(), item);
                if redelivered {
                    tx.execute("UPDATE inbox SET seen = 1 WHERE seq = ?", [seq])?;
                }
                tx.after(move || delivery.rejoin(seq, listener, terms, redelivered, cancel));
                return Ok(());
            }
            Some((_, _, true, false, _)) if *loaded > MAX_LOADED => Err(Code::Overloaded
                .because("many large replies wait")
                .delivered(Delivered::Maybe)
                .retry_in(Duration::ZERO)),
            Some((_, _, true, false, outcome)) => {
                Ok(tx.blob(outcome).inspect(|outcome| *loaded += outcome.len())?)
            }
            replayed => match self.check_room(tx, &arrival) {
                Ok(()) => {
                    replayed.into_iter().try_for_each(|(seq, ..)| delete(tx, seq))?;
                    return self.insert_arrival(tx, arrival, origin, listener);
                }
                Err(full) => Err(full),
            },
        };
        tx.after(move || listener.tell(answer.as_ref()));
        Ok(())
    }

    fn check_room(&self, tx: &mut Tx, arrival: &Arrival) -> Result<()> {
        if self.pending.lock().len() >= MAX_PENDING {
            return Err(Code::Overloaded
                .because(format!("{MAX_PENDING} durable messages wait for the agent already")));
        }
        tx.check_room([account(&arrival.key.sender).as_str()], size(&arrival.key, &arrival.item.message))
    }

    fn insert_arrival(
        self: &Arc<Self>,
        tx: &mut Tx,
        arrival: Arrival,
        origin: InstanceId,
        listener: Listener,
    ) -> Sql<()> {
        let Arrival { key, item, call, outcome, .. } = arrival;
        let seen = item.resent || item.redelivered;
        // Noted ahead of an attempt that is about to start, which saves that attempt a sync of its own.
        let noted = seen || self.inbound.is_up();
        let size = size(&key, &item.message);
        let seq = tx.insert(
            "INSERT INTO inbox (id, sender, recipient, action, digest, size, blob, terms, created, seen, round)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            params![
                key.id, key.sender, key.recipient, key.action, key.digest, size, tx.put_blob(&item.message)?,
                item.terms.encode_to_vec(), tx.now, noted, item.round
            ],
        )?;
        tx.book(&account(&key.sender), Totals { bytes: size, unfinished: 1, dead: 0 });

        if let Some(outcome) = outcome.or(item.cancel.then(Outcome::cancelled)) {
            let encoded = Bytes::from(outcome.encode_to_vec());
            self.store_outcome(tx, seq, &key, &encoded, outcome.is_reply())?;
            tx.after(move || listener.tell(Ok(&encoded)));
            return Ok(());
        }
        let pending = Pending {
            seq,
            key,
            size: size as usize,
            terms: item.terms,
            created: tx.now,
            attempts: 0,
            seen,
            noted,
            origin: Some(origin),
            sender: call.envelope.sender.clone(),
            priority: call.envelope.priority,
            message: Some(item.message).filter(|message| message.len() <= SMALL),
        };
        let delivery = self.clone();
        tx.after(move || delivery.take_up(pending, Some(listener)));
        Ok(())
    }

    /// Puts the outcome in the message's place.
    pub(super) fn store_outcome(
        &self,
        tx: &mut Tx,
        seq: i64,
        key: &Key,
        outcome: &[u8],
        is_reply: bool,
    ) -> Sql<()> {
        let read = "SELECT blob, size FROM inbox WHERE seq = ? AND forget IS NULL";
        let Some((message, old_size)) =
            tx.row(read, [seq], |row| Ok((row.get(0)?, row.get::<_, i64>(1)?)))?
        else {
            return Ok(());
        };
        tx.delete_blob(message)?;
        let (size, forget) =
            (size(key, outcome), tx.now + millis(self.config.load().delivery.dedup_window.0));
        let update = "UPDATE inbox SET blob = ?, size = ?, replied = ?, forget = ? WHERE seq = ?";
        tx.execute(update, params![tx.put_blob(outcome)?, size, is_reply, forget, seq])?;
        tx.book(&account(&key.sender), Totals { bytes: size - old_size, unfinished: -1, dead: 0 });
        Ok(())
    }

    /// Starts the messages that an earlier run of this sidecar left without an outcome.
    pub(super) fn recover_inbox(self: &Arc<Self>, tx: &mut Tx) -> Sql<()> {
        let unfinished =
            "SELECT seq, id, sender, recipient, action, digest, size, terms, created, attempts, seen, blob
                          FROM inbox WHERE forget IS NULL ORDER BY seq";
        let own = self.config.load().agent.clone();
        let all = tx.rows(unfinished, [], |row| {
            let call =
                Message::read(tx.blob(row.get(11)?)?).and_then(|message| message.into_call(None, usize::MAX));
            let envelope = call.map(|call| call.envelope).ok();
            Ok(Pending {
                seq: row.get(0)?,
                key: Key {
                    id: row.get(1)?,
                    sender: row.get(2)?,
                    recipient: row.get(3)?,
                    action: row.get(4)?,
                    digest: row.get(5)?,
                },
                size: row.get::<_, i64>(6)? as usize,
                terms: Terms::decode(&row.get::<_, Vec<u8>>(7)?[..]).unwrap_or_default(),
                created: row.get(8)?,
                attempts: row.get(9)?,
                seen: row.get(10)?,
                noted: row.get(10)?,
                origin: None,
                priority: envelope.as_ref().map(|envelope| envelope.priority).unwrap_or_default(),
                sender: envelope.map_or_else(|| own.clone(), |envelope| envelope.sender),
                message: None,
            })
        })?;
        let delivery = self.clone();
        tx.after(move || all.into_iter().for_each(|pending| delivery.take_up(pending, None)));
        Ok(())
    }
}

pub fn delete(tx: &mut Tx, seq: i64) -> Sql<()> {
    let delete = "DELETE FROM inbox WHERE seq = ? RETURNING sender, size, blob, forget IS NULL";
    let row = tx.row(delete, [seq], |row| {
        Ok((row.get::<_, String>(0)?, row.get::<_, i64>(1)?, row.get(2)?, row.get::<_, i64>(3)?))
    })?;
    let Some((sender, size, blob, unfinished)) = row else { return Ok(()) };
    tx.book(&account(&sender), Totals { bytes: -size, unfinished: -unfinished, dead: 0 });
    tx.delete_blob(blob)
}

fn size(key: &Key, blob: &[u8]) -> i64 {
    ROW_SIZE + (blob.len() + 2 * key.id.len() + key.action.len()) as i64
}
