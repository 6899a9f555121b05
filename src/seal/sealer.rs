//! `Sealer` seals and opens documents, which go through brokers, and hops, which go directly to a peer.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;

use super::chain::{BatchVerifier, LatestSeals};
use super::claims::{SealClaims, SealKind};
use super::cover;
use super::hop::HopSealer;
use super::keys::KeyStore;
use super::level::require_level;
use super::refusal::{invalid_seal, log_refusal};
use super::sign::{build_claims, sign};
use super::verify::{SignedClaims, verify, verify_claims, verify_signature};
use crate::config::{self, Config, Seal};
use crate::discovery::Discovery;
use crate::envelope::document::DocumentParts;
use crate::envelope::{Agent, names, unix_time};
use crate::error::{Code, Error, Result};
use crate::identity::Identity;
use crate::transport::{Body, BodyBuffer, Call};

/// How long a new key may take to reach a replica. Kubernetes updates a mounted secret within about 90 s.
const KEY_PROPAGATION_SECS: u64 = 2 * 60;

pub struct Sealer {
    config: config::SharedConfig,
    identity: Arc<Identity>,
    keys: KeyStore,
    hops: HopSealer,
    latest: LatestSeals,
}

/// How to seal a document.
pub struct SealOptions<'a> {
    pub level: Seal,
    pub kind: SealKind,
    /// The agents that can decrypt it, if `level` is `encrypt`.
    pub readers: &'a [Agent],
    pub lifetime: Duration,
    /// The address on a broker that it goes to, where it may be read together with the seals before it.
    pub address: Option<&'a str>,
}

/// A message as its sender sealed it. It may be a replay, which only a record of processed messages can detect.
pub struct OpenedMessage {
    pub parts: DocumentParts,
    pub sender: Agent,
    pub level: Seal,
    /// Both since the Unix epoch: when it was sealed, and when a copy would no longer be accepted.
    pub issued: Duration,
    pub expires: Duration,
}

impl Sealer {
    pub fn new(
        config: config::SharedConfig,
        identity: Arc<Identity>,
        discovery: Arc<Discovery>,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            config,
            hops: HopSealer::new(identity.clone())?,
            identity,
            keys: KeyStore::new(discovery),
            latest: LatestSeals::new(),
        })
    }

    /// The public key that this sidecar announces in its greeting.
    pub fn hop_key(&self) -> &str {
        self.hops.public_key()
    }

    /// Seals a document. `open` restores every header and every byte of `parts`.
    pub async fn seal(&self, parts: DocumentParts, options: SealOptions<'_>) -> Result<DocumentParts> {
        if options.level == Seal::None {
            return Ok(parts);
        }
        let readers = match options.level {
            Seal::Encrypt => Some(self.public_keys(options.readers).await?),
            _ => None,
        };
        let (mut claims, body) = build_claims(
            &self.identity,
            options.kind,
            options.lifetime,
            parts.headers,
            Some(parts.body),
            readers,
        )?;
        let body = body.unwrap_or_default();
        claims.previous = options.address.and_then(|address| self.latest.get(address));
        let token = sign(&self.identity, &claims)?;
        if let Some(address) = options.address {
            self.latest.set(address, &token);
        }
        let mut headers = HeaderMap::with_capacity(24);
        // The seal comes first, because a reader turns only a limited number of unknown fields into headers.
        headers.insert(names::SEAL, token);
        headers.extend(cover::build(claims.headers.take().unwrap_or_default(), &body));
        Ok(DocumentParts { headers, body })
    }

    pub fn batch_verifier(&self) -> BatchVerifier<'_> {
        BatchVerifier::new(&self.identity)
    }

    /// Opens a sealed document. A business error or `expired` is final; after any other error, a later attempt may
    /// succeed.
    pub async fn open(&self, parts: DocumentParts, kind: SealKind) -> Result<OpenedMessage> {
        self.open_signed(parts, kind, None).await
    }

    /// Like `open`, with what a `BatchVerifier` has returned for the document's seal.
    pub async fn open_signed(
        &self,
        parts: DocumentParts,
        kind: SealKind,
        signed: Option<SignedClaims>,
    ) -> Result<OpenedMessage> {
        let (config, DocumentParts { headers: mut cover, body }) = (self.config.load_full(), parts);
        let token =
            cover.remove(names::SEAL).ok_or_else(|| invalid_seal("the envelope has no `header.seal`"));
        let signed = signed.filter(|signed| signed.is_current(&self.identity));
        let signed = token
            .and_then(|token| signed.map_or_else(|| verify_signature(&self.identity, &token, false), Ok));
        let seal = signed.and_then(|signed| verify_claims(&self.identity, &config, signed, kind));
        let (seal, headers) = seal.inspect_err(|error| log_refusal(None, error))?;
        let level = seal.claims.level();
        let parts = async {
            if !cover::agrees(&cover, &headers, &body) {
                return Err(invalid_seal("the envelope was changed after it was sealed"));
            }
            if kind != SealKind::Reply {
                require_level(&config, &seal.recipient, level)?;
            }
            seal.check_payload(Some(&body))?;
            let parts = DocumentParts { headers, body };
            let Some(wrapped) = seal.wrapped_key(&config)? else { return Ok(parts) };
            let key = self.keys.private(&config, &wrapped.kid).await?;
            seal.decrypt(parts, wrapped, &key.ok_or_else(|| missing_private_key(&config, &seal.claims))?)
        };
        let parts = parts.await.inspect_err(|error| log_refusal(Some(&seal.sender), error))?;
        let issued = Duration::from_secs(seal.claims.iat);
        Ok(OpenedMessage { parts, sender: seal.sender, level, issued, expires: seal.expires })
    }

    /// Whether a document is exactly what its sender sealed for this agent, even if it cannot be opened here.
    pub fn is_intact(
        &self,
        config: &Config,
        DocumentParts { headers, body }: &DocumentParts,
        kind: SealKind,
    ) -> bool {
        let mut cover = headers.clone();
        cover
            .remove(names::SEAL)
            .and_then(|token| verify(&self.identity, config, &token, kind).ok())
            .is_some_and(|(seal, signed)| {
                cover::agrees(&cover, &signed, body) && seal.check_payload(Some(body)).is_ok()
            })
    }

    /// Seals `call` for the sidecar of `to`, whose greeting has `key`. `body` must be buffered, unless it is a
    /// stream.
    pub fn seal_hop(&self, call: &Call, body: Body, level: Seal, to: &Agent, key: &str) -> Result<Call> {
        self.hops.seal(call, body, level, to, key)
    }

    /// Replaces `call`, whose sender its connection has authenticated, with the call in its seal. A call without a seal
    /// is left unchanged, unless a seal is required.
    pub async fn open_hop(&self, config: &Config, buffer: &BodyBuffer, call: &mut Call) -> Result<()> {
        let opened = self.hops.open(config, buffer, call).await;
        opened.inspect_err(|error| log_refusal(Some(&call.envelope.sender), error))
    }

    /// Whether a public key for `agent` is available right now.
    pub async fn has_key(&self, config: &Config, agent: &Agent) -> bool {
        self.keys.is_available(config, agent).await
    }

    /// Returns the error if every source has answered without a key for `agent`. In the local mesh, `may_create`
    /// creates one.
    pub async fn missing_key(&self, config: &Config, agent: &Agent, may_create: bool) -> Option<Error> {
        self.keys
            .probe(config, agent, may_create)
            .await
            .err()
            .filter(|error| error.code == Code::UnknownAgent)
    }

    /// In the local mesh, senders learn that an agent has a sidecar from the existence of its key.
    pub async fn ensure_own_key(&self, config: &Config) {
        if config.identity.is_none()
            && let Err(error) = self.keys.probe(config, &config.agent, true).await
        {
            tracing::warn!(cause = error.detail, "cannot make this agent's key for encrypted messages");
        }
    }

    async fn public_keys(&self, readers: &[Agent]) -> Result<Vec<(Agent, String)>> {
        if readers.is_empty() {
            let cause = "no subscriber is known to encrypt to; list them under the topic's `subscribers`";
            return Err(Code::UnknownAgent.because(cause).key("topics"));
        }
        let (config, mut keys) = (self.config.load_full(), Vec::new());
        for reader in readers {
            keys.push((reader.clone(), self.keys.public(&config, reader, true).await?));
        }
        Ok(keys)
    }
}

/// A recent message is retried until its key arrives. An older one is refused, or it would block its queue until it
/// expires.
fn missing_private_key(config: &Config, claims: &SealClaims) -> Error {
    let is_recent = claims.iat.abs_diff(unix_time().as_secs()) < KEY_PROPAGATION_SECS;
    let cause = format!("the message is encrypted to a key that {} does not have", config.agent);
    let code = if is_recent { Code::Unreachable } else { Code::Forbidden };
    code.because(cause).key("identity.seal_keys")
}
