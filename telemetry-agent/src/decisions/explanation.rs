//! A decision in words, for `explain` and for the page.

use serde::Serialize;
use warmroute_core::decision::{Candidate, Decision, DecisionRecord, Reason};
use warmroute_core::policy::{self, Terms};

use super::Entry;

/// A record, with what can be worked out from it.
#[derive(Clone, Debug, Serialize)]
pub struct Explanation {
    /// The record.
    #[serde(flatten)]
    pub entry: Entry,
    /// Where the request went, and why.
    pub summary: String,
    /// Prompt tokens that the replica which served was predicted to hold.
    pub predicted_cached_tokens: Option<u32>,
    /// Each candidate's cost by cause, in the candidates' order.
    pub terms: Vec<Terms>,
}

impl From<Entry> for Explanation {
    fn from(entry: Entry) -> Self {
        let decision = &entry.record.decision;
        let split = |candidate: &Candidate| policy::terms(&candidate.inputs, &decision.weights);
        Self {
            summary: summary(&entry.record),
            predicted_cached_tokens: predicted_on_server(&entry.record),
            terms: decision.candidates.iter().map(split).collect(),
            entry,
        }
    }
}

/// A prediction for one replica says nothing about a reply from another.
pub(super) fn predicted_on_server(record: &DecisionRecord) -> Option<u32> {
    let served = record.served.as_ref()?;
    let candidates = &record.decision.candidates;
    candidates.iter().find(|c| c.endpoint == served.endpoint).map(|c| c.cached_tokens)
}

/// A candidate's endpoint, with its rank if it has one.
pub(super) fn target(candidate: &Candidate) -> String {
    match candidate.rank {
        Some(rank) => format!("{} rank {rank}", candidate.endpoint),
        None => candidate.endpoint.clone(),
    }
}

fn summary(record: &DecisionRecord) -> String {
    let decision = &record.decision;
    let request = match decision.model.as_str() {
        "" => "The request".to_owned(),
        model => format!("The request for {model}"),
    };
    let served = record.served.as_ref().map(|served| served.endpoint.as_str());
    let why = ground(decision);
    let Some(picked) = decision.picked() else {
        return match (served, decision.reason) {
            (Some(served), _) => {
                format!("{request} failed open because {why}; Envoy chose {served}.")
            }
            (None, Reason::UnknownModel | Reason::PoolSaturated) => {
                format!("{request} was refused because {why}.")
            }
            (None, _) => format!("{request} failed open because {why}, and reached no replica."),
        };
    };
    let target = target(picked);
    let mut text = match served {
        Some(served) if decision.shadow => format!(
            "{request} would have gone to {target} because {why}; in shadow mode Envoy chose {served}."
        ),
        None if decision.shadow => format!("{request} would have gone to {target} because {why}."),
        Some(served) if served != picked.endpoint => {
            format!("{request} was meant for {target} because {why}, but {served} served it.")
        }
        _ => format!("{request} went to {target} because {why}."),
    };
    if let Some(prefiller) = &decision.prefiller {
        text += &format!(" Prefill was given to {prefiller}.");
    }
    text
}

fn ground(decision: &Decision) -> String {
    let count = decision.candidate_count;
    match decision.reason {
        Reason::PrefixAffinity => format!(
            "it was predicted to hold {} of the prompt's {} tokens",
            decision.picked().map_or(0, |picked| picked.cached_tokens),
            decision.prompt_tokens,
        ),
        Reason::SessionAffinity => "it served this conversation before".to_owned(),
        Reason::LeastLoad => match decision.candidates.as_slice() {
            [_] => "it was the only candidate".to_owned(),
            [first, second, ..] if first.cost == second.cost => {
                format!("it tied for the lowest cost of {count} candidates and won the draw")
            }
            _ => format!("its load gave it the lowest cost of {count} candidates"),
        },
        Reason::StaleTelemetry => format!(
            "the pool's newest telemetry was {:.1} s old",
            decision.telemetry_age_ms.unwrap_or(0) as f64 / 1e3
        ),
        Reason::MissingTelemetry => "no replica in the pool had reported yet".to_owned(),
        Reason::AllUnhealthy => "every replica that could serve it was unhealthy or ejected".into(),
        Reason::NoBackendCandidates => "no replica could serve it".to_owned(),
        Reason::UnknownModel => "no pool has the model that it named".to_owned(),
        Reason::PoolSaturated => "every replica was at its cap on requests".to_owned(),
    }
}
