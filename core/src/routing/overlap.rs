//! A prompt against the index: how much of it each replica holds, and which marks to remember.

use smallvec::SmallVec;

use crate::request::Mark;
use crate::router::Router;
use crate::state::index::{Index, Key};
use crate::state::pools::PoolView;
use crate::state::replicas::{Replicas, Slot};
use crate::{mix, policy};

/// Marks kept at these distances from a prompt's end, where the next turn is likely to branch.
const KEPT_FROM_END: [usize; 10] = [0, 1, 2, 3, 4, 6, 8, 12, 16, 24];
/// Boundaries kept at each end: tools and system text at the start, the last turn at the end.
const KEPT_BOUNDARIES: usize = 3;
/// The most replicas that are read to find a pool's mean load.
const LOAD_SAMPLE: usize = 64;

fn key(scope: u64, mark: &Mark) -> Key {
    Key::mark(mix(scope, mark.hash))
}

/// Says, for each mark in turn, whether it is on a grid that widens by a third each step. That
/// depends only on what came before, so prompts that share a prefix share its grid too.
fn grid() -> impl FnMut(&Mark) -> bool {
    let mut next_offset = 0;
    move |mark| {
        let on_grid = mark.offset >= next_offset;
        if on_grid {
            next_offset = mark.offset.saturating_add(mark.offset / 3 + 1);
        }
        on_grid
    }
}

/// The marks that the index may know. Every stored prompt left its grid there, so nothing is known
/// far past the last known mark of the grid. One more step allows for a mark that was evicted.
fn within_reach<'a>(scope: u64, marks: &'a [Mark], index: &Index) -> &'a [Mark] {
    let mut on_grid = grid();
    let steps: SmallVec<[_; 32]> =
        marks.iter().enumerate().filter(|(_, mark)| on_grid(mark)).collect();
    let unknown = steps.iter().rev().take_while(|(_, mark)| index.get(key(scope, mark)).is_none());
    let beyond = steps.get(steps.len() - unknown.count() + 1);
    beyond.and_then(|(at, _)| marks.get(..*at)).unwrap_or(marks)
}

/// The keys under which to remember a prompt. Only a few dozen are stored, because every worker of
/// every gateway repeats each store.
pub(crate) fn keys_to_remember(scope: u64, marks: &[Mark]) -> Vec<u64> {
    let boundaries = marks.iter().filter(|mark| mark.boundary).count();
    let (mut boundaries_seen, mut on_grid) = (0, grid());
    let mut keys = Vec::with_capacity(marks.len().min(48));
    for (from_end, mark) in (0..marks.len()).rev().zip(marks) {
        boundaries_seen += usize::from(mark.boundary);
        let outer_boundary = mark.boundary
            && (boundaries_seen <= KEPT_BOUNDARIES
                || boundaries - boundaries_seen < KEPT_BOUNDARIES);
        if on_grid(mark) || outer_boundary || KEPT_FROM_END.contains(&from_end) {
            keys.push(key(scope, mark).0);
        }
    }
    keys
}

/// The requests in flight on a typical replica. A large pool is sampled.
fn mean_requests(pool: &PoolView, replicas: &Replicas) -> f64 {
    let sample = pool.members.iter().step_by(pool.members.len() / LOAD_SAMPLE + 1);
    let loads = sample.filter_map(|member| replicas.get(member.slot)).map(|state| state.load);
    let (sum, count) =
        loads.fold((0.0, 0.0), |(sum, n), load| (sum + f64::from(load.requests), n + 1.0));
    sum / f64::max(count, 1.0)
}

/// What is left to compute on a replica, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Remainder {
    pub(crate) uncached: f64,
    /// The same with each block weighted by [`policy::block_weight`].
    pub(crate) discounted: f64,
}

/// How much of one prompt each replica holds.
pub(crate) struct Overlap {
    /// By slot, a position in `remainders` counted from 1; 0 for a replica that holds nothing.
    depths: Vec<u16>,
    remainders: Vec<Remainder>,
    cold: Remainder,
}

impl Overlap {
    pub(crate) fn find(
        scope: u64,
        marks: &[Mark],
        prompt_bytes: u32,
        pool: &PoolView,
        router: &Router,
    ) -> Self {
        let (index, replicas) = (&router.index, &router.replicas);
        let mut overlap =
            Self { depths: Vec::new(), remainders: Vec::new(), cold: Remainder::default() };
        let (mut end, mut discount) = (prompt_bytes, 1.0_f64);
        let mut mean_load = None;
        for mark in within_reach(scope, marks, index).iter().rev() {
            let Some(entry) = index.get(key(scope, mark)) else { continue };
            overlap.add_span(end.saturating_sub(mark.offset), discount);
            end = end.min(mark.offset);
            // A request that holds this mark holds all that comes before it.
            let (sharers, branches) = (u32::from(entry.sharers), entry.branches);
            // One branch is only a conversation's next turn.
            if sharers > 0 || branches > 1 {
                let mean_load = *mean_load.get_or_insert_with(|| mean_requests(pool, replicas));
                discount = discount.min(policy::block_weight(sharers, branches, mean_load));
            }

            overlap.remainders.push(overlap.cold);
            overlap.depths.resize(replicas.len(), 0);
            let depth = u16::try_from(overlap.remainders.len()).unwrap_or(0);
            for slot in entry.slots(replicas) {
                if let Some(deepest @ 0) = overlap.depths.get_mut(usize::from(slot)) {
                    *deepest = depth;
                }
            }
        }
        overlap.add_span(end, discount);
        overlap
    }

    fn add_span(&mut self, bytes: u32, discount: f64) {
        self.cold.uncached += f64::from(bytes);
        self.cold.discounted += f64::from(bytes) * discount;
    }

    pub(crate) fn remainder(&self, slot: Slot) -> Remainder {
        let depth = self.depths.get(usize::from(slot)).and_then(|depth| depth.checked_sub(1));
        depth.and_then(|at| self.remainders.get(usize::from(at))).copied().unwrap_or(self.cold)
    }
}

/// Learns how many bytes make a token from the counts that replies report.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TokenScale {
    bytes: f64,
    tokens: f64,
}

impl Default for TokenScale {
    /// Four bytes a token, with the weight of one long prompt.
    fn default() -> Self {
        Self { bytes: 8_192.0, tokens: 2_048.0 }
    }
}

impl TokenScale {
    /// Below this, the chat template's own tokens swamp the ratio.
    const LEAST_BYTES: u32 = 512;

    pub(crate) fn tokens_per_byte(&self) -> f64 {
        self.tokens / self.bytes
    }

    pub(crate) fn learn(&mut self, bytes: u32, tokens: u32) {
        if bytes >= Self::LEAST_BYTES {
            let bytes = f64::from(bytes);
            self.bytes = self.bytes * 0.95 + bytes;
            self.tokens = self.tokens * 0.95 + f64::from(tokens).clamp(bytes / 12.0, bytes);
        }
    }
}
