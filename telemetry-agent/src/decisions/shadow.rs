//! What a trial in shadow mode shows: the reuse of our picks beside the reuse of Envoy's.

use serde::Serialize;
use warmroute_core::decision::DecisionRecord;

use super::result::{Service, predicted_on_server, service};

/// Cached tokens, and the prompt tokens of the same requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Reuse {
    /// The requests counted.
    pub requests: u64,
    /// Their cached tokens.
    pub cached_tokens: u64,
    /// All their prompt tokens.
    pub prompt_tokens: u64,
}

impl Reuse {
    pub(super) fn add(&mut self, cached: u32, prompt: u32) {
        self.requests += 1;
        self.cached_tokens += u64::from(cached.min(prompt));
        self.prompt_tokens += u64::from(prompt);
    }

    /// The share of prompt tokens that were cached.
    pub fn share(self) -> Option<f64> {
        self.share_since(Self::default())
    }

    pub(crate) fn share_since(self, earlier: Self) -> Option<f64> {
        let prompt = self.prompt_tokens - earlier.prompt_tokens;
        (prompt > 0).then(|| (self.cached_tokens - earlier.cached_tokens) as f64 / prompt as f64)
    }
}

/// The requests that were served in shadow mode and had a pick.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ShadowTrial {
    /// How many of them Envoy sent where warmroute would have.
    pub same_pick: u64,
    /// Reuse predicted on warmroute's picks.
    pub predicted: Reuse,
    /// Reuse predicted on Envoy's picks, where the record holds it.
    pub envoy_predicted: Reuse,
    /// Reuse that Envoy's picks got, where the reply reported it.
    pub envoy_actual: Reuse,
}

impl ShadowTrial {
    /// Counts `record` in `trial` if it belongs to one.
    pub(super) fn add(trial: &mut Option<Self>, record: &DecisionRecord) {
        let decision = &record.decision;
        let Some((picked, served)) = decision.picked().zip(record.served.as_ref()) else { return };
        if !decision.shadow || service(record) != Service::Given {
            return;
        }
        let trial = trial.get_or_insert_default();
        trial.same_pick += u64::from(picked.endpoint == served.endpoint);
        trial.predicted.add(picked.cached_tokens, decision.prompt_tokens);
        if let Some(cached) = predicted_on_server(record) {
            trial.envoy_predicted.add(cached, decision.prompt_tokens);
        }
        if let Some((cached, prompt)) = record.usage.cached_tokens.zip(record.usage.prompt_tokens) {
            trial.envoy_actual.add(cached, prompt);
        }
    }
}
