//! Durations, counted to two significant digits. So a percentile is within 5% of the true one, and counts still add
//! up across actions, minutes and sidecars.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::{MetricType, TypedMetric};
use serde::{Deserialize, Serialize};

/// From 10 µs to 27 hours. What lies outside counts as the nearest end.
const DECADES: usize = 10;
/// The leading digits 10 to 99.
const BINS_PER_DECADE: usize = 90;

/// Prometheus' buckets in microseconds. Each is at most 1.5 times the one before, and is the end of a bin.
#[rustfmt::skip]
const SCRAPED_BOUNDS: [u64; 41] = [
    500, 700, 1_000, 1_500, 2_000, 2_500, 3_500, 5_000, 7_000,
    10_000, 15_000, 20_000, 25_000, 35_000, 50_000, 70_000,
    100_000, 150_000, 200_000, 250_000, 350_000, 500_000, 700_000,
    1_000_000, 1_500_000, 2_000_000, 2_500_000, 3_500_000, 5_000_000, 7_000_000,
    10_000_000, 15_000_000, 20_000_000, 30_000_000, 45_000_000, 60_000_000, 90_000_000,
    120_000_000, 180_000_000, 240_000_000, 300_000_000,
];

/// The number of a range of durations, in ascending order.
type Bin = u16;

fn bin_of(micros: u64) -> usize {
    // A bin includes its end, as Prometheus' buckets do.
    let below = micros.saturating_sub(1).clamp(10, 10u64.pow(DECADES as u32 + 1) - 1);
    let decade = below.ilog10() - 1;
    decade as usize * BINS_PER_DECADE + (below / 10u64.pow(decade)) as usize - 10
}

fn middle_ms(bin: Bin) -> f64 {
    let (decade, digits) = (usize::from(bin) / BINS_PER_DECADE, usize::from(bin) % BINS_PER_DECADE + 10);
    (digits as f64 + 0.5) * 10f64.powi(decade as i32) / 1000.0
}

#[derive(Clone, Debug, Default)]
pub struct DurationHistogram(Arc<Counters>);

#[derive(Debug, Default)]
struct Counters {
    /// Each is made at its first use, as one action's durations span few of them.
    decades: [OnceLock<Box<[AtomicU64; BINS_PER_DECADE]>>; DECADES],
    sum_micros: AtomicU64,
}

impl DurationHistogram {
    pub fn observe(&self, duration: Duration) {
        let micros = duration.as_micros() as u64;
        let bin = bin_of(micros);
        let new = || Box::new([const { AtomicU64::new(0) }; BINS_PER_DECADE]);
        self.0.decades[bin / BINS_PER_DECADE].get_or_init(new)[bin % BINS_PER_DECADE].fetch_add(1, Relaxed);
        self.0.sum_micros.fetch_add(micros, Relaxed);
    }

    pub fn read(&self) -> Latencies {
        let firsts = (0..).step_by(BINS_PER_DECADE);
        let decades =
            self.0.decades.iter().zip(firsts).filter_map(|(decade, first)| Some((decade.get()?, first)));
        let bins =
            decades.flat_map(|(counts, first)| (first..).zip(counts.iter().map(|count| count.load(Relaxed))));
        Latencies(bins.filter(|&(_, count)| count > 0).collect())
    }
}

impl TypedMetric for DurationHistogram {
    const TYPE: MetricType = MetricType::Histogram;
}

impl EncodeMetric for DurationHistogram {
    fn encode(&self, mut encoder: MetricEncoder) -> std::fmt::Result {
        let counts: [u64; SCRAPED_BOUNDS.len() + 1] = self.read().in_buckets(&SCRAPED_BOUNDS);
        let bounds = SCRAPED_BOUNDS.into_iter().map(|micros| micros as f64 / 1e6).chain([f64::INFINITY]);
        let (buckets, sum) =
            (Vec::from_iter(bounds.zip(counts)), self.0.sum_micros.load(Relaxed) as f64 / 1e6);
        encoder.encode_histogram::<NoLabelSet>(sum, counts.iter().sum(), &buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        Self::TYPE
    }
}

/// A reading of a histogram, without its empty bins. Other sidecars send these too, so no sum may overflow.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Latencies(BTreeMap<Bin, u64>);

impl Latencies {
    pub fn combine(&mut self, other: &Self, operation: fn(u64, u64) -> u64) {
        for (&bin, &count) in &other.0 {
            let own = self.0.entry(bin).or_default();
            *own = operation(*own, count);
        }
        self.0.retain(|_, count| *count > 0);
    }

    /// The counts up to each of `bounds`, which are in microseconds, and then that of all slower calls.
    pub fn in_buckets<const N: usize>(&self, bounds: &[u64]) -> [u64; N] {
        let mut counts = [0; N];
        for (&bin, &count) in &self.0 {
            counts[bounds.partition_point(|&bound| bin_of(bound) < usize::from(bin))] += count;
        }
        counts
    }

    /// Each duration in milliseconds, in ascending order, with its count.
    pub fn in_ms(&self) -> impl Iterator<Item = (f64, u64)> {
        self.0.iter().map(|(&bin, &count)| (middle_ms(bin), count))
    }

    /// The least duration that `share` of the calls did not exceed.
    pub fn percentile_ms(&self, share: f64) -> Option<f64> {
        let mut rank = share * self.0.values().map(|&count| count as f64).sum::<f64>();
        self.in_ms().find_map(|(ms, count)| {
            rank -= count as f64;
            (rank <= 0.0).then_some(ms)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn latencies(micros: &[u64]) -> Latencies {
        let histogram = DurationHistogram::default();
        micros.iter().for_each(|&micros| histogram.observe(Duration::from_micros(micros)));
        histogram.read()
    }

    fn durations() -> impl Strategy<Value = Vec<u64>> {
        prop::collection::vec((1.05..11.0f64).prop_map(|power| 10f64.powf(power) as u64), 1..50)
    }

    #[test]
    fn one_call_is_its_own_median() {
        assert_eq!(latencies(&[]).percentile_ms(0.5), None);
        assert_eq!(latencies(&[5_004_000]).percentile_ms(0.5), Some(5050.0));
        assert_eq!(latencies(&[0, u64::MAX]).in_ms().collect::<Vec<_>>(), [(0.0105, 1), (99_500_000.0, 1)]);
    }

    #[test]
    fn a_scraped_bucket_ends_exactly_at_its_bound_and_is_narrow() {
        for (at, &bound) in SCRAPED_BOUNDS.iter().enumerate() {
            let counts: [u64; 42] = latencies(&[bound, bound + 1]).in_buckets(&SCRAPED_BOUNDS);
            assert_eq!(counts[at..at + 2], [1, 1]);
        }
        assert!(SCRAPED_BOUNDS.windows(2).all(|pair| pair[0] < pair[1] && 2 * pair[1] <= 3 * pair[0]));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_percentile_is_within_five_percent(old in durations(), mut new in durations(), share in 0.01..1.0f64) {
            let mut recent = latencies(&[&old[..], &new[..]].concat());
            recent.combine(&latencies(&old), u64::saturating_sub);
            new.sort();
            let exact = new[(share * new.len() as f64).ceil() as usize - 1] as f64 / 1000.0;
            prop_assert!((recent.percentile_ms(share).unwrap() / exact - 1.0).abs() <= 0.05);
        }
    }
}
