//! The TTL, to the millisecond and under clocks that jump.

use warmroute_core::headers;
use warmroute_core::observation::Health;

use crate::agent::Mood;
use crate::rig::{Rig, Turn, ask, endpoint, fleet};

const HOUR_MS: i64 = 3_600_000;

#[test]
fn telemetry_is_fresh_at_its_ttl_and_stale_a_millisecond_later() {
    let mut rig = Rig::connected(2, fleet(2));
    rig.agent.signals.iter_mut().for_each(|signals| signals.age_ms = Some(1_000));
    rig.observe();
    // With no tick in between, only a check on each request can tell these apart.
    for (wait, freshness, age) in [(4_000, "fresh", "5000"), (1, "stale", "5001")] {
        rig.host.stall(wait);
        for vm in &rig.vms {
            let routed = ask(vm, 0);
            assert_eq!(routed.response.get(headers::FRESHNESS).unwrap(), freshness);
            assert_eq!(routed.response.get(headers::TELEMETRY_AGE).unwrap(), age);
            assert_eq!(routed.picked.is_some(), freshness == "fresh");
        }
    }
}

#[test]
fn the_streams_own_heartbeat_keeps_nothing_fresh() {
    let mut rig = Rig::connected(1, fleet(2));
    rig.set_mood(Mood::Blind);
    rig.run(5_100);
    assert_eq!(ask(&rig.vms[0], 0).reason, "stale_telemetry");
    assert_eq!(rig.stat("agent_connected"), 1);
    rig.set_mood(Mood::Answering);
    rig.run(250);
    assert_eq!(ask(&rig.vms[0], 1).reason, "least_load");
}

#[test]
fn a_late_vm_ages_telemetry_from_when_it_arrived() {
    let rig = Rig::connected(1, fleet(2));
    rig.observe();
    rig.host.stall(5_001);
    assert_eq!(ask(&rig.start_vm(), 0).reason, "stale_telemetry");
}

#[test]
fn an_unhealthy_verdict_lapses_with_the_ttl() {
    let mut fleet = fleet(1);
    fleet.settings.fail_open = warmroute_core::settings::FailOpen::Ledger;
    let mut rig = Rig::connected(1, fleet);
    rig.agent.signals[0].health = Health::Unhealthy;
    rig.observe();
    rig.host.stall(5_000);
    assert_eq!(ask(&rig.vms[0], 0).reason, "all_unhealthy");
    rig.host.stall(1);
    assert_eq!(ask(&rig.vms[0], 1).picked, Some(endpoint(0)));
}

#[test]
fn a_step_of_the_wall_clock_moves_only_the_records_times() {
    let mut rig = Rig::connected(2, fleet(2));
    let _held = Turn::start(&rig.vms[1], 0);
    rig.set_mood(Mood::Blind);
    for step in [0, HOUR_MS, -2 * HOUR_MS] {
        rig.host.step_wall_clock(step);
        assert_eq!(rig.in_flight(), 1);
        assert!(ask(&rig.vms[1], 1).picked.is_some());
    }
    rig.run(300);
    assert_eq!(rig.host.streams().len(), 1);
    let times = Vec::from_iter(rig.agent.records().iter().map(|record| record.at_unix_ms as i64));
    assert_eq!([times[1] - times[0], times[2] - times[1]], [HOUR_MS + 200, 200 - 2 * HOUR_MS]);
}

#[test]
fn a_gateway_suspended_for_an_hour_fails_open_and_then_recovers() {
    let mut rig = Rig::connected(3, fleet(2));
    let held = [1, 2].map(|vm| Turn::start(&rig.vms[vm], vm));
    rig.host.stall(HOUR_MS as u64);
    assert_eq!(ask(&rig.vms[1], 3).reason, "stale_telemetry");
    rig.run(1_500);
    assert_eq!(ask(&rig.vms[2], 4).reason, "least_load");
    assert_eq!((rig.in_flight(), rig.host.open_streams().len()), (2, 1));
    drop(held.map(Turn::finish));
    assert_eq!(rig.in_flight(), 0);
}
