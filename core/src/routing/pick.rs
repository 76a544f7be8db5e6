//! Choosing a replica: find the pool, filter its members, score them, take the cheapest. A pick
//! changes nothing; an [`Exchange`](crate::exchange::Exchange) acts on it.

mod eligibility;
mod prompt;
mod scoring;

use std::sync::Arc;

use smallvec::SmallVec;

use self::eligibility::{Eligible, Needs};
use self::prompt::Prompt;
use self::scoring::{Scored, Scorer};
use super::overlap::{self, Overlap};
use super::route::{DESTINATIONS, RemotePrefill, Route};
use crate::Millis;
use crate::decision::{Decision, Exclusion, Reason};
use crate::fleet::Role;
use crate::observation::Freshness;
use crate::refusal::Refusal;
use crate::request::{Api, RequestFacts};
use crate::router::Router;
use crate::settings::FailOpen;
use crate::state::index::Key;
use crate::state::pools::Naming;

/// A request to find a replica for.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    /// What its body showed. For a body that was not understood, `prompt_bytes` may hold its size.
    pub facts: &'a RequestFacts,
    /// Its API, if it is one of those known.
    pub api: Option<Api>,
    /// A model named by a trusted header or by the path, which outranks the body's.
    pub model: Option<&'a str>,
    /// The [`id_hash`](crate::request::id_hash) of its session id.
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
    pub(crate) route: Route,
    /// The keys under which to remember the prompt.
    pub(crate) keys: Vec<u64>,
    pub(crate) session: Option<u64>,
    pub(crate) streaming: bool,
    /// The prompt's size, if it is fit to be compared with the reply's token count.
    pub(crate) text_bytes: Option<u32>,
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
    pub(crate) fn route(&self) -> Option<&Route> {
        self.placement.as_ref().map(|placement| &placement.route)
    }

    /// The pool's id, when one could be told.
    pub fn pool(&self) -> Option<&str> {
        self.route().map(|route| route.pool.id.as_str())
    }

    /// The endpoints to try, in order; none when Envoy should choose.
    pub fn destinations(&self) -> SmallVec<[&str; DESTINATIONS]> {
        self.route().map(Route::destinations).unwrap_or_default()
    }

    /// The value for the rank header.
    pub fn rank(&self) -> Option<u32> {
        self.route()?.rank()
    }

    /// The value for the prefiller header.
    pub fn prefiller(&self) -> Option<&str> {
        Some(&self.route()?.prefiller()?.replica.endpoint)
    }
}

impl Router {
    /// Decides where a request should go.
    pub fn pick(&self, query: &Query<'_>, now: Millis) -> Pick {
        let settings = &self.fleet().settings;
        let blank =
            Decision { shadow: settings.shadow, weights: settings.weights, ..Decision::default() };
        let Some(prompt) = Prompt::of(self, query) else {
            let (reason, refusal) = match query.model.or(query.facts.model.as_deref()) {
                _ if self.pools.is_empty() => (Reason::NoBackendCandidates, Refusal::no_pools()),
                Some(name) => (Reason::UnknownModel, Refusal::unknown_model(name)),
                None => (Reason::UnknownModel, Refusal::missing_model()),
            };
            let decision = Decision { reason, ..blank };
            return Pick { decision, refusal: Some(refusal), placement: None };
        };

        let (pool, marks) = (prompt.pool, &query.facts.marks);
        let needs = Needs::of(&prompt, query);
        let mut eligible = Eligible::among(self, pool, &needs, now);
        let abstention = self.reason_not_to_pick(&eligible, prompt.naming);
        if query.must_pick && abstention == Some(Reason::AllUnhealthy) {
            eligible.members = eligibility::capable(pool, &needs);
        }
        eligible.spare_last_resorts(pool);
        let scored =
            if abstention.is_none() || query.must_pick { &eligible.members[..] } else { &[] };
        let overlap = Overlap::find(prompt.scope, marks, prompt.bytes, pool, self);
        let scorer = Scorer { router: self, prompt: &prompt, overlap, seed: query.seed, now };
        let ranking = scorer.rank(scored, prompt.session_home(self));
        let route = Route {
            pool: Arc::clone(pool),
            leaders: ranking.leaders.iter().map(|leader| scorer.target(leader)).collect(),
            prefill: ranking
                .leaders
                .first()
                .and_then(|best| self.prefill(&scorer, best, query.api)),
            steers: !settings.shadow,
        };

        let candidates = Vec::from_iter(ranking.leaders.iter().filter_map(|s| scorer.describe(s)));
        let age_ms = candidates.first().map_or(eligible.newest_age_ms, |c| c.telemetry_age_ms);
        let reason = match abstention {
            Some(reason) => reason,
            None if eligible.bound_to_response => Reason::SessionAffinity,
            None => ranking.reason,
        };
        let prefiller = route.prefill.and_then(|prefill| route.member(prefill.member));
        let decision = Decision {
            model: prompt.model.to_owned(),
            reason,
            freshness: Freshness::of(age_ms, settings.ttl_ms),
            telemetry_age_ms: age_ms,
            prompt_tokens: prompt.tokens,
            candidates,
            candidate_count: scored.len() as u32,
            excluded: eligible.excluded,
            prefiller: prefiller.map(|member| member.replica.endpoint.clone()),
            ..blank
        };

        let mut keys = overlap::keys_to_remember(prompt.scope, marks);
        // A replica that has served an adapter probably still holds it.
        keys.extend(prompt.adapter.map(|_| Key::mark(prompt.scope).0));
        let placement = Placement {
            route,
            keys,
            session: prompt.session,
            streaming: query.facts.stream,
            text_bytes: prompt.is_all_text.then_some(prompt.bytes),
        };
        let saturated = reason == Reason::PoolSaturated && !settings.shadow;
        Pick { decision, refusal: saturated.then(Refusal::saturated), placement: Some(placement) }
    }

    /// Why the choice should not be ours, if it should not.
    fn reason_not_to_pick(&self, eligible: &Eligible, naming: Naming) -> Option<Reason> {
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
    fn prefill(
        &self,
        scorer: &Scorer<'_>,
        decoder: &Scored,
        api: Option<Api>,
    ) -> Option<RemotePrefill> {
        let pool = scorer.prompt.pool;
        let worth_it = pool.prefill_sidecar
            && matches!(api, Some(Api::Chat | Api::Completions | Api::Responses))
            && pool.members.get(decoder.member)?.role == Role::Decode
            && decoder.inputs.uncached_tokens
                >= f64::from(self.fleet().settings.remote_prefill_min_tokens);
        if !worth_it {
            return None;
        }
        let ranking = scorer.rank(&eligibility::prefillers(self, pool, scorer.now), None);
        let best = ranking.leaders.first()?;
        let pending_tokens = best.inputs.uncached_tokens.ceil() as u32;
        Some(RemotePrefill { member: best.member, pending_tokens })
    }
}
