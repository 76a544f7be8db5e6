//! The engine's KV blocks: those that running requests hold, and an LRU of the rest.

use std::ops::Range;

use hashbrown::HashMap;

use crate::lru::Lru;

/// Where a block is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// The KV cache proper.
    Gpu,
    /// The second tier.
    Cpu,
}

/// A change to what the cache holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BlockEvent {
    /// Consecutive blocks of one prompt entered the first tier.
    Stored {
        /// The job whose prompt they belong to.
        job: u64,
        /// The first one's position in that job's blocks.
        first_block: usize,
        /// The hash of the block before it.
        parent: Option<u64>,
        /// Their hashes.
        hashes: Vec<u64>,
    },
    /// A block was copied to the second tier.
    Offloaded(u64),
    /// A block left a tier.
    Removed(Tier, u64),
    /// Both tiers were emptied.
    Cleared,
}

/// How much of a prompt was found.
pub(super) struct Hit {
    pub(super) blocks: usize,
    /// How many of those came from the second tier.
    pub(super) restored: usize,
}

#[derive(Default)]
pub(super) struct Cache {
    capacity: u64,
    /// Blocks in use, with the number of requests that share each.
    pinned: HashMap<u64, u32>,
    /// Blocks set aside for tokens that are not computed yet, or will never be cached.
    reserved: u64,
    idle: Lru,
    second_capacity: u64,
    second: Lru,
    events: Option<Vec<BlockEvent>>,
}

impl Cache {
    pub(super) fn new(capacity: u64, second_capacity: u64) -> Self {
        Self { capacity, second_capacity, ..Self::default() }
    }

    pub(super) fn capacity(&self) -> u64 {
        self.capacity
    }

    /// Blocks that cannot be evicted.
    pub(super) fn held(&self) -> u64 {
        self.pinned.len() as u64 + self.reserved
    }

    /// The leading blocks that are in either tier.
    pub(super) fn find(&self, blocks: &[u64]) -> Hit {
        // Eviction takes tails first, so what the first tier holds is a prefix.
        let resident = blocks
            .partition_point(|hash| self.pinned.contains_key(hash) || self.idle.contains(*hash));
        let restored =
            blocks[resident..].iter().take_while(|hash| self.second.contains(**hash)).count();
        Hit { blocks: resident + restored, restored }
    }

    /// Pins the cached prefix of `blocks` and reserves the rest of `needed`, if there is room.
    pub(super) fn acquire(&mut self, job: u64, blocks: &[u64], needed: u64) -> Option<Hit> {
        let shared = blocks.iter().take_while(|hash| self.pinned.contains_key(*hash)).count();
        if self.held() + needed - shared as u64 > self.capacity {
            return None;
        }
        let hit = self.find(blocks);
        self.reserved += needed;
        self.store(job, blocks, 0..hit.blocks);
        self.evict();
        Some(hit)
    }

    /// Reserves one more block, if there is room.
    pub(super) fn reserve_block(&mut self) -> bool {
        let room = self.held() < self.capacity;
        self.reserved += u64::from(room);
        self.evict();
        room
    }

    /// Turns reserved blocks into the pinned blocks `range` of a job's prompt.
    pub(super) fn store(&mut self, job: u64, blocks: &[u64], range: Range<usize>) {
        self.reserved -= range.len() as u64;
        for at in range {
            let users = self.pinned.entry(blocks[at]).or_default();
            *users += 1;
            if *users == 1 && !self.idle.remove(blocks[at]) {
                self.report_stored(job, blocks, at);
            }
        }
    }

    /// Gives back what one request held.
    pub(super) fn release(&mut self, pinned: &[u64], reserved: u64) {
        self.reserved -= reserved;
        // The tail goes first, so that eviction shortens a prefix instead of beheading it.
        for hash in pinned.iter().rev() {
            let Some(users) = self.pinned.get_mut(hash) else { continue };
            *users -= 1;
            if *users == 0 {
                self.pinned.remove(hash);
                self.idle.touch(*hash);
            }
        }
    }

    fn evict(&mut self) {
        while self.held() + self.idle.len() > self.capacity {
            let Some(hash) = self.idle.pop_oldest() else { break };
            if self.second_capacity > 0 && self.second.touch(hash) {
                self.report(BlockEvent::Offloaded(hash));
            }
            self.report(BlockEvent::Removed(Tier::Gpu, hash));
            if self.second.len() > self.second_capacity
                && let Some(dropped) = self.second.pop_oldest()
            {
                self.report(BlockEvent::Removed(Tier::Cpu, dropped));
            }
        }
    }

    pub(super) fn clear(&mut self) {
        self.idle = Lru::default();
        self.second = Lru::default();
        self.report(BlockEvent::Cleared);
    }

    pub(super) fn record_events(&mut self) {
        self.events.get_or_insert_default();
    }

    pub(super) fn take_events(&mut self) -> Vec<BlockEvent> {
        self.events.as_mut().map(std::mem::take).unwrap_or_default()
    }

    fn report(&mut self, event: BlockEvent) {
        if let Some(events) = &mut self.events {
            events.push(event);
        }
    }

    fn report_stored(&mut self, job: u64, blocks: &[u64], at: usize) {
        let Some(events) = &mut self.events else { return };
        match events.last_mut() {
            Some(BlockEvent::Stored { job: last, first_block, hashes, .. })
                if *last == job && *first_block + hashes.len() == at =>
            {
                hashes.push(blocks[at]);
            }
            _ => events.push(BlockEvent::Stored {
                job,
                first_block: at,
                parent: at.checked_sub(1).map(|before| blocks[before]),
                hashes: vec![blocks[at]],
            }),
        }
    }
}
