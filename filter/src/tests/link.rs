//! The stream to the agent.

use serde_json::json;
use warmroute_wire::v1;

use super::host::{FakeHost, ROOT, chat};

#[test]
fn the_next_agent_is_tried_when_one_hangs_up_or_stays_silent() {
    const UNAVAILABLE: u32 = 14;
    let host = FakeHost::new();
    let mut vm = host.start_vm(&json!({"agents": ["first", "second", "third"]}));
    host.run(&mut vm, 100);
    vm.agent_hung_up(ROOT, 0, UNAVAILABLE);
    host.run(&mut vm, 3_300);

    let state = host.state();
    let names = |stream: usize, agent| {
        String::from_utf8_lossy(&state.streams[stream].target).contains(agent)
    };
    assert!(names(0, "first") && names(1, "second") && names(2, "third"));
    let cancelled = Vec::from_iter(state.streams.iter().map(|stream| stream.cancelled));
    assert_eq!(cancelled, [true, true, false]);
}

#[test]
fn nothing_more_is_sent_until_the_agent_acknowledges_what_it_has() {
    let host = FakeHost::new();
    let mut vm = host.connected_vm();
    let sent = || host.state().streams[0].sent.len();
    for _ in 0..300 {
        chat(&host, &mut vm, 1);
        vm.tick(ROOT);
    }
    assert_eq!(sent(), 256);

    host.tell(&mut vm, &v1::AgentMessage { acknowledged: 256, ..Default::default() });
    host.run(&mut vm, 100);
    assert_eq!(host.state().streams[0].sent[256].records.len(), 300);
}
