//! Polls TensorRT-LLM's `POST /kv_cache_events`. Reading removes them, so there is no replay.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use reqwest::Client;
use serde::Deserialize;
use serde_json::Value;
use tracing::{info, warn};
use xxhash_rust::xxh3::xxh3_64;

use super::event::{Block, Event, Stored, Tier};
use super::{Doubt, KvIndex, MAX_RANKS, Ranks};
use crate::error::ScrapeError;
use crate::http::Http;

const PERIOD: Duration = Duration::from_millis(100);
const PERIOD_AFTER_FAULT: Duration = Duration::from_secs(1);
/// An idle engine holds the request for 2 s.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
struct Record {
    event_id: u64,
    /// Each attention window size has blocks of its own.
    window_size: Option<u64>,
    attention_dp_rank: Option<u32>,
    data: Data,
}

impl Record {
    fn rank(&self) -> u32 {
        self.attention_dp_rank.unwrap_or(0)
    }
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Data {
    Created,
    Stored {
        parent_hash: Option<Id>,
        blocks: Vec<StoredBlock>,
    },
    Removed {
        block_hashes: Vec<Id>,
    },
    Updated {
        block_hash: Id,
        cache_level: Option<Change>,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Deserialize)]
#[serde(untagged)]
enum Id {
    Unsigned(u64),
    Signed(i64),
    /// With the `v2_sha256` hash.
    Digest(String),
}

impl From<Id> for u64 {
    fn from(id: Id) -> Self {
        match id {
            Id::Unsigned(id) => id,
            Id::Signed(id) => id.cast_unsigned(),
            Id::Digest(digest) => xxh3_64(digest.as_bytes()),
        }
    }
}

#[derive(Deserialize)]
struct StoredBlock {
    block_hash: Id,
    tokens: Vec<Token>,
    cache_level: Option<u32>,
    lora_id: Option<u64>,
    cache_salt: Option<Value>,
    mm_keys: Option<Vec<Value>>,
}

#[derive(Deserialize)]
struct Token {
    token_id: i64,
    token_extra_id: Option<u64>,
}

#[derive(Deserialize)]
struct Change {
    old_value: u32,
    new_value: u32,
}

pub(super) async fn follow(index: &KvIndex, client: &Client, base_url: &str) {
    let http = Http::new(client, base_url, PATIENCE);
    let mut last_ids = BTreeMap::new();
    let mut working = None;
    loop {
        let result = poll(&http).await;
        let changed = working.replace(result.is_ok()) != Some(result.is_ok());
        match result {
            Ok(records) => {
                if changed {
                    info!(replica = base_url, "following KV events");
                }
                apply_all(index, &mut last_ids, records);
                tokio::time::sleep(PERIOD).await;
            }
            Err(error) => {
                // The failed reply may have held events. The next one's id will tell.
                index.suspend(Ranks::All);
                if changed {
                    let cause = error.cause;
                    warn!(cause, "no KV events; check `kv_cache_config.event_buffer_max_size`");
                }
                tokio::time::sleep(PERIOD_AFTER_FAULT).await;
            }
        }
    }
}

async fn poll(http: &Http) -> Result<Vec<Record>, ScrapeError> {
    http.post("/kv_cache_events", Vec::new()).await?.success()?.decode()
}

fn apply_all(index: &KvIndex, last_ids: &mut BTreeMap<u32, u64>, records: Vec<Record>) {
    let ranks: BTreeSet<_> = records.iter().map(Record::rank).collect();
    records.into_iter().for_each(|record| apply(index, last_ids, record));
    ranks.into_iter().for_each(|rank| index.confirm(rank));
}

fn apply(index: &KvIndex, last_ids: &mut BTreeMap<u32, u64>, record: Record) {
    let rank = record.rank();
    if last_ids.len() >= MAX_RANKS && !last_ids.contains_key(&rank) {
        return;
    }
    let id = record.event_id;
    let last = last_ids.insert(rank, id);
    let restarted = last.is_some_and(|last| id <= last);
    let created = matches!(record.data, Data::Created);
    if restarted {
        index.clear(Ranks::One(rank));
    }
    let due = last.filter(|_| !restarted).map_or(0, |last| last + 1);
    if id != due {
        index.lose_track(Ranks::One(rank), Doubt::Missed);
    }
    index.apply(rank, events(record.data, record.window_size.unwrap_or(0)));
    // The first `created` may have waited in the engine's buffer for days.
    if restarted || (created && last.is_some()) {
        index.announce_clearing(rank);
    }
}

fn events(data: Data, group: u64) -> Vec<Event> {
    match data {
        Data::Created => vec![Event::Cleared],
        Data::Stored { parent_hash, blocks } => {
            let blocks = blocks.into_iter().map(block).collect();
            let parent = parent_hash.map(u64::from);
            vec![Event::Stored(Stored { parent, blocks, block_tokens: 0, group, windowed: false })]
        }
        // A removal names no level: the block has left them all.
        Data::Removed { block_hashes } => {
            let ids = || block_hashes.iter().cloned().map(u64::from).collect();
            Tier::ALL.map(|tier| Event::Removed { ids: ids(), tier: Some(tier), group }).into()
        }
        Data::Updated { block_hash, cache_level: Some(level) } => {
            let (from, to) = (tier(level.old_value), tier(level.new_value));
            vec![Event::Moved { ids: vec![block_hash.into()], from, to, group }]
        }
        Data::Updated { .. } | Data::Unknown => Vec::new(),
    }
}

fn block(stored: StoredBlock) -> Block {
    let is_set = |id: Option<u64>| id.is_some_and(|id| id != 0);
    Block {
        id: stored.block_hash.into(),
        tokens: stored.tokens.iter().map(|t| t.token_id.try_into().unwrap_or(u32::MAX)).collect(),
        tier: tier(stored.cache_level.unwrap_or(0)),
        private: is_set(stored.lora_id)
            || stored.cache_salt.is_some()
            || stored.mm_keys.is_some_and(|keys| !keys.is_empty())
            || stored.tokens.iter().any(|token| is_set(token.token_extra_id)),
    }
}

fn tier(level: u32) -> Option<Tier> {
    Tier::ALL.get(level as usize).copied()
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use serde_json::json;

    use super::*;
    use crate::kv_events::Budget;

    /// Two ids that are equal as floats.
    const FIRST: u64 = u64::MAX - 1;
    const SECOND: u64 = u64::MAX - 2;

    fn stored() -> Value {
        let block = |id: u64, token: u32| json!({"block_hash": id, "cache_level": 0, "tokens": [{"token_id": token, "token_extra_id": 0}]});
        json!({"type": "stored", "parent_hash": null, "blocks": [block(FIRST, 1), block(SECOND, 2)]})
    }

    #[test]
    fn a_hash_may_be_a_whole_digest() {
        let index = KvIndex::new(Budget::new(99), |_| {});
        let block = |id, token| json!({"block_hash": id, "tokens": [{"token_id": token}]});
        let records = json!([
            {"event_id": 0, "data": {"type": "stored", "blocks": [block("a1", 1), block("b2", 2)]}},
            {"event_id": 1, "data": {"type": "removed", "block_hashes": ["b2"]}},
        ]);
        apply_all(&index, &mut BTreeMap::new(), serde_json::from_value(records).unwrap());
        assert_eq!(index.reuse(None, &[1, 2, 3]).unwrap().gpu_tokens, 1);
    }

    #[test]
    fn offloading_gaps_and_restarts_are_followed_for_each_rank() {
        let (sender, cleared) = mpsc::channel();
        let index = KvIndex::new(Budget::new(99), move |rank| sender.send(rank).unwrap());
        let mut last_ids = BTreeMap::new();
        let mut after = |rank: u32, id: u64, data: Value| {
            let record =
                json!({"event_id": id, "attention_dp_rank": rank, "window_size": 64, "data": data});
            apply_all(&index, &mut last_ids, serde_json::from_str(&format!("[{record}]")).unwrap());
            let reuse = index.reuse(Some(rank), &[1, 2, 3]).unwrap();
            (reuse.gpu_tokens, reuse.cpu_tokens, reuse.exact)
        };
        let created = || json!({"type": "created", "num_blocks_per_cache_level": [8, 8]});
        let level = json!({"old_value": 0, "new_value": 1});

        assert_eq!(after(0, 0, created()), (0, 0, true));
        assert_eq!(after(0, 1, stored()), (2, 2, true));
        assert_eq!(after(1, 0, created()), (0, 0, true));
        let offloaded = json!({"type": "updated", "block_hash": SECOND, "cache_level": level});
        assert_eq!(after(0, 2, offloaded), (1, 2, true));
        assert_eq!(after(0, 3, json!({"type": "removed", "block_hashes": [SECOND]})), (1, 1, true));
        assert_eq!(after(0, 4, json!({"type": "something_new"})), (1, 1, true));
        assert_eq!(after(0, 6, json!({"type": "something_new"})), (0, 0, false));
        assert_eq!(after(0, 7, stored()), (2, 2, false));
        assert_eq!(index.reuse(None, &[1, 2, 3]).unwrap().gpu_tokens, 0, "rank 1 is cold");
        assert!(cleared.try_recv().is_err());

        assert_eq!(after(0, 0, created()), (0, 0, true));
        assert_eq!(cleared.try_iter().collect::<Vec<_>>(), [0]);
    }
}
