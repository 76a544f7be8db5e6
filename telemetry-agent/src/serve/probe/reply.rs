//! The probe's reply, in the shape of Dynamo's.

use serde::Serialize;
use warmroute_core::admission::WaitReason;
use warmroute_engines::kv_events::Reuse;

use super::tokens::TokenSource;

#[derive(Serialize)]
pub(super) struct Reply {
    pub(super) model: String,
    pub(super) epp_instance: String,
    pub(super) sampled_at_unix_ms: u64,
    pub(super) prompt_tokens: u32,
    pub(super) prompt_tokens_source: TokenSource,
    pub(super) block_size: u32,
    pub(super) candidate: Candidate,
    pub(super) pool: PoolLoad,
}

#[derive(Serialize)]
pub(super) struct Candidate {
    pub(super) worker_id: String,
    pub(super) dp_rank: u32,
    pub(super) cache: Cache,
    pub(super) load: Load,
}

#[derive(Serialize)]
pub(super) struct Load {
    pub(super) active_requests: u32,
    pub(super) active_prefill_tokens: u64,
    /// No engine reports it.
    pub(super) prefill_token_capacity: Option<u64>,
    pub(super) active_decode_blocks: u64,
    pub(super) additional_decode_blocks: u64,
    pub(super) potential_decode_blocks: u64,
    pub(super) total_kv_blocks: Option<u64>,
    pub(super) decode_pressure_ratio: Option<f64>,
}

#[derive(Serialize)]
pub(super) struct PoolLoad {
    pub(super) pending_requests: u64,
    pub(super) pending_input_tokens: u64,
    /// Those of `pending_requests` that wait at gateways.
    pub(super) waiting_requests: u32,
    pub(super) longest_wait_ms: u64,
    pub(super) wait_reason: Option<WaitReason>,
    pub(super) saturation: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum EstimateSource {
    Events,
    Approximate,
    Mixed,
}

impl EstimateSource {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Events => "events",
            Self::Approximate => "approximate",
            Self::Mixed => "mixed",
        }
    }
}

#[derive(Debug, PartialEq, Serialize)]
pub(super) struct Cache {
    pub(super) estimate_source: EstimateSource,
    pub(super) gpu_prefix_tokens: u32,
    cpu_prefix_tokens: Option<u32>,
    disk_prefix_tokens: Option<u32>,
    longest_prefix_tokens: u32,
    gpu_uncached_tokens: u32,
    pub(super) effective_prefill_tokens: u32,
    predicted_gpu_hit_rate: Option<f64>,
    predicted_cpu_inclusive_hit_rate: Option<f64>,
    predicted_disk_inclusive_hit_rate: Option<f64>,
}

impl Cache {
    /// From what events show and what the approximate index expects. Exact events overrule the
    /// index; partial ones do so only where they account for at least as much.
    pub(super) fn new(prompt_tokens: u32, events: Option<Reuse>, approximate: u32) -> Self {
        let tiers = |reuse: Reuse| [reuse.gpu_tokens, reuse.cpu_tokens, reuse.disk_tokens];
        let (estimate_source, [gpu, cpu, disk]) = match events {
            Some(reuse) if reuse.exact => (EstimateSource::Events, tiers(reuse)),
            Some(reuse) if reuse.disk_tokens >= approximate => {
                (EstimateSource::Mixed, tiers(reuse))
            }
            Some(_) => (EstimateSource::Mixed, [approximate; 3]),
            None => (EstimateSource::Approximate, [approximate; 3]),
        };
        // A tier that adds nothing may not exist at all.
        let (cpu_tokens, disk_tokens) = ((cpu > gpu).then_some(cpu), (disk > cpu).then_some(disk));
        let rate = |tokens: u32| {
            (prompt_tokens > 0 && tokens <= prompt_tokens)
                .then(|| f64::from(tokens) / f64::from(prompt_tokens))
        };
        Self {
            estimate_source,
            gpu_prefix_tokens: gpu,
            cpu_prefix_tokens: cpu_tokens,
            disk_prefix_tokens: disk_tokens,
            longest_prefix_tokens: disk,
            gpu_uncached_tokens: prompt_tokens.saturating_sub(gpu),
            effective_prefill_tokens: prompt_tokens.saturating_sub(disk),
            predicted_gpu_hit_rate: rate(gpu),
            predicted_cpu_inclusive_hit_rate: cpu_tokens.and_then(rate),
            predicted_disk_inclusive_hit_rate: disk_tokens.and_then(rate),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn events([gpu_tokens, cpu_tokens, disk_tokens]: [u32; 3], exact: bool) -> Option<Reuse> {
        Some(Reuse { gpu_tokens, cpu_tokens, disk_tokens, block_tokens: None, exact })
    }

    fn rates(prompt_tokens: u32, tiers: [u32; 3]) -> Value {
        let cache = Cache::new(prompt_tokens, events(tiers, true), 0);
        json!([
            cache.predicted_gpu_hit_rate,
            cache.predicted_cpu_inclusive_hit_rate,
            cache.predicted_disk_inclusive_hit_rate,
            cache.effective_prefill_tokens,
        ])
    }

    #[test]
    fn rates_are_cumulative_and_a_tier_without_evidence_is_null() {
        assert_eq!(rates(100, [20, 50, 80]), json!([0.2, 0.5, 0.8, 20]));
        assert_eq!(rates(100, [20, 20, 80]), json!([0.2, null, 0.8, 20]));
        assert_eq!(rates(100, [0, 50, 50]), json!([0.0, 0.5, null, 50]));
        assert_eq!(rates(100, [0, 0, 0]), json!([0.0, null, null, 100]));
        assert_eq!(rates(0, [0, 0, 0]), json!([null, null, null, 0]));
    }

    #[test]
    fn a_slower_tier_lengthens_the_prefix_but_is_not_on_the_gpu() {
        let cache = Cache::new(100, events([20, 50, 50], true), 0);
        assert_eq!((cache.longest_prefix_tokens, cache.gpu_uncached_tokens), (50, 80));
    }

    #[test]
    fn the_approximate_index_counts_only_where_events_may_have_missed_something() {
        let said = |events| {
            let cache = Cache::new(100, events, 64);
            (cache.estimate_source, cache.gpu_prefix_tokens, cache.cpu_prefix_tokens)
        };
        assert_eq!(said(None), (EstimateSource::Approximate, 64, None));
        assert_eq!(said(events([0; 3], true)), (EstimateSource::Events, 0, None));
        assert_eq!(said(events([16; 3], false)), (EstimateSource::Mixed, 64, None));
        assert_eq!(said(events([16, 64, 64], false)), (EstimateSource::Mixed, 16, Some(64)));
    }
}
