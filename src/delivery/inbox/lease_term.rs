//! The time in which a broker gives a message to no other replica.

use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

/// Less than the 10 s after which a broker moves the messages of a consumer that it does not hear from.
const LENGTH: Duration = Duration::from_secs(8);

pub struct LeaseTerm {
    subscription_ended: CancellationToken,
    /// Not a timer, so that a process which was frozen knows at once that the time has passed. It is by both
    /// clocks, as the monotonic one stops while a machine sleeps.
    expires: Mutex<(Instant, SystemTime)>,
}

impl LeaseTerm {
    /// Leaves time for a second try.
    pub const RENEWAL_INTERVAL: Duration = Duration::from_millis(2500);

    pub fn start(since: Instant, subscription_ended: CancellationToken) -> Self {
        Self { subscription_ended, expires: Mutex::new(expiry(since)) }
    }

    /// The broker has confirmed an extension that was `asked` for then. That does not undo a lapse.
    pub fn renew(&self, asked: Instant) {
        if !self.has_lapsed() {
            *self.expires.lock() = expiry(asked);
        }
    }

    pub fn has_lapsed(&self) -> bool {
        let (monotonic, wall) = *self.expires.lock();
        self.subscription_ended.is_cancelled() || monotonic <= Instant::now() || wall <= SystemTime::now()
    }
}

fn expiry(since: Instant) -> (Instant, SystemTime) {
    (since + LENGTH, SystemTime::now() + LENGTH)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn it_lasts_while_it_is_renewed_in_time_and_no_renewal_undoes_a_lapse() {
        let term = LeaseTerm::start(Instant::now(), CancellationToken::new());
        for (seconds, has_lapsed) in [(7, false), (7, false), (8, true), (0, true)] {
            tokio::time::advance(Duration::from_secs(seconds)).await;
            term.renew(Instant::now());
            assert_eq!(term.has_lapsed(), has_lapsed);
        }
    }
}
