//! The cost of sending a request to a replica, in tokens of prefill. The cheapest wins.

use std::cmp::Ordering;

use crate::decision::{Candidate, CostInputs};
use crate::settings::Weights;

/// Below this share of the KV cache, usage costs nothing: engines preempt only when nearly full.
const KV_COMFORT: f64 = 0.8;
/// A prefix that this many different prompts have continued is a common opening.
const COMMON_BRANCHES: u8 = 20;

/// A cost, split by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Terms {
    /// Waiting behind other prompts.
    pub queue: f64,
    /// Computing this prompt, which also delays the requests already there.
    pub prefill: f64,
    /// Sharing each decode step with the tokens in flight.
    pub decode: f64,
    /// Evicting what was placed recently.
    pub churn: f64,
    /// A nearly full KV cache.
    pub kv_pressure: f64,
    /// Loading the adapter.
    pub adapter: f64,
}

/// Splits the cost of one candidate.
pub fn terms(inputs: &CostInputs, weights: &Weights) -> Terms {
    // A replica with half the share feels its load twice as much.
    let load_factor = 1.0 / inputs.share;
    let fullness = inputs.kv_usage.map_or(0.0, |usage| (usage - KV_COMFORT) / (1.0 - KV_COMFORT));
    let fullness = fullness.clamp(0.0, 1.0);
    Terms {
        queue: inputs.pending_tokens * load_factor,
        prefill: inputs.discounted_tokens
            * (weights.uncached + weights.contention * inputs.requests * load_factor),
        decode: weights.resident * inputs.resident_tokens * load_factor,
        // Counting this request too lets a share matter on an idle fleet.
        churn: weights.recent * (inputs.recent_tokens + inputs.discounted_tokens) * load_factor,
        kv_pressure: weights.kv_pressure * fullness * fullness,
        adapter: if inputs.adapter_missing { weights.adapter_load } else { 0.0 },
    }
}

/// The cost of one candidate.
pub fn cost(inputs: &CostInputs, weights: &Weights) -> f64 {
    let Terms { queue, prefill, decode, churn, kv_pressure, adapter } = terms(inputs, weights);
    queue + prefill + decode + churn + kv_pressure + adapter
}

/// How much an uncached block counts, 0 to 1, when `sharers` requests in flight hold it,
/// `branches` prompts have parted ways after it, and the pool's replicas have `mean_requests` each.
///
/// A prefix that is about half a replica's load has outgrown one replica, so copying it is an
/// investment. Below that a copy only evicts other prefixes, hence the sharp step.
pub(crate) fn block_weight(sharers: u32, branches: u8, mean_requests: f64) -> f64 {
    let busy = 1.0 + mean_requests;
    // An idle fleet has no sharers to count, so branches stand in for them, and fade under load.
    let stand_ins = f64::from(branches.min(COMMON_BRANCHES)) / 8.0 / busy;
    let heat = 2.0 * (f64::from(sharers) + stand_ins) / busy;
    // Unlike `powi`, products round alike on every target.
    1.0 / (1.0 + heat * heat * heat * heat)
}

/// Orders candidates by cost, then by their random draw.
pub(crate) fn order(a: (f64, u32), b: (f64, u32)) -> Ordering {
    a.0.total_cmp(&b.0).then(a.1.cmp(&b.1))
}

/// The one of `candidates` that `weights` would pick, from their recorded inputs.
pub fn best<'a>(candidates: &'a [Candidate], weights: &Weights) -> Option<&'a Candidate> {
    let rank = |candidate: &Candidate| (cost(&candidate.inputs, weights), candidate.tie_break);
    candidates.iter().min_by(|a, b| order(rank(a), rank(b)))
}
