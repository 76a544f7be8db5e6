//! Changes and index shards.

use prost::Message;
use warmroute_core::change::{Change, Charge, IndexEntry, IndexShard, Outcome, Ticket};
use warmroute_core::fleet::ReplicaId;

use crate::v1;
use crate::v1::change::Kind;

mirror_enum!(Outcome: Neutral, Served, Failed);

fn charge_to_wire(serial: u64, charge: &Charge) -> v1::Charge {
    let Charge { replica, prompt_tokens, pending_tokens } = *charge;
    v1::Charge { replica: replica.0, prompt_tokens, pending_tokens, serial }
}

fn charge_from_wire(charge: v1::Charge) -> Charge {
    let v1::Charge { replica, prompt_tokens, pending_tokens, .. } = charge;
    Charge { replica: ReplicaId(replica), prompt_tokens, pending_tokens }
}

/// Encodes a change.
pub fn encode_change(change: &Change) -> Vec<u8> {
    let (Ticket { writer, serial }, kind) = match change {
        Change::Placed { ticket, charge, marks } => {
            let marks =
                marks.iter().map(|mark| mark.to_le_bytes()).collect::<Vec<_>>().into_flattened();
            (*ticket, Kind::Placed(v1::Placed { charge: Some(charge_to_wire(0, charge)), marks }))
        }
        Change::Prefilled(ticket) => (*ticket, Kind::Prefilled(true)),
        Change::Released(ticket, outcome) => {
            (*ticket, Kind::Released(v1::Outcome::from(*outcome).into()))
        }
        Change::Pinned { key, replica } => {
            (Ticket::default(), Kind::Pinned(v1::Pinned { key: *key, replica: replica.0 }))
        }
        Change::Heartbeat { writer, charges } => {
            let charges =
                charges.iter().map(|(serial, charge)| charge_to_wire(*serial, charge)).collect();
            (Ticket { writer: *writer, serial: 0 }, Kind::Heartbeat(v1::Heartbeat { charges }))
        }
    };
    v1::Change { writer, serial, kind: Some(kind) }.encode_to_vec()
}

/// Decodes a change; `None` if it is corrupt or of a kind that this release does not know.
pub fn decode_change(bytes: &[u8]) -> Option<Change> {
    let v1::Change { writer, serial, kind } = v1::Change::decode(bytes).ok()?;
    let ticket = Ticket { writer, serial };
    Some(match kind? {
        Kind::Placed(placed) => Change::Placed {
            ticket,
            charge: charge_from_wire(placed.charge?),
            marks: placed.marks.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect(),
        },
        Kind::Prefilled(_) => Change::Prefilled(ticket),
        Kind::Released(outcome) => {
            Change::Released(ticket, v1::Outcome::try_from(outcome).unwrap_or_default().into())
        }
        Kind::Pinned(pinned) => {
            Change::Pinned { key: pinned.key, replica: ReplicaId(pinned.replica) }
        }
        Kind::Heartbeat(heartbeat) => {
            let charges = heartbeat.charges.into_iter();
            Change::Heartbeat {
                writer,
                charges: charges.map(|charge| (charge.serial, charge_from_wire(charge))).collect(),
            }
        }
    })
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
