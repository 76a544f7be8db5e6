//! One plugin's router, kept in step with the other VMs'.

use std::rc::Rc;

use prost::Message;
use warmroute_core::exchange::{Dispatch, End, Exchange};
use warmroute_core::fleet::ReplicaId;
use warmroute_core::observation::Signals;
use warmroute_core::request::id_hash;
use warmroute_core::router::Router;
use warmroute_core::update::Update;
use warmroute_core::{Millis, elapsed};
use warmroute_wire::{append_change, decode_update, encode_record, encode_update, v1};

use crate::access_log;
use crate::config::Config;
use crate::host::{Cas, Host};
use crate::intake::{Intake, STEP_BYTES};
use crate::pause_check::PauseCheck;
use crate::shared::outbox::Records;
use crate::shared::ring::{Cursor, Entry, EntryKind};
use crate::shared::snapshot::{self, Snapshot};
use crate::shared::wake::Wake;
use crate::shared::{self, checkpoint, take_u64};
use crate::stats::Stats;

const ROUTER_TICK: Millis = 100;
const CATCH_UP_PASSES: usize = 3;
/// How often the lease holder checks that the shared copy of the fleet is its own.
const FLEET_CHECK: Millis = 2_000;
/// Each failed attempt means that another VM succeeded, so this many is rare even with 64 workers.
const APPEND_ATTEMPTS: usize = 32;
/// Changes beyond this are not relayed. The next heartbeat repairs the ledger.
const MAX_RELAY_BYTES: usize = 1 << 20;

/// A new VM that is still behind in the ring after this long reads the rest at once.
const LONGEST_REPLAY: Millis = 1_000;

/// How much of what the other VMs know this one has. Only a VM that has it all picks, since a short
/// wait costs a request less than a cold replica does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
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

/// What a read of the ring has found.
#[derive(Default)]
struct Found {
    new_fleet: bool,
    new_observations: bool,
    more_entries: bool,
}

struct PublishedFleet {
    encoded: Vec<u8>,
    checked_at: Millis,
}

pub(crate) struct Worker {
    pub(crate) host: Rc<dyn Host>,
    pub(crate) config: Config,
    pub(crate) router: Router,
    /// This Envoy's changes as a part of a gateway message, while this VM talks to the agent.
    pub(crate) relay: Option<Vec<u8>>,
    pub(crate) records: Records,
    pub(crate) stats: Stats,
    pub(crate) random: fastrand::Rng,
    pub(crate) pause_check: PauseCheck,
    pub(crate) wake: Wake,
    cursor: Cursor,
    /// Ring entries that have been applied here and are yet to be appended.
    entries: Vec<u8>,
    /// Whether any of them may let a waiting request go.
    has_freed_room: bool,
    stage: Stage,
    intake: Intake,
    /// Whether the fleet in use is one that the agent sent under another configuration.
    fleet_is_inherited: bool,
    /// The hash of the shared copy of the fleet that was last read or written here.
    fleet_version: u64,
    /// That copy as this VM wrote it, with when it was last checked.
    published_fleet: Option<PublishedFleet>,
    /// When the agent last sent observations.
    heard_at: Option<Millis>,
    ticked_at: Millis,
    /// The wall clock less the steady one.
    unix_offset: Millis,
}

impl Worker {
    pub(crate) fn new(host: Rc<dyn Host>, config: Config, seed: u64) -> Self {
        let (mut random, now) = (fastrand::Rng::with_seed(seed), host.now());
        shared::create_keys(&*host, random.u64(..));
        let mut router = Router::new(random.u64(..));
        router.set_fleet(config.fleet.clone(), now);
        Self {
            pause_check: PauseCheck::new(config.pauses),
            wake: Wake::default(),
            config,
            router,
            relay: None,
            records: Records::default(),
            stats: Stats::define(&host),
            random,
            cursor: Cursor::new(),
            entries: Vec::new(),
            has_freed_room: false,
            stage: Stage::New,
            intake: Intake::default(),
            fleet_is_inherited: false,
            fleet_version: 0,
            published_fleet: None,
            heard_at: None,
            ticked_at: 0,
            unix_offset: host.unix_ms().wrapping_sub(now),
            host,
        }
    }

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

    fn take_a_step(&mut self, now: Millis) {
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

    /// Applies what the other VMs have done since we last looked.
    pub(crate) fn catch_up(&mut self) {
        // Decoding a snapshot takes long enough for other workers to pick, so look again after it.
        for _ in 0..CATCH_UP_PASSES {
            let found = self.read_ring(usize::MAX);
            if found.new_fleet {
                self.load_fleet();
            }
            if found.new_observations {
                self.load_observations();
            } else if !found.new_fleet {
                return;
            }
        }
    }

    fn read_ring(&mut self, most_bytes: usize) -> Found {
        let Self { host, cursor, router, relay, ticked_at, fleet_version, wake, .. } = self;
        let mut found = Found::default();
        let more_entries = cursor.catch_up(&**host, most_bytes, |entry| match entry.kind {
            EntryKind::Local | EntryKind::Remote => {
                // Old entries must decay and expire as they would have at the time.
                if entry.at >= ticked_at.saturating_add(10 * ROUTER_TICK) {
                    *ticked_at = entry.at;
                    router.advance(entry.at);
                }
                if let Some(update) = decode_update(entry.payload) {
                    router.update(&update, entry.at);
                }
                if entry.kind == EntryKind::Local {
                    queue_for_agent(relay, entry.payload);
                }
            }
            EntryKind::Index => checkpoint::import(router, entry.payload, entry.at),
            EntryKind::Epoch => {
                let mut words = entry.payload;
                if let Some((replica, epoch)) = take_u64(&mut words).zip(take_u64(&mut words)) {
                    router.enter_epoch(ReplicaId(replica), epoch, entry.at);
                }
            }
            EntryKind::Sleeper => {
                if let Ok(queue) = entry.payload.try_into() {
                    wake.note_sleeper(u32::from_le_bytes(queue));
                }
            }
            EntryKind::Fleet => found.new_fleet = true,
            EntryKind::Observations => {
                found.new_observations = true;
                // The note of a new fleet can be lost, and the agent does not repeat itself.
                let version = take_u64(&mut { entry.payload });
                found.new_fleet |= version.is_some_and(|version| version != *fleet_version);
            }
        });
        Found { more_entries, ..found }
    }

    /// The agent's last fleet, unless the agent has gone without seeing this configuration, whose
    /// own fleet is then the more recent.
    fn load_fleet(&mut self) {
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

    fn agent_is_gone(&self, now: Millis) -> bool {
        self.heard_at.is_none_or(|at| elapsed(at, now) > self.router.fleet().settings.ttl_ms)
    }

    fn load_observations(&mut self) {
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

    /// The next request that can stop waiting, with its charge already known to the other VMs.
    /// Appending that to the ring is what takes its place: if another VM wrote first, we pick again.
    pub(crate) fn dispatch(&mut self, now: Millis) -> Option<Dispatch> {
        if !self.is_picking() {
            return None;
        }
        for attempts_left in (0..APPEND_ATTEMPTS).rev() {
            // Nothing slow may come between catching up and appending, or we would often lose.
            if self.router.waiting() > 0 {
                self.catch_up();
            }
            let Some(offer) = self.router.offer(now) else { break };
            self.take_updates(now);
            let (earlier, payloads) =
                (self.entries.len(), offer.updates().iter().map(encode_update));
            let payloads = Vec::from_iter(payloads);
            for payload in &payloads {
                Entry { kind: EntryKind::Local, at: now, payload }.write(&mut self.entries);
            }
            let is_ours = self.entries.is_empty() || self.cursor.append(&*self.host, &self.entries);
            if !is_ours && attempts_left > 0 {
                self.entries.truncate(earlier);
                continue;
            }
            self.stats.sharing_failures.add((!is_ours).into());
            self.entries.clear();
            payloads.iter().for_each(|payload| queue_for_agent(&mut self.relay, payload));
            return self.router.accept(offer, now);
        }
        if self.router.waiting() > 0
            && let Some(queue) = self.wake.fall_asleep(&*self.host)
        {
            let payload = &queue.to_le_bytes();
            Entry { kind: EntryKind::Sleeper, at: now, payload }.write(&mut self.entries);
        }
        self.share(now);
        None
    }

    /// Releases a request, and queues its record.
    pub(crate) fn end(&mut self, mut exchange: Exchange, end: End, now: Millis) {
        let was_picked = exchange.decision().is_some();
        let record = exchange.end(end, &mut self.router, now, now.wrapping_add(self.unix_offset));
        self.share(now);
        if let Some(record) = record {
            if self.config.filter_state {
                if !was_picked {
                    access_log::publish_decision(&*self.host, &record.decision);
                }
                access_log::publish_end(&*self.host, &record);
            }
            let dropped = self.records.push(&encode_record(record));
            self.stats.records_dropped.add(dropped);
        }
    }

    /// Passes our own updates to the other VMs.
    pub(crate) fn share(&mut self, now: Millis) {
        self.take_updates(now);
        self.append_entries();
    }

    fn take_updates(&mut self, at: Millis) {
        for update in self.router.updates() {
            let payload = &encode_update(&update);
            Entry { kind: EntryKind::Local, at, payload }.write(&mut self.entries);
            queue_for_agent(&mut self.relay, payload);
            self.has_freed_room |= frees_room(&update);
        }
    }

    fn append_entries(&mut self) {
        let mut attempts = 0;
        while !self.entries.is_empty() {
            if self.cursor.append(&*self.host, &self.entries) {
                self.entries.clear();
            } else if attempts == APPEND_ATTEMPTS {
                self.stats.sharing_failures.add(1);
                self.entries.clear();
            } else {
                attempts += 1;
                self.catch_up();
            }
        }
        if std::mem::take(&mut self.has_freed_room) {
            self.wake.wake_others(&*self.host);
        }
    }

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

    fn import_from_agent(&mut self, now: Millis) {
        while let Some(shard) = self.intake.next_from_agent() {
            let payload = &shard.encode_to_vec();
            // After a swap the agent's index is our own, and need not fill the ring.
            if self.router.import_shard(&shard.into(), now) {
                Entry { kind: EntryKind::Index, at: now, payload }.write(&mut self.entries);
                self.append_entries();
            }
        }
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

    /// Hands queued records and counts over.
    pub(crate) fn flush(&mut self) {
        self.records.post(&*self.host);
        self.stats.flush();
    }

    /// Keeps an idle VM current. Says whether a router tick was due.
    pub(crate) fn tick(&mut self, now: Millis) -> bool {
        if self.stage == Stage::New {
            self.start(now);
        }
        // Timers fire a little early as well as late.
        let due = elapsed(self.ticked_at, now) >= ROUTER_TICK * 9 / 10;
        if due || self.is_starting() {
            self.take_a_step(now);
        }
        if matches!(self.stage, Stage::Replaying { .. }) {
            return false;
        }
        self.catch_up();
        if std::mem::take(&mut self.cursor.overtaken) {
            self.stats.sharing_failures.add(1);
            self.load_observations();
            self.load_fleet();
            self.intake.want_checkpoints();
            self.intake.restore(&*self.host, &mut self.router, now);
        } else if self.fleet_is_inherited && self.agent_is_gone(now) {
            self.load_fleet();
        }
        if due {
            self.unix_offset = self.host.unix_ms().wrapping_sub(now);
            self.tick_router(now);
        }
        due
    }

    fn tick_router(&mut self, now: Millis) {
        self.ticked_at = now;
        self.router.advance(now);
        self.share(now);
    }
}

fn frees_room(update: &Update) -> bool {
    matches!(update, Update::Prefilled { .. } | Update::Ended(_))
}

fn queue_for_agent(relay: &mut Option<Vec<u8>>, change: &[u8]) {
    if let Some(message) = relay.as_mut().filter(|message| message.len() < MAX_RELAY_BYTES) {
        append_change(message, change);
    }
}
