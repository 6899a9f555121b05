//! A rate limit for each sender.

use std::num::NonZeroU32;
use std::time::Duration;

use foldhash::HashMap;
use governor::clock::Clock;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;

use crate::config::RateLimit;
use crate::envelope::Agent;
use crate::error::{Code, Result};

/// Senders are proven identities, so this is far more than a mesh has. Past it, all start afresh.
const MAX_SENDERS: usize = 65_536;

#[derive(Default)]
pub struct RateLimits(Mutex<HashMap<Agent, (RateLimit, DefaultDirectRateLimiter)>>);

impl RateLimits {
    pub fn check(&self, limit: RateLimit, sender: &Agent) -> Result<()> {
        let mut senders = self.0.lock();
        if senders.get(sender).is_none_or(|(known, _)| *known != limit) {
            if senders.len() >= MAX_SENDERS {
                senders.clear();
            }
            senders.extend(quota(limit).map(|quota| (sender.clone(), (limit, RateLimiter::direct(quota)))));
        }
        let Some((_, limiter)) = senders.get(sender) else { return Ok(()) };
        limiter.check().map_err(|refusal| {
            let cause = format!("{sender} may make {} calls a second", limit.per_second);
            Code::RateLimited
                .because(cause)
                .key("inbound.rate_limit")
                .retry_in(refusal.wait_time_from(limiter.clock().now()))
        })
    }
}

fn quota(limit: RateLimit) -> Option<Quota> {
    let burst = limit.burst.or(NonZeroU32::new(limit.per_second.ceil() as u32))?;
    Some(Quota::with_period(Duration::from_secs_f64(1.0 / limit.per_second))?.allow_burst(burst))
}
