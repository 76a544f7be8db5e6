//! Running totals over decision records.

use std::collections::BTreeMap;

use prometheus_client::metrics::histogram::Histogram;
use warmroute_core::decision::{DecisionRecord, Reason};
use warmroute_core::fleet::Fleet;

use super::explanation::predicted_on_server;

const TTFT_BUCKETS: [f64; 13] =
    [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 60.0, 120.0];
const MAX_TTFT_SAMPLES: usize = 2048;

/// Cached tokens, and the prompt tokens of the same requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CachedTokens {
    pub(crate) cached: u64,
    pub(crate) prompt: u64,
}

impl CachedTokens {
    fn add(&mut self, cached: u32, prompt: u32) {
        self.cached += u64::from(cached.min(prompt));
        self.prompt += u64::from(prompt);
    }

    pub(crate) fn rate_since(self, earlier: Self) -> Option<f64> {
        let prompt = self.prompt - earlier.prompt;
        (prompt > 0).then(|| (self.cached - earlier.cached) as f64 / prompt as f64)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Totals {
    pub(crate) decisions: u64,
    pub(crate) failed_open: u64,
    /// Records that gateways could not send.
    pub(crate) dropped: u64,
    pub(crate) predicted: CachedTokens,
    pub(crate) observed: CachedTokens,
}

#[derive(Clone, Debug)]
pub(crate) struct ModelTally {
    /// In the order of [`Reason::ALL`].
    pub(crate) reasons: [u64; Reason::ALL.len()],
    pub(crate) ttft: Histogram,
}

impl Default for ModelTally {
    fn default() -> Self {
        Self { reasons: Default::default(), ttft: Histogram::new(TTFT_BUCKETS) }
    }
}

#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) totals: Totals,
    /// Only the fleet's own names, since clients can send any. The rest count under `""`.
    pub(crate) models: BTreeMap<String, ModelTally>,
    ttft_samples: Vec<u64>,
    ttft_seen: usize,
}

impl Tally {
    pub(super) fn follow(&mut self, fleet: &Fleet) {
        let mut old = std::mem::take(&mut self.models);
        let names = fleet.pools.iter().flat_map(|pool| {
            // A catch-all pool's decisions carry whichever of its names the client sent.
            pool.aliases.iter().filter(|_| pool.catch_all).chain([&pool.model])
        });
        for name in names.map(String::as_str).chain([""]) {
            self.models
                .entry(name.to_owned())
                .or_insert_with(|| old.remove(name).unwrap_or_default());
        }
    }

    pub(super) fn add(&mut self, record: &DecisionRecord) {
        let decision = &record.decision;
        self.totals.decisions += 1;
        self.totals.failed_open += u64::from(is_failing_open(decision.reason));
        let succeeded = record.status.is_some_and(|status| status < 300);
        if let Some(cached) = predicted_on_server(record).filter(|_| succeeded) {
            self.totals.predicted.add(cached, decision.prompt_tokens);
        }
        if let Some((cached, prompt)) = record.usage.cached_tokens.zip(record.usage.prompt_tokens) {
            self.totals.observed.add(cached, prompt);
        }
        let ttft = record.ttft_ms.filter(|_| succeeded);
        if let Some(ttft) = ttft {
            self.sample_ttft(ttft);
        }
        let model = match self.models.get_mut(&decision.model) {
            Some(model) => model,
            None => self.models.entry(String::new()).or_default(),
        };
        for (count, reason) in model.reasons.iter_mut().zip(Reason::ALL) {
            *count += u64::from(reason == decision.reason);
        }
        if let Some(ttft) = ttft {
            model.ttft.observe(ttft as f64 / 1e3);
        }
    }

    /// Reservoir sampling: each request has the same chance of being kept.
    fn sample_ttft(&mut self, ttft_ms: u64) {
        self.ttft_seen += 1;
        if self.ttft_samples.len() < MAX_TTFT_SAMPLES {
            self.ttft_samples.push(ttft_ms);
        } else if let Some(slot) = self.ttft_samples.get_mut(fastrand::usize(..self.ttft_seen)) {
            *slot = ttft_ms;
        }
    }

    /// A fair sample of the TTFTs since the last call.
    pub(crate) fn take_ttft_samples(&mut self) -> Vec<u64> {
        self.ttft_seen = 0;
        std::mem::take(&mut self.ttft_samples)
    }
}

/// A client's wrong model name and a refusal at the cap are not faults of the fleet's telemetry.
fn is_failing_open(reason: Reason) -> bool {
    !reason.is_pick() && !matches!(reason, Reason::UnknownModel | Reason::PoolSaturated)
}

#[cfg(test)]
mod tests {
    use warmroute_core::fleet::Pool;
    use warmroute_core::request::Usage;

    use super::*;

    #[test]
    fn a_reply_without_cached_tokens_counts_in_neither_total() {
        let mut tally = Tally::default();
        for (prompt_tokens, cached_tokens) in [(100, Some(80)), (900, None), (300, Some(0))] {
            let usage =
                Usage { prompt_tokens: Some(prompt_tokens), cached_tokens, ..Usage::default() };
            tally.add(&DecisionRecord { usage, ..DecisionRecord::default() });
        }
        assert_eq!(tally.totals.observed, CachedTokens { cached: 80, prompt: 400 });
    }

    #[test]
    fn clients_cannot_add_model_labels() {
        let mut tally = Tally::default();
        let pool = Pool { model: "real".into(), catch_all: true, ..Pool::default() };
        tally.follow(&Fleet { pools: vec![pool], ..Fleet::default() });
        for model in ["real", "made-up-1", "made-up-2"] {
            let mut record = DecisionRecord::default();
            record.decision.model = model.to_owned();
            tally.add(&record);
        }
        let counts = tally.models.iter().map(|(name, m)| (name.as_str(), m.reasons.iter().sum()));
        assert_eq!(counts.collect::<Vec<(_, u64)>>(), [("", 2), ("real", 1)]);
    }
}
