//! SGLang. Load comes from `/v1/loads` where that exists, since it needs no flag and is newer
//! than the gauges; `/metrics` then adds latency and reuse at a slower pace.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;
use warmroute_config::EngineKind;
use warmroute_core::fleet::Role;
use warmroute_core::request::Api;

use super::{Unread, cache_tiers, excess, label_values, own_metrics, quantity, text};
use crate::detect::tokens;
use crate::error::{Fault, ScrapeError};
use crate::histogram::Histogram;
use crate::http::{Http, Reply};
use crate::prometheus::Metrics;
use crate::reading::{Counters, MAX_RANKS, Rank, Reading, add};
use crate::report::Identity;

/// Never `/health`: it generates a token and takes a second.
pub(super) const HEALTH: &[&str] = &["/ready", "/v1/models"];

const METRICS_PERIOD: Duration = Duration::from_secs(1);
/// How soon `/v1/loads` is tried again after a reply that was neither loads nor a refusal.
const LOADS_RETRY: Duration = Duration::from_secs(2);
const METRICS_OFF: &str = "no latency or hit rate: start SGLang with --enable-metrics";
/// The gauges move only every 40 decode steps, and every 30 s when idle.
const GAUGE_CONFIDENCE: f64 = 0.8;

/// What is known of `/v1/loads`.
#[derive(Clone, Copy, Default, PartialEq)]
enum Loads {
    #[default]
    Untried,
    /// It has never given loads, and last gave something else at this time.
    Doubtful(Instant),
    Present,
    Absent,
}

#[derive(Default)]
pub(crate) struct Sglang {
    loads: Loads,
    dp_size: u32,
    /// Whether several processes answer, each with a start time of its own.
    has_many_servers: bool,
    started_at: Option<f64>,
    page_size: Option<f64>,
    prefix_caching: Option<bool>,
    /// The last look at `/metrics`, while load comes from elsewhere.
    metrics: Option<(Instant, Reading)>,
}

impl Sglang {
    /// The reply holds the launch arguments, the API key among them: it must never be logged.
    pub(super) async fn identify(
        &mut self,
        http: &Http,
        identity: &mut Identity,
    ) -> Result<(), ScrapeError> {
        let info = match http.json("/server_info").await? {
            Some(info) => info,
            None => http.json("/get_server_info").await?.unwrap_or_default(),
        };
        identity.version = text(&info["version"]);
        identity.role = info["disaggregation_mode"].as_str().and_then(role).unwrap_or_default();
        identity.context_length = tokens(&info["context_length"]);
        let size = |name: &str| tokens(&info[name]).unwrap_or(1);
        self.dp_size = size("dp_size").saturating_mul(size("attn_dp_size")).min(MAX_RANKS as u32);
        self.has_many_servers = size("tokenizer_worker_num") > 1;
        self.page_size = quantity(&info["page_size"]);
        self.prefix_caching = info["disable_radix_cache"].as_bool().map(|off| !off);
        // It has every route, whatever its model can do.
        let model = http.json("/model_info").await?.unwrap_or_default();
        if let Some(generates) = model["is_generation"].as_bool() {
            identity.apis.retain(|api| (*api == Api::Embeddings) != generates);
        }
        Ok(())
    }

    pub(super) async fn read(&mut self, http: &Http) -> Result<Reading, Unread> {
        let mut reading = match self.loads(http).await? {
            Some(loads) => {
                let started_at = loads.counters.started_at.filter(|_| !self.has_many_servers);
                if std::mem::replace(&mut self.started_at, started_at) != started_at {
                    // They were the last process's, and their fall would be a second restart.
                    self.metrics = None;
                }
                let mut reading = with_load(self.recent_metrics(http).await, loads);
                reading.counters.started_at = started_at;
                reading
            }
            None => match read_metrics(http).await? {
                reading if reading.answered => reading,
                off => match http.json("/get_load").await?.as_ref().and_then(parse_old_loads) {
                    Some(loads) => with_load(off, loads),
                    None => Reading::switched_off("no load: start SGLang with --enable-metrics"),
                },
            },
        };
        // A rank has no series until it has had work, and would get none if it stayed unseen.
        for rank in (0..self.dp_size).filter(|_| self.dp_size > 1) {
            reading.rank(rank);
        }
        reading.block_tokens = reading.block_tokens.or(self.page_size);
        reading.prefix_caching = self.prefix_caching;
        if self.prefix_caching == Some(false) {
            reading.hint("prefix caching is off: start SGLang without --disable-radix-cache");
        }
        Ok(reading)
    }

    async fn loads(&mut self, http: &Http) -> Result<Option<Reading>, ScrapeError> {
        match self.loads {
            Loads::Absent => return Ok(None),
            Loads::Doubtful(at) if at.elapsed() < LOADS_RETRY => return Ok(None),
            _ => {}
        }
        let reply = http.get("/v1/loads").await;
        if reply.as_ref().is_ok_and(|reply| reply.is_absent() || reply.is_denied()) {
            self.loads = Loads::Absent;
            return Ok(None);
        }
        let loads = reply.and_then(Reply::success).and_then(|reply| {
            parse_loads(&reply.json()?).ok_or_else(|| reply.malformed("it has no `loads`"))
        });
        match loads {
            Ok(loads) => {
                self.loads = Loads::Present;
                Ok(Some(loads))
            }
            Err(error) if self.loads == Loads::Present => Err(error),
            Err(error) if matches!(error.fault, Fault::Refused | Fault::Timeout) => Err(error),
            Err(_) => {
                self.loads = Loads::Doubtful(Instant::now());
                Ok(None)
            }
        }
    }

    async fn recent_metrics(&mut self, http: &Http) -> Reading {
        if let Some((at, reading)) = &self.metrics
            && at.elapsed() < METRICS_PERIOD
        {
            return reading.clone();
        }
        let reading = match read_metrics(&http.briefly()).await {
            Ok(reading) => reading,
            Err(Unread::Failed(error)) => Reading::switched_off(&format!("no latency: {error}")),
            Err(Unread::Foreign(_)) => Reading::default(),
        };
        self.metrics.insert((Instant::now(), reading)).1.clone()
    }
}

async fn read_metrics(http: &Http) -> Result<Reading, Unread> {
    let reply = http.metrics().await?;
    let metrics = own_metrics(reply.as_ref(), EngineKind::Sglang)?;
    Ok(metrics.map_or_else(|| Reading::switched_off(METRICS_OFF), |metrics| parse(&metrics)))
}

fn with_load(metrics: Reading, mut loads: Reading) -> Reading {
    for (number, rank) in &mut loads.ranks {
        let Some(gauges) = metrics.ranks.get(number) else { continue };
        // An idle engine's gauges can be 30 s old.
        if rank.active > Some(0.0) && gauges.state_usage > rank.kv_usage {
            rank.kv_usage = gauges.state_usage;
        }
        rank.host_capacity = gauges.host_capacity;
        (rank.prompt_tokens, rank.hit_tokens) = (gauges.prompt_tokens, gauges.hit_tokens);
    }
    Reading {
        answered: true,
        confidence: loads.confidence,
        ranks: loads.ranks,
        max_active: loads.max_active,
        role: loads.role.or(metrics.role),
        ..metrics
    }
}

/// Builds up to 0.5.6 say `unified` whatever their role, so that word proves nothing.
fn role(word: &str) -> Option<Role> {
    match word {
        "prefill" => Some(Role::Prefill),
        "decode" => Some(Role::Decode),
        _ => None,
    }
}

fn rank_of<'a>(reading: &'a mut Reading, entry: &Value) -> Option<&'a mut Rank> {
    reading.rank(entry["dp_rank"].as_u64().and_then(|n| n.try_into().ok()).unwrap_or(0))
}

/// Reads `/v1/loads`, whose waiting count already includes the disaggregation queues.
pub(crate) fn parse_loads(json: &Value) -> Option<Reading> {
    let mut reading = Reading::answered(1.0);
    reading.counters.started_at = quantity(&json["process_start_time"]);
    for entry in json["loads"].as_array()? {
        // A scheduler takes no request in during a forward pass.
        let unreceived = quantity(&entry["num_unreceived_reqs"]).unwrap_or(0.0);
        let waiting = quantity(&entry["num_waiting_reqs"]);
        let uncached = quantity(&entry["num_waiting_uncached_tokens"]);
        *rank_of(&mut reading, entry)? = Rank {
            queue: waiting.map(|waiting| waiting + unreceived),
            tokens_per_waiting: uncached.zip(waiting).map(|(tokens, waiting)| tokens / waiting),
            active: quantity(&entry["num_running_reqs"]),
            kv_usage: quantity(&entry["token_usage"]),
            kv_capacity: quantity(&entry["max_total_num_tokens"]),
            pulse: pulse(entry),
            ..Rank::default()
        };
        if let Some(limit) = quantity(&entry["max_running_requests"]) {
            add(&mut reading.max_active, limit);
        }
        reading.role = entry["disaggregation"]["mode"].as_str().and_then(role).or(reading.role);
    }
    Some(reading)
}

/// The first of `decode_moments` counts decode steps, but leaves out very slow ones.
fn pulse(entry: &Value) -> Option<f64> {
    let decoding = [&entry["decode_moments"][0], &entry["num_used_tokens"]].map(quantity);
    Some(
        quantity(&entry["total_prefill_uncached_tokens"])? + decoding.iter().flatten().sum::<f64>(),
    )
}

/// Reads `/get_load`, whose `num_reqs` includes the waiting ones.
pub(crate) fn parse_old_loads(json: &Value) -> Option<Reading> {
    let mut reading = Reading::answered(1.0);
    for entry in json.as_array()? {
        let (all, waiting) = (quantity(&entry["num_reqs"])?, quantity(&entry["num_waiting_reqs"])?);
        *rank_of(&mut reading, entry)? =
            Rank { queue: Some(waiting), active: Some(excess(all, waiting)), ..Rank::default() };
    }
    Some(reading).filter(|reading| !reading.ranks.is_empty())
}

/// A gauge by data-parallel rank. Pipeline and tensor stages repeat a rank's value, and series
/// with a priority are parts of the one without.
fn by_rank(metrics: &Metrics, names: &[&str]) -> BTreeMap<u32, f64> {
    let mut ranks = BTreeMap::new();
    let samples = names.iter().flat_map(|name| metrics.samples(name));
    for sample in samples.filter(|s| s.label("priority").is_none_or(|p| p.is_empty())) {
        let value = ranks.entry(sample.parsed("dp_rank").unwrap_or(0)).or_insert(f64::NAN);
        *value = sample.quantity().max(*value);
    }
    ranks
}

pub(crate) fn parse(metrics: &Metrics) -> Reading {
    const QUEUE: &[&str] = &["sglang:num_queue_reqs"];
    const BOOTSTRAP: &[&str] =
        &["sglang:num_prefill_bootstrap_queue_reqs", "sglang:num_prefill_prealloc_queue_reqs"];
    const INFLIGHT: &[&str] = &["sglang:num_prefill_inflight_queue_reqs"];
    const PREALLOC: &[&str] = &["sglang:num_decode_prealloc_queue_reqs"];
    const TRANSFER: &[&str] = &["sglang:num_decode_transfer_queue_reqs"];

    let mut reading = Reading::answered(GAUGE_CONFIDENCE);
    let mut apply = |names, set: fn(&mut Rank, f64)| {
        for (rank, value) in by_rank(metrics, names) {
            if let Some(rank) = reading.rank(rank) {
                set(rank, value);
            }
        }
    };
    apply(QUEUE, |rank, value| rank.queue = Some(value));
    for waiting in [BOOTSTRAP, PREALLOC, TRANSFER] {
        apply(waiting, |rank, value| rank.queue = rank.queue.map(|queue| queue + value));
    }
    // `/v1/loads?format=prometheus` has its own name for the whole queue.
    apply(&["sglang:num_waiting_reqs"], |rank, value| rank.queue = Some(value));
    apply(&["sglang:num_running_reqs"], |rank, value| rank.active = Some(value));
    apply(&["sglang:token_usage"], |rank, value| rank.kv_usage = Some(value));
    apply(&["sglang:mamba_usage"], |rank, value| rank.state_usage = Some(value));
    apply(&["sglang:max_total_num_tokens"], |rank, value| rank.kv_capacity = Some(value));
    apply(&["sglang:hicache_host_total_tokens"], |rank, value| rank.host_capacity = Some(value));
    for config in metrics.samples("sglang:cache_config_info") {
        reading.block_tokens = config.parsed("page_size");
        let capacity = reading.block_tokens.zip(config.parsed::<f64>("num_pages"));
        if let Some(rank) = reading.rank(config.parsed("dp_rank").unwrap_or(0)) {
            rank.kv_capacity = rank.kv_capacity.or(capacity.map(|(size, pages)| size * pages));
        }
    }

    let total = |queues: [&[&str]; 2]| {
        let values = queues.into_iter().flat_map(|names| by_rank(metrics, names).into_values());
        values.reduce(|a, b| a + b)
    };
    reading.prefill_queue = total([BOOTSTRAP, INFLIGHT]);
    reading.decode_queue = total([PREALLOC, TRANSFER]);
    let page_size = metrics.samples("sglang:page_size").next().map(|sample| sample.quantity());
    reading.block_tokens = page_size.or(reading.block_tokens);
    let labelled = [QUEUE, BOOTSTRAP].concat().into_iter().find_map(|n| metrics.samples(n).next());
    reading.role = labelled.and_then(|sample| role(&sample.label("engine_type")?));
    reading.models = label_values(metrics, "sglang:num_queue_reqs", "model_name");
    reading.cache_tiers = cache_tiers(metrics, "sglang:cached_tokens_total", &["cache_source"]);
    reading.counters = counters(metrics);
    read_token_totals(metrics, &mut reading);
    reading
}

/// Only the schedulers' counters move at each step and tell the ranks apart.
fn read_token_totals(metrics: &Metrics, reading: &mut Reading) {
    // Tensor and pipeline stages repeat a rank's counts.
    let mut counts = BTreeMap::new();
    for sample in metrics.samples("sglang:realtime_tokens_total").take(8 * MAX_RANKS) {
        let key = (sample.parsed("dp_rank").unwrap_or(0), sample.label("mode").unwrap_or_default());
        counts.insert(key, sample.quantity());
    }
    for ((number, mode), &tokens) in &counts {
        let Some(rank) = reading.rank(*number) else { continue };
        add(&mut rank.pulse, tokens);
        if mode.starts_with("prefill") {
            add(&mut rank.prompt_tokens, tokens);
            add(&mut rank.hit_tokens, if mode == "prefill_cache" { tokens } else { 0.0 });
        }
    }
    if counts.is_empty()
        && reading.ranks.len() == 1
        && let Some(only) = reading.ranks.get_mut(&0)
    {
        only.prompt_tokens = metrics.sum("sglang:prompt_tokens_total");
        // This series appears with the first hit.
        only.hit_tokens =
            metrics.sum("sglang:cached_tokens_total").or(only.prompt_tokens.map(|_| 0.0));
    }
}

/// The gauge `cache_hit_rate` covers only the last prefill, so it is not read.
fn counters(metrics: &Metrics) -> Counters {
    let prompt_tokens = metrics.sum("sglang:prompt_tokens_total");
    let tpot = ["sglang:inter_token_latency_seconds", "sglang:time_per_output_token_seconds"];
    Counters {
        cache: metrics.sum("sglang:cached_tokens_total").zip(prompt_tokens),
        ttft: Histogram::first_of(metrics, &["sglang:time_to_first_token_seconds"]),
        tpot: Histogram::first_of(metrics, &tpot),
        e2e: Histogram::first_of(metrics, &["sglang:e2e_request_latency_seconds"]),
        // A new process has no such series until its first request.
        progress: prompt_tokens.or(Some(0.0)),
        started_at: None,
    }
}
