//! Tells what came of a flight from what was seen of it.

use super::Flight;
use crate::Millis;
use crate::exchange::End;
use crate::outcome::Outcome;
use crate::router::Router;
use crate::state::replicas::{CLIENT_GAVE_UP, ReplicaState};

/// For [`Ended::status`](crate::update::Ended::status).
const UNKNOWN_CAUSE: Option<u16> = Some(0);

impl Flight {
    /// The outcome, and the status of the error if there was one.
    pub(super) fn judge(&self, router: &Router, end: End, now: Millis) -> (Outcome, Option<u16>) {
        let has_output = self.record.ttft_ms.is_some();
        let error = self.error.or(self.record.status.filter(|status| *status >= 400));
        let outcome = match (error, end) {
            (Some(_), _) if has_output => Outcome::Failed,
            (Some(status), _) => self.judge_error(router, status),
            (None, End::Cut) => Outcome::Failed,
            (None, _) if has_output => Outcome::Served,
            (None, End::Complete) => Outcome::Served,
            (None, _) if self.is_stalled(router, now) => Outcome::Stalled,
            (None, End::Unknown) if self.record.status.is_none() => {
                let is_its_doing = self.keeps_closing_streams(router);
                return if is_its_doing {
                    (Outcome::Failed, None)
                } else {
                    (Outcome::Abandoned, UNKNOWN_CAUSE)
                };
            }
            (None, _) => Outcome::Abandoned,
        };
        (outcome, if self.host_answered { None } else { error })
    }

    fn judge_error(&self, router: &Router, status: u16) -> Outcome {
        let subjects = self.placement.as_ref().map(|it| it.subjects).unwrap_or_default();
        let subject = if status == 404 { subjects.name } else { subjects.key };
        match Outcome::of_error(status, subjects.name != 0) {
            // The gateway's own 429 is the one refusal of its own that is about room.
            Outcome::Busy if self.host_answered && status != 429 => Outcome::Failed,
            Outcome::Failed if self.host_answered && status == 504 => Outcome::Stalled,
            Outcome::Refused
                if self.host_answered || self.is_refused_by_all(router, status, subject) =>
            {
                Outcome::Rejected
            }
            outcome => outcome,
        }
    }

    fn state<'a>(&self, router: &'a Router) -> Option<&'a ReplicaState> {
        router.replicas.find(self.booking?.replica)
    }

    /// The other replicas that could have had the request.
    fn peers<'a>(&'a self, router: &'a Router) -> impl Iterator<Item = &'a ReplicaState> {
        let members = self.route().into_iter().flat_map(|route| &route.pool.members);
        let is_ours = |id| self.booking.is_some_and(|booking| booking.replica == id);
        let others = members.filter(move |member| member.takes_requests() && !is_ours(member.id));
        others.filter_map(|member| router.replicas.get(member.slot))
    }

    /// A key or a name that every replica asked has refused is the client's own mistake.
    fn is_refused_by_all(&self, router: &Router, status: u16, subject: u32) -> bool {
        self.record.attempts.iter().any(|earlier| earlier.status == Some(status))
            || self.peers(router).all(|peer| peer.standing.refuses(subject))
    }

    /// Some hosts close a stream alike whether the client left or the replica did. It is the replica
    /// if that keeps happening there while a peer serves.
    fn keeps_closing_streams(&self, router: &Router) -> bool {
        let Some(ours) = self.state(router).map(|state| &state.standing) else { return false };
        let serves = |peer: &ReplicaState| {
            peer.standing.unanswered == 0 && peer.standing.served_at > ours.served_at
        };
        ours.unanswered > 0 && self.peers(router).any(serves)
    }

    fn is_stalled(&self, router: &Router, now: Millis) -> bool {
        let is_overdue =
            |state: &ReplicaState| self.is_whole && state.is_overdue(&CLIENT_GAVE_UP, now);
        self.is_on_stalled_replica(router, now) || self.state(router).is_some_and(is_overdue)
    }

    /// Whether its replica has been found stalled since the request was sent.
    pub(in crate::exchange) fn is_on_stalled_replica(&self, router: &Router, now: Millis) -> bool {
        let Some(line) = self.booking.and_then(|it| router.ledger.get(it.ticket)) else {
            return false;
        };
        let stalled_ms = self.state(router).and_then(|state| state.standing.stalled_ms(now));
        stalled_ms.is_some_and(|ms| ms <= crate::elapsed(line.placed_at, now))
    }
}
