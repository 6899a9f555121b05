//! Logs, metrics and traces. Each call reports to all three through one `Record`.

pub mod logs;
mod metrics;
mod record;
mod spans;

pub use self::metrics::{Gauges, Metrics};
pub use self::record::{Record, Side};
pub use self::spans::Spans;
use crate::config::Config;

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
}
