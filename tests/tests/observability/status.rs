//! `warmroute status` and the metrics.

use std::fs;

use sha2::{Digest, Sha256};
use warmroute_sim::replica::{Hold, Telemetry};
use warmroute_tests::harness::*;

use crate::{Ran, assert_contains, warmroute};

#[tokio::test]
async fn status_names_each_fault_once_with_its_fix() {
    let [well, garbled, dead] = replicas();
    let mut settings = config([&well, &garbled, &dead]);
    settings["warmroute"]["ttl"] = "2s".into();
    let agent = Agent::start(settings, &[]).await;
    agent.admin.until_fresh().await;
    garbled.set_telemetry(Telemetry::Fixed("<html>Sign in</html>".into()));
    dead.kill();
    agent.admin.until_field(garbled.addr(), "/freshness", "stale").await;
    agent.admin.until_field(dead.addr(), "/health", "unhealthy").await;

    let text = warmroute(&["status", "--admin", agent.admin.url()]).ok();
    let row = |addr: String| text.lines().find(|line| line.contains(&addr)).unwrap();
    assert_contains(row(garbled.addr().to_string()), &["vllm", " healthy", "stale"]);
    assert_contains(
        &text,
        &["HTML page", "`metrics_url`", "refused", "start the engine", "No gateway"],
    );
    assert_eq!(agent.process.log().matches("HTML page").count(), 1);
}

#[tokio::test]
async fn status_shows_the_running_module_and_a_cordoned_replica_emptying() {
    let [replica] = replicas();
    let mut settings = config([&replica]);
    let agent = Agent::start(&settings, &[]).await;
    let folder = Folder::default();
    let file = folder.write("config.yaml", settings.to_string());
    warmroute(&["envoy-config", "--config", &file, "--out", &folder.path("out")]).ok();
    let mut files = fs::read_dir(folder.path("out")).unwrap().map(|entry| entry.unwrap().path());
    let module = files.find(|path| path.extension().is_some_and(|kind| kind == "wasm")).unwrap();
    let digest = Sha256::digest(fs::read(module).unwrap());
    let digest: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();

    let gateway = Gateway::join(&[&agent], &[]).await;
    gateway.until_fresh().await;
    let stream = gateway.open(chat("hi").held(Hold::Decode)).await;
    agent.admin.until_in_flight(replica.addr(), 1).await;
    settings["warmroute"]["cordon"] = [replica.addr().to_string()].into();
    agent.edit_config(&settings);
    agent.admin.until_field(replica.addr(), "/cordoned", true).await;
    let status = || warmroute(&["status", "--admin", agent.admin.url()]).ok();
    assert_contains(&status(), &["cordoned, draining", &digest, env!("CARGO_PKG_VERSION")]);
    replica.release();
    stream.finish().await;
    until("it is empty", async || status().contains("cordoned, empty")).await;
}

#[tokio::test]
async fn status_takes_the_token_from_the_config_or_the_environment_and_can_watch() {
    let replicas = replicas::<1>();
    let mut settings = config(&replicas);
    settings["warmroute"]["agent"]["token"] = "a-long-enough-secret".into();
    let folder = Folder::default();
    let file = folder.write("config.yaml", settings.to_string());
    let any = "127.0.0.1:0";
    let flags = ["agent", "--config", &file, "--listen", any, "--admin", any];
    let agent = Process::start(warmroute_command().args(flags)).await;
    let status = ["status", "--json", "--admin", &agent.addr("admin").to_string()];

    warmroute(&status).fails_with("WARMROUTE_TOKEN");
    let from_config = Ran::of(warmroute_command().args(status).args(["--config", &file]));
    assert_eq!(from_config.json()["pools"][0]["model"], MODEL);
    let mut watch = warmroute_command();
    let watch = Process::spawn(
        watch.args(status).arg("--watch").env("WARMROUTE_TOKEN", "a-long-enough-secret"),
    );
    until("it prints again", async || {
        watch.stdout().lines().filter(|l| l.contains(MODEL)).count() > 1
    })
    .await;
}

#[tokio::test]
async fn reuse_totals_match_the_replies_and_clients_cannot_add_labels() {
    let replicas = replicas::<2>();
    let gateway = Gateway::up(config(&replicas)).await;
    let prompt = text(1, 8_000);
    let (mut cached, mut prompt_tokens) = (0, 0);
    for id in ["cold", "warm"] {
        let reply = gateway.ok(chat(&prompt).header("x-request-id", id)).await;
        cached += reply.cached_tokens().unwrap();
        prompt_tokens += reply.json()["usage"]["prompt_tokens"].as_u64().unwrap();
        gateway.admin().decision(id).await;
    }
    gateway.send(chat("hi").with("model", "made-up").header("x-request-id", "stray")).await;
    gateway.admin().decision("stray").await;

    let metrics = gateway.admin().get("/metrics").await.body;
    let value = |series: &str| -> u64 {
        let line =
            metrics.lines().find_map(|line| line.strip_prefix(&format!("warmroute_{series} ")));
        line.unwrap_or_else(|| panic!("no {series} in {metrics}")).parse().unwrap()
    };
    assert_eq!(value("observed_cached_tokens_total"), cached);
    assert_eq!(value("observed_prompt_tokens_total"), prompt_tokens);
    let predicted = value("predicted_cached_tokens_total");
    assert!(predicted > cached / 2 && predicted < value("predicted_prompt_tokens_total"));
    assert_eq!(value(r#"decisions_total{model="simulated",reason="prefix_affinity"}"#), 1);
    assert!(!metrics.contains("made-up") && !metrics.contains("stray"));
}
