//! Unlisted refs as a watcher's stream spells them for release 0.1.0.
//!
//! That release has no `unlisted_refs`. Its agents send, and its watchers expect, a replica with no
//! endpoint for each such ref.

use warmroute_core::fleet::{Fleet, Replica};

/// The fleet to send to a watcher of any release.
pub(crate) fn add(mut fleet: Fleet) -> Fleet {
    for pool in &mut fleet.pools {
        let placeholder =
            |name: &String| Replica { backend_ref: name.clone(), ..Replica::default() };
        pool.replicas.extend(pool.unlisted_refs.iter().map(placeholder));
    }
    fleet
}

/// The fleet that an agent of any release meant.
pub(crate) fn remove(mut fleet: Fleet) -> Fleet {
    for pool in &mut fleet.pools {
        for placeholder in pool.replicas.extract_if(.., |replica| replica.endpoint.is_empty()) {
            if !pool.unlisted_refs.contains(&placeholder.backend_ref) {
                pool.unlisted_refs.push(placeholder.backend_ref);
            }
        }
    }
    fleet
}

#[cfg(test)]
mod tests {
    use warmroute_core::fleet::Pool;
    use warmroute_wire::v1;

    use super::*;

    #[test]
    fn an_unlisted_ref_crosses_the_wire_with_or_without_its_field() {
        let listed =
            Replica { backend_ref: "listed".into(), endpoint: "a:1".into(), ..Replica::default() };
        let pool = Pool {
            replicas: vec![listed],
            unlisted_refs: vec!["unknown".into()],
            ..Pool::default()
        };
        let fleet = Fleet { pools: vec![pool], ..Fleet::default() };
        let mut sent = v1::Fleet::from(add(fleet.clone()));
        assert_eq!(remove(sent.clone().into()), fleet);

        // This is all that 0.1.0 reads or writes.
        sent.pools[0].unlisted_refs.clear();
        let replicas = sent.pools[0].replicas.iter().map(|it| [&*it.backend_ref, &*it.endpoint]);
        assert_eq!(Vec::from_iter(replicas), [["listed", "a:1"], ["unknown", ""]]);
        assert_eq!(remove(sent.into()), fleet);
    }
}
