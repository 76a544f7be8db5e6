//! The requests in flight. Each is a named charge, so a release counts once however often it is
//! told, and a charge belongs to a writer, so a crashed worker or gateway expires instead of
//! leaking.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use crate::change::{Charge, Ticket};
use crate::state::index::Index;
use crate::state::replicas::{Replicas, Slot};
use crate::{Millis, elapsed};

/// How long a writer's charges outlive its last word.
const WRITER_TTL: Millis = 5_000;
const MAX_CHARGES: usize = 65_536;
const MAX_WRITERS: usize = 4_096;

#[derive(Debug)]
pub(crate) struct Held {
    pub(crate) slot: Slot,
    pub(crate) charge: Charge,
    pub(crate) marks: Box<[u64]>,
}

#[derive(Debug, Default)]
struct Writer {
    heard_at: Millis,
    charges: HashMap<u64, Held>,
}

/// Keeps the count of charges and each replica's load in step with the charges themselves.
#[derive(Debug, Default)]
struct Totals {
    charges: usize,
}

impl Totals {
    fn add(&mut self, held: &Held, replicas: &mut Replicas) {
        self.charges += 1;
        if let Some(state) = replicas.get_mut(held.slot) {
            state.load.requests += 1;
            state.load.resident_tokens += u64::from(held.charge.prompt_tokens);
            state.load.pending_tokens += u64::from(held.charge.pending_tokens);
            state.note_peak();
        }
    }

    fn remove(&mut self, held: &Held, replicas: &mut Replicas, index: &mut Index) {
        self.charges = self.charges.saturating_sub(1);
        index.unshare(&held.marks);
        if let Some(state) = replicas.get_mut(held.slot) {
            let load = &mut state.load;
            load.pending_tokens =
                load.pending_tokens.saturating_sub(held.charge.pending_tokens.into());
            load.requests = load.requests.saturating_sub(1);
            load.resident_tokens =
                load.resident_tokens.saturating_sub(held.charge.prompt_tokens.into());
        }
    }
}

impl Held {
    /// Only now have the tokens entered the cache: a prompt that is refused evicts nothing.
    fn finish_prefill(&mut self, replicas: &mut Replicas) {
        let pending = std::mem::take(&mut self.charge.pending_tokens);
        if let Some(state) = replicas.get_mut(self.slot) {
            state.load.pending_tokens = state.load.pending_tokens.saturating_sub(pending.into());
            state.cache.written += u64::from(pending);
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    writers: HashMap<u64, Writer>,
    totals: Totals,
}

impl Ledger {
    pub(crate) fn len(&self) -> usize {
        self.totals.charges
    }

    pub(crate) fn get(&self, ticket: Ticket) -> Option<Charge> {
        Some(self.writers.get(&ticket.writer)?.charges.get(&ticket.serial)?.charge)
    }

    /// A writer's charges, by rising serial.
    pub(crate) fn charges_of(&self, writer: u64) -> Vec<(u64, Charge)> {
        let held = self.writers.get(&writer).into_iter().flat_map(|writer| &writer.charges);
        let mut charges: Vec<_> = held.map(|(serial, held)| (*serial, held.charge)).collect();
        charges.sort_unstable_by_key(|(serial, _)| *serial);
        charges
    }

    /// Adds a charge, unless it is there already or the ledger is full. Says whether it did.
    pub(crate) fn charge(
        &mut self,
        ticket: Ticket,
        charge: Charge,
        marks: &[u64],
        replicas: &mut Replicas,
        now: Millis,
    ) -> bool {
        let no_room_for_writer =
            self.writers.len() >= MAX_WRITERS && !self.writers.contains_key(&ticket.writer);
        if self.totals.charges >= MAX_CHARGES || no_room_for_writer {
            return false;
        }
        let Some(slot) = replicas.admit(charge.replica, now) else { return false };
        let writer = self.writers.entry(ticket.writer).or_default();
        writer.heard_at = now;
        let Entry::Vacant(vacant) = writer.charges.entry(ticket.serial) else { return false };
        self.totals.add(vacant.insert(Held { slot, charge, marks: marks.into() }), replicas);
        true
    }

    pub(crate) fn finish_prefill(&mut self, ticket: Ticket, replicas: &mut Replicas) {
        let writer = self.writers.get_mut(&ticket.writer);
        if let Some(held) = writer.and_then(|writer| writer.charges.get_mut(&ticket.serial)) {
            held.finish_prefill(replicas);
        }
    }

    pub(crate) fn release(
        &mut self,
        ticket: Ticket,
        replicas: &mut Replicas,
        index: &mut Index,
    ) -> Option<Held> {
        let held = self.writers.get_mut(&ticket.writer)?.charges.remove(&ticket.serial)?;
        self.totals.remove(&held, replicas, index);
        Some(held)
    }

    /// Makes a writer's charges exactly `charges`.
    pub(crate) fn reconcile(
        &mut self,
        writer: u64,
        charges: &[(u64, Charge)],
        replicas: &mut Replicas,
        index: &mut Index,
        now: Millis,
    ) {
        let mut missing: HashMap<u64, Charge> = charges.iter().copied().collect();
        if let Some(known) = self.writers.get_mut(&writer) {
            known.heard_at = now;
            known.charges.retain(|serial, held| {
                let Some(charge) = missing.remove(serial) else {
                    self.totals.remove(held, replicas, index);
                    return false;
                };
                if charge.pending_tokens == 0 {
                    held.finish_prefill(replicas);
                }
                true
            });
        }
        for (serial, charge) in charges.iter().filter(|(serial, _)| missing.contains_key(serial)) {
            self.charge(Ticket { writer, serial: *serial }, *charge, &[], replicas, now);
        }
    }

    /// Drops the writers that have gone silent, but never `own`.
    pub(crate) fn expire(
        &mut self,
        own: u64,
        replicas: &mut Replicas,
        index: &mut Index,
        now: Millis,
    ) {
        self.writers.retain(|id, writer| {
            let alive = *id == own || elapsed(writer.heard_at, now) <= WRITER_TTL;
            if !alive {
                for held in writer.charges.values() {
                    self.totals.remove(held, replicas, index);
                }
            }
            alive
        });
    }
}
