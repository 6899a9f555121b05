//! Conversions of time, and the backoff after a peer or a broker has failed.

use std::time::{Duration, SystemTime};

use crate::policy::backoff;

pub const MIN_BACKOFF: Duration = Duration::from_millis(50);
pub const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// How often a replica repeats its claim to a task that it is running.
pub const CLAIM_RENEWAL: Duration = Duration::from_secs(5);

/// How long to wait before using a peer or a broker again. Attempts at the agent use `delivery.backoff` instead.
pub fn transport_backoff(failures: u32) -> Duration {
    backoff(failures, MIN_BACKOFF, MAX_BACKOFF)
}

pub fn millis(duration: Duration) -> i64 {
    duration.as_millis() as i64
}

pub fn format_date(unix_millis: i64) -> String {
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(unix_millis.max(0) as u64);
    humantime::format_rfc3339_seconds(time).to_string()
}
