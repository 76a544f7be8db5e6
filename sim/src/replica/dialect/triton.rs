//! Triton with TensorRT-LLM: an ensemble, the `llmapi` model, and the OpenAI front end.
//!
//! The served model is the ensemble, so its name is not the one that has the engine's series.

use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde_json::{Value, json};
use warmroute_core::request::Api;

use super::{Call, Dialect, plain, reply};
use crate::replica::exposition::{Exposition, quoted};
use crate::replica::server::Process;
use crate::replica::spec::{Kind, Quirk, Spec};
use crate::replica::stats::Stats;

const ENGINE_MODEL: &str = "tensorrt_llm";
const GPU_BYTES: u64 = 80 << 30;

pub(super) const GENERATE: Dialect = Dialect {
    apis: &[Api::Generate],
    routes: v2_routes,
    metrics_port: Some(metrics_route),
    load_paths: &["/metrics"],
    guards: |_| false,
    early_headers: |_| false,
    checks_model: true,
    ..plain::DIALECT
};

pub(super) const OPENAI: Dialect = Dialect {
    apis: &[Api::Chat, Api::Completions],
    routes: front_end_routes,
    metrics_port: None,
    early_headers: |_| true,
    ..GENERATE
};

/// Triton says "not ready" with 400.
fn ready(process: &Process) -> Response {
    let status =
        if process.health().is_success() { StatusCode::OK } else { StatusCode::BAD_REQUEST };
    status.into_response()
}

fn models(spec: &Spec) -> Vec<&str> {
    let mut models = vec![spec.model.as_str()];
    if spec.kind != Kind::TritonLlmapi {
        let steps = ["preprocessing", ENGINE_MODEL, "postprocessing"];
        models.extend(steps.into_iter().filter(|step| *step != spec.model));
    }
    models
}

fn v2_routes(call: &Call) -> Option<Response> {
    let models = models(call.process.spec());
    Some(match (call.method, call.path) {
        ("GET", "/v2") => {
            reply(json!({"name": "triton", "version": "2.59.0", "extensions": ["generate"]}))
        }
        ("GET", "/v2/health/live") => StatusCode::OK.into_response(),
        ("GET", "/v2/health/ready") => ready(call.process),
        ("POST", "/v2/repository/index") => {
            let entry = |name| json!({"name": name, "version": "1", "state": "READY"});
            reply(models.into_iter().map(entry).collect())
        }
        ("GET", path) => {
            let model = path.strip_prefix("/v2/models/")?.strip_suffix("/ready")?;
            models.contains(&model).then(|| ready(call.process))?
        }
        _ => return None,
    })
}

fn front_end_routes(call: &Call) -> Option<Response> {
    match (call.method, call.path) {
        ("GET", "/health/ready") => Some(ready(call.process)),
        ("GET", "/v1/models") => Some(call.models("Triton Inference Server", Value::Null)),
        _ => metrics_route(call),
    }
}

fn metrics_route(call: &Call) -> Option<Response> {
    (call.path == "/metrics").then(|| metrics(call.process).into_response())
}

fn metrics(process: &Process) -> Exposition {
    let spec = process.spec();
    let stats = Stats::total(&process.reported());
    let models = models(spec);
    let labels = |model: &str| format!("model={},version=\"1\"", quoted(model));
    let mut out = Exposition::new("nv_");
    for model in &models {
        // Postprocessing runs once for each streamed piece.
        let Stats { counters, .. } = stats;
        let runs =
            if *model == "postprocessing" { counters.output_tokens } else { counters.finished };
        out.counter("inference_request_success", &labels(model), runs);
    }
    for model in &models {
        let helper = model.ends_with("processing");
        let micros = stats.latencies.e2e.sum * if helper { 1e3 } else { 1e6 };
        out.counter("inference_request_duration_us", &labels(model), micros as u64);
    }
    let pending = if spec.has(Quirk::PythonBackend) { stats.waiting } else { 0 };
    for model in &models {
        out.gauge("inference_pending_request_count", &labels(model), pending);
    }
    let engine = if spec.kind == Kind::TritonLlmapi { &spec.model } else { ENGINE_MODEL };
    let ttft = &stats.latencies.ttft;
    out.scaled_histogram("inference_first_response_histogram_ms", &labels(engine), ttft, 1e3);
    let gpu = "gpu_uuid=\"GPU-00000000-0000-0000-0000-000000000000\"";
    out.gauge("gpu_utilization", gpu, if stats.running > 0 { 0.9 } else { 0.0 });
    out.gauge("gpu_memory_total_bytes", gpu, GPU_BYTES);
    out.gauge("gpu_memory_used_bytes", gpu, GPU_BYTES / 10 * 9);
    if spec.kind != Kind::TritonLlmapi {
        engine_series(spec, &stats, &labels(ENGINE_MODEL), &mut out);
    }
    out
}

fn engine_series(spec: &Spec, stats: &Stats, labels: &str, out: &mut Exposition) {
    // The executor's own queue is not exported, so `waiting` stops growing once `active` is `max`.
    let most = spec.costs.max_running;
    let active = (stats.running + stats.waiting).min(most);
    let waiting = active.saturating_sub(stats.running);
    for (kind, count) in
        [("waiting", waiting), ("scheduled", stats.running), ("max", most), ("active", active)]
    {
        out.gauge("trt_llm_request_metrics", &format!("{labels},request_type=\"{kind}\""), count);
    }
    let (blocks, block) = (spec.kv_blocks() * u64::from(spec.ranks), spec.costs.block_tokens);
    let used = stats.used(blocks) as f64;
    for (kind, value) in [
        ("fraction", stats.kv_usage),
        ("tokens_per", block.into()),
        ("used", used),
        ("free", blocks as f64 - used),
        ("max", blocks as f64),
        ("reused", (stats.counters.cached_tokens / u64::from(block)) as f64),
    ] {
        let labels = format!("kv_cache_block_type=\"{kind}\",{labels}");
        out.gauge("trt_llm_kv_cache_block_metrics", &labels, value);
    }
    let labels = format!("general_type=\"iteration_counter\",{labels}");
    out.gauge("trt_llm_general_metrics", &labels, stats.counters.steps);
}
