//! Runs several rules at several loads on one virtual fleet.

use serde::Serialize;
use warmroute_core::settings::Weights;

use crate::fleet::{Rule, Setup, VirtualFleet};
use crate::parallel;
use crate::summary::{Summary, table};

/// What to run.
#[derive(Clone, Debug)]
pub struct Sweep {
    /// The rules to compare.
    pub rules: Vec<Rule>,
    /// Requests a second.
    pub rates: Vec<f64>,
    /// warmroute's coefficients.
    pub weights: Weights,
    /// Seeds every rule's random draws.
    pub seed: u64,
}

/// One rule at one load.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Point {
    /// The rule's name.
    pub rule: String,
    /// The rate as a share of the fleet's capacity.
    pub load: f64,
    /// The rate.
    pub requests_per_second: f64,
    /// What came of it.
    #[serde(flatten)]
    pub summary: Summary,
}

/// One workload's results.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Curves {
    /// The workload's name.
    pub workload: String,
    /// The size of the fleet.
    pub replicas: usize,
    /// The mean time to first token if each request had a cold replica to itself.
    pub no_queue_ttft_seconds: f64,
    /// By rate, then by rule.
    pub points: Vec<Point>,
}

impl Sweep {
    /// Uses every core, and calls `progress` after each run.
    pub fn run(&self, fleet: &VirtualFleet, progress: impl Fn() + Sync) -> Curves {
        let setup = |&rule| Setup::weighted(rule, self.weights, self.seed);
        let setups: Vec<_> = self.rules.iter().map(setup).collect();
        Curves::measure(fleet, &setups, &self.rates, progress)
    }
}

impl Curves {
    /// Runs each setup at each rate, on every core, and calls `progress` after each run.
    pub fn measure(
        fleet: &VirtualFleet,
        setups: &[Setup],
        rates: &[f64],
        progress: impl Fn() + Sync,
    ) -> Self {
        let workload = fleet.workload();
        let capacity = workload.capacity(fleet.costs());
        let runs = rates.iter().flat_map(|&rate| setups.iter().map(move |setup| (rate, setup)));
        let points = parallel::map(runs, |(rate, setup)| {
            let summary = fleet.play(setup, rate).figures().summary;
            progress();
            Point { rule: setup.name(), load: rate / capacity, requests_per_second: rate, summary }
        });
        Self {
            workload: workload.name.clone(),
            replicas: workload.speeds.len(),
            no_queue_ttft_seconds: workload.no_queue_ttft(fleet.costs()),
            points,
        }
    }

    /// One row for each point, with its mean TTFT over the best other rule's at that load.
    pub fn table(&self) -> String {
        let row = |point: &Point| {
            let others = self.points.iter().filter(|other| {
                other.load == point.load && other.rule != point.rule && other.summary.served > 0
            });
            let best = others.map(|other| other.summary.ttft_mean_seconds).reduce(f64::min);
            let ratio = best.map(|best| format!("{:.2}x", point.summary.ttft_mean_seconds / best));
            let mut row = vec![
                point.rule.clone(),
                format!("{:.2}", point.load),
                format!("{:.1}", point.requests_per_second),
            ];
            row.extend(point.summary.cells());
            row.push(ratio.unwrap_or_else(|| "-".to_owned()));
            row
        };
        let headings = [&["Rule", "Load", "Req/s"], &Summary::COLUMNS[..], &["TTFT/best other"]];
        table(&headings.concat(), 1, self.points.iter().map(row).collect())
    }
}
