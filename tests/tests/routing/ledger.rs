//! Every charge is released exactly once.

use bytes::Bytes;
use warmroute_sim::replica::{Hold, Replica};
use warmroute_tests::harness::*;

use crate::support::*;

#[tokio::test]
async fn aborted_requests_leave_nothing_in_the_ledger() {
    let fleet: [Replica; 2] = replicas();
    let gateway = Gateway::up(config(&fleet)).await;
    let admin = gateway.admin();

    let uploads = Vec::from_iter(uniques(100).map(|r| Upload::start(&gateway, &r, 500, true)));
    let before_headers = Vec::from_iter(uniques(100).map(|request| {
        let (client, url) = (gateway.client().clone(), gateway.url().to_owned());
        tokio::spawn(async move { request.held(Hold::Headers).open(&client, &url).await })
    }));
    let mut mid_stream = gateway.open_all(held(100)).await;
    for stream in &mut mid_stream {
        assert!(stream.next().await.unwrap().is_some());
    }
    let active = async || traffic_stat(&gateway, "downstream_rq_active").await;
    until_eq("Envoy's requests", 300, active).await;
    until_eq("the requests charged", 200, async || {
        admin.in_flight(fleet[0].addr()).await + admin.in_flight(fleet[1].addr()).await
    })
    .await;

    before_headers.iter().for_each(|request| request.abort());
    drop((uploads, mid_stream));

    admin.until_idle().await;
    until_eq("the filter's own count", 0, async || gateway.filter_stat("in_flight").await).await;
    let working = async || fleet.iter().map(Replica::in_flight).sum::<u32>();
    until_eq("the replicas' requests", 0, working).await;
    assert_eq!(fleet.iter().map(Replica::served).sum::<u64>(), 200, "half a body was forwarded");
}

#[tokio::test]
async fn pending_tokens_are_released_by_the_first_token_not_by_the_headers() {
    let [a] = replicas();
    let gateway = Gateway::up(placing_at_once(config([&a]))).await;
    let admin = gateway.admin();

    let waiting = gateway.open(chat(&new_text(8_000)).held(Hold::Prefill)).await;
    let decoding = open_in_turn(&gateway, [chat(&new_text(40_000)).held(Hold::Decode)]).await;

    admin.until_in_flight(a.addr(), 2).await;
    until("only the prompt without a token is pending", async || {
        let load = admin.replica(a.addr()).await;
        let within = |field: &str, least: u64| load[field].as_u64().unwrap() / 100 == least / 100;
        within("pending_tokens", 2_000) && within("resident_tokens", 12_000)
    })
    .await;
    a.release();
    finish_all(decoding.into_iter().chain([waiting]).collect()).await;
    admin.until_idle().await;
}

#[tokio::test]
async fn a_replica_that_leaves_and_returns_keeps_an_exact_count() {
    let [a, b] = replicas();
    let gateway = Gateway::up(config([&a])).await;
    let admin = gateway.admin();
    let old = open_in_turn(&gateway, held(5)).await;
    admin.until_in_flight(a.addr(), 5).await;

    gateway.edit_config(config([&b]));
    until("A has left", async || admin.replica(a.addr()).await.is_null()).await;
    until_used(&gateway, &b).await;
    gateway.edit_config(config([&a]));
    until("B has left", async || admin.replica(b.addr()).await.is_null()).await;
    until_used(&gateway, &a).await;
    gateway.until_fresh().await;
    let new = open_in_turn(&gateway, held(2)).await;
    assert_eq!(shares([&a], &heads(&new)), [2]);
    admin.until_in_flight(a.addr(), 7).await;

    drop(old);
    admin.until_in_flight(a.addr(), 2).await;
    gateway.sync().await;
    assert_eq!(admin.in_flight(a.addr()).await, 2, "old releases cancelled new charges");
    a.release();
    finish_all(new).await;
    admin.until_idle().await;
}

#[tokio::test]
async fn a_reply_split_at_every_byte_passes_at_once_and_its_usage_is_read() {
    const REPLY: &str = ": keep-alive\r\n\r\n\
        data: {\"choices\":[{\"delta\":{\"content\":\"caf\u{e9}\"}}],\"usage\":null}\r\n\r\n\
        : \"usage\":{\"prompt_tokens\":1}\r\n\
        data: {\"choices\":[],\"usage\":{\"prompt_tokens\":321,\"completion_tokens\":7,\
        \"prompt_tokens_details\":{\"cached_tokens\":256}}}\r\n\r\n";
    let [a] = replicas();
    let gateway = Gateway::up(config([&a])).await;
    let _bystander = gateway.open_all(held(1)).await;

    let script = a.script_next_reply();
    let mut stream = gateway.open(unique().streamed().header("x-request-id", "split")).await;
    for byte in REPLY.bytes() {
        // The next byte is not sent until this one has arrived, so holding any back would hang.
        let piece = Bytes::copy_from_slice(&[byte]);
        script.send(piece.clone()).await.unwrap();
        assert_eq!(stream.next().await.unwrap(), Some(piece));
    }
    drop(script);
    assert_eq!(stream.next().await.unwrap(), None);

    let usage = &gateway.admin().decision("split").await["usage"];
    let counts = ["prompt_tokens", "cached_tokens", "output_tokens"].map(|key| usage[key].as_u64());
    assert_eq!(counts, [Some(321), Some(256), Some(7)]);
    gateway.admin().until_in_flight(a.addr(), 1).await;
}
