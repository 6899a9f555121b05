//! Logs, metrics and traces. Each call reports to all three through one `Record`.

pub mod logs;
mod metrics;
mod record;
mod spans;

use std::time::{Duration, SystemTime};

pub use self::metrics::{Gauges, Metrics};
pub use self::record::{Record, Side};
pub use self::spans::Spans;
use crate::config::Config;
use crate::envelope::{Envelope, Text};

pub struct Telemetry {
    pub metrics: Metrics,
    /// Present only while traces are exported.
    pub spans: Option<Spans>,
}

impl Telemetry {
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        let metrics = Metrics::new(config.limits.label_sets);
        Ok(Self { spans: Spans::start(config, metrics.dropped_spans.clone())?, metrics })
    }

    /// Adds to a durable message's trace the time from its sending until now.
    pub fn waited(&self, envelope: &mut Envelope, action: &Text, duration: Duration) {
        let Some(spans) = &self.spans else { return };
        let Some(parent) = spans.enter(&mut envelope.trace) else { return };
        spans.push(spans::Span {
            side: None,
            trace: envelope.trace,
            parent,
            end: SystemTime::now(),
            duration,
            peer: envelope.sender.header(),
            action: action.decode().into_owned(),
            message_id: envelope.message_id.decode().into_owned(),
            session_id: envelope.session_id.as_ref().map(|id| id.decode().into_owned()),
            status: None,
            failure: None,
            tries: 0,
        });
    }
}
