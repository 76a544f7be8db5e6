//! Makes, moves and ends a flight's charges.

use super::Flight;
use crate::Millis;
use crate::change::{Charge, Ticket};
use crate::fleet::ReplicaId;
use crate::outcome::{Attempt, Outcome};
use crate::router::Router;
use crate::routing::route::{Route, Target};
use crate::update::{Ended, Placed, Update};

/// An engine keeps only whole blocks, so it computes up to this much again and stores none of it.
const PARTIAL_BLOCK_TOKENS: u32 = 256;

/// A charge on one replica.
#[derive(Clone, Copy, Debug)]
pub(super) struct Booking {
    pub(super) ticket: Ticket,
    pub(super) replica: ReplicaId,
    /// A position in the pool.
    pub(super) member: usize,
}

impl Flight {
    /// Charges `target`. A request that has already failed there left nothing in its cache.
    pub(super) fn book(
        &mut self,
        router: &mut Router,
        target: Target,
        has_failed: bool,
    ) -> Vec<Update> {
        let Some(placement) = &self.placement else { return Vec::new() };
        let Some(replica) = placement.route.member(target.member).map(|it| it.id) else {
            return Vec::new();
        };
        let prompt_tokens = self.record.decision.prompt_tokens;
        // Even a fully cached prompt computes its last token.
        let pending_tokens =
            prompt_tokens.saturating_sub(target.cached_tokens).max(1).min(prompt_tokens);
        let ticket = router.next_ticket();
        self.booking = Some(Booking { ticket, replica, member: target.member });
        let evidence = &mut self.record.evidence;
        evidence.replica = Some(replica);
        evidence.predicted_tokens = target.cached_tokens;
        evidence.known_tokens = target.history.known_tokens;
        evidence.known_age_tokens = target.history.age_tokens;
        evidence.fresher_tokens = target.history.fresher_tokens;
        evidence.backlog_tokens = target.backlog_tokens;

        let charge = Charge { replica, prompt_tokens, pending_tokens };
        let bare = Placed { ticket, charge, tenant: self.tenant, ..Placed::default() };
        if has_failed {
            return vec![Update::Placed(bare)];
        }
        let placed = Placed {
            marks: if placement.route.knows_cache(target) {
                placement.keys.clone()
            } else {
                Vec::new()
            },
            streamed: placement.streaming,
            is_due: self.is_whole,
            footprint: placement.footprint,
            ..bare
        };
        let pin = placement.session.map(|key| Update::Pinned { key, replica });
        std::iter::once(Update::Placed(placed)).chain(pin).collect()
    }

    /// Charges the prefill replica, and takes the pending tokens off the decoder.
    pub(super) fn book_prefiller(&mut self, router: &mut Router, updates: &mut Vec<Update>) {
        let Some(placement) = &self.placement else { return };
        let route = &placement.route;
        let Some((prefill, member)) = route.prefill.zip(route.prefiller()) else { return };
        if let Some(Update::Placed(decode)) = updates.first_mut() {
            (decode.streamed, decode.is_due) = (false, false);
        }
        let (ticket, replica) = (router.next_ticket(), member.id);
        let prompt_tokens = self.record.decision.prompt_tokens;
        let charge = Charge { replica, prompt_tokens, pending_tokens: prefill.pending_tokens };
        let (marks, streamed) = (placement.keys.clone(), placement.streaming);
        updates.push(Update::Placed(Placed {
            ticket,
            charge,
            marks,
            streamed,
            ..Placed::default()
        }));
        updates.extend(self.booking.map(|it| Update::Prefilled { ticket: it.ticket, seen: false }));
        self.remote_prefill = Some(Booking { ticket, replica, member: prefill.member });
    }

    /// Moves the charge to `endpoint`. `left` says what became of the request on the replica that
    /// has the charge now, if that is another.
    pub(super) fn move_to(
        &mut self,
        router: &mut Router,
        endpoint: &str,
        left: Outcome,
        has_failed: bool,
        now: Millis,
    ) {
        let Some(target) = self.route().and_then(|route| route.target_at(endpoint)) else { return };
        if self.booking.is_some_and(|booking| booking.member == target.member) {
            return;
        }
        self.end_attempt(router, left, None, now);
        for update in self.book(router, target, has_failed) {
            router.commit(update, now);
        }
    }

    /// A try failed, and the host is making another.
    pub(in crate::exchange) fn on_failed_try(
        &mut self,
        router: &mut Router,
        failure: &Attempt,
        now: Millis,
    ) {
        self.move_to(router, &failure.endpoint, Outcome::Bypassed, true, now);
        self.end_attempt(router, failure.outcome, failure.status, now);
        // The host goes down the list, and says where it went only once that replica answers.
        let is_untried =
            |endpoint: &&str| self.record.attempts.iter().all(|it| it.endpoint != *endpoint);
        let next = self.route().and_then(|route: &Route| {
            route.target_at(route.destinations().into_iter().find(is_untried)?)
        });
        for update in next.map(|next| self.book(router, next, false)).unwrap_or_default() {
            router.commit(update, now);
        }
    }

    /// Releases a charge on a replica that the request never reached.
    pub(super) fn cancel(&mut self, router: &mut Router, now: Millis) {
        if let Some(booking) = self.booking.take() {
            router.commit(Update::Ended(Ended::new(booking.ticket, Outcome::Bypassed)), now);
        }
    }

    /// Releases the charge, and adds the attempt to the record.
    pub(super) fn end_attempt(
        &mut self,
        router: &mut Router,
        outcome: Outcome,
        status: Option<u16>,
        now: Millis,
    ) {
        let Some(booking) = self.booking.take() else { return };
        let extra_tokens = self.extra_tokens(router, booking.replica, now).unwrap_or(0);
        let ended = Ended { extra_tokens, ..self.ending(booking, outcome, status) };
        router.commit(Update::Ended(ended), now);
        if outcome == Outcome::Bypassed
            && let Some(state) = router.replicas.admit_mut(booking.replica, now)
        {
            state.bypassed_at = Some(now);
        }
        if let Some(member) = self.route().and_then(|route| route.member(booking.member)) {
            let status = status.filter(|status| *status != 0);
            self.record.attempts.push(Attempt::new(&member.replica.endpoint, outcome, status));
        }
    }

    /// The cache's clock must count what was computed and not what was predicted. Otherwise a size
    /// that is learned while predictions are wrong stops being true once it has put them right.
    fn extra_tokens(&self, router: &mut Router, replica: ReplicaId, now: Millis) -> Option<i32> {
        let (usage, estimated) = (&self.record.usage, self.record.decision.prompt_tokens);
        let (cached, prompt) = (usage.cached_tokens?, usage.prompt_tokens.unwrap_or(estimated));
        let cache = &mut router.replicas.admit_mut(replica, now)?.cache;
        cache.reports_hits |= cached > 0;
        // A decoder calls what its prefill replica sent it cached, and still has to store it.
        if !cache.reports_hits || self.route()?.prefill.is_some() {
            return None;
        }
        let stored = |cached: u32| match estimated.saturating_sub(cached) {
            ..=PARTIAL_BLOCK_TOKENS => 0,
            tokens => i32::try_from(tokens).unwrap_or(i32::MAX),
        };
        let found = f64::from(cached) / f64::from(prompt.max(1)) * f64::from(estimated);
        Some(stored(found as u32) - stored(self.record.evidence.predicted_tokens))
    }

    fn ending(&self, booking: Booking, outcome: Outcome, status: Option<u16>) -> Ended {
        let subjects = self.placement.as_ref().map(|it| it.subjects).unwrap_or_default();
        let subject = match (outcome, status) {
            (Outcome::Failed, _) => subjects.prompt,
            (_, Some(401 | 403)) => subjects.key,
            (_, Some(404)) => subjects.name,
            _ => 0,
        };
        let output_tokens = self.record.evidence.output_tokens;
        Ended { status, subject, output_tokens, ..Ended::new(booking.ticket, outcome) }
    }
}
