//! One copy of the routing state. Routers that apply the same updates reach the same picks.

use hashbrown::HashMap;

use super::index::Index;
pub use super::index::SHARDS;
use super::ledger::Ledger;
use super::pools::Pools;
pub use super::replicas::Load;
use super::replicas::Replicas;
use super::residents::Residents;
use super::tenants::Tenants;
use super::update::Update;
use crate::change::{Change, IndexShard, Ticket};
use crate::estimates::PoolEstimate;
use crate::exchange::{HeldTotal, RetryBudget};
use crate::fleet::{Fleet, ReplicaId};
use crate::learning::Learner;
use crate::observation::Signals;
use crate::outcome::Fault;
use crate::queue::{OtherQueues, Queue};
use crate::{Millis, elapsed};

const HEARTBEAT_MS: Millis = 1_000;
const FADE_EVERY_MS: Millis = 100;
/// Tokens a millisecond, until a replica has been timed.
const ASSUMED_PREFILL_SPEED: f64 = 10.0;

/// A prefill whose end will not be seen.
#[derive(Clone, Copy, Debug)]
struct SilentPrefill {
    ticket: Ticket,
    since: Millis,
    expected_ms: Millis,
}

/// The fleet, its signals, the ledger and the prefix index.
#[derive(Debug, Default)]
pub struct Router {
    fleet: Fleet,
    pub(crate) pools: Pools,
    pub(crate) replicas: Replicas,
    pub(crate) ledger: Ledger,
    pub(crate) index: Index,
    pub(crate) residents: Residents,
    pub(crate) tenants: Tenants,
    pub(crate) other_queues: OtherQueues,
    /// The mean prompt, which stands in for requests that the ledger cannot see.
    pub(crate) typical_tokens: Option<f64>,
    /// By the hash of each pool's id.
    pub(crate) pool_estimates: HashMap<u64, PoolEstimate>,
    pub(crate) gateways: u32,
    /// When the agent was last heard.
    pub(crate) observed_at: Option<Millis>,
    faded_at: Millis,

    // The rest is this router's own.
    pub(crate) learner: Learner,
    pub(crate) queue: Queue,
    pub(crate) held: HeldTotal,
    pub(crate) retry_budget: RetryBudget,
    /// Updates made here that the host has yet to share.
    pub(crate) outbox: Vec<Update>,
    silent_prefills: Vec<SilentPrefill>,
    last_ticket: Ticket,
    heartbeat_at: Millis,
    /// The last serial that peers have been told has no charges left.
    settled_serial: u64,
}

impl Router {
    /// An empty router. `writer` must be random: it names this router's charges to every other.
    pub fn new(writer: u64) -> Self {
        Self { last_ticket: Ticket { writer, serial: 0 }, ..Self::default() }
    }

    /// The name of this router's charges.
    pub fn writer(&self) -> u64 {
        self.last_ticket.writer
    }

    /// The fleet in force.
    pub fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    /// Replaces the fleet. Load and affinity belong to addresses, so they carry over.
    #[cold]
    pub fn set_fleet(&mut self, fleet: Fleet, now: Millis) {
        self.pools = Pools::new(&fleet.pools, &mut self.replicas, now);
        self.fleet = fleet;
        let has_pool = |seed| self.pools.by_seed(seed).is_some();
        self.learner.keep_only(|id| self.replicas.find(id).is_some(), has_pool);
        self.pool_estimates.retain(|seed, _| has_pool(*seed));
        self.queue.look_afresh();
    }

    /// Takes in signals that were received at `now`.
    pub fn observe(&mut self, signals: &[Signals], now: Millis) {
        self.observed_at = Some(now);
        for signals in signals {
            if let Some(state) = self.replicas.admit_mut(signals.replica, now) {
                state.observe(signals, now);
            }
        }
        self.queue.look_afresh();
    }

    /// The newest epoch that a replica is known to have entered.
    pub fn epoch(&self, replica: ReplicaId) -> u64 {
        self.replicas.find(replica).map_or(0, |state| state.cache.epoch)
    }

    /// Marks the point, among the updates applied, at which a replica entered `epoch`. A router
    /// that replays old updates needs it to tell which of them the replica has since forgotten.
    pub fn enter_epoch(&mut self, replica: ReplicaId, epoch: u64, now: Millis) {
        if let Some(state) = self.replicas.admit_mut(replica, now) {
            state.restart(epoch.max(state.cache.epoch));
        }
    }

    /// As [`Router::advance`], with the changes to share added to `out`.
    pub fn tick(&mut self, now: Millis, out: &mut Vec<Change>) {
        self.sharing_into(out, |router| router.advance(now));
    }

    /// Lets time pass; call it about ten times a second.
    pub fn advance(&mut self, now: Millis) {
        let step = elapsed(self.faded_at, now);
        if step >= FADE_EVERY_MS {
            self.faded_at = now;
            self.replicas.tick(step, now);
            self.tenants.fade(step);
            let return_ms = self.pool_estimates.values().map(|pool| pool.return_ms).max();
            self.residents.expire(return_ms.unwrap_or(0), &mut self.replicas, now);
        }
        for line in self.ledger.expire(self.writer(), now) {
            self.release(&line, None, now);
        }
        self.other_queues.expire(now);
        self.note_cold_pools(now);
        self.drain_silent_prefills(now);

        let Ticket { writer, serial } = self.last_ticket;
        if elapsed(self.heartbeat_at, now) >= HEARTBEAT_MS && serial != self.settled_serial {
            self.heartbeat_at = now;
            let charges = self.ledger.charges_of(writer);
            if charges.is_empty() {
                self.settled_serial = serial;
            }
            self.outbox.push(Update::Heartbeat { writer, charges });
        }
    }

    fn drain_silent_prefills(&mut self, now: Millis) {
        for prefill in std::mem::take(&mut self.silent_prefills) {
            let SilentPrefill { ticket, since, expected_ms } = prefill;
            if self.ledger.get(ticket).is_none_or(|line| line.charge.pending_tokens == 0) {
                continue;
            }
            if elapsed(since, now) >= expected_ms {
                self.commit(Update::Prefilled { ticket, seen: false }, now);
            } else {
                self.silent_prefills.push(prefill);
            }
        }
    }

    pub(crate) fn next_ticket(&mut self) -> Ticket {
        self.last_ticket.serial += 1;
        self.last_ticket
    }

    /// Applies an update of our own and queues it for the others.
    pub(crate) fn commit(&mut self, update: Update, now: Millis) {
        self.apply_own(&update, now);
        self.outbox.push(update);
    }

    pub(crate) fn apply_own(&mut self, update: &Update, now: Millis) {
        self.absorb(update, now);
        // A reply that is not streamed shows no first token, so its pending tokens drain by the clock.
        if let Update::Placed(placed) = update
            && !placed.streamed
            && let Some(state) = self.replicas.find(placed.charge.replica)
        {
            let speed = state.estimate.prefill_speed.unwrap_or(ASSUMED_PREFILL_SPEED);
            let expected_ms = (state.load.pending_tokens as f64 / speed) as Millis;
            self.silent_prefills.push(SilentPrefill {
                ticket: placed.ticket,
                since: now,
                expected_ms,
            });
        }
    }

    /// Takes the updates made here since the last call, for the host to share in this order.
    pub fn updates(&mut self) -> impl Iterator<Item = Update> {
        self.outbox.drain(..)
    }

    pub(crate) fn sharing_into<T>(
        &mut self,
        out: &mut Vec<Change>,
        act: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let result = act(self);
        out.extend(self.updates().filter_map(Update::into_change));
        result
    }

    pub(crate) fn pool_estimate(&self, seed: u64) -> PoolEstimate {
        self.pool_estimates.get(&seed).copied().unwrap_or_default()
    }

    /// Whether the model that a request names can change what is done with it.
    pub fn model_matters(&self) -> bool {
        !self.pools.is_uniform
    }

    /// What the ledger holds against a replica, from every writer.
    pub fn load(&self, replica: ReplicaId) -> Load {
        self.replicas.find(replica).map(|state| state.load).unwrap_or_default()
    }

    /// Whether a replica is being left out because it keeps failing, or has stalled.
    pub fn is_ejected(&self, replica: ReplicaId, now: Millis) -> bool {
        self.replicas.find(replica).is_some_and(|state| state.standing.is_ejected(now))
    }

    /// What has been wrong with a replica since it last served.
    pub fn fault(&self, replica: ReplicaId, now: Millis) -> Option<Fault> {
        self.replicas.find(replica)?.standing.fault(now)
    }

    /// The charges in the ledger, from every writer.
    pub fn in_flight(&self) -> usize {
        self.ledger.len()
    }

    /// Empties the prefix index, and says whether to fill it again. A router that will pick no more
    /// needs none.
    pub fn keep_index(&mut self, keep: bool) {
        self.index = if keep { Index::default() } else { Index::none() };
    }

    /// The keys in the prefix index.
    pub fn index_len(&self) -> usize {
        self.index.len()
    }

    /// A number that changes whenever the shard does.
    pub fn shard_version(&self, shard: usize) -> u32 {
        self.index.version(shard)
    }

    /// One of the [`SHARDS`] parts of the index.
    pub fn export_shard(&self, shard: usize) -> IndexShard {
        self.index.export(shard, &self.replicas)
    }

    /// Merges a part of another router's index, and says whether any of it was news.
    pub fn import_shard(&mut self, shard: &IndexShard, now: Millis) -> bool {
        self.index.import(shard, &mut self.replicas, now)
    }
}
