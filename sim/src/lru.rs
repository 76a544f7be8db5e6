//! A set of hashes in order of last use.

use std::collections::BTreeMap;

use hashbrown::HashMap;

#[derive(Default)]
pub(crate) struct Lru {
    stamps: HashMap<u64, u64>,
    order: BTreeMap<u64, u64>,
    clock: u64,
}

impl Lru {
    /// Makes `hash` the newest. Returns whether it was absent.
    pub(crate) fn touch(&mut self, hash: u64) -> bool {
        let absent = !self.remove(hash);
        self.clock += 1;
        self.stamps.insert(hash, self.clock);
        self.order.insert(self.clock, hash);
        absent
    }

    pub(crate) fn remove(&mut self, hash: u64) -> bool {
        self.stamps.remove(&hash).and_then(|stamp| self.order.remove(&stamp)).is_some()
    }

    pub(crate) fn pop_oldest(&mut self) -> Option<u64> {
        let (_, hash) = self.order.pop_first()?;
        self.stamps.remove(&hash);
        Some(hash)
    }

    pub(crate) fn contains(&self, hash: u64) -> bool {
        self.stamps.contains_key(&hash)
    }

    pub(crate) fn len(&self) -> u64 {
        self.stamps.len() as u64
    }
}
