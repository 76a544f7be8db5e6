//! An exact index of one replica's KV cache, kept from the events that its engine publishes.

mod cache;
mod doubt;
mod event;
mod msgpack;
mod sequence;
mod tensorrt_llm;
mod zmq;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Mutex, MutexGuard, PoisonError};

use reqwest::Client;
use tokio::sync::watch;
use tokio::time::Instant;
use warmroute_config::KvEvents;

pub use cache::Budget;
use cache::Cache;
pub use doubt::Doubt;
use event::{Event, Tier};

const MAX_RANKS: usize = 1024;

/// How much of a prompt a replica holds. The counts are cumulative: each includes the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reuse {
    /// Leading tokens that are on the GPU.
    pub gpu_tokens: u32,
    /// Leading tokens that are on the GPU or in host memory.
    pub cpu_tokens: u32,
    /// Leading tokens that are in any tier.
    pub disk_tokens: u32,
    /// Tokens in one block, once an event has shown it.
    pub block_tokens: Option<u32>,
    /// False when the events tell only part of the story: some were missed, or did not fit.
    pub exact: bool,
}

/// The replica whose events to follow.
pub struct Origin<'a> {
    /// Its address, where the config names no other.
    pub ip: IpAddr,
    /// The ranks that publish, each on the configured port plus its number; empty for one publisher.
    pub ranks: &'a [u32],
    /// Its scraper's client.
    pub client: &'a Client,
    /// Its scraper's base URL.
    pub base_url: &'a str,
}

/// What each rank of one replica has cached.
pub struct KvIndex {
    ranks: Mutex<BTreeMap<u32, Rank>>,
    budget: Budget,
    on_cleared: Box<dyn Fn(u32) + Send + Sync>,
    on_doubt: Box<dyn Fn(u32, Doubt) + Send + Sync>,
    /// The last time that the engine was seen before its latest restart.
    restarted_after: watch::Sender<Option<Instant>>,
}

struct Rank {
    cache: Cache,
    /// Whether its events are arriving, so that the cache is up to date.
    live: bool,
    /// Whether its present loss of exactness has been reported.
    reported: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Ranks {
    One(u32),
    All,
}

impl KvIndex {
    /// An empty index. `on_cleared` gets each rank that restarts, or clears its cache and says so
    /// before it has stored more.
    pub fn new(budget: Budget, on_cleared: impl Fn(u32) + Send + Sync + 'static) -> Self {
        Self {
            ranks: Mutex::default(),
            budget,
            on_cleared: Box::new(on_cleared),
            on_doubt: Box::new(|_, _| {}),
            restarted_after: watch::Sender::default(),
        }
    }

    /// Calls `report` once each time that a rank stops being exact. It must not use the index.
    pub fn on_doubt(self, report: impl Fn(u32, Doubt) + Send + Sync + 'static) -> Self {
        Self { on_doubt: Box::new(report), ..self }
    }

    /// Keeps the index up to date, reconnecting as needed. It runs until it is dropped.
    pub async fn follow(&self, source: &KvEvents, origin: Origin<'_>) {
        let KvEvents::Zmq { host, port, replay_port, topic } = source else {
            return tensorrt_llm::follow(self, origin.client, origin.base_url).await;
        };
        let ranks = if origin.ranks.is_empty() { &[0] } else { origin.ranks };
        let publishers = ranks.iter().take(MAX_RANKS).filter_map(|&rank| {
            let offset = u16::try_from(rank).ok()?;
            let address = |first_port: u16| {
                let port = first_port.checked_add(offset)?;
                Some(match host.as_ref().map(|host| (host, host.parse())) {
                    None => format!("tcp://{}", SocketAddr::new(origin.ip, port)),
                    Some((_, Ok(ip))) => format!("tcp://{}", SocketAddr::new(ip, port)),
                    Some((name, Err(_))) => format!("tcp://{name}:{port}"),
                })
            };
            let (address, replay_address) = (address(*port)?, replay_port.and_then(address));
            Some(zmq::Publisher { rank, address, replay_address, topic: topic.clone() })
        });
        let followers: Vec<_> = publishers.map(|publisher| zmq::follow(self, publisher)).collect();
        futures::future::join_all(followers).await;
    }

    /// How much of `prompt` is on `rank`; with no rank, how much is on every rank, since the
    /// engine will choose. `None` while events are not arriving.
    pub fn reuse(&self, rank: Option<u32>, prompt: &[u32]) -> Option<Reuse> {
        let ranks = self.lock();
        let wanted = ranks.range(rank.unwrap_or(0)..=rank.unwrap_or(u32::MAX));
        let each = wanted.map(|(_, rank)| rank.live.then(|| rank.cache.reuse(prompt)));
        each.collect::<Option<Vec<_>>>()?.into_iter().reduce(|a, b| Reuse {
            gpu_tokens: a.gpu_tokens.min(b.gpu_tokens),
            cpu_tokens: a.cpu_tokens.min(b.cpu_tokens),
            disk_tokens: a.disk_tokens.min(b.disk_tokens),
            block_tokens: a.block_tokens.or(b.block_tokens),
            exact: a.exact && b.exact,
        })
    }

    /// Gives up the connections made before `last_seen`, since the engine has restarted after it.
    /// Later ones stay: without a replay, what they have brought could not be had again.
    pub fn note_restart(&self, last_seen: Instant) {
        self.restarted_after.send_replace(Some(last_seen));
    }

    /// Ends once a connection made at `connected` is known to be to an engine that is gone.
    async fn orphaned(&self, connected: Instant) {
        let mut restarts = self.restarted_after.subscribe();
        let _ = restarts.wait_for(|last_seen| *last_seen > Some(connected)).await;
    }

    /// Applies a batch, and tells whether it left the GPU empty. vLLM reports a clearing only with
    /// its next step, and whoever forgot everything then would lose the prompts of that step.
    fn apply(&self, rank: u32, events: Vec<Event>) -> bool {
        let clears =
            |event| matches!(event, &Event::Cleared | &Event::TierCleared(Some(Tier::Gpu)));
        let mut since_last_store =
            events.iter().rev().take_while(|event| !matches!(event, Event::Stored(_)));
        let cleared = since_last_store.any(clears);
        let mut events = events.into_iter();
        self.update(Ranks::One(rank), |rank| {
            events.by_ref().for_each(|event| rank.cache.apply(event));
        });
        cleared
    }

    fn announce_clearing(&self, rank: u32) {
        (self.on_cleared)(rank);
    }

    fn confirm(&self, rank: u32) {
        self.update(Ranks::One(rank), |rank| rank.live = true);
    }

    fn suspend(&self, ranks: Ranks) {
        self.update(ranks, |rank| rank.live = false);
    }

    fn clear(&self, ranks: Ranks) {
        self.update(ranks, |rank| rank.cache.apply(Event::Cleared));
    }

    fn lose_track(&self, ranks: Ranks, why: Doubt) {
        self.update(ranks, |rank| rank.cache.lose_track(why));
    }

    fn update(&self, which: Ranks, mut change: impl FnMut(&mut Rank)) {
        let mut ranks = self.lock();
        let numbers = match which {
            Ranks::All => 0..=u32::MAX,
            Ranks::One(number) => {
                if ranks.len() < MAX_RANKS {
                    ranks.entry(number).or_insert_with(|| Rank {
                        cache: Cache::new(self.budget.clone()),
                        live: false,
                        reported: false,
                    });
                }
                number..=number
            }
        };
        for (&number, rank) in ranks.range_mut(numbers) {
            change(rank);
            match rank.cache.doubt() {
                None => rank.reported = false,
                // Until events arrive again, what looks like a loss may prove to be a restart.
                Some(doubt) if rank.live && !rank.reported => {
                    rank.reported = true;
                    (self.on_doubt)(number, doubt);
                }
                Some(_) => {}
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<u32, Rank>> {
        self.ranks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn each_loss_of_exactness_is_reported_once_unless_a_restart_explains_it() {
        let (sender, doubts) = mpsc::channel();
        let index = KvIndex::new(Budget::new(9), |_| {})
            .on_doubt(move |rank, doubt| sender.send((rank, doubt)).unwrap());
        index.lose_track(Ranks::One(3), Doubt::Missed);
        index.clear(Ranks::All);
        index.confirm(3);
        assert!(doubts.try_recv().is_err());

        for doubt in [Doubt::Unreadable, Doubt::Missed] {
            index.lose_track(Ranks::All, doubt);
            index.lose_track(Ranks::All, doubt);
            assert_eq!(Vec::from_iter(doubts.try_iter()), [(3, doubt)]);
            index.clear(Ranks::All);
        }
    }
}
