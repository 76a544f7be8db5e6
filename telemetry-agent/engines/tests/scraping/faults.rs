//! What each kind of failure says about a replica's health.

use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use bytes::Bytes;
use futures::{StreamExt, stream};
use warmroute_config::EngineKind;
use warmroute_core::observation::Health;
use warmroute_engines::{Fault, Scraper};
use warmroute_sim::replica::{Kind, Spec, spawn};

use crate::scripted::Scripted;
use crate::{backend, report_where, scrape_until, scraper, scraper_with};

const SHORT: Duration = Duration::from_secs(2);

pub(crate) fn never_ending() -> Response {
    Body::from_stream(stream::pending::<io::Result<Bytes>>()).into_response()
}

fn oversize() -> Response {
    let mebibyte = Bytes::from("# padding here.\n".repeat(1 << 16));
    Body::from_stream(stream::repeat(mebibyte).take(17).map(io::Result::Ok)).into_response()
}

fn broken_off() -> Response {
    let start = stream::once(async { Ok(Bytes::from("vllm:num_requests_waiting 1\n")) });
    let end = stream::once(async {
        tokio::task::yield_now().await;
        Err(io::Error::other("gone"))
    });
    Body::from_stream(start.chain(end)).into_response()
}

#[tokio::test]
async fn a_bad_scrape_beside_a_good_health_check_means_busy_and_heals() {
    let server = Scripted::vllm().await;
    let mut scraper = scraper_with(server.address, |_| {});
    let cases: [(fn() -> Response, Fault); 7] = [
        (|| "<!doctype html><p>Sign in".into_response(), Fault::Malformed),
        (|| vec![0xff_u8, 0, 0xfe, b'\n'].into_response(), Fault::Malformed),
        (|| "a 1\nvllm:num_requests_waiting{eng".into_response(), Fault::Malformed),
        (|| "[{\"iter\":".into_response(), Fault::Malformed),
        (broken_off, Fault::Malformed),
        (oversize, Fault::TooLarge),
        (|| StatusCode::INTERNAL_SERVER_ERROR.into_response(), Fault::Status),
    ];
    for (answer, fault) in cases {
        server.answer("/metrics", "vllm:num_requests_waiting 1\n");
        let report = scraper.scrape().await.unwrap();
        assert_eq!((report.identity.engine, report.restarted), (EngineKind::Vllm, false));
        server.answer_by("/metrics", answer);
        let error = scraper.scrape().await.unwrap_err();
        assert_eq!((error.fault, error.health), (fault, Health::Healthy), "{error}");
    }
}

#[tokio::test]
async fn a_slow_scrape_means_busy_but_total_silence_means_unhealthy() {
    let server = Scripted::vllm().await;
    let mut scraper = Scraper::new(&backend(server.address), server.address, SHORT);
    report_where(&mut scraper, |_| true).await;
    for (path, health) in [("/metrics", Health::Healthy), ("/health", Health::Unhealthy)] {
        server.answer_by(path, never_ending);
        let error = scraper.scrape().await.unwrap_err();
        assert_eq!((error.fault, error.health), (Fault::Timeout, health));
    }
}

#[tokio::test]
async fn a_replica_that_starts_late_is_unhealthy_until_then() {
    let replica = spawn(Spec::quick(Kind::Sglang)).unwrap();
    replica.kill();
    let mut scraper = scraper(&replica);
    // On another thread, as the agent runs it.
    let task = tokio::spawn(async move { (scraper.scrape().await, scraper) });
    let (outcome, mut scraper) = task.await.unwrap();
    let error = outcome.unwrap_err();
    assert_eq!((error.fault, error.health), (Fault::Refused, Health::Unhealthy));
    replica.restart().unwrap();
    let report = scraper.scrape().await.unwrap();
    assert_eq!((report.identity.engine, report.restarted), (EngineKind::Sglang, true));
}

#[tokio::test]
async fn a_failing_health_check_outranks_metrics_that_still_answer() {
    for kind in [
        Kind::Vllm,
        Kind::Sglang,
        Kind::TrtllmPrometheus,
        Kind::Triton,
        Kind::LlamaCpp,
        Kind::Plain,
    ] {
        println!("{kind:?}");
        let replica = spawn(Spec::quick(kind)).unwrap();
        let mut scraper = scraper(&replica);
        scraper.scrape().await.unwrap();
        replica.inject(|faults| faults.unhealthy = true);
        let error = scrape_until(&mut scraper, Result::is_err).await.unwrap_err();
        assert_eq!((error.fault, error.health), (Fault::NotReady, Health::Unhealthy));
        assert!(scraper.scrape().await.is_err());
        replica.inject(|faults| faults.unhealthy = false);
        assert_eq!(scraper.scrape().await.unwrap().observation.health, Health::Healthy);
    }
}

#[tokio::test]
async fn a_redirect_is_followed_only_within_the_server() {
    let (server, elsewhere) = (Scripted::vllm().await, Scripted::vllm().await);
    server.answer("/metrics/", "vllm:num_requests_waiting 9\n");
    server.answer("/metrics", Redirect::temporary("/metrics/"));
    let mut scraper = scraper_with(server.address, |_| {});
    assert_eq!(scraper.scrape().await.unwrap().observation.queue_depth, Some(9));
    server.answer("/metrics", Redirect::temporary(&elsewhere.url("/metrics")));
    assert_eq!(scraper.scrape().await.unwrap_err().fault, Fault::Status);
    assert_eq!(elsewhere.seen(), []);
}

#[tokio::test]
async fn a_server_that_serves_nothing_we_know_is_not_fresh() {
    let server = Scripted::start().await;
    let error = scraper_with(server.address, |_| {}).scrape().await.unwrap_err();
    assert_eq!(error.health, Health::Unknown);
}

#[tokio::test]
async fn a_bad_model_list_leaves_the_last_good_one_standing() {
    let bad = [(StatusCode::TOO_MANY_REQUESTS, ""), (StatusCode::OK, r#"{"data": [{"i"#)];
    futures::future::join_all(bad.map(async |answer| {
        let server = Scripted::start().await;
        server.answer("/health", "");
        server.answer("/v1/models", r#"{"data": [{"id": "m"}]}"#);
        let mut scraper = scraper_with(server.address, |_| {});
        let before = scraper.scrape().await.unwrap().identity;
        server.answer("/v1/models", answer);
        let after = report_where(&mut scraper, |_| server.hits("/v1/models") > 1).await.identity;
        assert_eq!((&after, after.served_models.len()), (&before, 1));
    }))
    .await;
}

#[tokio::test]
async fn tensorrt_has_restarted_only_if_its_series_stay_away() {
    const WARM: &str = "trtllm_e2e_request_latency_seconds_sum 9
trtllm_e2e_request_latency_seconds_count 5
";
    let server = Scripted::start().await;
    server.answer("/health", "");
    let mut scraper = scraper_with(server.address, |_| {});
    for _ in 0..2 {
        server.answer("/prometheus/metrics", WARM);
        assert!(!scraper.scrape().await.unwrap().restarted);
        server.answer("/prometheus/metrics", "");
        assert_eq!(scraper.scrape().await.unwrap_err().health, Health::Healthy);
    }
    assert!(report_where(&mut scraper, |_| true).await.restarted);
    server.answer("/v1/models", r#"{"data": [{"id": "m", "owned_by": "tensorrt_llm"}]}"#);
    assert_eq!(scraper.scrape().await.unwrap().observation.health, Health::Healthy);
    assert_eq!(server.hits("/metrics"), 0);
}
