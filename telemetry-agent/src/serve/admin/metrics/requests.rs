//! Counters and histograms of the requests that have ended.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::histogram::Histogram;
use warmroute_core::decision::Reason;

use super::{Labels, counters, family, label};
use crate::decisions::Decisions;
use crate::decisions::tally::{ModelTally, Outcomes, Reuses, TenantTally, Tokens, Totals};

type Counter<T> = (&'static str, &'static str, fn(&T) -> u64);

const REUSE: [Counter<Reuses>; 4] = [
    ("predicted_cached_tokens", "Tokens predicted to be cached.", |r| r.predicted.cached_tokens),
    ("predicted_prompt_tokens", "Prompt tokens of those predictions.", |r| {
        r.predicted.prompt_tokens
    }),
    ("observed_cached_tokens", "Tokens that replies reported as cached.", |r| {
        r.observed.cached_tokens
    }),
    ("observed_prompt_tokens", "Prompt tokens of those replies.", |r| r.observed.prompt_tokens),
];
const PROMPT: Counter<Tokens> = ("prompt_tokens", "Prompt tokens taken in.", |t| t.prompt);
const CACHED: Counter<Tokens> = ("cached_tokens", "Those reported as cached.", |t| t.cached);
const OUTPUT: Counter<Tokens> = ("output_tokens", "Tokens generated.", |t| t.output);

/// A copy, so that records do not wait while it is encoded.
#[derive(Debug)]
pub(super) struct Requests {
    totals: Totals,
    models: BTreeMap<String, ModelTally>,
    waits: BTreeMap<String, Histogram>,
    tenants: BTreeMap<String, TenantTally>,
    unwritten: u64,
}

impl Requests {
    pub(super) fn of(decisions: &Decisions) -> Self {
        let tally = decisions.tally();
        Self {
            totals: tally.totals,
            models: tally.models.clone(),
            waits: tally.waits.clone(),
            tenants: tally.tenants.by_name.clone(),
            unwritten: decisions.unwritten(),
        }
    }

    pub(super) fn encode(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        self.encode_results(encoder)?;
        self.encode_times(encoder)?;
        self.encode_tokens(encoder)?;
        self.encode_tenants(encoder)?;
        for (name, help, value) in [
            (
                "records_dropped",
                "Decision records that gateways could not send.",
                self.totals.dropped,
            ),
            ("records_unwritten", "Decision records that did not reach the file.", self.unwritten),
        ] {
            counters(encoder, name, help, [(Labels::new(), value)])?;
        }
        Ok(())
    }

    fn by_model(&self) -> impl Iterator<Item = (Labels, &ModelTally)> {
        self.models.iter().map(|(model, tally)| (label("model", model), tally))
    }

    fn encode_results(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let reasons = self.by_model().flat_map(|(model, tally)| {
            split(model, "reason", Reason::ALL.map(Reason::as_str).into_iter().zip(tally.reasons))
        });
        counters(encoder, "decisions", "Requests ended, by reason.", reasons)?;
        let outcomes =
            self.by_model().flat_map(|(model, tally)| by_outcome(model, &tally.outcomes));
        counters(encoder, "requests", "Requests ended, by outcome.", outcomes)?;
        let retries = self.by_model().map(|(model, tally)| (model, tally.retries));
        counters(encoder, "retries", "Attempts after a request's first.", retries)?;
        let waits = self.by_model().flat_map(|(model, tally)| {
            split(model, "reason", tally.waits.iter().map(|(reason, n)| (reason.as_str(), *n)))
        });
        counters(encoder, "waits", "Requests that waited at a gateway, by reason.", waits)
    }

    fn encode_times(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let kind = MetricType::Histogram;
        let ttfts = self.by_model().map(|(model, tally)| (model, tally.ttft.clone()));
        let help = "From reading a request to its first token, the wait included.";
        family(encoder, "time_to_first_token_seconds", help, kind, ttfts)?;
        let gaps = self.by_model().map(|(model, tally)| (model, tally.token_gap.clone()));
        let help = "The mean time between the tokens of a streamed reply.";
        family(encoder, "time_per_output_token_seconds", help, kind, gaps)?;
        let waits = self.waits.iter().map(|(class, waits)| (label("class", class), waits.clone()));
        family(encoder, "queue_wait_seconds", "How long a gateway held a request.", kind, waits)
    }

    fn encode_tokens(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        for (name, help, value) in REUSE {
            counters(encoder, name, help, [(Labels::new(), value(&self.totals.reuse))])?;
            let series = self.by_model().map(|(model, tally)| (model, value(&tally.reuse)));
            counters(encoder, &format!("model_{name}"), help, series)?;
        }
        for (name, help, value) in [PROMPT, OUTPUT] {
            let series = self.by_model().map(|(model, tally)| (model, value(&tally.tokens)));
            counters(encoder, &format!("model_{name}"), help, series)?;
        }
        Ok(())
    }

    fn encode_tenants(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let tenants = || self.tenants.iter().map(|(name, tally)| (label("tenant", name), tally));
        let outcomes = tenants().flat_map(|(tenant, tally)| by_outcome(tenant, &tally.outcomes));
        counters(encoder, "tenant_requests", "Requests ended, by outcome.", outcomes)?;
        for (name, help, value) in [PROMPT, CACHED, OUTPUT] {
            let series = tenants().map(|(tenant, tally)| (tenant, value(&tally.tokens)));
            counters(encoder, &format!("tenant_{name}"), help, series)?;
        }
        Ok(())
    }
}

fn by_outcome(labels: Labels, outcomes: &Outcomes) -> impl Iterator<Item = (Labels, u64)> {
    split(labels, "outcome", outcomes.each().map(|(outcome, count)| (outcome.as_str(), count)))
}

/// One series for each value of a further label.
fn split(
    labels: Labels,
    name: &'static str,
    counts: impl Iterator<Item = (&'static str, u64)>,
) -> impl Iterator<Item = (Labels, u64)> {
    counts.map(move |(value, count)| ([labels.clone(), label(name, value)].concat(), count))
}
