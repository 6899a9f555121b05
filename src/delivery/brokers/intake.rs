//! The recipient's side: one message from its document to its reply.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderValue;
use prost::Message as _;
use tokio::sync::mpsc;

use super::super::message::{Key, Message, Outcome};
use super::super::outbox::New;
use super::super::pending::Listener;
use super::super::wire::{Item, Terms};
use super::super::{Delivery, LOCAL_LANE, millis};
use super::address::Address;
use super::consume::{Consumed, Safe, Subscription};
use super::{Link, Post, form};
use crate::config::{Config, Seal};
use crate::envelope::document::{self, Parts};
use crate::envelope::{Agent, Envelope, Recipient, Text, names, unix_time};
use crate::error::{Code, Delivered, Error, Result};
use crate::seal::{self, Kind, Opened};
use crate::store::Tx;
use crate::transport::Call;

/// A dead letter's cause is cut to this many characters, for a broker's header.
const MAX_CAUSE: usize = 500;

/// Who awaits a message's reply.
struct Asker {
    request: Envelope,
    address: Address,
    tag: Option<HeaderValue>,
    level: Seal,
}

impl Asker {
    /// How often a sidecar has replayed the message. Only a later round runs a dead letter again.
    fn round(&self) -> Option<u32> {
        self.tag.as_ref()?.to_str().ok()?.split_once('.')?.1.parse().ok()
    }
}

/// A message that has its outcome.
struct Ended {
    outcome: Outcome,
    asker: Option<Asker>,
}

impl Delivery {
    /// Gives nothing if the message is to go back to the broker.
    pub(super) async fn take_message(
        self: &Arc<Self>,
        from: &Subscription,
        consumed: &Consumed,
    ) -> Option<Safe> {
        let Ended { outcome, asker } = match from.persist(|| self.run(from, consumed)).await? {
            Ok(ended) => ended,
            // Another copy may have run, or this may be a forged one of a message that is yet to.
            Err(error) => Ended {
                outcome: Outcome::dead(&error.delivered(Delivered::Maybe), 0),
                asker: self.claimed_asker(from, consumed),
            },
        };
        let safe = self.runs.token();
        if let Some(error) = outcome.error() {
            self.bury(from, &consumed.document, &error).await?;
        }
        let Some(asker) = asker else { return Some(safe) };
        if let Err(error) = from.persist(|| self.reply(&from.link, &asker, &outcome)).await? {
            let refusal = Outcome::dead(
                &error.about("the agent's reply").delivered(Delivered::Maybe),
                outcome.attempts,
            );
            let asker = Asker { level: asker.level.min(Seal::Sign), ..asker };
            let _ = from.persist(|| self.reply(&from.link, &asker, &refusal)).await?;
        }
        Some(safe)
    }

    /// Proves a document's sender by its seal, or believes a trusted broker.
    pub(super) async fn open(
        &self,
        config: &Config,
        link: &Link,
        parts: Parts,
        kind: Kind,
    ) -> Result<Opened> {
        if seal::is_sealed(&parts.headers) {
            return self.outbound.sealer.open(parts, kind).await;
        } else if !link.config.trusted {
            let cause = "the envelope is not signed, so its sender is not proven";
            return Err(Code::Unauthenticated.because(cause).key(format!("brokers.{}.trusted", link.name)));
        } else if kind == Kind::Message {
            seal::require(config, &form::required(&parts.headers, &names::RECIPIENT)?, Seal::None)?;
        }
        let sender = form::required(&parts.headers, &names::SENDER)?;
        Ok(Opened { parts, sender, level: Seal::None, expires: unix_time() + config.delivery.max_age.0 })
    }

    async fn run(self: &Arc<Self>, from: &Subscription, consumed: &Consumed) -> Result<Ended> {
        let config = self.config.load_full();
        let Opened { parts, sender, level, expires } =
            self.open(&config, &from.link, consumed.parts()?, Kind::Message).await?;
        let life = form::read_expiry(&parts.headers)?
            .map_or(expires, |own| own.min(expires))
            .saturating_sub(unix_time());
        let terms = Terms {
            life_ms: millis(life) as u64,
            max_attempts: form::field(&parts.headers, &form::MAX_ATTEMPTS)?.unwrap_or(u32::MAX),
            failover_ms: millis(config.delivery.failover.0) as u64,
            ..Terms::default()
        };
        let redelivered =
            consumed.redelivered || parts.headers.get(names::REDELIVERED).is_some_and(|mark| mark == "true");
        let (call, asker) = read(&config, parts, sender, level)?;
        let is_ours = match &call.envelope.recipient {
            Recipient::Agent(to) => to.covers(&config.agent),
            Recipient::Topic(topic) => Address::topic(topic, &config.agent).name == from.address.name,
        };
        if !is_ours {
            return Err(form::invalid(
                &names::RECIPIENT,
                format!("its messages do not belong in {}", from.address.name),
            ));
        }
        let (round, mut message) = (asker.as_ref().and_then(Asker::round), Message::of(&call));
        message.needs_admission = true;
        let stored = message.encode_to_vec().into();
        let item = Item { message: stored, terms, round: round.unwrap_or(0), redelivered, ..Item::default() };
        let outcome = self.through_inbox(&config, from, item, asker.as_ref()).await?;
        if round.is_none() && !outcome.is_reply() {
            self.adopt(New::of(&call, &message, vec![LOCAL_LANE.to_owned()]), &outcome).await?;
        }
        Ok(Ended { outcome, asker })
    }

    /// Keeps a dead letter that no sender does in this sidecar's own outbox, from where it can be replayed.
    async fn adopt(self: &Arc<Self>, new: New, outcome: &Outcome) -> Result<()> {
        let (delivery, outcome) = (self.clone(), outcome.encode_to_vec().into());
        let adopt = move |tx: &mut Tx| match delivery.submit_in(tx, new)? {
            Ok(submitted) => delivery.finish(tx, submitted.seq, 0, &outcome).map(Ok),
            Err(refusal) => Ok(Err(refusal)),
        };
        self.store.run(adopt).await?
    }

    async fn through_inbox(
        self: &Arc<Self>,
        config: &Config,
        from: &Subscription,
        item: Item,
        asker: Option<&Asker>,
    ) -> Result<Outcome> {
        let (events, mut heard) = mpsc::unbounded_channel();
        let listener = Listener { events, token: from.token, index: 0, max_event: usize::MAX };
        let arrival = self.admit(config, None, 0, item).await?;
        // A copy of a sealed message is valid until it expires, so it must be known again for as long.
        let life = Duration::from_millis(arrival.item.terms.life_ms);
        let outlasting = (life > config.delivery.dedup_window.0)
            .then(|| (arrival.key.clone(), self.store.now() + millis(life)));
        let (delivery, origin) = (self.clone(), asker.and_then(|asker| asker.address.store()));
        self.store.run(move |tx| delivery.take_in(tx, arrival, origin, listener, &mut 0)).await?;
        let outcome = loop {
            let event =
                heard.recv().await.ok_or_else(|| Code::Overloaded.because("the inbox has stopped"))?;
            match (event.error(), event.outcome) {
                (Some(error), _) => return Err(error),
                (None, Some(outcome)) => break Outcome::read(outcome),
                (None, None) => {}
            }
        };
        if let Some((Key { id, sender, recipient, action, .. }, until)) = outlasting {
            let keep = "UPDATE inbox SET forget = max(forget, ?) WHERE id = ? AND sender = ? AND recipient = ? AND action = ?";
            self.store
                .run(move |tx| tx.execute(keep, rusqlite::params![until, id, sender, recipient, action]))
                .await?;
        }
        Ok(outcome)
    }

    /// Whom a refused document names. It is not proven, but a refusal tells nothing and goes only to that name.
    fn claimed_asker(&self, from: &Subscription, consumed: &Consumed) -> Option<Asker> {
        let config = self.config.load();
        let parts = consumed.parts().ok()?;
        let sender = form::required(&parts.headers, &names::SENDER).ok()?;
        let level = if seal::is_sealed(&parts.headers) { Seal::Sign } else { from.link.least_seal() };
        read(&config, parts, sender, level).ok()?.1
    }

    async fn reply(&self, link: &Link, asker: &Asker, outcome: &Outcome) -> Result<()> {
        let mut parts = form::write_outcome(&asker.request, outcome);
        parts.headers.extend(asker.tag.clone().map(|tag| (form::REPLY_TAG, tag)));
        let (readers, life) = (std::slice::from_ref(&asker.request.sender), super::REPLY_LIFE);
        let terms = seal::Terms { level: asker.level, kind: Kind::Reply, readers, life };
        let parts = self.outbound.sealer.seal(parts, terms).await?;
        let post =
            Post { document: document::write(&parts.headers, &parts.body), session: None, cause: None };
        link.check_size(post.document.len())?;
        link.publish(&asker.address, &post).await
    }

    /// Puts a document on the agent's queue of dead letters, as it came, since a sender may not be there to keep it.
    async fn bury(&self, from: &Subscription, document: &Bytes, error: &Error) -> Option<()> {
        let (link, address) = (&from.link, Address::dead(&self.config.load().agent));
        let cause = Text::new(&String::from_iter(error.to_string().chars().take(MAX_CAUSE))).to_string();
        let mut post = Post { document: document.clone(), session: None, cause: Some(cause) };
        let mut kept = from.persist(|| link.publish(&address, &post)).await?;
        if kept.is_err() {
            // The header has made it too large.
            post.cause = None;
            kept = from.persist(|| link.publish(&address, &post)).await?;
        }
        link.dead.fetch_add(1, Relaxed);
        let (from, error, cause, kept) =
            (&from.address.name, error.code.as_str(), &error.detail, kept.is_ok());
        tracing::warn!(broker = link.name, from, error, cause, kept, "dead letter on a broker");
        Some(())
    }
}

fn read(config: &Config, parts: Parts, sender: Agent, level: Seal) -> Result<(Call, Option<Asker>)> {
    let address = form::field::<String>(&parts.headers, &form::REPLY_TO)?.map(|name| {
        let expected = format!("write a2a.reply.{}.LABEL", sender.name());
        Address::reply_to(&name, &sender).ok_or_else(|| form::invalid(&form::REPLY_TO, expected))
    });
    let (address, tag) = (address.transpose()?, parts.headers.get(form::REPLY_TAG).cloned());
    let call = form::read_call(parts, sender, config.limits.id.0)?;
    let asker = address.filter(|_| matches!(call.envelope.recipient, Recipient::Agent(_))).map(|address| {
        let request = Envelope { recipient: Recipient::Agent(config.agent.clone()), ..call.envelope.clone() };
        Asker { request, address, tag, level }
    });
    Ok((call, asker))
}
