//! The size of a routing target's cache, from what its engine reports and what its ref says.

use warmroute_engines::Report;

use super::load_of;

/// What learning needs to know of a cache, beyond the signals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CacheReport {
    /// The size of the GPU's part, when a larger tier is known.
    pub(crate) gpu_tokens: Option<u64>,
    /// Prompt tokens looked up since the engine started.
    pub(crate) prompt_tokens_total: Option<u64>,
    /// Those of them that were found, in any tier.
    pub(crate) hit_tokens_total: Option<u64>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct CacheSize {
    /// The largest tier. It is not their sum, since each tier copies the one above it.
    pub(super) tokens: Option<u64>,
    /// The GPU's tier, when it is smaller.
    pub(super) gpu_part: Option<u64>,
}

impl CacheSize {
    pub(super) fn of(report: Option<&Report>, rank: Option<u32>, configured: Option<u64>) -> Self {
        let Some(report) = report else { return Self { tokens: configured, gpu_part: None } };
        let gpu = match report.observation.prefix_caching {
            Some(false) => Some(0),
            _ => load_of(report, rank).kv_capacity_tokens,
        };
        let tokens = configured.or(gpu.max(report.detail(rank).host_cache_tokens));
        // Without a block size the GPU's is a guess, which `cache_tokens` may be there to correct.
        let is_measured = report.observation.kv_block_tokens.is_some();
        Self { tokens, gpu_part: gpu.filter(|_| is_measured && gpu < tokens) }
    }
}

#[cfg(test)]
mod tests {
    use warmroute_engines::{Saved, read_saved};

    use super::*;

    fn size(scrape: &str, configured: Option<u64>) -> [Option<u64>; 2] {
        let Ok(Saved::Engine(report)) = read_saved(scrape.as_bytes()) else { panic!("{scrape}") };
        let CacheSize { tokens, gpu_part } = CacheSize::of(Some(&report), None, configured);
        [tokens, gpu_part]
    }

    #[test]
    fn the_gpus_part_is_named_only_beside_a_larger_tier() {
        let gpu = "vllm:cache_config_info{block_size=\"16\",num_gpu_blocks=\"10\"} 1\n";
        let with_host = |tokens: u32| {
            format!("{gpu}vllm:kv_offload_config_info{{cpu_kv_cache_size_tokens=\"{tokens}\"}} 1\n")
        };
        assert_eq!(size(gpu, None), [Some(160), None]);
        assert_eq!(size(&with_host(640), None), [Some(640), Some(160)]);
        assert_eq!(size(&with_host(80), None), [Some(160), None]);
        assert_eq!(size(gpu, Some(900)), [Some(900), Some(160)]);
        assert_eq!(size(&with_host(640), Some(40)), [Some(40), None]);
        assert_eq!(size("atom:kv_cache_blocks_total 10\n", Some(2560)), [Some(2560), None]);
    }
}
