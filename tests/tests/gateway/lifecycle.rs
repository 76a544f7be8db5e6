//! Starting, stopping and crashing.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use warmroute_sim::replica::{Hold, Replica};
use warmroute_tests::harness::*;

use crate::support::*;

fn up(backend: &Replica, listen: &str) -> Command {
    let mut command = warmroute_command();
    command.args(["up", "--backend", &backend.url(), "--listen", listen]);
    command
}

fn is_running(pid: Pid) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[tokio::test]
async fn several_gateways_run_on_one_host_and_route_their_first_request() {
    let [a] = replicas();
    let (mut v4, mut v6) = (up(&a, "127.0.0.1:0"), up(&a, "[::1]:0"));
    let gateways = tokio::join!(Process::start(&mut v4), Process::start(&mut v6));
    let client = http_client().build().unwrap();
    for gateway in [&gateways.0, &gateways.1] {
        let url = gateway.url("listen").unwrap();
        let reply = chat("hello").open(&client, &url).await.unwrap().finish().await;
        assert_eq!((reply.status, reply.freshness()), (200, "fresh"), "{reply:?}");
        let stdout = gateway.stdout();
        let names = Vec::from_iter(stdout.lines().filter_map(|line| line.split(':').next()));
        assert_eq!(names, ["listen", "agent", "admin", "envoy-admin", "ready"]);
        assert!(!gateway.log().contains("envoy:"), "{}", gateway.log());
    }
}

#[tokio::test]
async fn a_busy_port_says_what_to_do_even_when_its_holder_would_share_it() {
    let [a] = replicas();
    let holder = tokio::net::TcpSocket::new_v4().unwrap();
    holder.set_reuseaddr(true).unwrap();
    holder.set_reuseport(true).unwrap();
    holder.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let holder = holder.listen(1).unwrap();
    let address = holder.local_addr().unwrap().to_string();
    let error = failure(&mut up(&a, &address));
    assert!(error.contains(&address) && error.contains("another with --listen"), "{error}");
}

#[tokio::test]
async fn a_missing_or_old_envoy_says_what_to_do() {
    let [a] = replicas();
    let folder = Folder::default();
    folder.write("envoy", "a file of that name, which is no program");
    let error = failure(up(&a, "127.0.0.1:0").env_remove("ENVOY_BIN").env("PATH", folder.path("")));
    assert!(error.contains("cannot find Envoy") && error.contains("make envoy"), "{error}");

    let error = failure(up(&a, "127.0.0.1:0").env("ENVOY_BIN", folder.path("absent")));
    assert!(error.contains(&folder.path("absent")) && error.contains("ENVOY_BIN"), "{error}");

    let old =
        folder.write("envoy", "#!/bin/sh\necho 'envoy  version: 0a1b/1.31.2/Clean/RELEASE'\n");
    fs::set_permissions(&old, fs::Permissions::from_mode(0o755)).unwrap();
    let error = failure(up(&a, "127.0.0.1:0").env("ENVOY_BIN", old));
    assert!(error.contains("is Envoy 1.31.2; warmroute needs 1.36"), "{error}");
}

#[tokio::test]
async fn a_filter_that_envoy_refuses_stops_the_start() {
    let [a] = replicas();
    let folder = Folder::default();
    let filter = folder.write("filter.wasm", inert_module(false));
    let error = failure(up(&a, "127.0.0.1:0").args(["--filter", &filter]));
    assert!(error.contains("Envoy refused the filter"), "{error}");
}

#[tokio::test]
async fn a_low_limit_on_open_files_is_warned_of() {
    let [a] = replicas();
    let up = up(&a, "127.0.0.1:0");
    let mut limited = Command::new("prlimit");
    limited.arg("--nofile=1024").arg(up.get_program()).args(up.get_args());
    Process::start(&mut limited).await.until_logged("Envoy may open only 1024 files").await;
}

#[tokio::test]
async fn with_a_drain_delay_readiness_fails_while_requests_are_still_served() {
    let [a] = replicas();
    let mut gateway = Gateway::up_with(config([&a]), &["--drain-delay", "1h"]).await;
    assert_eq!(gateway.get("/readyz").await.status, 200);
    gateway.process.signal(Signal::SIGTERM);
    until("it is not ready", async || gateway.get("/readyz").await.status == 503).await;
    assert_eq!(gateway.get("/readyz").await.json()["error"]["code"], "draining");
    assert_eq!(gateway.get("/healthz").await.status, 200);
    gateway.ok_each(vec![chat("hello"); 4]).await;
    gateway.process.signal(Signal::SIGTERM);
    assert!(gateway.process.exit().await.success());
}

#[tokio::test]
async fn a_signal_closes_the_port_lets_streams_finish_and_leaves_nothing_behind() {
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let [a] = replicas();
        let mut gateway = Gateway::up(config([&a])).await;
        let (envoy, files) = (envoy_pid(&gateway), generated_folder(&gateway));
        let stream = gateway.open(chat("hello").held(Hold::Decode)).await;

        gateway.process.signal(signal);
        until("the port closes", async || TcpStream::connect(gateway.addr()).is_err()).await;
        gateway.process.until_logged("waiting for requests to finish").await;
        a.release();

        assert!(stream.finish().await.body.ends_with("data: [DONE]\n\n"));
        assert!(gateway.process.exit().await.success());
        assert!(!is_running(envoy) && !Path::new(&files).exists());
        assert!(!gateway.process.log().contains("envoy:"), "{}", gateway.process.log());
    }
}

#[tokio::test]
async fn a_drain_ends_at_its_limit_or_at_a_second_signal() {
    for (limit, signals) in [("200ms", 1), ("1h", 2)] {
        let [a] = replicas();
        let mut gateway = Gateway::up_with(config([&a]), &["--drain-timeout", limit]).await;
        let envoy = envoy_pid(&gateway);
        let stream = gateway.open(chat("hello").held(Hold::Decode)).await;
        for _ in 0..signals {
            gateway.process.signal(Signal::SIGTERM);
            gateway.process.until_logged("draining").await;
        }
        assert!(gateway.process.exit().await.success());
        assert!(stream.try_finish().await.is_err());
        assert!(!is_running(envoy));
    }
}

#[tokio::test]
async fn envoy_does_not_outlive_a_killed_gateway() {
    let gateway = Gateway::up_with(config(&replicas::<1>()), &[]).await;
    let envoy = envoy_pid(&gateway);
    gateway.process.signal(Signal::SIGKILL);
    until("Envoy is gone", async || !is_running(envoy)).await;
}

#[tokio::test]
async fn a_dead_envoy_comes_back_on_the_same_port_with_its_affinity() {
    let fleet = replicas::<3>();
    let gateway = Gateway::up(config(&fleet)).await;
    let request = chat(&text(1, 8_000)).header("x-request-id", "before");
    let first = gateway.ok(request.clone()).await;
    gateway.admin().decision("before").await;

    kill(envoy_pid(&gateway), Signal::SIGKILL).unwrap();
    gateway.process.until_logged("Envoy serves again").await;
    gateway.sync().await;
    until("the index is back", async || gateway.filter_stat("index_keys").await > 0).await;

    let again = gateway.ok(request).await;
    assert_eq!((again.served_by(), again.reason()), (first.served_by(), "prefix_affinity"));
}

#[tokio::test]
async fn a_joined_gateway_serves_before_with_and_after_its_agent() {
    let [listed, discovered] = replicas();
    let mut agent = Agent::start(config([&discovered]), &[]).await;
    agent.process.kill();
    let gateway =
        Gateway::up_with(config([&listed]), &["--agent", &agent.addr().to_string()]).await;
    let reply = gateway.ok(chat("hello")).await;
    assert!(reply.is_from(&listed) && reply.reason() == "missing_telemetry", "{reply:?}");

    agent.restart().await;
    until("the agent's replica serves", async || {
        let reply = gateway.ok(chat("hello")).await;
        reply.is_from(&discovered) && reply.freshness() == "fresh"
    })
    .await;

    agent.process.kill();
    until("the filter fails open", async || {
        let reply = gateway.ok(chat("hello")).await;
        assert!(reply.is_from(&discovered), "{reply:?}");
        reply.reason() == "stale_telemetry"
    })
    .await;
}

#[tokio::test]
async fn a_gateway_with_no_config_is_ready_once_its_agent_has_answered() {
    let [a] = replicas();
    let mut agent = Agent::start(config([&a]), &[]).await;
    agent.process.kill();
    let gateway = Gateway::join(&[&agent], &[]).await;
    assert_eq!(gateway.get("/healthz").await.status, 200);
    assert_eq!(gateway.get("/readyz").await.status, 503);
    let refusal = gateway.send(chat("hello")).await;
    assert_eq!(refusal.status, 503, "{refusal:?}");
    assert!(refusal.json()["error"]["message"].is_string());

    agent.restart().await;
    until("it is ready", async || gateway.get("/readyz").await.status == 200).await;
    assert!(gateway.ok(chat("hello")).await.is_from(&a));
}

#[tokio::test]
async fn a_probe_can_ask_whether_any_replica_serves() {
    let [a, b] = replicas();
    let mut config = config([&a, &b]);
    config["warmroute"]["gateway"]["api_keys"] = json!(["key"]);
    let gateway = Gateway::up(config).await;
    let serving = async || gateway.get("/readyz/serving").await.status;
    assert_eq!(serving().await, 200);

    a.kill();
    b.kill();
    until_eq("the probe's status", 503, serving).await;
    assert_eq!(gateway.get("/readyz").await.status, 200);
    b.restart().unwrap();
    until_eq("the probe's status", 200, serving).await;
}

#[tokio::test]
async fn a_gateway_whose_pools_are_empty_is_not_ready() {
    let [a] = replicas();
    let mut agent = Agent::start(config([&a]), &[]).await;
    agent.process.kill();
    // A joined gateway leaves discovery to its agent, so no API is called.
    let model = json!({"name": MODEL, "backend_refs": [{"discovery": {"service": "llm"}}]});
    let flags = ["--agent", &agent.addr().to_string()];
    let gateway = Gateway::up_with(json!({"providers": {"models": [model]}}), &flags).await;
    assert_eq!(gateway.get("/readyz").await.status, 503);

    agent.restart().await;
    until("it is ready", async || gateway.get("/readyz").await.status == 200).await;
    assert!(gateway.ok(chat("hello")).await.is_from(&a));
}
