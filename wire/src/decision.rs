//! Decision records.

use prost::Message;
use warmroute_core::decision::{
    Candidate, CostInputs, Decision, DecisionRecord, Excluded, Exclusion, Reason, Served,
};
use warmroute_core::observation::Freshness;
use warmroute_core::request::Usage;

use crate::{convert_all, v1};

mirror_enum!(Freshness: Fresh, Stale, Missing);
mirror_enum!(Reason: PrefixAffinity, SessionAffinity, LeastLoad, StaleTelemetry, MissingTelemetry,
    AllUnhealthy, NoBackendCandidates, UnknownModel, PoolSaturated);
mirror_enum!(Exclusion: PrefillOnly, Cordoned, OutsideSubset, Api, ModelName, ContextLength,
    Unhealthy, Ejected, AtCapacity, ResponseElsewhere);
mirror_struct!(Served: endpoint, backend_ref, engine);
mirror_struct!(Usage: prompt_tokens, cached_tokens, cached_blocks, output_tokens);
mirror_struct!(CostInputs: uncached_tokens, discounted_tokens, pending_tokens, requests,
    resident_tokens, recent_tokens, kv_usage, adapter_missing, share);

/// Encodes a record.
pub fn encode_record(record: DecisionRecord) -> Vec<u8> {
    v1::DecisionRecord {
        decision: Some(record.decision.into()),
        served: record.served.map(Into::into),
        status: record.status.map(Into::into),
        usage: Some(record.usage.into()),
        at_unix_ms: record.at_unix_ms,
        request_id: record.request_id,
        session_id: record.session_id,
        ttft_ms: record.ttft_ms,
        duration_ms: record.duration_ms,
    }
    .encode_to_vec()
}

/// Decodes a record; `None` if it is corrupt.
pub fn decode_record(bytes: &[u8]) -> Option<DecisionRecord> {
    let record = v1::DecisionRecord::decode(bytes).ok()?;
    Some(DecisionRecord {
        decision: record.decision?.into(),
        served: record.served.map(Into::into),
        status: record.status.and_then(|status| status.try_into().ok()),
        usage: record.usage.map(Into::into).unwrap_or_default(),
        at_unix_ms: record.at_unix_ms,
        request_id: record.request_id,
        session_id: record.session_id,
        ttft_ms: record.ttft_ms,
        duration_ms: record.duration_ms,
    })
}

impl From<Decision> for v1::Decision {
    fn from(decision: Decision) -> Self {
        let excluded = decision.excluded.into_iter().map(|Excluded { why, count, endpoints }| {
            v1::Excluded { why: v1::Exclusion::from(why).into(), count, endpoints }
        });
        Self {
            reason: v1::Reason::from(decision.reason).into(),
            freshness: v1::Freshness::from(decision.freshness).into(),
            candidates: convert_all(decision.candidates),
            excluded: excluded.collect(),
            weights: Some(decision.weights.into()),
            model: decision.model,
            telemetry_age_ms: decision.telemetry_age_ms,
            prompt_tokens: decision.prompt_tokens,
            candidate_count: decision.candidate_count,
            prefiller: decision.prefiller,
            shadow: decision.shadow,
        }
    }
}

impl From<v1::Decision> for Decision {
    fn from(decision: v1::Decision) -> Self {
        let known = |v1::Excluded { why, count, endpoints }| {
            Some(Excluded { why: v1::Exclusion::try_from(why).ok()?.into(), count, endpoints })
        };
        // The default would count a newer reason as failing open.
        let reason = match v1::Reason::try_from(decision.reason) {
            Ok(reason) => reason.into(),
            Err(_) if decision.candidates.is_empty() => Reason::NoBackendCandidates,
            Err(_) => Reason::LeastLoad,
        };
        Self {
            reason,
            freshness: decision.freshness().into(),
            candidates: convert_all(decision.candidates),
            excluded: decision.excluded.into_iter().filter_map(known).collect(),
            weights: decision.weights.map(Into::into).unwrap_or_default(),
            model: decision.model,
            telemetry_age_ms: decision.telemetry_age_ms,
            prompt_tokens: decision.prompt_tokens,
            candidate_count: decision.candidate_count,
            prefiller: decision.prefiller,
            shadow: decision.shadow,
        }
    }
}

impl From<Candidate> for v1::Candidate {
    fn from(candidate: Candidate) -> Self {
        Self {
            freshness: v1::Freshness::from(candidate.freshness).into(),
            inputs: Some(candidate.inputs.into()),
            endpoint: candidate.endpoint,
            rank: candidate.rank,
            backend_ref: candidate.backend_ref,
            engine: candidate.engine,
            telemetry_age_ms: candidate.telemetry_age_ms,
            confidence: candidate.confidence,
            cached_tokens: candidate.cached_tokens,
            cost: candidate.cost,
            tie_break: candidate.tie_break,
        }
    }
}

impl From<v1::Candidate> for Candidate {
    fn from(candidate: v1::Candidate) -> Self {
        Self {
            freshness: candidate.freshness().into(),
            inputs: candidate.inputs.map(Into::into).unwrap_or_default(),
            endpoint: candidate.endpoint,
            rank: candidate.rank,
            backend_ref: candidate.backend_ref,
            engine: candidate.engine,
            telemetry_age_ms: candidate.telemetry_age_ms,
            confidence: candidate.confidence,
            cached_tokens: candidate.cached_tokens,
            cost: candidate.cost,
            tie_break: candidate.tie_break,
        }
    }
}
