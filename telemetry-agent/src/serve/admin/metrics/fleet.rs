//! Gauges of the agent, its pools and their replicas.

use std::fmt;

use prometheus_client::encoding::DescriptorEncoder;
use warmroute_core::observation::{Freshness, Health};
use warmroute_core::outcome::Outcome;

use super::{Labels, gauges, label};
use crate::serve::admin::{PoolStatus, ReplicaStatus, Status};

const FAULTS: [Outcome; 4] = [Outcome::Busy, Outcome::Refused, Outcome::Failed, Outcome::Stalled];

type PoolGauge = (&'static str, &'static str, fn(&PoolStatus) -> f64);

/// A pool with no replica has these too, so that an autoscaler can start its first.
const POOL_GAUGES: [PoolGauge; 5] = [
    ("pool_waiting_requests", "Requests waiting at gateways.", |p| p.waiting.into()),
    ("pool_longest_wait_seconds", "How long the oldest of them has waited.", |p| {
        p.longest_wait_ms as f64 / 1e3
    }),
    ("pool_saturation", "The share of ready replicas with enough waiting to stay busy.", |p| {
        p.saturation
    }),
    ("pool_ready_replicas", "Replicas that can be given a request.", |p| p.ready_replicas as f64),
    ("pool_in_flight_requests", "Requests that gateways have in flight on its replicas.", |p| {
        p.replicas.iter().fold(0.0, |sum, replica| sum + f64::from(replica.in_flight))
    }),
];

type ReplicaGauge = (&'static str, &'static str, fn(&ReplicaStatus) -> Option<f64>);

/// An unknown value has no series, and neither has a measurement that is stale.
const REPLICA_GAUGES: [ReplicaGauge; 11] = [
    ("replica_fresh", "Whether its telemetry is within the TTL.", |r| Some(is_fresh(r).into())),
    ("replica_healthy", "Whether it can serve.", |r| {
        (r.health != Health::Unknown).then(|| (r.health == Health::Healthy).into())
    }),
    ("replica_ejected", "Whether it is avoided for failing requests.", |r| Some(r.ejected.into())),
    ("replica_cordoned", "Whether it is cordoned.", |r| Some(r.cordoned.into())),
    ("replica_telemetry_age_seconds", "Time since its last good scrape.", |r| {
        r.age_ms.map(|age| age as f64 / 1e3)
    }),
    ("replica_in_flight_requests", "Requests that gateways have in flight on it.", |r| {
        Some(r.in_flight.into())
    }),
    ("replica_queued_requests", "Requests waiting, by its own count.", |r| {
        r.queue_depth.filter(|_| is_fresh(r)).map(f64::from)
    }),
    ("replica_active_requests", "Requests running, by its own count.", |r| {
        r.active_requests.filter(|_| is_fresh(r)).map(f64::from)
    }),
    ("replica_kv_usage_ratio", "The share of its KV cache in use.", |r| {
        r.kv_usage.filter(|_| is_fresh(r))
    }),
    ("replica_prefix_hit_ratio", "Its prefix-cache hit rate over the last minute.", |r| {
        r.prefix_hit_rate.filter(|_| is_fresh(r))
    }),
    ("replica_gpu_utilization_ratio", "Its GPUs' utilisation.", |r| {
        r.gpu_utilization.filter(|_| is_fresh(r))
    }),
];

fn is_fresh(replica: &ReplicaStatus) -> bool {
    replica.freshness == Freshness::Fresh
}

pub(super) fn encode(encoder: &mut DescriptorEncoder, status: &Status) -> fmt::Result {
    gauges(
        encoder,
        "build_info",
        "The agent's version.",
        [(label("version", &status.version), 1.0)],
    )?;
    for (name, help, value) in [
        ("ready", "Whether this agent serves gateways.", usize::from(status.ready)),
        ("shadow", "Whether picks are only recorded.", usize::from(status.shadow)),
        ("gateways", "Gateways connected; a picker in use counts as one.", status.gateways.len()),
        ("problems", "Standing faults, such as a bad edit to the config.", status.problems.len()),
        ("index_entries", "Entries in the merged prefix index.", status.index_entries),
    ] {
        gauges(encoder, name, help, [(Labels::new(), value as f64)])?;
    }
    for (name, help, value) in POOL_GAUGES {
        let series = status.pools.iter().map(|pool| (label("model", &pool.model), value(pool)));
        gauges(encoder, name, help, series)?;
    }
    encode_replicas(encoder, status)
}

fn encode_replicas(encoder: &mut DescriptorEncoder, status: &Status) -> fmt::Result {
    // A target has one load however many models it serves, so only this series names them.
    let members = status.pools.iter().flat_map(|pool| {
        pool.replicas.iter().map(|replica| {
            let engine = label("engine", replica.engine.as_deref().unwrap_or_default());
            ([target_labels(replica), label("model", &pool.model), engine].concat(), 1.0)
        })
    });
    gauges(encoder, "replica_info", "A replica's place in a pool.", members)?;

    let targets = status.targets();
    for (name, help, value) in REPLICA_GAUGES {
        let series = targets.iter().filter_map(|r| Some((target_labels(r), value(r)?)));
        gauges(encoder, name, help, series)?;
    }
    let faults = targets.iter().flat_map(|replica| {
        FAULTS.map(|outcome| {
            let has_it = replica.fault.as_ref().is_some_and(|fault| fault.outcome == outcome);
            ([target_labels(replica), label("outcome", outcome.as_str())].concat(), has_it.into())
        })
    });
    gauges(
        encoder,
        "replica_fault",
        "Whether it has had this fault since it last served.",
        faults,
    )?;
    let sizes = targets.iter().flat_map(|replica| {
        [("reported", replica.cache.reported_tokens), ("learned", replica.cache.learned_tokens)]
            .into_iter()
            .filter_map(|(source, tokens)| {
                Some(([target_labels(replica), label("source", source)].concat(), tokens? as f64))
            })
    });
    gauges(encoder, "replica_cache_tokens", "The size of its cache.", sizes)
}

fn target_labels(replica: &ReplicaStatus) -> Labels {
    let rank = replica.rank.map(|rank| ("rank", rank.to_string()));
    [("replica", replica.endpoint.clone())].into_iter().chain(rank).collect()
}
