//! A request goes only where it can be served: API, name, length, rank, adapter and role.

use serde_json::json;
use warmroute_core::fleet::Role;
use warmroute_core::headers::{PREFILLER, RANK};
use warmroute_sim::replica::{Hold, Kind, Replica, Reported, Telemetry};
use warmroute_tests::harness::*;

use crate::support::*;

/// A header of the last request that `replica` got.
fn last_header(replica: &Replica, name: &str) -> Option<String> {
    Some(replica.received().pop()?.headers.get(name)?.to_str().ok()?.to_owned())
}

#[tokio::test]
async fn each_api_goes_only_to_engines_that_serve_it_even_when_failing_open() {
    let fleet = [Kind::Vllm, Kind::Triton, Kind::TritonLlmapi].map(|kind| quick(kind, |_| ()));
    let gateway = Gateway::up(config(&fleet)).await;
    let generate = |path: &str| {
        let body = json!({"text_input": new_text(1_000), "max_tokens": 4});
        Request::json(&format!("/v2/models/{MODEL}/{path}"), body)
    };
    let assert_sorted_by_api = async || {
        assert_eq!(shares(&fleet, &gateway.ok_each(uniques(12)).await), [12, 0, 0]);
        let requests = (0..12).flat_map(|_| [generate("generate"), generate("generate_stream")]);
        let shares = shares(&fleet, &gateway.ok_each(requests).await);
        assert!(shares[0] == 0 && shares[1] > 0 && shares[2] > 0, "{shares:?}");
    };
    assert_sorted_by_api().await;

    fleet.iter().for_each(|replica| replica.set_telemetry(Telemetry::Stalled));
    until_reason(&gateway, "stale_telemetry").await;
    // Replicas go stale one by one, and the last fresh Triton rightly gets all that it can serve.
    let is_stale = async || gateway.ok(generate("generate")).await.reason() == "stale_telemetry";
    until("both Tritons are stale", is_stale).await;
    assert_sorted_by_api().await;
}

#[tokio::test]
async fn a_replica_that_serves_another_name_is_reported_and_gets_nothing() {
    let [right] = replicas();
    let wrong = quick(Kind::Vllm, |spec| spec.model = "/models/checkpoint".to_owned());
    let refs = [backend_ref(&right), backend_ref(&wrong)];
    let mut config = json!({"providers": {"models": [{"name": MODEL, "backend_refs": refs}]}});
    config["warmroute"] = json!({"ttl": "2s"});
    let gateway = Gateway::up(config).await;

    assert_eq!(shares([&right, &wrong], &gateway.ok_each(uniques(12)).await), [12, 0]);
    gateway.process.until_logged("--served-model-name").await;

    right.set_telemetry(Telemetry::Stalled);
    wrong.set_telemetry(Telemetry::Stalled);
    until_reason(&gateway, "stale_telemetry").await;
    assert_eq!(shares([&right, &wrong], &gateway.ok_each(uniques(20)).await), [20, 0]);
}

#[tokio::test]
async fn a_long_prompt_skips_a_replica_whose_context_is_too_short() {
    let short = quick(Kind::Vllm, |spec| spec.context_length = 2_048);
    let [long] = replicas();
    let gateway = Gateway::up(config([&short, &long])).await;

    let replies = gateway.ok_each((0..8).map(|_| chat(&new_text(20_000)))).await;

    assert_eq!(shares([&short, &long], &replies), [0, 8]);
    assert!(gateway.ok(unique()).await.is_from(&short));
}

#[tokio::test]
async fn ranks_are_picked_by_their_own_cache_and_their_own_queue() {
    for kind in [Kind::Vllm, Kind::Sglang] {
        let engine = quick(kind, |spec| spec.ranks = 4);
        let gateway = Gateway::up(config([&engine])).await;
        let send = async |request| (gateway.ok(request).await, last_header(&engine, RANK).unwrap());

        let mut homes = Vec::new();
        for request in uniques(8) {
            homes.push((request.clone(), send(request).await.1));
        }
        assert!(["0", "1", "2", "3"].iter().all(|rank| homes.iter().any(|home| home.1 == *rank)));
        for (request, home) in homes.into_iter().rev() {
            let (reply, rank) = send(request).await;
            assert!(rank == home && reply.cached_tokens() > Some(200), "{kind:?}: {reply:?}");
        }

        let queue = Reported { waiting: Some(40), ..Reported::default() };
        engine.inject(|faults| faults.reported = [(0, queue), (1, queue), (3, queue)].into());
        until("the queues are seen", async || {
            gateway.admin().replicas().await.iter().any(|rank| rank["queue_depth"] == 40)
        })
        .await;
        gateway.sync().await;
        for request in uniques(6) {
            assert_eq!(send(request).await.1, "2");
        }
    }
}

#[tokio::test]
async fn a_response_is_continued_on_the_replica_that_made_it() {
    let fleet: [Replica; 4] = replicas();
    let gateway = Gateway::up(config(&fleet)).await;

    for stream in [false, true, false, true] {
        let (mut previous, mut home) = (serde_json::Value::Null, None);
        for _ in 0..4 {
            let body = json!({"model": MODEL, "input": new_text(4_000), "stream": stream});
            let request = Request::json("/v1/responses", body);
            // Any other replica would answer 404.
            let reply = gateway.ok(request.with("previous_response_id", previous)).await;
            assert_eq!(reply.served_by(), *home.get_or_insert(reply.served_by()));
            let response = reply.events().pop().map(|mut last| last["response"].take());
            previous = response.unwrap_or_else(|| reply.json())["id"].take();
            assert!(previous.is_string());
        }
    }
}

#[tokio::test]
async fn an_adapter_returns_to_its_replica_after_leaving_the_metrics() {
    let a = quick(Kind::Vllm, |spec| spec.adapters = vec!["x".to_owned()]);
    let [b] = replicas();
    let elsewhere = quick(Kind::Vllm, |spec| spec.model = "other".to_owned());
    let gateway = Gateway::up(config([&a, &b, &elsewhere])).await;
    let scraped_twice = async || {
        let scrapes = a.hits("/metrics") + 2;
        until("A is scraped", async || a.hits("/metrics") >= scrapes).await;
        gateway.sync().await;
    };

    // It is used behind the gateway's back, so only telemetry can tell where it is.
    let client = http_client().build().unwrap();
    let using = unique().with("model", "x").held(Hold::Decode).open(&client, &a.url()).await;
    scraped_twice().await;
    a.release();
    finish_all(vec![using.unwrap()]).await;
    scraped_twice().await;

    let replies = gateway.ok_each(uniques(10).map(|request| request.with("model", "x"))).await;
    assert_eq!(shares([&a], &replies), [10]);
    assert_eq!(replies[0].header("x-warmroute-model"), MODEL);
    let base = gateway.ok(unique()).await;
    assert!(base.is_from(&b) && base.freshness() == "fresh", "{base:?}");
}

#[tokio::test]
async fn a_prefill_replica_is_named_to_the_sidecar_and_never_gets_a_request() {
    // One role comes from telemetry, and the other from the config.
    let reported = quick(Kind::Sglang, |spec| spec.role = Role::Prefill);
    let [configured, decode] = replicas();
    let fleet = [&reported, &configured, &decode];
    let mut config = config(fleet);
    backend(&mut config, 1)["role"] = "prefill".into();
    backend(&mut config, 2)["role"] = "decode".into();
    config["providers"]["models"][0]["prefill_sidecar"] = true.into();
    let gateway = Gateway::up(config).await;
    let prefiller = async |request| {
        gateway.ok(request).await;
        last_header(&decode, PREFILLER)
    };

    for (queued, free) in [(&reported, &configured), (&configured, &reported)] {
        free.report(Reported::default());
        queued.report(Reported { waiting: Some(40), ..Reported::default() });
        gateway.admin().until_field(queued.addr(), "/queue_depth", 40).await;
        gateway.admin().until_field(free.addr(), "/queue_depth", 0).await;
        gateway.sync().await;
        let long = chat(&new_text(8_000));
        assert_eq!(prefiller(long.clone()).await, Some(free.addr().to_string()));
        assert_eq!(prefiller(long).await, None, "the decode replica holds it already");
    }
    assert_eq!(prefiller(chat("Hello")).await, None);
    gateway.admin().until_idle().await;

    fleet.iter().for_each(|replica| replica.set_telemetry(Telemetry::Stalled));
    until_reason(&gateway, "stale_telemetry").await;
    gateway.ok_each(uniques(20)).await;
    decode.kill();
    assert_eq!(gateway.send(unique()).await.status, 503);
    assert_eq!((reported.served(), configured.served()), (0, 0));
}
