//! llama.cpp's server. It has slots rather than a paged cache, and reports no KV usage.

use serde_json::Value;
use warmroute_config::EngineKind;

use super::{Unread, own_metrics, quantity, text};
use crate::detect::tokens;
use crate::error::ScrapeError;
use crate::histogram::Histogram;
use crate::http::Http;
use crate::prometheus::Metrics;
use crate::reading::{Rank, Reading, distinct};
use crate::report::Identity;

const METRICS_OFF: &str = "no queue depth: start llama-server with --metrics";
/// Without `--parallel` this many slots share one context, and no route says whether they do.
const SHARING_SLOTS: f64 = 4.0;

#[derive(Default)]
pub(crate) struct LlamaCpp {
    slots: Option<f64>,
    slot_tokens: Option<f64>,
    adapters: Option<Vec<String>>,
}

impl LlamaCpp {
    pub(super) async fn identify(
        &mut self,
        http: &Http,
        identity: &mut Identity,
    ) -> Result<(), ScrapeError> {
        if let Some(props) = http.json("/props").await? {
            self.apply_props(&props, identity);
        }
        // This route waits for the batch in progress, and a report can do without it.
        let adapters = http.briefly().json("/lora-adapters").await.ok().flatten();
        self.adapters = adapters.as_ref().and_then(Value::as_array).and_then(|list| {
            let names = distinct(list.iter().filter_map(|adapter| adapter["path"].as_str()));
            (!names.is_empty()).then_some(names)
        });
        Ok(())
    }

    pub(crate) fn apply_props(&mut self, props: &Value, identity: &mut Identity) {
        // Not a release number, but the only name that a build has for itself.
        identity.version = text(&props["build_info"]);
        identity.context_length = tokens(&props["default_generation_settings"]["n_ctx"]);
        self.slots = quantity(&props["total_slots"]);
        self.slot_tokens = identity.context_length.map(f64::from);
    }

    pub(super) async fn read(&self, http: &Http) -> Result<Reading, Unread> {
        let reply = http.metrics().await?;
        let reading = match own_metrics(reply.as_ref(), EngineKind::LlamaCpp)? {
            Some(metrics) => parse(&metrics),
            None => {
                let slots = http.json("/slots").await?;
                slots.as_ref().and_then(parse_slots).unwrap_or(Reading::switched_off(METRICS_OFF))
            }
        };
        Ok(self.complete(reading))
    }

    /// Adds what `/props` said.
    pub(crate) fn complete(&self, mut reading: Reading) -> Reading {
        let capacity =
            self.slots.zip(self.slot_tokens).map(|(slots, tokens)| capacity(slots, tokens));
        let rank = reading.ranks.entry(0).or_default();
        rank.kv_capacity = rank.kv_capacity.or(capacity);
        reading.max_active = reading.max_active.or(self.slots);
        reading.adapters.clone_from(&self.adapters);
        reading
    }
}

fn capacity(slots: f64, slot_tokens: f64) -> f64 {
    if slots == SHARING_SLOTS { slot_tokens } else { slots * slot_tokens }
}

pub(crate) fn parse(metrics: &Metrics) -> Reading {
    let mut reading = Reading::answered(1.0);
    let rank = Rank {
        queue: metrics.sum("llamacpp:requests_deferred"),
        active: metrics.sum("llamacpp:requests_processing"),
        // Only old builds have it, and they counted idle slots' tokens, which is not pressure.
        kv_usage: None,
        // It is printed with six digits, so from a million on it no longer shows each step.
        pulse: metrics.sum("llamacpp:n_decode_total").filter(|&steps| steps < 1e6),
        ..Rank::default()
    };
    reading.ranks.insert(0, rank);
    reading.counters.tpot = Histogram::from_totals(
        metrics.sum("llamacpp:tokens_predicted_seconds_total"),
        metrics.sum("llamacpp:tokens_predicted_total"),
    );
    reading.counters.progress = metrics.sum("llamacpp:prompt_tokens_total");
    reading
}

pub(crate) fn parse_slots(json: &Value) -> Option<Reading> {
    let slots = json.as_array().filter(|slots| !slots.is_empty())?;
    let busy = slots.iter().map(|slot| slot["is_processing"].as_bool().map(f64::from));
    let rank = Rank {
        active: Some(busy.sum::<Option<f64>>()?),
        kv_capacity: quantity(&slots[0]["n_ctx"]).map(|each| capacity(slots.len() as f64, each)),
        ..Rank::default()
    };
    let mut reading = Reading::answered(1.0);
    reading.ranks.insert(0, rank);
    reading.max_active = Some(slots.len() as f64);
    reading.hint(METRICS_OFF);
    Some(reading)
}
