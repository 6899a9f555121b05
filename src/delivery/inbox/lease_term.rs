//! The time in which a broker gives a message to no other replica.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

/// Less than the 10 s after which a broker moves the messages of a consumer that it does not hear from.
const LENGTH: Duration = Duration::from_secs(8);

pub struct LeaseTerm {
    subscription_ended: CancellationToken,
    /// A time and not a timer's doing, so that a process which was frozen knows at once that it has passed.
    expires: Mutex<Instant>,
}

impl LeaseTerm {
    /// Leaves time for a second try.
    pub const RENEWAL_INTERVAL: Duration = Duration::from_millis(2500);

    pub fn start(subscription_ended: CancellationToken) -> Self {
        Self { subscription_ended, expires: Mutex::new(Instant::now() + LENGTH) }
    }

    /// The broker has confirmed an extension that was `asked` for then. That does not undo a lapse.
    pub fn renew(&self, asked: Instant) {
        if !self.has_lapsed() {
            *self.expires.lock() = asked + LENGTH;
        }
    }

    pub fn has_lapsed(&self) -> bool {
        self.subscription_ended.is_cancelled() || *self.expires.lock() <= Instant::now()
    }
}
