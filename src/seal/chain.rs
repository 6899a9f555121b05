//! Lets one signature stand for a batch of seals.
//!
//! Each seal names the one that its signer made before it for the same address. A reader that has several at once
//! starts with the last, and need not verify one that a verified seal names. Each still has its own signature, for a
//! reader that gets it alone or knows nothing of this.

use foldhash::HashMap;
use http::HeaderValue;
use parking_lot::Mutex;

use super::claims::digest;
use super::verify::{SignedClaims, verify_signature};
use crate::context::stable_hash;
use crate::identity::Identity;
use crate::policy::LruMap;

const MAX_ADDRESSES: usize = 1024;

/// The signer's side: the digest of its latest seal for each address.
pub struct LatestSeals(Mutex<LruMap<String>>);

impl LatestSeals {
    pub fn new() -> Self {
        Self(Mutex::new(LruMap::new(MAX_ADDRESSES)))
    }

    pub fn get(&self, address: &str) -> Option<String> {
        self.0.lock().get(stable_hash(&[address.as_bytes()]))
    }

    pub fn set(&self, address: &str, token: &HeaderValue) {
        let latest = digest(token.as_bytes());
        self.0.lock().insert(stable_hash(&[address.as_bytes()]), latest);
    }
}

/// The reader's side, for seals that have arrived together.
pub struct BatchVerifier<'a> {
    identity: &'a Identity,
    /// By the digest that it names, each seal that is authentic.
    later: HashMap<String, HeaderValue>,
}

impl<'a> BatchVerifier<'a> {
    pub(super) fn new(identity: &'a Identity) -> Self {
        Self { identity, later: HashMap::default() }
    }

    /// To be called for the last seal first. Returns `None` for one that is not authentic.
    pub fn verify(&mut self, token: &HeaderValue) -> Option<SignedClaims> {
        let later = if self.later.is_empty() { None } else { self.later.remove(&digest(token.as_bytes())) };
        // The header has the certificate, and a signer speaks only for itself.
        let is_vouched_for = later.is_some_and(|later| jws_header(&later) == jws_header(token));
        let mut signed = verify_signature(self.identity, token, is_vouched_for).ok()?;
        self.later.extend(signed.claims.previous.take().map(|previous| (previous, token.clone())));
        Some(signed)
    }
}

fn jws_header(token: &HeaderValue) -> Option<&[u8]> {
    memchr::memchr(b'.', token.as_bytes()).map(|end| &token.as_bytes()[..end])
}
