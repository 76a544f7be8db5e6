//! Whether a replica that owes output is getting anywhere. A frozen engine passes its health check
//! and fails nothing, so only the lack of progress shows it.

use crate::Millis;
use crate::estimates::ReplicaEstimate;

/// Output is long overdue at this many times what its backlog should take.
const OVERDUE: f64 = 4.0;
/// Milliseconds a token until any replica has been timed. Only a slow CPU takes this long.
const ASSUMED_PACE: f64 = 5.0;
/// What a request costs however short its prompt, in tokens.
pub(crate) const FIXED_TOKENS: u64 = 64;

/// The shortest silence that counts, where the engine's own counters confirm it and where not.
pub(crate) struct Patience {
    with_counters: Millis,
    without: Millis,
}

/// For a request whose client has given up. Its retry loses little by going elsewhere.
pub(crate) const CLIENT_GAVE_UP: Patience = Patience { with_counters: 1_000, without: 5_000 };
/// For moving requests that still wait. An engine may pause to compile a kernel or load an adapter.
pub(crate) const STILL_WAITING: Patience = Patience { with_counters: 5_000, without: 15_000 };

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Progress {
    /// Requests that it could have answered, and has not.
    owed: u32,
    /// Rises when those are written off, so that one lost request does not stall it for ever.
    round: u32,
    /// For how long it has owed output and shown no progress.
    quiet_ms: Millis,
    /// The largest backlog in that time.
    backlog_tokens: u64,
}

impl Progress {
    /// Returns the round to give to [`Progress::settle`].
    pub(crate) fn owe(&mut self, backlog_tokens: u64) -> u32 {
        self.owed = self.owed.saturating_add(1);
        self.backlog_tokens = self.backlog_tokens.max(backlog_tokens);
        self.round
    }

    pub(crate) fn settle(&mut self, round: u32) {
        if round == self.round {
            self.owed = self.owed.saturating_sub(1);
        }
    }

    pub(crate) fn write_off(&mut self) {
        *self = Self { round: self.round.wrapping_add(1), ..Self::default() };
    }

    pub(crate) fn answered(&mut self, backlog_tokens: u64) {
        (self.quiet_ms, self.backlog_tokens) = (0, backlog_tokens);
    }

    /// The engine's own counters last moved this long ago.
    pub(crate) fn moved(&mut self, still_ms: Millis) {
        self.quiet_ms = self.quiet_ms.min(still_ms);
    }

    /// Time adds up over requests, so that clients who give up early show a stall too.
    pub(crate) fn pass(&mut self, step: Millis) {
        if self.owed > 0 {
            self.quiet_ms = self.quiet_ms.saturating_add(step);
        }
    }

    /// `report_age_ms` is how much of the silence the counters cannot speak for. Without counters,
    /// a replica can be judged only if `all_is_seen`: nothing that it runs may progress unseen.
    pub(crate) fn is_overdue(
        &self,
        patience: &Patience,
        estimate: &ReplicaEstimate,
        report_age_ms: Millis,
        all_is_seen: bool,
    ) -> bool {
        let (quiet_ms, least) = match estimate.still_ms {
            Some(_) => (self.quiet_ms.saturating_sub(report_age_ms), patience.with_counters),
            None if all_is_seen => (self.quiet_ms, patience.without),
            None => return false,
        };
        let tokens = self.backlog_tokens.saturating_add(FIXED_TOKENS) as f64;
        let due_ms = tokens * estimate.ms_per_token.unwrap_or(ASSUMED_PACE);
        quiet_ms >= least.max((OVERDUE * due_ms) as Millis)
    }
}
