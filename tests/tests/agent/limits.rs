//! The limits that the system puts on the agent.

use std::process::Command;

use warmroute_tests::harness::*;

#[tokio::test]
async fn the_agent_raises_its_limit_on_open_files() {
    let [only] = replicas();
    let agent = Process::start(
        Command::new("prlimit")
            .arg("--nofile=256:1000")
            .arg(warmroute_command().get_program())
            .args(["agent", "--backend", &only.url()])
            .args(["--listen=127.0.0.1:0", "--admin=127.0.0.1:0"]),
    )
    .await;
    let limits = std::fs::read_to_string(format!("/proc/{}/limits", agent.pid())).unwrap();
    let files = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
    assert_eq!(files.split_whitespace().next(), Some("1000"));
}
