//! One plugin's router, kept in step with the other VMs'.

mod agent;
mod intake;
mod start;

use std::rc::Rc;

use warmroute_core::exchange::{Dispatch, End, Exchange};
use warmroute_core::fleet::ReplicaId;
use warmroute_core::router::Router;
use warmroute_core::update::Update;
use warmroute_core::{Millis, elapsed};
use warmroute_wire::{append_change, decode_update, encode_record, encode_update};

use self::agent::PublishedFleet;
use self::intake::Intake;
use self::start::Stage;
use crate::access_log;
use crate::config::Config;
use crate::host::Host;
use crate::pause_check::PauseCheck;
use crate::shared::outbox::Records;
use crate::shared::ring::{Cursor, Entry, EntryKind};
use crate::shared::wake::Wake;
use crate::shared::{self, checkpoint, take_u64};
use crate::stats::Stats;

const ROUTER_TICK: Millis = 100;
const CATCH_UP_PASSES: usize = 3;
/// Each failed attempt means that another VM succeeded, so this many is rare even with 64 workers.
const APPEND_ATTEMPTS: usize = 32;
/// Changes beyond this are not relayed. The next heartbeat repairs the ledger.
const MAX_RELAY_BYTES: usize = 1 << 20;

/// What a read of the ring has found.
#[derive(Default)]
struct Found {
    new_fleet: bool,
    new_observations: bool,
    more_entries: bool,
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
