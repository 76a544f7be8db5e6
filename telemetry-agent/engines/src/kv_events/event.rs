//! Cache events, whatever the engine and encoding. Block ids are opaque: each engine hashes in its
//! own way, so they only serve to tie one event to another.

/// Where a block is held, fastest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tier {
    Gpu,
    Cpu,
    Disk,
}

impl Tier {
    pub(super) const ALL: [Self; 3] = [Self::Gpu, Self::Cpu, Self::Disk];
}

/// In each event, a tier of `None` is a medium that we do not know, which never counts as a hit.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Event {
    Stored(Stored),
    Removed { ids: Vec<u64>, tier: Option<Tier>, group: u64 },
    Moved { ids: Vec<u64>, from: Option<Tier>, to: Option<Tier>, group: u64 },
    TierCleared(Option<Tier>),
    Cleared,
}

/// A run of blocks, each the child of the one before.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Stored {
    pub(super) parent: Option<u64>,
    pub(super) blocks: Vec<Block>,
    /// The block size that the event declares, or 0.
    pub(super) block_tokens: usize,
    /// The cache group. Models with several kinds of attention have more than one.
    pub(super) group: u64,
    /// Whether the group keeps only the end of a prompt, as sliding-window attention does.
    pub(super) windowed: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Block {
    pub(super) id: u64,
    /// Empty when the engine only reports a copy of a block that it has described before.
    pub(super) tokens: Vec<u32>,
    pub(super) tier: Option<Tier>,
    /// Whether more than its tokens went into it: a salt, an adapter or media.
    pub(super) private: bool,
}
