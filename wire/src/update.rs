//! Updates. They travel as the first release's changes, with more fields.

use prost::Message;
use warmroute_core::change::{self, Change, Charge, Ticket};
use warmroute_core::fleet::ReplicaId;
use warmroute_core::update::{Ended, Footprint, LaneReport, Placed, Update};

use crate::decision::{
    outcome_from_wire, outcome_to_wire, status_from_wire, wait_from_wire, wait_to_wire,
};
use crate::v1;
use crate::v1::change::Kind;

mirror_struct!(Footprint: key, continues, shared_key, shared_tokens);

fn charge_to_wire(serial: u64, charge: &Charge) -> v1::Charge {
    let Charge { replica, prompt_tokens, pending_tokens } = *charge;
    v1::Charge { replica: replica.0, prompt_tokens, pending_tokens, serial }
}

fn charge_from_wire(charge: v1::Charge) -> Charge {
    let v1::Charge { replica, prompt_tokens, pending_tokens, .. } = charge;
    Charge { replica: ReplicaId(replica), prompt_tokens, pending_tokens }
}

fn lane_to_wire(lane: &LaneReport) -> v1::Lane {
    let LaneReport { pool, priority, tenant, requests, longest_wait_ms, place, .. } = *lane;
    let reason = wait_to_wire(lane.reason);
    v1::Lane { pool, priority, tenant, requests, longest_wait_ms, place, reason }
}

fn lane_from_wire(wire: v1::Lane) -> LaneReport {
    let mut lane = LaneReport::default();
    v1::Lane {
        pool: lane.pool,
        priority: lane.priority,
        tenant: lane.tenant,
        requests: lane.requests,
        longest_wait_ms: lane.longest_wait_ms,
        place: lane.place,
        reason: _,
    } = wire;
    lane.reason = wait_from_wire(wire.reason);
    lane
}

/// Encodes an update.
pub fn encode_update(update: &Update) -> Vec<u8> {
    let of = |ticket: Ticket, kind| v1::Change {
        writer: ticket.writer,
        serial: ticket.serial,
        kind: Some(kind),
        ended: None,
    };
    let by = |writer: u64, kind| of(Ticket { writer, serial: 0 }, kind);
    let message = match update {
        Update::Placed(placed) => {
            let marks = Vec::from_iter(placed.marks.iter().map(|mark| mark.to_le_bytes()));
            let message = v1::Placed {
                charge: Some(charge_to_wire(0, &placed.charge)),
                marks: marks.into_flattened(),
                streamed: placed.streamed,
                is_due: placed.is_due,
                tenant: placed.tenant,
                footprint: Some(placed.footprint.into()),
            };
            of(placed.ticket, Kind::Placed(message))
        }
        Update::Prefilled { ticket, seen } => of(*ticket, Kind::Prefilled(*seen)),
        Update::Ended(ended) => {
            let roughly = v1::Outcome::from(change::Outcome::from(ended.outcome));
            let exactly = v1::Ended {
                outcome: outcome_to_wire(Some(ended.outcome)),
                status: ended.status.map(Into::into),
                subject: ended.subject,
                output_tokens: ended.output_tokens,
                extra_tokens: ended.extra_tokens,
            };
            v1::Change { ended: Some(exactly), ..of(ended.ticket, Kind::Released(roughly.into())) }
        }
        Update::Pinned { key, replica } => {
            by(0, Kind::Pinned(v1::Pinned { key: *key, replica: replica.0 }))
        }
        Update::Heartbeat { writer, charges } => {
            let charges = charges.iter().map(|(serial, it)| charge_to_wire(*serial, it)).collect();
            by(*writer, Kind::Heartbeat(v1::Heartbeat { charges }))
        }
        Update::Waiting { writer, lanes } => by(
            *writer,
            Kind::Waiting(v1::Waiting { lanes: lanes.iter().map(lane_to_wire).collect() }),
        ),
        _ => v1::Change::default(),
    };
    message.encode_to_vec()
}

/// Decodes an update; `None` if it is corrupt or of a kind that this release does not know.
pub fn decode_update(bytes: &[u8]) -> Option<Update> {
    let v1::Change { writer, serial, kind, ended } = v1::Change::decode(bytes).ok()?;
    let ticket = Ticket { writer, serial };
    Some(match kind? {
        Kind::Placed(wire) => {
            let mut placed = Placed::default();
            (placed.ticket, placed.charge) = (ticket, charge_from_wire(wire.charge?));
            placed.marks =
                wire.marks.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
            (placed.streamed, placed.is_due) = (wire.streamed, wire.is_due);
            placed.tenant = wire.tenant;
            placed.footprint = wire.footprint.map(Into::into).unwrap_or_default();
            Update::Placed(placed)
        }
        Kind::Prefilled(seen) => Update::Prefilled { ticket, seen },
        Kind::Released(roughly) => match ended.and_then(|wire| ended_from_wire(ticket, wire)) {
            Some(exactly) => Update::Ended(exactly),
            None => {
                let roughly = v1::Outcome::try_from(roughly).unwrap_or_default();
                Change::Released(ticket, roughly.into()).into()
            }
        },
        Kind::Pinned(pinned) => {
            Update::Pinned { key: pinned.key, replica: ReplicaId(pinned.replica) }
        }
        Kind::Heartbeat(heartbeat) => {
            let charges = heartbeat.charges.into_iter();
            let charges = charges.map(|charge| (charge.serial, charge_from_wire(charge))).collect();
            Update::Heartbeat { writer, charges }
        }
        Kind::Waiting(waiting) => Update::Waiting {
            writer,
            lanes: waiting.lanes.into_iter().map(lane_from_wire).collect(),
        },
    })
}

fn ended_from_wire(ticket: Ticket, wire: v1::Ended) -> Option<Ended> {
    let mut ended = Ended::new(ticket, outcome_from_wire(wire.outcome)?);
    ended.status = status_from_wire(wire.status);
    (ended.subject, ended.output_tokens) = (wire.subject, wire.output_tokens);
    ended.extra_tokens = wire.extra_tokens;
    Some(ended)
}
