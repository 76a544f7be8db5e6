//! `warmroute inspect`

use serde_json::json;
use warmroute_sim::replica::{Kind, Reported, Spec, Telemetry};
use warmroute_tests::harness::*;

use crate::{Ran, assert_contains, warmroute};

#[test]
fn a_replica_is_read_at_its_base_url_or_at_its_metrics() {
    let [replica] = replicas();
    replica.report(Reported { waiting: Some(4), running: Some(2), kv_usage: Some(0.5) });
    let url = replica.url();
    for source in [replica.addr().to_string(), format!("{url}/v1/"), format!("{url}/metrics")] {
        let seen = warmroute(&["inspect", &source, "--json"]).json();
        let fields = ["engine", "queue_depth", "active_requests", "kv_usage", "gpu_utilization"];
        assert_eq!(
            json!(fields.map(|name| seen.get(name).unwrap())),
            json!(["vllm", 4, 2, 0.5, null])
        );
    }
}

#[test]
fn a_missing_signal_comes_with_the_flag_that_turns_it_on() {
    let replica = replica(Spec::quick(Kind::Vllm));
    replica.set_telemetry(Telemetry::Fixed("python_info 1\n".into()));
    assert_contains(
        &warmroute(&["inspect", &replica.url()]).ok(),
        &["vllm", "--disable-log-stats"],
    );
}

#[test]
fn a_key_is_sent_to_the_replica_and_never_to_a_proxy() {
    let guarded = replica(Spec { token: Some("key".into()), ..Spec::quick(Kind::LlamaCpp) });
    let [proxy] = replicas();
    warmroute(&["inspect", &guarded.url()]).fails_with("API key");
    let mut command = warmroute_command();
    command.args(["inspect", "--json", &guarded.url()]).env("WARMROUTE_API_KEY", "key");
    command.env("http_proxy", proxy.url()).env_remove("no_proxy").env_remove("NO_PROXY");
    assert_eq!(Ran::of(&mut command).json()["engine"], "llama.cpp");
    assert_eq!(proxy.hits("/metrics"), 0);
}

#[test]
fn what_cannot_be_read_is_refused_with_the_cause() {
    let folder = Folder::default();
    let huge = "# padding here.\n".repeat((1 << 20) + 1);
    for (content, cause) in [
        ("", "empty"),
        ("<html></html>", "HTML"),
        ("vllm:a 1\nvllm:b{x=", "middle of a line"),
        ("up 1\n", "no known engine"),
        ("[{\"iter\":1,", "cut short"),
        (&huge, "16 MiB"),
    ] {
        warmroute(&["inspect", &folder.write("scrape", content)]).fails_with(cause);
    }
    let [replica] = replicas();
    replica.kill();
    warmroute(&["inspect", &replica.url()]).fails_with("connection refused");
}
