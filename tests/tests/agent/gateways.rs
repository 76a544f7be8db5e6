//! Several Envoys acting as one.

use nix::sys::signal::Signal;
use warmroute_sim::replica::{Hold, Reported};
use warmroute_tests::harness::*;

const CHATS: u64 = 12;

async fn join(agents: &[&Agent]) -> Gateway {
    let gateway = Gateway::join(agents, &[]).await;
    gateway.until_fresh().await;
    gateway
}

fn turn(chat_number: u64, turns: usize) -> Request {
    chat(&text(chat_number, 8_000 + 500 * turns))
}

fn held(seeds: std::ops::Range<u64>) -> impl Iterator<Item = Request> {
    seeds.map(|seed| chat(&text(seed, 2_000)).held(Hold::Decode))
}

/// Runs the first turn of every chat, and waits for the agent to have heard of them all.
async fn begin_chats(gateway: &Gateway) -> Vec<Reply> {
    let replies = gateway.ok_each((0..CHATS).map(|n| turn(n, 0))).await;
    for reply in &replies {
        gateway.admin().decision(reply.header("x-request-id")).await;
    }
    replies
}

/// Each chat's next turn must go to the replica that had its first.
async fn assert_chats_stay(gateway: &Gateway, first: &[Reply], turns: usize) {
    for (n, first) in (0..).zip(first) {
        let next = gateway.ok(turn(n, turns)).await;
        assert_eq!((next.served_by(), next.reason()), (first.served_by(), "prefix_affinity"));
    }
}

async fn until_gateways(agent: &Agent, count: usize) {
    let listed = async || agent.admin.status().await["gateways"].as_array().map(Vec::len);
    until_eq("the gateways in the status", Some(count), listed).await;
}

async fn until_filter_counts(gateway: &Gateway, requests: u64) {
    until_eq("the filter's ledger", requests, async || gateway.filter_stat("in_flight").await)
        .await;
}

/// Waits for `gateway` to know of every placement that `source` does.
async fn until_index_matches(gateway: &Gateway, source: &Gateway) {
    source.sync().await;
    let keys = source.filter_stat("index_keys").await;
    assert!(keys > 0);
    until_eq("the filter's index", keys, async || gateway.filter_stat("index_keys").await).await;
    gateway.sync().await;
}

#[tokio::test]
async fn chats_stay_put_whichever_gateway_takes_a_turn_even_one_that_joined_late() {
    let fleet = replicas::<4>();
    let agent = Agent::start(config(&fleet), &[]).await;
    let (first, second) =
        tokio::join!(async { join(&[&agent]).await }, async { join(&[&agent]).await });
    let replies = begin_chats(&first).await;
    assert!(shares(&fleet, &replies).iter().all(|share| *share > 0));
    until_index_matches(&second, &first).await;
    assert_chats_stay(&second, &replies, 1).await;

    let late = join(&[&agent]).await;
    until_index_matches(&late, &second).await;
    assert_chats_stay(&late, &replies, 2).await;
    agent.admin.until_idle().await;
}

#[tokio::test]
async fn load_through_one_gateway_steers_another_until_that_gateway_freezes() {
    let [busy, idle] = replicas();
    // Telemetry shows nothing, so only the shared ledger can tell.
    for replica in [&busy, &idle] {
        replica.report(Reported { waiting: Some(0), running: Some(0), kv_usage: Some(0.0) });
    }
    let mut settings = config([&busy]);
    settings["warmroute"]["ramp"] = "0s".into();
    let agent = Agent::start(&settings, &[]).await;
    let (doomed, survivor) =
        tokio::join!(async { join(&[&agent]).await }, async { join(&[&agent]).await });
    let _streams = doomed.open_all(held(0..16)).await;
    settings["providers"] = config([&busy, &idle])["providers"].take();
    agent.edit_config(&settings);
    until_filter_counts(&survivor, 16).await;
    until("both replicas are in use", async || survivor.ok(chat("hello")).await.is_from(&idle))
        .await;
    survivor.until_fresh().await;
    let replies = survivor.ok_each((100..108).map(|seed| chat(&text(seed, 2_000)))).await;
    assert_eq!(shares([&busy, &idle], &replies), [0, 8]);

    doomed.process.signal_family(Signal::SIGSTOP);
    survivor.ok_each((200..208).map(|seed| chat(&text(seed, 2_000)))).await;
    until_filter_counts(&survivor, 0).await;
    agent.admin.until_idle().await;
    until_gateways(&agent, 1).await;

    doomed.process.signal_family(Signal::SIGCONT);
    until_gateways(&agent, 2).await;
    agent.admin.until_in_flight(busy.addr(), 16).await;
}

#[tokio::test]
async fn a_killed_gateway_leaves_the_status_and_its_requests_expire() {
    let [only] = replicas();
    let agent = Agent::start(config([&only]), &[]).await;
    let mut gateway = join(&[&agent]).await;
    let _streams = gateway.open_all(held(0..4)).await;
    agent.admin.until_in_flight(only.addr(), 4).await;
    until_gateways(&agent, 1).await;
    gateway.process.kill();
    until_gateways(&agent, 0).await;
    agent.admin.until_idle().await;
}

#[tokio::test]
async fn a_restarted_agent_recovers_load_and_affinity_from_the_gateways() {
    let fleet = replicas::<3>();
    let mut agent = Agent::start(config(&fleet), &[]).await;
    let veteran = join(&[&agent]).await;
    let replies = begin_chats(&veteran).await;
    let stream = veteran.open(chat("still running").held(Hold::Decode)).await;
    agent.restart().await;
    agent.admin.until_in_flight(stream.reply.served_by().unwrap(), 1).await;

    let newcomer = join(&[&agent]).await;
    until_index_matches(&newcomer, &veteran).await;
    assert_chats_stay(&newcomer, &replies, 1).await;
    drop(stream);
    agent.admin.until_idle().await;
}

#[tokio::test]
async fn gateways_use_the_first_reachable_agent_and_return_to_it() {
    let fleet = replicas::<3>();
    let mut first = Agent::start(config(&fleet), &[]).await;
    let second = Agent::start(config(&fleet), &[]).await;
    let gateway = join(&[&first, &second]).await;
    until_gateways(&first, 1).await;
    until_gateways(&second, 0).await;
    let replies = begin_chats(&gateway).await;

    first.process.kill();
    until_gateways(&second, 1).await;
    gateway.sync().await;
    assert_chats_stay(&gateway, &replies, 1).await;

    first.restart().await;
    until_gateways(&first, 1).await;
    until_gateways(&second, 0).await;
    gateway.until_fresh().await;
    assert_chats_stay(&gateway, &replies, 2).await;
}

#[tokio::test]
async fn outside_traffic_is_avoided_and_another_gateways_is_not_mistaken_for_it() {
    let fleet = replicas::<3>();
    let agent = Agent::start(config(&fleet), &[]).await;
    let (first, second) =
        tokio::join!(async { join(&[&agent]).await }, async { join(&[&agent]).await });
    let client = http_client().build().unwrap();
    let mut outside = Vec::new();
    for request in held(1_000..1_060) {
        outside.push(request.open(&client, &fleet[0].url()).await.unwrap());
    }
    agent.admin.until_field(fleet[0].addr(), "/active_requests", 60).await;
    tokio::join!(first.sync(), second.sync());

    let (mut burst, more) =
        tokio::join!(first.open_all(held(0..16)), second.open_all(held(16..32)));
    burst.extend(more);
    let shares = shares(&fleet, &Vec::from_iter(burst.iter().map(|stream| stream.reply.clone())));
    // Prefill queues grow during a burst, until even the busy replica is the quicker choice.
    assert!(shares[1..].iter().all(|share| (shares[0] + 1..=20).contains(share)), "{shares:?}");

    // The first gateway's requests show both in telemetry and in the ledger, and count once.
    agent.admin.until_field(fleet[1].addr(), "/active_requests", shares[1]).await;
    until_filter_counts(&second, 32).await;
    until("each request counts once", async || {
        let reply = second.ok(chat("hello")).await;
        let record = agent.admin.decision(reply.header("x-request-id")).await;
        let counted = |at: usize| {
            record["decision"]["candidates"][at]["inputs"]["requests"].as_f64().unwrap()
        };
        (0..3).map(counted).sum::<f64>().round() == 60.0 + 32.0
    })
    .await;
}
