//! What the library finds. Nothing here dials a replica.

use std::net::SocketAddr;

use serde_json::json;
use tokio::sync::watch::Receiver;
use tokio_util::sync::CancellationToken;
use warmroute_config::{KubeDiscovery, KubeTarget};
use warmroute_kube::{Cluster, Endpoint};
use warmroute_tests::harness::{until, until_eq};

use crate::objects::{endpoint, find, pod, pods_of, pool, readiness, slice};
use crate::server::Server;

pub(crate) struct Found(Receiver<Option<Vec<Endpoint>>>);

impl Found {
    pub(crate) fn by(cluster: &Cluster, target: KubeDiscovery) -> Self {
        Self(cluster.watch(target, CancellationToken::new()))
    }

    fn now(&self) -> Option<String> {
        let show =
            |it: &Endpoint| format!("{}{}", it.addr, if it.draining { " draining" } else { "" });
        Some(self.0.borrow().as_ref()?.iter().map(show).collect::<Vec<_>>().join(", "))
    }

    pub(crate) async fn becomes(&self, expected: &str) {
        until_eq("the replicas", Some(expected.to_owned()), async || self.now()).await;
    }
}

fn at(address: &str) -> SocketAddr {
    address.parse().unwrap()
}

#[tokio::test]
#[ignore = "run by `make test-kube`"]
async fn a_service_gives_each_ready_pod_once_and_drains_terminating_ones() {
    let server = Server::shared().await;
    let cluster = server.namespace("slices").await;
    let service = |port| Found::by(&cluster, find(KubeTarget::Service("llm".into()), port));
    let found = service(Some("http"));
    found.becomes("").await;

    let ready = json!({"ready": true});
    let endpoints = json!([
        endpoint("a", "192.0.2.1", ready.clone()),
        endpoint("b", "192.0.2.2", json!({})),
        endpoint("starting", "192.0.2.3", json!({"ready": false})),
    ]);
    let other = json!([endpoint("x", "192.0.2.9", ready.clone())]);
    server.create(slice("slices", "other", "other", other)).await;
    server.create(slice("slices", "placeholder", "llm", json!(null))).await;
    let first = server.create(slice("slices", "v4", "llm", endpoints)).await;
    let dual =
        json!([endpoint("a", "2001:db8::1", ready.clone()), endpoint("c", "2001:db8::3", ready)]);
    let second = server.create(slice("slices", "v6", "llm", dual)).await;
    found.becomes("192.0.2.1:8000, 192.0.2.2:8000, [2001:db8::3]:8000").await;

    let terminating = json!({"ready": false, "serving": true, "terminating": true});
    server.patch(&first, json!({"endpoints": [endpoint("a", "192.0.2.1", terminating)]})).await;
    server.delete(&second).await;
    found.becomes("192.0.2.1:8000 draining").await;

    // With two ports, none is guessed; and the Service's own port is not the pods'.
    for (port, expected) in
        [(Some("8000"), "192.0.2.1:8000 draining"), (None, ""), (Some("80"), "")]
    {
        service(port).becomes(expected).await;
    }
}

#[tokio::test]
#[ignore = "run by `make test-kube`"]
async fn a_selector_follows_a_pod_through_its_life() {
    let server = Server::shared().await;
    let cluster = server.namespace("pods").await;
    server.create(pod("pods", "other", "other", at("127.0.0.9:8000"))).await;
    let a = server.create(pod("pods", "a", "llm", at("127.0.0.1:8000"))).await;
    let found = Found::by(&cluster, find(pods_of("llm"), None));
    found.becomes("127.0.0.1:8000").await;

    let b = server.create(pod("pods", "b", "llm", at("127.0.0.2:8001"))).await;
    found.becomes("127.0.0.1:8000, 127.0.0.2:8001").await;
    for (ready, expected) in [(false, "127.0.0.1:8000"), (true, "127.0.0.1:8000, 127.0.0.2:8001")] {
        let status = json!({"status": {"conditions": readiness(ready)}});
        server.patch(&format!("{b}/status"), status).await;
        found.becomes(expected).await;
    }
    server.delete(&a).await;
    found.becomes("127.0.0.1:8000 draining, 127.0.0.2:8001").await;
    server.delete(&format!("{a}?gracePeriodSeconds=0")).await;
    found.becomes("127.0.0.2:8001").await;
    server.patch(&format!("{b}/status"), json!({"status": {"phase": "Failed"}})).await;
    found.becomes("").await;
}

#[tokio::test]
#[ignore = "run by `make test-kube`"]
async fn an_inference_pool_gives_each_port_of_the_pods_that_it_selects_now() {
    let server = Server::shared().await;
    let cluster = server.namespace("pools").await;
    let a = server.create(pod("pools", "a", "blue", at("127.0.0.1:8000"))).await;
    server.create(pod("pools", "b", "green", at("127.0.0.2:8000"))).await;
    server.create(pool("pools", "other", "green", &[9000])).await;
    let found = Found::by(&cluster, find(KubeTarget::InferencePool("llm".into()), None));
    found.becomes("").await;

    let path = server.create(pool("pools", "llm", "blue", &[8000, 8001])).await;
    found.becomes("127.0.0.1:8000, 127.0.0.1:8001").await;
    for (key, ports, expected) in [
        ("llm-d.ai/active-ports", "8000", "127.0.0.1:8000"),
        ("inference.networking.k8s.io/active-ports", "x, 8001,9000", "127.0.0.1:8001"),
        ("inference.networking.k8s.io/active-ports", "", ""),
    ] {
        server.patch(&a, json!({"metadata": {"annotations": {key: ports}}})).await;
        found.becomes(expected).await;
    }
    server.patch(&path, pool("pools", "llm", "green", &[8000])).await;
    found.becomes("127.0.0.2:8000").await;
    server.delete(&path).await;
    found.becomes("").await;
}

#[tokio::test]
#[ignore = "run by `make test-kube`"]
async fn an_outage_keeps_the_last_set_and_ends_the_leadership() {
    let mut server = Server::start().await;
    let cluster = server.namespace("outage").await;
    server.create(pod("outage", "a", "llm", at("127.0.0.1:8000"))).await;
    let mut found = Found::by(&cluster, find(pods_of("llm"), Some("http")));
    let election = cluster.lead("agent", CancellationToken::new());
    found.becomes("127.0.0.1:8000").await;
    until("it leads", async || *election.leading.borrow()).await;
    found.0.mark_unchanged();

    server.kill_api();
    let late = Found::by(&cluster, find(pods_of("llm"), Some("http")));
    until("it stands down", async || !*election.leading.borrow()).await;
    assert_eq!(late.now(), None, "an API that is down must not look like an empty fleet");
    server.start_api().await;
    until("it leads again", async || *election.leading.borrow()).await;
    late.becomes("127.0.0.1:8000").await;
    assert!(!found.0.has_changed().unwrap());

    server.create(pod("outage", "b", "llm", at("127.0.0.2:8000"))).await;
    found.becomes("127.0.0.1:8000, 127.0.0.2:8000").await;
}
