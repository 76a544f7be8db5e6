//! What one rank's KV cache holds, as far as its events have shown. It keeps hashes, never tokens.
//!
//! Every block in it is one that the engine reported and has not withdrawn. When that can no
//! longer be promised, it is emptied: it may miss a hit, but it does not invent one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hashbrown::HashMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::event::{Block, Event, Stored, Tier};
use super::{Doubt, Reuse};

const MAX_BLOCKS: usize = 1 << 20;
/// Evicted blocks keep their names for a while: a later event may still cite one as a parent, or
/// report its copy in a slower tier without repeating its tokens.
const MAX_EVICTED: usize = 1 << 14;

/// How many more blocks all the indexes that share it may hold.
#[derive(Clone, Debug)]
pub struct Budget(Arc<AtomicUsize>);

impl Budget {
    /// A budget of `blocks`.
    pub fn new(blocks: usize) -> Self {
        Self(Arc::new(AtomicUsize::new(blocks)))
    }

    fn take_one(&self) -> bool {
        self.0
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1))
            .is_ok()
    }

    fn give_back(&self, blocks: usize) {
        self.0.fetch_add(blocks, Ordering::Relaxed);
    }
}

#[derive(Clone, Copy)]
struct Entry {
    /// Our own hash of the block's tokens and all before them.
    key: u64,
    held: [bool; 3],
}

pub(super) struct Cache {
    /// By the engine's id.
    entries: HashMap<u64, Entry>,
    /// By our key: how many of the engine's blocks have it, in each tier.
    copies: HashMap<u64, [u32; 3]>,
    evicted: VecDeque<u64>,
    budget: Budget,
    /// The largest blocks seen on the GPU and elsewhere. A prompt's last page may be shorter.
    gpu_block_tokens: usize,
    slower_block_tokens: usize,
    /// The one cache group that is followed: the first seen that keeps whole prompts.
    group: Option<u64>,
    /// The first sign that these blocks are not the whole story.
    doubt: Option<Doubt>,
}

impl Cache {
    pub(super) fn new(budget: Budget) -> Self {
        Self {
            entries: HashMap::new(),
            copies: HashMap::new(),
            evicted: VecDeque::new(),
            budget,
            gpu_block_tokens: 0,
            slower_block_tokens: 0,
            group: None,
            doubt: None,
        }
    }

    pub(super) fn apply(&mut self, event: Event) {
        match event {
            Event::Stored(stored) => self.store(stored),
            Event::Removed { ids, tier, group } if self.group == Some(group) => {
                ids.into_iter().for_each(|id| self.hold(id, tier, false));
            }
            Event::Moved { ids, from, to, group } if self.group == Some(group) && from != to => {
                for id in ids {
                    self.hold(id, to, true);
                    self.hold(id, from, false);
                }
            }
            Event::Removed { .. } | Event::Moved { .. } => {}
            Event::TierCleared(tier) => {
                let ids: Vec<_> = self.entries.keys().copied().collect();
                ids.into_iter().for_each(|id| self.hold(id, tier, false));
            }
            Event::Cleared => *self = Self::new(self.budget.clone()),
        }
    }

    /// Events were lost, and any of them could have been an eviction.
    pub(super) fn lose_track(&mut self, why: Doubt) {
        self.apply(Event::Cleared);
        self.doubt = Some(why);
    }

    /// `None` while it is exact.
    pub(super) fn doubt(&self) -> Option<Doubt> {
        self.doubt.or((self.slower_block_tokens > self.block_tokens()).then_some(Doubt::BlockSizes))
    }

    pub(super) fn reuse(&self, prompt: &[u32]) -> Reuse {
        let mut tokens = [0; 3];
        // An engine always computes the last token, to get the next one's logits.
        let reusable = &prompt[..prompt.len().saturating_sub(1)];
        let (mut key, mut slowest) = (0, 0);
        for block in reusable.chunks_exact(self.block_tokens().max(1)) {
            key = chain(key, block);
            let copies = self.copies.get(&key);
            let Some(fastest) = copies.and_then(|copies| copies.iter().position(|&n| n > 0)) else {
                break;
            };
            slowest = fastest.max(slowest);
            tokens[slowest..].iter_mut().for_each(|count| *count += block.len() as u32);
        }
        let [gpu_tokens, cpu_tokens, disk_tokens] = tokens;
        Reuse {
            gpu_tokens,
            cpu_tokens,
            disk_tokens,
            block_tokens: Some(self.block_tokens() as u32).filter(|&size| size > 0),
            exact: self.doubt().is_none(),
        }
    }

    /// The size that prompts are cut into: the GPU's, unless only slower tiers cache.
    fn block_tokens(&self) -> usize {
        if self.gpu_block_tokens > 0 { self.gpu_block_tokens } else { self.slower_block_tokens }
    }

    /// Notes a run's block size, and tells whether to keep the run. One that a slower tier has cut
    /// differently matches no prompt, and its ids could displace the GPU's.
    fn measure(&mut self, stored: &Stored) -> bool {
        let longest = stored.blocks.iter().map(|block| block.tokens.len()).max().unwrap_or(0);
        if stored.blocks.iter().any(|block| block.tier == Some(Tier::Gpu)) {
            self.gpu_block_tokens = self.gpu_block_tokens.max(longest);
            return true;
        }
        let size = longest.max(stored.block_tokens);
        self.slower_block_tokens = self.slower_block_tokens.max(size);
        size == 0 || size == self.block_tokens()
    }

    fn store(&mut self, stored: Stored) {
        if stored.windowed || *self.group.get_or_insert(stored.group) != stored.group {
            self.doubt = self.doubt.or(Some(Doubt::Hybrid));
            return;
        }
        if !self.measure(&stored) {
            return;
        }
        let mut parent_key = stored.parent.map_or(Some(0), |parent| self.key_of(parent));
        for block in &stored.blocks {
            let described = parent_key.filter(|_| !block.tokens.is_empty());
            let key = described.map(|parent| key_under(parent, block)).or(self.key_of(block.id));
            match key {
                Some(key) if self.name(block.id, key) => self.hold(block.id, block.tier, true),
                Some(_) => self.doubt = self.doubt.or(Some(Doubt::Full)),
                None => self.doubt = self.doubt.or(Some(Doubt::Undescribed)),
            }
            parent_key = key;
        }
    }

    fn key_of(&self, id: u64) -> Option<u64> {
        self.entries.get(&id).map(|entry| entry.key)
    }

    /// Ties the engine's id to our key, if there is room.
    fn name(&mut self, id: u64, key: u64) -> bool {
        match self.key_of(id) {
            Some(known) if known == key => return true,
            // Some releases hash a block without its parent, so one id can mean several prefixes.
            Some(_) => Tier::ALL.into_iter().for_each(|tier| self.set(id, tier, false)),
            None => {
                while self.entries.len() >= MAX_BLOCKS || !self.budget.take_one() {
                    if !self.forget_oldest_evicted() {
                        return false;
                    }
                }
            }
        }
        self.entries.insert(id, Entry { key, held: [false; 3] });
        true
    }

    fn hold(&mut self, id: u64, tier: Option<Tier>, held: bool) {
        if let Some(tier) = tier {
            self.set(id, tier, held);
        }
        if self.is_evicted(id) {
            self.evicted.push_back(id);
            if self.evicted.len() > MAX_EVICTED {
                self.forget_oldest_evicted();
            }
        }
    }

    fn set(&mut self, id: u64, tier: Tier, held: bool) {
        let tier = tier as usize;
        let Some(entry) = self.entries.get_mut(&id).filter(|entry| entry.held[tier] != held) else {
            return;
        };
        entry.held[tier] = held;
        let copies = self.copies.entry(entry.key).or_default();
        copies[tier] = if held { copies[tier] + 1 } else { copies[tier] - 1 };
        if *copies == [0; 3] {
            self.copies.remove(&entry.key);
        }
    }

    fn is_evicted(&self, id: u64) -> bool {
        self.entries.get(&id).is_some_and(|entry| entry.held == [false; 3])
    }

    fn forget_oldest_evicted(&mut self) -> bool {
        let Some(id) = self.evicted.pop_front() else { return false };
        // It may have been stored again since.
        if self.is_evicted(id) {
            self.entries.remove(&id);
            self.budget.give_back(1);
        }
        true
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        self.budget.give_back(self.entries.len());
    }
}

/// A private block and all below it get keys that no plain prompt leads to.
fn key_under(parent: u64, block: &Block) -> u64 {
    let key = chain(parent, &block.tokens);
    if block.private { xxh3_64_with_seed(b"private", key) } else { key }
}

fn chain(parent: u64, tokens: &[u32]) -> u64 {
    let bytes: Vec<u8> = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
    xxh3_64_with_seed(&bytes, parent)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GPU: Option<Tier> = Some(Tier::Gpu);
    const CPU: Option<Tier> = Some(Tier::Cpu);
    const DISK: Option<Tier> = Some(Tier::Disk);
    /// Three blocks of two tokens, and one token more.
    const PROMPT: [u32; 7] = [1, 2, 3, 4, 5, 6, 7];

    fn run(parent: Option<u64>, blocks: &[(u64, &[u32])], tier: Option<Tier>) -> Stored {
        let block = |&(id, tokens): &(u64, &[u32])| Block {
            id,
            tokens: tokens.to_vec(),
            tier,
            private: false,
        };
        let blocks = blocks.iter().map(block).collect();
        Stored { parent, blocks, block_tokens: 0, group: 0, windowed: false }
    }

    fn whole_prompt() -> Stored {
        run(None, &[(10, &[1, 2]), (11, &[3, 4]), (12, &[5, 6])], GPU)
    }

    fn removed(id: u64, tier: Option<Tier>) -> Event {
        Event::Removed { ids: vec![id], tier, group: 0 }
    }

    fn warm(budget: &Budget) -> Cache {
        let mut cache = Cache::new(budget.clone());
        cache.store(whole_prompt());
        cache
    }

    fn tiers(cache: &Cache, prompt: &[u32]) -> [u32; 3] {
        let reuse = cache.reuse(prompt);
        [reuse.gpu_tokens, reuse.cpu_tokens, reuse.disk_tokens]
    }

    #[test]
    fn only_whole_leading_blocks_before_the_last_token_count() {
        let cache = warm(&Budget::new(9));
        assert_eq!(tiers(&cache, &PROMPT), [6; 3]);
        assert_eq!(tiers(&cache, &PROMPT[..6]), [4; 3]);
        assert_eq!(tiers(&cache, &[1, 2, 9, 9, 5, 6, 7]), [2; 3]);
        assert_eq!(tiers(&cache, &PROMPT[2..]), [0; 3]);
        assert_eq!(tiers(&cache, &[]), [0; 3]);
    }

    #[test]
    fn tiers_are_cumulative_and_a_hole_ends_the_match() {
        let mut cache = warm(&Budget::new(9));
        cache.apply(Event::Moved { ids: vec![11], from: GPU, to: CPU, group: 0 });
        assert_eq!(tiers(&cache, &PROMPT), [2, 6, 6]);
        cache.apply(Event::Moved { ids: vec![12], from: GPU, to: DISK, group: 0 });
        assert_eq!(tiers(&cache, &PROMPT), [2, 4, 6]);
        cache.apply(removed(10, CPU));
        assert_eq!(tiers(&cache, &PROMPT), [2, 4, 6]);
        cache.apply(Event::TierCleared(CPU));
        assert_eq!(tiers(&cache, &PROMPT), [2, 2, 2]);
    }

    #[test]
    fn a_copy_without_tokens_is_recognised_even_after_the_eviction() {
        let mut cache = warm(&Budget::new(9));
        cache.apply(removed(12, GPU));
        cache.store(run(None, &[(12, &[])], CPU));
        assert_eq!(tiers(&cache, &PROMPT), [4, 6, 6]);
        assert!(cache.reuse(&PROMPT).exact);
    }

    #[test]
    fn larger_blocks_in_a_slower_tier_are_no_hits_and_hide_none_on_the_gpu() {
        // Each has the id of the GPU block that it ends with.
        let described = || run(None, &[(11, &[1, 2, 3, 4])], CPU);
        let declared = Stored { block_tokens: 4, ..run(None, &[(11, &[])], CPU) };
        for runs in [
            [whole_prompt(), described()],
            [described(), whole_prompt()],
            [whole_prompt(), declared],
        ] {
            let mut cache = Cache::new(Budget::new(9));
            runs.into_iter().for_each(|stored| cache.store(stored));
            let reuse = cache.reuse(&PROMPT);
            assert_eq!((reuse.gpu_tokens, reuse.block_tokens, reuse.exact), (6, Some(2), false));
            cache.apply(removed(11, GPU));
            assert_eq!(tiers(&cache, &PROMPT), [2; 3]);
        }
    }

    #[test]
    fn a_slower_tier_alone_sets_the_size_and_short_pages_do_not() {
        let mut cache = Cache::new(Budget::new(9));
        cache.store(run(None, &[(20, &[1, 2, 3, 4])], CPU));
        cache.store(run(Some(20), &[(21, &[5])], CPU));
        assert_eq!(tiers(&cache, &PROMPT), [0, 4, 4]);
        assert!(cache.reuse(&PROMPT).exact);
    }

    #[test]
    fn one_removal_undoes_any_number_of_stores() {
        let mut cache = warm(&Budget::new(9));
        cache.store(whole_prompt());
        cache.apply(removed(11, GPU));
        assert_eq!(tiers(&cache, &PROMPT), [2; 3]);
    }

    #[test]
    fn salted_blocks_and_unknown_media_are_no_hits() {
        let mut cache = Cache::new(Budget::new(9));
        let mut salted = whole_prompt();
        salted.blocks[0].private = true;
        cache.store(salted);
        cache.store(run(None, &[(20, &[1, 2])], None));
        assert_eq!(tiers(&cache, &PROMPT), [0; 3]);
        assert!(cache.reuse(&PROMPT).exact);
    }

    #[test]
    fn a_block_with_an_unknown_parent_is_no_hit_and_lowers_trust() {
        let mut cache = Cache::new(Budget::new(9));
        cache.store(run(Some(99), &[(10, &[1, 2])], GPU));
        assert_eq!(tiers(&cache, &PROMPT), [0; 3]);
        assert!(!cache.reuse(&PROMPT).exact);
        cache.apply(Event::Cleared);
        assert!(cache.reuse(&PROMPT).exact);
    }

    #[test]
    fn a_reused_id_gives_up_its_old_prefix() {
        let mut cache = warm(&Budget::new(9));
        cache.store(run(None, &[(11, &[3, 4])], GPU));
        cache.apply(removed(11, GPU));
        assert_eq!(tiers(&cache, &PROMPT), [2; 3]);
    }

    #[test]
    fn a_sliding_window_group_does_not_evict_the_full_one() {
        let mut cache = Cache::new(Budget::new(9));
        cache.store(Stored { windowed: true, ..whole_prompt() });
        cache.store(Stored { group: 1, ..whole_prompt() });
        cache.apply(removed(10, GPU));
        assert_eq!(tiers(&cache, &PROMPT), [6; 3]);
        assert!(!cache.reuse(&PROMPT).exact);
    }

    #[test]
    fn caches_share_one_budget_and_return_it() {
        let budget = Budget::new(4);
        let first = warm(&budget);
        let second = warm(&budget);
        assert_eq!(tiers(&second, &PROMPT), [2; 3]);
        assert!(first.reuse(&PROMPT).exact && !second.reuse(&PROMPT).exact);
        assert_eq!(second.doubt(), Some(Doubt::Full));
        drop((first, second));
        assert_eq!(budget.0.load(Ordering::Relaxed), 4);
    }

    #[test]
    fn endless_turnover_stays_exact_and_bounded() {
        for budget in [2, usize::MAX] {
            let mut cache = Cache::new(Budget::new(budget));
            for id in 0..2 * MAX_EVICTED as u64 {
                cache.store(run(None, &[(id, &[id as u32, 0])], GPU));
                cache.apply(removed(id, GPU));
            }
            assert!(cache.reuse(&PROMPT).exact);
            assert!(cache.entries.len() <= MAX_EVICTED && cache.copies.is_empty());
        }
    }
}
