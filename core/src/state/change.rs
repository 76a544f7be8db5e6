//! Charges, shards of the index, and the first release's form of an
//! [`Update`](crate::update::Update).

use crate::fleet::ReplicaId;

/// One charge in the ledger. Its writer is whoever made the pick.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Ticket {
    /// A random id for one router's lifetime.
    pub writer: u64,
    /// Rises with each charge that the writer makes.
    pub serial: u64,
}

/// What one request in flight costs its replica.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Charge {
    /// Where it runs.
    pub replica: ReplicaId,
    /// Its prompt tokens.
    pub prompt_tokens: u32,
    /// Its uncached tokens, until the first token arrives; then 0.
    pub pending_tokens: u32,
}

/// How a request ended, as far as its replica's standing goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Outcome {
    /// It says nothing about the replica: the client left, or asked for something wrong.
    #[default]
    Neutral,
    /// The replica served it.
    Served,
    /// The replica failed it.
    Failed,
}

/// A change to the ledger or the prefix index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// A request was sent to a replica.
    Placed {
        /// The new charge's name.
        ticket: Ticket,
        /// Its size.
        charge: Charge,
        /// The hashes under which to remember the prompt.
        marks: Vec<u64>,
    },
    /// A request's first token arrived.
    Prefilled(Ticket),
    /// A request ended.
    Released(Ticket, Outcome),
    /// A session or a stored response now lives on one replica.
    Pinned {
        /// The hash of its id.
        key: u64,
        /// Its home.
        replica: ReplicaId,
    },
    /// All that a writer has in flight. It repairs lost changes, and a writer that stops sending
    /// it expires.
    Heartbeat {
        /// The writer.
        writer: u64,
        /// Its charges by serial.
        charges: Vec<(u64, Charge)>,
    },
}

/// One shard of the prefix index, for a router that is new or has fallen behind. Importing is
/// idempotent and never makes an entry older.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IndexShard {
    /// The replicas named by the entries, each with the epoch that the entries belong to.
    pub replicas: Vec<(ReplicaId, u64)>,
    /// The entries.
    pub entries: Vec<IndexEntry>,
}

/// One replica's hold on one mark.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IndexEntry {
    /// The mark's hash.
    pub hash: u64,
    /// A position in [`IndexShard::replicas`].
    pub replica: u32,
    /// Tokens written to the replica's cache since the mark was last used there. A session or a
    /// stored response does not age, and gives how often it has moved.
    pub age_tokens: u32,
}
