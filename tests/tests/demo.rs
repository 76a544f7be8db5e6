//! `warmroute demo`, as a user runs it.

use nix::sys::signal::{Signal, kill};
use warmroute_tests::harness::{Folder, Process, http_client, warmroute_command};

/// The share of cache hits in `router`'s row, in percent.
fn cache_hits(output: &str, router: &str) -> u32 {
    let row = output.lines().find(|line| line.starts_with(&format!("| {router}"))).unwrap();
    row.split('|').find_map(|cell| cell.trim().strip_suffix('%')).unwrap().parse().unwrap()
}

#[tokio::test]
async fn the_demo_shows_more_cache_hits_than_least_request_and_then_keeps_serving() {
    let elsewhere = Folder::default();
    let mut command = warmroute_command();
    command.args(["demo", "--stay", "--listen", "127.0.0.1:0"]).current_dir(elsewhere.path(""));
    let mut demo = Process::start(&mut command).await;

    let output = demo.stdout();
    assert!(output.contains("simulated replicas"), "{output}");
    assert!(cache_hits(&output, "warmroute") > cache_hits(&output, "Envoy") + 15, "{output}");

    let url = format!("{}/v1/chat/completions", demo.url("listen").unwrap());
    let suggested_body = output.split('\'').find(|part| part.starts_with('{')).unwrap().to_owned();
    let reply = http_client().build().unwrap().post(url).body(suggested_body).send().await.unwrap();
    assert_eq!(reply.status(), 200);
    assert!(reply.headers().contains_key("x-warmroute-replica"));

    let envoys = demo.children();
    assert_eq!(envoys.len(), 1);
    demo.signal(Signal::SIGINT);
    assert!(demo.exit().await.success());
    assert!(kill(envoys[0], None).is_err(), "Envoy outlived the demo");
}
