//! One request's charge, from its pick to its end. It is made when the replica is known, moved if
//! Envoy retried elsewhere, and released once, however the request ends.
//!
//! An [`Exchange`](super::Exchange) drives a flight. The public methods are for callers that do so
//! themselves: each applies its changes to the router and adds them to `out`, to be shared.

use super::Route;
use crate::change::{Change, Charge, Outcome, Ticket};
use crate::decision::{Decision, DecisionRecord, Served};
use crate::fleet::ReplicaId;
use crate::pick::{Pick, Placement};
use crate::request::Usage;
use crate::router::Router;
use crate::routing::route::Target;
use crate::state::index::Key;
use crate::{Millis, elapsed, headers};

/// With less than this to compute, time to first token says little about prefill speed.
const LEAST_TIMED_TOKENS: u64 = 1_024;

/// A charge on one replica.
#[derive(Clone, Copy, Debug)]
struct Booking {
    ticket: Ticket,
    replica: ReplicaId,
    at: Millis,
    /// Tokens that the replica had to compute before this request's first, its own included.
    backlog: u64,
}

/// A request in flight.
#[derive(Debug)]
pub struct Flight {
    placement: Option<Placement>,
    record: DecisionRecord,
    started_at: Millis,
    booking: Option<Booking>,
    remote_prefill: Option<Booking>,
}

impl Flight {
    /// Starts a request, and charges the replica picked. Without one, or in shadow mode, the charge
    /// waits for [`Flight::responded`].
    pub fn begin(router: &mut Router, pick: Pick, now: Millis, out: &mut Vec<Change>) -> Self {
        router.sharing_into(out, |router| Self::launch(router, pick, now))
    }

    /// What was decided.
    pub fn decision(&self) -> &Decision {
        &self.record.decision
    }

    /// Gives `set` each `x-warmroute-*` response header. Call it after [`Flight::responded`].
    pub fn response_headers(&self, mut set: impl FnMut(&'static str, &str)) {
        let decision = &self.record.decision;
        if !decision.model.is_empty() {
            set(headers::MODEL, &headers::escape(&decision.model));
        }
        if let Some(served) = &self.record.served {
            set(headers::REPLICA, &headers::escape(&served.endpoint));
        }
        set(headers::FRESHNESS, decision.freshness.as_str());
        if let Some(age) = decision.telemetry_age_ms {
            set(headers::TELEMETRY_AGE, &age.to_string());
        }
        set(headers::REASON, decision.reason.as_str());
    }

    /// The response's headers arrived, from `endpoint` if any replica was reached.
    pub fn responded(
        &mut self,
        router: &mut Router,
        endpoint: Option<&str>,
        status: u16,
        now: Millis,
        out: &mut Vec<Change>,
    ) {
        router.sharing_into(out, |router| self.on_response(router, endpoint, status, now));
    }

    /// The reply's first token arrived. Engines send headers before prefill ends, so only this
    /// shows that it has. Later calls do nothing.
    pub fn first_token(&mut self, router: &mut Router, now: Millis, out: &mut Vec<Change>) {
        router.sharing_into(out, |router| self.on_first_token(router, now));
    }

    /// The reply is a stored response with this id hash, which later requests may continue.
    pub fn stored(&self, router: &mut Router, response: u64, now: Millis, out: &mut Vec<Change>) {
        router.sharing_into(out, |router| self.on_stored(router, response, now));
    }

    /// The request ended. The caller adds its ids and wall-clock time to the record.
    pub fn finish(
        self,
        router: &mut Router,
        usage: Usage,
        now: Millis,
        out: &mut Vec<Change>,
    ) -> DecisionRecord {
        router.sharing_into(out, |router| self.land(router, usage, now))
    }

    pub(super) fn route(&self) -> Option<&Route> {
        self.placement.as_ref().map(|placement| &placement.route)
    }

    pub(super) fn is_streamed(&self) -> bool {
        self.placement.as_ref().is_some_and(|placement| placement.streaming)
    }

    /// A flight whose first changes are added to `changes` and not yet applied.
    pub(super) fn plan(
        router: &mut Router,
        pick: Pick,
        now: Millis,
        changes: &mut Vec<Change>,
    ) -> Self {
        let Pick { decision, placement, .. } = pick;
        let mut flight = Self {
            placement,
            record: DecisionRecord { decision, ..DecisionRecord::default() },
            started_at: now,
            booking: None,
            remote_prefill: None,
        };
        if let Some(picked) = flight.route().and_then(Route::picked) {
            flight.book(router, picked, now, changes);
            flight.book_prefiller(router, now, changes);
        }
        flight
    }

    pub(super) fn launch(router: &mut Router, pick: Pick, now: Millis) -> Self {
        let mut changes = Vec::new();
        let flight = Self::plan(router, pick, now, &mut changes);
        changes.into_iter().for_each(|change| router.commit(change, now));
        flight.expect_silent_prefill(router);
        flight
    }

    /// A reply that is not streamed shows no first token, so its pending tokens drain by the clock.
    pub(super) fn expect_silent_prefill(&self, router: &mut Router) {
        if let Some(booking) = self.remote_prefill.or(self.booking)
            && !self.is_streamed()
        {
            router.drain_by_clock(booking.ticket, booking.replica, booking.at);
        }
    }

    pub(super) fn on_response(
        &mut self,
        router: &mut Router,
        endpoint: Option<&str>,
        status: u16,
        now: Millis,
    ) {
        self.record.status = Some(status);
        let Some(endpoint) = endpoint else { return };
        let target = self.route().and_then(|route| route.target_at(endpoint));
        let member = target.and_then(|target| self.route()?.member(target.member));
        let (replica, described) = (member.map(|it| it.id), member.map(|it| &it.replica));
        self.record.served = Some(Served {
            endpoint: endpoint.to_owned(),
            backend_ref: described.map(|it| it.backend_ref.clone()).unwrap_or_default(),
            engine: described.map(|it| it.engine.clone()).unwrap_or_default(),
        });
        let Some(target) = target else { return };
        if self.booking.map(|booking| booking.replica) == replica {
            return;
        }
        if let Some(abandoned) = self.booking.take() {
            router.commit(Change::Released(abandoned.ticket, Outcome::Failed), now);
        }
        let mut changes = Vec::new();
        self.book(router, target, now, &mut changes);
        changes.into_iter().for_each(|change| router.commit(change, now));
        if let Some(booking) = self.booking
            && !self.is_streamed()
        {
            router.drain_by_clock(booking.ticket, booking.replica, now);
        }
    }

    pub(super) fn on_first_token(&mut self, router: &mut Router, now: Millis) {
        if self.record.ttft_ms.is_some() {
            return;
        }
        self.record.ttft_ms = Some(elapsed(self.started_at, now));
        // An error's body is no token.
        if self.has_failed() {
            return;
        }
        if let Some(prefill) = self.remote_prefill.take() {
            router.commit(Change::Released(prefill.ticket, self.outcome()), now);
        } else if let Some(booking) = self.booking {
            router.commit(Change::Prefilled(booking.ticket), now);
            self.time_prefill(router, booking, now);
        }
    }

    pub(super) fn on_stored(&self, router: &mut Router, response: u64, now: Millis) {
        if let Some(Booking { replica, .. }) = self.booking {
            router.commit(Change::Pinned { key: Key::response(response).0, replica }, now);
        }
    }

    pub(super) fn land(
        mut self,
        router: &mut Router,
        mut usage: Usage,
        now: Millis,
    ) -> DecisionRecord {
        if let Some(prefill) = self.remote_prefill {
            router.commit(Change::Released(prefill.ticket, Outcome::Neutral), now);
        }
        if let Some(booking) = self.booking {
            router.commit(Change::Released(booking.ticket, self.outcome()), now);
            let block =
                router.replicas.find(booking.replica).and_then(|s| s.telemetry.kv_block_tokens);
            let from_blocks =
                usage.cached_blocks.zip(block).map(|(n, size)| n.saturating_mul(size));
            usage.cached_tokens = usage.cached_tokens.or(from_blocks);
        }
        if let Some(placement) = &self.placement
            && let Some((bytes, tokens)) = placement.text_bytes.zip(usage.prompt_tokens)
            && let Some(scale) = router.scales.get_mut(&placement.route.pool.seed)
        {
            scale.learn(bytes, tokens);
        }
        self.record.usage = usage;
        self.record.duration_ms = elapsed(self.started_at, now);
        self.record
    }

    fn has_failed(&self) -> bool {
        self.record.status.is_some_and(|status| status >= 400)
    }

    fn outcome(&self) -> Outcome {
        match self.record.status {
            Some(200..300) => Outcome::Served,
            // 501 is how llama.cpp declines a feature that is switched off.
            Some(500 | 502..) => Outcome::Failed,
            _ => Outcome::Neutral,
        }
    }

    fn book(
        &mut self,
        router: &mut Router,
        target: Target,
        now: Millis,
        changes: &mut Vec<Change>,
    ) {
        let Some(placement) = &self.placement else { return };
        let Some(replica) = placement.route.member(target.member).map(|it| it.id) else { return };
        let prompt_tokens = self.record.decision.prompt_tokens;
        // Even a fully cached prompt computes its last token.
        let pending_tokens = prompt_tokens.saturating_sub(target.cached_tokens).max(1);
        let ticket = router.next_ticket();
        let charge = Charge { replica, prompt_tokens, pending_tokens };
        // A request that has already failed left nothing in the cache.
        if self.has_failed() {
            changes.push(Change::Placed { ticket, charge, marks: Vec::new() });
        } else {
            changes.push(Change::Placed { ticket, charge, marks: placement.keys.clone() });
            changes.extend(placement.session.map(|key| Change::Pinned { key, replica }));
        }
        let backlog = router.load(replica).pending_tokens + u64::from(pending_tokens);
        self.booking = Some(Booking { ticket, replica, at: now, backlog });
    }

    fn book_prefiller(&mut self, router: &mut Router, now: Millis, changes: &mut Vec<Change>) {
        let (Some(placement), Some(decode)) = (&self.placement, self.booking) else { return };
        let route = &placement.route;
        let Some((prefill, member)) = route.prefill.zip(route.prefiller()) else { return };
        let (ticket, replica) = (router.next_ticket(), member.id);
        let prompt_tokens = self.record.decision.prompt_tokens;
        let charge = Charge { replica, prompt_tokens, pending_tokens: prefill.pending_tokens };
        changes.push(Change::Placed { ticket, charge, marks: placement.keys.clone() });
        changes.push(Change::Prefilled(decode.ticket));
        self.remote_prefill = Some(Booking { ticket, replica, at: now, backlog: 0 });
    }

    fn time_prefill(&self, router: &mut Router, booking: Booking, now: Millis) {
        let is_telling = self.is_streamed()
            && self.outcome() == Outcome::Served
            && booking.at == self.started_at
            && booking.backlog >= LEAST_TIMED_TOKENS;
        if is_telling && let Some(state) = router.replicas.admit_mut(booking.replica, now) {
            let sample = booking.backlog as f64 / elapsed(booking.at, now).max(1) as f64;
            let speed = state.prefill_speed.get_or_insert(sample);
            *speed += (sample - *speed) / 8.0;
        }
    }
}
