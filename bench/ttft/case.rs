//! Chooses each workload's load, length and speed-up by fixed rules.

use std::path::Path;
use std::sync::Arc;

use warmroute_core::settings::Weights;
use warmroute_sim::engine::Costs;
use warmroute_sim::fleet::{Rule, VirtualFleet};
use warmroute_sim::workload::{Pattern, Workload, read_trace};

pub(crate) const DEFAULT_PATTERNS: [Pattern; 6] = [
    Pattern::Chat,
    Pattern::Documents,
    Pattern::Agents,
    Pattern::HotPrompt,
    Pattern::NoReuse,
    Pattern::DecodeHeavy,
];

const REPLICAS: usize = 8;
const SEED: u64 = 1;
const GENERATED_LOAD: f64 = 0.5;
/// A trace runs at the load where least request gives this many times the no-queue TTFT.
const TRACE_SLOWDOWN: f64 = 4.0;
/// The real requests a second that each router gets, where a speed-up allows it.
const WALL_RATE: f64 = 25.0;
const MOST_SPEEDUP: f64 = 6.0;

/// One workload, ready to send.
pub(crate) struct Case {
    pub(crate) workload: Arc<Workload>,
    /// `None` for a trace.
    pub(crate) pattern: Option<Pattern>,
    /// Requests a simulated second.
    pub(crate) rate: f64,
    pub(crate) speedup: f64,
}

impl Case {
    pub(crate) fn generated(pattern: Pattern, seconds: f64) -> Self {
        let workload = pattern.generate((seconds * WALL_RATE) as usize, REPLICAS, SEED);
        let rate = GENERATED_LOAD * workload.capacity(&Costs::default());
        Self::new(workload, Some(pattern), rate)
    }

    pub(crate) fn trace(file: &Path, seconds: f64) -> anyhow::Result<Self> {
        let workload = read_trace(file, (seconds * WALL_RATE) as usize, REPLICAS)?;
        eprintln!("{}: finding the load in virtual time", workload.name);
        let costs = Costs::default();
        let wanted = TRACE_SLOWDOWN * workload.no_queue_ttft(&costs);
        let (mut low, mut high) = (0.0, 2.0 * workload.capacity(&costs));
        let fleet = VirtualFleet::new(workload.clone(), costs);
        for _ in 0..8 {
            let rate = f64::midpoint(low, high);
            let summary = fleet.run(Rule::LeastRequest, rate, Weights::default(), SEED);
            if summary.ttft_mean_seconds < wanted { low = rate } else { high = rate }
        }
        Ok(Self::new(workload, None, f64::midpoint(low, high)))
    }

    fn new(workload: Workload, pattern: Option<Pattern>, rate: f64) -> Self {
        let speedup = (WALL_RATE / rate).clamp(1.0, MOST_SPEEDUP);
        Self { workload: Arc::new(workload), pattern, rate, speedup }
    }

    /// How long sending takes.
    pub(crate) fn wall_seconds(&self) -> f64 {
        self.workload.requests.len() as f64 / self.rate / self.speedup
    }
}
