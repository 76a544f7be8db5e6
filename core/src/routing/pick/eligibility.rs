//! Which of a pool's members can take a request, and why the others cannot.

use super::Query;
use super::prompt::Prompt;
use crate::Millis;
use crate::decision::{Excluded, Exclusion};
use crate::fleet::Role;
use crate::request::{Api, id_hash};
use crate::router::Router;
use crate::state::pools::{Member, PoolView};
use crate::state::replicas::{ReplicaState, Slot};

/// Endpoints named for each cause of exclusion.
const NAMED_PER_CAUSE: usize = 4;

/// What a request asks of a replica.
pub(super) struct Needs<'a> {
    api: Option<Api>,
    name: Option<u64>,
    tokens: Option<u32>,
    subset: Option<&'a dyn Fn(&str) -> bool>,
    response_home: Option<Slot>,
}

impl<'a> Needs<'a> {
    pub(super) fn of(prompt: &Prompt<'_>, query: &Query<'a>) -> Self {
        let facts = query.facts;
        // The body reaches the replica unchanged, so its name is the one that must be served.
        let name = match prompt.adapter {
            Some(_) => None,
            None => facts.model.as_deref().or(query.model),
        };
        let name = name.map(|name| id_hash(name.as_bytes()));
        Self {
            api: query.api,
            name: name.filter(|name| prompt.pool.serves_name(*name)),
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
    } else if state.is_ejected(now) {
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
    pub(super) excluded: Vec<Excluded>,
    /// The youngest telemetry among them or, if there are none, in the pool.
    pub(super) newest_age_ms: Option<u64>,
    /// Whether the one member left is the home of the response that the request continues.
    pub(super) bound_to_response: bool,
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
                        None | Some(Exclusion::AtCapacity | Exclusion::Ejected)
                    )
            })
        });
        let mut eligible = Self { bound_to_response: home.is_some(), ..Self::default() };
        eligible.members.reserve(pool.members.len());
        for (at, member) in pool.members.iter().enumerate() {
            let elsewhere = home.is_some_and(|home| home != member.slot);
            // A home that has been failing is still the only replica that can answer.
            let verdict = verdict(member)
                .filter(|why| *why != Exclusion::Ejected || home != Some(member.slot));
            match verdict.or(elsewhere.then_some(Exclusion::ResponseElsewhere)) {
                Some(why) => eligible.exclude(member, why),
                None => eligible.members.push(at),
            }
        }
        let age = |member| state(member)?.telemetry.age_ms(now);
        eligible.newest_age_ms = if eligible.members.is_empty() {
            pool.members.iter().filter_map(age).min()
        } else {
            eligible.members.iter().filter_map(|at| age(pool.members.get(*at)?)).min()
        };
        eligible
    }

    /// Leaves out the members of weight 0, unless there are no others.
    pub(super) fn spare_last_resorts(&mut self, pool: &PoolView) {
        let has_weight = |at: &usize| pool.members.get(*at).is_some_and(|it| it.has_weight());
        if self.members.iter().any(has_weight) {
            self.members.retain(has_weight);
        }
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
