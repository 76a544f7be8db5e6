//! Whether one replica's replies bear out the reuse that was predicted for it.

use std::time::{Duration, Instant};

/// A request with less reuse than this, predicted and actual, shows nothing either way.
const TELLING_TOKENS: u32 = 128;
/// About how many requests the means cover, and how many must come before they count.
const REQUESTS: u32 = 20;
/// The means disagree once they are this far apart, and agree again within half of it.
const GAP: f64 = 0.25;
/// The agent gets this long to learn its way out of a disagreement.
const PATIENCE: Duration = Duration::from_secs(10);

/// Cached tokens of one prompt.
#[derive(Clone, Copy)]
pub(super) struct Cached {
    pub(super) tokens: u32,
    pub(super) of: u32,
}

impl Cached {
    fn share(self) -> f64 {
        f64::from(self.tokens.min(self.of)) / f64::from(self.of.max(1))
    }
}

/// Running means of the share of a prompt that is cached.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Agreement {
    pub(crate) predicted: f64,
    pub(crate) actual: f64,
    requests: u32,
    apart_since: Option<Instant>,
    /// Whether they have stayed apart. Only further replies can end that.
    pub(crate) is_broken: bool,
}

impl Agreement {
    pub(super) fn add(&mut self, predicted: Cached, actual: Cached, now: Instant) {
        if predicted.tokens.max(actual.tokens) >= TELLING_TOKENS {
            self.requests = (self.requests + 1).min(REQUESTS);
            self.predicted += (predicted.share() - self.predicted) / f64::from(self.requests);
            self.actual += (actual.share() - self.actual) / f64::from(self.requests);
        }
        let allowed = if self.is_broken { GAP / 2.0 } else { GAP };
        let is_apart = self.requests == REQUESTS && (self.predicted - self.actual).abs() > allowed;
        self.apart_since = is_apart.then(|| self.apart_since.unwrap_or(now));
        self.is_broken = self.apart_since.is_some_and(|since| now - since >= PATIENCE);
    }

    /// Whether enough replies have come, and they match the predictions.
    pub(crate) fn holds(&self) -> bool {
        self.requests == REQUESTS && self.apart_since.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lasting_gap_counts_and_hits_end_it() {
        let (mut agreement, mut now) = (Agreement::default(), Instant::now());
        let mut after = |requests: u32, [predicted, actual]: [u32; 2], gap_ms: u64| {
            for _ in 0..requests {
                now += Duration::from_millis(gap_ms);
                let cached = |tokens| Cached { tokens, of: 1_000 };
                agreement.add(cached(predicted), cached(actual), now);
            }
            agreement.is_broken
        };
        assert!(!after(100, [900, 850], 1_000), "a small error");
        assert!(!after(100, [900, 0], 10), "a brief one");
        assert!(after(10, [900, 0], 1_000));
        assert!(after(500, [0, 0], 1_000), "prompts with no reuse show nothing");
        assert!(!after(60, [900, 900], 1_000));
        assert!(after(60, [0, 900], 1_000), "more reuse than predicted");
    }
}
