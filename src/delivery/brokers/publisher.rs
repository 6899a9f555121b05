//! The sender's side: turns a message of the outbox into a sealed document, and publishes it.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::HeaderValue;
use parking_lot::Mutex;

use super::address::Address;
use super::client::BrokerClient;
use super::driver::OutgoingMessage;
use super::{event_user, format, privacy};
use crate::config::{Config, Seal};
use crate::context::stable_hash;
use crate::delivery::message::StoredMessage;
use crate::delivery::outbox::{BrokerPublisher, Publication};
use crate::delivery::services::Services;
use crate::delivery::topics;
use crate::envelope::{Agent, HeaderText, Recipient, document, names};
use crate::error::{Code, Result};
use crate::future::boxed;
use crate::outbound::fault;
use crate::payload;
use crate::policy::LruMap;
use crate::seal::{self, SealKind};
use crate::transport::Call;

pub struct Publisher {
    services: Arc<Services>,
    /// By name. They are made at the start, and a reload does not change them.
    pub(super) clients: BTreeMap<String, Arc<BrokerClient>>,
    pub(super) published: PublishedDigests,
}

impl Publisher {
    pub fn new(services: &Arc<Services>) -> Arc<Self> {
        let config = services.config.load();
        let clients =
            config.brokers.iter().map(|(name, broker)| (name.clone(), BrokerClient::new(name, broker)));
        Arc::new(Self {
            services: services.clone(),
            clients: clients.collect(),
            published: PublishedDigests::new(),
        })
    }

    fn client(&self, name: &str) -> Result<&BrokerClient> {
        self.clients.get(name).map(Arc::as_ref).ok_or_else(|| {
            Code::Unreachable
                .because(format!("this sidecar was started without the broker {name}"))
                .key("brokers")
        })
    }

    async fn seal_and_publish(
        &self,
        config: &Config,
        broker: &str,
        publication: Publication<'_>,
    ) -> Result<()> {
        let Services { outbound, discovery, store, .. } = &*self.services;
        let Publication { message, action, terms, redelivered, reply_tag } = publication;
        let (client, message) = (self.client(broker)?, StoredMessage::read(message)?);
        let timeout = [terms.timeout_ms, message.timeout_ms].into_iter().filter(|&ms| ms > 0).min();
        let mut call = message.into_call(None, usize::MAX)?;
        let asked = seal::level_for(config, &call.envelope.recipient, action).max(client.min_seal());
        let level = privacy::protect(&outbound.sealer, config, client, &mut call, asked).await?;
        let lifetime = Duration::from_millis(terms.life_ms);
        let session = call.envelope.session_id.as_ref().map(|session| session.decode().into_owned());
        let (address, readers, fault) = match call.envelope.recipient.clone() {
            Recipient::Agent(to) => {
                let (chosen, route) =
                    (version_by_split(config, &to, call.envelope.session()), config.outbound.get(&to));
                call.envelope.recipient = Recipient::Agent(chosen.clone());
                (
                    Address::agent(&chosen),
                    vec![chosen],
                    fault::sample(route.actions.get(action).unwrap_or(route)),
                )
            }
            Recipient::Topic(topic) => {
                let readers = if level == Seal::Encrypt {
                    topics::subscribers(discovery, config, &topic).await?
                } else {
                    if privacy::has_private_user(&client.config, &call) {
                        event_user::seal(&self.services, config, &topic, &mut call, lifetime).await?;
                    }
                    Vec::new()
                };
                (Address::topic(&topic, &config.agent), readers, None)
            }
        };

        let mut parts = format::write_call(&call);
        let headers = &mut parts.headers;
        headers.insert(names::EXPIRES, format::write_time(lifetime));
        headers.extend((level != Seal::None).then(|| (names::PUBLISHED, format::write_time(Duration::ZERO))));
        headers
            .extend((level != asked).then(|| (names::REPLY_SEAL, HeaderValue::from_static(asked.as_str()))));
        headers.insert(names::MAX_ATTEMPTS, format::write_max_attempts(&call.envelope, terms.max_attempts));
        headers.extend(timeout.map(|ms| (names::TIMEOUT_MS, ms.into())));
        if redelivered {
            headers.insert(names::REDELIVERED, HeaderValue::from_static("true"));
        }
        if let Some(tag) = &reply_tag {
            let replies = Address::replies(&config.agent, store.id);
            client.register(&replies).await?;
            headers.insert(names::REPLY_TO, HeaderText::from_encoded(&replies.name).into());
            headers.insert(names::REPLY_TAG, HeaderText::from_encoded(tag).into());
        }
        let options = seal::SealOptions {
            level,
            kind: SealKind::Message,
            readers: &readers,
            lifetime,
            address: Some(&address.name),
        };
        let parts = outbound.sealer.seal(parts, options).await?;
        // Base64 makes an encrypted payload a third longer, which the binary form does not.
        let is_too_long = |json: &Bytes| level == Seal::Encrypt && client.check_size(json.len()).is_err();
        let json = (!payload::hop::is_packed(&call.head.headers))
            .then(|| document::write(&parts.headers, &parts.body));
        let document = json
            .filter(|json| !is_too_long(json))
            .unwrap_or_else(|| payload::document::write(&parts.headers, &parts.body, &config.limits));
        let outgoing = OutgoingMessage { document, session, cause: None };
        client.check_size(outgoing.document.len())?;
        if reply_tag.is_some() {
            self.published.insert(&outgoing.document);
        }

        let Some(&fault) = fault else { return client.publish(&address, &outgoing).await };
        outbound.record_fault(&fault, &call);
        let send = async { client.publish(&address, &outgoing).await.map(|()| Default::default()) };
        Box::pin(fault::inject(&fault::as_error(fault), send)).await.map(drop)
    }
}

impl BrokerPublisher for Publisher {
    fn check<'a>(&'a self, config: &'a Config, broker: &'a str, call: &'a Call) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let client = self.client(broker)?;
            client.check_size(call.body.whole().map_or(0, Bytes::len))?;
            privacy::check(&self.services.outbound.sealer, config, client, call).await
        })
    }

    fn connect<'a>(&'a self, broker: &'a str) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move { self.client(broker)?.connect().await })
    }

    fn publish<'a>(
        &'a self,
        config: &'a Config,
        broker: &'a str,
        publication: Publication<'a>,
    ) -> BoxFuture<'a, Result<()>> {
        boxed(|| self.seal_and_publish(config, broker, publication))
    }
}

/// The digests of the latest requests that this process has published.
pub struct PublishedDigests {
    digests: Mutex<LruMap<()>>,
    hasher: RandomState,
}

impl PublishedDigests {
    fn new() -> Self {
        Self { digests: Mutex::new(LruMap::new(1 << 16)), hasher: RandomState::new() }
    }

    fn insert(&self, document: &[u8]) {
        let key = self.hasher.hash_one(format::digest(document));
        self.digests.lock().insert(key, ());
    }

    /// The request's tag within a reply's. The refusal of an unauthenticated document adds that document's digest,
    /// and counts only if this process published it.
    pub fn request_tag<'a>(&self, reply_tag: &'a str) -> Result<&'a str> {
        match reply_tag.rsplit_once('/') {
            None => Ok(reply_tag),
            Some((tag, digest)) if self.digests.lock().get(self.hasher.hash_one(digest)).is_some() => Ok(tag),
            Some(_) => {
                Err(Code::Unauthenticated.because("it refuses a document that this process did not publish"))
            }
        }
    }
}

/// The version that the route's `split` gives a session. It goes by weight alone, as a broker does not tell which
/// versions are healthy.
fn version_by_split(config: &Config, to: &Agent, session: &HeaderText) -> Agent {
    let Some(split) = config.outbound.split(to) else { return to.clone() };
    let total: u128 = split.values().map(|&weight| u128::from(weight)).sum();
    let mut point = (u128::from(stable_hash(&[session.encoded()])) * total) >> 64;
    let chosen = split
        .iter()
        .find(|(_, weight)| point.checked_sub((**weight).into()).map(|rest| point = rest).is_none());
    chosen.and_then(|(version, _)| Agent::new(to.name(), Some(version)).ok()).unwrap_or_else(|| to.clone())
}
