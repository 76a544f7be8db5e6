//! A request that has yet to be sent, and what to do with it when there is no good pick.

use std::fmt::Debug;

use super::HeldBytes;
use super::flight::Origin;
use crate::admission::WaitReason;
use crate::decision::{DecisionRecord, Reason};
use crate::head::Head;
use crate::pick::{Claim, Gate, Pick, Query, Terms, Wait};
use crate::refusal::Refusal;
use crate::request::RequestFacts;
use crate::router::Router;
use crate::scan::Work;
use crate::{Millis, elapsed};

/// A body that the gateway does not read is taken to reach its replica at once, up to this size.
const PROMPT_UPLOAD_BYTES: u32 = 256 << 10;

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
    /// Whether the host will follow a [`RetryPlan`](super::RetryPlan).
    pub host_retries: bool,
}

impl Arrival {
    /// A request that may go to any replica.
    pub fn new(id: u64, head: Head, fallback: Fallback, seed: u64) -> Self {
        Self { id, head, fallback, seed, subset: None, host_retries: false }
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
    pub(crate) id: u64,
    pub(crate) head: Head,
    pub(crate) facts: RequestFacts,
    /// When it had been read.
    pub(crate) since: Millis,
    pub(crate) wait_reason: Option<WaitReason>,
    /// Why the body was not read to its end, for a refusal that would blame the body.
    pub(super) cut_short: Option<Refusal>,
    pub(super) held: HeldBytes,
    /// Whether all of the body has arrived.
    pub(super) is_whole: bool,
    /// Whether running it twice is known to do no harm.
    pub(super) is_repeatable: bool,
    /// As it was on arrival, since waiting would add to it.
    returned_after_ms: Option<Millis>,
    host_retries: bool,
    fallback: Fallback,
    seed: u64,
    subset: Option<Box<dyn Subset>>,
}

impl Request {
    pub(super) fn new(arrival: Arrival, router: &Router) -> Self {
        let Arrival { id, head, fallback, seed, subset, host_retries } = arrival;
        Self {
            id,
            facts: RequestFacts::default(),
            since: 0,
            wait_reason: None,
            cut_short: None,
            held: router.held.open(),
            is_whole: head.content_length.is_some_and(|length| length <= PROMPT_UPLOAD_BYTES),
            is_repeatable: head.operation.is_repeatable_unread() && !head.upgrades,
            returned_after_ms: None,
            head,
            host_retries,
            fallback,
            seed,
            subset,
        }
    }

    pub(super) fn host_retries(&self, router: &Router) -> bool {
        self.host_retries && !router.fleet().settings.shadow
    }

    /// The pick, whose refusal is the one that this request's host is to send. With `ahead`, the
    /// claims of those before it in the queue, the pick may say to wait.
    pub(crate) fn pick(&self, router: &Router, ahead: Option<&[Claim]>, now: Millis) -> Pick {
        let settings = &router.fleet().settings;
        let allows = |endpoint: &str| self.subset.as_ref().is_none_or(|it| it.allows(endpoint));
        let query = Query {
            subset: self.subset.is_some().then_some(&allows),
            must_pick: self.fallback == Fallback::BestEffort,
            ..self.head.query(&self.facts, self.seed)
        };
        let ahead = if router.is_draining() || settings.shadow { None } else { ahead };
        let (priority, queues) = (self.head.class.priority, settings.queue.enabled);
        let can_retry = self.host_retries(router) && settings.retry;
        let terms = Terms {
            work: self.head.operation.work,
            needs: self.head.operation.needs,
            key: self.head.key_subject,
            can_retry,
            can_move: can_retry && self.is_repeatable && self.facts.stream,
            gate: ahead.map(|ahead| Gate { priority, queues, ahead }),
        };
        let mut pick = router.pick_on_terms(&query, &terms, now);
        if query.must_pick && pick.decision.reason == Reason::NoBackendCandidates {
            pick = any_replica(router, &query, pick, now);
        }
        pick.refusal = self.refusal(&pick);

        let name = self.model().unwrap_or(&pick.decision.model);
        let pool = pick.route().map(|route| &route.pool);
        let logical = pool.filter(|pool| !pool.catch_all).map_or(name, |pool| &pool.model);
        if pool.is_some() && !self.head.may_use(&[name, logical]) {
            // To this tenant, it does not exist.
            pick.refusal = Some(Refusal::unknown_model(name));
            pick.decision.reason = Reason::UnknownModel;
            pick.withdraw();
        } else if ahead.is_some() && pool.is_some_and(|pool| router.is_starting(pool, now)) {
            pick.wait = Some(Wait { is_for_all: true, ..Wait::because(WaitReason::ColdStart) });
        } else if ahead.is_some()
            && settings.queue.wait_at_limit
            && pick.decision.reason == Reason::PoolSaturated
        {
            pick.wait = Some(Wait::because(WaitReason::RequestLimit));
        }
        pick
    }

    fn model(&self) -> Option<&str> {
        self.head.model.as_deref().or(self.facts.model.as_deref())
    }

    /// Whether it takes its turn among other requests, given its pick.
    pub(crate) fn can_queue(&self, pick: &Pick, router: &Router) -> bool {
        let settings = &router.fleet().settings;
        (settings.queue.enabled || settings.queue.wait_at_limit)
            && !router.is_draining()
            && !settings.shadow
            && pick.refusal.is_none()
            && pick.decision.reason.is_pick()
            && self.head.operation.work != Work::Free
    }

    pub(crate) fn longest_wait_ms(&self, pick: &Pick, router: &Router) -> Millis {
        let class = &self.head.class;
        let usual = class.max_wait_ms.unwrap_or(router.fleet().settings.queue.max_wait_ms);
        let cold_start = pick.route().and_then(|route| route.pool.cold_start_wait_ms);
        match (pick.wait.map(|wait| wait.reason), cold_start) {
            (Some(WaitReason::ColdStart), Some(cold)) if class.shed => cold.min(usual),
            (Some(WaitReason::ColdStart), Some(cold)) => cold,
            _ => usual,
        }
    }

    pub(crate) fn note_wait(&mut self, pick: &Pick) {
        // With no reason of its own, it stands behind others that found the replicas busy.
        self.wait_reason = Some(pick.wait.map_or(WaitReason::ReplicasBusy, |wait| wait.reason));
        let returned = pick.placement.as_ref().and_then(|it| it.returned_after_ms);
        self.returned_after_ms = self.returned_after_ms.or(returned);
    }

    pub(crate) fn origin(&self, pick: &Pick, now: Millis) -> Origin {
        let queue_ms = elapsed(self.since, now);
        let is_unknown = pick.decision.reason == Reason::UnknownModel;
        let mut record = DecisionRecord {
            queue_ms,
            wait_reason: if queue_ms > 0 { self.wait_reason } else { None },
            tenant: self.head.tenant.as_ref().map(|tenant| tenant.name.clone()),
            class: self.head.class.name.clone(),
            unknown_model: if is_unknown { self.model().map(str::to_owned) } else { None },
            refusal: pick.refusal.as_ref().map(|refusal| refusal.code.to_owned()),
            ..DecisionRecord::default()
        };
        record.evidence.returned_after_ms = self.returned_after_ms;
        // An engine first downloads the media that a prompt links to.
        let is_whole =
            self.is_whole && self.facts.media == 0 && self.head.operation.work != Work::Free;
        Origin { record, tenant: self.head.tenant_id(), is_whole }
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
