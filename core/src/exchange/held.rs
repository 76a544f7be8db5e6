//! Counts the bytes of request bodies that a host is holding.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// All that one router's requests hold.
#[derive(Debug, Default)]
pub(crate) struct HeldTotal(Arc<AtomicUsize>);

impl HeldTotal {
    pub(crate) fn bytes(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    pub(crate) fn is_within_budget(&self) -> bool {
        self.bytes() <= crate::hold::HELD_BUDGET
    }

    pub(super) fn open(&self) -> HeldBytes {
        HeldBytes { bytes: 0, total: Arc::clone(&self.0) }
    }
}

/// One body's part of the bytes held, which counts until it is dropped.
#[derive(Debug)]
pub struct HeldBytes {
    bytes: usize,
    total: Arc<AtomicUsize>,
}

impl HeldBytes {
    pub(super) fn add(&mut self, bytes: usize) {
        self.bytes = self.bytes.wrapping_add(bytes);
        self.total.fetch_add(bytes, Ordering::Relaxed);
    }
}

impl Drop for HeldBytes {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_counts_until_it_is_dropped() {
        let total = HeldTotal::default();
        let (mut first, mut second) = (total.open(), total.open());
        first.add(1_000);
        second.add(62_001);
        second.add(1);
        assert_eq!(total.bytes(), 63_002);
        drop(second);
        assert_eq!(total.bytes(), 1_000);
    }
}
