//! The replicated state. Every worker, gateway and agent has a copy, and the copies stay in step by
//! applying the same changes.

pub mod change;
pub(crate) mod index;
pub(crate) mod ledger;
pub(crate) mod pools;
pub(crate) mod replicas;
pub mod router;
