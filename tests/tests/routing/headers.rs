//! What clients may and may not say in headers, and what they are told.

use warmroute_core::headers::{DESTINATION, POOL, STRIPPED};
use warmroute_sim::replica::{Kind, Replica, Reported};
use warmroute_tests::harness::*;

use crate::support::*;

/// Requests that name `target` in every routing header, on each path through the filter.
fn steered_to(target: &Replica) -> Vec<Request> {
    let compressed = unique().header("content-encoding", "br");
    let unreadable = Request::raw("/v1/chat/completions", "");
    let kinds =
        [unique(), unique().streamed(), unique().with("model", "x"), compressed, unreadable];
    let steer = |request: Request| {
        let address = target.addr().to_string();
        STRIPPED.iter().fold(request, |request, name| request.header(name, &address))
    };
    kinds.into_iter().map(steer).collect()
}

#[tokio::test]
async fn a_client_cannot_steer_a_request_with_the_agent_up_or_down() {
    let [open, shunned, outsider] = replicas();
    shunned.report(Reported { waiting: Some(100), ..Reported::default() });
    let mut agent = Agent::start(config([&open, &shunned]), &[]).await;
    let gateway = Gateway::join(&[&agent], &[]).await;
    gateway.until_fresh().await;

    for request in steered_to(&shunned).into_iter().chain(steered_to(&outsider)) {
        let reply = gateway.send(request).await;
        assert!(reply.is_from(&open) || reply.reason() == "unknown_model", "{reply:?}");
    }

    agent.process.kill();
    until_reason(&gateway, "stale_telemetry").await;
    let mut replies = Vec::new();
    for request in (0..8).flat_map(|_| steered_to(&shunned)).chain(steered_to(&outsider)) {
        replies.push(gateway.send(request).await);
    }
    assert!(shares([&open], &replies[..40])[0] > 0, "Envoy obeyed the client");
    assert!(replies.iter().all(|reply| reply.served_by().is_some()));

    assert_eq!(outsider.hits("/v1/chat/completions"), 0);
    let named = [&shunned, &outsider].map(|replica| replica.addr().to_string());
    for request in open.received().into_iter().chain(shunned.received()) {
        for name in STRIPPED {
            let mut values = request.headers.get_all(name).iter();
            let is_ours = |value| {
                [DESTINATION, POOL].contains(&name) && !named.iter().any(|named| value == named)
            };
            assert!(values.all(is_ours), "{name} reached a replica: {:?}", request.headers);
        }
    }
}

#[tokio::test]
async fn a_byte_that_is_not_utf8_in_any_header_cuts_no_stream() {
    let fleet: [Replica; 2] = replicas();
    let mut config = config(&fleet);
    config["warmroute"]["trust_selected_model"] = true.into();
    let gateway = Gateway::up(config).await;
    // A panic would cut every stream on its worker.
    let bystanders = gateway.open_all(held(4)).await;

    let read = ["x-session-id", "x-request-id", "x-selected-model", "content-type"];
    for name in read.into_iter().chain(["content-encoding", "authorization"]).chain(STRIPPED) {
        for _ in 0..2 {
            let reply = gateway.ok(unique().header(name, b"caf\xe9")).await;
            assert!(!reply.reason().is_empty(), "{name} made the filter skip the request");
        }
    }

    fleet.iter().for_each(Replica::release);
    finish_all(bystanders).await;
    gateway.admin().until_idle().await;
}

#[tokio::test]
async fn a_reply_says_who_served_and_why_unless_that_is_turned_off() {
    let fleet: [Replica; 2] = replicas();
    let mut config = config(&fleet);
    let gateway = Gateway::up(&config).await;

    let reply = gateway.ok(unique().header("x-request-id", "mine")).await;
    assert_eq!(reply.header("x-warmroute-model"), MODEL);
    assert_eq!(reply.header("x-warmroute-replica").parse().ok(), reply.served_by());
    assert_eq!((reply.freshness(), reply.reason()), ("fresh", "least_load"));
    assert_eq!(reply.header("x-request-id"), "mine");
    until_eq("the count", 1, async || gateway.filter_stat("decisions.least_load").await).await;

    config["warmroute"]["response_headers"] = false.into();
    gateway.edit_config(config);
    let quiet = until_reason(&gateway, "").await;
    assert!(
        !quiet.headers.keys().any(|name| name.as_str().starts_with("x-warmroute")),
        "{quiet:?}"
    );
}

#[tokio::test]
async fn a_model_routers_header_counts_only_when_it_is_trusted() {
    let fleet = [MODEL, "other"].map(|name| quick(Kind::Plain, |spec| spec.model = name.into()));
    let mut config = config(&fleet);
    let gateway = Gateway::up(&config).await;
    let ask = async || gateway.ok(unique().header("x-selected-model", "other")).await;
    assert!(ask().await.is_from(&fleet[0]));

    config["warmroute"]["trust_selected_model"] = true.into();
    gateway.edit_config(config);
    until("the header outranks the body", async || ask().await.is_from(&fleet[1])).await;
}

#[tokio::test]
async fn names_from_clients_stay_text_and_add_no_stats() {
    let [a] = [quick(Kind::Plain, |_| ())];
    let gateway = Gateway::launch(Folder::default(), &["--backend", &a.url()]).await;
    gateway.until_fresh().await;
    gateway.ok_each(uniques(2)).await;
    let before = gateway.stats("wasmcustom").await.len();

    for number in 0..20 {
        let model = format!("m{number}\r\nx-injected: 1\u{0}\u{e9}");
        let request = unique().with("model", model).header("x-session-id", format!("s{number}"));
        let reply = gateway.ok(request).await;
        assert!(!reply.headers.contains_key("x-injected") && reply.freshness() == "fresh");
    }

    gateway.sync().await;
    assert_eq!(gateway.stats("wasmcustom").await.len(), before);
}
