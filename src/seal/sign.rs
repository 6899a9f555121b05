//! Builds a seal's claims, encrypts what must be hidden, and signs the result.

use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue};

use super::cipher::{ContentKey, EncryptedPart};
use super::claims::{self, Encrypted, HeaderPairs, SealClaims, SealKind};
use super::cover;
use super::format::FORMAT;
use crate::envelope::{Agent, names, unix_time};
use crate::error::{Code, Result};
use crate::identity::Identity;

/// Returns the claims, and the payload as it is sent. If `readers` and their public keys are given, both are
/// encrypted.
pub fn build_claims(
    identity: &Identity,
    kind: SealKind,
    lifetime: Duration,
    mut headers: HeaderMap,
    mut payload: Option<Bytes>,
    readers: Option<Vec<(Agent, String)>>,
) -> Result<(SealClaims, Option<Bytes>)> {
    headers.remove(names::SEAL);
    headers.insert(names::SENDER, identity.agent.header());
    let encrypted = readers.map(|readers| {
        let (readable, hidden) = split_readable(&headers);
        headers = readable;
        let encrypted = encrypt(identity, &readers, &HeaderPairs::new(hidden), &mut payload);
        encrypted.ok_or_else(|| Code::Unreachable.because("the recipient's key cannot be encrypted to"))
    });
    let (encrypted, now) = (encrypted.transpose()?, unix_time());
    let claims = SealClaims {
        kind,
        iat: now.as_secs(),
        exp: now.saturating_add(lifetime).as_secs().saturating_add(1),
        headers: HeaderPairs::new(headers),
        digest: payload.as_deref().map(claims::digest),
        encrypted,
        request: None,
        jti: None,
        previous: None,
    };
    Ok((claims, payload))
}

pub fn sign(identity: &Identity, claims: &SealClaims) -> Result<HeaderValue> {
    let own = identity.credentials();
    let token = match claims.iat < own.subject.not_after.as_secs() {
        true => own.signatures.sign(FORMAT, claims),
        false => Err(format!("the certificate expired at {}", own.subject.expiry())),
    };
    let token = token.and_then(|token| HeaderValue::try_from(token).map_err(|error| error.to_string()));
    token.map_err(|cause| Code::Unreachable.because(format!("cannot sign: {cause}")).key("identity.cert"))
}

/// The headers that encryption leaves readable, and the others.
fn split_readable(headers: &HeaderMap) -> (HeaderMap, HeaderMap) {
    let pairs = headers.iter().map(|(name, value)| (name.clone(), value.clone()));
    pairs.partition(|(name, _)| cover::stays_readable(name))
}

fn encrypt(
    identity: &Identity,
    readers: &[(Agent, String)],
    hidden: &HeaderPairs,
    payload: &mut Option<Bytes>,
) -> Option<Encrypted> {
    let content = ContentKey::random();
    let keys = readers.iter().map(|(to, key)| content.wrap(&identity.agent, to, key));
    let headers = content.encrypt(EncryptedPart::Headers, &serde_json::to_vec(hidden).ok()?)?;
    if let Some(payload) = payload {
        *payload = content.encrypt(EncryptedPart::Payload, payload)?;
    }
    Some(Encrypted { keys: keys.collect::<Option<_>>()?, headers: BASE64_URL_SAFE_NO_PAD.encode(headers) })
}
