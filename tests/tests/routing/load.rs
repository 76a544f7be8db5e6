//! Load is spread, and each kind of it changes the pick.

use warmroute_sim::replica::{Hold, Kind, Replica, Reported, Telemetry};
use warmroute_tests::harness::*;

use crate::support::*;

#[tokio::test]
async fn a_burst_does_not_herd_on_the_shortest_reported_queue() {
    let fleet: [Replica; 4] = replicas();
    for (replica, waiting) in fleet.iter().zip([0, 1, 1, 1]) {
        replica.report(Reported { waiting: Some(waiting), ..Reported::default() });
        replica.set_telemetry(Telemetry::Frozen);
    }
    let gateway = Gateway::up_with(placing_at_once(config(&fleet)), &["--workers", "4"]).await;
    gateway.until_fresh().await;

    let burst = gateway.open_all(uniques(64).map(|request| request.held(Hold::Prefill))).await;

    let replies = heads(&burst);
    assert!(replies.iter().all(|reply| reply.reason() == "least_load"), "{replies:?}");
    let shares = shares(&fleet, &replies);
    assert!(shares.iter().all(|share| *share <= 20), "{shares:?}");
    let workers = gateway.stats("worker_.*downstream_cx_total").await;
    assert_eq!(workers.iter().filter(|(_, connections)| *connections > 0).count(), 4);
}

/// Shows that `figures` alone turn traffic away, from whichever replica reports them.
async fn assert_avoided(figures: Reported, field: &str, value: serde_json::Value) {
    let fleet: [Replica; 2] = replicas();
    let gateway = Gateway::up(config(&fleet)).await;
    for (strained, other) in [(&fleet[0], &fleet[1]), (&fleet[1], &fleet[0])] {
        other.report(Reported::default());
        strained.report(figures);
        gateway.admin().until_field(strained.addr(), field, value.clone()).await;
        until("the other reports no load", async || {
            gateway.admin().replica(other.addr()).await.pointer(field) != Some(&value)
        })
        .await;
        gateway.sync().await;
        let replies = gateway.ok_each(uniques(12)).await;
        assert_eq!(shares([strained, other], &replies), [0, 12]);
    }
}

#[tokio::test]
async fn a_reported_queue_changes_the_pick() {
    let figures = Reported { waiting: Some(30), ..Reported::default() };
    assert_avoided(figures, "/queue_depth", 30.into()).await;
}

#[tokio::test]
async fn reported_kv_pressure_changes_the_pick() {
    let figures = Reported { kv_usage: Some(0.98), ..Reported::default() };
    assert_avoided(figures, "/kv_usage", 0.98.into()).await;
}

#[tokio::test]
async fn traffic_that_bypasses_the_gateway_is_seen_and_causes_no_herd() {
    let fleet: [Replica; 3] = replicas();
    let gateway = Gateway::up(config(&fleet)).await;
    let client = http_client().build().unwrap();
    let mut outside = Vec::new();
    for request in held(40) {
        outside.push(request.open(&client, &fleet[0].url()).await.unwrap());
    }
    gateway.admin().until_field(fleet[0].addr(), "/active_requests", 40).await;
    gateway.sync().await;

    let streams = open_in_turn(&gateway, held(20)).await;

    let shares = shares(&fleet, &heads(&streams));
    assert!(shares[0] == 0 && shares[1].abs_diff(shares[2]) <= 4, "{shares:?}");
}

#[tokio::test]
async fn an_idle_replica_stays_fresh_for_longer_than_the_ttl() {
    let [a] = replicas();
    let gateway = Gateway::up(config([&a])).await;

    // At 4 scrapes a second, these unchanged ones span more than the 5 s TTL.
    let scrapes = a.hits("/metrics") + 26;
    until("it has been scraped while idle", async || a.hits("/metrics") >= scrapes).await;

    for reply in gateway.ok_each(uniques(2)).await {
        assert_eq!((reply.freshness(), reply.reason()), ("fresh", "least_load"));
        assert!(reply.header("x-warmroute-telemetry-age-ms").parse::<u64>().unwrap() <= 5_000);
    }
}

#[tokio::test]
async fn a_hot_prompt_spreads_before_its_replica_would_queue() {
    const BATCH: u32 = 16;
    let fleet = [(); 4].map(|()| quick(Kind::Vllm, |spec| spec.costs.max_running = BATCH));
    let gateway = Gateway::up(config(&fleet)).await;
    let document = message("system", &new_text(32_000));
    let question = || Request::chat([document.clone(), message("user", &new_text(200))].into());
    let home = gateway.ok(question()).await.served_by();

    let streams = open_in_turn(&gateway, (0..40).map(|_| question().held(Hold::Decode))).await;

    assert_eq!(streams[0].reply.served_by(), home);
    let shares = shares(&fleet, &heads(&streams));
    assert!(shares.iter().all(|share| *share <= BATCH as usize), "{shares:?}");
}

#[tokio::test]
async fn a_new_replica_gets_work_but_not_a_whole_burst() {
    let fleet: [Replica; 4] = replicas();
    let gateway = Gateway::up(placing_at_once(config(&fleet[..3]))).await;
    let system = message("system", &new_text(8_000));
    let ask = || Request::chat([system.clone(), message("user", &new_text(1_000))].into());
    let busy = open_in_turn(&gateway, (0..24).map(|_| ask().held(Hold::Decode))).await;
    assert!(shares(&fleet[..3], &heads(&busy)).iter().all(|share| *share > 0));

    gateway.edit_config(placing_at_once(config(&fleet)));
    gateway.admin().until_field(fleet[3].addr(), "/freshness", "fresh").await;
    // The filter may hear of it before Envoy does, and Envoy would then not follow the picks.
    until("Envoy has the new replica", async || {
        gateway.stats("membership_total").await.iter().any(|(_, replicas)| *replicas == 4)
    })
    .await;
    gateway.sync().await;
    let next = open_in_turn(&gateway, (0..8).map(|_| ask().held(Hold::Decode))).await;
    assert!(shares([&fleet[3]], &heads(&next))[0] > 0);
    let burst = gateway.open_all((0..40).map(|_| ask().held(Hold::Prefill))).await;

    let shares = shares(&fleet, &heads(&burst));
    assert!((1..=20).contains(&shares[3]), "{shares:?}");
    assert_eq!(gateway.admin().replica(fleet[3].addr()).await["ejected"], false);
}

#[tokio::test]
async fn a_replica_that_restarts_is_not_kept_idle_by_the_work_that_it_had() {
    let fleet: [Replica; 3] = replicas();
    let gateway = Gateway::up(config(&fleet)).await;
    gateway.ok_each((0..30).map(|_| chat(&new_text(8_000)))).await;

    restart(&gateway, &fleet[0]).await;

    assert!(shares(&fleet, &gateway.ok_each(uniques(6)).await)[0] > 0);
}

#[tokio::test]
async fn weights_set_each_replicas_share() {
    let fleet: [Replica; 3] = replicas();
    let mut config = config(&fleet);
    for (index, weight) in [3, 1, 0].into_iter().enumerate() {
        backend(&mut config, index)["weight"] = weight.into();
    }
    let gateway = Gateway::up(placing_at_once(config)).await;

    let in_turn = shares(&fleet, &gateway.ok_each(uniques(80)).await);
    let burst = gateway.open_all(uniques(80).map(|request| request.held(Hold::Prefill))).await;

    for shares in [in_turn, shares(&fleet, &heads(&burst))] {
        assert!((52..=68).contains(&shares[0]) && shares[2] == 0, "{shares:?}");
    }
}
