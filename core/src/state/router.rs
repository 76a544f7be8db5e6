//! One copy of the routing state. Routers that apply the same changes reach the same picks.

use hashbrown::HashMap;

use crate::change::{Change, Charge, IndexShard, Outcome, Ticket};
use crate::exchange::HeldTotal;
use crate::exchange::waiting::Waiting;
use crate::fleet::{Fleet, ReplicaId};
use crate::observation::Signals;
use crate::routing::overlap::TokenScale;
pub use crate::state::index::SHARDS;
use crate::state::index::{Index, Key};
use crate::state::ledger::Ledger;
use crate::state::pools::Pools;
pub use crate::state::replicas::Load;
use crate::state::replicas::Replicas;
use crate::{Millis, elapsed};

const HEARTBEAT_MS: Millis = 1_000;
/// More than any router sends, so that a corrupt change cannot flood the index.
const MAX_MARKS_PER_CHANGE: usize = 128;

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
#[derive(Debug)]
pub struct Router {
    fleet: Fleet,
    pub(crate) pools: Pools,
    pub(crate) replicas: Replicas,
    pub(crate) ledger: Ledger,
    pub(crate) index: Index,
    /// By pool seed.
    pub(crate) scales: HashMap<u64, TokenScale>,
    /// The mean prompt, which stands in for requests that the ledger cannot see.
    pub(crate) typical_tokens: Option<f64>,
    draining: Vec<SilentPrefill>,
    /// This router's own requests that have yet to be sent.
    pub(crate) waiting: Waiting,
    pub(crate) held: HeldTotal,
    /// Changes made here that the host has yet to share.
    pub(crate) outbox: Vec<Change>,
    last_ticket: Ticket,
    heartbeat_at: Millis,
    /// The last serial that peers have been told has no charges left.
    settled_serial: u64,
}

impl Router {
    /// An empty router. `writer` must be random: it names this router's charges to every other.
    pub fn new(writer: u64) -> Self {
        Self {
            fleet: Fleet::default(),
            pools: Pools::default(),
            replicas: Replicas::default(),
            ledger: Ledger::default(),
            index: Index::default(),
            scales: HashMap::new(),
            typical_tokens: None,
            draining: Vec::new(),
            waiting: Waiting::default(),
            held: HeldTotal::default(),
            outbox: Vec::new(),
            last_ticket: Ticket { writer, serial: 0 },
            heartbeat_at: 0,
            settled_serial: 0,
        }
    }

    /// The fleet in force.
    pub fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    /// Replaces the fleet. Load and affinity belong to addresses, so they carry over.
    pub fn set_fleet(&mut self, fleet: Fleet, now: Millis) {
        self.pools = Pools::new(&fleet.pools, &mut self.replicas, now);
        let seeds = fleet.pools.iter().map(|pool| crate::request::id_hash(pool.id.as_bytes()));
        self.scales =
            seeds.map(|seed| (seed, self.scales.remove(&seed).unwrap_or_default())).collect();
        self.fleet = fleet;
    }

    /// Takes in signals that were received at `now`.
    pub fn observe(&mut self, signals: &[Signals], now: Millis) {
        for signals in signals {
            if let Some(state) = self.replicas.admit_mut(signals.replica, now) {
                state.observe(signals, now);
            }
        }
    }

    /// The newest epoch that a replica is known to have entered.
    pub fn epoch(&self, replica: ReplicaId) -> u64 {
        self.replicas.find(replica).map_or(0, |state| state.cache.epoch)
    }

    /// Marks the point, among the changes applied, at which a replica entered `epoch`. A router
    /// that replays old changes needs it to tell which of them the replica has since forgotten.
    pub fn enter_epoch(&mut self, replica: ReplicaId, epoch: u64, now: Millis) {
        if let Some(state) = self.replicas.admit_mut(replica, now) {
            state.restart(epoch.max(state.cache.epoch));
        }
    }

    /// Applies a change that another router made. Each writer's changes must come in order, but any
    /// may be lost or repeated.
    pub fn apply(&mut self, change: &Change, now: Millis) {
        match change {
            Change::Placed { ticket, charge, marks } => {
                let marks = marks.get(..MAX_MARKS_PER_CHANGE).unwrap_or(marks);
                if self.ledger.get(*ticket).is_none() {
                    let charged =
                        self.ledger.charge(*ticket, *charge, marks, &mut self.replicas, now);
                    self.remember(charge, marks, charged, now);
                }
            }
            Change::Prefilled(ticket) => self.ledger.finish_prefill(*ticket, &mut self.replicas),
            Change::Released(ticket, outcome) => self.release(*ticket, *outcome, now),
            Change::Pinned { key, replica } => {
                if let Some(slot) = self.replicas.admit(*replica, now) {
                    self.index.remember(Key::pin(*key), slot, 0, &self.replicas);
                }
            }
            // Our own heartbeat could only undo what we have done since.
            Change::Heartbeat { writer, .. } if *writer == self.last_ticket.writer => {}
            Change::Heartbeat { writer, charges } => {
                self.ledger.reconcile(*writer, charges, &mut self.replicas, &mut self.index, now);
            }
        }
    }

    fn remember(&mut self, charge: &Charge, marks: &[u64], charged: bool, now: Millis) {
        let tokens = f64::from(charge.prompt_tokens);
        let typical = self.typical_tokens.get_or_insert(tokens);
        *typical += (tokens - *typical) / 32.0;

        let Some(slot) = self.replicas.admit(charge.replica, now) else { return };
        if let Some(state) = self.replicas.get_mut(slot) {
            state.recent_tokens += f64::from(charge.pending_tokens);
        }
        self.index.place(marks, slot, charged, &self.replicas);
    }

    fn release(&mut self, ticket: Ticket, outcome: Outcome, now: Millis) {
        if outcome == Outcome::Served {
            self.ledger.finish_prefill(ticket, &mut self.replicas);
        }
        let Some(held) = self.ledger.release(ticket, &mut self.replicas, &mut self.index) else {
            return;
        };
        let Some(state) = self.replicas.get_mut(held.slot) else { return };
        state.record(outcome, now);
        match outcome {
            Outcome::Served => {}
            // A prompt that was refused or abandoned before its first token displaced nothing.
            Outcome::Neutral => {
                state.recent_tokens =
                    (state.recent_tokens - f64::from(held.charge.pending_tokens)).max(0.0);
            }
            // Otherwise affinity would bring each retry back, until one bad prompt ejected it.
            Outcome::Failed => {
                held.marks.iter().for_each(|mark| self.index.forget(Key::mark(*mark), held.slot))
            }
        }
    }

    /// As [`Router::advance`], with the changes to share added to `out`.
    pub fn tick(&mut self, now: Millis, out: &mut Vec<Change>) {
        self.sharing_into(out, |router| router.advance(now));
    }

    /// Lets time pass; call it about ten times a second.
    pub fn advance(&mut self, now: Millis) {
        self.replicas.tick(now);
        self.ledger.expire(self.last_ticket.writer, &mut self.replicas, &mut self.index, now);

        for prefill in std::mem::take(&mut self.draining) {
            if self.ledger.get(prefill.ticket).is_none_or(|charge| charge.pending_tokens == 0) {
                continue;
            }
            if elapsed(prefill.since, now) >= prefill.expected_ms {
                self.commit(Change::Prefilled(prefill.ticket), now);
            } else {
                self.draining.push(prefill);
            }
        }

        let Ticket { writer, serial } = self.last_ticket;
        if elapsed(self.heartbeat_at, now) >= HEARTBEAT_MS && serial != self.settled_serial {
            self.heartbeat_at = now;
            let charges = self.ledger.charges_of(writer);
            if charges.is_empty() {
                self.settled_serial = serial;
            }
            self.outbox.push(Change::Heartbeat { writer, charges });
        }
    }

    pub(crate) fn next_ticket(&mut self) -> Ticket {
        self.last_ticket.serial += 1;
        self.last_ticket
    }

    /// Applies a change of our own and queues it for the others.
    pub(crate) fn commit(&mut self, change: Change, now: Millis) {
        self.apply(&change, now);
        self.outbox.push(change);
    }

    /// Takes the changes made here since the last call, for the host to share in this order.
    pub fn updates(&mut self) -> impl Iterator<Item = Change> {
        self.outbox.drain(..)
    }

    pub(crate) fn sharing_into<T>(
        &mut self,
        out: &mut Vec<Change>,
        act: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let result = act(self);
        out.extend(self.updates());
        result
    }

    /// Ends a charge's prefill once its replica should have worked through its backlog.
    pub(crate) fn drain_by_clock(&mut self, ticket: Ticket, replica: ReplicaId, since: Millis) {
        if let Some(state) = self.replicas.find(replica) {
            let speed = state.prefill_speed.unwrap_or(ASSUMED_PREFILL_SPEED);
            let expected_ms = (state.load.pending_tokens as f64 / speed) as Millis;
            self.draining.push(SilentPrefill { ticket, since, expected_ms });
        }
    }

    /// Whether the model that a request names can change which replicas may serve it.
    pub fn model_matters(&self) -> bool {
        !self.pools.is_uniform
    }

    /// What the ledger holds against a replica, from every writer.
    pub fn load(&self, replica: ReplicaId) -> Load {
        self.replicas.find(replica).map(|state| state.load).unwrap_or_default()
    }

    /// Whether a replica is being avoided for its recent failures.
    pub fn is_ejected(&self, replica: ReplicaId, now: Millis) -> bool {
        self.replicas.find(replica).is_some_and(|state| state.is_ejected(now))
    }

    /// The charges in the ledger, from every writer.
    pub fn in_flight(&self) -> usize {
        self.ledger.len()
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
