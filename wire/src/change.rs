//! Changes and index shards.

use warmroute_core::change::{Change, IndexEntry, IndexShard, Outcome};
use warmroute_core::fleet::ReplicaId;

use crate::{decode_update, encode_update, v1};

mirror_enum!(Outcome: Neutral, Served, Failed);

/// Encodes a change.
pub fn encode_change(change: &Change) -> Vec<u8> {
    encode_update(&change.clone().into())
}

/// Decodes a change; `None` if it is corrupt or of a kind that a [`Change`] cannot be.
pub fn decode_change(bytes: &[u8]) -> Option<Change> {
    decode_update(bytes)?.into_change()
}

impl From<IndexShard> for v1::IndexShard {
    fn from(shard: IndexShard) -> Self {
        Self {
            replica_ids: shard.replicas.iter().map(|(id, _)| id.0).collect(),
            epochs: shard.replicas.iter().map(|(_, epoch)| *epoch).collect(),
            hashes: shard.entries.iter().map(|entry| entry.hash).collect(),
            replicas: shard.entries.iter().map(|entry| entry.replica).collect(),
            ages: shard.entries.iter().map(|entry| entry.age_tokens).collect(),
        }
    }
}

impl From<v1::IndexShard> for IndexShard {
    fn from(shard: v1::IndexShard) -> Self {
        let entries = shard.hashes.into_iter().zip(shard.replicas).zip(shard.ages);
        Self {
            replicas: shard.replica_ids.into_iter().map(ReplicaId).zip(shard.epochs).collect(),
            entries: entries
                .map(|((hash, replica), age_tokens)| IndexEntry { hash, replica, age_tokens })
                .collect(),
        }
    }
}
