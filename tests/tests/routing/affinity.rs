//! Requests return to the replica that holds their prefix, and only then.

use serde_json::{Value, json};
use warmroute_sim::replica::{Kind, Replica, Reported};
use warmroute_tests::harness::*;

use crate::support::*;

const TURNS: usize = 5;

/// Runs chats turn by turn, giving `send` each turn's number, and gives each chat's replies.
async fn run_chats(
    count: usize,
    system: &str,
    mut send: impl AsyncFnMut(usize, Request) -> Reply,
) -> Vec<Vec<Reply>> {
    let mut chats = vec![(vec![message("system", system)], Vec::new()); count];
    for turn in 0..TURNS {
        for (messages, replies) in &mut chats {
            messages.push(message("user", &new_text(1_200)));
            let reply = send(turn, Request::chat(messages.clone().into())).await;
            assert_eq!(reply.status, 200, "{reply:?}");
            messages.push(reply.json()["choices"][0]["message"].clone());
            replies.push(reply);
        }
    }
    chats.into_iter().map(|(_, replies)| replies).collect()
}

/// The share of later turns that went where the turn before did.
fn stickiness(chats: &[Vec<Reply>]) -> f64 {
    let turns = chats.iter().flat_map(|chat| chat.windows(2));
    let stayed = turns.filter(|pair| pair[0].served_by() == pair[1].served_by()).count();
    stayed as f64 / (chats.len() * (TURNS - 1)) as f64
}

#[tokio::test]
async fn a_chat_stays_on_its_replica_whichever_worker_takes_each_turn() {
    let fleet: [Replica; 4] = replicas();
    let gateway = Gateway::up_with(config(&fleet), &["--workers", "4"]).await;
    gateway.until_fresh().await;

    let chats = run_chats(12, "", async |turn, request| {
        request.open(gateway.worker(turn), gateway.url()).await.unwrap().finish().await
    })
    .await;

    let workers = gateway.stats("worker_.*downstream_cx_active").await;
    assert_eq!(workers.iter().filter(|(_, open)| *open == 1).count(), 4, "{workers:?}");
    assert!(stickiness(&chats) >= 0.9, "{}", stickiness(&chats));
    let last = &chats[0][TURNS - 1];
    assert_eq!(last.reason(), "prefix_affinity");
    assert!(last.cached_tokens() > Some(1_000), "{last:?}");
}

#[tokio::test]
async fn a_chat_stays_on_its_replica_whichever_gateway_takes_each_turn() {
    let fleet: [Replica; 4] = replicas();
    let agent = Agent::start(config(&fleet), &[]).await;
    let gateways = [Gateway::join(&[&agent], &[]).await, Gateway::join(&[&agent], &[]).await];
    for gateway in &gateways {
        gateway.until_fresh().await;
    }

    let mut last_turn = 0;
    let chats = run_chats(12, "", async |turn, request| {
        // A person takes a moment to answer.
        if std::mem::replace(&mut last_turn, turn) != turn {
            gateways[turn % 2].sync().await;
        }
        gateways[turn % 2].send(request).await
    })
    .await;

    assert!(stickiness(&chats) >= 0.9, "{}", stickiness(&chats));
}

#[tokio::test]
async fn chats_that_share_a_system_prompt_spread_out_and_each_stays_put() {
    let fleet: [Replica; 4] = replicas();
    let gateway = Gateway::up(config(&fleet)).await;

    let chats =
        run_chats(40, &new_text(2_000), async |_, request| gateway.send(request).await).await;

    let homes = Vec::from_iter(chats.iter().map(|chat| chat[TURNS - 1].clone()));
    let shares = shares(&fleet, &homes);
    assert!(shares.iter().all(|share| (4..=20).contains(share)), "{shares:?}");
    assert!(stickiness(&chats) >= 0.9, "{}", stickiness(&chats));
}

/// Sends a request, and gives its reply with the share of its prompt that the best candidate was
/// thought to hold.
async fn predicted(gateway: &Gateway, request: Request) -> (Reply, f64) {
    let reply = gateway.ok(request).await;
    let record = gateway.admin().decision(reply.header("x-request-id")).await;
    let decision = &record["decision"];
    let candidates = decision["candidates"].as_array().unwrap().iter();
    let cached = candidates.map(|candidate| candidate["cached_tokens"].as_u64().unwrap()).max();
    (reply, cached.unwrap() as f64 / decision["prompt_tokens"].as_f64().unwrap())
}

#[tokio::test]
async fn tools_are_part_of_the_prefix_wherever_they_stand_in_the_body() {
    let fleet: [Replica; 3] = replicas();
    let gateway = Gateway::up(config(&fleet)).await;
    let tools = || json!([{"type": "function", "function": {"description": new_text(8_000)}}]);
    let (first_tools, other_tools) = (tools(), tools());
    let mut messages = vec![message("user", &new_text(4_000))];
    let ask = |fields: [(&str, &Value); 2]| {
        let [a, b] = fields.map(|(key, value)| format!("\"{key}\":{value}"));
        Request::raw("/v1/chat/completions", format!("{{{a},\"model\":\"{MODEL}\",{b}}}"))
    };
    let turns = json!(messages);
    let home = gateway.ok(ask([("tools", &first_tools), ("messages", &turns)])).await.served_by();

    let (_, held) = predicted(&gateway, ask([("tools", &other_tools), ("messages", &turns)])).await;
    assert_eq!(held, 0.0, "another tool list matched");

    let reordered = ask([("messages", &turns), ("tools", &first_tools)]);
    let (reply, held) = predicted(&gateway, reordered).await;
    assert!(reply.served_by() == home && held > 0.95, "{held}");

    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}});
    messages.push(json!({"role": "assistant", "content": null, "tool_calls": [call]}));
    for result in [new_text(4_000), new_text(200)] {
        messages.push(json!({"role": "tool", "tool_call_id": "1", "content": result}));
        let turn = ask([("messages", &json!(messages)), ("tools", &first_tools)]);
        let (reply, held) = predicted(&gateway, turn).await;
        assert_eq!((reply.served_by(), reply.reason()), (home, "prefix_affinity"));
        assert!(held > if result.len() < 1_000 { 0.95 } else { 0.7 }, "{held}");
    }
}

#[tokio::test]
async fn salts_models_and_the_order_of_turns_keep_prompts_apart() {
    // These take any model name, so the two models can share their addresses.
    let fleet = [(); 2].map(|()| quick(Kind::LlamaCpp, |_| ()));
    let refs = Vec::from_iter(fleet.iter().map(backend_ref));
    let models = [MODEL, "other"].map(|name| json!({"name": name, "backend_refs": refs}));
    let gateway = Gateway::up(json!({"providers": {"models": models}})).await;
    let (a, b) = (message("user", &new_text(4_000)), message("user", &new_text(4_000)));
    let (salted, plain) = (chat(&new_text(4_000)), chat(&new_text(4_000)));

    for (first, second) in [
        (salted.clone().with("cache_salt", "one"), salted.with("cache_salt", "two")),
        (plain.clone(), plain.with("model", "other")),
        (Request::chat(json!([a, b])), Request::chat(json!([b, a]))),
    ] {
        gateway.ok(first.clone()).await;
        assert_eq!(predicted(&gateway, second).await.1, 0.0);
        assert!(predicted(&gateway, first).await.1 > 0.95, "a repeat does not match either");
    }
}

#[tokio::test]
async fn every_api_returns_to_the_replica_that_holds_its_prompt() {
    let fleet: [Replica; 4] = replicas();
    let gateway = Gateway::up(config(&fleet)).await;
    let turn = || json!([message("user", &new_text(4_000))]);
    let parts = json!([{"role": "user", "content": [{"type": "text", "text": new_text(4_000)}]}]);

    for (path, field, prompt) in [
        ("/v1/chat/completions", "messages", parts),
        ("/v1/completions", "prompt", new_text(4_000).into()),
        ("/v1/completions", "prompt", (1_000..2_000).collect()),
        ("/v1/responses", "input", turn()),
        ("/v1/messages", "messages", turn()),
        ("/v1/embeddings", "input", new_text(4_000).into()),
    ] {
        let request = Request::json(path, json!({"model": MODEL, field: prompt}));
        let first = gateway.ok(request.clone()).await;
        let again = gateway.ok(request).await;
        assert_eq!(first.reason(), "least_load", "{path}");
        assert_eq!((again.served_by(), again.reason()), (first.served_by(), "prefix_affinity"));
    }
}

#[tokio::test]
async fn a_restarted_replica_is_no_longer_thought_warm() {
    let [a] = replicas();
    let gateway = Gateway::up(config([&a])).await;
    let request = chat(&new_text(8_000));
    gateway.ok(request.clone()).await;
    assert!(predicted(&gateway, request.clone()).await.1 > 0.95);

    restart(&gateway, &a).await;

    let (reply, held) = predicted(&gateway, request).await;
    assert_eq!((held, reply.cached_tokens()), (0.0, Some(0)));
}

#[tokio::test]
async fn a_session_keeps_its_replica_until_that_is_loaded_or_dead() {
    let fleet: [Replica; 4] = replicas();
    let gateway = Gateway::up(config(&fleet)).await;
    let ask = async || gateway.ok(unique().header("x-session-id", "one")).await;
    let home_of = |reply: Reply| fleet.iter().find(|replica| reply.is_from(replica)).unwrap();
    let first = home_of(ask().await);
    for _ in 0..10 {
        let reply = ask().await;
        assert_eq!((reply.served_by(), reply.reason()), (Some(first.addr()), "session_affinity"));
    }

    first.report(Reported { waiting: Some(50), ..Reported::default() });
    gateway.admin().until_field(first.addr(), "/queue_depth", 50).await;
    gateway.sync().await;
    let second = home_of(ask().await);
    assert_ne!(second.addr(), first.addr());

    second.kill();
    gateway.admin().until_field(second.addr(), "/health", "unhealthy").await;
    gateway.sync().await;
    let third = home_of(ask().await);
    assert_eq!(ask().await.served_by(), Some(third.addr()));
}
