//! The sender's side: authenticates a reply from a reply queue of this store's, and gives its outcome to the outbox.

use std::sync::Arc;

use prost::Message as _;

use super::address::Address;
use super::claims::{Claims, GRANTED, REFUSED};
use super::format;
use super::publisher::Publisher;
use super::responder::{ReplyTarget, Responder};
use super::subscription::{ConsumedMessage, Subscription};
use crate::config::Seal;
use crate::delivery::outbox::{BrokerReply, Outbox, ReplyKind};
use crate::delivery::services::Services;
use crate::envelope::{Recipient, names};
use crate::error::{Code, Result};
use crate::future::boxed;
use crate::seal::{self, OpenedMessage, SealKind};

pub struct ReplyHandler {
    services: Arc<Services>,
    publisher: Arc<Publisher>,
    outbox: Arc<Outbox>,
    claims: Arc<Claims>,
    responder: Responder,
}

impl ReplyHandler {
    pub fn new(
        services: &Arc<Services>,
        publisher: &Arc<Publisher>,
        outbox: &Arc<Outbox>,
        claims: &Arc<Claims>,
    ) -> Self {
        Self {
            services: services.clone(),
            publisher: publisher.clone(),
            outbox: outbox.clone(),
            claims: claims.clone(),
            responder: Responder::new(services),
        }
    }

    /// An invalid reply is logged and dropped. Returns `None` if the reply is to go back to the broker.
    pub async fn handle(&self, from: &Subscription, reply: &ConsumedMessage) -> Option<()> {
        if let Err(error) = from.retry(|| self.record(from, reply)).await? {
            let broker = &from.client.name;
            tracing::warn!(broker, error = error.code.as_str(), cause = error.detail, "a reply is refused");
        }
        Some(())
    }

    async fn record(&self, from: &Subscription, reply: &ConsumedMessage) -> Result<()> {
        let config = self.services.config.load_full();
        let opened =
            from.authenticate(&self.services.outbound.sealer, &config, reply, SealKind::Reply).await?;
        let request_id: String = format::required(&opened.parts.headers, &names::CORRELATION_ID)?;
        let tag: Option<String> = format::field(&opened.parts.headers, &names::REPLY_TAG)?;
        if let Some(answer @ (GRANTED | REFUSED)) = tag.as_deref() {
            self.claims.record_answer(&request_id, &opened.sender, opened.level, answer == GRANTED);
            return Ok(());
        }
        let tag = tag.as_deref().map(|tag| self.publisher.published.request_tag(tag)).transpose()?;
        let (kind, tag) = tag.map(|tag| read_kind(&opened, tag)).transpose()?.unzip();
        let kind = kind.unwrap_or(ReplyKind::Outcome);
        let claimant = match kind {
            ReplyKind::Claim(store) => Some(ReplyTarget::of_claim(&config, &opened, store)?),
            _ => None,
        };
        let outcome = format::read_outcome(opened.parts)?;
        let (sender, level) = (opened.sender.unversioned().to_string(), opened.level);
        // A refusal may come from a recipient that could not open the message, and so cannot encrypt.
        let max_required = if outcome.is_reply() && claimant.is_none() { Seal::Encrypt } else { Seal::Sign };
        let (tag, outcome) = (tag.map(str::to_owned), outcome.encode_to_vec().into());
        let origin = from.address.store().filter(|store| *store != self.services.store.id);
        let reply = BrokerReply { request_id, sender: sender.clone(), tag, kind, origin, outcome };
        let check_seal = move |queue: &str, action: &str| {
            let required = queue.parse::<Recipient>().map(|to| seal::level_for(&config, &to, action));
            if required.is_ok_and(|required| level < required.min(max_required)) {
                return Err(
                    Code::Forbidden.because(format!("{sender} sealed its reply less than the route asks"))
                );
            }
            Ok(())
        };
        let is_granted = self.outbox.record_broker_reply(reply, check_seal).await?;
        let Some(claimant) = claimant else { return Ok(()) };
        let answer = claimant.with_kind(if is_granted { GRANTED } else { REFUSED });
        boxed(|| self.responder.answer_claim(&from.client, &answer)).await
    }
}

/// Also returns the request's own tag.
fn read_kind<'a>(opened: &OpenedMessage, tag: &'a str) -> Result<(ReplyKind, &'a str)> {
    let store = || {
        let name: String = format::required(&opened.parts.headers, &names::REPLY_TO)?;
        let store = Address::reply_to(&name, &opened.sender).and_then(|address| address.store());
        store.ok_or_else(|| format::invalid(&names::REPLY_TO, "it is no reply address of its sender's"))
    };
    Ok(if let Some(tag) = tag.strip_prefix(format::RETRIED_TAG) {
        (ReplyKind::Retried, tag)
    } else if let Some(tag) = tag.strip_prefix(format::CLAIM_TAG) {
        (ReplyKind::Claim(store()?), tag)
    } else if let Some(tag) = tag.strip_prefix(format::UNCLAIMED_TAG) {
        (ReplyKind::Unclaimed(store()?), tag)
    } else {
        (ReplyKind::Outcome, tag)
    })
}
