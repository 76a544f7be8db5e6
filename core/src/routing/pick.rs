//! Choosing a replica: find the pool, filter its members, score them, take the cheapest. A pick
//! changes nothing; a [`Flight`](crate::flight::Flight) acts on it.

mod eligibility;
mod scoring;

use std::sync::Arc;

use smallvec::SmallVec;

use self::eligibility::{Eligible, Needs};
use self::scoring::{Scored, Scorer};
use crate::decision::{Decision, Exclusion, Reason};
use crate::fleet::Role;
use crate::observation::Freshness;
use crate::refusal::Refusal;
use crate::request::{Api, RequestFacts, id_hash};
use crate::router::Router;
use crate::routing::overlap::{self, Overlap};
use crate::settings::FailOpen;
use crate::state::index::Key;
use crate::state::pools::{Naming, PoolView};
use crate::{Millis, mix};

/// The size assumed for a prompt that could not be measured.
const UNKNOWN_PROMPT_BYTES: u32 = 2_048;
/// The pick and its runners-up.
const DESTINATIONS: usize = 3;
const SESSION_SCOPE: u64 = 1;
pub(crate) const RESPONSE_SCOPE: u64 = 2;

/// A request to find a replica for.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    /// What its body showed. For a body that was not understood, `prompt_bytes` may hold its size.
    pub facts: &'a RequestFacts,
    /// Its API, if it is one of those known.
    pub api: Option<Api>,
    /// A model named by a trusted header or by the path, which outranks the body's.
    pub model: Option<&'a str>,
    /// The [`id_hash`] of its session id.
    pub session: Option<u64>,
    /// The prompt's exact size, for a caller that has tokenized it.
    pub prompt_tokens: Option<u32>,
    /// Says which endpoints the pick must stay within.
    pub subset: Option<&'a dyn Fn(&str) -> bool>,
    /// Set by a caller that has no balancer to fall back on. If any replica can serve the request
    /// there is then a pick, and the reason still says why it is a poor one.
    pub must_pick: bool,
    /// Randomness for breaking ties.
    pub seed: u64,
}

impl<'a> Query<'a> {
    /// A query from the body alone.
    pub fn new(facts: &'a RequestFacts, api: Option<Api>, seed: u64) -> Self {
        Self {
            facts,
            api,
            model: None,
            session: None,
            prompt_tokens: None,
            subset: None,
            must_pick: false,
            seed,
        }
    }
}

/// What a flight needs to charge a request to whichever replica serves it.
#[derive(Debug)]
pub(crate) struct Placement {
    pub(crate) pool: Arc<PoolView>,
    pub(crate) keys: Vec<u64>,
    pub(crate) session: Option<u64>,
    pub(crate) streaming: bool,
    /// The prompt's size, if it is fit to be compared with the reply's token count.
    pub(crate) text_bytes: Option<u32>,
    /// The prefill replica's position in the pool, and the tokens that it must compute.
    pub(crate) prefiller: Option<(usize, u32)>,
}

/// The answer to a [`Query`].
#[derive(Debug)]
pub struct Pick {
    /// What was decided, and why.
    pub decision: Decision,
    /// Set when the request should be answered at once instead of forwarded.
    pub refusal: Option<Refusal>,
    pub(crate) placement: Option<Placement>,
}

impl Pick {
    /// The pool's id, when one could be told.
    pub fn pool(&self) -> Option<&str> {
        self.placement.as_ref().map(|placement| placement.pool.id.as_str())
    }

    /// The endpoints to try, in order; none when Envoy should choose.
    pub fn destinations(&self) -> SmallVec<[&str; DESTINATIONS]> {
        let mut endpoints = SmallVec::new();
        let Some(placement) = self.placement.as_ref().filter(|_| !self.decision.shadow) else {
            return endpoints;
        };
        let rank = self.rank();
        for candidate in &self.decision.candidates {
            let endpoint = candidate.endpoint.as_str();
            // A retry carries the same rank header, which an engine without that rank would refuse.
            let takes_rank = rank.is_none() || placement.pool.member(endpoint, rank).is_some();
            if takes_rank && endpoints.len() < DESTINATIONS && !endpoints.contains(&endpoint) {
                endpoints.push(endpoint);
            }
        }
        endpoints
    }

    /// The value for the rank header.
    pub fn rank(&self) -> Option<u32> {
        self.decision.picked().filter(|_| !self.decision.shadow)?.rank
    }

    /// The value for the prefiller header.
    pub fn prefiller(&self) -> Option<&str> {
        self.decision.prefiller.as_deref().filter(|_| !self.decision.shadow)
    }
}

impl Router {
    /// Whether a request that names `model` would find a pool.
    pub(crate) fn has_pool_for(&self, model: Option<&str>) -> bool {
        self.pools.resolve(model).is_some()
    }

    /// Whether the model that a request names can change which replicas may serve it.
    pub fn model_matters(&self) -> bool {
        !self.pools.is_uniform()
    }

    /// Decides where a request should go.
    pub fn pick(&self, query: &Query<'_>, now: Millis) -> Pick {
        let settings = &self.fleet().settings;
        let facts = query.facts;
        let name = query.model.or(facts.model.as_deref());
        let mut decision =
            Decision { shadow: settings.shadow, weights: settings.weights, ..Decision::default() };
        let home = |key| self.index.home(Key::pin(key), &self.replicas);
        let response_home = facts.previous_response.and_then(|id| home(mix(RESPONSE_SCOPE, id)));
        // A request to fetch or cancel a stored response names no model.
        let home_pool = response_home
            .filter(|_| name.is_none())
            .and_then(|slot| self.pools.holding(self.replicas.get(slot)?.id))
            .map(|pool| (pool, Naming::Unnamed));
        let Some((pool, naming)) = home_pool.or_else(|| self.pools.resolve(name)) else {
            let (reason, refusal) = match name {
                _ if self.pools.is_empty() => (Reason::NoBackendCandidates, Refusal::no_pools()),
                Some(name) => (Reason::UnknownModel, Refusal::unknown_model(name)),
                None => (Reason::UnknownModel, Refusal::missing_model()),
            };
            decision.reason = reason;
            return Pick { decision, refusal: Some(refusal), placement: None };
        };

        // A catch-all pool may hold several models, which share no cache.
        let own_name = name.filter(|_| naming == Naming::Model && pool.catch_all);
        decision.model = own_name.unwrap_or(&pool.model).to_owned();
        let adapter =
            name.filter(|_| naming == Naming::Adapter).map(|name| id_hash(name.as_bytes()));
        let scope =
            mix(pool.seed, adapter.or(own_name.map(|name| id_hash(name.as_bytes()))).unwrap_or(0));

        let bytes = match facts.prompt_bytes {
            0 if facts.marks.is_empty() => UNKNOWN_PROMPT_BYTES,
            bytes => bytes.max(1),
        };
        let tokens_per_byte = match query.prompt_tokens {
            Some(tokens) => f64::from(tokens) / f64::from(bytes),
            None => self.scales.get(&pool.seed).copied().unwrap_or_default().tokens_per_byte(),
        };
        let estimate = || (f64::from(bytes) * tokens_per_byte).ceil() as u32;
        decision.prompt_tokens = query.prompt_tokens.unwrap_or_else(estimate);

        let mut placement = Placement {
            pool: Arc::clone(pool),
            keys: overlap::keys_to_remember(scope, &facts.marks),
            session: query.session.map(|session| mix(mix(pool.seed, SESSION_SCOPE), session)),
            streaming: facts.stream,
            text_bytes: (!facts.marks.is_empty()
                && facts.media == 0
                && facts.previous_response.is_none())
            .then_some(bytes),
            prefiller: None,
        };
        // A replica that has served an adapter probably still holds it.
        let adapter_key = adapter.map(|_| Key::mark(scope));
        placement.keys.extend(adapter_key.map(|key| key.0));

        let needs = Needs {
            api: query.api,
            // The body reaches the replica unchanged, so its name is the one that must be served.
            name: (facts.model.as_deref().or(name).filter(|_| adapter.is_none()))
                .map(|name| id_hash(name.as_bytes()))
                .filter(|name| pool.serves_name(*name)),
            tokens: (!facts.marks.is_empty() && !facts.batch).then_some(decision.prompt_tokens),
            subset: query.subset,
            response_home,
        };
        let mut eligible = Eligible::among(self, pool, &needs, now);
        let scorer = Scorer {
            router: self,
            pool,
            overlap: &Overlap::find(scope, &facts.marks, bytes, pool, &self.index, &self.replicas),
            tokens_per_byte,
            prompt_tokens: decision.prompt_tokens,
            adapter: adapter.zip(adapter_key),
            seed: query.seed,
            now,
        };

        decision.telemetry_age_ms = eligible.newest_age_ms;
        decision.freshness = Freshness::of(eligible.newest_age_ms, settings.ttl_ms);
        let abstention = self.ground_to_abstain(&eligible, naming);
        if query.must_pick && abstention == Some(Reason::AllUnhealthy) {
            eligible.members = eligibility::capable(pool, &needs);
        }
        decision.reason = abstention.unwrap_or(Reason::LeastLoad);
        if abstention.is_none() || query.must_pick {
            let ranking = scorer.rank(&eligible.members, placement.session.and_then(home));
            let ground =
                if eligible.bound_to_response { Reason::SessionAffinity } else { ranking.reason };
            decision.reason = abstention.unwrap_or(ground);
            decision.candidate_count = eligible.members.len() as u32;
            decision.candidates =
                ranking.leaders.iter().filter_map(|s| scorer.describe(s)).collect();
            if let Some(picked) = decision.candidates.first() {
                decision.freshness = picked.freshness;
                decision.telemetry_age_ms = picked.telemetry_age_ms;
            }
            placement.prefiller =
                ranking.leaders.first().and_then(|d| self.prefiller(&scorer, d, query.api));
            let prefiller = placement.prefiller.and_then(|(at, _)| pool.members.get(at));
            decision.prefiller = prefiller.map(|member| member.replica.endpoint.clone());
        }
        decision.excluded = eligible.excluded;
        let saturated = decision.reason == Reason::PoolSaturated && !settings.shadow;
        Pick { decision, refusal: saturated.then(Refusal::saturated), placement: Some(placement) }
    }

    /// Why the choice should not be ours, if it should not.
    fn ground_to_abstain(&self, eligible: &Eligible, naming: Naming) -> Option<Reason> {
        let settings = &self.fleet().settings;
        let excluded = |why| eligible.excluded.iter().any(|excluded| excluded.why == why);
        if eligible.members.is_empty() {
            return Some(if excluded(Exclusion::AtCapacity) {
                Reason::PoolSaturated
            } else if excluded(Exclusion::Unhealthy) || excluded(Exclusion::Ejected) {
                Reason::AllUnhealthy
            } else {
                Reason::NoBackendCandidates
            });
        }
        if naming == Naming::Unknown {
            return Some(Reason::UnknownModel);
        }
        // Any other replica would refuse a request that continues a stored response.
        if settings.fail_open == FailOpen::Ledger || eligible.bound_to_response {
            return None;
        }
        match Freshness::of(eligible.newest_age_ms, settings.ttl_ms) {
            Freshness::Fresh => None,
            Freshness::Stale => Some(Reason::StaleTelemetry),
            Freshness::Missing => Some(Reason::MissingTelemetry),
        }
    }

    /// The prefill replica for `decoder`, when its sidecar can use one and enough is uncached.
    fn prefiller(
        &self,
        scorer: &Scorer<'_>,
        decoder: &Scored,
        api: Option<Api>,
    ) -> Option<(usize, u32)> {
        let pool = scorer.pool;
        let worth_it = pool.prefill_sidecar
            && matches!(api, Some(Api::Chat | Api::Completions | Api::Responses))
            && pool.members.get(decoder.member)?.role == Role::Decode
            && decoder.inputs.uncached_tokens
                >= f64::from(self.fleet().settings.remote_prefill_min_tokens);
        if !worth_it {
            return None;
        }
        let ranking = scorer.rank(&eligibility::prefillers(self, pool, scorer.now), None);
        ranking.leaders.first().map(|best| (best.member, best.inputs.uncached_tokens.ceil() as u32))
    }
}
