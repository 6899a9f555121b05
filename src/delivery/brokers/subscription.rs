//! A subscription to one address, and a message that was consumed from it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderValue;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;

use super::address::Address;
use super::client::BrokerClient;
use super::driver::{IncomingMessage, Lease};
use super::fingerprint::Fingerprint;
use super::format;
use crate::config::{Config, Limits, Seal};
use crate::delivery::inbox::LeaseTerm;
use crate::delivery::time::transport_backoff;
use crate::envelope::document::DocumentParts;
use crate::envelope::{Recipient, names, unix_time};
use crate::error::{Class, Code, Error, Result};
use crate::payload::document;
use crate::seal::{self, BatchVerifier, OpenedMessage, SealKind, Sealer, SignedClaims};
use crate::transport::Call;

/// Lasts until its connection fails, the agent goes down, or the address is no longer consumed.
pub struct Subscription {
    pub client: Arc<BrokerClient>,
    pub address: Address,
    /// From then on, its messages are not started or retried, but returned to the broker.
    pub ended: CancellationToken,
}

/// Whether the message is at fault, so that no retry would succeed.
pub fn is_permanent(error: &Error) -> bool {
    error.code.class() == Class::Business || error.code == Code::Expired
}

impl Subscription {
    /// A copy whose retries go on after this has ended.
    pub fn without_end(&self) -> Self {
        let (client, address) = (self.client.clone(), self.address.clone());
        Self { client, address, ended: CancellationToken::new() }
    }

    /// Retries `work` until it succeeds or fails permanently. Returns `None` if the subscription ends first.
    pub async fn retry<T, F: Future<Output = Result<T>>>(&self, work: impl Fn() -> F) -> Option<Result<T>> {
        self.retry_for(Duration::MAX, work).await
    }

    /// Like `retry`, but after `limit` it returns any error.
    pub async fn retry_for<T, F: Future<Output = Result<T>>>(
        &self,
        limit: Duration,
        work: impl Fn() -> F,
    ) -> Option<Result<T>> {
        let start = Instant::now();
        for failures in 1.. {
            match work().await {
                Err(error) if !is_permanent(&error) && start.elapsed() < limit => {
                    if failures == 1 && error.code.class() == Class::System {
                        tracing::warn!(
                            broker = self.client.name,
                            cause = error.detail,
                            "a consumed message waits"
                        );
                    }
                    self.ended.run_until_cancelled(tokio::time::sleep(transport_backoff(failures))).await?;
                }
                result => return Some(result),
            }
        }
        None
    }

    /// Verifies a document's sender by its seal. Without a seal, the sender is believed only on a trusted broker.
    pub async fn authenticate(
        &self,
        sealer: &Sealer,
        config: &Config,
        consumed: &ConsumedMessage,
        kind: SealKind,
    ) -> Result<OpenedMessage> {
        let parts = consumed.parts()?;
        if seal::is_sealed(&parts.headers) {
            let signed = consumed.signed.lock().take();
            return sealer.open_signed(parts, kind, signed).await;
        } else if !self.client.config.trusted {
            let cause = "the envelope is not signed, so its sender is not proven";
            return Err(Code::Unauthenticated
                .because(cause)
                .key(format!("brokers.{}.trusted", self.client.name)));
        } else if kind == SealKind::Message {
            seal::require_level(config, &format::required(&parts.headers, &names::RECIPIENT)?, Seal::None)?;
        }
        let sender = format::required(&parts.headers, &names::SENDER)?;
        let now = unix_time();
        Ok(OpenedMessage {
            parts,
            sender,
            level: Seal::None,
            issued: now,
            expires: now + config.delivery.max_age.0,
        })
    }
}

/// A document from a broker, both raw and parsed.
pub struct ConsumedMessage {
    pub document: Bytes,
    pub redelivered: Option<bool>,
    pub lease: Box<dyn Lease>,
    pub term: Arc<LeaseTerm>,
    /// The lease is asked only once, as it may record the message when it is asked.
    is_first: OnceCell<bool>,
    parts: Result<DocumentParts>,
    /// Its seal, if that was verified with others. The first attempt to open it takes this.
    signed: Mutex<Option<SignedClaims>>,
}

impl ConsumedMessage {
    pub fn parse(
        IncomingMessage { document, unreadable, redelivered, lease }: IncomingMessage,
        from: &Subscription,
        limits: &Limits,
    ) -> Self {
        let parts = unreadable.map_or_else(|| document::parse(&document, limits), Err);
        let term = Arc::new(LeaseTerm::start(lease.since(), from.ended.clone()));
        Self {
            document,
            redelivered,
            lease,
            term,
            is_first: OnceCell::new(),
            parts,
            signed: Mutex::default(),
        }
    }

    /// Keeps the message from other replicas, for as long as the broker can be reached.
    pub async fn keep_lease(&self) -> Infallible {
        let mut next = self.lease.since() + LeaseTerm::RENEWAL_INTERVAL;
        loop {
            sleep_until(next).await;
            let asked = Instant::now();
            next = asked + LeaseTerm::RENEWAL_INTERVAL;
            if timeout_at(next, self.lease.extend()).await == Ok(true) {
                self.term.renew(asked);
            }
        }
    }

    pub fn verify_seal(&mut self, batch: &mut BatchVerifier) {
        let token = self.parts.as_ref().ok().and_then(|parts| parts.headers.get(names::SEAL));
        *self.signed.get_mut() = token.and_then(|token| batch.verify(token));
    }

    pub fn parts(&self) -> Result<DocumentParts> {
        let DocumentParts { headers, body } = self.parts.as_ref().map_err(Clone::clone)?;
        Ok(DocumentParts { headers: headers.clone(), body: body.clone() })
    }

    /// Its sender and session id. They are used before the seal is checked, as they can only delay a message.
    pub fn ordering_scope(&self) -> Option<[HeaderValue; 2]> {
        let headers = &self.parts.as_ref().ok()?.headers;
        Some([headers.get(names::SENDER)?.clone(), headers.get(names::SESSION_ID)?.clone()])
    }

    /// Whether neither the broker nor `delivery.dedup` can rule out that another replica has had `call`.
    ///
    /// That can be so even on a first delivery: anyone who can publish can copy a signed document, and an inbox knows
    /// only what has run at its own replica.
    pub async fn may_be_copy(
        &self,
        config: &Config,
        from: &Subscription,
        call: &Call,
        level: Seal,
        published: Duration,
    ) -> Result<bool> {
        // On a trusted broker, whoever could publish a copy could as well publish a new message.
        if level == Seal::None && self.redelivered.is_some() {
            return Ok(!*self.is_first.get_or_try_init(|| self.lease.is_first_delivery()).await?);
        }
        let fingerprint = Fingerprint::new(call, published);
        let is_first = *self.is_first.get_or_try_init(|| self.lease.is_first(&fingerprint)).await?;
        let is_at_its_address = match &call.envelope.recipient {
            Recipient::Agent(to) => Address::agent(to).name == from.address.name,
            Recipient::Topic(_) => true,
        };
        // A copy may have gone through another broker, of which this one knows nothing.
        let is_only_broker = config.brokers.len() == 1;
        let is_in_shared_dedup =
            config.delivery.dedup.is_some() && fingerprint.age() < config.delivery.dedup_window.0;
        Ok(!(is_first && is_at_its_address && is_only_broker || is_in_shared_dedup))
    }
}
