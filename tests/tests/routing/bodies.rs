//! Bodies of any size and shape pass byte for byte.

use std::io::Write;

use futures::future::join_all;
use serde_json::json;
use warmroute_sim::replica::{BODY_HASH, Kind, Replica, body_hash};
use warmroute_tests::harness::*;

use crate::support::*;

const CHAT: &str = "/v1/chat/completions";

/// A chat of exactly `bytes`, mostly an image, that names its model last as OpenAI's client does.
fn sized(bytes: usize) -> Request {
    let head = format!(
        r#"{{"messages":[{{"role":"user","content":[{{"type":"text","text":"{}"}},{}"#,
        new_text(1_000),
        r#"{"type":"image_url","image_url":{"url":"data:image/png;base64,"#
    );
    let tail = format!(r#""}}}}]}}],"model":"{MODEL}"}}"#);
    Request::raw(
        CHAT,
        [head.as_str(), &"A".repeat(bytes - head.len() - tail.len()), &tail].concat(),
    )
}

fn assert_intact(request: &Request, reply: &Reply) {
    let sent = body_hash(&request.body()).to_string();
    assert_eq!(reply.header(BODY_HASH), sent, "{} bytes: {reply:?}", request.body().len());
}

/// Two pools, so that a body must be read as far as its model.
fn two_models() -> [Replica; 3] {
    [MODEL, MODEL, "other"].map(|model| quick(Kind::Vllm, |spec| spec.model = model.to_owned()))
}

#[tokio::test]
async fn large_bodies_arrive_unchanged_with_and_without_a_length() {
    let fleet = two_models();
    for pools in [&fleet[..2], &fleet[..]] {
        let gateway = Gateway::up(config(pools)).await;
        for bytes in [32_769, 2_000_000, 20_000_000] {
            for length in [true, false] {
                let request = sized(bytes);
                let reply = Upload::start(&gateway, &request, bytes / 2, length).finish().await;
                assert_intact(&request, &reply);
                assert_eq!((reply.status, reply.reason()), (200, "least_load"));
            }
        }
        gateway.admin().until_idle().await;
    }
}

#[tokio::test]
async fn a_body_too_large_to_hold_is_forwarded_if_its_model_comes_first() {
    let fleet = two_models();
    let gateway = Gateway::up(config(&fleet)).await;
    // More than the filter holds, and within the 40 MiB that Envoy is sure to take.
    let padding = " ".repeat(36 << 20);
    let early = Request::raw(CHAT, format!(r#"{{"model":"other","messages":[]{padding}}}"#));
    let late = Request::raw(CHAT, format!(r#"{{"messages":[],{padding}"model":"other"}}"#));

    let reply = gateway.ok(early.clone()).await;
    assert!(reply.is_from(&fleet[2]));
    assert_intact(&early, &reply);

    // The refusal comes before the end of the upload, which is never sent.
    let _upload = Upload::start(&gateway, &late.header("x-request-id", "late"), 33 << 20, true);
    assert_eq!(gateway.admin().decision("late").await["status"], 413);
    assert_eq!(fleet[2].served(), 1);
}

#[tokio::test]
async fn small_requests_pass_many_large_uploads_that_have_stalled() {
    const BYTES: usize = 220_000;
    let fleet: [Replica; 4] = replicas();
    let gateway = Gateway::up(config(&fleet)).await;
    let large = Vec::from_iter((0..150).map(|_| chat(&new_text(BYTES))));
    let uploads = Vec::from_iter(large.iter().map(|r| Upload::start(&gateway, r, BYTES, true)));
    until("all but the last bytes have arrived", async || {
        traffic_stat(&gateway, "downstream_cx_rx_bytes_total").await >= 150 * BYTES as u64
    })
    .await;

    let small = gateway.ok_each(uniques(20)).await;
    assert!(small.iter().all(|reply| reply.reason() == "least_load"));
    assert_eq!(fleet.iter().map(Replica::served).sum::<u64>(), 20);

    let finishing = join_all(uploads.into_iter().map(Upload::finish));
    let (replies, _) = tokio::join!(finishing, gateway.ok_each(uniques(20)));
    for (request, reply) in large.iter().zip(&replies) {
        assert_eq!(reply.status, 200);
        assert_intact(request, reply);
    }
    gateway.admin().until_idle().await;
}

fn unreadable() -> Vec<Request> {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&unique().body()).unwrap();
    let form = "--x\r\ncontent-disposition: form-data; name=\"a\"\r\n\r\nb\r\n--x--\r\n";
    vec![
        Request::raw(CHAT, ""),
        Request::raw(CHAT, "not JSON"),
        Request::raw(CHAT, r#"{"messages":[{"role":"user","content":"cut sh"#),
        Request::raw(CHAT, &b"{\"messages\":\"\xff\xfe\\ud800\\u12\x00"[..]),
        Request::raw(CHAT, "[".repeat(100_000)),
        Request::raw(CHAT, gzip.finish().unwrap()).header("content-encoding", "gzip"),
        Request::raw(CHAT, form).header("content-type", "multipart/form-data; boundary=x"),
    ]
}

#[tokio::test]
async fn a_body_that_cannot_be_read_is_picked_by_load_when_there_is_one_model() {
    let fleet: [Replica; 2] = replicas();
    let gateway = Gateway::up(config(&fleet)).await;

    for request in unreadable() {
        let reply = gateway.send(request.clone()).await;
        assert_intact(&request, &reply);
        assert_eq!(
            (reply.status, reply.reason()),
            (400, "least_load"),
            "the replica's own refusal"
        );
    }
    let odd = json!({"model": MODEL, "messages": [null, 7, {"content": {"a": [[]]}}], "tools": 1});
    gateway.ok(Request::json(CHAT, odd)).await;
    gateway.admin().until_idle().await;
}

#[tokio::test]
async fn a_body_that_cannot_be_read_needs_a_header_when_there_are_several_models() {
    let fleet = two_models();
    let mut config = config(&fleet);
    config["warmroute"]["trust_selected_model"] = true.into();
    let gateway = Gateway::up(config).await;

    for request in unreadable() {
        let refused = gateway.send(request.clone()).await;
        assert_eq!((refused.status, refused.served_by()), (400, None));
        assert_eq!(refused.json()["error"]["code"], "missing_model");

        let named = gateway.send(request.clone().header("x-selected-model", "other")).await;
        assert!(named.is_from(&fleet[2]), "{named:?}");
        assert_intact(&request, &named);
    }
}
