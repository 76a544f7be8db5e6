//! Each engine's formats and traps. Every scrape here is synthetic.

use serde_json::json;
use warmroute_config::EngineKind;
use warmroute_core::fleet::Role;
use warmroute_core::observation::{Health, Observation};
use warmroute_engines::prometheus::{Metrics, ParseError};
use warmroute_engines::{Gpu, Report, Saved, read_saved};

fn report(scrape: impl ToString) -> Report {
    match read_saved(scrape.to_string().as_bytes()).unwrap() {
        Saved::Engine(report) => *report,
        other => panic!("not an engine's: {other:?}"),
    }
}

fn observe(scrape: impl ToString) -> Observation {
    report(scrape).observation
}

fn load(observation: &Observation) -> (Option<u32>, Option<u32>, Option<f64>) {
    (observation.queue_depth, observation.active_requests, observation.kv_usage)
}

#[test]
fn labels_may_hold_commas_quotes_braces_and_escapes() {
    let text =
        "\u{feff}a:b{x=\"1,y=\\\"2\\\"} 3\", y=\"\\\\\\n é\",} 3.6e+06 1700000000\r\n\r\na:b 4";
    let metrics = Metrics::parse(text).unwrap();
    let samples: Vec<_> = metrics.samples("a:b").collect();
    assert_eq!(samples.iter().map(|s| s.value).collect::<Vec<_>>(), [3.6e6, 4.0]);
    assert_eq!(samples[0].label("x").unwrap(), "1,y=\"2\"} 3");
    assert_eq!(samples[0].label("y").unwrap(), "\\\n é");
    assert_eq!(samples[1].label("x"), None);
}

#[test]
fn text_that_is_not_a_scrape_is_refused() {
    for (text, error) in [
        ("a 1\nnot a number\n", ParseError::Malformed(2)),
        ("{\"status\":\"ok\"}\n", ParseError::Malformed(1)),
        ("a 1\nb{x=\"1", ParseError::Truncated),
        ("a 1\n# HELP b cut sh", ParseError::Truncated),
        (&"a 1\nb 1\n".repeat(60_000), ParseError::TooManyNames),
    ] {
        assert_eq!(Metrics::parse(text).unwrap_err(), error);
    }
}

#[test]
fn vllm_ranks_add_their_counts_but_not_their_ratios_in_either_order() {
    let mut lines = [
        r#"vllm:num_requests_waiting{engine="4"} 0"#,
        r#"vllm:num_requests_waiting{engine="5"} 40"#,
        r#"vllm:num_requests_waiting_by_reason{engine="5",reason="capacity"} 40"#,
        r#"vllm:num_requests_running{engine="4"} 1"#,
        r#"vllm:num_requests_running{engine="5"} 2"#,
        r#"vllm:gpu_cache_usage_perc{engine="5"} 0.75"#,
        r#"vllm:kv_cache_usage_perc{engine="4"} 0.25"#,
        r#"vllm:kv_cache_usage_perc{engine="5"} 0.75"#,
        r#"vllm:cache_config_info{engine="4",block_size="16",num_gpu_blocks="10"} 1"#,
        r#"vllm:cache_config_info{engine="5",block_size="16",num_gpu_blocks="10"} 1"#,
    ];
    for _ in 0..2 {
        let seen = observe(lines.join("\n"));
        assert_eq!(load(&seen), (Some(40), Some(3), Some(0.5)));
        assert_eq!((seen.kv_usage_max, seen.kv_capacity_tokens), (Some(0.75), Some(320)));
        let queues: Vec<_> = seen.ranks.iter().map(|rank| (rank.rank, rank.queue_depth)).collect();
        assert_eq!(queues, [(0, Some(0)), (1, Some(40))]);
        lines.reverse();
    }
}

#[test]
fn impossible_load_is_unknown_and_never_idle() {
    for value in ["NaN", "Nan", "-1", "+Inf"] {
        let seen = observe(format!(
            "vllm:num_requests_waiting{{engine=\"0\"}} 0\nvllm:num_requests_waiting{{engine=\"1\"}} {value}\n\
             vllm:num_requests_running {value}\nvllm:kv_cache_usage_perc {value}\n"
        ));
        assert_eq!(load(&seen), (None, None, None), "{value}");
    }
}

#[test]
fn old_vllm_counts_swapped_requests_as_waiting() {
    let seen = observe(
        "vllm:num_requests_waiting 2\nvllm:num_requests_swapped 3\nvllm:gpu_cache_usage_perc 0.5\n\
         vllm:gpu_prefix_cache_hit_rate 0.25\n# TYPE vllm:num_requests_running gauge\n",
    );
    assert_eq!((load(&seen), seen.prefix_hit_rate), ((Some(5), None, Some(0.5)), Some(0.25)));
}

#[test]
fn vllm_adapters_come_from_the_newest_label_set() {
    let seen = observe(
        r#"vllm:lora_requests_info{max_lora="4",running_lora_adapters="b,c",waiting_lora_adapters="d"} 1.7e9
vllm:lora_requests_info{max_lora="4",running_lora_adapters="a",waiting_lora_adapters=""} 1.6e9"#,
    );
    assert_eq!(seen.adapters.unwrap(), ["b", "c", "d"]);
}

#[test]
fn a_sleeping_vllm_cannot_serve() {
    let seen = observe(r#"vllm:engine_sleep_state{sleep_state="awake"} 0"#);
    assert_eq!(seen.health, Health::Unhealthy);
}

#[test]
fn latency_adds_label_sets_and_interpolates_within_buckets() {
    let set = |streaming| {
        let name = "sglang:time_to_first_token_seconds";
        format!(
            "{name}_sum{{is_streaming=\"{streaming}\"}} 75\n{name}_count{{is_streaming=\"{streaming}\"}} 50\n\
             {name}_bucket{{le=\"2\"}} 40\n{name}_bucket{{le=\"1\"}} 10\n{name}_bucket{{le=\"+Inf\"}} 50\n"
        )
    };
    let ttft = observe(set(true) + &set(false)).ttft.unwrap();
    assert_eq!((ttft.mean_seconds, ttft.p50_seconds, ttft.p99_seconds), (1.5, Some(1.5), None));
}

#[test]
fn sglang_counts_each_rank_once_with_its_disaggregation_queues() {
    let seen = report(
        r#"sglang:num_queue_reqs{dp_rank="0",pp_rank="0",priority="",engine_type="decode"} 3
sglang:num_queue_reqs{dp_rank="0",pp_rank="1",priority="",engine_type="decode"} 3
sglang:num_queue_reqs{dp_rank="0",pp_rank="0",priority="7",engine_type="decode"} 9
sglang:num_queue_reqs{dp_rank="1",tp_rank="1",priority="",engine_type="decode"} 0
sglang:num_decode_prealloc_queue_reqs{dp_rank="1"} 10
sglang:num_decode_transfer_queue_reqs{dp_rank="1"} 20
sglang:num_prefill_inflight_queue_reqs{dp_rank="1"} 5
sglang:cached_tokens_total{cache_source="device"} 30
sglang:cached_tokens_total{cache_source="host"} 10
sglang:prompt_tokens_total 80
sglang:cache_hit_rate 0
sglang:utilization 0.9"#,
    );
    assert_eq!((seen.identity.role, seen.observation.queue_depth), (Role::Decode, Some(33)));
    assert_eq!((seen.prefill_queue_depth, seen.decode_queue_depth), (Some(5), Some(30)));
    assert_eq!(
        (seen.observation.prefix_hit_rate, seen.observation.gpu_utilization),
        (Some(0.5), None)
    );
    assert_eq!(seen.observation.cache_tiers.unwrap(), ["gpu", "cpu"]);
}

#[test]
fn sglang_load_routes_are_read_without_counting_a_request_twice() {
    let rank = |rank, waiting| {
        json!({"dp_rank": rank, "num_waiting_reqs": waiting, "num_running_reqs": 2, "token_usage": 0.5,
            "disaggregation": {"mode": "prefill", "prefill_bootstrap_queue_reqs": waiting}})
    };
    let seen = report(json!({"loads": [rank(0, 1), rank(1, 4)]}));
    assert_eq!(
        (seen.identity.role, load(&seen.observation)),
        (Role::Prefill, (Some(5), Some(4), Some(0.5)))
    );
    let old = observe(json!([{"dp_rank": 0, "num_reqs": 7, "num_waiting_reqs": 3}]));
    assert_eq!(load(&old), (Some(3), Some(4), None));
}

#[test]
fn sglangs_waiting_tokens_are_shared_among_the_requests_that_wait() {
    // The tokens include the rest of a prefill that has begun, so they can come with no queue.
    for (waiting, tokens, each) in [(4, 8_000, Some(2_000)), (0, 8_000, None), (0, 0, None)] {
        let load = json!({"num_waiting_reqs": waiting, "num_waiting_uncached_tokens": tokens});
        assert_eq!(report(json!({"loads": [load]})).detail(None).tokens_per_waiting, each);
    }
}

#[test]
fn atom_is_trusted_less_as_its_snapshot_ages_and_not_at_all_without_one() {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let scrape = |available, age| {
        observe(format!(
            "atom:requests_waiting 0\natom:requests_running 2\natom:kv_cache_usage_ratio 0.5\n\
             atom:metrics_snapshot_available {available}\n\
             atom:metrics_last_refresh_timestamp_seconds {}\n",
            now - age
        ))
    };
    let (new, old) = (scrape(1, 0), scrape(1, 120));
    assert_eq!(load(&new), (Some(0), Some(2), Some(0.5)));
    assert!(new.confidence < 1.0 && old.confidence < new.confidence / 10.0);
    assert_eq!(load(&scrape(0, 0)), (None, None, None));
}

#[test]
fn tensorrt_uses_each_ranks_newest_iteration_and_counts_the_unscheduled_as_waiting() {
    let entry = |rank, iter, queued, active| {
        json!({"attentionDpRank": rank, "iter": iter, "numQueuedRequests": queued, "kvCacheStats": null,
            "numActiveRequests": active, "inflightBatchingStats": {"numScheduledRequests": 2}})
    };
    let seen = observe(json!([entry(0, 9, 4, 5), entry(0, 8, 50, 50), entry(1, 9, 0, 2)]));
    assert_eq!(load(&seen), (Some(7), Some(4), None));
    let bare = json!([{"iter": 1, "numQueuedRequests": 1, "numActiveRequests": 3, "inflightBatchingStats": null}]);
    assert_eq!(load(&observe(bare)), (Some(1), Some(3), None));
    assert_eq!(load(&observe("[]")), (None, None, None));
}

#[test]
fn tensorrt_prometheus_is_read_with_and_without_its_prefix() {
    let seen = observe(
        "trtllm_num_requests_waiting 4\ntrtllm_num_requests_running 10\ntrtllm_num_scheduled_requests 8\n\
         trtllm_kv_cache_utilization 0.5\ntrtllm_kv_cache_max_blocks 10\ntrtllm_kv_cache_tokens_per_block 32\n",
    );
    assert_eq!((load(&seen), seen.kv_capacity_tokens), ((Some(6), Some(8), Some(0.5)), Some(320)));
    let old = report(
        "time_to_first_token_seconds_sum{engine_type=\"pytorch\"} 1\n\
         time_to_first_token_seconds_count{engine_type=\"pytorch\"} 4\n",
    );
    assert_eq!(old.identity.engine, EngineKind::TensorRtLlm);
    assert_eq!(
        (old.observation.queue_depth, old.observation.ttft.unwrap().mean_seconds),
        (None, 0.25)
    );
}

fn triton(active: u32) -> String {
    let requests = [("active", active), ("scheduled", 6), ("max", 8)].map(|(kind, n)| {
        format!("nv_trt_llm_request_metrics{{model=\"llm\",request_type=\"{kind}\",version=\"1\"}} {n}\n")
    });
    requests.concat()
        + r#"nv_inference_pending_request_count{model="llm",version="1"} 3
nv_inference_pending_request_count{model="postprocessing",version="1"} 70
nv_inference_first_response_histogram_ms_sum{model="llm",version="1"} 500
nv_inference_first_response_histogram_ms_count{model="llm",version="1"} 2
nv_inference_first_response_histogram_ms_sum{model="ensemble",version="1"} 9000
nv_inference_first_response_histogram_ms_count{model="ensemble",version="1"} 2
nv_gpu_utilization{gpu_uuid="a"} 0.5
nv_gpu_utilization{gpu_uuid="b"} 1
nv_gpu_memory_used_bytes{gpu_uuid="a"} 30
nv_gpu_memory_total_bytes{gpu_uuid="a"} 40"#
}

#[test]
fn triton_reads_the_engines_model_only() {
    let seen = observe(triton(7));
    assert_eq!(load(&seen), (Some(4), Some(6), None));
    assert_eq!(seen.ttft.unwrap().mean_seconds, 0.25);
    assert_eq!((seen.gpu_utilization, seen.memory_pressure), (Some(0.75), Some(0.75)));
}

#[test]
fn a_saturated_triton_is_assumed_to_hide_a_backlog() {
    assert_eq!((report(triton(7)).hidden_queue, report(triton(8)).hidden_queue), (0, 8));
}

#[test]
fn triton_without_engine_series_has_unknown_load() {
    let seen = report(r#"nv_inference_pending_request_count{model="tensorrt_llm",version="1"} 0"#);
    assert_eq!(load(&seen.observation), (None, None, None));
    assert!(seen.hints.iter().any(|hint| hint.contains("llmapi")));
}

#[test]
fn dcgm_units_blanks_and_mig_slices_are_understood() {
    let scrape = r#"DCGM_FI_DEV_GPU_UTIL{gpu="0"} 80
DCGM_FI_DEV_GPU_UTIL{gpu="1",GPU_I_ID="3"} 0
DCGM_FI_DEV_GPU_UTIL{gpu="2"} 9223372036854775794
DCGM_FI_PROF_GR_ENGINE_ACTIVE{gpu="1",GPU_I_ID="3"} 0.2
DCGM_FI_DEV_FB_USED{gpu="0"} 50
DCGM_FI_DEV_FB_RESERVED{gpu="0"} 10
DCGM_FI_DEV_FB_FREE{gpu="0"} 40"#;
    let Ok(Saved::Gpus(gpus)) = read_saved(scrape.as_bytes()) else { panic!("not DCGM's") };
    assert_eq!(Gpu::summarize(&gpus), (Some(0.5), Some(0.6)));
}

#[test]
fn sglang_counts_each_ranks_tokens_once_over_its_stages() {
    let seen = report(
        r#"sglang:realtime_tokens_total{dp_rank="0",pp_rank="0",mode="prefill_compute"} 60
sglang:realtime_tokens_total{dp_rank="0",pp_rank="1",mode="prefill_compute"} 60
sglang:realtime_tokens_total{dp_rank="0",pp_rank="0",mode="prefill_cache"} 40
sglang:realtime_tokens_total{dp_rank="0",pp_rank="0",mode="decode"} 900
sglang:realtime_tokens_total{dp_rank="1",pp_rank="0",mode="prefill_compute"} 7"#,
    );
    let totals = [Some(0), Some(1), None].map(|rank| {
        let detail = seen.detail(rank);
        [detail.hit_tokens_total.unwrap(), detail.prompt_tokens_total.unwrap()]
    });
    assert_eq!(totals, [[40, 100], [0, 7], [40, 107]]);
}

#[test]
fn what_a_prefiller_sent_to_vllm_is_no_hit() {
    let seen = report(
        r#"vllm:prefix_cache_hits_total 10
vllm:external_prefix_cache_hits_total 90
vllm:prompt_tokens_cached_by_source_total{source="host"} 20
vllm:prompt_tokens_cached_by_source_total{source="p2p"} 70"#,
    );
    assert_eq!(seen.detail(None).hit_tokens_total, Some(30));
}

#[test]
fn a_scrape_with_no_samples_still_names_its_engine() {
    let seen = report(
        "# HELP vllm:num_requests_running Running.\n# TYPE vllm:num_requests_running gauge\n",
    );
    assert_eq!(
        (seen.identity.engine, load(&seen.observation)),
        (EngineKind::Vllm, (None, None, None))
    );
    assert_eq!(seen.identity.apis, []);
}

#[test]
fn vllm_adapter_times_that_were_added_up_tell_nothing() {
    let seen = observe(
        r#"vllm:lora_requests_info{running_lora_adapters="old"} 3.58e9
vllm:lora_requests_info{running_lora_adapters="new"} 1.8e9"#,
    );
    assert_eq!(seen.adapters, None);
}

#[test]
fn tritons_own_queue_counts_where_no_engine_reports_one() {
    let seen = observe(
        r#"nv_inference_pending_request_count{model="echo",version="1"} 9
nv_inference_pending_request_count{model="postprocessing",version="1"} 70"#,
    );
    assert_eq!(load(&seen), (Some(9), None, None));
}
