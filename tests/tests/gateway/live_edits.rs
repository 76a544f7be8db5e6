//! Edits to the config reach a running Envoy.

use std::process::Command;

use nix::sys::signal::{Signal, kill};
use serde_json::json;
use warmroute_sim::replica::Hold;
use warmroute_tests::harness::*;

use crate::support::*;

#[tokio::test]
async fn replacing_the_only_replica_fails_no_request_and_cuts_no_stream() {
    let [old, new] = replicas();
    let gateway = Gateway::up(config([&old])).await;
    let envoy = envoy_pid(&gateway);
    let stream = gateway.open(chat("hello").held(Hold::Decode)).await;
    under_load(&gateway, async {
        gateway.edit_config(config([&new]));
        until("the new replica serves", async || new.served() > 10).await;
    })
    .await;
    old.release();
    assert!(stream.finish().await.body.ends_with("data: [DONE]\n\n"));
    assert_eq!(envoy_pid(&gateway), envoy);
}

#[tokio::test]
async fn models_come_and_go_while_the_others_serve() {
    let (stays, visits) = (serving(MODEL), serving("org/visitor.1"));
    let gateway = Gateway::up(config([&stays])).await;
    let files = file_names(&generated_folder(&gateway));
    let visit = async || gateway.send(chat("hello").with("model", "org/visitor.1")).await;
    under_load(&gateway, async {
        gateway.edit_config(config([&visits, &stays]));
        until("the new model serves", async || visit().await.is_from(&visits)).await;
        gateway.edit_config(config([&stays]));
        until_eq("the files", files, async || file_names(&generated_folder(&gateway))).await;
    })
    .await;
    assert!(!visit().await.is_from(&visits));
}

#[tokio::test]
async fn edits_of_replicas_models_and_settings_start_no_new_vm() {
    let ([a, b], other) = (replicas(), serving("other"));
    let gateway = Gateway::up(config([&a])).await;
    let filters_read = async || {
        gateway.stat("extension_config_discovery.http_filter.warmroute.update_success").await
    };
    let at_first = filters_read().await;
    let mut edited = config([&b, &other]);
    edited["warmroute"] = json!({"ramp": "1s", "response_headers": false});
    gateway.edit_config(&edited);
    until("the edit applies", async || {
        let reply = gateway.send(chat("hello").with("model", "other")).await;
        reply.is_from(&other) && reply.reason().is_empty()
    })
    .await;
    // Envoy is told of edits in order, so this one shows that the first is wholly done.
    edited["warmroute"]["gateway"]["api_keys"] = json!(["key"]);
    gateway.edit_config(&edited);
    until("a key is needed", async || gateway.get("/v1/models").await.status == 401).await;
    assert!(at_first > 0 && filters_read().await == at_first);
    assert!(!gateway.process.log().contains("disconnected"), "{}", gateway.process.log());
}

#[tokio::test]
async fn an_edit_that_reloads_the_filter_is_not_logged_as_a_disconnection() {
    let [a] = replicas();
    let gateway = Gateway::up(config([&a])).await;
    let mut edited = config([&a]);
    edited["warmroute"]["gateway"]["extra_paths"] = json!(["/custom"]);
    gateway.edit_config(edited);
    gateway.process.until_logged("gateway opened a new stream").await;
    // Only the death of this Envoy is one, and it is logged after anything of the reload.
    kill(envoy_pid(&gateway), Signal::SIGKILL).unwrap();
    gateway.process.until_logged("gateway disconnected").await;
    let log = gateway.process.log();
    assert!(log.find("Envoy exited") < log.find("gateway disconnected"), "{log}");
}

#[tokio::test]
async fn an_envoy_that_restarts_without_its_agent_serves_the_last_fleet() {
    let (first, added) = (serving(MODEL), serving("added"));
    let mut agent = Agent::start(config([&first]), &[]).await;
    let gateway = Gateway::join(&[&agent], &[]).await;
    gateway.until_fresh().await;
    let serves = async || gateway.send(chat("hello").with("model", "added")).await.is_from(&added);
    agent.edit_config(config([&first, &added]));
    until("the added model serves", serves).await;

    agent.process.kill();
    kill(envoy_pid(&gateway), Signal::SIGKILL).unwrap();
    gateway.process.until_logged("Envoy serves again").await;
    assert!(serves().await);
}

#[tokio::test]
async fn an_edit_that_envoy_had_no_descriptor_to_read_is_offered_until_it_has() {
    let [old, new] = replicas();
    let gateway = Gateway::up(config([&old])).await;
    let limit_files = |soft: &str| {
        let flags = [format!("--pid={}", envoy_pid(&gateway)), format!("--nofile={soft}:")];
        assert!(Command::new("prlimit").args(flags).status().unwrap().success());
    };
    limit_files("3");
    gateway.edit_config(config([&new]));
    gateway.process.until_logged("will be offered until Envoy takes it").await;
    let is_listed = async || {
        gateway.admin().status().await["problems"]
            .to_string()
            .contains("not yet taken the latest edit")
    };
    until("status says so", is_listed).await;
    limit_files("1024");
    gateway.process.until_logged("Envoy has taken the change").await;
    until("status no longer says so", async || !is_listed().await).await;
    old.kill();
    assert!(gateway.ok(chat("hello")).await.is_from(&new));
    assert!(!gateway.process.log().contains("Envoy exited"), "{}", gateway.process.log());
}

#[tokio::test]
async fn a_bad_edit_is_reported_and_the_next_good_one_applies() {
    let [a, b] = replicas();
    let gateway = Gateway::up(config([&a])).await;
    gateway.edit_config("providers: [");
    gateway.process.until_logged("the last good config stays").await;
    assert!(gateway.ok(chat("hello")).await.is_from(&a));
    gateway.edit_config(config([&b]));
    until("the edit applies", async || gateway.ok(chat("hello")).await.is_from(&b)).await;
}

#[tokio::test]
async fn an_edit_that_breaks_a_models_last_ref_is_refused() {
    let (kept, other) = (serving(MODEL), serving("other"));
    let good = config([&kept, &other]);
    let gateway = Gateway::up(&good).await;
    let problems = async || gateway.admin().status().await["problems"].to_string();
    let mut broken = good.clone();
    broken["providers"]["models"][0]["backend_refs"][0]["endpoint"] = "127.0.0.1:80000".into();
    gateway.edit_config(broken);
    until("it is a problem", async || problems().await.contains("no usable ref")).await;
    assert!(gateway.ok(chat("hello")).await.is_from(&kept));

    gateway.edit_config(good);
    until("the problem ends", async || !problems().await.contains("no usable ref")).await;
}

#[tokio::test]
async fn a_config_that_envoy_refuses_is_reported_and_not_met_again_by_a_restart() {
    let [a] = replicas();
    let folder = Folder::default();
    let mut config = config([&a]);
    let gateway = Gateway::up(&config).await;
    let authority = Authority::new("ca");
    let mut mismatched = authority.issue_files("localhost", &folder);
    mismatched["key_file"] = folder.write("other.key", authority.issue("other").key_pem).into();
    config["warmroute"]["gateway"]["tls"] = mismatched;
    gateway.edit_config(config);
    gateway.process.until_logged("Envoy refused the config").await;
    gateway.ok(chat("hello")).await;

    kill(envoy_pid(&gateway), Signal::SIGKILL).unwrap();
    gateway.process.until_logged("Envoy serves again").await;
    gateway.ok(chat("hello")).await;
}

#[tokio::test]
async fn running_envoy_config_again_writes_only_what_changed_and_envoy_follows() {
    let [a, b] = replicas();
    let agent = Agent::start(config([&a]), &[]).await;
    let gateway = Gateway::bare(config([&a]), &agent, &[]).await;
    let printed = || String::from_utf8(gateway.generate_again().stdout).unwrap();
    assert!(printed().contains("is up to date"));

    agent.edit_config(config([&b]));
    gateway.edit_config(config([&b]));
    let report = printed();
    assert!(
        report.contains("endpoints-pool_simulated") && !report.contains("listeners"),
        "{report}"
    );
    until("the new replica serves", async || gateway.ok(chat("hello")).await.is_from(&b)).await;
}

#[tokio::test]
async fn a_model_that_envoy_has_no_route_for_never_reaches_another_models_replicas() {
    let (known, other) = (serving(MODEL), serving("other"));
    let agent = Agent::start(config([&known, &other]), &[]).await;
    let gateway = Gateway::bare(config([&known]), &agent, &[]).await;
    gateway.until_fresh().await;
    assert_eq!(gateway.send(chat("hello").with("model", "other")).await.status, 503);
    assert_eq!(known.served(), 0);
    assert!(gateway.ok(chat("hello")).await.is_from(&known));
}
