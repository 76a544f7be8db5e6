//! Predicted reuse against what simulated replicas then report.

use serde_json::{Value, json};
use warmroute_sim::engine::Costs;
use warmroute_sim::replica::{EventEncoding, Kind, Replica, Spec};
use warmroute_tests::harness::*;

use crate::{Prober, conversation, count, predicted, simulated_tokenizer, up};

const SOURCE: &str = "/candidate/cache/estimate_source";
const GPU_TOKENS: &str = "/candidate/cache/gpu_prefix_tokens";
const NOT_EXACT: &str = "the KV index is not exact";

/// Prompts of 1,006 tokens: 62 whole blocks.
const PROMPT_BYTES: usize = 4_000;
const WHOLE_BLOCKS: u64 = 62 * 16;

fn publishing(kind: Kind, encoding: EventEncoding) -> Spec {
    Spec { kv_events: Some(encoding), ..Spec::quick(kind) }
}

fn config_with_events<'a>(
    fleet: impl IntoIterator<Item = &'a Replica> + Clone,
    replay: bool,
) -> Value {
    let mut config = config(fleet.clone());
    for (position, replica) in fleet.into_iter().enumerate() {
        let replay_port = replica.kv_replay_addr().filter(|_| replay).map(|address| address.port());
        config["providers"]["models"][0]["backend_refs"][position]["kv_events"] =
            match replica.kv_events_addr() {
                Some(address) => {
                    json!({"endpoint": format!("tcp://{address}"), "replay_port": replay_port})
                }
                None => "http".into(),
            };
    }
    config
}

/// Sends a request past the gateway, so that only events can tell of it.
async fn send_directly(replica: &Replica, request: &Request) -> Reply {
    let client = http_client().build().unwrap();
    let reply = request.open(&client, &replica.url()).await.unwrap().finish().await;
    assert_eq!(reply.status, 200, "{reply:?}");
    reply
}

/// Waits for the subscription, which a publisher does not wait for.
async fn until_exact(prober: &Prober, replica: &Replica) {
    until("events arrive", async || {
        replica.clear_cache();
        prober.ask(&chat("hi")).await.pointer(SOURCE) == Some(&json!("events"))
    })
    .await;
}

async fn predictions_equal_outcomes_across_tiers(kind: Kind, encoding: EventEncoding) {
    // Room for one and a half prompts on the GPU, and one more in host memory.
    let costs = Costs { kv_tokens: 1_536, second_tier_tokens: 1_024, ..Costs::default() };
    let replica = replica(Spec { costs, ..publishing(kind, encoding) });
    let prompts = [1, 2, 3, 4].map(|seed| chat(&text(seed, PROMPT_BYTES)));
    let marker = |step: usize| chat(&text(100 + step as u64, 48));
    let steps = [0, 0, 1, 0, 1, 2, 3, 0, 3, 2];
    let markers = Vec::from_iter((0..steps.len()).map(marker));

    let mut config = config_with_events([&replica], true);
    let tokenizer = simulated_tokenizer(&Vec::from_iter(prompts.iter().chain(&markers)));
    let has_no_tokenize_route = matches!(kind, Kind::Atom | Kind::Trtllm);
    if has_no_tokenize_route {
        config["providers"]["models"][0]["tokenizer"] = tokenizer.path("").into();
    }
    let (gateway, prober) = up(config).await;
    until_exact(&prober, &replica).await;

    let mut outcomes = Vec::new();
    for (prompt, marker) in steps.iter().map(|&step| &prompts[step]).zip(&markers) {
        // Events keep their order, so once this one-block prompt shows, all before it have too.
        send_directly(&replica, marker).await;
        prober.until_field(marker, GPU_TOKENS, 16).await;

        let reply = prober.ask(prompt).await;
        let cache = &reply["candidate"]["cache"];
        let restored_before = replica.counters().second_tier_tokens;
        let actual = gateway.ok(prompt.clone()).await.cached_tokens().unwrap();
        let restored = replica.counters().second_tier_tokens - restored_before;

        assert_eq!(cache["estimate_source"], "events");
        assert_eq!(predicted(&reply), actual, "{reply}");
        assert_eq!(count(&cache["gpu_prefix_tokens"]), actual - restored, "{reply}");
        let inclusive = (restored > 0).then_some(actual);
        assert_eq!(cache["cpu_prefix_tokens"], json!(inclusive));
        let rate = inclusive.map(|tokens| tokens as f64 / count(&reply["prompt_tokens"]) as f64);
        assert_eq!(cache["predicted_cpu_inclusive_hit_rate"], json!(rate));
        assert_eq!(cache["disk_prefix_tokens"], Value::Null);
        outcomes.push((actual - restored, restored));
    }
    assert_eq!(outcomes[..2], [(0, 0), (WHOLE_BLOCKS, 0)]);
    assert!(outcomes.iter().any(|&(gpu, cpu)| gpu > 0 && cpu > 0), "no split hit in {outcomes:?}");
    assert_eq!(outcomes[7], (0, 0), "the first prompt has left both tiers");
}

#[tokio::test]
async fn vllm_array_events_predict_reuse_exactly() {
    predictions_equal_outcomes_across_tiers(Kind::Vllm, EventEncoding::Array).await;
}

#[tokio::test]
async fn sglang_map_events_predict_reuse_exactly() {
    predictions_equal_outcomes_across_tiers(Kind::Sglang, EventEncoding::Map).await;
}

#[tokio::test]
async fn atom_events_predict_reuse_exactly() {
    predictions_equal_outcomes_across_tiers(Kind::Atom, EventEncoding::Array).await;
}

#[tokio::test]
async fn tensorrt_llm_events_predict_reuse_exactly() {
    predictions_equal_outcomes_across_tiers(Kind::Trtllm, EventEncoding::Map).await;
}

#[tokio::test]
async fn without_events_a_shared_start_is_counted_in_real_tokens() {
    let [a] = replicas();
    let (gateway, prober) = up(config([&a])).await;
    let (system, question) = (text(1, 3_000), text(2, 900));
    let first = [("system", &*system), ("user", &*question)];
    gateway.ok(conversation(&first)).await;

    let other_question = conversation(&[first[0], ("user", &text(3, 5_000))]);
    let next_turn = conversation(&[first[0], first[1], ("assistant", "Yes."), ("user", "Why?")]);
    for request in [other_question, next_turn] {
        // Placements reach the agent in order, so the last request's is there once this one is.
        let marker = chat(&text(request.body().len() as u64, 48));
        gateway.ok(marker.clone()).await;
        prober.until_field(&marker, GPU_TOKENS, 16).await;

        let reply = prober.until_field(&request, SOURCE, "approximate").await;
        let actual = gateway.ok(request).await.cached_tokens();
        assert!(actual > Some(700));
        assert_eq!(Some(predicted(&reply)), actual);
    }
}

#[tokio::test]
async fn the_rank_that_holds_a_prompt_is_named() {
    let replica = replica(Spec { ranks: 2, ..publishing(Kind::Vllm, EventEncoding::Map) });
    let (gateway, prober) = up(config_with_events([&replica], true)).await;
    let mut ranks = std::collections::BTreeSet::new();
    for seed in 0..4 {
        let request = chat(&text(seed, PROMPT_BYTES));
        gateway.ok(request.clone()).await;
        let rank = replica.received().pop().unwrap().headers["x-data-parallel-rank"].clone();
        let reply = prober.until_field(&request, GPU_TOKENS, WHOLE_BLOCKS).await;
        assert_eq!(reply["candidate"]["dp_rank"].to_string(), rank);
        prober.until_field(&request, SOURCE, "events").await;
        ranks.insert(rank);
    }
    assert_eq!(ranks.len(), 2);
}

#[tokio::test]
async fn blocks_under_a_salt_or_an_adapter_are_no_hit_for_a_plain_prompt() {
    let adapters = vec!["tuned".to_owned()];
    let replica = replica(Spec { adapters, ..publishing(Kind::Vllm, EventEncoding::Map) });
    let (gateway, prober) = up(config_with_events([&replica], true)).await;
    let (request, marker) = (chat(&text(1, PROMPT_BYTES)), chat(&text(2, 48)));
    send_directly(&replica, &request.clone().with("cache_salt", "tenant")).await;
    send_directly(&replica, &request.clone().with("model", "tuned")).await;
    send_directly(&replica, &marker).await;
    prober.until_field(&marker, GPU_TOKENS, 16).await;

    assert_eq!(predicted(&prober.until_field(&request, SOURCE, "events").await), 0);
    assert_eq!(gateway.ok(request).await.cached_tokens(), Some(0));
}

#[tokio::test]
async fn a_gap_without_replay_lowers_trust_and_invents_no_hit() {
    let replica = replica(publishing(Kind::Vllm, EventEncoding::Map));
    let (gateway, prober) = up(config_with_events([&replica], false)).await;
    until_exact(&prober, &replica).await;
    let (evicted, later) = (chat(&text(1, PROMPT_BYTES)), chat(&text(2, PROMPT_BYTES)));
    send_directly(&replica, &evicted).await;
    prober.until_field(&evicted, GPU_TOKENS, WHOLE_BLOCKS).await;

    replica.inject(|faults| faults.lost_event_batches = 1);
    replica.clear_cache();
    send_directly(&replica, &later).await;
    prober.until_field(&later, GPU_TOKENS, WHOLE_BLOCKS).await;
    let reply = prober.ask(&evicted).await;
    assert_eq!((reply.pointer(SOURCE), predicted(&reply)), (Some(&json!("mixed")), 0));
    gateway.process.until_logged(&format!("{NOT_EXACT}: events were missed")).await;

    replica.kill();
    replica.restart().unwrap();
    prober.until_outcome(&later, 200, "").await;
    until_exact(&prober, &replica).await;
    assert_eq!(predicted(&prober.ask(&later).await), 0);
}

#[tokio::test]
async fn a_restart_that_only_a_scrape_shows_empties_the_index() {
    // The events come from another replica, so that their connection outlives the restart.
    let [scraped, publisher] =
        [(); 2].map(|()| replica(publishing(Kind::Vllm, EventEncoding::Map)));
    let mut config = config([&scraped]);
    config["providers"]["models"][0]["backend_refs"][0]["kv_events"] =
        json!({"endpoint": format!("tcp://{}", publisher.kv_events_addr().unwrap())});
    let (gateway, prober) = up(config).await;
    until_exact(&prober, &publisher).await;
    let request = chat(&text(1, PROMPT_BYTES));
    send_directly(&publisher, &request).await;
    prober.until_field(&request, GPU_TOKENS, WHOLE_BLOCKS).await;

    // A connection newer than the last scrape is kept, so try until one has come after it.
    until("the connection is given up", async || {
        scraped.kill();
        prober.until_outcome(&request, 503, "no_ready_workers").await;
        scraped.restart().unwrap();
        prober.until_outcome(&request, 200, "").await;
        gateway.process.log().contains("restarted without closing the connection")
    })
    .await;
    let reply = prober.until_field(&request, "/prompt_tokens_source", "engine").await;
    assert_eq!(predicted(&reply), 0);
}

#[tokio::test]
async fn a_cleared_cache_ends_the_filters_affinity_even_with_the_probe_off() {
    let fleet = [(); 2].map(|()| replica(publishing(Kind::Vllm, EventEncoding::Map)));
    let gateway = Gateway::up(config_with_events(&fleet, true)).await;
    let mut seed = 0;
    // A clearing is no news if it came before the subscription, so try until one comes after.
    until("affinity ends", async || {
        seed += 1;
        let request = chat(&text(seed, 8_000));
        let first = gateway.ok(request.clone()).await;
        assert_eq!(gateway.ok(request.clone()).await.reason(), "prefix_affinity");
        fleet.iter().find(|replica| first.is_from(replica)).unwrap().clear_cache();
        gateway.sync().await;
        gateway.ok(request).await.reason() == "least_load"
    })
    .await;
    assert!(!gateway.process.log().contains(NOT_EXACT));
}
