//! `warmroute simulate`, as a user runs it.

use std::process::Output;

use serde_json::Value;
use warmroute_tests::harness::{Folder, warmroute_command};

fn simulate(flags: &str, more: &[&str]) -> Output {
    warmroute_command().arg("simulate").args(flags.split(' ')).args(more).output().unwrap()
}

/// The points of a short chat run.
fn points(more: &[&str]) -> Value {
    let output = simulate("--workload chat --requests 120 --rule warmroute --rate 8 --json", more);
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    report["workloads"][0]["points"].clone()
}

#[test]
fn the_seed_fleet_costs_and_weights_each_decide_the_result() {
    let folder = Folder::default();
    let blind = folder.write("blind.yaml", "warmroute:\n  weights: {uncached: 0, contention: 0}\n");
    let ttft = |more: &[&str]| points(more)[0]["ttft_mean_seconds"].as_f64().unwrap();
    assert_eq!(points(&[]), points(&[]));
    assert_ne!(points(&["--seed", "2"]), points(&[]));
    let usual = ttft(&[]);
    assert!(ttft(&["--replicas", "1"]) > usual);
    assert!(ttft(&["--prefill-rate", "3000"]) > usual);
    assert!(ttft(&["--config", &blind]) > usual);
}

#[test]
fn a_trace_gives_a_table_of_every_rule_and_a_plot() {
    let folder = Folder::default();
    let synthetic = "TIMESTAMP,ContextTokens,GeneratedTokens\n\
                     2024-01-01 00:00:00,1200,5\n2024-01-01 00:00:09,1200,5\n";
    let (trace, plots) = (folder.write("trace.csv", synthetic), folder.path("plots"));
    let output = simulate("--rate 0.1,0.2", &["--trace", &trace, "--plots", &plots]);
    let table = String::from_utf8(output.stdout).unwrap();
    assert!(table.starts_with("azure on 8 simulated replicas (no-queue TTFT 112 ms)"), "{table}");
    assert_eq!(table.lines().filter(|row| row.ends_with(" 1.00x |")).count(), 16);
    assert!(std::fs::read_to_string(folder.path("plots/azure.svg")).unwrap().contains("lmetric"));
}

#[test]
fn bad_input_fails_with_its_cause() {
    let cases = [
        ("--trace no-such-file", "cannot read the trace no-such-file"),
        ("--load 0", "expected a number from 0.01"),
        ("--step-time 1year", "expected at most 1s"),
        ("--requests 5 --kv-tokens 10", "raise --kv-tokens"),
    ];
    for (flags, expected) in cases {
        let output = simulate(flags, &[]);
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && error.contains(expected), "{flags}: {error}");
    }
}
