//! Detection and the metrics adapters, through `warmroute inspect`.

use axum::extract::State;
use http::{StatusCode, Uri};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use warmroute_tests::harness::warmroute_command;

use crate::{LLAMA_CPP, SGLANG, TRITON, VLLM, fixture, samples};

#[track_caller]
fn assert_inspects_as(args: &[&str], expected: &Value) {
    let output = warmroute_command().args(["inspect", "--json"]).args(args).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let seen: Value = serde_json::from_slice(&output.stdout).unwrap();
    for (name, expected) in expected.as_object().unwrap() {
        let agrees = match seen[name].as_f64().zip(expected.as_f64()) {
            Some((seen, expected)) => (seen - expected).abs() < 1e-4,
            None => seen[name] == *expected,
        };
        assert!(agrees, "{args:?}: {name} should be {expected} in {seen:#}");
    }
}

/// Answers each route as it was recorded, and any other with 404.
async fn replay(engine: &'static str) -> String {
    async fn route(State(engine): State<&str>, uri: Uri) -> Result<String, StatusCode> {
        let name = uri.path()[1..].replace('/', ".");
        std::fs::read_to_string(fixture(engine, "routes").join(name)).or(Err(StatusCode::NOT_FOUND))
    }
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let routes = axum::Router::new().fallback(route).with_state(engine);
    tokio::spawn(axum::serve(listener, routes).into_future());
    url
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_busy_engine_is_detected_and_read() {
    let every_llm = json!({"health": "healthy", "served_models": ["smol"], "context_length": 1024,
        "active_requests": 4, "queue_depth": 2, "kv_capacity_tokens": 4096});
    for (engine, mut expected) in [
        (VLLM, json!({"engine": "vllm", "version": "0.32.0", "kv_block_tokens": 32})),
        (SGLANG, json!({"engine": "sglang", "version": "0.5.23", "kv_block_tokens": 1})),
        (LLAMA_CPP, json!({"engine": "llama.cpp", "max_active_requests": 4, "kv_usage": null})),
    ] {
        expected.as_object_mut().unwrap().extend(every_llm.as_object().unwrap().clone());
        assert_inspects_as(&[&replay(engine).await], &expected);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn triton_is_detected_without_an_llm() {
    let url = replay(TRITON).await;
    let expected = json!({"engine": "triton", "version": "2.51.0", "health": "healthy",
        "kv_usage": null});
    assert_inspects_as(&[&url, "--metrics-url", &format!("{url}/metrics")], &expected);
}

#[test]
fn a_scrape_alone_tells_the_engine_and_its_load() {
    for (folder, engine) in [(VLLM, "vllm"), (SGLANG, "sglang"), (LLAMA_CPP, "llama.cpp")] {
        let expected = json!({"engine": engine, "active_requests": 4, "queue_depth": 2});
        assert_inspects_as(&[fixture(folder, "routes/metrics").to_str().unwrap()], &expected);
    }
}

#[test]
fn the_samples_scrapes_give_their_true_values() {
    let Some(samples) = samples() else { return };
    for (engine, name, running, waiting, usage, capacity) in [
        (VLLM, "idle.metrics", 0, 0, 0.0, 11_648),
        (VLLM, "busy.metrics", 8, 3, 0.02204, 11_648),
        (SGLANG, "idle.metrics", 0, 0, 0.0, 8_192),
        (SGLANG, "idle-loads.json", 0, 0, 0.0, 8_192),
        (SGLANG, "busy-loads.json", 4, 2, 0.0098, 8_192),
    ] {
        let expected = json!({"active_requests": running, "queue_depth": waiting,
            "kv_usage": usage, "kv_capacity_tokens": capacity});
        assert_inspects_as(
            &[samples.join(format!("{engine}-{name}")).to_str().unwrap()],
            &expected,
        );
    }
}
