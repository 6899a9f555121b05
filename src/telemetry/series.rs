//! The counters of one side, peer and action.

use foldhash::HashMap;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;

use super::latency::DurationHistogram;
use super::side::Side;
use super::stats::{BUCKET_BOUNDS, CallCounts};

pub(super) type Labels = Vec<(&'static str, String)>;

pub(super) struct Series {
    /// `side`, `peer` and `action`, in that order.
    pub labels: Labels,
    pub side: Side,
    pub calls: Counter,
    pub durations: DurationHistogram,
    pub errors: Mutex<HashMap<&'static str, Counter>>,
}

impl Series {
    pub fn peer(&self) -> &str {
        &self.labels[1].1
    }

    pub fn action(&self) -> &str {
        &self.labels[2].1
    }

    pub fn counts(&self) -> CallCounts {
        let codes = self.errors.lock().iter().map(|(&code, count)| (code.to_owned(), count.get())).collect();
        let latencies = self.durations.read();
        CallCounts {
            calls: self.calls.get(),
            codes,
            buckets: latencies.in_buckets(&BUCKET_BOUNDS),
            latencies,
        }
    }
}
