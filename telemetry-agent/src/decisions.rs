//! Where decision records go: a bounded store, running totals, and optionally a file.

mod entry;
mod explanation;
mod log;
mod recent;
mod replay;
pub(crate) mod tally;

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use warmroute_core::decision::DecisionRecord;
use warmroute_core::fleet::Fleet;
use warmroute_problems::Reporter;

pub use self::entry::{Entry, Skipped, read_log};
pub use self::explanation::Explanation;
use self::log::Log;
use self::recent::Recent;
pub use self::replay::{Difference, Replay, replay};
use self::tally::Tally;
use crate::lock;

pub(crate) struct Decisions {
    recent: Mutex<Recent>,
    tally: Mutex<Tally>,
    log: Option<Log>,
}

impl Decisions {
    pub(crate) fn open(file: Option<&Path>, reporter: Reporter) -> io::Result<Self> {
        let log = file.map(|path| Log::open(path, log::ROTATE_AT, reporter)).transpose()?;
        let decisions = Self { recent: Mutex::default(), tally: Mutex::default(), log };
        decisions.label_by(&Fleet::default());
        Ok(decisions)
    }

    /// Counts later records under the model names of `fleet`.
    pub(crate) fn label_by(&self, fleet: &Fleet) {
        self.tally().follow(fleet);
    }

    /// Never waits for the disk.
    pub(crate) fn record(&self, gateway: &Arc<str>, record: DecisionRecord) {
        self.tally().add(&record);
        let entry = Arc::new(Entry::new(gateway, record));
        if let Some(log) = &self.log {
            log.append(Arc::clone(&entry));
        }
        lock(&self.recent).push(entry);
    }

    /// Counts records that a gateway could not send.
    pub(crate) fn dropped(&self, count: u64) {
        let totals = &mut self.tally().totals;
        totals.dropped = totals.dropped.saturating_add(count);
    }

    /// Writes what is still queued for the file.
    pub(crate) async fn close(&self) {
        if let Some(log) = &self.log {
            log.close().await;
        }
    }

    /// The latest entries that `keep` accepts, newest first.
    pub(crate) fn latest(&self, limit: usize, keep: impl Fn(&Entry) -> bool) -> Vec<Arc<Entry>> {
        lock(&self.recent).newest_first().filter(|entry| keep(entry)).take(limit).cloned().collect()
    }

    pub(crate) fn tally(&self) -> MutexGuard<'_, Tally> {
        lock(&self.tally)
    }

    /// How many records did not reach the file.
    pub(crate) fn unwritten(&self) -> u64 {
        self.log.as_ref().map_or(0, Log::lost)
    }
}
