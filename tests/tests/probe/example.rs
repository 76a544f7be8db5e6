//! Runs examples/probe as its README says to.

use std::process::Command;

use warmroute_tests::harness::{Process, built, warmroute_command};

#[tokio::test]
async fn the_client_picks_the_first_model_when_cold_and_the_second_once_it_is_warm() {
    let mut example = Process::spawn(
        Command::new("python3")
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/probe/run.py"))
            .arg("--warmroute")
            .arg(warmroute_command().get_program())
            .arg("--simulated-replica")
            .arg(built("simulated-replica")),
    );
    assert!(example.exit().await.success());
    let output = example.stdout();
    let choices = Vec::from_iter(output.lines().filter(|line| line.contains("chose")));
    assert_eq!(choices, ["cold: chose first", "warm: chose second"], "{output}");
}
