//! `/metrics`. Every label's values come from the config or the fleet, never from a request.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use axum::extract::State as Shared;
use axum::response::{IntoResponse, Response};
use http::{StatusCode, header};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use warmroute_core::decision::Reason;
use warmroute_core::observation::{Freshness, Health};

use super::{ReplicaStatus, Status};
use crate::decisions::tally::{ModelTally, Totals};
use crate::state::State;

type Labels = Vec<(&'static str, String)>;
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

pub(super) async fn serve(Shared(state): Shared<Arc<State>>) -> Response {
    let (totals, models) = {
        let tally = state.decisions.tally();
        (tally.totals, tally.models.clone())
    };
    let unwritten = state.decisions.unwritten();
    let exposition = Exposition { status: Status::of(&state), totals, models, unwritten };
    let mut registry = Registry::with_prefix("warmroute");
    registry.register_collector(Box::new(exposition));
    let mut text = String::new();
    match prometheus_text::encode(&mut text, &registry) {
        Ok(()) => ([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

#[derive(Debug)]
struct Exposition {
    status: Status,
    totals: Totals,
    models: BTreeMap<String, ModelTally>,
    unwritten: u64,
}

impl Collector for Exposition {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        self.encode_agent(&mut encoder)?;
        self.encode_decisions(&mut encoder)?;
        self.encode_replicas(&mut encoder)
    }
}

impl Exposition {
    fn encode_agent(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let status = &self.status;
        let build = [(vec![("version", status.version.clone())], ConstGauge::new(1.0))];
        family(encoder, "build_info", "The agent's version.", MetricType::Gauge, build)?;
        for (name, help, value) in [
            ("ready", "Whether this agent serves gateways.", usize::from(status.ready)),
            ("gateways", "Gateways connected.", status.gateways.len()),
            (
                "problems",
                "Standing faults, such as a bad edit to the config.",
                status.problems.len(),
            ),
            ("index_entries", "Entries in the merged prefix index.", status.index_entries),
        ] {
            let metric = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            ConstGauge::new(value as f64).encode(metric)?;
        }
        Ok(())
    }

    fn encode_decisions(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let counts = self.models.iter().flat_map(|(model, tally)| {
            Reason::ALL.iter().zip(tally.reasons).map(|(reason, count)| {
                let labels = vec![("model", model.clone()), ("reason", reason.as_str().to_owned())];
                (labels, ConstCounter::new(count))
            })
        });
        family(encoder, "decisions", "Requests ended, by reason.", MetricType::Counter, counts)?;
        let ttfts =
            self.models.iter().map(|(m, tally)| (vec![("model", m.clone())], tally.ttft.clone()));
        let help = "From the decision to the first byte of a successful reply's body.";
        family(encoder, "time_to_first_token_seconds", help, MetricType::Histogram, ttfts)?;

        let Totals { predicted, observed, dropped, .. } = self.totals;
        for (name, help, value) in [
            ("predicted_cached_tokens", "Tokens predicted to be cached.", predicted.cached),
            ("predicted_prompt_tokens", "Prompt tokens of those predictions.", predicted.prompt),
            ("observed_cached_tokens", "Tokens that replies reported as cached.", observed.cached),
            ("observed_prompt_tokens", "Prompt tokens of those replies.", observed.prompt),
            ("records_dropped", "Decision records that gateways could not send.", dropped),
            ("records_unwritten", "Decision records that did not reach the file.", self.unwritten),
        ] {
            let metric = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            ConstCounter::new(value).encode(metric)?;
        }
        Ok(())
    }

    fn encode_replicas(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        // A target has one load however many models it serves, so only this series names them.
        let members = self.status.pools.iter().flat_map(|pool| {
            pool.replicas.iter().map(|replica| {
                let mut labels = target_labels(replica);
                labels.push(("model", pool.model.clone()));
                labels.push(("engine", replica.engine.clone().unwrap_or_default()));
                (labels, ConstGauge::new(1.0))
            })
        });
        family(
            encoder,
            "replica_info",
            "A replica's place in a pool.",
            MetricType::Gauge,
            members,
        )?;
        let targets = self.status.targets();
        for (name, help, value) in REPLICA_GAUGES {
            let series =
                targets.iter().filter_map(|r| Some((target_labels(r), ConstGauge::new(value(r)?))));
            family(encoder, name, help, MetricType::Gauge, series)?;
        }
        Ok(())
    }
}

fn target_labels(replica: &ReplicaStatus) -> Labels {
    let rank = replica.rank.map(|rank| ("rank", rank.to_string()));
    [("replica", replica.endpoint.clone())].into_iter().chain(rank).collect()
}

fn family(
    encoder: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    kind: MetricType,
    series: impl IntoIterator<Item = (Labels, impl EncodeMetric)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, kind)?;
    series
        .into_iter()
        .try_for_each(|(labels, metric)| metric.encode(family.encode_family(&labels)?))
}
