//! The fleet now, as `warmroute status`, the page and the metrics show it.

use serde::{Deserialize, Serialize};
use warmroute_core::fleet::{Replica, Role};
use warmroute_core::observation::{Freshness, Health, Latency, Observation};

use crate::millis;
use crate::replica::LatestScrape;
use crate::state::State;

/// All that the agent knows of the fleet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// The agent's version.
    pub version: String,
    /// Whether it serves gateways: it leads, and has had its first look at the fleet.
    pub ready: bool,
    /// Whether picks are only recorded.
    pub shadow: bool,
    /// Charges in the merged ledger.
    pub in_flight: usize,
    /// Entries in the merged prefix index.
    pub index_entries: usize,
    /// One per logical model.
    pub pools: Vec<PoolStatus>,
    /// The gateways connected.
    pub gateways: Vec<GatewayStatus>,
    /// Standing faults that belong to no one scrape.
    pub problems: Vec<String>,
}

/// One logical model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolStatus {
    /// Its name.
    pub model: String,
    /// Its Envoy cluster.
    pub id: String,
    /// Its routing targets.
    pub replicas: Vec<ReplicaStatus>,
}

/// One routing target. Its measurements are from the last good scrape, however old.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReplicaStatus {
    /// Its `ip:port`.
    pub endpoint: String,
    /// Its data-parallel rank.
    pub rank: Option<u32>,
    /// Its backend ref.
    pub backend_ref: String,
    /// Its engine, once known.
    pub engine: Option<String>,
    /// The engine's version.
    pub version: Option<String>,
    /// Its phases.
    pub role: Role,
    /// Its share of load.
    pub weight: u32,
    /// Whether it can serve.
    pub health: Health,
    /// How recent its telemetry is.
    pub freshness: Freshness,
    /// The age of that telemetry.
    pub age_ms: Option<u64>,
    /// How far its load figures are trusted, 0 to 1.
    pub confidence: Option<f64>,
    /// Rises when it restarts or clears its cache.
    pub epoch: u64,
    /// Requests that gateways have in flight on it.
    pub in_flight: u32,
    /// Their prompt tokens.
    pub resident_tokens: u64,
    /// Their uncached tokens that still wait for a first token.
    pub pending_tokens: u64,
    /// Requests waiting, by its own count.
    pub queue_depth: Option<u32>,
    /// Requests running, by its own count.
    pub active_requests: Option<u32>,
    /// The share of its KV cache in use.
    pub kv_usage: Option<f64>,
    /// Its recent prefix-cache hit rate.
    pub prefix_hit_rate: Option<f64>,
    /// Its recent time to first token.
    pub ttft: Option<Latency>,
    /// Its GPUs' utilisation.
    pub gpu_utilization: Option<f64>,
    /// Whether it gets no new requests.
    pub cordoned: bool,
    /// Whether it is cordoned and has nothing left to finish.
    pub drained: bool,
    /// Whether it is avoided for its recent failures.
    pub ejected: bool,
    /// What is wrong with it.
    pub problem: Option<Problem>,
    /// What would turn on a missing signal.
    pub hints: Vec<String>,
}

/// A fault and its remedy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    /// What happened.
    pub cause: String,
    /// What most likely mends it.
    pub fix: String,
}

/// One connected Envoy, as its running filter describes itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct GatewayStatus {
    /// Its name.
    pub name: String,
    /// The address that it connects from.
    pub peer: String,
    /// The filter's version.
    pub filter_version: String,
    /// The module's SHA-256.
    pub module_sha256: String,
    /// How long this stream has been open.
    pub connected_ms: u64,
}

impl Status {
    pub(super) fn of(state: &State) -> Self {
        let fleet = state.fleet();
        let pools = fleet.pools.iter().map(|pool| PoolStatus {
            model: pool.model.clone(),
            id: pool.id.clone(),
            replicas: (pool.replicas.iter())
                .map(|replica| ReplicaStatus::of(replica, state, fleet.settings.ttl_ms))
                .collect(),
        });
        let gateways = state.gateways().into_iter().map(|gateway| GatewayStatus {
            name: gateway.name,
            peer: gateway.peer.to_string(),
            filter_version: gateway.filter_version,
            module_sha256: gateway.module_sha256,
            connected_ms: millis(gateway.connected_at.elapsed()),
        });
        let (in_flight, index_entries) = {
            let router = state.router();
            (router.in_flight(), router.index_len())
        };
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ready: state.is_ready(),
            shadow: fleet.settings.shadow,
            in_flight,
            index_entries,
            pools: pools.collect(),
            gateways: gateways.collect(),
            problems: state.problems(),
        }
    }

    /// Each target once, though it may serve several models.
    pub(super) fn targets(&self) -> Vec<&ReplicaStatus> {
        let mut targets: Vec<_> = self.pools.iter().flat_map(|pool| &pool.replicas).collect();
        targets.sort_by_key(|replica| (&replica.endpoint, replica.rank));
        targets.dedup_by_key(|replica| (&replica.endpoint, replica.rank));
        targets
    }
}

impl ReplicaStatus {
    fn of(replica: &Replica, state: &State, ttl_ms: u64) -> Self {
        let (load, ejected) = {
            let router = state.router();
            (router.load(replica.id()), router.is_ejected(replica.id(), state.now()))
        };
        let mut status = Self {
            endpoint: replica.endpoint.clone(),
            rank: replica.rank,
            backend_ref: replica.backend_ref.clone(),
            role: replica.role,
            weight: replica.weight,
            in_flight: load.requests,
            resident_tokens: load.resident_tokens,
            pending_tokens: load.pending_tokens,
            cordoned: replica.cordoned,
            ejected,
            ..Self::default()
        };
        let telemetry = state.replica(&replica.endpoint).map(|watched| watched.telemetry());
        if let Some(telemetry) = &telemetry {
            status.add_telemetry(telemetry, ttl_ms);
        }
        // Other clients' requests count too: the operator wants to know that it is safe to stop.
        let busy = [status.queue_depth, status.active_requests].iter().flatten().any(|&n| n > 0);
        status.drained = status.cordoned
            && load.requests == 0
            && !(busy && status.freshness == Freshness::Fresh);
        status.problem = status.problem.take().or_else(|| status.inferred_problem());
        status
    }

    fn add_telemetry(&mut self, telemetry: &LatestScrape, ttl_ms: u64) {
        self.health = telemetry.health;
        self.age_ms = telemetry.age.map(millis);
        self.freshness = Freshness::of(self.age_ms, ttl_ms);
        self.epoch = telemetry.epoch;
        self.problem = (telemetry.error.as_ref())
            .map(|error| Problem { cause: error.cause.clone(), fix: error.fix.to_owned() });
        let Some(report) = &telemetry.report else { return };
        self.engine = Some(report.identity.engine.as_str().to_owned());
        self.version.clone_from(&report.identity.version);
        self.hints.clone_from(&report.hints);
        let Observation { queue_depth, active_requests, kv_usage, ref ranks, .. } =
            report.observation;
        (self.queue_depth, self.active_requests, self.kv_usage) = match self.rank {
            None => (queue_depth, active_requests, kv_usage),
            Some(rank) => (ranks.iter().find(|load| load.rank == rank))
                .map(|load| (load.queue_depth, load.active_requests, load.kv_usage))
                .unwrap_or_default(),
        };
        self.confidence = Some(report.observation.confidence);
        self.prefix_hit_rate = report.observation.prefix_hit_rate;
        self.ttft = report.observation.ttft;
        self.gpu_utilization = report.observation.gpu_utilization;
    }

    /// What is wrong when no scrape has failed.
    fn inferred_problem(&self) -> Option<Problem> {
        let (cause, fix) = match self.freshness {
            Freshness::Missing => {
                ("its first scrape has not ended", "wait for the scrape's time-out")
            }
            Freshness::Stale => (
                "a scrape is taking longer than the TTL",
                "check the engine's load, and that `ttl` is well above `scrape_period`",
            ),
            Freshness::Fresh if self.health == Health::Unhealthy => {
                ("the engine says that it is asleep", "wake it, or take it out of the config")
            }
            Freshness::Fresh if self.ejected => (
                "it failed several requests in a row",
                "check the engine's log; it is tried again by itself",
            ),
            Freshness::Fresh => return None,
        };
        Some(Problem { cause: cause.to_owned(), fix: fix.to_owned() })
    }
}
