//! Snapshots and changes: whatever decodes can be fed to a router, which goes on picking from its
//! own fleet without a panic, and releases what it charged.
#![no_main]

use prost::Message;
use warmroute_core::change::{Change, IndexShard};
use warmroute_core::fleet::{Fleet, Pool, Replica, ReplicaId};
use warmroute_core::flight::Flight;
use warmroute_core::observation::{Health, Signals};
use warmroute_core::pick::Query;
use warmroute_core::request::{Api, Mark, RequestFacts, Usage};
use warmroute_core::router::{Router, SHARDS};
use warmroute_wire::{decode_change, decode_record, encode_change, encode_record, v1};

/// Too large for the fuzzer to guess, so no decoded change is the router's own.
const WRITER: u64 = 0x7A31_9C55_E2D4_6B08;

fn replica(number: u64) -> Replica {
    Replica { endpoint: format!("127.0.0.1:{}", 8000 + number), ..Replica::default() }
}

/// Points most ids at the starting fleet, which random ones would never hit.
fn aim(id: &mut ReplicaId) {
    if id.0 % 4 < 3 {
        *id = replica(id.0 % 4).id();
    }
}

fn fresh_router() -> Router {
    let replicas = Vec::from_iter((0..3).map(replica));
    let healthy = |replica: &Replica| Signals {
        replica: replica.id(),
        health: Health::Healthy,
        age_ms: Some(0),
        ..Signals::default()
    };
    let signals = Vec::from_iter(replicas.iter().map(healthy));
    let pool = Pool { id: "pool_m".into(), model: "m".into(), replicas, ..Pool::default() };
    let mut router = Router::new(WRITER);
    router.set_fleet(Fleet { pools: vec![pool], ..Fleet::default() }, 0);
    router.observe(&signals, 0);
    router
}

fn take_in(router: &mut Router, message: v1::AgentMessage, now: u64) {
    if let Some(fleet) = message.fleet {
        router.set_fleet(fleet.into(), now);
    }
    let mut signals: Vec<Signals> = message.observations.unwrap_or_default().into();
    signals.iter_mut().for_each(|signals| aim(&mut signals.replica));
    router.observe(&signals, now);
    for mut change in message.changes.iter().filter_map(|bytes| decode_change(bytes)) {
        assert_eq!(decode_change(&encode_change(&change)).as_ref(), Some(&change));
        match &mut change {
            Change::Placed { charge, .. } => aim(&mut charge.replica),
            Change::Pinned { replica, .. } => aim(replica),
            Change::Heartbeat { charges, .. } => {
                charges.iter_mut().for_each(|(_, charge)| aim(&mut charge.replica));
            }
            Change::Prefilled(_) | Change::Released(..) => {}
        }
        router.apply(&change, now);
    }
    for mut shard in message.index.into_iter().map(IndexShard::from) {
        shard.replicas.iter_mut().for_each(|(id, _)| aim(id));
        router.import_shard(&shard, now);
    }
}

fn serve(router: &mut Router, now: u64) {
    let marks = vec![Mark { hash: 2, offset: 4096, boundary: true }];
    let facts =
        RequestFacts { model: Some("m".into()), marks, prompt_bytes: 4096, ..Default::default() };
    let query = Query { session: Some(1), ..Query::new(&facts, Some(Api::Chat), now) };
    let pick = router.pick(&query, now);
    let known = || router.fleet().pools.iter().flat_map(|pool| &pool.replicas);
    assert!(pick.destinations().iter().all(|to| known().any(|replica| replica.endpoint == *to)));

    let (before, out) = (router.in_flight(), &mut Vec::new());
    let upstream = pick.destinations().last().map(|endpoint| endpoint.to_string());
    let mut flight = Flight::begin(router, pick, now, out);
    flight.responded(router, upstream.as_deref(), 200, now + 1, out);
    flight.first_token(router, now + 2, out);
    let record = flight.finish(router, Usage::default(), now + 3, out);
    assert!(decode_record(&encode_record(record)).is_some());
    assert_eq!(router.in_flight(), before);
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    decode_record(input);
    let (mut router, mut now, mut rest) = (fresh_router(), 0, input);
    while let Ok(message) = v1::AgentMessage::decode_length_delimited(&mut rest) {
        // The acknowledgement means nothing to a router, so it sets the clock, in either direction.
        now = u64::from(message.acknowledged as u32);
        take_in(&mut router, message, now);
        router.tick(now, &mut Vec::new());
        serve(&mut router, now);
    }
    let mut copy = fresh_router();
    for shard in 0..SHARDS {
        copy.import_shard(&router.export_shard(shard), now);
    }
    serve(&mut copy, now);
});
