//! Host calls are a large part of what a request costs, so their number is held to a budget.

use super::host::{FakeHost, chat};

fn calls_for(tokens: usize) -> Vec<&'static str> {
    let host = FakeHost::new();
    let mut vm = host.connected_vm();
    host.state().calls.clear();
    chat(&host, &mut vm, tokens);
    host.state().calls.clone()
}

#[test]
fn a_streamed_request_stays_within_its_budget_of_host_calls() {
    let calls = calls_for(1);
    assert!(calls.len() <= 25, "{} calls: {calls:?}", calls.len());
}

#[test]
fn each_further_chunk_costs_one_call() {
    assert_eq!(calls_for(101).len() - calls_for(1).len(), 100);
}
