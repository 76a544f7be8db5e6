//! Cumulative latency histograms, and what the difference of two says.

use warmroute_core::observation::Latency;

use crate::prometheus::{Metrics, Sample};

const MAX_BUCKETS: usize = 256;

/// Observations since the engine started, in seconds.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Histogram {
    sum: f64,
    count: f64,
    /// Finite upper bounds, rising, each with the observations at or below it.
    buckets: Vec<(f64, f64)>,
}

impl Histogram {
    /// For an engine that exports only a total time and a count.
    pub(crate) fn from_totals(seconds: Option<f64>, count: Option<f64>) -> Option<Self> {
        Some(Self { sum: seconds?, count: count?, buckets: Vec::new() })
    }

    /// Reads the first of `families` that exists, summed over its label sets.
    pub(crate) fn first_of(metrics: &Metrics, families: &[&str]) -> Option<Self> {
        families.iter().find_map(|family| Self::read(metrics, family, 1.0, |_| true))
    }

    /// Sums the label sets that `keep` accepts. One of the family's units is `unit` seconds.
    pub(crate) fn read(
        metrics: &Metrics,
        family: &str,
        unit: f64,
        keep: impl Fn(&Sample) -> bool,
    ) -> Option<Self> {
        let total = |suffix| {
            let values = metrics.part(family, suffix).filter(&keep).map(|s| s.quantity());
            values.reduce(|a, b| a + b).filter(|total| total.is_finite())
        };
        let mut histogram = Self::from_totals(Some(total("_sum")? * unit), total("_count"))?;
        let buckets = &mut histogram.buckets;
        for sample in metrics.part(family, "_bucket").filter(&keep) {
            let Some(bound) = sample.parsed::<f64>("le").filter(|le| le.is_finite()) else {
                continue;
            };
            match buckets.binary_search_by(|(known, _)| known.total_cmp(&(bound * unit))) {
                Ok(at) => buckets[at].1 += sample.quantity(),
                Err(at) if buckets.len() < MAX_BUCKETS => {
                    buckets.insert(at, (bound * unit, sample.quantity()));
                }
                Err(_) => {}
            }
        }
        Some(histogram)
    }

    pub(crate) fn count(&self) -> f64 {
        self.count
    }

    /// The latency of what was observed after `earlier`; `None` if nothing was.
    pub(crate) fn since(&self, earlier: Option<&Self>) -> Option<Latency> {
        let nothing = Self::default();
        let earlier = earlier.unwrap_or(&nothing);
        let (sum, count) = (self.sum - earlier.sum, self.count - earlier.count);
        (count > 0.0 && sum >= 0.0).then(|| Latency {
            mean_seconds: sum / count,
            p50_seconds: self.quantile(earlier, 0.5 * count),
            p99_seconds: self.quantile(earlier, 0.99 * count),
        })
    }

    /// Interpolates within a bucket. Past the last finite bound the answer is not known.
    fn quantile(&self, earlier: &Self, rank: f64) -> Option<f64> {
        let (mut floor, mut below) = (0.0, 0.0);
        for (at, &(bound, total)) in self.buckets.iter().enumerate() {
            let within = total - earlier.buckets.get(at).map_or(0.0, |bucket| bucket.1);
            if within >= rank {
                let estimate = floor + (bound - floor) * (rank - below) / (within - below);
                return estimate.is_finite().then_some(estimate);
            }
            (floor, below) = (bound, within);
        }
        None
    }
}
