//! Identifies the copies of one message, so that a driver can tell whether another replica may have had one.

use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::delivery::message::MessageKey;
use crate::envelope::unix_time;
use crate::transport::Call;

pub struct Fingerprint {
    /// A hash of the message's key in the inbox.
    pub id: String,
    /// Since the Unix epoch, by its sender's clock.
    pub published: Duration,
}

impl Fingerprint {
    pub fn new(call: &Call, published: Duration) -> Self {
        let MessageKey { id, sender, recipient, action, .. } = MessageKey::at_receiver(call);
        let parts = serde_json::to_vec(&[id, sender, recipient, action]).unwrap_or_default();
        let id = hex::encode(&Sha256::digest(parts)[..16]);
        Self { id, published }
    }

    pub fn age(&self) -> Duration {
        unix_time().saturating_sub(self.published)
    }
}
