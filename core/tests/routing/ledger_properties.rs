//! The ledger under any order of events, against a plain map.

use std::collections::BTreeMap;

use proptest::prelude::*;
use warmroute_core::change::{Change, Charge, Outcome, Ticket};
use warmroute_core::router::Load;

use crate::bench::*;

const REPLICAS: usize = 3;

/// A ticket always stands for the same request, so its charge follows from it.
fn charge_of(ticket: Ticket) -> Charge {
    let size = (ticket.writer * 100 + ticket.serial) as u32;
    Charge {
        replica: id(ticket.serial as usize % REPLICAS),
        prompt_tokens: size * 2,
        pending_tokens: size,
    }
}

fn any_change() -> impl Strategy<Value = Change> {
    let ticket = || (10..13_u64, 0..8_u64).prop_map(|(writer, serial)| Ticket { writer, serial });
    let heartbeat =
        (10..13_u64, prop::collection::btree_set(0..8_u64, 0..6)).prop_map(|(writer, serials)| {
            let charges =
                serials.into_iter().map(|serial| (serial, charge_of(Ticket { writer, serial })));
            Change::Heartbeat { writer, charges: charges.collect() }
        });
    let outcome = prop::sample::select(vec![Outcome::Neutral, Outcome::Served, Outcome::Failed]);
    prop_oneof![
        3 => ticket().prop_map(|ticket| Change::Placed { ticket, charge: charge_of(ticket), marks: vec![2, 2, 4] }),
        2 => ticket().prop_map(Change::Prefilled),
        3 => (ticket(), outcome).prop_map(|(ticket, outcome)| Change::Released(ticket, outcome)),
        1 => heartbeat,
    ]
}

fn apply_to_model(model: &mut BTreeMap<Ticket, Charge>, change: &Change) {
    match change {
        Change::Placed { ticket, charge, .. } => _ = model.entry(*ticket).or_insert(*charge),
        Change::Prefilled(ticket) => {
            _ = model.entry(*ticket).and_modify(|charge| charge.pending_tokens = 0)
        }
        Change::Released(ticket, _) => _ = model.remove(ticket),
        Change::Heartbeat { writer, charges } => {
            let listed = |serial| charges.iter().any(|(listed, _)| *listed == serial);
            model.retain(|ticket, _| ticket.writer != *writer || listed(ticket.serial));
            for &(serial, charge) in charges {
                model.entry(Ticket { writer: *writer, serial }).or_insert(charge);
            }
        }
        Change::Pinned { .. } => {}
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn loads_are_the_sum_of_the_live_charges_and_end_at_zero(
        changes in prop::collection::vec(any_change(), 0..120),
    ) {
        let mut bench = Bench::new(REPLICAS);
        let mut model = BTreeMap::new();
        for change in &changes {
            bench.router.apply(change, bench.now);
            apply_to_model(&mut model, change);
            for replica in 0..REPLICAS {
                let mut expected = Load::default();
                for charge in model.values().filter(|charge| charge.replica == id(replica)) {
                    expected.requests += 1;
                    expected.resident_tokens += u64::from(charge.prompt_tokens);
                    expected.pending_tokens += u64::from(charge.pending_tokens);
                }
                prop_assert_eq!(bench.load(replica), expected);
            }
        }
        bench.wait(5_100);
        prop_assert_eq!(bench.router.in_flight(), 0);
        prop_assert!((0..REPLICAS).all(|replica| bench.load(replica) == Load::default()));
    }
}
