//! What the operator is told about caches: their size, a lasting surprise, and a shadow trial.

use serde_json::json;
use warmroute_sim::replica::{Kind, Spec};
use warmroute_tests::harness::*;

use crate::{assert_contains, explain_text, status_text, warmroute};

#[tokio::test]
async fn a_replica_that_never_has_what_was_predicted_is_a_problem_until_it_does() {
    let [forgetful] = replicas();
    let gateway = Gateway::up(config([&forgetful])).await;
    let problems = async || gateway.admin().status().await["problems"].take();
    let ask = async || gateway.ok(chat(&text(1, 4_000))).await;
    let problem = until_some("it is a problem", async || {
        forgetful.clear_cache();
        ask().await;
        problems().await[0].as_str().map(String::from)
    })
    .await;
    let start = format!("{} (ref replica-{}) reuses 0%", forgetful.addr(), forgetful.addr().port());
    assert_contains(&problem, &[&start, "prefix caching is on", "changes at its start"]);
    assert_contains(&status_text(gateway.admin()), &[&start]);
    until_eq("the problems", json!([]), async || {
        ask().await;
        problems().await
    })
    .await;
    assert_eq!(gateway.process.log().matches("is predicted").count(), 1);
}

#[tokio::test]
async fn status_explain_and_the_metrics_give_the_caches_size_and_each_models_tokens() {
    let [only] = replicas();
    let gateway = Gateway::up(config([&only])).await;
    let (admin, size) = (gateway.admin(), only.spec().costs.kv_tokens);
    admin.until_field(only.addr(), "/cache/reported_tokens", size).await;
    let series = format!(r#"replica_cache_tokens{{replica="{}",source="reported"}}"#, only.addr());
    assert_eq!(admin.metric(&series).await, Some(size as f64));
    let shown = format!("{:.0}k", size as f64 / 1e3);
    assert_contains(&status_text(admin), &["CACHE", "LEARNED", &shown]);

    let (mut sent, mut cached) = (0, 0);
    until("a record has the size", async || {
        sent += 1;
        let request = chat(&text(1, 4_000)).streamed().with("max_tokens", 7);
        gateway.ok(request.header("x-request-id", sent.to_string())).await;
        let record = admin.decision(&sent.to_string()).await;
        cached += record["usage"]["cached_tokens"].as_u64().unwrap();
        sent > 1 && record["cache"]["reported_tokens"] == size
    })
    .await;
    assert_contains(&explain_text(admin, &sent.to_string()), &[&format!("{shown} reported")]);
    for (name, value) in [
        ("model_output_tokens_total", 7 * sent),
        ("model_observed_cached_tokens_total", cached),
        ("time_per_output_token_seconds_count", sent),
    ] {
        admin.until_metric(&format!(r#"{name}{{model="simulated"}}"#), value as f64).await;
    }
}

/// Sends prompts that each return once, sooner or later, to a replica that reports one size and
/// keeps another. The agent must come within a third of the true one, show it, and predict by it.
async fn learns_the_true_size(spec: Spec, reported: u64, kept: u64) {
    let only = replica(spec);
    let gateway = Gateway::up(config([&only])).await;
    let admin = gateway.admin();
    admin.until_field(only.addr(), "/cache/reported_tokens", reported).await;
    gateway.sync().await;
    let ask = async |seed| gateway.ok(chat(&text(seed, 4_000)).with("max_tokens", 1)).await;

    // A prompt has 1,000 tokens, and returns after this many newer ones.
    const GAPS: [u64; 8] = [1, 2, 4, 7, 11, 16, 22, 29];
    let return_step = |seed: &u64| seed + GAPS[*seed as usize % GAPS.len()];
    for step in 0..120 {
        for seed in (0..step).filter(|seed| return_step(seed) == step).chain([step]) {
            ask(seed).await;
        }
        // A size grows in steps, and each must reach the gateway before older prompts are tested.
        if step % 20 == 19 {
            gateway.sync().await;
        }
    }
    // The next prompt returns at an age on which the two sizes disagree.
    let between = (reported + kept) / 2 / 1_000;
    for seed in 0..=between {
        ask(1_000 + seed).await;
    }
    gateway.sync().await;
    let id = ask(1_000).await.header("x-request-id").to_owned();

    let record = admin.decision(&id).await;
    let learned = record["cache"]["learned_tokens"].as_u64().unwrap_or(0);
    assert!(learned.abs_diff(kept) <= kept / 3, "{record}");
    let cached = [&record["decision"]["candidates"][0], &record["usage"]];
    let is_hit = cached.map(|side| side["cached_tokens"].as_u64() > Some(500));
    assert_eq!(is_hit, [kept > reported; 2], "predicted and actual: {record}");
    let shown = |tokens: u64| match tokens {
        ..10_000 => tokens.to_string(),
        _ => format!("{:.0}k", tokens as f64 / 1e3),
    };
    let sizes = format!("{} reported, {} learned", shown(reported), shown(learned));
    assert_contains(&explain_text(admin, &id), &[&sizes]);
    let now = admin.replica(only.addr()).await["cache"]["learned_tokens"].as_u64().unwrap();
    let table = Vec::from_iter(status_text(admin).split_whitespace().map(String::from)).join(" ");
    assert_contains(&table, &[&format!(" {} {}", shown(reported), shown(now))]);
    assert_eq!(admin.status().await["problems"], json!([]));
}

#[tokio::test]
async fn a_host_tier_that_is_not_reported_is_learned() {
    let mut spec = Spec::quick(Kind::Vllm);
    (spec.costs.kv_tokens, spec.costs.second_tier_tokens) = (4_096, 16_384);
    learns_the_true_size(spec, 4_096, 20_480).await;
}

#[tokio::test]
async fn a_cache_a_quarter_of_its_reported_size_is_learned() {
    let mut spec = Spec::quick(Kind::Vllm);
    (spec.costs.kv_tokens, spec.costs.claimed_kv_tokens) = (10_240, Some(40_960));
    learns_the_true_size(spec, 40_960, 10_240).await;
}

#[tokio::test]
async fn atoms_larger_blocks_are_learned() {
    let mut spec = Spec::quick(Kind::Atom);
    (spec.costs.kv_tokens, spec.costs.block_tokens) = (24_576, 256);
    learns_the_true_size(spec, 1_536, 24_576).await;
}

#[tokio::test]
async fn a_shadow_trials_log_shows_what_routing_would_gain() {
    let (pool, folder) = (replicas::<6>(), Folder::default());
    let mut settings = config(&pool);
    settings["warmroute"]["shadow"] = true.into();
    let log = folder.path("decisions.jsonl");
    let gateway = Gateway::up_with(settings, &["--decisions", &log]).await;
    gateway.until_fresh().await;
    let asks = (0..20).flat_map(|seed| [chat(&text(seed, 4_000)), chat(&text(seed, 4_000))]);
    let replies = gateway.ok_each(asks).await;
    assert_eq!(gateway.admin().metric("shadow").await, Some(1.0));

    let trial = until_some("every record is in the log", async || {
        let trial = warmroute(&["replay", &log, "--json"]).json()["shadow"].take();
        (trial["predicted"]["requests"] == 40).then_some(trial)
    })
    .await;
    let actual: u64 = replies.iter().map(|reply| reply.cached_tokens().unwrap()).sum();
    assert_eq!(trial["envoy_actual"]["cached_tokens"], actual);
    // Each prompt was sent twice, so routing by cache would reuse half of all.
    let ours = |field: &str| trial["predicted"][field].as_f64().unwrap();
    assert!((ours("cached_tokens") / ours("prompt_tokens") - 0.5).abs() < 0.03, "{trial}");
    assert_contains(
        &warmroute(&["replay", &log]).ok(),
        &["of 40 requests", "Envoy's picks, actual", "fewer prompt tokens"],
    );
}
