//! A request that has yet to be sent, and what to do with it when there is no good pick.

use std::fmt::Debug;

use super::HeldBytes;
use crate::Millis;
use crate::decision::Reason;
use crate::head::Head;
use crate::pick::{Pick, Query};
use crate::refusal::Refusal;
use crate::request::RequestFacts;
use crate::router::Router;

/// What a host does with a request for which there is no good pick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fallback {
    /// Its balancer chooses within the pool. A request that fits no pool is refused.
    HostBalancer,
    /// As `HostBalancer`, but its own route table may know what to do with a request that fits no
    /// pool, so that passes too.
    HostRoutes,
    /// It has no balancer, so even a poor pick is made. A request with none is refused.
    BestEffort,
}

/// The endpoints that a pick must stay within.
pub trait Subset: Debug + Send + Sync {
    /// Whether `endpoint` is one of them.
    fn allows(&self, endpoint: &str) -> bool;
}

/// A request whose headers have arrived.
#[derive(Debug)]
#[non_exhaustive]
pub struct Arrival {
    /// The host's name for it, which no other open request of the same router has.
    pub id: u64,
    /// What its headers say.
    pub head: Head,
    /// What to do if there is no good pick.
    pub fallback: Fallback,
    /// Randomness for breaking ties.
    pub seed: u64,
    /// Limits the pick.
    pub subset: Option<Box<dyn Subset>>,
}

impl Arrival {
    /// A request that may go to any replica.
    pub fn new(id: u64, head: Head, fallback: Fallback, seed: u64) -> Self {
        Self { id, head, fallback, seed, subset: None }
    }
}

/// How much of a request's body the host will show.
#[derive(Debug)]
#[non_exhaustive]
pub enum Body {
    /// There is none, or the host is set to pick from the headers.
    Unread,
    /// It will come in chunks.
    Coming {
        /// The most that the host can hold of it.
        limit: usize,
    },
    /// The host is wrongly set not to show it. This says so, if no pool can be told without it.
    Withheld(Refusal),
    /// The host has scanned it.
    Scanned(RequestFacts),
}

#[derive(Debug)]
pub(crate) struct Request {
    pub(super) id: u64,
    pub(super) head: Head,
    pub(super) facts: RequestFacts,
    /// Why the body was not read to its end, for a refusal that would blame the body.
    pub(super) cut_short: Option<Refusal>,
    pub(super) held: HeldBytes,
    fallback: Fallback,
    seed: u64,
    subset: Option<Box<dyn Subset>>,
}

impl Request {
    pub(super) fn new(arrival: Arrival, router: &Router) -> Self {
        let Arrival { id, head, fallback, seed, subset } = arrival;
        let (facts, held) = (RequestFacts::default(), router.held.open());
        Self { id, head, facts, cut_short: None, held, fallback, seed, subset }
    }

    /// The pick, whose refusal is the one that this request's host is to send.
    pub(super) fn pick(&self, router: &Router, now: Millis) -> Pick {
        let allows = |endpoint: &str| self.subset.as_ref().is_none_or(|it| it.allows(endpoint));
        let query = Query {
            subset: self.subset.is_some().then_some(&allows),
            must_pick: self.fallback == Fallback::BestEffort,
            ..self.head.query(&self.facts, self.seed)
        };
        let mut pick = router.pick(&query, now);
        if query.must_pick && pick.decision.reason == Reason::NoBackendCandidates {
            pick = any_replica(router, &query, pick, now);
        }
        pick.refusal = self.refusal(&pick);
        pick
    }

    fn refusal(&self, pick: &Pick) -> Option<Refusal> {
        let Some(refusal) = &pick.refusal else {
            let is_stranded = self.fallback == Fallback::BestEffort
                && !pick.decision.shadow
                && pick.destinations().is_empty();
            return is_stranded.then(Refusal::no_replica);
        };
        if self.fallback == Fallback::HostRoutes && pick.decision.reason != Reason::PoolSaturated {
            return None;
        }
        match &self.cut_short {
            Some(why) if refusal.status == 400 => Some(why.clone()),
            _ => Some(refusal.clone()),
        }
    }
}

/// If the prompt is too long or the API unknown, a replica's own error says so best.
fn any_replica(router: &Router, query: &Query<'_>, failed: Pick, now: Millis) -> Pick {
    let bare = RequestFacts {
        model: query.facts.model.clone(),
        previous_response: query.facts.previous_response,
        ..RequestFacts::default()
    };
    let mut any = router.pick(&Query { facts: &bare, api: None, ..*query }, now);
    any.decision.reason = failed.decision.reason;
    any.decision.excluded = failed.decision.excluded;
    any
}
