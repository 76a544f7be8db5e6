//! What a router knows about each replica, in a dense table so that a pick over a large pool is a
//! plain loop.

use hashbrown::HashMap;

use crate::change::Outcome;
use crate::fleet::ReplicaId;
use crate::observation::{Health, Signals};
use crate::request::id_hash;
use crate::{Millis, elapsed};

/// A position in the table.
pub(crate) type Slot = u16;

/// The most routing targets that a router tracks.
const MAX_REPLICAS: usize = 16_384;
/// A replica that left the fleet keeps its affinity this long, in case it returns.
const FORGET_AFTER: Millis = 600_000;
/// The cache size assumed for an engine that does not report one.
const DEFAULT_CAPACITY_TOKENS: u64 = 500_000;
const RECENT_DECAY_MS: f64 = 30_000.0;
const MAX_ADAPTERS: usize = 64;
/// Failures in a row that eject a replica.
const EJECT_AFTER: u32 = 3;
const FIRST_EJECTION_MS: Millis = 2_000;
const LONGEST_EJECTION_MS: Millis = 30_000;
/// Below this confidence, an engine's figures may be many seconds old.
const LAGGING_CONFIDENCE: f64 = 0.75;

/// What the ledger holds against one replica.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// Requests in flight.
    pub requests: u32,
    /// Their prompt tokens.
    pub resident_tokens: u64,
    /// Their uncached tokens that still wait for a first token.
    pub pending_tokens: u64,
}

/// The highest count seen over the last one to two windows.
#[derive(Clone, Copy, Debug, Default)]
struct Peak<const WINDOW_MS: Millis> {
    current: u32,
    previous: u32,
    since: Millis,
}

impl<const WINDOW_MS: Millis> Peak<WINDOW_MS> {
    fn roll(&mut self, count: u32, now: Millis) {
        if elapsed(self.since, now) >= WINDOW_MS {
            *self = Self { current: count, previous: self.current, since: now };
        }
    }

    fn highest(&self) -> u32 {
        self.current.max(self.previous)
    }
}

/// Approximates an LRU cache by counting the tokens written to it: an entry last used more than
/// one capacity ago has been evicted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CacheClock {
    pub(crate) written: u64,
    /// Entries stamped at or below this belong to an earlier epoch.
    pub(crate) floor: u64,
    pub(crate) capacity: u64,
    pub(crate) epoch: u64,
}

impl CacheClock {
    /// Leaves room below the clock for imported entries, which come with an age.
    const HEADROOM: u64 = 1 << 32;

    fn clear(&mut self) {
        self.floor = self.written;
        self.written += Self::HEADROOM;
    }
}

impl Default for CacheClock {
    fn default() -> Self {
        Self { written: Self::HEADROOM, floor: 0, capacity: DEFAULT_CAPACITY_TOKENS, epoch: 0 }
    }
}

/// The latest signals, as routing reads them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Telemetry {
    received_at: Millis,
    age_ms: Option<u64>,
    uptime_ms: Option<u64>,
    health: Health,
    pub(crate) confidence: f64,
    pub(crate) kv_usage: Option<f64>,
    pub(crate) kv_block_tokens: Option<u32>,
    /// Requests that the engine reports beyond ours, scaled by confidence.
    pub(crate) foreign_requests: f64,
    /// Those of them that are queued.
    pub(crate) foreign_queued: f64,
}

impl Telemetry {
    pub(crate) fn age_ms(&self, now: Millis) -> Option<u64> {
        self.age_ms.map(|age| age.saturating_add(elapsed(self.received_at, now)))
    }

    pub(crate) fn uptime_ms(&self, now: Millis) -> Option<u64> {
        self.uptime_ms.map(|uptime| uptime.saturating_add(elapsed(self.received_at, now)))
    }

    /// A verdict lapses with the TTL, or a replica would stay dead for as long as the agent does.
    pub(crate) fn is_unhealthy(&self, ttl_ms: u64, now: Millis) -> bool {
        self.health == Health::Unhealthy && elapsed(self.received_at, now) <= ttl_ms
    }
}

/// Keeps a replica that fails quickly, and so looks idle, from drawing all the traffic.
#[derive(Clone, Copy, Debug, Default)]
struct Standing {
    failures: u32,
    ejected_at: Millis,
    ejected_for: Millis,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct ReplicaState {
    pub(crate) id: ReplicaId,
    pub(crate) load: Load,
    pub(crate) recent_tokens: f64,
    pub(crate) cache: CacheClock,
    pub(crate) telemetry: Telemetry,
    /// Prefill speed as this router has timed it, in tokens a millisecond.
    pub(crate) prefill_speed: Option<f64>,
    standing: Standing,
    short_peak: Peak<1_000>,
    long_peak: Peak<10_000>,
    /// Engines list an adapter only while it is in use, so this outlasts the listing.
    adapters: Vec<u64>,
    /// When it was last needed, or `None` while it is in the fleet.
    absent_since: Option<Millis>,
}

impl ReplicaState {
    pub(crate) fn note_peak(&mut self) {
        self.short_peak.current = self.short_peak.current.max(self.load.requests);
        self.long_peak.current = self.long_peak.current.max(self.load.requests);
    }

    pub(crate) fn holds_adapter(&self, adapter: u64) -> bool {
        self.adapters.contains(&adapter)
    }

    /// Forgets all that the engine lost on entering `epoch`.
    pub(crate) fn restart(&mut self, epoch: u64) {
        self.cache.clear();
        self.cache.epoch = epoch;
        self.recent_tokens = 0.0;
        self.adapters.clear();
        self.standing = Standing::default();
    }

    pub(crate) fn observe(&mut self, signals: &Signals, now: Millis) {
        if signals.epoch > self.cache.epoch {
            self.restart(signals.epoch);
        }
        // What it was given before it left the fleet should not slow its ramp on top.
        if signals
            .uptime_ms
            .is_some_and(|uptime| self.telemetry.uptime_ms.is_none_or(|last| uptime < last))
        {
            self.recent_tokens = 0.0;
        }
        self.cache.capacity = signals.kv_capacity_tokens.unwrap_or(DEFAULT_CAPACITY_TOKENS);
        for name in signals.adapters.iter().flatten().take(MAX_ADAPTERS) {
            let adapter = id_hash(name.as_bytes());
            self.adapters.retain(|known| *known != adapter);
            self.adapters.insert(0, adapter);
        }
        self.adapters.truncate(MAX_ADAPTERS);

        let confidence = unit_interval(signals.confidence).unwrap_or(0.0);
        // The report describes some moment in the recent past. Subtracting our highest count since
        // then never mistakes our own requests for someone else's.
        let lagging = confidence < LAGGING_CONFIDENCE || signals.age_ms > Some(1_000);
        let ours = if lagging { self.long_peak.highest() } else { self.short_peak.highest() };
        let queued = signals.queue_depth.unwrap_or(0);
        let foreign =
            queued.saturating_add(signals.active_requests.unwrap_or(0)).saturating_sub(ours);
        self.telemetry = Telemetry {
            received_at: now,
            age_ms: signals.age_ms,
            uptime_ms: signals.uptime_ms,
            health: signals.health,
            confidence,
            kv_usage: signals.kv_usage.and_then(unit_interval),
            kv_block_tokens: signals.kv_block_tokens,
            foreign_requests: f64::from(foreign) * confidence,
            foreign_queued: f64::from(foreign.min(queued)) * confidence,
        };
    }

    pub(crate) fn record(&mut self, outcome: Outcome, now: Millis) {
        let standing = &mut self.standing;
        match outcome {
            Outcome::Neutral => {}
            Outcome::Served => *standing = Standing::default(),
            Outcome::Failed => {
                standing.failures = standing.failures.saturating_add(1);
                let serving_time = elapsed(standing.ejected_at, now) < standing.ejected_for;
                if standing.failures >= EJECT_AFTER && !serving_time {
                    standing.ejected_at = now;
                    standing.ejected_for =
                        (standing.ejected_for * 2).clamp(FIRST_EJECTION_MS, LONGEST_EJECTION_MS);
                }
            }
        }
    }

    /// After its time is up, an ejected replica gets one request at a time until one succeeds.
    pub(crate) fn is_ejected(&self, now: Millis) -> bool {
        let Standing { failures, ejected_at, ejected_for } = self.standing;
        failures >= EJECT_AFTER
            && (elapsed(ejected_at, now) < ejected_for || self.load.pending_tokens > 0)
    }
}

fn unit_interval(value: f64) -> Option<f64> {
    (value.is_finite() && value >= 0.0).then_some(value.min(1.0))
}

#[derive(Debug, Default)]
pub(crate) struct Replicas {
    states: Vec<ReplicaState>,
    slots: HashMap<ReplicaId, Slot>,
    free: Vec<Slot>,
    decayed_at: Millis,
}

impl Replicas {
    pub(crate) fn len(&self) -> usize {
        self.states.len()
    }

    pub(crate) fn get(&self, slot: Slot) -> Option<&ReplicaState> {
        self.states.get(usize::from(slot))
    }

    pub(crate) fn get_mut(&mut self, slot: Slot) -> Option<&mut ReplicaState> {
        self.states.get_mut(usize::from(slot))
    }

    pub(crate) fn find(&self, id: ReplicaId) -> Option<&ReplicaState> {
        self.get(*self.slots.get(&id)?)
    }

    /// The slot for `id`. News of a replica can arrive before the fleet that lists it.
    pub(crate) fn admit(&mut self, id: ReplicaId, now: Millis) -> Option<Slot> {
        if let Some(slot) = self.slots.get(&id) {
            return Some(*slot);
        }
        let slot = match self.free.pop() {
            Some(slot) => slot,
            None if self.states.len() < MAX_REPLICAS => {
                self.states.push(ReplicaState::default());
                Slot::try_from(self.states.len() - 1).ok()?
            }
            None => return None,
        };
        let state = self.get_mut(slot)?;
        state.id = id;
        state.absent_since = Some(now);
        self.slots.insert(id, slot);
        Some(slot)
    }

    pub(crate) fn admit_mut(&mut self, id: ReplicaId, now: Millis) -> Option<&mut ReplicaState> {
        let slot = self.admit(id, now)?;
        self.get_mut(slot)
    }

    /// Records which slots the fleet now uses.
    pub(crate) fn set_members(&mut self, members: impl Iterator<Item = Slot>, now: Millis) {
        for state in &mut self.states {
            state.absent_since.get_or_insert(now);
        }
        for slot in members {
            if let Some(state) = self.get_mut(slot) {
                state.absent_since = None;
            }
        }
    }

    pub(crate) fn tick(&mut self, now: Millis) {
        let step = elapsed(self.decayed_at, now);
        if step < 100 {
            return;
        }
        self.decayed_at = now;
        // The first-order form of exp(-t), which unlike `exp` rounds alike on every target.
        let decay = 1.0 / (1.0 + step as f64 / RECENT_DECAY_MS);
        for (slot, state) in (0..).zip(&mut self.states) {
            state.recent_tokens *= decay;
            if state.recent_tokens < 0.01 {
                state.recent_tokens = 0.0;
            }
            state.short_peak.roll(state.load.requests, now);
            state.long_peak.roll(state.load.requests, now);
            // A new VM replays old changes, so `now` can be earlier than a stamp.
            let gone = state.absent_since.is_some_and(|at| now.saturating_sub(at) > FORGET_AFTER);
            if gone && state.load.requests == 0 && self.slots.get(&state.id) == Some(&slot) {
                self.slots.remove(&state.id);
                self.free.push(slot);
                // The clock runs on, so the index's entries for the last tenant stay dead.
                let mut cache = state.cache;
                cache.clear();
                cache.epoch = 0;
                cache.capacity = DEFAULT_CAPACITY_TOKENS;
                *state = ReplicaState { cache, ..ReplicaState::default() };
            }
        }
    }
}
