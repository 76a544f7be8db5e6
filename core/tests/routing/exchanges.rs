//! A request's life, as every host drives it.

use warmroute_core::exchange::{Action, Arrival, Body, End, Exchange, Fallback};
use warmroute_core::head::Head;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::bench::*;

/// The status with which a body is refused that reaches its host's limit without naming a model.
fn refusal_of_a_long_body(bench: &mut Bench, fallback: Fallback) -> Option<u16> {
    let arrival = Arrival::new(1, Head::default(), fallback, 0);
    let (mut exchange, _) =
        Exchange::open(arrival, Body::Coming { limit: 1_000 }, &mut bench.router, bench.now);
    exchange.read_body(format!(r#"{{"prompt":"{}"#, text(1, 1_000)).as_bytes());
    exchange.body_arrived(false, &mut bench.router, bench.now);
    let dispatch = bench.router.dispatch(bench.now).unwrap();
    match exchange.dispatched(dispatch, &mut bench.router, bench.now) {
        Action::Answer(answer) => Some(answer.status),
        Action::Forward(_) => None,
    }
}

#[test]
fn a_body_that_was_cut_short_is_blamed_only_when_no_pool_could_be_told() {
    let mut bench = Bench::new(1);
    bench.edit(|fleet| {
        fleet.pools.push(pool("other", [1]));
        fleet.settings.max_requests_per_replica = Some(1);
    });
    let _running = bench.start(&chat(1, 400));
    let hosts = [Fallback::HostBalancer, Fallback::BestEffort, Fallback::HostRoutes];
    let refusals = |bench: &mut Bench| hosts.map(|host| refusal_of_a_long_body(bench, host));
    assert_eq!(refusals(&mut bench), [Some(413), Some(413), None]);
    bench.edit(|fleet| fleet.pools[0].catch_all = true);
    assert_eq!(refusals(&mut bench), [Some(429); 3]);
}

#[test]
fn a_request_that_ends_while_it_waits_is_never_dispatched() {
    let mut bench = Bench::new(1);
    let arrival = Arrival::new(1, Head::default(), Fallback::HostBalancer, 0);
    let (mut exchange, _) = Exchange::open(arrival, Body::Unread, &mut bench.router, bench.now);
    assert!(exchange.is_held());
    exchange.end(End::ClientLeft, &mut bench.router, bench.now, 0);
    assert!(bench.router.dispatch(bench.now).is_none());
    assert_eq!(bench.router.in_flight(), 0);
}
