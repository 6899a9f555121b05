//! The sender's side: authenticates a reply from this store's own reply queue, and gives its outcome to the outbox.

use std::sync::Arc;

use prost::Message as _;

use super::format;
use super::publisher::Publisher;
use super::subscription::{ConsumedMessage, Subscription};
use crate::config::Seal;
use crate::delivery::outbox::{BrokerReply, Outbox};
use crate::delivery::services::Services;
use crate::envelope::{Recipient, names};
use crate::error::{Code, Result};
use crate::seal::{self, SealKind};

pub struct ReplyHandler {
    services: Arc<Services>,
    publisher: Arc<Publisher>,
    outbox: Arc<Outbox>,
}

impl ReplyHandler {
    pub fn new(services: &Arc<Services>, publisher: &Arc<Publisher>, outbox: &Arc<Outbox>) -> Self {
        Self { services: services.clone(), publisher: publisher.clone(), outbox: outbox.clone() }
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
        let request_id = format::required(&opened.parts.headers, &names::CORRELATION_ID)?;
        let tag: Option<String> = format::field(&opened.parts.headers, &format::REPLY_TAG)?;
        let tag = tag.map(|tag| self.publisher.published.request_tag(&tag).map(str::to_owned)).transpose()?;
        let outcome = format::read_outcome(opened.parts)?;
        let (sender, level) = (opened.sender.unversioned().to_string(), opened.level);
        // A refusal may come from a recipient that could not open the message, and so cannot encrypt.
        let max_required = if outcome.is_reply() { Seal::Encrypt } else { Seal::Sign };
        let reply =
            BrokerReply { request_id, sender: sender.clone(), tag, outcome: outcome.encode_to_vec().into() };
        let check_seal = move |queue: &str, action: &str| {
            let required = queue.parse::<Recipient>().map(|to| seal::level_for(&config, &to, action));
            if required.is_ok_and(|required| level < required.min(max_required)) {
                return Err(
                    Code::Forbidden.because(format!("{sender} sealed its reply less than the route asks"))
                );
            }
            Ok(())
        };
        self.outbox.record_broker_reply(reply, check_seal).await
    }
}
