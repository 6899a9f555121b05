//! The claims of a seal's JWS. See docs/reference/seal-format.md; a change that readers cannot ignore needs a new
//! `FORMAT`.

use std::borrow::Cow;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::{HeaderMap, HeaderValue};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::cipher::WrappedKey;
use crate::config::Seal;
use crate::envelope::names;
use crate::scalar::keywords;

keywords! {
    /// What a seal was made for, so that one kind cannot be replayed as another.
    SealKind { Message = "message", Reply = "reply", Hop = "hop", User = "user" }
}

#[derive(Deserialize, Serialize)]
pub struct SealClaims {
    pub kind: SealKind,
    /// Both in seconds since the Unix epoch.
    pub iat: u64,
    pub exp: u64,
    /// The message in header form. If it is encrypted, only the fields that stay readable.
    pub headers: HeaderPairs,
    /// The SHA-256 of the payload as it is sent. Only a hop's seal on a stream has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encrypted: Option<Encrypted>,
    /// On a hop: the request's method, host and target.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<String>,
    /// On a hop: distinguishes two attempts of one call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub jti: Option<String>,
    /// Over a broker: the SHA-256 of the signer's seal before this one. See `chain`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct Encrypted {
    pub keys: Vec<WrappedKey>,
    /// The remaining headers: `HeaderPairs` as JSON, encrypted, in base64url.
    pub headers: String,
}

impl SealClaims {
    pub fn level(&self) -> Seal {
        if self.encrypted.is_some() { Seal::Encrypt } else { Seal::Sign }
    }
}

pub fn digest(payload: &[u8]) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, payload))
}

/// Headers as pairs of name and value. A value's bytes are read as Latin-1, since they need not be UTF-8.
pub struct HeaderPairs(Option<HeaderMap>);

#[derive(Deserialize, Serialize)]
struct Pair<'a>(#[serde(borrow)] Cow<'a, str>, #[serde(borrow)] Cow<'a, str>);

impl HeaderPairs {
    pub fn new(headers: HeaderMap) -> Self {
        Self(Some(headers))
    }

    /// Returns `None` if a pair that was read is not a valid header.
    pub fn take(&mut self) -> Option<HeaderMap> {
        self.0.take()
    }
}

impl Serialize for HeaderPairs {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(self.0.iter().flatten().map(|(name, value)| {
            let latin1 = |_| value.as_bytes().iter().copied().map(char::from).collect();
            Pair(name.as_str().into(), value.to_str().map_or_else(latin1, Cow::from))
        }))
    }
}

impl<'de> Deserialize<'de> for HeaderPairs {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Vec::deserialize(from).map(|pairs| Self(to_headers(&pairs)))
    }
}

fn to_headers(pairs: &[Pair]) -> Option<HeaderMap> {
    let mut headers = HeaderMap::try_with_capacity(pairs.len()).ok()?;
    for Pair(name, value) in pairs {
        let latin1 = || value.chars().map(|c| c.try_into().ok()).collect::<Option<Vec<u8>>>();
        let value =
            if value.is_ascii() { HeaderValue::from_str(value) } else { HeaderValue::from_bytes(&latin1()?) };
        headers.try_append(names::parse(name.as_bytes()).ok()?, value.ok()?).ok()?;
    }
    Some(headers)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_header_survives_a_seal(values in prop::collection::vec(prop::collection::vec(0x80u8.., 0..9), 0..4)) {
            let values = values.iter().map(|value| (http::header::COOKIE, HeaderValue::from_bytes(value).unwrap()));
            let headers = HeaderMap::from_iter(values);
            let mut pairs: HeaderPairs = serde_json::from_slice(&serde_json::to_vec(&HeaderPairs::new(headers.clone()))?)?;
            prop_assert_eq!(pairs.take(), Some(headers));
        }
    }
}
