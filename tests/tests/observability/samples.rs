//! Real engines' output, which is kept outside the repository, gives the values known for it.

use serde_json::{Value, json};
use warmroute_tests::harness::say_skipped;

use crate::{in_repository, warmroute};

/// Numbers need agree only to three figures.
fn agrees(found: &Value, expected: &Value) -> bool {
    match (expected.as_object(), found.as_f64().zip(expected.as_f64())) {
        (Some(fields), _) => fields.iter().all(|(name, expected)| {
            found.pointer(&format!("/{name}")).is_some_and(|found| agrees(found, expected))
        }),
        (_, Some((found, number))) if expected.is_f64() => (found - number).abs() <= number * 2e-3,
        _ => found == expected,
    }
}

fn load(engine: &str, [queue, active, kv]: [Value; 3], mut more: Value) -> Value {
    for (name, value) in [
        ("engine", engine.into()),
        ("queue_depth", queue),
        ("active_requests", active),
        ("kv_usage", kv),
    ] {
        more[name] = value;
    }
    more
}

fn usage(prompt: u32, cached: Option<u32>, output: u32) -> Value {
    json!({"prompt_tokens": prompt, "cached_tokens": cached, "output_tokens": output})
}

#[rustfmt::skip]
fn expectations() -> Vec<(&'static str, Value)> {
    const NO: Value = Value::Null;
    let (n, share) = (|n: u32| json!(n), |share: f64| json!(share));
    vec![
        ("engines/vllm-v1-hybrid-idle.prom", load("vllm", [n(0), n(0), share(0.0)],
            json!({"kv_capacity_tokens": 1_428_520, "prefix_hit_rate": 0.8819}))),
        ("engines/vllm-v0-2024.prom", load("vllm", [n(0), n(0), share(0.0)],
            json!({"kv_capacity_tokens": 116_496, "prefix_caching": false,
                "ttft/mean_seconds": 0.3133, "tpot/mean_seconds": 0.0317}))),
        ("engines/sglang-docs-busy.prom", load("sglang", [n(2826), n(162), share(0.28)],
            json!({"ttft/mean_seconds": 213.65, "prefix_hit_rate": null}))),
        ("engines/sglang-dp8-fragments.prom", load("sglang", [n(0), NO, NO], json!({"ranks/1/rank": 3}))),
        ("engines/sglang-via-router-underscores.prom", load("sglang", [NO, NO, NO],
            json!({"prefill_queue_depth": 0, "role": "aggregated"}))),
        ("engines/trtllm-iteration-queued.json", load("tensorrt-llm", [n(7), n(1), share(0.759)],
            json!({"kv_capacity_tokens": 463_360, "max_active_requests": 16}))),
        ("engines/triton-trtllm-readme.prom", load("triton", [n(1), n(1), share(0.00016)], json!({}))),
        ("engines/triton-trtllm-v0.8-readme.prom", load("triton", [n(0), n(1), share(0.00016)], json!({}))),
        ("engines/triton-ensemble-core.prom", load("triton", [NO, NO, NO],
            json!({"e2e/mean_seconds": 368.632 / 232.0}))),
        ("engines/llamacpp-9222-busy.prom", load("llama.cpp", [n(3), n(2), NO], json!({}))),
        ("engines/llamacpp-9222-slots.json", load("llama.cpp", [NO, n(2), NO],
            json!({"max_active_requests": 2, "kv_capacity_tokens": 2048}))),
        ("llama-cpp/metrics.txt", load("llama.cpp", [n(0), n(0), NO], json!({}))),
        ("llama-cpp/metrics-busy.txt", load("llama.cpp", [n(0), n(1), NO], json!({}))),
        ("llama-cpp/slots.json", load("llama.cpp", [NO, n(0), NO], json!({}))),
        ("llama-cpp/slots-busy.json", json!({"engine": "llama.cpp", "max_active_requests": 2})),
        ("llama-cpp/props.json", json!({"version": "b1-3c585b3", "context_length": 4096})),
        ("engines/dcgm-mixed-mig.prom", json!({"gpu_utilization": null,
            "gpus/0/memory_free_mib": 11275.0, "gpus/1/memory_free_mib": 2207.0})),
        ("engines/dcgm-readme-blank-value.prom", json!({"engine": "dcgm", "gpu_utilization": null})),
        ("engines/vllm-usage-null-details.json", usage(25, None, 1024)),
        ("engines/triton-llmapi-generate.json", json!({"cached_blocks": 0, "prompt_tokens": null})),
        ("engines/llamacpp-9222-chat.sse", usage(72, Some(63), 3)),
        ("engines/llamacpp-9222-messages.sse", usage(72, Some(65), 3)),
        ("llama-cpp/chat-completion.json", usage(37, Some(36), 24)),
        ("llama-cpp/chat-completion-stream.sse", usage(1496, Some(1483), 8)),
    ]
}

#[test]
fn every_sample_gives_its_known_values() {
    let samples = in_repository("../shared/samples");
    if !samples.is_dir() {
        return say_skipped(&format!("there is no {}", samples.display()));
    }
    for (file, expected) in expectations() {
        let found = warmroute(&["inspect", "--json", samples.join(file).to_str().unwrap()]).json();
        assert!(agrees(&found, &expected), "{file}: expected {expected} in {found:#}");
    }
}
