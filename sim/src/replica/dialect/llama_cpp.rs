//! llama.cpp's server.

use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde_json::{Value, json};

use super::{Call, Dialect, plain, reply};
use crate::replica::exposition::Exposition;
use crate::replica::prompt::{render, tokenize};
use crate::replica::server::{Process, error};
use crate::replica::spec::Quirk;
use crate::replica::stats::Stats;

pub(super) const DIALECT: Dialect = Dialect {
    routes,
    load_paths: &["/metrics", "/slots"],
    guards: |path| !path.ends_with("/health") && path != "/v1/models",
    early_headers: |_| false,
    ..plain::DIALECT
};

fn routes(call: &Call) -> Option<Response> {
    let (process, spec) = (call.process, call.process.spec());
    Some(match (call.method, call.path) {
        ("GET", "/health" | "/v1/health") => match process.health() {
            status if status.is_success() => reply(json!({"status": "ok"})),
            status => error(status, "Loading model"),
        },
        ("GET", "/v1/models") => call.models("llamacpp", Value::Null),
        ("GET", "/props") if spec.has(Quirk::RouterMode) => {
            reply(json!({"role": "router", "default_generation_settings": {"n_ctx": 0}}))
        }
        ("GET", "/metrics" | "/slots" | "/lora-adapters") if spec.has(Quirk::RouterMode) => {
            error(StatusCode::BAD_REQUEST, "the request names no model")
        }
        ("GET", "/props") => reply(json!({
            "default_generation_settings": {"n_ctx": spec.context_length},
            "total_slots": spec.costs.max_running,
            "model_alias": spec.model,
            "build_info": "b1-simulated",
            "is_sleeping": process.host.faults.borrow().asleep,
        })),
        ("GET", "/slots") => {
            let busy = Stats::total(&process.reported()).running;
            let slot =
                |id| json!({"id": id, "n_ctx": spec.context_length, "is_processing": id < busy});
            reply((0..spec.costs.max_running).map(slot).collect())
        }
        ("GET", "/lora-adapters") => {
            let adapter = |(id, path)| json!({"id": id, "path": path, "scale": 1.0});
            reply(spec.adapters.iter().enumerate().map(adapter).collect())
        }
        ("GET", "/metrics") => {
            // Despite its name, it counts microseconds.
            let started = ((process.started_unix * 1e6) as u64).to_string();
            ([("process-start-time-unix", started)], metrics(process)).into_response()
        }
        ("POST", "/apply-template") => call.with_json(
            &["messages"],
            |body| json!({"prompt": String::from_utf8_lossy(&render(body))}),
        ),
        ("POST", "/tokenize") => {
            call.with_json(&["content"], |body| json!({"tokens": tokenize(body)}))
        }
        _ => return None,
    })
}

fn metrics(process: &Process) -> Exposition {
    let Stats { waiting, running, counters, latencies, .. } = Stats::total(&process.reported());
    let mut out = Exposition::new("llamacpp:");
    out.counter("prompt_tokens_total", "", counters.prompt_tokens - counters.cached_tokens);
    out.counter("prompt_seconds_total", "", latencies.ttft.sum);
    out.counter("tokens_predicted_total", "", counters.output_tokens);
    let step = process.spec().costs.sped_up(process.spec().speedup).step_seconds;
    let decoding = counters.output_tokens as f64 * step;
    out.counter("tokens_predicted_seconds_total", "", decoding);
    out.counter("n_decode_total", "", counters.steps);
    out.gauge("requests_processing", "", running);
    out.gauge("requests_deferred", "", waiting);
    out
}
