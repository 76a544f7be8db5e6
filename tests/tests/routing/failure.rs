//! Replicas, their metrics and the agent fail; requests do not.

use std::cell::Cell;
use std::process::Command;

use futures::StreamExt;
use nix::sys::signal::Signal;
use serde_json::json;
use warmroute_sim::replica::{Replica, Telemetry};
use warmroute_tests::harness::*;

use crate::support::*;

#[tokio::test]
async fn no_request_fails_while_metrics_stall_and_the_agent_dies_and_both_return() {
    let fleet: [Replica; 3] = replicas();
    let mut agent = Agent::start(config(&fleet), &[]).await;
    let gateway = Gateway::join(&[&agent], &[]).await;
    gateway.until_fresh().await;

    fleet.iter().for_each(|replica| replica.set_telemetry(Telemetry::Stalled));
    assert_eq!(until_reason(&gateway, "stale_telemetry").await.freshness(), "stale");

    agent.process.kill();
    until_eq("agent_connected", 0, async || gateway.filter_stat("agent_connected").await).await;
    let replies = gateway.ok_each(uniques(30)).await;
    assert!(replies.iter().all(|reply| reply.reason() == "stale_telemetry"));
    assert!(shares(&fleet, &replies).iter().all(|share| *share > 0));
    let counted = async || gateway.filter_stat("decisions.stale_telemetry").await >= 32;
    until("the fallbacks are counted", counted).await;

    fleet.iter().for_each(|replica| replica.set_telemetry(Telemetry::Live));
    agent.restart().await;
    assert_eq!(until_reason(&gateway, "least_load").await.freshness(), "fresh");
    agent.admin.until_idle().await;
}

#[tokio::test]
async fn envoy_starts_and_serves_while_the_agent_is_down() {
    let fleet: [Replica; 2] = replicas();
    let mut agent = Agent::start(config(&fleet), &[]).await;
    agent.process.kill();

    let gateway = Gateway::bare(config(&fleet), &agent, &[]).await;
    let reply = gateway.ok(unique()).await;
    assert_eq!((reply.reason(), reply.freshness()), ("missing_telemetry", "missing"));

    agent.restart().await;
    until_reason(&gateway, "least_load").await;
}

#[tokio::test]
async fn a_replica_that_fails_at_once_is_shunned_and_later_tried_again() {
    let fleet: [Replica; 4] = replicas();
    let gateway = Gateway::up(config(&fleet)).await;
    fleet[0].inject(|faults| faults.fail_with = Some(500));

    let sent = futures::stream::iter(uniques(400)).map(|request| gateway.send(request));
    let replies: Vec<Reply> = sent.buffer_unordered(4).collect().await;

    let share = fleet[0].hits("/v1/chat/completions");
    assert!((1..20).contains(&share), "it got {share} of 400");
    assert!(replies.iter().all(|reply| reply.status == 200));
    fleet[0].inject(|faults| faults.fail_with = None);
    until_used(&gateway, &fleet[0]).await;
}

async fn kill_one_halfway(at_once: usize) {
    let fleet: [Replica; 4] = replicas();
    let gateway = Gateway::up(config(&fleet)).await;
    let killed = Cell::new(false);

    let sent = futures::stream::iter(uniques(400).enumerate()).map(async |(number, request)| {
        if number == 200 {
            fleet[3].kill();
            killed.set(true);
        }
        (killed.get(), gateway.send(request).await)
    });
    let outcomes: Vec<(bool, Reply)> = sent.buffer_unordered(at_once).collect().await;

    let half =
        |after| Vec::from_iter(outcomes.iter().filter(|o| o.0 == after).map(|o| o.1.clone()));
    let failed = Vec::from_iter(half(true).into_iter().filter(|reply| reply.status != 200));
    assert!(failed.is_empty(), "{failed:?}");
    let (before, after) = (shares(&fleet[..3], &half(false)), shares(&fleet[..3], &half(true)));
    assert!(before.iter().all(|share| (25..=85).contains(share)), "{before:?}");
    assert!(after.iter().all(|share| (40..=95).contains(share)), "{after:?}");
    gateway.admin().until_idle().await;
}

#[tokio::test]
async fn requests_one_at_a_time_spread_evenly_and_outlive_a_replica() {
    kill_one_halfway(1).await;
}

#[tokio::test]
async fn requests_64_at_a_time_spread_evenly_and_outlive_a_replica() {
    kill_one_halfway(64).await;
}

#[tokio::test]
async fn when_every_replica_says_it_is_unhealthy_envoy_still_tries_them() {
    let fleet = [(); 2].map(|()| quick(warmroute_sim::replica::Kind::Plain, |_| ()));
    let gateway = Gateway::up(config(&fleet)).await;

    fleet[0].inject(|faults| faults.unhealthy = true);
    gateway.admin().until_field(fleet[0].addr(), "/health", "unhealthy").await;
    gateway.sync().await;
    assert_eq!(shares(&fleet, &gateway.ok_each(uniques(10)).await), [0, 10]);

    fleet[1].inject(|faults| faults.unhealthy = true);
    until_reason(&gateway, "all_unhealthy").await;
}

#[tokio::test]
async fn a_frozen_process_delays_only_its_own_requests_and_then_gets_none() {
    let mut command = Command::new(built("simulated-replica"));
    let process = Process::start(command.args(["--speedup", "1000"])).await;
    let frozen = process.addr("replica");
    let others: [Replica; 2] = replicas();
    let mut config = config(&others);
    let refs = config["providers"]["models"][0]["backend_refs"].as_array_mut().unwrap();
    refs.push(json!({"endpoint": frozen}));
    let gateway = Gateway::up(config).await;
    let admin = gateway.admin();

    process.signal(Signal::SIGSTOP);
    let early = Vec::from_iter(uniques(12).map(|request| {
        let (client, url) = (gateway.client().clone(), gateway.url().to_owned());
        tokio::spawn(async move { request.open(&client, &url).await.unwrap().finish().await })
    }));
    until("all but the frozen replica's requests have finished", async || {
        let stuck = early.iter().filter(|request| !request.is_finished()).count() as u64;
        (1..12).contains(&stuck) && admin.in_flight(frozen).await == stuck
    })
    .await;

    admin.until_field(frozen, "/health", "unhealthy").await;
    gateway.sync().await;
    let later = heads(&gateway.open_all(held(40)).await);
    assert_eq!(shares(&others, &later).iter().sum::<usize>(), 40);
    assert!(later.iter().all(|reply| reply.freshness() == "fresh"));

    process.signal(Signal::SIGCONT);
    for request in early {
        assert_eq!(request.await.unwrap().status, 200);
    }
    until("it serves again", async || gateway.ok(unique()).await.served_by() == Some(frozen)).await;
}
