//! Follows one replica's KV events. They tell every gateway when its cache is cleared, and keep the
//! exact index that the probe reads.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use warmroute_config::KvEvents;
use warmroute_core::observation::Health;
use warmroute_engines::Connection;
use warmroute_engines::kv_events::{Budget, Doubt, KvIndex, Origin};

use super::WatchedReplica;

/// Over all replicas.
const MAX_BLOCKS: usize = 4 << 20;
/// A host that vanishes closes no connection, and a subscriber never writes to find out. So one
/// is given up when its replica has been down for this long.
const LONGEST_OUTAGE: Duration = Duration::from_secs(30);

/// What the replicas' exact indexes share.
#[derive(Clone)]
pub(crate) struct KvIndexing {
    budget: Budget,
    keep_blocks: bool,
}

impl KvIndexing {
    /// Without `keep_blocks` no index holds anything, and events are read only for clearings.
    pub(crate) fn new(keep_blocks: bool) -> Self {
        Self { budget: Budget::new(if keep_blocks { MAX_BLOCKS } else { 0 }), keep_blocks }
    }

    fn new_index(&self, replica: &Arc<WatchedReplica>) -> KvIndex {
        let owner = replica.clone();
        let on_cleared = move |rank| {
            tracing::info!(replica = owner.endpoint, rank, "the KV cache was cleared");
            owner.cache_cleared(Some(rank));
        };
        let (endpoint, keep_blocks) = (replica.endpoint.clone(), self.keep_blocks);
        let on_doubt = move |rank: u32, doubt: Doubt| {
            if keep_blocks {
                let (cause, fix) = (doubt.cause(), doubt.fix());
                tracing::warn!(replica = endpoint, rank, fix, "the KV index is not exact: {cause}");
            }
        };
        KvIndex::new(self.budget.clone(), on_cleared).on_doubt(on_doubt)
    }
}

/// Follows the replica's events, if it has any, until it is dropped.
pub(crate) async fn run(replica: Arc<WatchedReplica>, indexing: KvIndexing) {
    let Some(configured) = &replica.backend.kv_events else { return };
    loop {
        let Connection { client, base_url } = &after_a_good_scrape(&replica).await;
        let ranks = Ranks::of(&replica);
        let source = from_first_rank(configured.clone(), ranks.first);
        let index = Arc::new(indexing.new_index(&replica));
        replica.set_kv_index(&index);
        let origin = Origin { ip: replica.addr.ip(), ranks: &ranks.numbers, client, base_url };
        tokio::select! {
            () = index.follow(&source, origin) => return,
            () = outdated(&replica, &ranks) => {}
        }
    }
}

/// Only a scrape tells how many ranks there are to subscribe to.
async fn after_a_good_scrape(replica: &WatchedReplica) -> Connection {
    loop {
        let next_scrape = replica.scraped.notified();
        if replica.telemetry().report.is_some()
            && let Some(connection) = replica.connection()
        {
            return connection;
        }
        next_scrape.await;
    }
}

#[derive(PartialEq)]
struct Ranks {
    /// As the rank header takes them.
    numbers: Vec<u32>,
    /// The engine's own number for rank 0.
    first: u32,
}

impl Ranks {
    fn of(replica: &WatchedReplica) -> Self {
        let profile = replica.profile();
        Self { numbers: profile.targets().flatten().collect(), first: profile.first_rank }
    }
}

/// A rank publishes on the configured ports plus its number in the whole deployment.
fn from_first_rank(mut source: KvEvents, first_rank: u32) -> KvEvents {
    if let KvEvents::Zmq { port, replay_port, .. } = &mut source {
        for port in replay_port.iter_mut().chain([port]) {
            *port = port.saturating_add(first_rank.try_into().unwrap_or(u16::MAX));
        }
    }
    source
}

/// Ends when the connections have to be made anew.
async fn outdated(replica: &WatchedReplica, ranks: &Ranks) {
    let mut down_since = None;
    loop {
        let next_scrape = replica.scraped.notified();
        if Ranks::of(replica) != *ranks {
            return;
        }
        if replica.telemetry().health == Health::Unhealthy {
            let give_up_at = *down_since.get_or_insert_with(Instant::now) + LONGEST_OUTAGE;
            tokio::select! {
                () = next_scrape => {}
                () = sleep_until(give_up_at) => return,
            }
        } else {
            down_since = None;
            next_scrape.await;
        }
    }
}
