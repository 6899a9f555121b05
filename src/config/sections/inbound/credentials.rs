//! `inbound.api_keys`: how a peer without a certificate or a token proves its name.

use std::fmt;
use std::str::FromStr;

use crate::scalar::scalar;

/// The SHA-256 hashes of one agent's API keys. It has several while one replaces another.
#[derive(Debug)]
pub struct KeyHashes(pub Vec<[u8; 32]>);

impl FromStr for KeyHashes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let hash = |text: &str| hex::decode(text.strip_prefix("sha256:")?).ok()?.try_into().ok();
        let hashes: Option<Vec<_>> = text.split_whitespace().map(hash).collect();
        // The text is not quoted, as it may be the key itself.
        let hashes = hashes.filter(|hashes| !hashes.is_empty());
        hashes
            .map(Self)
            .ok_or("write `sha256:` and the key's hash, as `printf %s KEY | sha256sum` gives it".into())
    }
}

impl fmt::Display for KeyHashes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hashes: Vec<_> = self.0.iter().map(|hash| format!("sha256:{}", hex::encode(hash))).collect();
        f.write_str(&hashes.join(" "))
    }
}

scalar!(KeyHashes, {"type": "string"});
