//! What each update does to the state.

use hashbrown::HashMap;

use super::index::Key;
use super::ledger::Line;
use super::update::{Ended, Placed, Update};
use crate::Millis;
use crate::change::{Change, Charge, Ticket};
use crate::outcome::Outcome;
use crate::router::Router;

/// More than any router sends, so that a corrupt update cannot flood the index.
const MAX_MARKS: usize = u128::BITS as usize;

impl Router {
    /// As [`Router::update`].
    pub fn apply(&mut self, change: &Change, now: Millis) {
        self.update(&change.clone().into(), now);
    }

    /// Applies an update that another router made. Each writer's updates must come in order, but any
    /// may be lost or repeated.
    pub fn update(&mut self, update: &Update, now: Millis) {
        // Nothing would ever release a charge in our name that we did not make.
        if !matches!(update, Update::Placed(placed) if placed.ticket.writer == self.writer()) {
            self.absorb(update, now);
        }
    }

    pub(super) fn absorb(&mut self, update: &Update, now: Millis) {
        self.queue.look_again();
        match update {
            Update::Placed(placed) => self.place(placed, now),
            Update::Prefilled { ticket, seen } => self.finish_prefill(*ticket, *seen, now),
            Update::Ended(ended) => self.end(ended, now),
            Update::Pinned { key, replica } => {
                if let Some(slot) = self.replicas.admit(*replica, now) {
                    self.index.remember(Key::pin(*key), slot, 0, &self.replicas);
                }
            }
            // Our own word could only undo what we have done since.
            Update::Heartbeat { writer, .. } | Update::Waiting { writer, .. }
                if *writer == self.writer() => {}
            Update::Heartbeat { writer, charges } => self.reconcile(*writer, charges, now),
            Update::Waiting { writer, lanes } => self.other_queues.set(*writer, lanes, now),
        }
    }

    fn place(&mut self, placed: &Placed, now: Millis) {
        if self.ledger.get(placed.ticket).is_some() {
            return;
        }
        let Some(slot) = self.replicas.admit(placed.charge.replica, now) else { return };
        let tokens = f64::from(placed.charge.prompt_tokens);
        if tokens > 0.0 {
            let typical = self.typical_tokens.get_or_insert(tokens);
            *typical += (tokens - *typical) / 32.0;
        }
        if let Some(state) = self.replicas.get_mut(slot) {
            state.recent_tokens += f64::from(placed.charge.pending_tokens);
        }
        self.charge(placed, now);
    }

    fn charge(&mut self, placed: &Placed, now: Millis) {
        let Placed { ticket, charge, streamed, footprint, .. } = *placed;
        let Some(slot) = self.replicas.admit(charge.replica, now) else { return };
        let marks = placed.marks.get(..MAX_MARKS).unwrap_or(&placed.marks);
        let has_room = self.ledger.has_room_for(ticket.writer);
        let added = self.index.place(marks, slot, has_room, &self.replicas);
        if !has_room {
            return;
        }
        self.residents.arrive(&footprint, charge.prompt_tokens, slot, &mut self.replicas);
        let tenant = self.tenants.key(placed.tenant);
        let account = self.tenants.account(tenant);
        account.requests += 1;
        account.service += f64::from(charge.pending_tokens);

        let is_capped = self.fleet().settings.max_requests_per_replica.is_some();
        let Some(state) = self.replicas.get_mut(slot) else { return };
        state.load.requests += 1;
        state.load.resident_tokens += u64::from(charge.prompt_tokens);
        state.load.pending_tokens += u64::from(charge.pending_tokens);
        state.note_peak();
        state.backlog.add(charge.pending_tokens, streamed, now);
        state.standing.placed(ticket, now);
        if is_capped {
            state.placed_lately.push(now);
        }
        let line = Line {
            slot,
            charge,
            placed_at: now,
            marks: marks.into(),
            added,
            withdrawals: state.withdrawals,
            streamed,
            has_first_token: false,
            owed: placed.is_due.then(|| state.progress.owe(state.load.pending_tokens)),
            tenant,
            footprint,
        };
        self.ledger.insert(ticket, line);
    }

    fn finish_prefill(&mut self, ticket: Ticket, seen: bool, now: Millis) {
        let Some(line) = self.ledger.get_mut(ticket) else { return };
        let Some(state) = self.replicas.get_mut(line.slot) else { return };
        // Only now have the tokens entered the cache: a prompt that is refused evicts nothing.
        let pending = std::mem::take(&mut line.charge.pending_tokens);
        state.load.pending_tokens = state.load.pending_tokens.saturating_sub(pending.into());
        state.cache.write(pending.into());
        if line.has_first_token || !(seen || line.streamed) {
            return;
        }
        line.has_first_token = true;
        if line.streamed {
            state.backlog.remove_stream(pending, now);
        }
        if let Some(round) = line.owed.take() {
            state.progress.settle(round);
        }
        if seen {
            line.added = 0;
            state.progress.answered(state.load.pending_tokens);
            state.standing.answered(ticket);
        }
        // A request that ended badly meanwhile may have taken marks that this one shares.
        if line.withdrawals != state.withdrawals {
            for mark in &line.marks {
                self.index.remember(Key::mark(*mark), line.slot, pending, &self.replicas);
            }
        }
    }

    /// Takes a line, which has left the ledger, out of every total.
    pub(crate) fn release(&mut self, line: &Line, output_tokens: Option<u32>, now: Millis) {
        let own_tokens = line.charge.prompt_tokens.saturating_sub(line.footprint.shared_tokens);
        let served = self.replicas.get(line.slot).filter(|_| output_tokens.is_some());
        self.index.unshare(&line.marks, served.map(|state| (line.slot, &state.cache)), own_tokens);
        self.residents.leave(&line.footprint, line.slot, output_tokens, &mut self.replicas, now);
        let account = self.tenants.account(line.tenant);
        account.requests = account.requests.saturating_sub(1);
        account.service += f64::from(output_tokens.unwrap_or(0));

        let Some(state) = self.replicas.get_mut(line.slot) else { return };
        let (load, charge) = (&mut state.load, line.charge);
        load.requests = load.requests.saturating_sub(1);
        load.resident_tokens = load.resident_tokens.saturating_sub(charge.prompt_tokens.into());
        load.pending_tokens = load.pending_tokens.saturating_sub(charge.pending_tokens.into());
        if !line.streamed {
            state.backlog.remove_silent(now);
        } else if !line.has_first_token {
            state.backlog.remove_stream(charge.pending_tokens, now);
        }
        if let Some(round) = line.owed {
            state.progress.settle(round);
        }
        if let Some(at) = state.placed_lately.iter().position(|at| *at == line.placed_at) {
            state.placed_lately.swap_remove(at);
        }
    }

    fn end(&mut self, ended: &Ended, now: Millis) {
        let Ended { ticket, outcome, output_tokens, extra_tokens, .. } = *ended;
        let is_served = outcome == Outcome::Served;
        if is_served {
            self.finish_prefill(ticket, true, now);
        }
        let Some(line) = self.ledger.remove(ticket) else { return };
        if let Some(state) = self.replicas.get_mut(line.slot) {
            state.cache.write(i64::from(output_tokens) + i64::from(extra_tokens));
        }
        self.release(&line, is_served.then_some(output_tokens), now);
        self.replicas.judge(line.slot, ended, now);

        let Some(state) = self.replicas.get_mut(line.slot) else { return };
        if matches!(outcome, Outcome::Rejected | Outcome::Abandoned | Outcome::Bypassed) {
            // It displaced nothing. A replica that turned it down keeps the charge, or it would look idle.
            let refund = f64::from(line.charge.pending_tokens);
            state.recent_tokens = (state.recent_tokens - refund).max(0.0);
        }
        let forgotten = match outcome {
            Outcome::Served => 0,
            // Otherwise affinity would bring each retry back.
            Outcome::Failed | Outcome::Stalled => u128::MAX,
            _ => line.added,
        };
        if forgotten != 0 {
            state.withdrawals = state.withdrawals.wrapping_add(1);
            for (at, mark) in line.marks.iter().enumerate() {
                if forgotten >> at & 1 == 1 {
                    self.index.forget(Key::mark(*mark), line.slot);
                }
            }
        }
    }

    /// Makes a writer's charges exactly `charges`.
    fn reconcile(&mut self, writer: u64, charges: &[(u64, Charge)], now: Millis) {
        self.ledger.heard_from(writer, now);
        let listed: HashMap<u64, Charge> = charges.iter().copied().collect();
        for (serial, known) in self.ledger.charges_of(writer) {
            let ticket = Ticket { writer, serial };
            match listed.get(&serial) {
                Some(charge) if charge.pending_tokens == 0 && known.pending_tokens > 0 => {
                    self.finish_prefill(ticket, false, now);
                }
                Some(_) => {}
                None => {
                    if let Some(line) = self.ledger.remove(ticket) {
                        self.release(&line, None, now);
                    }
                }
            }
        }
        for &(serial, charge) in charges {
            let ticket = Ticket { writer, serial };
            if self.ledger.get(ticket).is_none() {
                self.charge(&Placed { ticket, charge, ..Placed::default() }, now);
            }
        }
    }
}
