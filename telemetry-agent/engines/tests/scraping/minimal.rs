//! Servers that have little more than their metrics, or are slow about the rest.

use std::time::{Duration, Instant};

use axum::http::StatusCode;
use warmroute_config::EngineKind;
use warmroute_core::observation::Health;
use warmroute_engines::Scraper;

use crate::faults::never_ending;
use crate::scripted::Scripted;
use crate::{backend, report_where, scraper_with};

const MODELS: &str = r#"{"data": [{"id": "m"}]}"#;
const UNKNOWN_PATH: [(u16, &str); 7] =
    [(200, ""), (200, "{}"), (200, "ok"), (200, "<p>Hi"), (400, ""), (404, ""), (501, "")];

#[tokio::test]
async fn one_route_is_enough_whatever_the_other_paths_answer() {
    let triton = "nv_trt_llm_request_metrics{model=\"m\",request_type=\"waiting\"} 4\n";
    let iterations = r#"[{"iter": 1, "numQueuedRequests": 4}]"#;
    for (engine, path, body) in [
        (EngineKind::Vllm, "/metrics", "vllm:num_requests_waiting 4\n"),
        (EngineKind::Sglang, "/metrics", "sglang:num_queue_reqs 4\n"),
        (EngineKind::Atom, "/metrics", "atom:requests_waiting 4\n"),
        (EngineKind::LlamaCpp, "/metrics", "llamacpp:requests_deferred 4\n"),
        (EngineKind::Triton, "/metrics", triton),
        (EngineKind::TensorRtLlm, "/metrics", iterations),
        (EngineKind::TensorRtLlm, "/metrics", "trtllm_num_requests_waiting 4\n"),
        (EngineKind::TensorRtLlm, "/prometheus/metrics", "trtllm_num_requests_waiting 4\n"),
        (EngineKind::OpenAi, "/v1/models", MODELS),
    ] {
        for (status, text) in UNKNOWN_PATH {
            let server = Scripted::start().await;
            server.answer(path, body);
            server.answer("*", (StatusCode::from_u16(status).unwrap(), text));
            let mut scraper = scraper_with(server.address, |_| {});
            let queue = (engine != EngineKind::OpenAi).then_some(4);
            for _ in 0..2 {
                let seen = scraper.scrape().await.map(|report| {
                    let observation = report.observation;
                    (report.identity.engine, observation.health, observation.queue_depth)
                });
                assert_eq!(seen, Ok((engine, Health::Healthy, queue)), "{body} {status} {text}");
            }
        }
    }
}

#[tokio::test]
async fn a_model_list_that_hangs_does_not_hide_the_metrics() {
    let server = Scripted::vllm().await;
    server.answer_by("/v1/models", never_ending);
    let mut scraper =
        Scraper::new(&backend(server.address), server.address, Duration::from_secs(3));
    assert_eq!(report_where(&mut scraper, |_| true).await.observation.queue_depth, Some(1));
}

#[tokio::test]
async fn a_review_ends_at_its_deadline_and_comes_ever_less_often() {
    let server = Scripted::start().await;
    server.answer("/health", "");
    server.answer("/v1/models", MODELS);
    let mut scraper = scraper_with(server.address, |_| {});
    let began = Instant::now();
    scraper.scrape().await.unwrap();
    server.answer_by("*", never_ending);
    report_where(&mut scraper, |_| server.hits("/v1/models") == 2).await;
    assert_eq!(server.hits("/v2"), 1, "the review went on after its time was up");
    report_where(&mut scraper, |_| server.hits("/v1/models") == 3).await;
    // Waits of 2 s and 4 s, and two reviews of 1 s.
    assert!(began.elapsed() >= Duration::from_secs(8));
}
