//! One request from its pick to its end. It is charged when its replica is known, moved if Envoy
//! tried another, and released once, however it ends.
//!
//! An [`Exchange`](super::Exchange) drives a flight. The public methods are for callers that do so
//! themselves: each applies its changes to the router and adds them to `out`, to be shared.

mod charges;
mod outcome;

use self::charges::Booking;
use super::{End, Response, Route};
use crate::change::Change;
use crate::decision::{Decision, DecisionRecord, Served};
use crate::outcome::Outcome;
use crate::pick::{Pick, Placement};
use crate::request::Usage;
use crate::router::Router;
use crate::state::index::Key;
use crate::update::{Ended, Update};
use crate::{Millis, elapsed, headers};

/// What is known of a request before it is sent.
#[derive(Debug, Default)]
pub(crate) struct Origin {
    /// With its wait, tenant and class filled in.
    pub(super) record: DecisionRecord,
    pub(super) tenant: u64,
    /// Whether the replica will have all that it needs as soon as it is sent.
    pub(super) is_whole: bool,
}

/// A request in flight.
#[derive(Debug)]
pub struct Flight {
    pub(super) placement: Option<Placement>,
    pub(super) record: DecisionRecord,
    /// When it had been read.
    started_at: Millis,
    tenant: u64,
    is_whole: bool,
    booking: Option<Booking>,
    remote_prefill: Option<Booking>,
    /// The status that an error inside the reply stands for.
    pub(super) error: Option<u16>,
    /// Whether the response is the gateway's own.
    host_answered: bool,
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
        set(headers::QUEUE_MS, &self.record.queue_ms.to_string());
        if let Some(reason) = self.record.wait_reason {
            set(headers::QUEUE_REASON, reason.as_str());
        }
        if decision.shadow {
            set(headers::SHADOW, "true");
        }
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
        let response = Response::new(endpoint, status);
        router.sharing_into(out, |router| self.on_response(router, &response, now));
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

    /// The request ended, and the router learns from it. The caller adds its ids and wall-clock time
    /// to the record.
    pub fn finish(
        mut self,
        router: &mut Router,
        usage: Usage,
        now: Millis,
        out: &mut Vec<Change>,
    ) -> DecisionRecord {
        self.record.evidence.output_tokens = usage.output_tokens.unwrap_or(0);
        let record =
            router.sharing_into(out, |router| self.land(router, End::Complete, usage, now));
        router.learn(&record, now);
        record
    }

    pub(super) fn route(&self) -> Option<&Route> {
        self.placement.as_ref().map(|placement| &placement.route)
    }

    pub(super) fn is_streamed(&self) -> bool {
        self.record.evidence.streamed
    }

    /// A flight, and the updates that will start it.
    pub(super) fn plan(
        router: &mut Router,
        pick: Pick,
        origin: Origin,
        now: Millis,
    ) -> (Self, Vec<Update>) {
        let Pick { decision, placement, .. } = pick;
        let Origin { mut record, tenant, is_whole } = origin;
        record.decision = decision;
        if let Some(placement) = &placement {
            let evidence = &mut record.evidence;
            (evidence.streamed, evidence.text_bytes) = (placement.streaming, placement.text_bytes);
            evidence.returned_after_ms = evidence.returned_after_ms.or(placement.returned_after_ms);
        }
        let mut flight = Self {
            placement,
            started_at: now.saturating_sub(record.queue_ms),
            record,
            tenant,
            is_whole,
            booking: None,
            remote_prefill: None,
            error: None,
            host_answered: false,
        };
        let picked = flight.route().and_then(Route::picked);
        let mut updates = picked.map(|it| flight.book(router, it, false)).unwrap_or_default();
        flight.book_prefiller(router, &mut updates);
        (flight, updates)
    }

    pub(super) fn launch(router: &mut Router, pick: Pick, now: Millis) -> Self {
        let (flight, updates) = Self::plan(router, pick, Origin::default(), now);
        updates.into_iter().for_each(|update| router.commit(update, now));
        flight
    }

    /// The endpoint that has the charge.
    pub(super) fn endpoint(&self) -> Option<&str> {
        Some(&self.route()?.member(self.booking?.member)?.replica.endpoint)
    }

    pub(super) fn on_response(
        &mut self,
        router: &mut Router,
        response: &Response<'_>,
        now: Millis,
    ) {
        let Response { endpoint, status, from_host, was_retried } = *response;
        self.record.status = Some(status);
        self.host_answered = from_host;
        // The last try's failure has been booked, and no other followed it.
        let last_failed = self.record.attempts.last().map(|last| last.endpoint.as_str());
        let is_last_try = endpoint.is_some() && last_failed == endpoint;
        if is_last_try || from_host && (last_failed.is_some() || endpoint.is_none()) {
            self.cancel(router, now);
        }
        let Some(endpoint) = endpoint else { return };
        if is_last_try && !from_host {
            self.record.attempts.pop();
        }
        if !(is_last_try && from_host) {
            let left = if was_retried { Outcome::Failed } else { Outcome::Bypassed };
            self.move_to(router, endpoint, left, status >= 400, now);
        }
        let route = self.route();
        let member = route.and_then(|route| route.member(route.target_at(endpoint)?.member));
        self.record.served = Some(Served {
            endpoint: endpoint.to_owned(),
            backend_ref: member.map(|it| it.replica.backend_ref.clone()).unwrap_or_default(),
            engine: member.map(|it| it.replica.engine.clone()).unwrap_or_default(),
        });
    }

    pub(super) fn on_first_token(&mut self, router: &mut Router, now: Millis) {
        // An error's body is no token.
        let has_failed = self.error.is_some() || self.record.status >= Some(400);
        if has_failed || self.record.ttft_ms.is_some() {
            return;
        }
        self.record.ttft_ms = Some(elapsed(self.started_at, now));
        if let Some(prefill) = self.remote_prefill.take() {
            router.commit(Update::Ended(Ended::new(prefill.ticket, Outcome::Served)), now);
        }
        if let Some(booking) = self.booking {
            router.commit(Update::Prefilled { ticket: booking.ticket, seen: true }, now);
        }
        if let Some(found) = self.placement.as_ref().and_then(|it| it.lost_response) {
            self.on_stored(router, found, now);
        }
    }

    pub(super) fn on_stored(&self, router: &mut Router, response: u64, now: Millis) {
        if let Some(Booking { replica, .. }) = self.booking {
            router.commit(Update::Pinned { key: Key::response(response).0, replica }, now);
        }
    }

    pub(super) fn land(
        mut self,
        router: &mut Router,
        end: End,
        mut usage: Usage,
        now: Millis,
    ) -> DecisionRecord {
        let (outcome, status) = self.judge(router, end, now);
        let state = self.booking.and_then(|booking| router.replicas.find(booking.replica));
        let block = state.and_then(|state| state.telemetry.kv_block_tokens);
        let from_blocks = usage.cached_blocks.zip(block).map(|(n, size)| n.saturating_mul(size));
        usage.cached_tokens = usage.cached_tokens.or(from_blocks);

        // A sidecar relays its prefill replica's error as its own, so either may be at fault. The
        // same prompt on both would excuse both.
        if let Some(prefill) = self.remote_prefill {
            let ended = match outcome {
                Outcome::Failed if status.is_some() => {
                    Ended { status, ..Ended::new(prefill.ticket, outcome) }
                }
                Outcome::Served => Ended::new(prefill.ticket, outcome),
                _ => Ended::new(prefill.ticket, Outcome::Abandoned),
            };
            router.commit(Update::Ended(ended), now);
        }
        self.record.usage = usage;
        self.end_attempt(router, outcome, status, now);
        self.record.outcome = Some(outcome);
        self.record.duration_ms = elapsed(self.started_at, now);
        self.record
    }
}
