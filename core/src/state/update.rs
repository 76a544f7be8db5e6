//! The small events that keep many routers in step. Workers pass them through shared data and
//! gateways through the agent; a router applies its own like anyone else's.

use crate::admission::WaitReason;
use crate::change::{self, Change, Charge, Ticket};
use crate::fleet::ReplicaId;
use crate::outcome::Outcome;

/// A change to the replicated state. It says more than a [`Change`], which is what the first
/// release makes of it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Update {
    /// A request was sent to a replica.
    Placed(Placed),
    /// A request's prefill is over.
    Prefilled {
        /// Its charge.
        ticket: Ticket,
        /// Whether its first token came. Otherwise the clock says that it should have.
        seen: bool,
    },
    /// An attempt on a replica ended.
    Ended(Ended),
    /// A session or a stored response now lives on one replica.
    Pinned {
        /// The hash of its id.
        key: u64,
        /// Its home.
        replica: ReplicaId,
    },
    /// All that a writer has in flight. It repairs lost updates, and a writer that stops sending
    /// it expires.
    Heartbeat {
        /// The writer.
        writer: u64,
        /// Its charges by serial.
        charges: Vec<(u64, Charge)>,
    },
    /// All that waits in a writer's queue.
    Waiting {
        /// The writer.
        writer: u64,
        /// Its waiting requests, in groups.
        lanes: Vec<LaneReport>,
    },
}

/// A new charge.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placed {
    /// Its name.
    pub ticket: Ticket,
    /// Its size.
    pub charge: Charge,
    /// The hashes under which to remember the prompt.
    pub marks: Vec<u64>,
    /// Whether its first token will be seen.
    pub streamed: bool,
    /// Whether the replica has all that it needs, so that a lack of output is its own doing.
    pub is_due: bool,
    /// The hash of its tenant's name, or 0.
    pub tenant: u64,
    /// The cache that it takes.
    pub footprint: Footprint,
}

/// Names the parts of a prompt, so that what several requests share is counted once. A key of 0
/// stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// The key of the whole prompt.
    pub key: u64,
    /// The key of the earlier prompt that it continues, and so replaces.
    pub continues: u64,
    /// The key of the opening that it shares with other conversations.
    pub shared_key: u64,
    /// The size of that opening.
    pub shared_tokens: u32,
}

/// The end of a charge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ended {
    /// The charge.
    pub ticket: Ticket,
    /// What came of it.
    pub outcome: Outcome,
    /// The status of an error. For `Abandoned`, 0 says that the stream closed for a cause unknown.
    pub status: Option<u16>,
    /// A short hash of what the replica turned down: the prompt, the model's name or the API key.
    /// It is 0 where that cannot be told.
    pub subject: u32,
    /// The tokens that the replica generated.
    pub output_tokens: u32,
    /// How many more of the prompt's tokens it computed than it was charged. Negative if fewer.
    pub extra_tokens: i32,
}

impl Ended {
    /// An end of which nothing more is known.
    pub fn new(ticket: Ticket, outcome: Outcome) -> Self {
        Self { ticket, outcome, status: None, subject: 0, output_tokens: 0, extra_tokens: 0 }
    }
}

/// The requests of one pool, class and tenant that wait in one queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaneReport {
    /// The hash of the pool's id.
    pub pool: u64,
    /// The class's priority.
    pub priority: i32,
    /// The hash of the tenant's name, or 0.
    pub tenant: u64,
    /// How many there are.
    pub requests: u32,
    /// How long the oldest has waited.
    pub longest_wait_ms: u64,
    /// Why the next to go waits.
    pub reason: Option<WaitReason>,
    /// The place of the next to go, in tokens less its ageing. The lower goes first.
    pub place: i64,
}

impl From<Change> for Update {
    fn from(change: Change) -> Self {
        match change {
            Change::Placed { ticket, charge, marks } => {
                Self::Placed(Placed { ticket, charge, marks, ..Placed::default() })
            }
            Change::Prefilled(ticket) => Self::Prefilled { ticket, seen: true },
            Change::Released(ticket, outcome) => {
                let outcome = match outcome {
                    change::Outcome::Neutral => Outcome::Abandoned,
                    change::Outcome::Served => Outcome::Served,
                    change::Outcome::Failed => Outcome::Failed,
                };
                Self::Ended(Ended::new(ticket, outcome))
            }
            Change::Pinned { key, replica } => Self::Pinned { key, replica },
            Change::Heartbeat { writer, charges } => Self::Heartbeat { writer, charges },
        }
    }
}

impl From<Outcome> for change::Outcome {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Served => Self::Served,
            Outcome::Failed | Outcome::Stalled => Self::Failed,
            _ => Self::Neutral,
        }
    }
}

impl Update {
    /// As much of it as a [`Change`] can say.
    pub fn into_change(self) -> Option<Change> {
        Some(match self {
            Self::Placed(Placed { ticket, charge, marks, .. }) => {
                Change::Placed { ticket, charge, marks }
            }
            Self::Prefilled { ticket, .. } => Change::Prefilled(ticket),
            Self::Ended(ended) => Change::Released(ended.ticket, ended.outcome.into()),
            Self::Pinned { key, replica } => Change::Pinned { key, replica },
            Self::Heartbeat { writer, charges } => Change::Heartbeat { writer, charges },
            Self::Waiting { .. } => return None,
        })
    }
}
