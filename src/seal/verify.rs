//! Verifies a seal, and decrypts the message in it.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::cipher::{ContentKey, EncryptedPart, WrappedKey};
use super::claims::{self, Encrypted, HeaderPairs, SealClaims, SealKind};
use super::cover;
use super::format::FORMAT;
use super::refusal::invalid_seal;
use crate::config::{Config, ConfigDuration};
use crate::envelope::document::DocumentParts;
use crate::envelope::{Agent, Recipient, names, unix_time};
use crate::error::{Code, Result, quoted};
use crate::identity::{Credentials, Identity, SealKey, SignatureError, Subject};

/// How far a signer's clock may be ahead. Certificates allow as much.
pub const MAX_CLOCK_SKEW_SECS: u64 = 5 * 60;

/// A seal that is authentic, has not expired, and is addressed to this agent.
pub struct VerifiedSeal {
    pub claims: SealClaims,
    pub sender: Agent,
    pub recipient: Recipient,
    pub expires: Duration,
}

/// The claims of a seal that is authentic. Nothing else about them is checked yet.
pub struct SignedClaims {
    signer: Subject,
    pub(super) claims: SealClaims,
    verified_with: Arc<Credentials>,
}

impl SignedClaims {
    /// False once the credentials have been replaced, as its signer's authority may have been removed.
    pub(super) fn is_current(&self, identity: &Identity) -> bool {
        Arc::ptr_eq(&self.verified_with, &identity.credentials())
    }
}

/// Also returns the message's headers, without those that are encrypted.
pub fn verify(
    identity: &Identity,
    config: &Config,
    token: &HeaderValue,
    kind: SealKind,
) -> Result<(VerifiedSeal, HeaderMap)> {
    verify_claims(identity, config, verify_signature(identity, token, false)?, kind)
}

/// See `Signatures::verify` for `is_vouched_for`.
pub fn verify_signature(
    identity: &Identity,
    token: &HeaderValue,
    is_vouched_for: bool,
) -> Result<SignedClaims> {
    let own = identity.credentials();
    let verified =
        own.signatures.verify(FORMAT, token.as_bytes(), is_vouched_for, |claims: &SealClaims| claims.iat);
    verified.map(|(signer, claims)| SignedClaims { signer, claims, verified_with: own }).map_err(|error| {
        match error {
            SignatureError::NotJws => invalid_seal("it is not a compact JWS"),
            SignatureError::OtherType(theirs) => Code::UnsupportedVersion.because(format!(
                "the seal's format {} is not read here; on offer: {FORMAT}",
                quoted(&theirs)
            )),
            SignatureError::Invalid(cause) => invalid_seal(cause),
        }
    })
}

pub fn verify_claims(
    identity: &Identity,
    config: &Config,
    SignedClaims { signer, mut claims, .. }: SignedClaims,
    kind: SealKind,
) -> Result<(VerifiedSeal, HeaderMap)> {
    let sender = signer.agent;
    identity.check_not_barred(&sender)?;
    if claims.kind != kind {
        return Err(invalid_seal(format!("it is for a {}, not a {kind}", claims.kind)));
    }
    let expires = expiry(config, &claims)?;

    let headers = claims.headers.take().ok_or_else(|| invalid_seal("its `headers` are malformed"))?;
    let field = |name: HeaderName| {
        let mut values = headers.get_all(&name).iter().map(|value| value.to_str().ok());
        let only = values.next().flatten().filter(|_| values.next().is_none());
        only.ok_or_else(|| invalid_seal(format!("it needs exactly one `{name}`")))
    };
    if field(names::SENDER)? != sender.as_str() {
        return Err(invalid_seal(format!("it is by {sender}, which is not the sender that it names")));
    }
    // Without an id, each replayed copy would be given a new one and run again.
    if headers.get(names::MESSAGE_ID).is_none_or(HeaderValue::is_empty) {
        return Err(invalid_seal("it has no `envelope-message-id`"));
    }
    let recipient: Recipient = field(names::RECIPIENT)?.parse().map_err(invalid_seal)?;
    if matches!(&recipient, Recipient::Agent(to) if !to.covers(&config.agent)) {
        return Err(invalid_seal(format!("it is for {recipient}, but this is {}", config.agent)));
    }
    Ok((VerifiedSeal { claims, sender, recipient, expires }, headers))
}

impl VerifiedSeal {
    /// Checks the payload, as it was sent, against the seal's digest. A hop's stream has no payload.
    pub fn check_payload(&self, payload: Option<&[u8]>) -> Result<()> {
        if self.claims.digest != payload.map(claims::digest) {
            return Err(invalid_seal("the payload was changed after it was sealed"));
        }
        Ok(())
    }

    /// The content key as it is encrypted to this agent, or `None` if the message is only signed.
    pub fn wrapped_key(&self, config: &Config) -> Result<Option<&WrappedKey>> {
        let Some(encrypted) = &self.claims.encrypted else { return Ok(None) };
        let ours = encrypted.keys.iter().find(|wrapped| wrapped.to.covers(&config.agent));
        ours.map(Some).ok_or_else(|| {
            Code::Forbidden
                .because(format!("{} did not encrypt the message to {}", self.sender, config.agent))
        })
    }

    /// Decrypts a message whose payload has been checked, with the private key for `wrapped`.
    pub fn decrypt(
        &self,
        parts: DocumentParts,
        wrapped: &WrappedKey,
        key: &SealKey,
    ) -> Result<DocumentParts> {
        let content = ContentKey::unwrap(wrapped, &self.sender, key).zip(self.claims.encrypted.as_ref());
        content
            .and_then(|(key, encrypted)| decrypt(&key, encrypted, parts))
            .ok_or_else(|| invalid_seal("it cannot be decrypted"))
    }
}

/// The certificate is validated as of `iat`, so that a message can outlive it. The receiver's `delivery.max_age` is
/// then all that stops someone who has stolen an expired key from backdating a message.
fn expiry(config: &Config, claims: &SealClaims) -> Result<Duration> {
    let (now, signed) = (unix_time(), Duration::from_secs(claims.iat));
    if claims.iat > now.as_secs() + MAX_CLOCK_SKEW_SECS {
        return Err(invalid_seal(format!(
            "it is dated {} s from now; check the clocks",
            claims.iat - now.as_secs()
        )));
    }
    let shortest = if claims.kind == SealKind::Hop { MAX_CLOCK_SKEW_SECS } else { 0 };
    let longest = config.delivery.max_age.0.max(Duration::from_secs(shortest));
    // `iat` is rounded down.
    let expires =
        Duration::from_secs(claims.exp).min(signed.saturating_add(longest + Duration::from_secs(1)));
    if now >= expires {
        let cause =
            format!("the seal expired {} ago", ConfigDuration::secs((now - expires).as_secs().max(1)));
        return Err(Code::Expired.because(cause).key("delivery.max_age"));
    }
    Ok(expires)
}

fn decrypt(
    key: &ContentKey,
    encrypted: &Encrypted,
    DocumentParts { mut headers, body }: DocumentParts,
) -> Option<DocumentParts> {
    let hidden =
        key.decrypt(EncryptedPart::Headers, &BASE64_URL_SAFE_NO_PAD.decode(&encrypted.headers).ok()?)?;
    for (name, value) in &serde_json::from_slice::<HeaderPairs>(&hidden).ok()?.take()? {
        // An encrypted header must not repeat one that was verified in the clear.
        if cover::stays_readable(name) {
            return None;
        }
        headers.try_append(name, value.clone()).ok()?;
    }
    Some(DocumentParts { headers, body: key.decrypt(EncryptedPart::Payload, &body)? })
}
