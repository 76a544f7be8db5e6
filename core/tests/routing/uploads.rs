//! What is read from a request's headers, and how long its body is held.

use warmroute_core::head::{Head, Kind};
use warmroute_core::hold::{Upload, Verdict};
use warmroute_core::request::{RequestFacts, id_hash};
use warmroute_core::settings::Settings;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::bench::*;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const CHAT: (&str, &str) = (":path", "/v1/chat/completions");
const GZIP: (&str, &str) = ("content-encoding", "gzip");

fn read(all: &[(&str, &str)]) -> Head {
    let all = all.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes()));
    match Kind::of(all, &Settings::default(), |_| true) {
        Kind::Inference(head) => head,
        other => panic!("{other:?}"),
    }
}

fn facts_from(all: &[(&str, &str)]) -> RequestFacts {
    let mut facts = RequestFacts::default();
    read(all).complete(&mut facts);
    facts
}

fn two_pools() -> Bench {
    let mut bench = Bench::new(1);
    bench.edit(|fleet| fleet.pools.push(pool("other", [1])));
    bench
}

/// The verdict on `size` bytes that begin with `start`, while `others` more are held.
fn verdict(bench: &Bench, start: &str, size: usize, others: usize) -> Verdict {
    let head = read(&[CHAT]);
    let mut upload = Upload::begin(&head, &bench.router).unwrap();
    upload.grow(size, |scanner| {
        scanner.feed(start.as_bytes());
        true
    });
    upload.verdict(&head, &bench.router, size + others, 32 * MIB)
}

fn status(verdict: Verdict) -> Option<u16> {
    match verdict {
        Verdict::CutShort(refusal) => Some(refusal.status),
        Verdict::Wait | Verdict::PickEarly => None,
    }
}

#[test]
fn an_unread_body_counts_up_to_a_cap_and_an_opaque_one_is_not_measured() {
    let long = ("content-length", "9000000");
    assert_eq!(facts_from(&[CHAT, ("content-length", "900")]).prompt_bytes, 900);
    assert_eq!(facts_from(&[CHAT, long]).prompt_bytes, 128 << 10);
    for opaque in [GZIP, ("content-type", "Multipart/form-data")] {
        assert_eq!(facts_from(&[CHAT, long, opaque]).prompt_bytes, 0);
    }
}

#[test]
fn a_path_can_name_a_stored_response() {
    for path in ["/v1/responses/resp_1?stream=true", "/v1/responses/resp_1/cancel"] {
        assert_eq!(facts_from(&[(":path", path)]).previous_response, Some(id_hash(b"resp_1")));
    }
    assert_eq!(facts_from(&[(":path", "/v1/responses")]).previous_response, None);
}

#[test]
fn ids_are_cut_for_records_but_a_session_is_known_by_all_of_its_id() {
    let long = text(1, 300);
    let head = read(&[CHAT, ("x-request-id", long.as_str()), ("x-session-id", long.as_str())]);
    assert_eq!(head.request_id.as_str(), &long[..256]);
    assert_eq!(head.session_id.as_deref(), Some(&long[..256]));
    let facts = RequestFacts::default();
    assert_eq!(head.query(&facts, 0).session, Some(id_hash(long.as_bytes())));
}

#[test]
fn an_opaque_body_is_held_only_if_it_has_a_pool() {
    let head = read(&[CHAT, GZIP]);
    assert!(Upload::begin(&head, &Bench::new(1).router).is_some());
    assert!(Upload::begin(&head, &two_pools().router).is_none());
}

#[test]
fn a_large_body_is_held_only_until_its_pool_is_known() {
    let (one, two, named) = (Bench::new(1), two_pools(), r#"{"model":"m","#);
    assert_eq!(verdict(&one, "{", 4 * MIB, 0), Verdict::PickEarly);
    assert_eq!(verdict(&two, named, 4 * MIB - 1, 0), Verdict::Wait);
    assert_eq!(verdict(&two, named, 4 * MIB, 0), Verdict::PickEarly);
    assert_eq!(verdict(&two, "{", 32 * MIB - 1, 0), Verdict::Wait);
    assert_eq!(status(verdict(&two, "{", 32 * MIB, 0)), Some(413));
}

#[test]
fn large_bodies_leave_a_reserve_for_ordinary_ones_and_small_ones_need_no_budget() {
    let two = two_pools();
    assert_eq!(verdict(&two, "{", 5 * MIB, 123 * MIB), Verdict::Wait);
    assert_eq!(status(verdict(&two, "{", 5 * MIB, 124 * MIB)), Some(503));
    assert_eq!(verdict(&two, "{", MIB, 159 * MIB), Verdict::Wait);
    assert_eq!(status(verdict(&two, "{", MIB, 160 * MIB)), Some(503));
    assert_eq!(verdict(&two, r#"{"model":"m","#, MIB, 160 * MIB), Verdict::PickEarly);
    assert_eq!(verdict(&two, "{", 64 * KIB, 160 * MIB), Verdict::Wait);
}
