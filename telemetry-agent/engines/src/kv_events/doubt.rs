//! Why an index is not exact, in words for its operator.

/// What keeps a rank's index from being exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    /// There was a gap that no replay mended.
    Missed,
    /// A batch could not be decoded.
    Unreadable,
    /// A block's tokens, or those before it, are unknown.
    Undescribed,
    /// A block did not fit.
    Full,
    /// A slower tier has larger blocks than the GPU.
    BlockSizes,
    /// A hit also depends on cache groups that are not followed.
    Hybrid,
}

impl Doubt {
    /// What happened.
    pub fn cause(self) -> &'static str {
        match self {
            Self::Missed => "events were missed",
            Self::Unreadable => "a batch of events was too large or in an unknown format",
            Self::Undescribed => "a block came without its tokens, or after one never reported",
            Self::Full => "the index is full",
            Self::BlockSizes => "a slower tier has larger blocks than the GPU",
            Self::Hybrid => "the model has several kinds of attention",
        }
    }

    /// What to do about it.
    pub fn fix(self) -> &'static str {
        match self {
            Self::Missed => {
                "restart the engine or clear its cache; to prevent it, set `replay_port` and raise \
                 `buffer_steps`, or on TensorRT-LLM raise `event_buffer_max_size`"
            }
            Self::Unreadable => {
                "check that `kv_events` names the engine's event port; if it does, report the \
                 engine's version"
            }
            Self::Undescribed => "restart the engine or clear its cache while the agent runs",
            Self::Full => "give `kv_events` to fewer refs, or raise the engine's block size",
            Self::BlockSizes => "give every tier the GPU's block size",
            Self::Hybrid => "none is needed: its predictions are estimates",
        }
    }
}
