//! Tells, from a publisher's sequence numbers, what became of its stream.

use std::collections::VecDeque;

use xxhash_rust::xxh3::xxh3_64;

/// More than the 10,000 batches that engines keep for replay by default.
const REMEMBERED: usize = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// The batch that was due.
    Next,
    /// One that has been applied: replay and the live stream overlap.
    Repeat,
    /// Batches before it are missing.
    Gap,
    /// The number has been used for something else, so the publisher has started again.
    Restart,
}

#[derive(Default)]
pub(super) struct Sequence {
    next: u64,
    /// Digests of the batches just before `next`, newest first.
    recent: VecDeque<u64>,
}

impl Sequence {
    /// The number of the newest batch applied.
    pub(super) fn last(&self) -> Option<u64> {
        self.next.checked_sub(1)
    }

    pub(super) fn judge(&self, number: u64, payload: &[u8]) -> Step {
        match self.last().and_then(|last| last.checked_sub(number)) {
            None if number == self.next => Step::Next,
            None => Step::Gap,
            Some(age) if self.recent.get(age as usize) == Some(&xxh3_64(payload)) => Step::Repeat,
            Some(_) => Step::Restart,
        }
    }

    pub(super) fn advance(&mut self, number: u64, payload: &[u8]) {
        self.recent.truncate(if number == self.next { REMEMBERED - 1 } else { 0 });
        self.recent.push_front(xxh3_64(payload));
        self.next = number.saturating_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_number_is_a_repeat_only_with_the_same_payload() {
        let mut sequence = Sequence::default();
        assert_eq!(sequence.judge(1, b"b"), Step::Gap);
        for (number, payload) in [(0, b"a"), (1, b"b")] {
            assert_eq!(sequence.judge(number, payload), Step::Next);
            sequence.advance(number, payload);
        }
        assert_eq!(sequence.judge(0, b"a"), Step::Repeat);
        assert_eq!(sequence.judge(0, b"b"), Step::Restart);
        assert_eq!(sequence.judge(3, b"d"), Step::Gap);
        sequence.advance(3, b"d");
        assert_eq!(sequence.judge(3, b"d"), Step::Repeat);
        assert_eq!(sequence.judge(2, b"b"), Step::Restart);
    }
}
