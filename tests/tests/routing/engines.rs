//! Every engine's telemetry steers requests under one contract.

use serde_json::{Value, json};
use warmroute_sim::replica::{Kind, Replica, Reported, Telemetry, Tls};
use warmroute_tests::harness::*;

use crate::support::*;

async fn assert_one_pool(engines: &[(Kind, &str)]) {
    let fleet = Vec::from_iter(engines.iter().map(|(kind, _)| quick(*kind, |_| ())));
    let gateway = Gateway::up(config(&fleet)).await;
    let admin = gateway.admin();
    let assert_balanced = async || {
        let streams = open_in_turn(&gateway, held(6 * fleet.len())).await;
        let shares = shares(&fleet, &heads(&streams));
        assert!(shares.iter().all(|share| (2..=12).contains(share)), "{shares:?}");
        drop(streams);
        admin.until_idle().await;
    };
    for (replica, (_, name)) in fleet.iter().zip(engines) {
        assert_eq!(admin.replica(replica.addr()).await["engine"], *name);
    }
    assert_balanced().await;

    // Half at a time, so that each is seen stale beside fresh ones.
    for (stalled, live) in [(0, 1), (1, 0)] {
        let half = |first| fleet.iter().skip(first).step_by(2);
        half(stalled).for_each(|replica| replica.set_telemetry(Telemetry::Stalled));
        for replica in half(stalled) {
            admin.until_field(replica.addr(), "/freshness", "stale").await;
        }
        for replica in half(live) {
            assert_eq!(admin.replica(replica.addr()).await["freshness"], "fresh");
        }
        gateway.sync().await;
        let reply = gateway.ok(unique()).await;
        assert!(half(live).any(|replica| reply.is_from(replica)), "{reply:?}");
        half(stalled).for_each(|replica| replica.set_telemetry(Telemetry::Live));
        gateway.until_fresh().await;
    }

    assert_balanced().await;
    for replica in fleet.iter().filter(|replica| replica.spec().kind == Kind::Sglang) {
        assert_eq!(replica.hits("/health") + replica.hits("/health_generate"), 0);
    }
}

#[tokio::test]
async fn six_engines_share_one_model_and_each_goes_stale_and_recovers() {
    assert_one_pool(&[
        (Kind::Vllm, "vllm"),
        (Kind::Sglang, "sglang"),
        (Kind::Atom, "atom"),
        (Kind::Trtllm, "tensorrt-llm"),
        (Kind::TritonOpenai, "triton"),
        (Kind::LlamaCpp, "llama.cpp"),
    ])
    .await;
}

#[tokio::test]
async fn so_do_their_other_forms_and_a_server_with_only_a_health_check() {
    assert_one_pool(&[
        (Kind::VllmV0, "vllm"),
        (Kind::SglangOld, "sglang"),
        (Kind::TrtllmPrometheus, "tensorrt-llm"),
        (Kind::Plain, "openai-compatible"),
    ])
    .await;
}

#[tokio::test]
async fn a_queue_reported_by_any_engine_turns_traffic_away() {
    use Kind::*;
    let kinds = [VllmV0, Sglang, SglangOld, Atom, Trtllm, TrtllmPrometheus, TritonOpenai, LlamaCpp];
    let queued = kinds.map(|kind| quick(kind, |_| ()));
    let [idle] = replicas();
    for replica in &queued {
        replica.report(Reported { waiting: Some(60), running: Some(4), kv_usage: None });
    }
    let gateway = Gateway::up(config(queued.iter().chain([&idle]))).await;
    for replica in &queued {
        gateway.admin().until_field(replica.addr(), "/queue_depth", 60).await;
        assert_eq!(gateway.admin().replica(replica.addr()).await["active_requests"], 4);
    }
    gateway.sync().await;

    assert_eq!(shares([&idle], &gateway.ok_each(uniques(20)).await), [20]);
}

#[tokio::test]
async fn both_kv_metric_names_are_read_and_nan_is_unknown() {
    let fleet = [Kind::VllmV0, Kind::Vllm, Kind::Vllm].map(|kind| quick(kind, |_| ()));
    for (replica, usage) in fleet.iter().zip([0.97, 0.99, f64::NAN]) {
        replica.report(Reported { kv_usage: Some(usage), ..Reported::default() });
    }
    let gateway = Gateway::up(config(&fleet)).await;

    for (replica, usage) in fleet.iter().zip([json!(0.97), json!(0.99), Value::Null]) {
        assert_eq!(gateway.admin().replica(replica.addr()).await.get("kv_usage"), Some(&usage));
    }
    assert_eq!(shares(&fleet, &gateway.ok_each(uniques(10)).await), [0, 0, 10]);

    // The rest of that scrape still counts.
    fleet[0].report(Reported::default());
    fleet[2].report(Reported { kv_usage: Some(f64::NAN), waiting: Some(30), running: None });
    gateway.admin().until_field(fleet[0].addr(), "/kv_usage", 0.0).await;
    gateway.admin().until_field(fleet[2].addr(), "/queue_depth", 30).await;
    gateway.sync().await;
    assert_eq!(shares(&fleet, &gateway.ok_each(uniques(10)).await), [10, 0, 0]);
}

#[tokio::test]
async fn a_queue_on_one_rank_counts_in_whichever_order_the_ranks_are_listed() {
    let series = |(engine, waiting, usage): (u32, u32, f64)| {
        let labels = format!("{{engine=\"{engine}\",model_name=\"{MODEL}\"}}");
        format!(
            "vllm:num_requests_running{labels} 2.0\nvllm:num_requests_waiting{labels} {waiting}.0\n\
             vllm:kv_cache_usage_perc{labels} {usage}\n"
        )
    };
    let (calm, queued) = (series((4, 0, 0.5)), series((5, 40, 0.75)));
    let fleet: [Replica; 3] = replicas();
    fleet[0].set_telemetry(Telemetry::Fixed(format!("{calm}{queued}")));
    fleet[1].set_telemetry(Telemetry::Fixed(format!("{queued}{calm}")));
    let gateway = Gateway::up(config(&fleet)).await;

    for replica in &fleet[..2] {
        let output = warmroute_command().args(["inspect", "--json", &replica.url()]).output();
        let seen: Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
        let load = [&seen["queue_depth"], &seen["active_requests"], &seen["kv_usage"]];
        assert_eq!(load, [&json!(40), &json!(4), &json!(0.625)]);
    }
    assert_eq!(shares(&fleet, &gateway.ok_each(uniques(3)).await), [0, 0, 3]);
}

#[tokio::test]
async fn a_garbage_scrape_makes_one_replica_stale_and_is_reported_once() {
    let [bad, good] = replicas();
    let gateway = Gateway::up(config([&bad, &good])).await;

    bad.set_telemetry(Telemetry::Fixed("<html><body>Sign in</body></html>".to_owned()));
    gateway.admin().until_field(bad.addr(), "/freshness", "stale").await;
    gateway.sync().await;

    let reply = gateway.ok(unique()).await;
    assert!(reply.is_from(&good) && reply.freshness() == "fresh", "{reply:?}");
    let log = gateway.process.log();
    let about_it = |line: &&str| line.contains("WARN") && line.contains(&bad.addr().to_string());
    assert_eq!(log.lines().filter(about_it).count(), 1, "{log}");
}

#[tokio::test]
async fn a_token_and_a_private_ca_serve_both_scrapes_and_traffic() {
    const TOKEN: &str = "a-token-for-one-replica";
    let mut ca = rcgen::CertificateParams::default();
    ca.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    ca.distinguished_name.push(rcgen::DnType::CommonName, "test CA");
    let ca = rcgen::CertifiedIssuer::self_signed(ca, rcgen::KeyPair::generate().unwrap()).unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    let cert =
        rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &ca);
    let guarded = quick(Kind::Sglang, |spec| {
        spec.token = Some(TOKEN.to_owned());
        spec.tls = Some(Tls { cert_pem: cert.unwrap().pem(), key_pem: key.serialize_pem() });
    });
    let [open] = replicas();
    let folder = Folder::default();
    let mut config = config([&guarded, &open]);
    backend(&mut config, 0)["api_key_file"] = folder.write("token", TOKEN).into();
    backend(&mut config, 0)["tls"] = json!({"ca_file": folder.write("ca.pem", ca.pem())});
    let gateway = Gateway::up(config).await;

    let replies = gateway.ok_each(uniques(10)).await;

    assert!(shares([&guarded, &open], &replies).iter().all(|share| *share > 0));
    assert!(open.received().iter().all(|request| !request.headers.contains_key("authorization")));
    assert!(!gateway.process.log().contains(TOKEN));
    assert!(!gateway.admin().status().await.to_string().contains(TOKEN));
}
