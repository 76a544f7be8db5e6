//! A disaggregated front end picks its own workers, so it is one replica with their load.

use std::ops::Add;

use warmroute_core::observation::{Health, Latency, Observation};

use crate::error::ScrapeError;
use crate::reading::mean;
use crate::report::Report;

/// Feeds `workers` into the front end's report. With none answering, its telemetry goes stale.
pub(crate) fn combine(
    mut front: Report,
    workers: Vec<Result<Report, ScrapeError>>,
) -> Result<Report, ScrapeError> {
    let reports: Vec<&Report> = workers.iter().flatten().collect();
    let errors = || workers.iter().filter_map(|worker| worker.as_ref().err());
    if let Some(error) = errors().next().filter(|_| reports.is_empty()) {
        let cause = format!("no worker answers: {error}");
        return Err(ScrapeError { cause, health: Health::Healthy, ..error.clone() });
    }
    let all = || reports.iter().map(|report| &report.observation);
    let slowest = |field: fn(&Observation) -> Option<Latency>| {
        all().filter_map(field).max_by(|a, b| a.mean_seconds.total_cmp(&b.mean_seconds))
    };
    front.observation = Observation {
        health: front.observation.health,
        queue_depth: all().filter_map(|o| o.queue_depth).reduce(u32::saturating_add),
        active_requests: all().filter_map(|o| o.active_requests).reduce(u32::saturating_add),
        kv_usage: mean(all().filter_map(|o| o.kv_usage)),
        kv_usage_max: all().filter_map(|o| o.kv_usage_max).reduce(f64::max),
        kv_capacity_tokens: all().filter_map(|o| o.kv_capacity_tokens).reduce(Add::add),
        kv_block_tokens: all().find_map(|o| o.kv_block_tokens),
        prefix_caching: all().filter_map(|o| o.prefix_caching).reduce(|a, b| a || b),
        // Only the prefill side looks prompts up.
        prefix_hit_rate: all().filter_map(|o| o.prefix_hit_rate).reduce(f64::max),
        gpu_utilization: mean(all().filter_map(|o| o.gpu_utilization)),
        memory_pressure: mean(all().filter_map(|o| o.memory_pressure)),
        ttft: slowest(|o| o.ttft),
        tpot: slowest(|o| o.tpot),
        e2e: slowest(|o| o.e2e),
        confidence: all().map(|o| o.confidence).sum::<f64>() / workers.len() as f64,
        ..Observation::default()
    };
    let identity = &mut front.identity;
    if identity.served_models.is_empty()
        && let Some(worker) = reports.first()
    {
        identity.served_models.clone_from(&worker.identity.served_models);
    }
    let shortest = reports.iter().filter_map(|worker| worker.identity.context_length).min();
    identity.context_length = identity.context_length.or(shortest);
    identity.takes_rank_header = false;
    front.restarted |= reports.iter().all(|worker| worker.restarted);
    front.hidden_queue = reports.iter().map(|w| w.hidden_queue).fold(0, u32::saturating_add);
    let failures = errors().map(|error| format!("a worker does not answer: {error}"));
    for hint in failures.chain(reports.iter().flat_map(|worker| worker.hints.iter().cloned())) {
        if !front.hints.contains(&hint) {
            front.hints.push(hint);
        }
    }
    Ok(front)
}
