//! Several routers acting as one.

use warmroute_core::change::{Change, Charge, Outcome, Ticket};
use warmroute_core::observation::Signals;
use warmroute_core::router::SHARDS;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::bench::*;

fn peer(replicas: usize) -> Bench {
    let mut peer = Bench::unobserved(2, replicas);
    peer.observe((0..replicas).map(idle));
    peer
}

fn deliver(from: &mut Bench, to: &mut Bench) {
    for change in from.changes.drain(..) {
        to.router.apply(&change, to.now);
    }
}

fn copy_index(from: &Bench, to: &mut Bench) {
    (0..SHARDS).for_each(|shard| to.router.import_shard(&from.router.export_shard(shard), to.now));
}

#[test]
fn a_peer_that_applies_the_changes_reaches_the_same_decision() {
    let (mut ours, mut theirs) = (Bench::new(4), peer(4));
    let _running: Vec<_> = (0..10).map(|seed| ours.start(&chat(seed % 6, 3_000))).collect();
    deliver(&mut ours, &mut theirs);
    let facts = chat(3, 6_000);
    let decide = |bench: &mut Bench| bench.pick_with(&facts, |query| query.seed = 9).decision;
    assert_eq!(decide(&mut ours), decide(&mut theirs));
}

#[test]
fn a_living_writers_charges_stay_and_a_silent_ones_expire() {
    let (mut ours, mut theirs) = (Bench::new(1), peer(1));
    let _running = ours.start(&chat(1, 400));
    for _ in 0..20 {
        ours.wait(1_000);
        theirs.wait(1_000);
        deliver(&mut ours, &mut theirs);
    }
    assert_eq!(theirs.load(0).requests, 1);
    theirs.wait(5_100);
    assert_eq!(theirs.load(0).requests, 0);
}

#[test]
fn a_heartbeat_repairs_lost_changes_and_an_idle_writer_falls_silent() {
    let (mut ours, mut theirs) = (Bench::new(2), peer(2));
    let ended = ours.start_on(0, &chat(1, 400));
    deliver(&mut ours, &mut theirs);
    ours.complete(ended, 200);
    let unseen = ours.start_on(1, &chat(2, 400));
    ours.changes.clear();
    ours.wait(1_000);
    deliver(&mut ours, &mut theirs);
    assert_eq!((theirs.load(0), theirs.load(1)), (ours.load(0), ours.load(1)));

    ours.complete(unseen, 200);
    ours.wait(2_000);
    ours.changes.clear();
    ours.wait(10_000);
    assert_eq!(ours.changes, []);
}

#[test]
fn a_late_router_gets_prefixes_and_sessions_from_the_shards() {
    let (mut ours, mut theirs) = (Bench::new(4), peer(4));
    let prompt = chat(1, 4_000);
    let pick = ours.pick_with(&prompt, |query| query.session = Some(7));
    let flight = ours.begin(pick);
    let home = ours.complete(flight, 200);
    copy_index(&ours, &mut theirs);
    copy_index(&ours, &mut theirs);
    assert_eq!(theirs.router.index_len(), ours.router.index_len());
    assert_eq!(theirs.picks(&prompt), [home]);
    let session = theirs.pick_with(&chat(2, 400), |query| query.session = Some(7));
    assert_eq!(picked(&session.decision), home);
}

#[test]
fn shards_from_before_a_restart_bring_nothing_back() {
    let (mut ours, mut theirs) = (Bench::new(1), peer(1));
    let prompt = chat(1, 4_000);
    ours.serve(&prompt);
    theirs.observe([Signals { epoch: 9, ..idle(0) }]);
    copy_index(&ours, &mut theirs);
    assert_eq!(theirs.cached_on(0, &prompt), 0);
}

#[test]
fn the_index_is_bounded_and_keeps_the_newest() {
    let mut bench = Bench::new(1);
    let mut random = fastrand::Rng::with_seed(1);
    let prompt = chat(1, 4_000);
    for serial in 0..10_000 {
        let ticket = Ticket { writer: 9, serial };
        let charge = Charge { replica: id(0), prompt_tokens: 1, pending_tokens: 1 };
        let marks = (0..50).map(|_| random.u64(..)).collect();
        bench.router.apply(&Change::Placed { ticket, charge, marks }, bench.now);
        bench.router.apply(&Change::Released(ticket, Outcome::Served), bench.now);
        if serial == 9_000 {
            bench.serve(&prompt);
        }
    }
    assert!((160_000..=224_000).contains(&bench.router.index_len()));
    assert!(bench.cached_on(0, &prompt) >= 1_000);
}
