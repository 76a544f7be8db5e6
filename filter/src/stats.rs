//! Envoy stats. Their names are fixed, so no request can add one.

use warmroute_core::decision::Reason;

use crate::host::{Metric, MetricType};

/// Counts locally, and tells the host on the next tick rather than on the request path.
pub(crate) struct Counter {
    metric: Metric,
    unsent: u32,
}

impl Counter {
    fn define(name: &str) -> Self {
        Self {
            metric: Metric::define(MetricType::Counter, &format!("warmroute.{name}")),
            unsent: 0,
        }
    }

    pub(crate) fn add(&mut self, count: u32) {
        self.unsent = self.unsent.saturating_add(count);
    }

    fn flush(&mut self) {
        if self.unsent > 0 {
            self.metric.add(std::mem::take(&mut self.unsent));
        }
    }
}

pub(crate) struct Stats {
    decisions: [(Reason, Counter); Reason::ALL.len()],
    pub(crate) refused: Counter,
    pub(crate) early_picks: Counter,
    pub(crate) records_dropped: Counter,
    pub(crate) sharing_failures: Counter,
    pub(crate) observations: Metric,
    pub(crate) agent_connected: Metric,
    pub(crate) in_flight: Metric,
    pub(crate) index_keys: Metric,
}

impl Stats {
    pub(crate) fn define() -> Self {
        let gauge = |name| Metric::define(MetricType::Gauge, name);
        Self {
            decisions: Reason::ALL
                .map(|reason| (reason, Counter::define(&format!("decisions.{}", reason.as_str())))),
            refused: Counter::define("refused"),
            early_picks: Counter::define("early_picks"),
            records_dropped: Counter::define("records_dropped"),
            sharing_failures: Counter::define("sharing_failures"),
            observations: Metric::define(MetricType::Counter, "warmroute.observations"),
            agent_connected: gauge("warmroute.agent_connected"),
            in_flight: gauge("warmroute.in_flight"),
            index_keys: gauge("warmroute.index_keys"),
        }
    }

    pub(crate) fn decided(&mut self, reason: Reason) {
        if let Some((_, counter)) = self.decisions.iter_mut().find(|(known, _)| *known == reason) {
            counter.add(1);
        }
    }

    pub(crate) fn flush(&mut self) {
        let others = [
            &mut self.refused,
            &mut self.early_picks,
            &mut self.records_dropped,
            &mut self.sharing_failures,
        ];
        self.decisions
            .iter_mut()
            .map(|(_, counter)| counter)
            .chain(others)
            .for_each(Counter::flush);
    }
}
