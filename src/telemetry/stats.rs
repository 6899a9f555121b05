//! Rates and percentiles, worked out from the counters that Prometheus scrapes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::latency::Latencies;

/// The ends of the admin API's `buckets`, in microseconds. Sidecars of 0.1.0 can read no other number of them.
#[rustfmt::skip]
pub const BUCKET_BOUNDS: [u64; 16] = [
    500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 5_000_000, 15_000_000, 60_000_000, 300_000_000,
];
/// One for each bound, and one for all that is slower.
const BUCKETS: usize = BUCKET_BOUNDS.len() + 1;

/// A reading of some calls' counters. Other sidecars send these too, so no sum may overflow.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct CallCounts {
    pub calls: u64,
    /// Errors by their code.
    pub codes: BTreeMap<String, u64>,
    pub buckets: [u64; BUCKETS],
    #[serde(default)]
    pub latencies: Latencies,
}

impl CallCounts {
    pub fn errors(&self) -> u64 {
        self.codes.values().fold(0, |sum, &count| sum.saturating_add(count))
    }

    pub fn since(&self, earlier: &Self) -> Self {
        let mut counts = self.clone();
        counts.combine(earlier, u64::saturating_sub);
        counts.codes.retain(|_, count| *count > 0);
        counts
    }

    fn combine(&mut self, other: &Self, operation: fn(u64, u64) -> u64) {
        let apply = |own: &mut u64, other: u64| *own = operation(*own, other);
        apply(&mut self.calls, other.calls);
        self.buckets.iter_mut().zip(other.buckets).for_each(|(own, other)| apply(own, other));
        self.latencies.combine(&other.latencies, operation);
        for (code, &count) in &other.codes {
            apply(self.codes.entry(code.clone()).or_default(), count);
        }
    }
}

fn thousandths(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}

/// Some calls since the start, and in the last minute. They add up across actions and across sidecars.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct TrafficStats {
    pub total: CallCounts,
    pub recent: CallCounts,
    /// Recent calls a second.
    pub rate: f64,
}

impl TrafficStats {
    pub fn add(&mut self, other: &Self) {
        self.total.combine(&other.total, u64::saturating_add);
        self.recent.combine(&other.recent, u64::saturating_add);
        self.rate += other.rate;
    }

    /// `subject`, a JSON object, with the members `recent` and `total`.
    pub fn describe(&self, mut subject: serde_json::Value) -> serde_json::Value {
        let Self { total, recent, rate } = self;
        subject["recent"] = serde_json::json!({
            "rate": thousandths(*rate),
            "calls": recent.calls,
            "errors": recent.errors(),
            "p50_ms": recent.latencies.percentile_ms(0.5),
            "p95_ms": recent.latencies.percentile_ms(0.95),
            "p99_ms": recent.latencies.percentile_ms(0.99),
            "codes": recent.codes,
        });
        subject["total"] = serde_json::json!({
            "calls": total.calls,
            "errors": total.errors(),
            "codes": total.codes,
            "buckets": total.buckets,
        });
        subject
    }
}
