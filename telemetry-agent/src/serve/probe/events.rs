//! Keeps an exact index for each replica that publishes KV events.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use warmroute_core::observation::Health;
use warmroute_engines::kv_events::{Budget, Doubt, KvIndex, Origin};

use crate::lock;
use crate::replica::{Member, Telemetry};

/// Over all replicas.
const MAX_BLOCKS: usize = 4 << 20;
const CHECK_PERIOD: Duration = Duration::from_millis(250);
/// A host that vanishes closes no connection, and a subscriber never writes to find out. So one
/// is given up when its replica has been down for this long.
const LONGEST_OUTAGE: Duration = Duration::from_secs(30);

pub(super) struct Indexes {
    /// By endpoint. Each index lives as long as the task that follows its events.
    indexes: Mutex<HashMap<String, Weak<KvIndex>>>,
    budget: Budget,
    /// False with the probe off, when there is no exact index to lose.
    keep_blocks: bool,
}

impl Indexes {
    pub(super) fn new(keep_blocks: bool) -> Self {
        let budget = Budget::new(if keep_blocks { MAX_BLOCKS } else { 0 });
        Self { indexes: Mutex::default(), budget, keep_blocks }
    }

    pub(super) fn get(&self, endpoint: &str) -> Option<Arc<KvIndex>> {
        lock(&self.indexes).get(endpoint)?.upgrade()
    }

    pub(super) async fn follow(&self, member: Arc<Member>) {
        let Some(source) = &member.backend.kv_events else { return };
        loop {
            // A scrape has to tell how many ranks there are.
            let Some(http) = member.connection().filter(|_| member.telemetry().report.is_some())
            else {
                sleep(CHECK_PERIOD / 10).await;
                continue;
            };
            let ranks = ranks_of(&member);
            let epoch = Arc::new(AtomicU64::new(member.telemetry().epoch));
            let index = self.open(&member, epoch.clone());
            let (client, base_url) = (&http.client, &*http.base_url);
            let origin = Origin { ip: member.addr.ip(), ranks: &ranks, client, base_url };
            tokio::select! {
                () = index.follow(source, origin) => return,
                () = outdated(&member, &ranks) => {}
                () = relay_restarts(&member, &index, &epoch) => {}
            }
        }
    }

    fn open(&self, member: &Arc<Member>, known_epoch: Arc<AtomicU64>) -> Arc<KvIndex> {
        let owner = member.clone();
        let on_cleared = move |rank| {
            tracing::info!(replica = owner.endpoint, rank, "the KV cache was cleared");
            let before = owner.telemetry().epoch;
            owner.cache_cleared(Some(rank));
            // An epoch that the events began is no news to them.
            if known_epoch.load(Ordering::Relaxed) == before {
                known_epoch.store(owner.telemetry().epoch, Ordering::Relaxed);
            }
        };
        let (replica, keep_blocks) = (member.endpoint.clone(), self.keep_blocks);
        let on_doubt = move |rank: u32, doubt: Doubt| {
            if keep_blocks {
                let (cause, fix) = (doubt.cause(), doubt.fix());
                tracing::warn!(replica, rank, fix, "the KV index is not exact: {cause}");
            }
        };
        let index = Arc::new(KvIndex::new(self.budget.clone(), on_cleared).on_doubt(on_doubt));
        let mut indexes = lock(&self.indexes);
        indexes.retain(|_, index| index.strong_count() > 0);
        indexes.insert(member.endpoint.clone(), Arc::downgrade(&index));
        index
    }
}

fn ranks_of(member: &Member) -> Vec<u32> {
    member.profile().targets().flatten().collect()
}

/// Tells the index of each restart that a scrape shows. It runs until it is dropped.
async fn relay_restarts(member: &Member, index: &KvIndex, known_epoch: &AtomicU64) {
    let mut last_seen = None;
    loop {
        let now = Instant::now();
        let Telemetry { epoch, age, .. } = member.telemetry();
        if known_epoch.swap(epoch, Ordering::Relaxed) != epoch
            && let Some(last_seen) = last_seen
        {
            index.note_restart(last_seen);
        }
        last_seen = age.and_then(|age| now.checked_sub(age));
        sleep(CHECK_PERIOD).await;
    }
}

/// Ends when the connections have to be made anew.
async fn outdated(member: &Member, ranks: &[u32]) {
    let mut last_up = Instant::now();
    while last_up.elapsed() < LONGEST_OUTAGE && ranks_of(member) == ranks {
        sleep(CHECK_PERIOD).await;
        if member.telemetry().health != Health::Unhealthy {
            last_up = Instant::now();
        }
    }
}
