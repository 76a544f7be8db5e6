//! The MessagePack batches of vLLM, SGLang and ATOM. An event is an array led by its tag, or in
//! later releases a map; either may leave out fields, and unknown ones are ignored.

use rmpv::ValueRef as Value;
use xxhash_rust::xxh3::xxh3_64;

use super::event::{Block, Event, Stored, Tier};

const MAX_PAYLOAD_BYTES: usize = 16 << 20;
const MAX_DEPTH: usize = 32;

/// The fields of each event, in the order of the array encoding.
const STORED: &[&str] = &[
    "block_hashes",
    "parent_block_hash",
    "token_ids",
    "block_size",
    "lora_id",
    "medium",
    "lora_name",
    "extra_keys",
    "group_idx",
    "kv_cache_spec_kind",
    "kv_cache_spec_sliding_window",
];
const REMOVED: &[&str] = &["block_hashes", "medium", "group_idx"];
const TRANSFERRED: &[&str] = &["block_hashes", "from_medium", "to_medium", "group_idx"];
const CLEARED: &[&str] = &["medium"];

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Batch {
    pub(super) events: Vec<Event>,
    pub(super) rank: Option<u32>,
}

/// `None` if any of it is malformed, since the part not understood could be an eviction.
pub(super) fn decode(mut payload: &[u8]) -> Option<Batch> {
    if payload.len() > MAX_PAYLOAD_BYTES {
        return None;
    }
    let value = rmpv::decode::read_value_ref_with_max_depth(&mut payload, MAX_DEPTH).ok()?;
    let [_timestamp, encoded, rest @ ..] = list(&value)? else { return None };
    let mut events = Vec::new();
    for event in list(encoded)? {
        let fields = |order| Fields { event, order };
        let tag = list(event).map_or_else(|| fields(&[]).get("type"), <[_]>::first);
        events.push(match text(tag?)? {
            _ if fields(&[]).is_foreign() => continue,
            "BlockStored" => Event::Stored(stored(&fields(STORED))?),
            "BlockRemoved" => {
                let fields = fields(REMOVED);
                Event::Removed {
                    ids: fields.ids()?,
                    tier: fields.tier("medium"),
                    group: fields.group(),
                }
            }
            "BlockTransferred" => {
                let fields = fields(TRANSFERRED);
                let (from, to) = (fields.tier("from_medium"), fields.tier("to_medium"));
                Event::Moved { ids: fields.ids()?, from, to, group: fields.group() }
            }
            "AllBlocksCleared" => match fields(CLEARED).get("medium") {
                Some(_) => Event::TierCleared(fields(CLEARED).tier("medium")),
                None => Event::Cleared,
            },
            _ => continue,
        });
    }
    Some(Batch { events, rank: rest.first().and_then(number) })
}

fn stored(fields: &Fields) -> Option<Stored> {
    let ids = fields.ids()?;
    let parent = match fields.get("parent_block_hash") {
        Some(parent) => Some(block_id(parent)?),
        None => None,
    };
    let tokens = fields.get("token_ids").map_or(Some(&[][..]), list)?;
    let tokens: Vec<u32> = tokens.iter().map(token).collect::<Option<_>>()?;
    let block_tokens = fields.get("block_size").and_then(number).unwrap_or(0) as usize;
    let size = block_tokens.max(1);
    // Tokens that do not line up with the ids cannot be told apart, so the blocks go undescribed.
    let aligned = tokens.len().div_ceil(size) == ids.len();
    let mut pages = tokens.chunks(size).filter(|_| aligned);

    let adapter = fields.get("lora_id").is_some_and(|id| id.as_u64() != Some(0));
    let private = adapter || fields.has("lora_name") || fields.has("cache_salt");
    let extra_keys = fields.get("extra_keys").and_then(list).unwrap_or_default();
    let tier = fields.tier("medium");
    let blocks = ids.into_iter().enumerate().map(|(position, id)| Block {
        id,
        tokens: pages.next().unwrap_or_default().to_vec(),
        tier,
        private: private || extra_keys.get(position).is_some_and(is_something),
    });

    let kind = fields.get("kv_cache_spec_kind").and_then(text).unwrap_or_default();
    let windowed = ["sliding", "local", "mamba"].iter().any(|word| kind.contains(word));
    Some(Stored { parent, blocks: blocks.collect(), block_tokens, group: fields.group(), windowed })
}

struct Fields<'a> {
    event: &'a Value<'a>,
    order: &'static [&'static str],
}

impl<'a> Fields<'a> {
    fn get(&self, name: &str) -> Option<&'a Value<'a>> {
        let value = match self.event {
            Value::Array(items) => items.get(1 + self.order.iter().position(|key| *key == name)?),
            Value::Map(entries) => {
                entries.iter().find(|(key, _)| text(key) == Some(name)).map(|(_, value)| value)
            }
            _ => None,
        };
        value.filter(|value| !matches!(value, Value::Nil))
    }

    fn has(&self, name: &str) -> bool {
        self.get(name).is_some_and(is_something)
    }

    /// Whether it tells of a store that is not the replica's own.
    fn is_foreign(&self) -> bool {
        self.has("ownership") || self.get("locality").and_then(text) == Some("REMOTE")
    }

    fn ids(&self) -> Option<Vec<u64>> {
        list(self.get("block_hashes")?)?.iter().map(block_id).collect()
    }

    fn group(&self) -> u64 {
        self.get("group_idx").and_then(Value::as_u64).unwrap_or(0)
    }

    fn tier(&self, name: &str) -> Option<Tier> {
        match &*self.get(name).map_or(Some("GPU"), text)?.to_ascii_uppercase() {
            "GPU" => Some(Tier::Gpu),
            "CPU" | "CPU_PINNED" => Some(Tier::Cpu),
            "DISK" | "STORAGE" | "EXTERNAL" => Some(Tier::Disk),
            _ => None,
        }
    }
}

/// Engines send signed numbers, unsigned numbers or whole digests.
fn block_id(value: &Value) -> Option<u64> {
    match value {
        Value::Integer(id) => id.as_u64().or(id.as_i64().map(i64::cast_unsigned)),
        Value::Binary(digest) => Some(xxh3_64(digest)),
        Value::String(digest) => Some(xxh3_64(digest.as_bytes())),
        _ => None,
    }
}

/// Media placeholders can fall outside the vocabulary. They become an id that no text has.
fn token(value: &Value) -> Option<u32> {
    // With EAGLE, SGLang pairs each token with the next.
    let value = match value {
        Value::Array(pair) if pair.len() == 2 => &pair[0],
        single => single,
    };
    matches!(value, Value::Integer(_)).then(|| number(value).unwrap_or(u32::MAX))
}

fn number(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

fn is_something(value: &Value) -> bool {
    match value {
        Value::Nil => false,
        Value::Array(items) => !items.is_empty(),
        other => text(other) != Some(""),
    }
}

fn list<'a>(value: &'a Value<'a>) -> Option<&'a [Value<'a>]> {
    value.as_array().map(Vec::as_slice)
}

fn text<'a>(value: &'a Value<'a>) -> Option<&'a str> {
    match value {
        Value::String(text) => text.as_str(),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value as Json, json};

    use super::*;

    fn packed(json: &Json) -> rmpv::Value {
        match json {
            Json::Null => rmpv::Value::Nil,
            Json::Bool(flag) => (*flag).into(),
            Json::Number(n) => n.as_u64().map_or_else(|| n.as_i64().unwrap().into(), Into::into),
            Json::String(text) => text.as_str().into(),
            Json::Array(items) => items.iter().map(packed).collect(),
            Json::Object(map) => {
                rmpv::Value::Map(map.iter().map(|(k, v)| (k.as_str().into(), packed(v))).collect())
            }
        }
    }

    fn payload(batch: Json) -> Vec<u8> {
        let mut bytes = Vec::new();
        rmpv::encode::write_value(&mut bytes, &packed(&batch)).unwrap();
        bytes
    }

    fn events(encoded: Json) -> Vec<Event> {
        decode(&payload(json!([0, encoded]))).unwrap().events
    }

    fn only_stored(event: Json) -> Stored {
        match events(json!([event])).remove(0) {
            Event::Stored(stored) => stored,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn arrays_and_maps_say_the_same() {
        let arrays = events(json!([
            ["BlockStored", [-1, 2], 7, [1, 2, 3], 2, null, "CPU_PINNED"],
            ["BlockRemoved", [2]],
            ["SomethingNew", 1],
            ["AllBlocksCleared"],
        ]));
        let maps = events(json!([
            {"type": "BlockStored", "block_hashes": [u64::MAX, 2], "parent_block_hash": 7,
             "token_ids": [1, 2, 3], "block_size": 2, "medium": "CPU", "session_id": "s"},
            {"block_hashes": [2], "medium": "GPU", "type": "BlockRemoved"},
            {"type": "AllBlocksCleared"},
        ]));
        let block = |id, tokens| Block { id, tokens, tier: Some(Tier::Cpu), private: false };
        let blocks = vec![block(u64::MAX, vec![1, 2]), block(2, vec![3])];
        let expected = [
            Event::Stored(Stored {
                parent: Some(7),
                blocks,
                block_tokens: 2,
                group: 0,
                windowed: false,
            }),
            Event::Removed { ids: vec![2], tier: Some(Tier::Gpu), group: 0 },
            Event::Cleared,
        ];
        assert_eq!(arrays, expected);
        assert_eq!(maps, expected);
    }

    #[test]
    fn another_owners_blocks_are_neither_stored_nor_removed() {
        let count = |key: &str, value: &str| {
            let event =
                |tag| json!({"type": tag, "block_hashes": [1], "medium": "CPU", key: value});
            events(json!([event("BlockStored"), event("BlockRemoved")])).len()
        };
        assert_eq!(count("ownership", "kvcr"), 0);
        assert_eq!(count("locality", "REMOTE"), 0);
        assert_eq!(count("locality", "LOCAL"), 2);
    }

    #[test]
    fn atom_moves_blocks_and_clears_one_tier() {
        let batch = json!([
            0,
            [["BlockTransferred", [5], "GPU", "REMOTE", 1], ["AllBlocksCleared", "DISK"]],
            3
        ]);
        let events = vec![
            Event::Moved { ids: vec![5], from: Some(Tier::Gpu), to: None, group: 1 },
            Event::TierCleared(Some(Tier::Disk)),
        ];
        assert_eq!(decode(&payload(batch)), Some(Batch { events, rank: Some(3) }));
    }

    #[test]
    fn salts_adapters_and_media_make_blocks_private() {
        let private = |key: &str, value: Json| {
            let event = json!({"type": "BlockStored", "block_hashes": [1, 2], "token_ids": [1, 2], "block_size": 1, key: value});
            only_stored(event).blocks.iter().map(|block| block.private).collect::<Vec<_>>()
        };
        assert_eq!(private("cache_salt", json!("a")), [true, true]);
        assert_eq!(private("lora_name", json!("a")), [true, true]);
        assert_eq!(private("lora_id", json!(3)), [true, true]);
        assert_eq!(private("extra_keys", json!([null, [["image", 0]]])), [false, true]);
        assert_eq!(private("extra_keys", json!([null, []])), [false, false]);
    }

    #[test]
    fn eagle_pairs_stand_for_their_first_tokens() {
        let stored = |tokens: Json| only_stored(json!(["BlockStored", [1], null, tokens, 2]));
        assert_eq!(stored(json!([[1, 2], [2, 3]])), stored(json!([1, 2])));
    }

    #[test]
    fn tokens_that_do_not_fit_the_ids_are_not_guessed_at() {
        let stored = only_stored(json!(["BlockStored", [1], null, [1, 2, 3, 4], 2]));
        assert_eq!(stored.blocks[0].tokens, [0; 0]);
    }

    #[test]
    fn malformed_batches_are_refused_whole() {
        let good = payload(json!([0, [["BlockStored", [1], null, [1, 2], 2]]]));
        assert!(decode(&good).is_some());
        assert!((0..good.len()).all(|end| decode(&good[..end]).is_none()));
        for batch in
            [json!({}), json!([0]), json!([0, [7]]), json!([0, [["BlockRemoved", [null]]]])]
        {
            assert_eq!(decode(&payload(batch)), None);
        }
        // Arrays nested without end, and one that claims four billion items.
        assert_eq!(decode(&[0x91; 10_000]), None);
        assert_eq!(decode(&[0xdd, 0xff, 0xff, 0xff, 0xff]), None);
    }
}
