//! Requests that wait on one worker for room that another frees.

use warmroute_core::settings::Settings;

use super::host::{FakeHost, ROOT, ask};
use crate::host::Flow;

#[test]
fn a_release_on_one_worker_wakes_another_before_its_tick() {
    let host = FakeHost::new();
    let mut settings = Settings { max_requests_per_replica: Some(1), ..Settings::default() };
    settings.queue.wait_at_limit = true;
    let mut busy = host.connected_vm_with(settings);
    let mut other = host.start_vm(&serde_json::json!({"agents": ["agent"]}));
    host.run(&mut other, 100);
    assert_eq!([2, 3].map(|id| ask(&host, &mut busy, id)), [Flow::Continue; 2]);
    assert_eq!(ask(&host, &mut other, 2), Flow::Pause);

    let calls = || std::mem::take(&mut host.state().calls);
    calls();
    busy.done(2);
    assert!(calls().contains(&"add_to_queue"));
    other.woken(ROOT, 0);
    assert!(calls().contains(&"resume"));
}
