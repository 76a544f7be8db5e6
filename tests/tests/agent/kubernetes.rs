//! Agents that cannot use Kubernetes, behind one address as in a Service. The API is a mock.

use std::net::SocketAddr;

use axum::Json;
use http::StatusCode;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use warmroute_sim::replica::{Kind, Spec};
use warmroute_tests::harness::*;

/// Starts an API that forbids everything, and gives a kubeconfig that names it.
async fn forbidding_api(folder: &Folder) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = format!("http://{}", listener.local_addr().unwrap());
    let status = json!({
        "apiVersion": "v1", "kind": "Status", "status": "Failure",
        "reason": "Forbidden", "message": "it is forbidden", "code": 403,
    });
    let refuse = move || std::future::ready((StatusCode::FORBIDDEN, Json(status.clone())));
    let api: axum::Router = axum::Router::new().fallback(refuse);
    tokio::spawn(async move { axum::serve(listener, api).await });
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{"name": "test", "cluster": {"server": server}}],
        "users": [{"name": "test", "user": {"token": "test"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    });
    folder.write("kubeconfig", kubeconfig.to_string())
}

/// An agent that sees nothing of this machine's environment.
async fn agent_with(kubeconfig: &str, folder: &Folder, config: &Value, flags: &[&str]) -> Process {
    let config = folder.write("agent.yaml", config.to_string());
    let mut command = warmroute_command();
    command.env_clear().env("KUBECONFIG", kubeconfig);
    command.args(["agent", "--config", &config, "--listen=127.0.0.1:0", "--admin=127.0.0.1:0"]);
    Process::start(command.args(flags)).await
}

/// Relays each new connection to the current target, and leaves open ones where they are.
async fn service(first: SocketAddr) -> (String, watch::Sender<SocketAddr>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let (switch, target) = watch::channel(first);
    tokio::spawn(async move {
        while let Ok((mut caller, _)) = listener.accept().await {
            let to = *target.borrow();
            tokio::spawn(async move {
                if let Ok(mut agent) = TcpStream::connect(to).await {
                    let _ = tokio::io::copy_bidirectional(&mut caller, &mut agent).await;
                }
            });
        }
    });
    (address, switch)
}

#[tokio::test]
async fn a_gateway_that_a_standby_refuses_reconnects_and_finds_the_leader() {
    let ([a], folder) = (replicas(), Folder::default());
    let kubeconfig = forbidding_api(&folder).await;
    let standby = agent_with(&kubeconfig, &folder, &config([&a]), &["--lease=agent"]).await;
    let leader = Agent::start(config([&a]), &[]).await;
    let (address, target) = service(standby.addr("listen")).await;
    let gateway = Gateway::launch(Folder::default(), &["--agent", &address]).await;
    until("the filter has reached the standby", async || {
        gateway.stat("cluster.warmroute_agent_0.upstream_cx_rx_bytes_total").await > 0
    })
    .await;

    target.send_replace(leader.addr());
    // The replica comes through the watcher in `up`, and its telemetry through the filter's stream.
    until("it routes on telemetry", async || {
        let reply = gateway.send(chat("hello")).await;
        reply.is_from(&a) && reply.freshness() == "fresh"
    })
    .await;
}

#[tokio::test]
async fn a_refused_watch_and_lease_are_standing_problems_that_are_logged_once() {
    let folder = Folder::default();
    let model = json!({"name": MODEL, "backend_refs": [{"discovery": {"service": "llm"}}]});
    let config = json!({"providers": {"models": [model]}});
    let kubeconfig = forbidding_api(&folder).await;
    let agent = agent_with(&kubeconfig, &folder, &config, &["--lease=agent"]).await;
    let admin = Admin::new(agent.url("admin").unwrap());
    for fault in ["cannot watch Service llm", "cannot use the Lease agent"] {
        until(fault, async || admin.status().await["problems"].to_string().contains(fault)).await;
        agent.until_logged(fault).await;
        assert_eq!(agent.log().matches(fault).count(), 1);
    }
    assert!(!agent.log().contains("error with 403"), "{}", agent.log());
}

#[tokio::test]
async fn an_agent_that_cannot_list_a_ref_leaves_gateways_its_replicas_and_serves_the_rest() {
    let ([known], folder) = (replicas(), Folder::default());
    let other = replica(Spec { model: "other".into(), ..Spec::quick(Kind::Vllm) });
    let mut first = Agent::start(config([&known]), &[]).await;
    let (address, target) = service(first.addr()).await;
    let gateway = Gateway::launch(Folder::default(), &["--agent", &address]).await;
    until("it serves", async || gateway.send(chat("hello")).await.is_from(&known)).await;

    let mut config = config([&known, &other]);
    config["providers"]["models"][0]["backend_refs"][0]["discovery"] = json!({"service": "llm"});
    let second = agent_with(&folder.path("no-kubeconfig"), &folder, &config, &[]).await;
    target.send_replace(second.addr("listen"));
    first.process.kill();
    until("the other model serves", async || {
        let reply = gateway.send(chat("hello").with("model", "other")).await;
        reply.is_from(&other) && reply.freshness() == "fresh"
    })
    .await;
    let replies = gateway.ok_each(vec![chat("hello"); 4]).await;
    assert_eq!(shares([&known], &replies), [4]);
}
