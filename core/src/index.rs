//! Remembers where each prompt went. It is sharded so that trimming it, growing it and copying it
//! to another router each touch only a small part.

use hashbrown::HashMap;
use smallvec::SmallVec;

use crate::Millis;
use crate::change::{IndexEntry, IndexShard};
use crate::replicas::{CacheClock, Replicas, Slot};

/// How many parts the index is exported in.
pub const SHARDS: usize = 64;
/// Just under what a table of 4,096 buckets holds.
const MAX_KEYS_PER_SHARD: usize = 3_500;
const MAX_HOLDERS_PER_SHARD: usize = 10_000;

/// A mark can be on many replicas and ages out of their caches. A pin is on one and does not age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Key(pub(crate) u64);

impl Key {
    pub(crate) fn mark(hash: u64) -> Self {
        Self(hash & !1)
    }

    pub(crate) fn pin(hash: u64) -> Self {
        Self(hash | 1)
    }

    fn is_pin(self) -> bool {
        self.0 & 1 == 1
    }

    fn shard(self) -> usize {
        (self.0 >> 1) as usize % SHARDS
    }
}

/// A replica's slot, and its cache clock when it last used the key, in one word.
#[derive(Clone, Copy, Debug)]
struct Holder(u64);

impl Holder {
    const STAMP_MASK: u64 = (1 << 48) - 1;

    fn new(slot: Slot, stamp: u64) -> Self {
        Self(u64::from(slot) << 48 | stamp & Self::STAMP_MASK)
    }

    fn slot(self) -> Slot {
        (self.0 >> 48) as Slot
    }

    /// Tokens written to the replica since. The subtraction wraps as the stamp does.
    fn age(self, cache: &CacheClock) -> u64 {
        cache.written.wrapping_sub(self.0) & Self::STAMP_MASK
    }

    fn is_alive(self, key: Key, replicas: &Replicas) -> bool {
        replicas.get(self.slot()).is_some_and(|state| {
            let age = self.age(&state.cache);
            age < state.cache.written - state.cache.floor
                && (key.is_pin() || age < state.cache.capacity)
        })
    }
}

#[derive(Debug, Default)]
struct Entry {
    /// Sorted by slot.
    holders: SmallVec<[Holder; 1]>,
    /// The shard's `writes` when it was last written.
    touched: u32,
    /// How many prompts have gone their own way from here. An importer counts afresh.
    branches: u8,
}

#[derive(Debug, Default)]
struct Shard {
    entries: HashMap<Key, Entry>,
    holders: usize,
    writes: u32,
}

impl Shard {
    /// Gives `key` to `holder`, unless the replica has used it more recently.
    fn insert(&mut self, key: Key, holder: Holder, cache: &CacheClock) {
        self.writes = self.writes.wrapping_add(1);
        let entry = self.entries.entry(key).or_default();
        entry.touched = self.writes;
        if key.is_pin() {
            self.holders -= entry.holders.len();
            entry.holders.clear();
        }
        match entry.holders.binary_search_by_key(&holder.slot(), |known| known.slot()) {
            Ok(at) => {
                if let Some(known) = entry.holders.get_mut(at)
                    && holder.age(cache) < known.age(cache)
                {
                    *known = holder;
                }
            }
            Err(at) => {
                entry.holders.insert(at, holder);
                self.holders += 1;
            }
        }
    }

    /// When full, drops what the replicas have evicted, then the oldest keys, down to three
    /// quarters. The work is thus constant per insertion.
    fn trim(&mut self, replicas: &Replicas) {
        if self.entries.len() < MAX_KEYS_PER_SHARD && self.holders < MAX_HOLDERS_PER_SHARD {
            return;
        }
        // Draining keeps the table's allocation and leaves no tombstones to make it grow.
        let mut entries: Vec<_> = self.entries.drain().collect();
        entries.retain_mut(|(key, entry)| {
            entry.holders.retain(|holder| holder.is_alive(*key, replicas));
            entry.holders.shrink_to_fit();
            !entry.holders.is_empty()
        });
        entries.sort_unstable_by_key(|(_, entry)| self.writes.wrapping_sub(entry.touched));
        self.holders = 0;
        for (key, entry) in entries.into_iter().take(MAX_KEYS_PER_SHARD * 3 / 4) {
            if self.holders + entry.holders.len() <= MAX_HOLDERS_PER_SHARD * 3 / 4 {
                self.holders += entry.holders.len();
                self.entries.insert(key, entry);
            }
        }
    }
}

#[derive(Debug)]
pub(crate) struct Index {
    shards: Vec<Shard>,
}

impl Default for Index {
    fn default() -> Self {
        Self { shards: std::iter::repeat_with(Shard::default).take(SHARDS).collect() }
    }
}

impl Index {
    /// The replicas that hold `key`, or `None` if it was never stored.
    pub(crate) fn holders<'a>(
        &'a self,
        key: Key,
        replicas: &'a Replicas,
    ) -> Option<impl Iterator<Item = Slot> + 'a> {
        let entry = self.entry(key)?;
        let alive = entry.holders.iter().filter(move |holder| holder.is_alive(key, replicas));
        Some(alive.map(|holder| holder.slot()))
    }

    /// How many prompts have gone their own way after `key`.
    pub(crate) fn branches(&self, key: Key) -> u8 {
        self.entry(key).map_or(0, |entry| entry.branches)
    }

    /// Counts a branch at the last known mark of a prompt that is about to be remembered.
    pub(crate) fn note_branch(&mut self, marks: &[u64]) {
        let mut keys = marks.iter().rev().map(|mark| Key::mark(*mark));
        // Searching on from a new mark skips repeats, and an adapter's key after the prompt's own.
        let fork = (keys.find(|key| self.entry(*key).is_none()))
            .and_then(|_| keys.find(|key| self.entry(*key).is_some()));
        let entry = fork.and_then(|key| self.shards.get_mut(key.shard())?.entries.get_mut(&key));
        if let Some(entry) = entry {
            entry.branches = entry.branches.saturating_add(1);
        }
    }

    fn entry(&self, key: Key) -> Option<&Entry> {
        self.shards.get(key.shard())?.entries.get(&key)
    }

    /// Where a pin points.
    pub(crate) fn home(&self, key: Key, replicas: &Replicas) -> Option<Slot> {
        self.holders(key, replicas)?.next()
    }

    /// Records that the replica in `slot` used `key` `age` tokens ago.
    pub(crate) fn remember(&mut self, key: Key, slot: Slot, age: u32, replicas: &Replicas) {
        if let (Some(shard), Some(state)) = (self.shards.get_mut(key.shard()), replicas.get(slot)) {
            let stamp = state.cache.written.saturating_sub(u64::from(age));
            shard.insert(key, Holder::new(slot, stamp), &state.cache);
            shard.trim(replicas);
        }
    }

    /// Records that the replica in `slot` does not hold `key` after all.
    pub(crate) fn forget(&mut self, key: Key, slot: Slot) {
        if let Some(shard) = self.shards.get_mut(key.shard())
            && let Some(entry) = shard.entries.get_mut(&key)
            && let Ok(at) = entry.holders.binary_search_by_key(&slot, |holder| holder.slot())
        {
            entry.holders.remove(at);
            shard.holders -= 1;
            shard.writes = shard.writes.wrapping_add(1);
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.shards.iter().map(|shard| shard.entries.len()).sum()
    }

    /// Changes whenever the shard does.
    pub(crate) fn version(&self, shard: usize) -> u32 {
        self.shards.get(shard).map_or(0, |shard| shard.writes)
    }

    /// The live entries of a shard, oldest first, so that an importer trims the same ones.
    pub(crate) fn export(&self, shard: usize, replicas: &Replicas) -> IndexShard {
        let mut out = IndexShard::default();
        let Some(shard) = self.shards.get(shard) else { return out };
        let mut entries: Vec<_> = shard.entries.iter().collect();
        entries.sort_unstable_by_key(|(_, entry)| {
            entry.touched.wrapping_sub(shard.writes).wrapping_sub(1)
        });
        let mut positions = HashMap::new();
        for (key, entry) in entries {
            for holder in entry.holders.iter().filter(|holder| holder.is_alive(*key, replicas)) {
                let Some(state) = replicas.get(holder.slot()) else { continue };
                let replica = *positions.entry(holder.slot()).or_insert_with(|| {
                    out.replicas.push((state.id, state.cache.epoch));
                    out.replicas.len() as u32 - 1
                });
                let age_tokens = u32::try_from(holder.age(&state.cache)).unwrap_or(u32::MAX);
                out.entries.push(IndexEntry { hash: key.0, replica, age_tokens });
            }
        }
        out
    }

    pub(crate) fn import(&mut self, shard: &IndexShard, replicas: &mut Replicas, now: Millis) {
        let slots: Vec<Option<Slot>> = (shard.replicas.iter())
            .map(|&(id, epoch)| {
                let slot = replicas.admit(id, now)?;
                let state = replicas.get_mut(slot)?;
                if epoch > state.cache.epoch {
                    state.restart(epoch);
                }
                (state.cache.epoch == epoch).then_some(slot)
            })
            .collect();
        for entry in &shard.entries {
            let key = Key(entry.hash);
            // Pins carry no time, and ours have had every change applied.
            let ours_stands = key.is_pin() && self.home(key, replicas).is_some();
            if let Some(&Some(slot)) = slots.get(entry.replica as usize)
                && !ours_stands
            {
                self.remember(key, slot, entry.age_tokens, replicas);
            }
        }
    }
}
