//! The approximate prefix index that the rivals keep: what was sent to one replica, in LRU order.

use crate::lru::Lru;

pub(super) struct SentBlocks {
    blocks: Lru,
    capacity: u64,
}

impl SentBlocks {
    pub(super) fn new(capacity: u64) -> Self {
        Self { blocks: Lru::default(), capacity }
    }

    /// How many leading blocks it holds. Eviction takes tails first, so what it holds is a prefix.
    pub(super) fn matched(&self, blocks: &[u64]) -> usize {
        blocks.partition_point(|&hash| self.blocks.contains(hash))
    }

    pub(super) fn remember(&mut self, blocks: &[u64]) {
        for &hash in blocks.iter().rev() {
            self.blocks.touch(hash);
        }
        while self.blocks.len() > self.capacity {
            self.blocks.pop_oldest();
        }
    }
}
