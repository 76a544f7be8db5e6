//! Tells a ref whose replicas are not known from one that has none.
//!
//! An agent that starts while DNS or Kubernetes is down has no last known set, but its gateways
//! do. So the fleet that watchers get marks each such ref with a gap: a replica with no endpoint.

use std::collections::HashSet;

use warmroute_config::Config;
use warmroute_core::fleet::{Fleet, Replica, pool_id};

use crate::discovery::fleet::FoundBySource;

/// `fleet`, with a gap for each ref whose source has never answered.
pub(crate) fn mark(mut fleet: Fleet, config: &Config, found: &FoundBySource<'_>) -> Fleet {
    for model in &config.models {
        for backend in model.backends.iter().filter(|it| !found.contains_key(&it.source)) {
            let id = pool_id(&model.name);
            if let Some(pool) = fleet.pools.iter_mut().find(|pool| pool.id == id) {
                let backend_ref = backend.name.clone();
                pool.replicas.push(Replica { backend_ref, ..Replica::default() });
            }
        }
    }
    fleet
}

/// A watched fleet, in which each ref that the agent knows nothing of keeps the replicas that it
/// had in `last`.
pub fn fill_gaps(watched: &Fleet, last: Option<&Fleet>) -> Fleet {
    let mut fleet = watched.clone();
    for pool in &mut fleet.pools {
        let (gaps, known): (Vec<Replica>, Vec<Replica>) =
            std::mem::take(&mut pool.replicas).into_iter().partition(|it| it.endpoint.is_empty());
        let listed: HashSet<&String> = known.iter().map(|replica| &replica.endpoint).collect();
        let before = last.and_then(|last| last.pools.iter().find(|old| old.id == pool.id));
        let kept: Vec<Replica> = (before.into_iter().flat_map(|old| &old.replicas))
            .filter(|old| gaps.iter().any(|gap| gap.backend_ref == old.backend_ref))
            .filter(|old| !listed.contains(&old.endpoint))
            .cloned()
            .collect();
        pool.replicas = known.into_iter().chain(kept).collect();
    }
    fleet
}

#[cfg(test)]
mod tests {
    use warmroute_core::fleet::Pool;

    use super::*;

    fn fleet(replicas: &[(&str, &str)]) -> Fleet {
        let replicas = replicas.iter().map(|&(name, endpoint)| Replica {
            backend_ref: name.into(),
            endpoint: endpoint.into(),
            ..Replica::default()
        });
        let pool = Pool { replicas: replicas.collect(), ..Pool::default() };
        Fleet { pools: vec![pool], ..Fleet::default() }
    }

    #[test]
    fn only_a_ref_with_a_gap_keeps_its_replicas() {
        let last = fleet(&[("unknown", "a:1"), ("unknown", "b:1"), ("emptied", "c:1")]);
        let watched = fleet(&[("listed", "b:1"), ("unknown", "")]);
        assert_eq!(
            fill_gaps(&watched, Some(&last)),
            fleet(&[("listed", "b:1"), ("unknown", "a:1")])
        );
        assert_eq!(fill_gaps(&watched, None), fleet(&[("listed", "b:1")]));
    }
}
