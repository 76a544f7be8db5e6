//! The routing core. It has no I/O, clock or ambient randomness, so the filter, the agent and the
//! simulator run the same code and reach the same picks.

// A panic in the filter cuts every stream on its worker.
#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::unreachable,
    clippy::indexing_slicing,
    clippy::string_slice
)]

pub mod change;
pub mod decision;
pub mod fleet;
pub mod headers;
pub mod observation;
pub mod request;
pub mod scan;
pub mod settings;
pub mod usage;

/// Milliseconds on the caller's clock. Only differences mean anything.
pub type Millis = u64;
