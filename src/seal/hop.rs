//! Seals for one hop between two sidecars: a direct call, or one message of a batch.
//!
//! Such a seal is made for one attempt at one process, and is valid only on its signer's own connection. So it is
//! encrypted to the key in that process's greeting, and needs no long-lived key.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use http::header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING, UPGRADE};
use parking_lot::Mutex;

use super::claims::SealKind;
use super::level::require_level;
use super::refusal::invalid_seal;
use super::sign::{build_claims, sign};
use super::verify::{VerifiedSeal, verify};
use crate::config::{Config, Seal};
use crate::envelope::document::DocumentParts;
use crate::envelope::{Agent, Envelope, Recipient, names, new_id};
use crate::error::{Code, Result};
use crate::identity::{Identity, SealKey};
use crate::policy::LruMap;
use crate::transport::headers::{check_limits, remove_where, strip_internal};
use crate::transport::{Body, BodyBuffer, Call, Head};

/// Five minutes for the clock skew that certificates allow, and five for the upload.
const LIFETIME: Duration = Duration::from_secs(10 * 60);
/// A replay is detected among at least this many of the latest hop seals.
const REPLAY_CACHE_SIZE: usize = 1 << 16;

/// Whether the request's body may never end. Then only its head is sealed.
pub fn is_stream(head: &Head) -> bool {
    head.is_grpc() || head.headers.contains_key(names::UPGRADE)
}

/// Whether a call from a peer must go through `Sealer::open_hop`.
pub fn needs_opening(config: &Config, envelope: &Envelope) -> bool {
    config.inbound.seal != Seal::None
        || matches!(envelope.recipient, Recipient::Topic(_))
        || envelope.passthrough.iter().any(|(name, _)| name == names::SEAL)
}

pub struct HopSealer {
    identity: Arc<Identity>,
    /// The key that hops to this process are encrypted to. It is never stored.
    key: SealKey,
    /// Hashes of the senders and ids of recent seals, for detecting a replay.
    seen_ids: Mutex<LruMap<()>>,
    hasher: RandomState,
}

impl HopSealer {
    pub fn new(identity: Arc<Identity>) -> anyhow::Result<Self> {
        let seen_ids = Mutex::new(LruMap::new(REPLAY_CACHE_SIZE));
        Ok(Self { identity, key: SealKey::generate()?, seen_ids, hasher: RandomState::new() })
    }

    pub fn public_key(&self) -> &str {
        &self.key.public
    }

    pub fn seal(&self, call: &Call, body: Body, level: Seal, to: &Agent, key: &str) -> Result<Call> {
        let mut headers = call.head.headers.clone();
        call.envelope.write_for_peer(&mut headers);
        // The remaining time changes on the way, so it is not signed. Tampering with it can only harm the caller.
        headers.remove(names::TIMEOUT_MS);
        let recipient = match &call.envelope.recipient {
            Recipient::Agent(_) => to.header(),
            topic => topic.header().clone(),
        };
        headers.insert(names::RECIPIENT, recipient);

        let payload = body.whole().filter(|_| !is_stream(&call.head)).cloned();
        if payload.is_none() && !is_stream(&call.head) {
            return Err(Code::InvalidRequest.because("a request with trailers cannot be sealed"));
        }
        let readers = (level == Seal::Encrypt).then(|| vec![(to.clone(), key.to_owned())]);
        let (mut claims, sealed) =
            build_claims(&self.identity, SealKind::Hop, LIFETIME, headers, payload, readers)?;
        (claims.request, claims.jti) = (Some(request_line(&call.head)), Some(new_id().to_string()));
        Ok(Call {
            envelope: Envelope {
                passthrough: vec![(names::SEAL, sign(&self.identity, &claims)?)],
                user: None,
                ..call.envelope.clone()
            },
            head: Head { headers: HeaderMap::new(), ..call.head.clone() },
            body: sealed.map_or(body, Body::from),
        })
    }

    pub async fn open(&self, config: &Config, buffer: &BodyBuffer, call: &mut Call) -> Result<()> {
        let outer = &call.envelope;
        let Some((_, token)) = outer.passthrough.iter().find(|(name, _)| name == names::SEAL) else {
            return require_level(config, &outer.recipient, Seal::None);
        };
        let (seal, headers) = verify(&self.identity, config, token, SealKind::Hop)?;
        if seal.sender != outer.sender {
            return Err(invalid_seal(format!(
                "it is by {}, and the connection is {}'s",
                seal.sender, outer.sender
            )));
        }
        let is_same_topic = match (&seal.recipient, &outer.recipient) {
            (Recipient::Agent(_), Recipient::Agent(_)) => true,
            (signed, given) => signed.as_str() == given.as_str(),
        };
        if !is_same_topic || seal.claims.request != Some(request_line(&call.head)) {
            return Err(invalid_seal("it is for another request"));
        }
        require_level(config, &seal.recipient, seal.claims.level())?;
        self.check_replay(&seal.sender, seal.claims.jti.as_deref())?;

        let is_whole = seal.claims.digest.is_some();
        let payload = if is_whole { Some(buffer.read_request(&mut call.body).await?) } else { None };
        seal.check_payload(payload.as_deref())?;
        let parts = DocumentParts { headers, body: payload.unwrap_or_default() };
        let DocumentParts { mut headers, body } = self.decrypt(config, &seal, parts)?;
        // These headers did not pass an HTTP parser, so their framing is not to be trusted.
        strip_internal(&mut headers);
        let had_length = headers.contains_key(CONTENT_LENGTH);
        remove_where(&mut headers, |name| {
            matches!(*name, CONNECTION | CONTENT_LENGTH | TRANSFER_ENCODING | UPGRADE)
        });
        if is_whole {
            headers.extend(had_length.then(|| (CONTENT_LENGTH, body.len().into())));
            call.body = body.into();
        }
        let envelope =
            Envelope::take_from_peer(&mut headers, seal.sender, outer.recipient.clone(), config.limits.id.0)?;
        check_limits(&headers, &config.limits, 1)?;
        (call.envelope, call.head.headers) = (Envelope { deadline: outer.deadline, ..envelope }, headers);
        if is_whole || is_stream(&call.head) { Ok(()) } else { Err(invalid_seal("it has no `digest`")) }
    }

    fn decrypt(&self, config: &Config, seal: &VerifiedSeal, parts: DocumentParts) -> Result<DocumentParts> {
        match seal.wrapped_key(config)? {
            None => Ok(parts),
            Some(wrapped) if wrapped.kid == self.key.public => seal.decrypt(parts, wrapped, &self.key),
            // The attempt was meant for this sidecar's previous process. The sender's next one uses the new greeting.
            Some(_) => Err(Code::Overloaded.because("the call is encrypted to another process's key")),
        }
    }

    fn check_replay(&self, sender: &Agent, id: Option<&str>) -> Result<()> {
        let key = self.hasher.hash_one((sender, id.ok_or_else(|| invalid_seal("it has no `jti`"))?));
        let mut seen = self.seen_ids.lock();
        if seen.get(key).is_some() {
            return Err(invalid_seal("it was used before"));
        }
        seen.insert(key, ());
        Ok(())
    }
}

fn request_line(head: &Head) -> String {
    format!("{} {} {}", head.method, head.host, head.target)
}
