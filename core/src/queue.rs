//! The requests that have been read and not yet sent, and which of them goes next.
//!
//! Each router keeps its own, and tells its peers what it has. The order is by class, then by the
//! tenant with the least service for its weight, and within a tenant by [`lane`].

mod lane;
mod others;

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hashbrown::HashMap;

use self::lane::{Lane, LaneKey, Place};
pub(crate) use self::others::OtherQueues;
use crate::admission::{Pressure, WaitReason};
use crate::exchange::{Dispatch, Offer, Request};
use crate::pick::{Claim, Pick, has_room, is_full};
use crate::refusal::Refusal;
use crate::request::id_hash;
use crate::router::Router;
use crate::sort::sorted;
use crate::state::pools::{Member, PoolView};
use crate::state::replicas::ReplicaState;
use crate::update::{LaneReport, Update};
use crate::{Millis, elapsed};

/// More requests than this are sent on without waiting.
const MAX_WAITING: usize = 20_000;
/// Backlogs drain by the clock, so the queue is looked at this often even when nothing has happened.
const LOOK_EVERY_MS: Millis = 5;
/// Cache room changes slowly, and many requests may wait for it while replicas have other room.
const CACHE_LOOK_EVERY_MS: Millis = 250;
/// While no replica has room, a pick can only find that time has ended the wait, as when telemetry
/// has gone stale. So it is made this seldom.
const FULL_LOOK_EVERY_MS: Millis = 50;
/// How far a look goes. These bound the cost of a dispatch, however many requests wait.
const LANES_LOOKED_AT: usize = 16;
const DEPTH_OF_FIRST_LANE: usize = 16;
const DEPTH_OF_OTHER_LANES: usize = 4;
/// How long room is left to another queue whose request comes first. It covers the relay between
/// gateways, and is far less than the work that a replica still has by then.
const GIVE_WAY_MS: Millis = 25;
/// Envoy learns of a pool's first replica by another path than we do, and needs a moment.
const COLD_START_SETTLES_MS: Millis = 1_000;
const REPORT_EVERY_MS: Millis = 500;
const MAX_REPORTED_LANES: usize = 64;

#[derive(Debug)]
struct Waiter {
    request: Box<Request>,
    lane: LaneKey,
    place: Place,
    deadline: Millis,
    /// When it was last found not to fit in any cache.
    crowded_out_at: Option<Millis>,
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    /// Not yet looked at. Most leave from here.
    newcomers: VecDeque<Box<Request>>,
    waiters: HashMap<u64, Waiter>,
    lanes: BTreeMap<LaneKey, Lane>,
    deadlines: BTreeSet<(Millis, u64)>,
    /// When a look last found nothing to send; `None` if something has happened since.
    looked_at: Option<Millis>,
    /// By pool: since when a request that could go has been giving way to another queue's.
    giving_way: HashMap<u64, Millis>,
    /// By pool: when a pick last found no room on any replica.
    full_at: HashMap<u64, Millis>,
    /// By pool: when it last had no ready replica, for those that wait for one.
    cold_at: HashMap<u64, Millis>,
    has_news: bool,
    reported_at: Millis,
    is_draining: bool,
}

impl Queue {
    pub(crate) fn look_again(&mut self) {
        self.looked_at = None;
    }

    /// The fleet or its telemetry has changed, which can end a wait even with no room.
    pub(crate) fn look_afresh(&mut self) {
        self.full_at.clear();
        self.look_again();
    }

    fn file(&mut self, request: Box<Request>, lane: LaneKey, tokens: u32, deadline: Millis) {
        let (id, place) = (request.id, Place { id: request.id, tokens, since: request.since });
        self.lanes.entry(lane).or_default().insert(place, request.head.tenant_weight());
        self.deadlines.insert((deadline, id));
        self.waiters.insert(id, Waiter { request, lane, place, deadline, crowded_out_at: None });
        self.has_news = true;
        self.look_again();
    }

    fn remove(&mut self, id: u64) -> Option<Box<Request>> {
        let Some(Waiter { request, lane: key, place, deadline, .. }) = self.waiters.remove(&id)
        else {
            let at = self.newcomers.iter().position(|request| request.id == id)?;
            return self.newcomers.remove(at);
        };
        self.deadlines.remove(&(deadline, id));
        if let Some(lane) = self.lanes.get_mut(&key) {
            lane.remove(place);
            if lane.len() == 0 {
                self.lanes.remove(&key);
            }
        }
        if self.waiters.is_empty() {
            self.giving_way.clear();
            self.full_at.clear();
        }
        self.has_news = true;
        self.look_again();
        Some(request)
    }

    fn reports(&self, now: Millis) -> impl Iterator<Item = LaneReport> {
        self.lanes.iter().map(move |(key, lane)| {
            let next = lane.next();
            let reason = next.and_then(|next| self.waiters.get(&next.id)?.request.wait_reason);
            LaneReport {
                pool: key.pool,
                priority: key.priority,
                tenant: key.tenant,
                requests: lane.len() as u32,
                longest_wait_ms: lane.longest_wait_ms(now),
                reason,
                place: next.map_or(0, |next| next.aged(now)),
            }
        })
    }
}

/// A request that can stop waiting.
struct Ready {
    id: u64,
    pick: Pick,
}

impl Router {
    pub(crate) fn enqueue(&mut self, mut request: Box<Request>, now: Millis) {
        request.head.complete(&mut request.facts);
        request.since = now;
        self.queue.newcomers.push_back(request);
    }

    pub(crate) fn withdraw(&mut self, id: u64) -> Option<Box<Request>> {
        self.queue.remove(id)
    }

    /// How many requests are waiting here. While any are, call [`Router::dispatch`] every few
    /// milliseconds as well as after each event.
    pub fn waiting(&self) -> usize {
        self.queue.newcomers.len() + self.queue.waiters.len()
    }

    /// While a host is shutting down, every request is sent on without waiting.
    pub fn set_draining(&mut self, is_draining: bool) {
        self.queue.is_draining = is_draining;
    }

    /// The next request that can stop waiting, if there is one.
    pub fn dispatch(&mut self, now: Millis) -> Option<Dispatch> {
        let offer = self.offer(now)?;
        self.outbox.extend_from_slice(offer.updates());
        self.accept(offer, now)
    }

    /// The first half of [`Router::dispatch`].
    pub fn offer(&mut self, now: Millis) -> Option<Offer> {
        let ready = self.overdue(now).or_else(|| self.newcomer(now)).or_else(|| self.look(now));
        let Some(Ready { id, pick }) = ready else {
            self.report_queue(now);
            return None;
        };
        let waiter = self.queue.waiters.get(&id).map(|waiter| &waiter.request);
        let origin = waiter.or(self.queue.newcomers.front())?.origin(&pick, now);
        Some(Offer::new(id, pick, origin, self, now))
    }

    /// The second half, for the latest offer, whose updates the host has shared by itself.
    pub fn accept(&mut self, offer: Offer, now: Millis) -> Option<Dispatch> {
        if let Some(waiter) = self.queue.waiters.get(&offer.id)
            && let Some(lane) = self.queue.lanes.get_mut(&waiter.lane)
        {
            lane.note_sent(waiter.place);
        }
        let request = self.queue.remove(offer.id)?;
        for update in offer.updates() {
            self.apply_own(update, now);
        }
        if self.waiting() == 0 {
            self.report_queue(now);
        }
        Some(offer.into_dispatch(request))
    }

    fn overdue(&self, now: Millis) -> Option<Ready> {
        let (_, id) = self.queue.deadlines.first().filter(|(deadline, _)| *deadline <= now)?;
        let request = &self.queue.waiters.get(id)?.request;
        let mut pick = request.pick(self, None, now);
        if request.head.class.shed {
            pick.refuse(Refusal::shed(request.head.class.name()));
        }
        Some(Ready { id: *id, pick })
    }

    /// Sends a newcomer on, or files those that must wait or take their turn.
    fn newcomer(&mut self, now: Millis) -> Option<Ready> {
        while let Some(request) = self.queue.newcomers.front() {
            let can_wait = self.queue.waiters.len() < MAX_WAITING && self.held.is_within_budget();
            let mut pick = request.pick(self, can_wait.then_some(&[]), now);
            let pool = pick.route().map_or(0, |route| route.pool.seed);
            let tenant = self.tenants.key(request.head.tenant_id());
            let lane = LaneKey { pool, priority: request.head.class.priority, tenant };
            if let Some(refusal) = self.over_limit(request, &pick, lane, now) {
                pick.refuse(refusal);
            }
            let has_rivals = can_wait
                && request.can_queue(&pick, self)
                && self.lanes_everywhere(now).any(|other| other.pool == pool);
            if pick.wait.is_none() && !has_rivals {
                return Some(Ready { id: request.id, pick });
            }
            let deadline = now.saturating_add(request.longest_wait_ms(&pick, self));
            let mut request = self.queue.newcomers.pop_front()?;
            request.note_wait(&pick);
            self.queue.file(request, lane, pick.uncached_tokens(), deadline);
        }
        None
    }

    /// Requests that wait count against the limits too, or waiting would undo them.
    fn over_limit(
        &self,
        request: &Request,
        pick: &Pick,
        lane: LaneKey,
        now: Millis,
    ) -> Option<Refusal> {
        let waiting = |counts: &dyn Fn(&LaneReport) -> bool| -> u32 {
            self.lanes_everywhere(now).filter(counts).fold(0, |n, it| n.saturating_add(it.requests))
        };
        if pick.decision.shadow || pick.refusal.is_some() && pick.wait.is_none() {
            return None;
        }
        if let Some(limit) = request.head.tenant.as_ref().and_then(|tenant| tenant.max_requests) {
            let in_flight = self.tenants.get(lane.tenant).requests;
            if waiting(&|other| other.tenant == lane.tenant).saturating_add(in_flight) >= limit {
                return Some(Refusal::tenant_limit(limit));
            }
        }
        let places = pick.places_left.filter(|_| !self.fleet().settings.queue.wait_at_limit)?;
        (waiting(&|other| other.pool == lane.pool) >= places).then(Refusal::saturated)
    }

    fn lanes_everywhere(&self, now: Millis) -> impl Iterator<Item = LaneReport> {
        self.queue.reports(now).chain(self.other_queues.lanes(now))
    }

    /// Finds the first waiting request that can go.
    fn look(&mut self, now: Millis) -> Option<Ready> {
        if self.queue.looked_at.is_some_and(|at| elapsed(at, now) < LOOK_EVERY_MS) {
            return None;
        }
        let keys = self.queue.lanes.keys().copied();
        let keys = sorted(keys, |a, b| a.pool.cmp(&b.pool).then(self.precedence(*a, *b)));
        for lanes in keys.chunk_by(|a, b| a.pool == b.pool) {
            if let Some(ready) = self.look_at_pool(lanes, now) {
                return Some(ready);
            }
        }
        self.queue.looked_at = Some(now);
        None
    }

    /// `Less` if `a` is served before `b`.
    fn precedence(&self, a: LaneKey, b: LaneKey) -> Ordering {
        let service = |key: LaneKey| {
            let weight = self.queue.lanes.get(&key).map(|lane| lane.weight);
            let weight = weight.unwrap_or_else(|| self.tenant_weight(key.tenant));
            self.tenants.get(key.tenant).service / weight
        };
        b.priority.cmp(&a.priority).then_with(|| service(a).total_cmp(&service(b)))
    }

    fn tenant_weight(&self, id: u64) -> f64 {
        let mut tenants = self.fleet().settings.queue.tenants.iter();
        tenants.find(|it| id_hash(it.name.as_bytes()) == id).map_or(1.0, |it| it.weight)
    }

    fn look_at_pool(&mut self, lanes: &[LaneKey], now: Millis) -> Option<Ready> {
        let LaneKey { pool, priority, .. } = *lanes.first()?;
        let lanes = if self.is_still_full(pool, priority, now) { &[] } else { lanes };
        let mut ahead: Vec<Claim> = Vec::new();
        let depths =
            std::iter::once(DEPTH_OF_FIRST_LANE).chain([DEPTH_OF_OTHER_LANES; LANES_LOOKED_AT - 1]);
        'lanes: for (key, depth) in lanes.iter().zip(depths) {
            for place in self.queue.lanes.get(key)?.in_order(depth) {
                let Waiter { request, crowded_out_at, .. } = self.queue.waiters.get(&place.id)?;
                if crowded_out_at.is_some_and(|at| elapsed(at, now) < CACHE_LOOK_EVERY_MS) {
                    continue;
                }
                let pick = request.pick(self, Some(&ahead), now);
                let Some(wait) = pick.wait else {
                    if request.can_queue(&pick, self) && self.comes_later(*key, place, now) {
                        let since = *self.queue.giving_way.entry(pool).or_insert(now);
                        if elapsed(since, now) < GIVE_WAY_MS {
                            return None;
                        }
                    }
                    return Some(Ready { id: place.id, pick });
                };
                let Waiter { request, crowded_out_at, .. } =
                    self.queue.waiters.get_mut(&place.id)?;
                *crowded_out_at = (wait.reason == WaitReason::CacheRoom).then_some(now);
                self.queue.has_news |= request.wait_reason != Some(wait.reason);
                request.note_wait(&pick);
                if wait.reason == WaitReason::CacheRoom {
                    self.queue.lanes.get_mut(key)?.set_aside(place);
                }
                ahead.extend(wait.claim);
                if wait.is_for_all {
                    if wait.reason == WaitReason::ReplicasBusy {
                        self.queue.full_at.insert(pool, now);
                    }
                    break 'lanes;
                }
            }
        }
        self.queue.giving_way.remove(&pool);
        None
    }

    fn is_still_full(&self, pool: u64, priority: i32, now: Millis) -> bool {
        self.queue.full_at.get(&pool).is_some_and(|at| elapsed(*at, now) < FULL_LOOK_EVERY_MS)
            && !self.queue.is_draining
            && self.pools.by_seed(pool).is_some_and(|pool| is_full(self, pool, priority, now))
    }

    /// Whether another queue has a request that comes first, and waits only for room.
    fn comes_later(&self, key: LaneKey, place: Place, now: Millis) -> bool {
        self.other_queues.lanes(now).any(|other| {
            let theirs =
                LaneKey { pool: other.pool, priority: other.priority, tenant: other.tenant };
            let order = || self.precedence(theirs, key).then(other.place.cmp(&place.aged(now)));
            other.pool == key.pool && other.reason != Some(WaitReason::CacheRoom) && order().is_lt()
        })
    }

    fn report_queue(&mut self, now: Millis) {
        let is_due = elapsed(self.queue.reported_at, now) >= REPORT_EVERY_MS;
        if self.queue.has_news || is_due && !self.queue.lanes.is_empty() {
            let weight = |lane: &LaneReport| (lane.priority, lane.requests);
            let mut lanes = sorted(self.queue.reports(now), |a, b| weight(b).cmp(&weight(a)));
            lanes.truncate(MAX_REPORTED_LANES);
            (self.queue.has_news, self.queue.reported_at) = (false, now);
            self.outbox.push(Update::Waiting { writer: self.writer(), lanes });
        }
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.queue.is_draining
    }

    fn ready_replicas<'a>(
        &'a self,
        pool: &'a PoolView,
        now: Millis,
    ) -> impl Iterator<Item = &'a ReplicaState> {
        let ttl_ms = self.fleet().settings.ttl_ms;
        let members = pool.members.iter().filter(|member| Member::takes_requests(member));
        members.filter_map(|member| self.replicas.get(member.slot)).filter(move |state| {
            state.telemetry.age_ms(now).is_some_and(|age| age <= ttl_ms)
                && !state.telemetry.is_unhealthy(ttl_ms, now)
        })
    }

    pub(crate) fn has_no_ready_replica(&self, pool: &PoolView, now: Millis) -> bool {
        let ttl_ms = self.fleet().settings.ttl_ms;
        // Only a living agent can tell us that, or that it has changed.
        self.observed_at.is_some_and(|at| elapsed(at, now) <= ttl_ms)
            && self.ready_replicas(pool, now).next().is_none()
    }

    pub(crate) fn note_cold_pools(&mut self, now: Millis) {
        let mut cold_at = std::mem::take(&mut self.queue.cold_at);
        cold_at.retain(|_, at| elapsed(*at, now) < COLD_START_SETTLES_MS);
        for pool in self.pools.iter().filter(|pool| pool.cold_start_wait_ms.is_some()) {
            if self.has_no_ready_replica(pool, now) {
                cold_at.insert(pool.seed, now);
            }
        }
        self.queue.cold_at = cold_at;
    }

    /// Whether a pool's requests are to wait for its first replica.
    pub(crate) fn is_starting(&self, pool: &PoolView, now: Millis) -> bool {
        pool.cold_start_wait_ms.is_some()
            && (self.queue.cold_at.contains_key(&pool.seed) || self.has_no_ready_replica(pool, now))
    }

    /// How hard pressed the pool with this id is.
    pub fn pressure(&self, pool_id: &str, now: Millis) -> Pressure {
        let Some(pool) = self.pools.by_seed(id_hash(pool_id.as_bytes())) else {
            return Pressure::default();
        };
        let lanes = Vec::from_iter(self.lanes_everywhere(now).filter(|it| it.pool == pool.seed));
        let oldest = lanes.iter().max_by_key(|lane| lane.longest_wait_ms);
        let waiting = lanes.iter().fold(0, |sum: u32, lane| sum.saturating_add(lane.requests));
        let cap = self.fleet().settings.max_requests_per_replica;
        let (mut ready, mut full) = (0.0, 0.0);
        for state in self.ready_replicas(pool, now) {
            ready += 1.0;
            if !has_room(state, 0, now) || cap.is_some_and(|cap| state.load.requests >= cap) {
                full += 1.0;
            }
        }
        Pressure {
            waiting,
            longest_wait_ms: oldest.map_or(0, |lane| lane.longest_wait_ms),
            reason: oldest.and_then(|lane| lane.reason),
            saturation: if ready > 0.0 { full / ready } else { f64::from(waiting.min(1)) },
        }
    }
}
