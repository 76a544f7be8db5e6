//! Detection, identity, and what each adapter asks of its engine.

use serde_json::json;
use warmroute_config::{Backend, ClientTls, Dcgm, EngineKind, Secret, Source};
use warmroute_core::fleet::Role;
use warmroute_core::observation::Health;
use warmroute_core::request::Api;
use warmroute_engines::{Fault, Scraper};
use warmroute_sim::replica::{Kind, Replica, Reported, Spec, Tls, spawn};

use crate::scripted::Scripted;
use crate::{TIMEOUT, generate, report_where, scraper, scraper_with};

#[tokio::test]
async fn every_engine_is_detected_and_gives_the_load_that_it_has() {
    for (kind, engine, has_load) in [
        (Kind::Vllm, EngineKind::Vllm, true),
        (Kind::VllmV0, EngineKind::Vllm, true),
        (Kind::Sglang, EngineKind::Sglang, true),
        (Kind::SglangOld, EngineKind::Sglang, true),
        (Kind::Atom, EngineKind::Atom, true),
        (Kind::Trtllm, EngineKind::TensorRtLlm, true),
        (Kind::TrtllmPrometheus, EngineKind::TensorRtLlm, true),
        (Kind::Triton, EngineKind::Triton, true),
        (Kind::TritonOpenai, EngineKind::Triton, true),
        (Kind::TritonLlmapi, EngineKind::Triton, false),
        (Kind::LlamaCpp, EngineKind::LlamaCpp, true),
        (Kind::Plain, EngineKind::OpenAi, false),
    ] {
        let replica = spawn(Spec::quick(kind)).unwrap();
        replica.report(Reported { waiting: Some(7), running: Some(3), kv_usage: None });
        let mut scraper = scraper(&replica);
        generate(&replica, "hi", 2).await;
        let load = if has_load { (Some(7), Some(3)) } else { (None, None) };
        println!("{kind:?}");
        let report = report_where(&mut scraper, |report| {
            (report.observation.queue_depth, report.observation.active_requests) == load
        })
        .await;
        let identity = report.identity;
        assert_eq!((identity.engine, report.observation.health), (engine, Health::Healthy));
        assert!(identity.served_models.contains(&"simulated".to_owned()), "{identity:?}");
        assert_eq!(
            identity.apis == [Api::Generate],
            matches!(kind, Kind::Triton | Kind::TritonLlmapi)
        );
        assert!(!report.restarted);
    }
}

#[tokio::test]
async fn sglang_is_never_asked_for_the_health_check_that_generates() {
    for kind in [Kind::Sglang, Kind::SglangOld] {
        let replica = spawn(Spec { token: Some("key".into()), ..Spec::quick(kind) }).unwrap();
        for token in [None, Some(Secret::new("key"))] {
            let mut scraper = scraper_with(replica.addr(), |backend| backend.token = token);
            assert_eq!(scraper.scrape().await.unwrap().identity.engine, EngineKind::Sglang);
        }
        assert_eq!(replica.hits("/health") + replica.hits("/health_generate"), 0);
    }
}

#[tokio::test]
async fn tensorrt_stats_are_not_drained_when_prometheus_is_on() {
    let replica = spawn(Spec::quick(Kind::TrtllmPrometheus)).unwrap();
    let mut scraper = scraper(&replica);
    for _ in 0..3 {
        scraper.scrape().await.unwrap();
    }
    assert_eq!((replica.hits("/metrics"), replica.hits("/prometheus/metrics")), (0, 3));
}

#[tokio::test]
async fn an_idle_tensorrt_stays_routable_and_is_left_alone() {
    let replica = spawn(Spec { kind: Kind::Trtllm, ..Spec::default() }).unwrap();
    let mut scraper = scraper(&replica);
    for _ in 0..5 {
        let seen = scraper.scrape().await.unwrap().observation;
        assert_eq!((seen.health, seen.queue_depth), (Health::Healthy, None));
    }
    assert!(replica.hits("/metrics") <= 2);
}

#[tokio::test]
async fn ranks_and_roles_are_the_engines_word_whatever_the_ref_says() {
    let replica =
        spawn(Spec { ranks: 3, role: Role::Prefill, ..Spec::quick(Kind::Sglang) }).unwrap();
    let report = scraper(&replica).scrape().await.unwrap();
    assert_eq!((report.identity.role, report.observation.ranks.len()), (Role::Prefill, 3));
    assert!(report.identity.takes_rank_header);
    let mut told = scraper_with(replica.addr(), |backend| {
        (backend.role, backend.context_length) = (Some(Role::Decode), Some(7));
        backend.apis = Some(vec![Api::Generate]);
    });
    assert_eq!(told.scrape().await.unwrap().identity, report.identity);
}

#[tokio::test]
async fn an_idle_adapter_keeps_its_slot_until_another_needs_it() {
    let server = Scripted::vllm().await;
    let mut scraper = scraper_with(server.address, |_| {});
    for (running, held) in [("a", "a"), ("", "a"), ("b", "b,a"), ("c", "c,b")] {
        let labels = format!(r#"max_lora="2",running_lora_adapters="{running}""#);
        server.answer("/metrics", format!("vllm:lora_requests_info{{{labels}}} 1\n"));
        assert_eq!(scraper.scrape().await.unwrap().observation.adapters.unwrap().join(","), held);
    }
}

#[tokio::test]
async fn a_restart_between_two_scrapes_is_reported_once() {
    for kind in [Kind::Vllm, Kind::Sglang, Kind::TrtllmPrometheus, Kind::Triton, Kind::LlamaCpp] {
        let replica = spawn(Spec::quick(kind)).unwrap();
        let mut scraper = scraper(&replica);
        generate(&replica, "hi", 2).await;
        println!("{kind:?}");
        report_where(&mut scraper, |r| r.observation.e2e.or(r.observation.tpot).is_some()).await;
        replica.restart().unwrap();
        report_where(&mut scraper, |report| report.restarted).await;
        assert!(!report_where(&mut scraper, |_| true).await.restarted);
    }
}

#[tokio::test]
async fn another_engine_at_the_same_address_is_noticed() {
    let server = Scripted::start().await;
    server.answer("/health", "");
    let mut scraper = scraper_with(server.address, |_| {});
    assert_eq!(scraper.scrape().await.unwrap().identity.engine, EngineKind::OpenAi);
    for (scrape, engine) in [
        ("vllm:num_requests_waiting 4\n", EngineKind::Vllm),
        ("llamacpp:requests_deferred 4\n", EngineKind::LlamaCpp),
    ] {
        server.answer("/metrics", scrape);
        let report = report_where(&mut scraper, |report| report.identity.engine == engine).await;
        assert_eq!((report.observation.queue_depth, report.restarted), (Some(4), true));
    }
}

#[tokio::test]
async fn metrics_that_are_switched_off_give_unknown_load_and_the_flag() {
    for (owner, flag) in
        [("vllm", "--disable-log-stats"), ("sglang", "--enable-metrics"), ("llamacpp", "--metrics")]
    {
        let server = Scripted::start().await;
        server.answer("/v1/models", json!({"data": [{"id": "m", "owned_by": owner}]}).to_string());
        let report = scraper_with(server.address, |_| {}).scrape().await.unwrap();
        assert_eq!(
            (report.observation.health, report.observation.queue_depth),
            (Health::Healthy, None)
        );
        assert!(report.hints[0].contains(flag), "{:?}", report.hints);
    }
}

#[tokio::test]
async fn a_front_end_has_the_load_of_its_workers() {
    let front = Scripted::start().await;
    front.answer("/health", "");
    let workers = [2, 5].map(|waiting| {
        let worker = spawn(Spec::quick(Kind::TrtllmPrometheus)).unwrap();
        worker.report(Reported { waiting: Some(waiting), ..Reported::default() });
        worker
    });
    for worker in &workers {
        generate(worker, "hi", 2).await;
    }
    let mut scraper =
        scraper_with(front.address, |b| b.workers = workers.iter().map(Replica::url).collect());
    let both = report_where(&mut scraper, |report| report.observation.queue_depth == Some(7)).await;
    assert_eq!(both.identity.served_models, ["simulated"]);
    workers[0].kill();
    let one = report_where(&mut scraper, |report| report.observation.queue_depth == Some(5)).await;
    assert!(one.observation.confidence < both.observation.confidence);
    workers[1].kill();
    assert_eq!(scraper.scrape().await.unwrap_err().health, Health::Healthy);
}

#[tokio::test]
async fn dcgm_adds_the_selected_gpus_and_never_gets_the_token() {
    let (server, exporter) = (Scripted::vllm().await, Scripted::start().await);
    let labels = [("gpu".to_owned(), vec!["1".to_owned()])];
    let dcgm = Dcgm { url: exporter.url("/metrics"), labels: labels.into() };
    let scrape = async || {
        let mut scraper = scraper_with(server.address, |backend| {
            (backend.dcgm, backend.token) = (Some(dcgm.clone()), Some(Secret::new("key")));
        });
        scraper.scrape().await.unwrap()
    };
    assert!(scrape().await.hints[0].contains("DCGM"));
    exporter.answer(
        "/metrics",
        "DCGM_FI_DEV_GPU_UTIL{gpu=\"0\"} 10\nDCGM_FI_DEV_GPU_UTIL{gpu=\"1\"} 90\n",
    );
    assert_eq!(scrape().await.observation.gpu_utilization, Some(0.9));
    assert!(exporter.seen().iter().all(|(_, had_token)| !had_token));
}

#[tokio::test]
async fn a_token_and_a_private_ca_are_used_and_checked() {
    let [own, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["llm.test".into()]).unwrap());
    let tls = Tls { cert_pem: own.cert.pem(), key_pem: own.signing_key.serialize_pem() };
    let spec = Spec { tls: Some(tls), token: Some("right".into()), ..Spec::quick(Kind::LlamaCpp) };
    let replica = spawn(spec).unwrap();
    let scrape = async |ca: String, token| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, ca).unwrap();
        let source = Source::Host { host: "llm.test".into(), port: replica.addr().port() };
        let tls = ClientTls { ca_file: Some(file.path().into()), ..ClientTls::default() };
        let backend = Backend {
            tls: Some(tls),
            token: Some(Secret::new(token)),
            ..Backend::new("t", source)
        };
        Scraper::new(&backend, replica.addr(), TIMEOUT).scrape().await
    };
    assert_eq!(scrape(own.cert.pem(), "right").await.unwrap().observation.queue_depth, Some(0));
    assert_eq!(scrape(other.cert.pem(), "right").await.unwrap_err().fault, Fault::Tls);
    assert!(
        scrape("no PEM".into(), "right").await.unwrap_err().cause.contains("no PEM certificate")
    );
    let refused = scrape(own.cert.pem(), "wrong-secret").await.unwrap_err();
    assert_eq!(refused.fault, Fault::Unauthorized);
    assert!(!format!("{refused:?}").contains("wrong-secret"));
}

#[tokio::test]
async fn the_token_of_an_https_replica_never_goes_to_a_plain_url() {
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let tls = Tls { cert_pem: own.cert.pem(), key_pem: own.signing_key.serialize_pem() };
    let spec = Spec { tls: Some(tls), token: Some("key".into()), ..Spec::quick(Kind::Vllm) };
    let replica = spawn(spec).unwrap();
    let ca = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&ca, own.cert.pem()).unwrap();
    let settings: [fn(&mut Backend, &Scripted); 3] = [
        |backend, plain| backend.metrics_url = Some(plain.url("/metrics")),
        |backend, plain| backend.workers = vec![plain.url("")],
        |backend, plain| {
            backend.engine = Some(EngineKind::Triton);
            backend.metrics_port = Some(plain.address.port());
        },
    ];
    for set in settings {
        let plain = Scripted::vllm().await;
        let mut scraper = scraper_with(replica.addr(), |backend| {
            backend.tls = Some(ClientTls { ca_file: Some(ca.path().into()), ..Default::default() });
            backend.token = Some(Secret::new("key"));
            set(backend, &plain);
        });
        let report = scraper.scrape().await.unwrap();
        assert_eq!(report.identity.served_models, ["simulated"], "the replica got no token");
        assert_eq!(report.observation.queue_depth, Some(1));
        assert!(plain.seen().iter().all(|(_, had_token)| !had_token));
    }
}
