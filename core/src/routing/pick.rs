//! Choosing a replica: find the pool, filter its members, score them, take the cheapest. A pick
//! changes nothing; an [`Exchange`](crate::exchange::Exchange) acts on it.

mod eligibility;
mod gate;
mod prompt;
mod scoring;

use std::sync::Arc;

use smallvec::SmallVec;

use self::eligibility::{Eligible, Needs};
pub(crate) use self::gate::{Claim, Gate, Wait, has_room, is_full};
use self::prompt::Prompt;
use self::scoring::{Scored, Scorer};
use super::overlap::Overlap;
use super::route::{DESTINATIONS, RemotePrefill, Route};
use crate::Millis;
use crate::decision::{Decision, Exclusion, Reason};
use crate::fleet::Role;
use crate::observation::Freshness;
use crate::refusal::Refusal;
use crate::request::{Api, RequestFacts};
use crate::router::Router;
use crate::scan::Work;
use crate::settings::{FailOpen, Settings};
use crate::state::pools::Naming;
use crate::update::Footprint;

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

/// The version of the rules in [`Decision::policy_version`]. Raise it when a recorded input comes to
/// mean something else, and keep [`policy::cost`](crate::policy::cost) as it was for older records.
const POLICY_VERSION: u32 = 1;

/// What an [`Exchange`](crate::exchange::Exchange) knows of a request beyond its [`Query`].
#[derive(Clone, Copy, Default)]
pub(crate) struct Terms<'a> {
    pub(crate) work: Work,
    /// The API that a replica must serve, if the query names none.
    pub(crate) needs: Option<Api>,
    /// A short hash of the API key that replicas will see.
    pub(crate) key: u32,
    /// Whether it will be tried elsewhere if its replica turns it down.
    pub(crate) can_retry: bool,
    /// Whether it can also be moved off a replica that gives it no output.
    pub(crate) can_move: bool,
    /// Set if it can wait.
    pub(crate) gate: Option<Gate<'a>>,
}

/// What a replica can turn down, each as a short hash.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Subjects {
    /// 0 if the prompt was not read.
    pub(crate) prompt: u32,
    /// 0 if a 404 could not be about the model's name.
    pub(crate) name: u32,
    pub(crate) key: u32,
}

/// What a flight needs to charge a request to whichever replica serves it.
#[derive(Debug)]
pub(crate) struct Placement {
    pub(crate) route: Route,
    /// The keys under which to remember the prompt.
    pub(crate) keys: Vec<u64>,
    pub(crate) session: Option<u64>,
    pub(crate) streaming: bool,
    pub(crate) footprint: Footprint,
    pub(crate) subjects: Subjects,
    /// A stored response that it names and whose home we do not know.
    pub(crate) lost_response: Option<u64>,
    /// The prompt's size, if it is fit to be compared with the reply's token count.
    pub(crate) text_bytes: Option<u32>,
    /// How long ago the prompt that it continues ended.
    pub(crate) returned_after_ms: Option<Millis>,
}

/// The answer to a [`Query`].
#[derive(Debug)]
pub struct Pick {
    /// What was decided, and why.
    pub decision: Decision,
    /// Set when the request should be answered at once instead of forwarded.
    pub refusal: Option<Refusal>,
    pub(crate) placement: Option<Placement>,
    /// Set when it should not be sent yet.
    pub(crate) wait: Option<Wait>,
    /// How many more requests its candidates may take, under a cap.
    pub(crate) places_left: Option<u32>,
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

    /// The tokens that its replica would have to compute.
    pub(crate) fn uncached_tokens(&self) -> u32 {
        let cached = self.decision.picked().map_or(0, |picked| picked.cached_tokens);
        self.decision.prompt_tokens.saturating_sub(cached)
    }

    /// Takes the pick back, for a request that will not be sent.
    pub(crate) fn withdraw(&mut self) {
        (self.decision.candidates, self.decision.prefiller, self.wait) = (Vec::new(), None, None);
        if let Some(placement) = &mut self.placement {
            placement.route.steers = false;
        }
    }

    /// Turns the pick into a refusal for want of room.
    pub(crate) fn refuse(&mut self, refusal: Refusal) {
        self.withdraw();
        (self.decision.reason, self.refusal) = (Reason::PoolSaturated, Some(refusal));
    }
}

impl Router {
    /// Decides where a request should go.
    pub fn pick(&self, query: &Query<'_>, now: Millis) -> Pick {
        self.pick_on_terms(query, &Terms::default(), now)
    }

    pub(crate) fn pick_on_terms(&self, query: &Query<'_>, terms: &Terms<'_>, now: Millis) -> Pick {
        let settings = &self.fleet().settings;
        let Some(prompt) = Prompt::of(self, query, terms, now) else { return self.no_pool(query) };
        let (pool, marks) = (prompt.pool, &query.facts.marks);
        let needs = Needs::of(&prompt, query, terms);
        let mut eligible = Eligible::among(self, pool, &needs, now);
        let abstention = self.reason_not_to_pick(&eligible, prompt.naming);
        if query.must_pick && abstention == Some(Reason::AllUnhealthy) {
            eligible.members = eligibility::capable(pool, &needs);
        }
        let places_left = eligible.places_left(self, pool);
        eligible.narrow(self, &prompt, terms, now);
        if abstention.is_some() && !query.must_pick {
            (eligible.members, eligible.reserves) = Default::default();
        }

        let overlap = Overlap::find(prompt.scope, marks, prompt.bytes, pool, self);
        let ahead = terms.gate.map_or(&[][..], |gate| gate.ahead);
        let scorer =
            Scorer { router: self, prompt: &prompt, overlap, ahead, seed: query.seed, now };
        let (ranking, wait) = match terms.gate {
            Some(gate) if abstention.is_none() && !settings.shadow => {
                gate.admit(&scorer, &eligible.members)
            }
            _ => (scorer.rank(&eligible.members), None),
        };
        let mut route = Route {
            pool: Arc::clone(pool),
            leaders: ranking.leaders.iter().map(|leader| scorer.target(leader)).collect(),
            reserves: eligible.reserves,
            prefill: self.prefill(&scorer, ranking.leaders.first(), query.api),
            steers: !settings.shadow,
            // Engines spread such work over their ranks by themselves.
            names_rank: terms.work == Work::Generates,
        };
        if terms.gate.is_some() && !eligible.bound_to_response {
            // Having no room is a reason to wait, but not to let a request fail.
            let full = if settings.queue.wait_at_limit { &eligible.full[..] } else { &[] };
            route.add_reserves(eligible.members.iter().chain(full).copied());
        }
        route.keep_in_reach(|member| prompt.lists_adapter(self, member));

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
            candidate_count: eligible.members.len() as u32,
            excluded: eligible.excluded,
            avoided: eligible.avoided,
            prefiller: prefiller.map(|member| member.replica.endpoint.clone()),
            ..self.blank_decision()
        };
        let is_saturated = reason == Reason::PoolSaturated && !settings.shadow;
        let is_stranded =
            eligible.bound_to_adapter && eligible.members.is_empty() && !settings.shadow;
        let placement = Some(prompt.placement(route, &scorer, query.facts));
        Pick {
            decision,
            refusal: is_saturated
                .then(Refusal::saturated)
                .or(is_stranded.then(Refusal::no_replica)),
            placement,
            wait,
            places_left,
        }
    }

    fn blank_decision(&self) -> Decision {
        let Settings { shadow, weights, .. } = self.fleet().settings;
        Decision { shadow, weights, policy_version: POLICY_VERSION, ..Decision::default() }
    }

    fn no_pool(&self, query: &Query<'_>) -> Pick {
        let (reason, refusal) = match query.model.or(query.facts.model.as_deref()) {
            _ if self.pools.is_empty() => (Reason::NoBackendCandidates, Refusal::no_pools()),
            Some(name) => (Reason::UnknownModel, Refusal::unknown_model(name)),
            None => (Reason::UnknownModel, Refusal::missing_model()),
        };
        let decision = Decision { reason, ..self.blank_decision() };
        Pick { decision, refusal: Some(refusal), placement: None, wait: None, places_left: None }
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
        let is_bound = eligible.bound_to_response || eligible.bound_to_adapter;
        if settings.fail_open == FailOpen::Ledger || is_bound {
            return None;
        }
        match Freshness::of(eligible.newest_age_ms, settings.ttl_ms) {
            Freshness::Fresh => None,
            Freshness::Stale => Some(Reason::StaleTelemetry),
            Freshness::Missing => Some(Reason::MissingTelemetry),
        }
    }

    /// The prefill replica, when the decoder's sidecar can use one and enough is uncached. Some
    /// decoders need one for every request, even if Envoy is to choose among them.
    fn prefill(
        &self,
        scorer: &Scorer<'_>,
        decoder: Option<&Scored>,
        api: Option<Api>,
    ) -> Option<RemotePrefill> {
        let pool = scorer.prompt.pool;
        let generates =
            matches!(api, Some(Api::Chat | Api::Completions | Api::Responses | Api::Messages));
        if !pool.prefill_sidecar || !generates {
            return None;
        }
        let least = f64::from(self.fleet().settings.remote_prefill_min_tokens);
        let (is_wanted, rank) = match decoder {
            Some(decoder) => {
                let replica = &pool.members.get(decoder.member)?.replica;
                let pays = replica.role == Role::Decode && decoder.inputs.uncached_tokens >= least;
                (pays || replica.needs_prefiller, replica.rank)
            }
            None => (pool.members.iter().any(|member| member.replica.needs_prefiller), None),
        };
        if !is_wanted {
            return None;
        }
        // The sidecar copies the rank header to the prefill request, so one rank has to suit both.
        let mut prefillers = eligibility::prefillers(self, pool, scorer.now);
        let has_rank = |at: &usize| pool.members.get(*at).is_some_and(|it| it.replica.rank == rank);
        if prefillers.iter().any(has_rank) {
            prefillers.retain(has_rank);
        }
        let ranking = scorer.rank_from(&prefillers, None);
        let best = ranking.leaders.first()?;
        let pending_tokens = best.inputs.uncached_tokens.ceil() as u32;
        Some(RemotePrefill { member: best.member, pending_tokens })
    }
}
