//! What a recipient publishes once a message has finished: its reply, and its dead letter.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode};

use super::address::Address;
use super::client::BrokerClient;
use super::driver::{OutgoingMessage, REPLY_TTL};
use super::format;
use super::subscription::{ConsumedMessage, Subscription, is_permanent};
use crate::config::{Config, Seal};
use crate::context::InstanceId;
use crate::delivery::attempt_report::AttemptReport;
use crate::delivery::message::Outcome;
use crate::delivery::services::Services;
use crate::envelope::document::{self, DocumentParts};
use crate::envelope::{Agent, Envelope, HeaderText, Recipient, names};
use crate::error::{Code, Delivered, Error, Result};
use crate::seal::{self, OpenedMessage, SealKind};
use crate::transport::Call;

/// A dead letter's cause is cut to this many characters, for a broker's header.
const MAX_CAUSE: usize = 500;
/// What is kept of a document that is too large to be published again.
const MAX_EXCERPT: usize = 4 << 10;

/// Where a message's reply goes, and how it is sealed.
#[derive(Clone)]
pub struct ReplyTarget {
    request: Envelope,
    pub address: Address,
    tag: Option<HeaderValue>,
    pub level: Seal,
    /// The reply address of the store that replies, where that matters to the sender.
    own: Option<Address>,
}

impl ReplyTarget {
    /// Reads a request, whose reply is to be sealed at `level`.
    pub fn read_request(
        config: &Config,
        parts: DocumentParts,
        sender: Agent,
        level: Seal,
    ) -> Result<(Call, Option<Self>)> {
        let address = format::field::<String>(&parts.headers, &names::REPLY_TO)?.map(|name| {
            let expected = format!("write a2a.reply.{}.LABEL", sender.name());
            Address::reply_to(&name, &sender).ok_or_else(|| format::invalid(&names::REPLY_TO, expected))
        });
        let (address, tag) = (address.transpose()?, parts.headers.get(names::REPLY_TAG).cloned());
        let call = format::read_call(parts, sender, config.limits.id.0)?;
        let is_asked = matches!(&call.envelope.recipient, Recipient::Agent(to) if to.covers(&config.agent));
        let target = address.filter(|_| is_asked).map(|address| {
            let request =
                Envelope { recipient: Recipient::Agent(config.agent.clone()), ..call.envelope.clone() };
            Self { request, address, tag, level, own: None }
        });
        Ok((call, target))
    }

    /// For the answer to the claim of `store` in `opened`.
    pub fn of_claim(config: &Config, opened: &OpenedMessage, store: InstanceId) -> Result<Self> {
        let id: String = format::required(&opened.parts.headers, &names::MESSAGE_ID)?;
        let mut request = Envelope::new(opened.sender.clone(), Recipient::Agent(config.agent.clone()));
        request.message_id = HeaderText::new(&id);
        let (address, level) = (Address::replies(&opened.sender, store), opened.level.min(Seal::Sign));
        Ok(Self { request, address, tag: None, level, own: None })
    }

    /// For a reply of the kind that `prefix` names.
    pub fn with_kind(&self, prefix: &str) -> Self {
        let tag = [prefix.as_bytes(), self.tag.as_ref().map_or(&[], HeaderValue::as_bytes)].concat();
        Self { tag: HeaderValue::try_from(tag).ok(), ..self.clone() }
    }

    pub fn sender(&self) -> &Agent {
        &self.request.sender
    }

    /// Whether the sender is a sidecar, and not a plain client.
    pub fn is_sidecar(&self) -> bool {
        self.address.store().is_some() && self.round().is_some()
    }

    /// How often a sidecar has sent the message anew. Only a later round runs a dead letter again.
    pub fn round(&self) -> Option<u32> {
        self.tag.as_ref()?.to_str().ok()?.split_once('.')?.1.parse().ok()
    }
}

/// Each method returns `None` if the subscription ends before it is done.
pub struct Responder {
    services: Arc<Services>,
}

impl Responder {
    pub fn new(services: &Arc<Services>) -> Self {
        Self { services: services.clone() }
    }

    /// Returns whether the broker has the reply. One that it keeps refusing is abandoned, or it would block the address.
    pub async fn reply(
        &self,
        from: &Subscription,
        consumed: &ConsumedMessage,
        target: ReplyTarget,
        outcome: &Outcome,
    ) -> Option<bool> {
        let (client, retry_limit) = (&from.client, self.services.config.load().delivery.failover.0);
        let publish = || self.publish_reply(client, &target, outcome);
        let mut sent = from.retry_for(retry_limit, publish).await?;
        if sent.as_ref().is_err_and(|error| !is_permanent(error)) {
            // A broker that is unreachable has refused nothing.
            let _ = from.retry(|| client.connect()).await?;
            sent = publish().await;
        }
        let Err(error) = sent else { return Some(true) };
        let error = error.about("the agent's reply").delivered(Delivered::Maybe);
        let refusal = Outcome::dead_letter(&error, outcome.attempts);
        let signed = ReplyTarget { level: target.level.min(Seal::Sign), ..target.clone() };
        let retry_limit = if is_permanent(&error) { retry_limit } else { Duration::ZERO };
        let told = from.retry_for(retry_limit, || self.publish_reply(client, &signed, &refusal)).await?;
        if told.is_err() && outcome.is_reply() {
            self.dead_letter(from, &consumed.document, &error, error.to_string()).await?;
            // The dead letter may have waited out a broker that took nothing at all, as a cluster without a quorum.
            return Some(publish().await.is_ok());
        }
        Some(false)
    }

    /// Tells a sender that is a sidecar of an attempt that is to be retried. The message does not depend on this.
    pub async fn report_retried(
        &self,
        client: &BrokerClient,
        target: Option<&ReplyTarget>,
        attempt: Box<AttemptReport>,
    ) {
        let Some(target) = target.filter(|target| target.is_sidecar()) else { return };
        let error = attempt.code.parse().unwrap_or(Code::AgentFailed).because(&attempt.cause);
        let report = Outcome { last_attempt: Some(attempt), ..Outcome::dead_letter(&error, 0) };
        let _ = self.publish_reply(client, &target.with_kind(format::RETRIED_TAG), &report).await;
    }

    /// Where this store gets the answers to its claims.
    pub fn own_address(&self) -> Address {
        Address::replies(&self.services.config.load().agent, self.services.store.id)
    }

    /// For a step of a claim, which names this store and has no payload to hide.
    fn claim_step(&self, target: &ReplyTarget, prefix: &str) -> ReplyTarget {
        ReplyTarget {
            level: target.level.min(Seal::Sign),
            own: Some(self.own_address()),
            ..target.with_kind(prefix)
        }
    }

    /// Publishes the claim `id`.
    pub async fn claim(&self, client: &BrokerClient, target: &ReplyTarget, id: &HeaderText) -> Result<()> {
        let target = self.claim_step(target, format::CLAIM_TAG);
        let headers = HeaderMap::from_iter([(names::MESSAGE_ID, id.header())]);
        self.publish_reply(client, &target, &empty_reply(&target, headers)).await
    }

    /// Tells the sender that this store leaves its message unrun.
    pub async fn return_unclaimed(
        &self,
        from: &Subscription,
        consumed: &ConsumedMessage,
        target: &ReplyTarget,
    ) -> Option<()> {
        let target = self.claim_step(target, format::UNCLAIMED_TAG);
        self.reply(from, consumed, target, &Outcome::unclaimed()).await.map(drop)
    }

    /// It is not retried: a message whose claim gets no answer comes back, and is published again.
    pub async fn answer_claim(&self, client: &BrokerClient, target: &ReplyTarget) -> Result<()> {
        let outgoing = self.write_reply(client, target, &empty_reply(target, HeaderMap::new())).await?;
        client.try_publish(&target.address, &outgoing).await;
        Ok(())
    }

    /// Tells the sender that is named in a document why the document could not be opened.
    pub async fn refuse(&self, from: &Subscription, consumed: &ConsumedMessage, error: &Error) -> Option<()> {
        let Some((mut target, is_authentic)) = self.claimed_target(from, consumed) else { return Some(()) };
        let refusal = Outcome::dead_letter(error, 0);
        if is_authentic {
            return self.reply(from, consumed, target, &refusal).await.map(drop);
        }
        // It may be a forgery with a real message's id. Only a sidecar checks that it has published these bytes.
        if target.address.store().is_some() {
            target.tag = Some(format::tag_of_document(target.tag.as_ref(), &consumed.document));
            if let Ok(outgoing) = self.write_reply(&from.client, &target, &refusal).await {
                from.client.try_publish(&target.address, &outgoing).await;
            }
        }
        Some(())
    }

    /// The reply target that a document claims, and whether its seal or a trusted broker vouches for that.
    fn claimed_target(&self, from: &Subscription, consumed: &ConsumedMessage) -> Option<(ReplyTarget, bool)> {
        let (config, parts) = (self.services.config.load(), consumed.parts().ok()?);
        let sender = format::required(&parts.headers, &names::SENDER).ok()?;
        let (level, is_authentic) = match seal::is_sealed(&parts.headers) {
            true => (Seal::Sign, self.services.outbound.sealer.is_intact(&config, &parts, SealKind::Message)),
            false => (from.client.min_seal(), from.client.config.trusted),
        };
        Some((ReplyTarget::read_request(&config, parts, sender, level).ok()?.1?, is_authentic))
    }

    async fn publish_reply(
        &self,
        client: &BrokerClient,
        target: &ReplyTarget,
        outcome: &Outcome,
    ) -> Result<()> {
        client.publish(&target.address, &self.write_reply(client, target, outcome).await?).await
    }

    async fn write_reply(
        &self,
        client: &BrokerClient,
        target: &ReplyTarget,
        outcome: &Outcome,
    ) -> Result<OutgoingMessage> {
        let mut parts = format::write_outcome(&target.request, outcome);
        parts.headers.extend(target.tag.clone().map(|tag| (names::REPLY_TAG, tag)));
        if let Some(own) = &target.own {
            parts.headers.insert(names::REPLY_TO, HeaderText::from_encoded(&own.name).into());
        }
        let (readers, lifetime) = (std::slice::from_ref(&target.request.sender), REPLY_TTL);
        let options = seal::SealOptions {
            level: target.level,
            kind: SealKind::Reply,
            readers,
            lifetime,
            address: Some(&target.address.name),
        };
        let parts = self.services.outbound.sealer.seal(parts, options).await?;
        let document = document::write(&parts.headers, &parts.body);
        client.check_size(document.len())?;
        Ok(OutgoingMessage { document, session: None, cause: None })
    }

    /// Puts a document on the agent's queue of dead letters, unchanged, since a sender may not be there to keep it.
    /// The broker can read `cause`.
    pub async fn dead_letter(
        &self,
        from: &Subscription,
        document: &Bytes,
        error: &Error,
        cause: String,
    ) -> Option<()> {
        let (client, address) = (&from.client, Address::dead_letters(&self.services.config.load().agent));
        let cause = HeaderText::new(&String::from_iter(cause.chars().take(MAX_CAUSE))).to_string();
        let excerpt = document.slice(..document.len().min(MAX_EXCERPT));
        let cut = format!("{cause} (the first {} of {} bytes)", excerpt.len(), document.len());
        let mut kept = false;
        // Sizes are checked here, as some brokers drop the connection for a message that is too large.
        for (document, cause) in
            [(document.clone(), Some(cause)), (document.clone(), None), (excerpt, Some(cut))]
        {
            if !kept && client.check_size(document.len() + cause.as_ref().map_or(0, String::len)).is_ok() {
                let outgoing = OutgoingMessage { document, session: None, cause };
                kept = from.retry(|| client.publish(&address, &outgoing)).await?.is_ok();
            }
        }
        client.dead_lettered.fetch_add(1, Relaxed);
        let (from, error, cause) = (&from.address.name, error.code.as_str(), &error.detail);
        tracing::warn!(broker = client.name, from, error, cause, kept, "dead letter on a broker");
        Some(())
    }
}

fn empty_reply(target: &ReplyTarget, mut headers: HeaderMap) -> Outcome {
    target.request.write_reply(true, &mut headers);
    Outcome::reply(StatusCode::NO_CONTENT, &headers, Bytes::new(), 0)
}
