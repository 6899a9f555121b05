//! The recipient's side: takes one consumed message or event through the inbox, and has its outcome published.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::OptionFuture;
use prost::Message as _;

use super::address::Address;
use super::claims::{Claims, claim_timeout};
use super::responder::{ReplyTarget, Responder};
use super::subscription::{ConsumedMessage, Subscription, is_permanent};
use super::{event_user, format};
use crate::config::{Config, Seal};
use crate::delivery::inbox::{DrainGuard, Inbox, LeaseTerm};
use crate::delivery::message::{Outcome, StoredMessage};
use crate::delivery::outbox::Outbox;
use crate::delivery::services::Services;
use crate::delivery::time::millis;
use crate::delivery::wire::{BatchItem, Confirmation, DeliveryTerms};
use crate::envelope::{Recipient, names, unix_time};
use crate::error::{Code, Delivered, Error, Result};
use crate::future::boxed;
use crate::seal::{OpenedMessage, SealKind};
use crate::transport::Call;

/// A message whose sender is authenticated by its seal, or by a trusted broker.
struct BrokerRequest {
    call: Call,
    reply_to: Option<ReplyTarget>,
    /// For the inbox, as yet without the message.
    item: BatchItem,
    /// Its sender hides the payload from the broker.
    is_confidential: bool,
    /// It runs only if its sender grants this store's claim.
    needs_claim: bool,
}

/// With the inbox's row, if that holds a reply.
type Finished = (BrokerRequest, (Outcome, Option<Confirmation>));

/// A message that was claimed at this store, with or without a grant.
struct Claimed {
    target: ReplyTarget,
    item: BatchItem,
}

pub struct RequestHandler {
    services: Arc<Services>,
    outbox: Arc<Outbox>,
    inbox: Arc<Inbox>,
    claims: Arc<Claims>,
    responder: Responder,
}

impl RequestHandler {
    pub fn new(
        services: &Arc<Services>,
        outbox: &Arc<Outbox>,
        inbox: &Arc<Inbox>,
        claims: &Arc<Claims>,
    ) -> Self {
        Self {
            services: services.clone(),
            outbox: outbox.clone(),
            inbox: inbox.clone(),
            claims: claims.clone(),
            responder: Responder::new(services),
        }
    }

    /// Returns `None` if the message is to go back to the broker. Otherwise it may be acknowledged, and the guard makes
    /// a drain wait for that.
    pub async fn handle(&self, from: &Subscription, consumed: &ConsumedMessage) -> Option<DrainGuard> {
        let claimed = OnceLock::new();
        let run = || async {
            let config = self.services.config.load_full();
            let request = self.read_request(&config, from, consumed).await?;
            match self.run(&config, from, &consumed.term, &request, &claimed).await {
                // Another copy may have run.
                Err(error) if is_permanent(&error) => {
                    Ok((request, (Outcome::dead_letter(&error.delivered(Delivered::Maybe), 0), None)))
                }
                finished => Ok((request, finished?)),
            }
        };
        let (result, guard) = (from.retry(run).await, self.inbox.drain_guard());
        let published = match claimed.get() {
            Some(claimed) => boxed(|| self.finish_claimed(from, consumed, claimed, result)).await,
            None => self.publish_result(from, consumed, result?).await,
        };
        published.map(|()| guard)
    }

    /// No other replica would get the grant, so none could answer in this one's place. The sender is told even after
    /// the subscription has ended, for up to `delivery.failover`.
    async fn finish_claimed(
        &self,
        from: &Subscription,
        consumed: &ConsumedMessage,
        Claimed { target, item }: &Claimed,
        result: Option<Result<Finished>>,
    ) -> Option<()> {
        let lasting = from.without_end();
        let publish = async {
            match result {
                Some(Ok((_, (outcome, _)))) if outcome.is_unclaimed() => {}
                Some(result) => return self.publish_result(&lasting, consumed, result).await,
                None => self.inbox.decline(item).await.ok().filter(|&is_declined| is_declined).map(drop)?,
            }
            self.responder.return_unclaimed(&lasting, consumed, target).await
        };
        let give_up = async {
            from.ended.cancelled().await;
            tokio::time::sleep(self.services.config.load_full().delivery.failover.0).await;
        };
        tokio::select! { biased; published = publish => published, () = give_up => None }
    }

    async fn publish_result(
        &self,
        from: &Subscription,
        consumed: &ConsumedMessage,
        result: Result<Finished>,
    ) -> Option<()> {
        let (BrokerRequest { reply_to, is_confidential, .. }, (outcome, stored_reply)) = match result {
            Ok(finished) => finished,
            Err(error) => {
                let error = error.delivered(Delivered::Maybe);
                boxed(|| self.responder.dead_letter(from, &consumed.document, &error, error.to_string()))
                    .await?;
                return boxed(|| self.responder.refuse(from, consumed, &error)).await;
            }
        };
        if let Some(error) = dead_letter_error(&outcome) {
            // An error may quote the payload.
            let cause = if is_confidential { error.code.as_str().to_owned() } else { error.to_string() };
            boxed(|| self.responder.dead_letter(from, &consumed.document, &error, cause)).await?;
        }
        let is_delivered = match reply_to {
            Some(target) => boxed(|| self.responder.reply(from, consumed, target, &outcome)).await?,
            None => true,
        };
        if let Some(reply) = stored_reply.filter(|_| is_delivered) {
            self.inbox.mark_reply_published(reply);
        }
        Some(())
    }

    async fn read_request(
        &self,
        config: &Config,
        from: &Subscription,
        consumed: &ConsumedMessage,
    ) -> Result<BrokerRequest> {
        let OpenedMessage { parts, sender, level, issued, expires } =
            from.authenticate(&self.services.outbound.sealer, config, consumed, SealKind::Message).await?;
        let headers = &parts.headers;
        let time_left =
            format::read_expiry(headers)?.map_or(expires, |own| own.min(expires)).saturating_sub(unix_time());
        let max_attempts = format::read_max_attempts(headers)?;
        let published = format::read_time(headers, &names::PUBLISHED)?.unwrap_or(issued);
        let redelivered = consumed.redelivered == Some(true)
            || headers.get(names::REDELIVERED).is_some_and(|mark| mark == "true");
        // Never above the request's, or an unsigned document could get a signed reply to a real message's id.
        let asked = format::field(headers, &names::REPLY_SEAL)?.map_or(level, |asked| level.min(asked));
        let reply_level = asked.max(from.client.min_seal());

        let (mut call, reply_to) = ReplyTarget::read_request(config, parts, sender, reply_level)?;
        let is_ours = match &call.envelope.recipient {
            Recipient::Agent(to) => to.covers(&config.agent),
            Recipient::Topic(topic) => Address::topic(topic, &config.agent).name == from.address.name,
        };
        if !is_ours {
            let cause = format!("its messages do not belong in {}", from.address.name);
            return Err(format::invalid(&names::RECIPIENT, cause));
        }
        event_user::open(&self.services.outbound.sealer, config, &mut call).await?;
        // A sender that may not call is refused by the inbox, and has no claim recorded there.
        let needs_claim = call.envelope.runs_at_most_once()
            && reply_to.as_ref().is_some_and(ReplyTarget::is_sidecar)
            && crate::inbound::allows_sender(config, &call.envelope.sender);
        // With no exclusive time, the inbox marks the message as redelivered for the agent. But unlike one that the
        // broker has redelivered, it can still return it unrun.
        let may_be_copy = needs_claim || consumed.may_be_copy(config, from, &call, level, published).await?;
        let exclusive = if may_be_copy { Duration::ZERO } else { config.delivery.failover.0 };
        tracing::debug!(
            message_id = %call.envelope.message_id,
            broker = from.client.name,
            address = from.address.name,
            redelivered,
            may_be_copy,
            "consumed from a broker"
        );
        let terms = DeliveryTerms {
            life_ms: millis(time_left) as u64,
            max_attempts,
            failover_ms: millis(exclusive) as u64,
            is_from_broker: true,
            ..DeliveryTerms::default()
        };
        let round = reply_to.as_ref().and_then(ReplyTarget::round).unwrap_or(0);
        let item = BatchItem { terms, round, redelivered, ..BatchItem::default() };
        Ok(BrokerRequest { call, reply_to, item, is_confidential: reply_level == Seal::Encrypt, needs_claim })
    }

    /// Also returns the inbox's row, if that holds a reply.
    async fn run(
        &self,
        config: &Config,
        from: &Subscription,
        lease: &Arc<LeaseTerm>,
        request: &BrokerRequest,
        claimed: &OnceLock<Claimed>,
    ) -> Result<(Outcome, Option<Confirmation>)> {
        let BrokerRequest { call, reply_to, item, .. } = request;
        let mut message = StoredMessage::from_call(call);
        message.needs_admission = true;
        // It would wait for space forever.
        if message.encoded_len() > config.limits.store.0 / 2 {
            let cause = format!("one peer's messages may take half of the store's {}", config.limits.store);
            return Err(Code::TooLarge.because(cause).key("limits.store"));
        }
        let mut item = BatchItem { message: message.encode_to_vec().into(), ..item.clone() };
        let claim_target = reply_to.as_ref().filter(|_| request.needs_claim);
        if let Some(target) = claim_target {
            claimed.get_or_init(|| Claimed { target: target.clone(), item: item.clone() });
            let _guard = self.inbox.drain_guard();
            if boxed(|| self.claims.claim(from, target)).await {
                // Whatever the broker says, no other store has run it.
                (item.redelivered, item.terms.failover_ms) = (false, millis(claim_timeout(config)) as u64);
            } else if boxed(|| self.inbox.decline(&item)).await? {
                return Ok((Outcome::unclaimed(), None));
            }
        }
        let origin = reply_to.as_ref().and_then(|target| target.address.store());
        let report =
            |attempt| boxed(|| self.responder.report_retried(&from.client, reply_to.as_ref(), attempt));
        let renew = OptionFuture::from(claim_target.map(|target| boxed(|| self.claims.renew(from, target))));
        let (outcome, row) = tokio::select! {
            biased;
            received = self.inbox.receive_from_broker(config, item, lease.clone(), origin, report) => received?,
            Some(never) = renew => match never {},
        };
        let id = call.envelope.message_id.decode().into_owned();
        let stored_reply = outcome.is_reply().then_some(Confirmation { row, id });
        let outcome = if reply_to.is_some() { outcome } else { outcome.dead_letter_if_failed() };
        let sender_keeps_dead_letter = reply_to.as_ref().and_then(ReplyTarget::round).is_some();
        if !sender_keeps_dead_letter && dead_letter_error(&outcome).is_some() {
            self.outbox.keep_dead_letter(call, &message, &outcome).await?;
        }
        Ok((outcome, stored_reply))
    }
}

/// The error that makes a message a dead letter. A repeat of one whose reply was dropped for space is not one.
fn dead_letter_error(outcome: &Outcome) -> Option<Error> {
    outcome.error().filter(|error| error.code != Code::StoreFull)
}
