//! One root context's router, kept in step with the other VMs'.

use prost::Message;
use warmroute_core::change::Change;
use warmroute_core::decision::DecisionRecord;
use warmroute_core::fleet::ReplicaId;
use warmroute_core::observation::Signals;
use warmroute_core::router::Router;
use warmroute_core::{Millis, elapsed};
use warmroute_wire::{append_change, decode_change, encode_change, encode_record, v1};

use crate::config::Config;
use crate::host;
use crate::shared::outbox::Batch;
use crate::shared::ring::{Cursor, Entry, Kind};
use crate::shared::snapshot::{self, Snapshot};
use crate::shared::{self, checkpoint, take_u64};
use crate::stats::Stats;

const ROUTER_TICK: Millis = 100;
const CATCH_UP_PASSES: usize = 3;
/// Each failed attempt means that another VM succeeded, so this many is rare even with 64 workers.
const APPEND_ATTEMPTS: usize = 32;
/// Changes beyond this are not relayed. The next heartbeat repairs the ledger.
const MAX_RELAY_BYTES: usize = 1 << 20;

pub(crate) struct Worker {
    pub(crate) config: Config,
    pub(crate) router: Router,
    /// Changes that the router has made and [`Worker::share`] has yet to pass on.
    pub(crate) changes: Vec<Change>,
    /// This Envoy's changes as a part of a gateway message, while this VM talks to the agent.
    pub(crate) relay: Option<Vec<u8>>,
    pub(crate) records: Batch,
    pub(crate) stats: Stats,
    pub(crate) random: fastrand::Rng,
    /// Bytes of request bodies that are being held.
    pub(crate) held_bytes: usize,
    cursor: Cursor,
    entries: Vec<u8>,
    started: bool,
    /// Whether the fleet in use is one that the agent sent under another configuration.
    fleet_is_inherited: bool,
    /// When the agent last sent observations.
    heard_at: Option<Millis>,
    ticked_at: Millis,
    /// The wall clock less the steady one.
    unix_offset: Millis,
}

impl Worker {
    pub(crate) fn new(config: Config, seed: u64, now: Millis) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        shared::create_keys(random.u64(..));
        let mut router = Router::new(random.u64(..));
        router.set_fleet(config.fleet.clone(), now);
        Self {
            config,
            router,
            changes: Vec::new(),
            relay: None,
            records: Batch::default(),
            stats: Stats::define(),
            random,
            held_bytes: 0,
            cursor: Cursor::new(),
            entries: Vec::new(),
            started: false,
            fleet_is_inherited: false,
            heard_at: None,
            ticked_at: 0,
            unix_offset: host::unix_ms().wrapping_sub(now),
        }
    }

    /// Takes over what earlier VMs knew. It waits for first use, because Envoy configures a trial VM
    /// and throws it away.
    pub(crate) fn start(&mut self) {
        if std::mem::replace(&mut self.started, true) {
            return;
        }
        let now = host::now();
        // Once for the epochs, which the replay needs, and again to be compared with the ledger.
        self.load_observations();
        self.read_ring();
        self.load_fleet();
        self.load_observations();
        self.cursor.overtaken = false;
        checkpoint::restore(&mut self.router, now);
        self.tick_router(now);
    }

    /// Applies what the other VMs have done since we last looked.
    pub(crate) fn catch_up(&mut self) {
        // Decoding a snapshot takes long enough for other workers to pick, so look again after it.
        for _ in 0..CATCH_UP_PASSES {
            let (new_fleet, new_observations) = self.read_ring();
            if new_fleet {
                self.load_fleet();
            }
            if new_observations {
                self.load_observations();
            } else if !new_fleet {
                return;
            }
        }
    }

    /// Says whether the fleet and the observations were replaced.
    fn read_ring(&mut self) -> (bool, bool) {
        let Self { cursor, router, relay, changes, ticked_at, .. } = self;
        let (mut new_fleet, mut new_observations) = (false, false);
        cursor.catch_up(|entry| match entry.kind {
            Kind::Local | Kind::Remote => {
                // Old entries must decay and expire as they would have at the time.
                if entry.at >= ticked_at.saturating_add(10 * ROUTER_TICK) {
                    *ticked_at = entry.at;
                    router.tick(entry.at, changes);
                }
                if let Some(change) = decode_change(entry.payload) {
                    router.apply(&change, entry.at);
                }
                if entry.kind == Kind::Local {
                    queue_for_agent(relay, entry.payload);
                }
            }
            Kind::Index => checkpoint::import(router, entry.payload, entry.at),
            Kind::Epoch => {
                let mut words = entry.payload;
                if let Some((replica, epoch)) = take_u64(&mut words).zip(take_u64(&mut words)) {
                    router.enter_epoch(ReplicaId(replica), epoch, entry.at);
                }
            }
            Kind::Fleet => new_fleet = true,
            Kind::Observations => new_observations = true,
        });
        (new_fleet, new_observations)
    }

    /// The agent's last fleet, unless the agent has gone without seeing this configuration, whose
    /// own fleet is then the more recent.
    fn load_fleet(&mut self) {
        let Some(fleet) = Snapshot::<v1::Fleet>::load(snapshot::FLEET) else { return };
        let now = host::now();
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
        if let Some(last) = Snapshot::<v1::Observations>::load(snapshot::OBSERVATIONS) {
            self.heard_at = Some(last.received_at);
            self.router.observe(&Vec::<Signals>::from(last.message), last.received_at);
        }
    }

    /// Passes our own changes to the other VMs.
    pub(crate) fn share(&mut self, now: Millis) {
        for change in self.changes.drain(..) {
            let payload = &encode_change(&change);
            Entry { kind: Kind::Local, at: now, payload }.write(&mut self.entries);
            queue_for_agent(&mut self.relay, payload);
        }
        self.append_entries();
    }

    fn append_entries(&mut self) {
        if self.entries.is_empty() {
            return;
        }
        let appended = (0..APPEND_ATTEMPTS).any(|_| {
            self.cursor.append(&self.entries) || {
                self.catch_up();
                false
            }
        });
        if !appended {
            self.stats.sharing_failures.add(1);
        }
        self.entries.clear();
    }

    /// Applies a message from the agent, and passes it to the other VMs.
    pub(crate) fn adopt(&mut self, message: v1::AgentMessage, now: Millis) {
        // The report is compared with the ledger, which must be current.
        self.catch_up();
        let (received_at, config) = (now, self.config.tag);
        let note = |kind| Entry { kind, at: now, payload: &[] };
        if let Some(message) = message.fleet {
            let fleet = Snapshot { received_at, config, message };
            if fleet.store(snapshot::FLEET) {
                note(Kind::Fleet).write(&mut self.entries);
            }
            self.fleet_is_inherited = false;
            self.router.set_fleet(fleet.message.into(), now);
        }
        for payload in &message.changes {
            if let Some(change) = decode_change(payload) {
                self.router.apply(&change, now);
                Entry { kind: Kind::Remote, at: now, payload }.write(&mut self.entries);
            }
        }
        let observed = message.observations.is_some();
        if let Some(message) = message.observations {
            for &v1::Signals { replica, epoch, .. } in &message.signals {
                if epoch > self.router.epoch(ReplicaId(replica)) {
                    let words = [replica, epoch].map(u64::to_le_bytes);
                    let entry = Entry { kind: Kind::Epoch, at: now, payload: words.as_flattened() };
                    entry.write(&mut self.entries);
                }
            }
            let observations = Snapshot { received_at, config, message };
            if observations.store(snapshot::OBSERVATIONS) {
                note(Kind::Observations).write(&mut self.entries);
            }
            self.heard_at = Some(now);
            self.router.observe(&Vec::<Signals>::from(observations.message), now);
        }
        self.append_entries();
        if observed {
            self.stats.observations.add(1);
        }
        for shard in message.index {
            let payload = &shard.encode_to_vec();
            // After a swap the agent's index is our own, and need not fill the ring.
            if self.router.import_shard(&shard.into(), now) {
                Entry { kind: Kind::Index, at: now, payload }.write(&mut self.entries);
                self.append_entries();
            }
        }
    }

    /// Queues the record of a request that ended at `now`.
    pub(crate) fn record(&mut self, mut record: DecisionRecord, now: Millis) {
        record.at_unix_ms = now.wrapping_add(self.unix_offset).saturating_sub(record.duration_ms);
        let dropped = self.records.push(&encode_record(record));
        self.stats.records_dropped.add(dropped);
    }

    /// Hands queued records and counts over.
    pub(crate) fn flush(&mut self) {
        self.records.post();
        self.stats.flush();
    }

    /// Keeps an idle VM current. Says whether a router tick was due.
    pub(crate) fn tick(&mut self, now: Millis) -> bool {
        self.start();
        self.catch_up();
        if std::mem::take(&mut self.cursor.overtaken) {
            self.stats.sharing_failures.add(1);
            self.load_observations();
            self.load_fleet();
            checkpoint::restore(&mut self.router, now);
        } else if self.fleet_is_inherited && self.agent_is_gone(now) {
            self.load_fleet();
        }
        // Timers fire a little early as well as late.
        let due = elapsed(self.ticked_at, now) >= ROUTER_TICK * 9 / 10;
        if due {
            self.unix_offset = host::unix_ms().wrapping_sub(now);
            self.tick_router(now);
        }
        due
    }

    fn tick_router(&mut self, now: Millis) {
        self.ticked_at = now;
        self.router.tick(now, &mut self.changes);
        self.share(now);
    }
}

fn queue_for_agent(relay: &mut Option<Vec<u8>>, change: &[u8]) {
    if let Some(message) = relay.as_mut().filter(|message| message.len() < MAX_RELAY_BYTES) {
        append_change(message, change);
    }
}
