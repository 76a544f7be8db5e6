//! Edits to a running config, and faults that are reported once.

use serde_json::json;
use warmroute_sim::replica::{Kind, Replica, Spec, Telemetry};
use warmroute_tests::harness::*;

fn times_logged(process: &Process, text: &str) -> usize {
    process.log().matches(text).count()
}

/// Lets time pass, as measured by the agent's own scrapes.
async fn more_scrapes(replica: &Replica, count: u64) {
    let wanted = replica.hits("/metrics") + count;
    until("the agent scrapes on", async || replica.hits("/metrics") >= wanted).await;
}

#[tokio::test]
async fn an_edit_reaches_a_joined_gateway_and_a_bad_one_is_reported_once_and_changes_nothing() {
    let [old, new] = replicas();
    let agent = Agent::start(config([&old]), &[]).await;
    let gateway = Gateway::join(&[&agent], &[]).await;
    gateway.until_fresh().await;

    let whole = config([&new]).to_string();
    for (reports, bad) in (1..).zip([&whole[..whole.len() / 2], "", "warmroute: {tll: 1s}"]) {
        agent.edit_config(bad);
        let logged = async || times_logged(&agent.process, "the last good config stays");
        until_eq("reports of the bad edit", reports, logged).await;
        more_scrapes(&old, 6).await;
        assert_eq!(logged().await, reports);
        assert!(gateway.ok(chat("hello")).await.is_from(&old));
    }
    agent.edit_config(whole);
    until("the new replica serves", async || gateway.ok(chat("hello")).await.is_from(&new)).await;
}

#[tokio::test]
async fn a_bad_scrape_and_a_wrong_model_name_are_each_reported_once_with_the_fix() {
    let [garbled] = replicas();
    let misnamed = replica(Spec { model: "other".into(), ..Spec::quick(Kind::Vllm) });
    let mut settings = config([&garbled]);
    settings["providers"]["models"][0]["backend_refs"] =
        json!([backend_ref(&garbled), backend_ref(&misnamed)]);
    let agent = Agent::start(&settings, &[]).await;
    agent.admin.until_fresh().await;
    garbled.set_telemetry(Telemetry::Fixed("<html>a login page</html>".into()));
    agent.process.until_logged("scrape failed").await;

    settings["warmroute"]["ttl"] = "6s".into();
    agent.edit_config(&settings);
    agent.process.until_logged("config reloaded").await;
    more_scrapes(&garbled, 6).await;
    assert_eq!(times_logged(&agent.process, "scrape failed"), 1);
    assert_eq!(times_logged(&agent.process, "--served-model-name"), 1);

    garbled.set_telemetry(Telemetry::Live);
    agent.process.until_logged("replica recovered").await;
}
