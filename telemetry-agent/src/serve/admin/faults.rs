//! Lists what requests have shown to be wrong with replicas, and logs each fault once.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use warmroute_core::fleet::ReplicaId;
use warmroute_problems::Reporter;

use super::{PoolStatus, ReplicaStatus, Status};
use crate::decisions::inert;
use crate::decisions::tally::Agreement;
use crate::state::State;

const PERIOD: Duration = Duration::from_millis(500);

/// What a standing problem is about. Its wording may change while it lasts.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Fault { replica: String },
    Reuse { endpoint: String },
}

/// Also tells the decision store each replica's cache size, since both come from the status.
pub(crate) async fn keep_reporting(state: Arc<State>) {
    let mut standing: BTreeMap<Subject, Reporter> = BTreeMap::new();
    loop {
        let status = Status::of(&state);
        let sizes =
            status.targets().into_iter().map(|r| (ReplicaId::of(&r.endpoint, r.rank), r.cache));
        state.decisions.set_cache_sizes(HashMap::from_iter(sizes));

        let agreements = state.decisions.tally().agreements.clone();
        let found = find(&status, &agreements);
        for (ended, _) in standing.extract_if(.., |subject, _| !found.contains_key(subject)) {
            match ended {
                Subject::Fault { replica } => tracing::info!(replica, "its fault has ended"),
                Subject::Reuse { endpoint } => {
                    tracing::info!(
                        replica = endpoint,
                        "its reuse no longer differs from the prediction"
                    )
                }
            }
        }
        for (subject, problem) in found {
            let reporter = standing.entry(subject).or_insert_with(|| state.reporter());
            reporter.add("replica", &problem, || tracing::warn!("{}", inert(&problem)));
        }
        tokio::time::sleep(PERIOD).await;
    }
}

fn find(status: &Status, agreements: &BTreeMap<String, Agreement>) -> BTreeMap<Subject, String> {
    let mut found = BTreeMap::new();
    for pool in &status.pools {
        for replica in &pool.replicas {
            let ReplicaStatus { endpoint, backend_ref, .. } = replica;
            if let Some(fault) = replica.lasting_fault() {
                let (name, condition, fix) = (replica.name(), &fault.condition, &fault.fix);
                let problem = format!("{name} (ref {backend_ref}) is {condition}: {fix}");
                found.insert(Subject::Fault { replica: name }, problem);
            }
            if let Some(seen) = agreements.get(endpoint).filter(|seen| seen.is_broken) {
                let problem = format!(
                    "{endpoint} (ref {backend_ref}) reuses {:.0}% of prompts where {:.0}% is predicted: {}",
                    seen.actual * 100.0,
                    seen.predicted * 100.0,
                    likely_cause(seen, replica, has_agreeing_replica(pool, agreements)),
                );
                found.insert(Subject::Reuse { endpoint: endpoint.clone() }, problem);
            }
        }
    }
    found
}

fn has_agreeing_replica(pool: &PoolStatus, agreements: &BTreeMap<String, Agreement>) -> bool {
    pool.replicas.iter().filter_map(|r| agreements.get(&r.endpoint)).any(Agreement::holds)
}

fn likely_cause(seen: &Agreement, replica: &ReplicaStatus, peers_agree: bool) -> &'static str {
    if seen.actual > seen.predicted {
        "its cache is probably larger than it reports (set `cache_tokens` on its ref), \
         or it gets the same prompts from outside these gateways"
    } else if seen.actual > seen.predicted / 4.0 {
        "its cache probably holds less than it reports (set `cache_tokens` on its ref), \
         or traffic from outside these gateways evicts it"
    } else if replica.prefix_caching == Some(true) {
        "prefix caching is on, so the prompt probably changes at its start after it leaves the \
         gateway; look for a time or an id in the chat template, or a proxy that adds one"
    } else if peers_agree {
        "other replicas get their hits, so prefix caching is probably off there; turn it on"
    } else {
        "prefix caching is probably off, or else the prompt changes at its start after it leaves \
         the gateway, as with a time in the chat template"
    }
}
