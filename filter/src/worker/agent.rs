//! What the agent says. One VM hears it, and the others read it from shared data.

use warmroute_core::fleet::ReplicaId;
use warmroute_core::observation::Signals;
use warmroute_core::request::id_hash;
use warmroute_core::{Millis, elapsed};
use warmroute_wire::{decode_update, v1};

use super::{Worker, frees_room};
use crate::host::Cas;
use crate::shared::ring::{Entry, EntryKind};
use crate::shared::snapshot::{self, Snapshot};

/// How often the lease holder checks that the shared copy of the fleet is its own.
const FLEET_CHECK: Millis = 2_000;

pub(super) struct PublishedFleet {
    encoded: Vec<u8>,
    checked_at: Millis,
}

impl Worker {
    /// Applies a message from the agent, and passes it to the other VMs.
    pub(crate) fn adopt(&mut self, message: v1::AgentMessage, now: Millis) {
        // The report is compared with the ledger, which must be current.
        self.catch_up();
        if let Some(fleet) = message.fleet {
            let fleet = Snapshot { received_at: now, config: self.config.tag, message: fleet };
            self.publish_fleet(fleet.encode(), now);
            self.fleet_is_inherited = false;
            self.router.set_fleet(fleet.message.into(), now);
        }
        for payload in &message.changes {
            if let Some(update) = decode_update(payload) {
                self.router.update(&update, now);
                self.has_freed_room |= frees_room(&update);
                Entry { kind: EntryKind::Remote, at: now, payload }.write(&mut self.entries);
            }
        }
        if let Some(observations) = message.observations {
            for &v1::Signals { replica, epoch, .. } in &observations.signals {
                if epoch > self.router.epoch(ReplicaId(replica)) {
                    let words = [replica, epoch].map(u64::to_le_bytes);
                    let payload = words.as_flattened();
                    Entry { kind: EntryKind::Epoch, at: now, payload }.write(&mut self.entries);
                }
            }
            self.repair_fleet(now);
            let observations =
                Snapshot { received_at: now, config: self.config.tag, message: observations };
            if self.host.set_shared(snapshot::OBSERVATIONS, &observations.encode(), Cas::ANY) {
                let payload = &self.fleet_version.to_le_bytes();
                Entry { kind: EntryKind::Observations, at: now, payload }.write(&mut self.entries);
            }
            self.observe(observations);
            self.append_entries();
            self.stats.observations.add(1);
        }
        self.append_entries();
        self.intake.add_from_agent(message.index);
        self.import_from_agent(now);
    }

    fn publish_fleet(&mut self, encoded: Vec<u8>, now: Millis) {
        self.fleet_version = id_hash(&encoded);
        if self.host.set_shared(snapshot::FLEET, &encoded, Cas::ANY) {
            Entry { kind: EntryKind::Fleet, at: now, payload: &[] }.write(&mut self.entries);
        }
        self.published_fleet = Some(PublishedFleet { encoded, checked_at: now });
    }

    /// Writes the fleet again if that failed, or if something has written over it.
    fn repair_fleet(&mut self, now: Millis) {
        let Some(ours) = &mut self.published_fleet else { return };
        if elapsed(ours.checked_at, now) < FLEET_CHECK {
            return;
        }
        ours.checked_at = now;
        if self.host.shared(snapshot::FLEET).is_some_and(|shared| shared.value != ours.encoded) {
            let encoded = std::mem::take(&mut ours.encoded);
            self.publish_fleet(encoded, now);
        }
    }

    /// The agent's last fleet, unless the agent has gone without seeing this configuration, whose
    /// own fleet is then the more recent.
    pub(super) fn load_fleet(&mut self) {
        let Some(shared) = self.host.shared(snapshot::FLEET) else { return };
        self.fleet_version = id_hash(&shared.value);
        let Some(fleet) = Snapshot::<v1::Fleet>::decode(&shared.value) else { return };
        let now = self.host.now();
        let inherited = fleet.config != self.config.tag && !self.config.fleet.pools.is_empty();
        let outdated = inherited && self.agent_is_gone(now);
        self.fleet_is_inherited = inherited && !outdated;
        let fleet = if outdated { self.config.fleet.clone() } else { fleet.message.into() };
        self.router.set_fleet(fleet, now);
    }

    pub(super) fn agent_is_gone(&self, now: Millis) -> bool {
        self.heard_at.is_none_or(|at| elapsed(at, now) > self.router.fleet().settings.ttl_ms)
    }

    pub(super) fn load_observations(&mut self) {
        let shared = self.host.shared(snapshot::OBSERVATIONS);
        if let Some(last) = shared.and_then(|shared| Snapshot::decode(&shared.value)) {
            self.observe(last);
        }
    }

    fn observe(&mut self, observations: Snapshot<v1::Observations>) {
        let Snapshot { received_at, mut message, .. } = observations;
        let estimates = message.estimates.take().unwrap_or_default();
        self.heard_at = Some(received_at);
        self.router.observe(&Vec::<Signals>::from(message), received_at);
        self.router.set_estimates(&estimates.into(), received_at);
    }
}
