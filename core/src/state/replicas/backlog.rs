//! How much prefill a replica has left, between the moments at which we can see it. It errs low,
//! since the queue must never idle a replica.

use crate::{Millis, elapsed};

/// Tokens a millisecond until a replica has been timed. Few GPUs are faster.
const OPTIMISTIC_SPEED: f64 = 50.0;
/// The work that keeps a replica busy while the next request reaches it and joins a batch.
const ENOUGH_MS: f64 = 200.0;
/// Smaller batches than this waste a GPU, however slow it is.
const LEAST_ENOUGH_TOKENS: f64 = 1_024.0;

/// Tokens that drain by the clock.
#[derive(Clone, Copy, Debug, Default)]
struct Draining {
    tokens: f64,
    at: Millis,
}

impl Draining {
    fn left(&self, speed: f64, now: Millis) -> f64 {
        (self.tokens - speed * elapsed(self.at, now) as f64).max(0.0)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Backlog {
    /// Tokens a millisecond.
    pub(crate) speed: Option<f64>,
    /// The streamed requests that wait for a first token, and their uncached tokens.
    streams: u32,
    stream_tokens: u64,
    seen: Draining,
    /// The requests in flight that show no first token, and their mean uncached tokens.
    silent: u32,
    silent_mean_tokens: f64,
    unseen: Draining,
    /// How many requests it runs at once, while that and not prefill is what makes them wait.
    slots: Option<u32>,
    /// How many ran at the last report, if others were waiting.
    running_when_full: Option<u32>,
}

impl Backlog {
    fn speed(&self) -> f64 {
        self.speed.unwrap_or(OPTIMISTIC_SPEED)
    }

    pub(crate) fn streams(&self) -> u32 {
        self.streams
    }

    pub(crate) fn add(&mut self, tokens: u32, streamed: bool, now: Millis) {
        let speed = self.speed();
        let draining = if streamed {
            self.streams = self.streams.saturating_add(1);
            self.stream_tokens += u64::from(tokens);
            &mut self.seen
        } else {
            self.silent = self.silent.saturating_add(1);
            let weight = 1.0 / f64::from(self.silent.min(8));
            self.silent_mean_tokens += (f64::from(tokens) - self.silent_mean_tokens) * weight;
            &mut self.unseen
        };
        *draining = Draining { tokens: draining.left(speed, now) + f64::from(tokens), at: now };
    }

    /// A streamed request has had its first token, or has ended without one.
    pub(crate) fn remove_stream(&mut self, tokens: u32, now: Millis) {
        self.streams = self.streams.saturating_sub(1);
        self.stream_tokens = self.stream_tokens.saturating_sub(tokens.into());
        let left = self.seen.left(self.speed(), now);
        self.seen = Draining { tokens: left.min(self.stream_tokens as f64), at: now };
    }

    /// A replica that is faster than we think ends requests before the clock has drained them.
    pub(crate) fn remove_silent(&mut self, now: Millis) {
        self.silent = self.silent.saturating_sub(1);
        let most = f64::from(self.silent) * self.silent_mean_tokens;
        self.unseen = Draining { tokens: self.unseen.left(self.speed(), now).min(most), at: now };
    }

    /// The engine said, at `at`, how many of our requests were waiting and running. `None` stands
    /// for a report that comes late or counts others' requests too, which must not keep ours out.
    pub(crate) fn report(&mut self, counts: Option<Counts>, at: Millis) {
        let Some(Counts { waiting: waiting @ 1.., running }) = counts else {
            (self.slots, self.running_when_full) = (None, None);
            return;
        };
        let tokens = f64::from(waiting.min(self.silent)) * self.silent_mean_tokens;
        let (reported, latest) = (Draining { tokens, at }, at.max(self.unseen.at));
        if reported.left(self.speed(), latest) > self.unseen.left(self.speed(), latest) {
            self.unseen = reported;
        }
        let has_stopped_growing = self.running_when_full.is_some_and(|before| running <= before);
        self.slots = has_stopped_growing.then_some(running);
        self.running_when_full = Some(running);
    }

    fn enough(&self) -> f64 {
        (self.speed() * ENOUGH_MS).max(LEAST_ENOUGH_TOKENS)
    }

    pub(crate) fn tokens_left(&self, now: Millis) -> f64 {
        // The clock may run ahead of the first tokens by one request, and no further.
        let pending = self.stream_tokens as f64;
        let ahead = (pending / f64::from(self.streams.max(1))).max(self.enough());
        self.seen.left(self.speed(), now).max(pending - ahead) + self.unseen.left(self.speed(), now)
    }

    /// Whether it needs more to stay busy. `allowance` scales what is enough.
    pub(crate) fn has_room(&self, requests: u32, allowance: f64, now: Millis) -> bool {
        let has_slot = self.slots.is_none_or(|slots| {
            let spare = (f64::from(slots) / 8.0).max(2.0) * allowance;
            f64::from(requests.saturating_sub(slots)) < spare
        });
        self.tokens_left(now) < self.enough() * allowance && has_slot
    }
}

/// An engine's own count of its requests.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Counts {
    pub(crate) waiting: u32,
    pub(crate) running: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unstreamed_requests_that_have_ended_leave_no_backlog_behind_one_that_runs() {
        let mut backlog = Backlog::default();
        backlog.add(1_000, false, 0);
        for _ in 0..50 {
            backlog.add(1_000, false, 0);
            backlog.remove_silent(0);
        }
        assert_eq!(backlog.tokens_left(0), 1_000.0);
        assert!(backlog.has_room(1, 1.0, 0));
    }
}
