//! Which of a pool's members can take a request, and why the others cannot.

use smallvec::SmallVec;

use super::prompt::Prompt;
use super::{Query, Terms};
use crate::decision::{Excluded, Exclusion};
use crate::fleet::Role;
use crate::outcome::{Attempt, Outcome};
use crate::request::{Api, id_hash};
use crate::router::Router;
use crate::routing::route::DESTINATIONS;
use crate::state::pools::{Member, PoolView};
use crate::state::replicas::{ReplicaState, Slot};
use crate::{Millis, elapsed};

/// Endpoints named for each cause of exclusion.
const NAMED_PER_CAUSE: usize = 4;
/// How long a replica is avoided after the host could not follow a pick of it.
const BYPASSED_MS: Millis = 1_000;
/// How long a stalled replica is tried only with requests that can be moved off it again.
const CAUTIOUS_MS: Millis = 60_000;

/// What a request asks of a replica.
pub(super) struct Needs<'a> {
    api: Option<Api>,
    name: Option<u64>,
    /// Whether `name` is an adapter's.
    is_adapter: bool,
    tokens: Option<u32>,
    subset: Option<&'a dyn Fn(&str) -> bool>,
    response_home: Option<Slot>,
}

impl<'a> Needs<'a> {
    pub(super) fn of(prompt: &Prompt<'_>, query: &Query<'a>, terms: &Terms<'_>) -> Self {
        let (facts, pool) = (query.facts, prompt.pool);
        // What counts is the name that reaches the replica.
        let sent = pool.served_name.as_deref().or(facts.model.as_deref()).or(query.model);
        let name = match prompt.adapter {
            // Few engines list adapters beside their models, and then only the others lack it.
            Some(adapter) => Some(adapter).filter(|adapter| pool.lists_name(*adapter)),
            None => {
                sent.map(|name| id_hash(name.as_bytes())).filter(|name| pool.serves_name(*name))
            }
        };
        Self {
            api: query.api.or(terms.needs),
            name,
            is_adapter: prompt.adapter.is_some(),
            tokens: (!facts.marks.is_empty() && !facts.batch).then_some(prompt.tokens),
            subset: query.subset,
            response_home: prompt.response_home,
        }
    }

    fn unmet_by(&self, member: &Member) -> Option<Exclusion> {
        // The size is an estimate, so only a prompt half as long again is clearly too long.
        let too_long = |(tokens, limit): (u32, u32)| tokens / 3 > limit / 2;
        if member.role == Role::Prefill {
            Some(Exclusion::PrefillOnly)
        } else if member.cordoned {
            Some(Exclusion::Cordoned)
        } else if self.subset.is_some_and(|allows| !allows(&member.replica.endpoint)) {
            Some(Exclusion::OutsideSubset)
        } else if self.api.is_some_and(|api| !member.serves_api(api)) {
            Some(Exclusion::Api)
        } else if self.name.is_some_and(|name| !member.serves_name(name)) {
            Some(Exclusion::ModelName)
        } else if self.tokens.zip(member.context_length).is_some_and(too_long) {
            Some(Exclusion::ContextLength)
        } else {
            None
        }
    }
}

fn unfit(router: &Router, state: &ReplicaState, now: Millis) -> Option<Exclusion> {
    let settings = &router.fleet().settings;
    if state.telemetry.is_unhealthy(settings.ttl_ms, now) {
        Some(Exclusion::Unhealthy)
    } else if state.standing.is_ejected(now) {
        Some(Exclusion::Ejected)
    } else if settings.max_requests_per_replica.is_some_and(|cap| state.load.requests >= cap) {
        Some(Exclusion::AtCapacity)
    } else {
        None
    }
}

#[derive(Default)]
pub(super) struct Eligible {
    /// Positions in the pool.
    pub(super) members: Vec<usize>,
    /// Those that are to be tried only after the others.
    pub(super) reserves: SmallVec<[usize; DESTINATIONS]>,
    /// The first few that are left out only for `max_requests_per_replica`.
    pub(super) full: SmallVec<[usize; DESTINATIONS]>,
    pub(super) avoided: Vec<Attempt>,
    pub(super) excluded: Vec<Excluded>,
    /// The youngest telemetry among them or, if there are none, in the pool.
    pub(super) newest_age_ms: Option<u64>,
    /// Whether the one member left is the home of the response that the request continues.
    pub(super) bound_to_response: bool,
    /// Whether the choice cannot be left to a balancer, since some members might answer the
    /// request's adapter with the base model.
    pub(super) bound_to_adapter: bool,
}

impl Eligible {
    pub(super) fn among(router: &Router, pool: &PoolView, needs: &Needs<'_>, now: Millis) -> Self {
        let state = |member: &Member| router.replicas.get(member.slot);
        let verdict =
            |member| needs.unmet_by(member).or_else(|| unfit(router, state(member)?, now));
        let home = needs.response_home.filter(|home| {
            pool.members.iter().any(|member| {
                member.slot == *home
                    && matches!(
                        verdict(member),
                        None | Some(
                            Exclusion::AtCapacity | Exclusion::Ejected | Exclusion::Cordoned
                        )
                    )
            })
        });
        let adapter = needs.name.filter(|_| needs.is_adapter);
        let lacks = |adapter| pool.members.iter().any(|member| !member.serves_name(adapter));
        let mut eligible = Self {
            bound_to_response: home.is_some(),
            bound_to_adapter: adapter.is_some_and(lacks),
            ..Self::default()
        };
        let age = |member| state(member)?.telemetry.age_ms(now);
        eligible.members.reserve(pool.members.len());
        for (at, member) in pool.members.iter().enumerate() {
            let elsewhere = home.is_some_and(|home| home != member.slot);
            // A home that is failing or cordoned is still the only replica that can answer.
            let verdict = match verdict(member) {
                Some(Exclusion::Ejected | Exclusion::Cordoned) if home == Some(member.slot) => None,
                verdict => verdict,
            };
            if verdict == Some(Exclusion::AtCapacity) && eligible.full.len() < DESTINATIONS {
                eligible.full.push(at);
            }
            match verdict.or(elsewhere.then_some(Exclusion::ResponseElsewhere)) {
                Some(why) => eligible.exclude(member, why),
                None => {
                    eligible.members.push(at);
                    eligible.newest_age_ms = match (eligible.newest_age_ms, age(member)) {
                        (Some(newest), Some(age)) => Some(newest.min(age)),
                        (newest, age) => newest.or(age),
                    };
                }
            }
        }
        if eligible.members.is_empty() {
            eligible.newest_age_ms = pool.members.iter().filter_map(age).min();
        }
        eligible
    }

    /// How many more requests the members may take, under a cap.
    pub(super) fn places_left(&self, router: &Router, pool: &PoolView) -> Option<u32> {
        let cap = router.fleet().settings.max_requests_per_replica?;
        let states =
            self.members.iter().filter_map(|at| router.replicas.get(pool.members.get(*at)?.slot));
        states.map(|state| cap.saturating_sub(state.load.requests)).reduce(u32::saturating_add)
    }

    /// Sets aside the members that are best avoided, as long as others remain.
    pub(super) fn narrow(
        &mut self,
        router: &Router,
        prompt: &Prompt<'_>,
        terms: &Terms<'_>,
        now: Millis,
    ) {
        let pool = prompt.pool;
        let objection = |member: &Member| {
            let state = router.replicas.get(member.slot)?;
            let subjects = [prompt.subjects.name, prompt.subjects.key];
            let attempt =
                |outcome, status| Some(Attempt::new(&member.replica.endpoint, outcome, status));
            let is_stalled = || state.standing.stalled_ms(now).is_some_and(|ms| ms < CAUTIOUS_MS);
            match state.standing.objection(subjects, now) {
                Some(fault) => attempt(fault.outcome, fault.status),
                None if !terms.can_move && state.standing.is_still() && is_stalled() => {
                    attempt(Outcome::Stalled, None)
                }
                None if state.standing.alone_failed_on(prompt.subjects.prompt) => {
                    attempt(Outcome::Failed, None)
                }
                None if state.bypassed_at.is_some_and(|at| elapsed(at, now) < BYPASSED_MS) => {
                    attempt(Outcome::Bypassed, None)
                }
                None => None,
            }
        };
        let avoided = self.prefer(pool, |member| objection(member).is_none());
        let avoided = avoided.iter().filter_map(|at| objection(pool.members.get(*at)?));
        self.avoided = avoided.take(NAMED_PER_CAUSE).collect();
        self.prefer(pool, Member::has_weight);
        // Some engines load an adapter on demand, and only a try can tell which.
        if prompt.adapter.is_some() && !terms.can_retry {
            self.prefer(pool, |member| prompt.lists_adapter(router, member));
        }
        if prompt.adapter.is_some() {
            let lists = |at: &&usize| {
                pool.members.get(**at).is_some_and(|it| prompt.lists_adapter(router, it))
            };
            self.reserves.extend(self.members.iter().find(lists).copied());
        }
    }

    /// Keeps only the members that pass `test`, if any does, and returns the others.
    fn prefer(&mut self, pool: &PoolView, test: impl Fn(&Member) -> bool) -> Vec<usize> {
        let passes = |at: &usize| pool.members.get(*at).is_some_and(&test);
        if self.members.iter().all(passes) || !self.members.iter().any(passes) {
            return Vec::new();
        }
        let others = Vec::from_iter(self.members.extract_if(.., |at| !passes(at)));
        self.reserves.insert_many(0, others.iter().copied().take(DESTINATIONS));
        others
    }

    fn exclude(&mut self, member: &Member, why: Exclusion) {
        if !self.excluded.iter().any(|excluded| excluded.why == why) {
            self.excluded.push(Excluded { why, count: 0, endpoints: Vec::new() });
        }
        for excluded in self.excluded.iter_mut().filter(|excluded| excluded.why == why) {
            excluded.count += 1;
            if excluded.endpoints.len() < NAMED_PER_CAUSE {
                excluded.endpoints.push(member.replica.endpoint.clone());
            }
        }
    }
}

/// The positions of the prefill replicas that can take work.
pub(super) fn prefillers(router: &Router, pool: &PoolView, now: Millis) -> Vec<usize> {
    let ready = |member: &Member| {
        let state = router.replicas.get(member.slot);
        member.role == Role::Prefill
            && !member.cordoned
            && state.is_some_and(|state| unfit(router, state, now).is_none())
    };
    (pool.members.iter().enumerate())
        .filter(|(_, member)| ready(member))
        .map(|(at, _)| at)
        .collect()
}

/// The positions of the members that could serve the request if they were well.
pub(super) fn capable(pool: &PoolView, needs: &Needs<'_>) -> Vec<usize> {
    let members = pool.members.iter().enumerate();
    members.filter(|(_, member)| needs.unmet_by(member).is_none()).map(|(at, _)| at).collect()
}
