//! What only a series of scrapes can tell: recent rates, progress, restarts and loaded adapters.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use crate::histogram::Histogram;
use crate::reading::{Counters, Reading};
use crate::report::{Identity, Report};

/// Latency and the hit rate cover this much of the past, and at most one step more.
const WINDOW: Duration = Duration::from_secs(60);
const STEP: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(crate) struct History {
    /// Oldest first.
    snapshots: VecDeque<(Instant, Counters)>,
    last: Counters,
    /// Most recently seen first.
    adapters: Vec<String>,
    /// By rank.
    pulses: BTreeMap<u32, Pulse>,
}

/// The latest value of a rank's sign of progress, and when it was first seen.
#[derive(Clone, Copy, Debug)]
struct Pulse {
    value: f64,
    since: Instant,
}

impl History {
    /// Makes the report for `reading`. The first one's rates cover the engine's whole life.
    pub(crate) fn report(
        &mut self,
        mut reading: Reading,
        identity: Identity,
        now: Instant,
    ) -> Report {
        let restarted = went_backwards(&self.last, &reading.counters);
        if restarted {
            *self = Self::default();
            self.snapshots.push_back((now, Counters::default()));
        }
        self.keep_adapters(&mut reading);
        self.take_pulses(&reading, now);
        while self.snapshots.get(1).is_some_and(|(at, _)| now - *at >= WINDOW) {
            self.snapshots.pop_front();
        }
        let counters = reading.counters.clone();
        let nothing = Counters::default();
        let baseline = self.snapshots.front().map_or(&nothing, |(_, counters)| counters);
        let mut report = Report { restarted, ..reading.into_report(identity, baseline) };
        for (rank, detail) in &mut report.details {
            detail.still = self.pulses.get(rank).map(|pulse| now - pulse.since);
        }
        if counters != nothing {
            if self.snapshots.back().is_none_or(|(at, _)| now - *at >= STEP) {
                self.snapshots.push_back((now, counters.clone()));
            }
            self.last = counters;
        }
        report
    }

    fn take_pulses(&mut self, reading: &Reading, now: Instant) {
        let pulses = reading.ranks.iter().filter_map(|(&number, rank)| {
            let value = rank.pulse.filter(|value| value.is_finite())?;
            let unchanged = self.pulses.get(&number).filter(|last| last.value == value);
            Some((number, *unchanged.unwrap_or(&Pulse { value, since: now })))
        });
        self.pulses = pulses.collect();
    }

    /// An adapter leaves the metrics when it goes idle, but keeps its slot until another needs it.
    fn keep_adapters(&mut self, reading: &mut Reading) {
        let Some(adapters) = &mut reading.adapters else { return };
        self.adapters.retain(|name| !adapters.contains(name));
        self.adapters.truncate(reading.adapter_slots.saturating_sub(adapters.len()));
        adapters.append(&mut self.adapters);
        self.adapters.clone_from(adapters);
    }
}

fn went_backwards(before: &Counters, now: &Counters) -> bool {
    let fell = |value: fn(&Counters) -> Option<f64>| {
        value(before).zip(value(now)).is_some_and(|(before, now)| now < before)
    };
    // The start time is derived from the boot time, which wobbles as the clock is adjusted.
    before.started_at.zip(now.started_at).is_some_and(|(a, b)| (a - b).abs() > 1.5)
        || fell(|c| c.progress)
        || fell(|c| c.cache.map(|(_, lookups)| lookups))
        || fell(|c| c.ttft.as_ref().map(Histogram::count))
        || fell(|c| c.e2e.as_ref().map(Histogram::count))
}

#[cfg(test)]
mod tests {
    use warmroute_config::EngineKind;

    use super::*;

    fn report(history: &mut History, seconds: f64, requests: f64, now: Instant) -> Report {
        let mut reading = Reading::answered(1.0);
        reading.counters.ttft = Histogram::from_totals(Some(seconds), Some(requests));
        history.report(reading, Identity::of(EngineKind::Vllm), now)
    }

    #[test]
    fn latency_leaves_the_window_after_a_minute() {
        let (mut history, start) = (History::default(), Instant::now());
        report(&mut history, 900.0, 100.0, start);
        let mut means = Vec::new();
        for second in 1..=70 {
            let report = report(&mut history, 901.0, 102.0, start + Duration::from_secs(second));
            means.push(report.observation.ttft.map(|latency| latency.mean_seconds));
        }
        assert_eq!((means[0], means[58], means[69]), (Some(0.5), Some(0.5), None));
        assert!(history.snapshots.len() <= 14);
    }
}
