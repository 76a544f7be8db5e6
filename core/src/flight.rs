//! One request from its pick to its end. It is charged when its replica is known, moved if Envoy
//! retried elsewhere, and released once, by [`Flight::finish`], however it ends.
//!
//! Each method applies its changes to the router and adds them to `out`, for the caller to share.

use crate::change::{Change, Charge, Outcome, Ticket};
use crate::decision::{Decision, DecisionRecord, Served};
use crate::fleet::ReplicaId;
use crate::pick::{Pick, Placement, RESPONSE_SCOPE};
use crate::request::Usage;
use crate::router::Router;
use crate::state::pools::Member;
use crate::{Millis, elapsed, headers, mix};

/// Tokens a millisecond, until a replica has been timed.
const ASSUMED_PREFILL_SPEED: f64 = 10.0;
/// With less than this to compute, time to first token says little about prefill speed.
const LEAST_TIMED_TOKENS: u64 = 1_024;

/// The charge on the replica that runs the request.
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
    remote_prefill: Option<Ticket>,
}

impl Flight {
    /// Starts a request, and charges the replica picked. Without one, or in shadow mode, the charge
    /// waits for [`Flight::responded`].
    pub fn begin(router: &mut Router, pick: Pick, now: Millis, out: &mut Vec<Change>) -> Self {
        let Pick { decision, placement, .. } = pick;
        let mut flight = Self {
            placement,
            record: DecisionRecord { decision, ..DecisionRecord::default() },
            started_at: now,
            booking: None,
            remote_prefill: None,
        };
        let decision = &flight.record.decision;
        if let Some(picked) = decision.picked().filter(|_| !decision.shadow) {
            let replica = ReplicaId::of(&picked.endpoint, picked.rank);
            flight.book(router, replica, picked.cached_tokens, now, out);
            flight.book_prefiller(router, now, out);
        }
        flight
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
        self.record.status = Some(status);
        let Some(endpoint) = endpoint else { return };
        let member = self.member_at(endpoint);
        self.record.served = Some(Served {
            endpoint: endpoint.to_owned(),
            backend_ref: member
                .map(|member| member.replica.backend_ref.clone())
                .unwrap_or_default(),
            engine: member.map(|member| member.replica.engine.clone()).unwrap_or_default(),
        });
        let Some(replica) = self.member_at(endpoint).map(|member| member.replica.id()) else {
            return;
        };
        if self.booking.is_some_and(|booking| booking.replica == replica) {
            return;
        }
        if let Some(abandoned) = self.booking.take() {
            router.commit(Change::Released(abandoned.ticket, Outcome::Failed), now, out);
        }
        let candidates = &self.record.decision.candidates;
        let scored = candidates.iter().find(|candidate| candidate.endpoint == endpoint);
        self.book(router, replica, scored.map_or(0, |candidate| candidate.cached_tokens), now, out);
    }

    /// The first bytes of the response's body arrived. Engines send headers before prefill ends, so
    /// only this shows that it has. Later calls do nothing.
    pub fn first_token(&mut self, router: &mut Router, now: Millis, out: &mut Vec<Change>) {
        if self.record.ttft_ms.is_some() {
            return;
        }
        self.record.ttft_ms = Some(elapsed(self.started_at, now));
        // An error's body is no token.
        if self.has_failed() {
            return;
        }
        if let Some(ticket) = self.remote_prefill.take() {
            router.commit(Change::Released(ticket, self.outcome()), now, out);
        } else if let Some(booking) = self.booking {
            router.commit(Change::Prefilled(booking.ticket), now, out);
            self.time_prefill(router, booking, now);
        }
    }

    /// The reply is a stored response with this id hash, which later requests may continue.
    pub fn stored(&self, router: &mut Router, response: u64, now: Millis, out: &mut Vec<Change>) {
        if let Some(Booking { replica, .. }) = self.booking {
            router.commit(Change::Pinned { key: mix(RESPONSE_SCOPE, response), replica }, now, out);
        }
    }

    /// The request ended. The caller adds its ids and wall-clock time to the record.
    pub fn finish(
        mut self,
        router: &mut Router,
        mut usage: Usage,
        now: Millis,
        out: &mut Vec<Change>,
    ) -> DecisionRecord {
        if let Some(ticket) = self.remote_prefill {
            router.commit(Change::Released(ticket, Outcome::Neutral), now, out);
        }
        if let Some(booking) = self.booking {
            router.commit(Change::Released(booking.ticket, self.outcome()), now, out);
            let block =
                router.replicas.find(booking.replica).and_then(|s| s.telemetry.kv_block_tokens);
            let from_blocks =
                usage.cached_blocks.zip(block).map(|(n, size)| n.saturating_mul(size));
            usage.cached_tokens = usage.cached_tokens.or(from_blocks);
        }
        if let Some(placement) = &self.placement
            && let Some((bytes, tokens)) = placement.text_bytes.zip(usage.prompt_tokens)
            && let Some(scale) = router.scales.get_mut(&placement.pool.seed)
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

    /// The target at `endpoint`. Without our rank header the engine chose a rank unseen, and the
    /// first stands in for it.
    fn member_at(&self, endpoint: &str) -> Option<&Member> {
        let pool = &self.placement.as_ref()?.pool;
        let decision = &self.record.decision;
        let rank = decision.picked().filter(|_| !decision.shadow).and_then(|picked| picked.rank);
        [rank, None, Some(0)].into_iter().find_map(|rank| pool.member(endpoint, rank))
    }

    fn book(
        &mut self,
        router: &mut Router,
        replica: ReplicaId,
        cached: u32,
        now: Millis,
        out: &mut Vec<Change>,
    ) {
        let Some(placement) = &self.placement else { return };
        // A request that has already failed left nothing in the cache.
        let failed = self.has_failed();
        let prompt_tokens = self.record.decision.prompt_tokens;
        // Even a fully cached prompt computes its last token.
        let pending_tokens = prompt_tokens.saturating_sub(cached).max(1);
        let ticket = router.next_ticket();
        let charge = Charge { replica, prompt_tokens, pending_tokens };
        let marks = if failed { Vec::new() } else { placement.keys.clone() };
        router.commit(Change::Placed { ticket, charge, marks }, now, out);
        if let Some(key) = placement.session.filter(|_| !failed) {
            router.commit(Change::Pinned { key, replica }, now, out);
        }
        if !placement.streaming {
            expect_silent_prefill(router, ticket, replica, now);
        }
        let backlog = router.load(replica).pending_tokens;
        self.booking = Some(Booking { ticket, replica, at: now, backlog });
    }

    fn book_prefiller(&mut self, router: &mut Router, now: Millis, out: &mut Vec<Change>) {
        let (Some(placement), Some(decode)) = (&self.placement, self.booking) else { return };
        let Some((at, pending_tokens)) = placement.prefiller else { return };
        let Some(replica) = placement.pool.members.get(at).map(|member| member.replica.id()) else {
            return;
        };
        let ticket = router.next_ticket();
        let charge =
            Charge { replica, prompt_tokens: self.record.decision.prompt_tokens, pending_tokens };
        router.commit(Change::Placed { ticket, charge, marks: placement.keys.clone() }, now, out);
        router.commit(Change::Prefilled(decode.ticket), now, out);
        if !placement.streaming {
            expect_silent_prefill(router, ticket, replica, now);
        }
        self.remote_prefill = Some(ticket);
    }

    fn time_prefill(&self, router: &mut Router, booking: Booking, now: Millis) {
        let telling = self.placement.as_ref().is_some_and(|placement| placement.streaming)
            && self.outcome() == Outcome::Served
            && booking.at == self.started_at
            && booking.backlog >= LEAST_TIMED_TOKENS;
        let slot = router.replicas.admit(booking.replica, now).filter(|_| telling);
        if let Some(state) = slot.and_then(|slot| router.replicas.get_mut(slot)) {
            let sample = booking.backlog as f64 / elapsed(booking.at, now).max(1) as f64;
            let speed = state.prefill_speed.get_or_insert(sample);
            *speed += (sample - *speed) / 8.0;
        }
    }
}

/// A reply that is not streamed shows no first token, so its pending tokens drain by the clock.
fn expect_silent_prefill(router: &mut Router, ticket: Ticket, replica: ReplicaId, now: Millis) {
    if let Some(state) = router.replicas.find(replica) {
        let speed = state.prefill_speed.unwrap_or(ASSUMED_PREFILL_SPEED);
        let expected = (state.load.pending_tokens as f64 / speed) as Millis;
        router.draining.push((ticket, now, expected));
    }
}
