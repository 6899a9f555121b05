//! Decodes an incoming message, and applies the same rules to it as to a direct call.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::Response;
use http::header::CONTENT_LENGTH;
use prost::Message as _;
use tracing::debug;

use crate::config::Config;
use crate::delivery::message::{MessageKey, Outcome, StoredMessage};
use crate::delivery::services::Services;
use crate::delivery::time::millis;
use crate::delivery::topics::keep_public_headers;
use crate::delivery::wire::BatchItem;
use crate::envelope::{Agent, Recipient};
use crate::error::Result;
use crate::store::{SqlResult, Tx};
use crate::telemetry::{CallRecord, Side};
use crate::transport::Call;
use crate::transport::headers::{check_limits, remove_where};

/// What the inbox needs of the same sidecar's outbox.
pub trait LocalOutbox: Send + Sync {
    /// Records `call` if it is the promised reply to a message in the outbox. Returns the response to `call` if it
    /// is not to reach the agent.
    fn take_as_reply<'a>(
        &'a self,
        config: &'a Config,
        call: &'a mut Call,
    ) -> BoxFuture<'a, Result<Option<Response<Bytes>>>>;

    /// Writes down which replies the agent has read, so that the store can drop them to make space.
    fn flush_read_replies(&self, tx: &Tx) -> SqlResult<()>;
}

pub struct AdmittedMessage {
    pub key: MessageKey,
    pub item: BatchItem,
    /// The call as the agent will get it.
    pub call: Call,
    /// Set for a message that need not reach the agent.
    pub outcome: Option<Outcome>,
}

pub struct Admission {
    services: Arc<Services>,
    outbox: OnceLock<Arc<dyn LocalOutbox>>,
}

impl Admission {
    pub fn new(services: &Arc<Services>) -> Self {
        Self { services: services.clone(), outbox: OnceLock::new() }
    }

    pub fn set_outbox(&self, outbox: Arc<dyn LocalOutbox>) {
        let _ = self.outbox.set(outbox);
    }

    pub fn outbox(&self) -> Option<&dyn LocalOutbox> {
        self.outbox.get().map(Arc::as_ref)
    }

    /// Without a `peer`, the message is from a broker or from this sidecar's own outbox.
    pub async fn admit(
        &self,
        config: &Config,
        peer: Option<&Agent>,
        mut item: BatchItem,
    ) -> Result<AdmittedMessage> {
        let Services { inbound, outbound, buffer, telemetry, .. } = &*self.services;
        let message = StoredMessage::read(item.message.clone())?;
        let needs_admission = peer.is_some() || message.needs_admission;
        let (timeout_ms, max_id) =
            (message.timeout_ms, if peer.is_some() { config.limits.id.0 } else { usize::MAX });
        let mut call = message.into_call(peer, max_id)?;
        if peer.is_some() && crate::seal::needs_opening(config, &call.envelope) {
            Box::pin(outbound.sealer.open_hop(config, buffer, &mut call)).await?;
        }
        let (key, mut outcome) = (MessageKey::at_receiver(&call), None);
        if needs_admission {
            outcome = self.admit_call(config, &mut call).await.inspect_err(|error| {
                debug!(message_id = key.id, error = error.code.as_str(), "the inbox refused a message");
                let (label, log) = (call.label(), config.telemetry.access_log);
                CallRecord::received(telemetry, log, Side::Inbound, &mut call.envelope, label)
                    .ended(Some(error));
            })?;
            item.message = StoredMessage::from_call(&call).encode_to_vec().into();
        } else {
            inbound.check_not_draining(config)?;
        }
        // The stricter of the sender's terms and this sidecar's policy applies.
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
        terms.is_from_broker &= peer.is_none();
        Ok(AdmittedMessage { key, item, call, outcome })
    }

    /// Returns an outcome if the message is a reply that the outbox has consumed.
    async fn admit_call(&self, config: &Config, call: &mut Call) -> Result<Option<Outcome>> {
        match &mut call.envelope.recipient {
            Recipient::Agent(to) => *to = config.agent.clone(),
            // Its publisher may have no sidecar that did this.
            Recipient::Topic(_) => keep_public_headers(&mut call.head.headers),
        }
        self.services.inbound.check_user(config, call)?;
        check_limits(&call.head.headers, &config.limits, 0)?;
        // The head did not pass an HTTP parser here, so its framing headers cannot be trusted.
        let body = self.services.buffer.read_request(&mut call.body).await?;
        remove_where(&mut call.head.headers, |name| {
            name.as_str().starts_with("sidecar-")
                || matches!(name.as_str(), "transfer-encoding" | "connection" | "upgrade" | "expect")
        });
        if !body.is_empty() || call.head.headers.contains_key(CONTENT_LENGTH) {
            call.head.headers.insert(CONTENT_LENGTH, body.len().into());
        }
        if call.envelope.correlation_id.is_some()
            && let Some(outbox) = self.outbox()
            && let Some(response) = outbox.take_as_reply(config, call).await?
        {
            return Ok(Some(Outcome::from_response(&call.envelope, response, 0)));
        }
        self.services.inbound.admit(config, call, None).await.map(|_| None)
    }
}
