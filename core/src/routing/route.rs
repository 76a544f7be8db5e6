//! Where a request is to go.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::headers;
use crate::state::pools::{Member, PoolView};

/// The pick and its runners-up.
pub(crate) const DESTINATIONS: usize = 3;

/// A member that was scored for a request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    /// A position in the pool.
    pub(crate) member: usize,
    /// The request's tokens that it is predicted to hold.
    pub(crate) cached_tokens: u32,
}

/// Prefill that runs on another replica than the decode.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RemotePrefill {
    /// A position in the pool.
    pub(crate) member: usize,
    pub(crate) pending_tokens: u32,
}

/// A request's pool and, unless the host's own balancer is to choose, its replica.
#[derive(Debug)]
pub struct Route {
    pub(crate) pool: Arc<PoolView>,
    /// Cheapest first.
    pub(crate) leaders: SmallVec<[Target; 4]>,
    pub(crate) prefill: Option<RemotePrefill>,
    /// False in shadow mode, where the host's balancer chooses whatever was scored.
    pub(crate) steers: bool,
}

impl Route {
    /// The targets that the host is told to try, in order.
    fn followed(&self) -> &[Target] {
        if self.steers { &self.leaders } else { &[] }
    }

    pub(crate) fn member(&self, at: usize) -> Option<&Member> {
        self.pool.members.get(at)
    }

    /// The target that the host is told to try first.
    pub(crate) fn picked(&self) -> Option<Target> {
        self.followed().first().copied()
    }

    pub(crate) fn rank(&self) -> Option<u32> {
        self.member(self.picked()?.member)?.replica.rank
    }

    pub(crate) fn prefiller(&self) -> Option<&Member> {
        self.picked()?;
        self.member(self.prefill?.member)
    }

    /// The endpoints to try, in order; none when the host's balancer should choose.
    pub fn destinations(&self) -> SmallVec<[&str; DESTINATIONS]> {
        let rank = self.rank();
        let mut endpoints = SmallVec::new();
        for member in self.followed().iter().filter_map(|target| self.member(target.member)) {
            let endpoint = member.replica.endpoint.as_str();
            // A retry carries the same rank header, which an engine without that rank would refuse.
            let takes_rank = rank.is_none() || self.pool.position(endpoint, rank).is_some();
            if takes_rank && endpoints.len() < DESTINATIONS && !endpoints.contains(&endpoint) {
                endpoints.push(endpoint);
            }
        }
        endpoints
    }

    /// The target behind an endpoint that the host says it used. Without our rank header the engine
    /// chose a rank unseen, and the first stands in for it.
    pub(crate) fn target_at(&self, endpoint: &str) -> Option<Target> {
        let mut ranks = [self.rank(), None, Some(0)].into_iter();
        let member = ranks.find_map(|rank| self.pool.position(endpoint, rank))?;
        let is_there = |target: &&Target| {
            self.member(target.member).is_some_and(|scored| scored.replica.endpoint == endpoint)
        };
        let scored = self.leaders.iter().find(is_there);
        Some(Target { member, cached_tokens: scored.map_or(0, |target| target.cached_tokens) })
    }

    /// Gives `set` each request header that carries the route, with at most `runners_up` endpoints
    /// after the pick.
    pub fn headers(&self, runners_up: usize, mut set: impl FnMut(&'static str, &str)) {
        set(headers::POOL, &headers::escape(&self.pool.id));
        let mut destinations = self.destinations();
        destinations.truncate(runners_up.saturating_add(1));
        if !destinations.is_empty() {
            set(headers::DESTINATION, &headers::escape(&destinations.join(",")));
        }
        if let Some(rank) = self.rank() {
            set(headers::RANK, &rank.to_string());
        }
        if let Some(prefiller) = self.prefiller() {
            set(headers::PREFILLER, &headers::escape(&prefiller.replica.endpoint));
        }
    }
}
