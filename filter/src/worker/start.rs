//! How a new VM takes over what the others know, without stalling the streams on its thread.

use prost::Message;
use warmroute_core::{Millis, elapsed};

use super::Worker;
use super::intake::{Intake, STEP_BYTES};
use crate::shared::ring::{Entry, EntryKind};

/// A new VM that is still behind in the ring after this long reads the rest at once.
const LONGEST_REPLAY: Millis = 1_000;

/// How much of what the other VMs know this one has. Only a VM that has it all picks, since a short
/// wait costs a request less than a cold replica does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// Unused so far. Envoy configures a trial VM and throws it away.
    New,
    Replaying {
        since: Millis,
    },
    Restoring,
    Picking,
    /// Replaced, and without its index.
    Finishing,
}

impl Worker {
    /// Begins to take over what the other VMs know, unless it has that already.
    pub(crate) fn start(&mut self, now: Millis) {
        match self.stage {
            Stage::New => {
                // The replay needs the epochs, and a request that arrives meanwhile needs the pools.
                self.load_observations();
                self.load_fleet();
                self.stage = Stage::Replaying { since: now };
            }
            Stage::Finishing => {
                self.router.keep_index(true);
                self.intake.want_checkpoints();
                self.stage = Stage::Restoring;
            }
            _ => return,
        }
        self.take_a_step(now);
    }

    pub(crate) fn is_picking(&self) -> bool {
        self.stage == Stage::Picking
    }

    pub(crate) fn is_starting(&self) -> bool {
        matches!(self.stage, Stage::Replaying { .. } | Stage::Restoring)
    }

    /// Frees the index, and keeps none until the next [`Worker::start`].
    pub(crate) fn give_back_index(&mut self) {
        self.router.keep_index(false);
        (self.stage, self.intake) = (Stage::Finishing, Intake::default());
    }

    pub(super) fn take_a_step(&mut self, now: Millis) {
        self.intake.next_step();
        if let Stage::Replaying { since } = self.stage {
            let is_late = elapsed(since, now) > LONGEST_REPLAY;
            if self.read_ring(if is_late { usize::MAX } else { STEP_BYTES }).more_entries {
                return;
            }
            self.load_fleet();
            // Again, now that there is a ledger to compare them with.
            self.load_observations();
            self.cursor.overtaken = false;
            self.tick_router(now);
            self.intake.want_checkpoints();
            self.stage = Stage::Restoring;
        }
        if self.intake.restore(&*self.host, &mut self.router, now) && self.is_starting() {
            self.stage = Stage::Picking;
        }
        self.import_from_agent(now);
    }

    pub(super) fn import_from_agent(&mut self, now: Millis) {
        while let Some(shard) = self.intake.next_from_agent() {
            let payload = &shard.encode_to_vec();
            // After a swap the agent's index is our own, and need not fill the ring.
            if self.router.import_shard(&shard.into(), now) {
                Entry { kind: EntryKind::Index, at: now, payload }.write(&mut self.entries);
                self.append_entries();
            }
        }
    }
}
