//! Hides a replica's failure from the client, for as long as no output has come.
//!
//! A proxy can retry only until it has seen the response's headers, and engines send those before
//! they know whether they will fail. So a [`Try`] sits between the proxy's router and each replica,
//! and holds the headers back until the first token.

mod carried;

use super::Answer;
use crate::outcome::{Attempt, Outcome};
use crate::refusal::{ErrorShape, Refusal};
use crate::request::Api;
use crate::usage::UsageReader;
use crate::{Millis, elapsed};

/// Clients and proxies give up on headers and pings, often after 30 or 60 s.
pub(super) const LONGEST_HOLD_MS: Millis = 25_000;
/// Opening events can repeat a request's tools and instructions. This stays below Envoy's buffer.
const MOST_HELD_BYTES: usize = 512 << 10;

/// Bounds the retries of requests that replicas turned down, so that overload is not multiplied.
#[derive(Debug)]
pub(crate) struct RetryBudget(f64);

impl RetryBudget {
    /// Enough for the requests that are on their way when a replica begins to refuse.
    const BURST: f64 = 100.0;
    const PER_REQUEST: f64 = 0.2;

    /// Counts a request, and says whether it may be retried.
    pub(super) fn admit(&mut self) -> bool {
        self.0 = (self.0 + Self::PER_REQUEST).min(Self::BURST);
        self.0 >= 1.0
    }

    pub(super) fn spend(&mut self) {
        self.0 = (self.0 - 1.0).max(-Self::BURST);
    }
}

impl Default for RetryBudget {
    fn default() -> Self {
        Self(Self::BURST)
    }
}

/// What may still be tried for one request, and what has been. The host carries it from the
/// exchange to each try and back as bytes, since after a swap they may be in different modules.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RetryPlan {
    /// The router and the request that it belongs to.
    pub(super) writer: u64,
    pub(super) id: u64,
    pub(super) api: Option<Api>,
    pub(super) shape: ErrorShape,
    /// Whether a 404 is about the model's name.
    pub(super) names_model: bool,
    /// Whether a 404 only says that the stored response is on another replica.
    pub(super) searches: bool,
    /// Further tries after a refusal, which leaves no trace.
    pub(super) retries: u8,
    /// Whether it may be sent again after a try that may have started.
    pub(super) may_repeat: bool,
    pub(super) timeout_ms: Option<Millis>,
    /// Set once a try has broken that may not be repeated.
    pub(super) is_spent: bool,
    pub(super) failures: Vec<Attempt>,
}

impl RetryPlan {
    fn has_use_for_holding(&self) -> bool {
        self.may_repeat || self.retries > 0 || self.timeout_ms.is_some()
    }

    /// The id of its request, if that is one of `writer`'s.
    pub fn request_of(&self, writer: u64) -> Option<u64> {
        (self.writer == writer).then_some(self.id)
    }

    /// Gives `set` the request headers that tell Envoy's router its part.
    pub fn headers(&self, mut set: impl FnMut(&'static str, &str)) {
        if self.may_repeat {
            set("x-envoy-retry-on", "reset");
        }
        if let Some(timeout_ms) = self.timeout_ms {
            set("x-envoy-upstream-rq-per-try-timeout-ms", &timeout_ms.to_string());
        }
    }
}

/// What the host is to do with a response that a [`Try`] has seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Keep its headers and its body so far.
    Hold,
    /// Let it through, and show no more of it.
    Release,
    /// Have the router try another replica, and carry [`Try::plan`] on.
    Retry,
}

/// One attempt on one replica, until its first token.
#[derive(Debug)]
pub struct Try {
    plan: RetryPlan,
    since: Millis,
    reader: UsageReader,
    has_response: bool,
    held_bytes: usize,
}

impl Try {
    /// Envoy would repeat a reset request many times, and one poisonous prompt could fell a fleet.
    /// The error is the answer to send in place of a try too many.
    pub fn begin(plan: RetryPlan, now: Millis) -> Result<Self, Answer> {
        if plan.is_spent {
            return Err(Answer::refusing(&Refusal::not_repeated(), plan.shape));
        }
        let reader = UsageReader::new(plan.api);
        Ok(Self { plan, since: now, reader, has_response: false, held_bytes: 0 })
    }

    /// The plan, with this try in it if it has failed.
    pub fn plan(&self) -> &RetryPlan {
        &self.plan
    }

    /// The status that its failure stands for, after [`Verdict::Retry`]. A stall is a time-out.
    pub fn failure_status(&self) -> u16 {
        self.plan.failures.last().and_then(|failure| failure.status).unwrap_or(504)
    }

    /// The response's headers arrived. `replica` is asked for the endpoint only after a failure.
    pub fn responded(&mut self, status: u16, end: bool, replica: impl Fn() -> String) -> Verdict {
        self.has_response = true;
        match status {
            400.. => self.erred(status, replica),
            200 if !end && self.plan.has_use_for_holding() => Verdict::Hold,
            _ => Verdict::Release,
        }
    }

    /// How much of the response's body has been read.
    pub fn bytes_read(&self) -> usize {
        self.held_bytes
    }

    /// More of the body arrived. Follow it with [`Try::body_arrived`].
    pub fn read_body(&mut self, chunk: &[u8]) {
        self.held_bytes = self.held_bytes.saturating_add(chunk.len());
        self.reader.feed(chunk);
    }

    /// The body has been read as far as it has come.
    pub fn body_arrived(&mut self, end: bool, replica: impl Fn() -> String) -> Verdict {
        match self.reader.error() {
            // Envoy 1.36 would pass the end on even though it retries, and so end the client's stream.
            _ if end || self.reader.has_output() || self.held_bytes > MOST_HELD_BYTES => {
                Verdict::Release
            }
            Some(status) => self.erred(status, replica),
            None if self.reader.has_ended() => Verdict::Release,
            None => Verdict::Hold,
        }
    }

    /// Time has passed. Without a response there is nothing to hold or to hand to the router.
    pub fn tick(&mut self, is_stalled: bool, now: Millis, replica: impl Fn() -> String) -> Verdict {
        let limit = LONGEST_HOLD_MS.max(self.plan.timeout_ms.map_or(0, |ms| ms.saturating_mul(2)));
        if !self.has_response {
            Verdict::Hold
        } else if is_stalled && self.plan.may_repeat {
            self.fail(Outcome::Stalled, None, replica)
        } else if elapsed(self.since, now) >= limit {
            Verdict::Release
        } else {
            Verdict::Hold
        }
    }

    /// The try ended with no verdict: its connection failed, or timed out. The router decides by
    /// itself whether to go on. Carry [`Try::plan`] on.
    pub fn broke(&mut self, endpoint: String, was_connected: bool, now: Millis) {
        // The router's timer starts a moment before ours can.
        let waited = elapsed(self.since, now).saturating_add(5);
        let timed_out = self.plan.timeout_ms.is_some_and(|limit| waited >= limit);
        if was_connected {
            self.plan.is_spent = !std::mem::take(&mut self.plan.may_repeat);
        }
        let outcome = if timed_out { Outcome::Stalled } else { Outcome::Failed };
        self.plan.failures.push(Attempt::new(endpoint, outcome, None));
    }

    fn erred(&mut self, status: u16, replica: impl Fn() -> String) -> Verdict {
        self.fail(Outcome::of_error(status, self.plan.names_model), Some(status), replica)
    }

    fn fail(
        &mut self,
        outcome: Outcome,
        status: Option<u16>,
        replica: impl Fn() -> String,
    ) -> Verdict {
        let plan = &mut self.plan;
        let is_elsewhere = plan.searches && status == Some(404);
        match outcome {
            Outcome::Failed | Outcome::Stalled if plan.may_repeat => plan.may_repeat = false,
            Outcome::Busy | Outcome::Refused if plan.retries > 0 => plan.retries -= 1,
            Outcome::Rejected if is_elsewhere && plan.retries > 0 => plan.retries -= 1,
            _ => return Verdict::Release,
        }
        plan.failures.push(Attempt::new(replica(), outcome, status));
        Verdict::Retry
    }
}
