//! The replicated state. Every worker, gateway and agent has a copy, and the copies stay in step by
//! applying the same updates.

mod apply;
pub mod change;
pub(crate) mod index;
pub(crate) mod ledger;
pub(crate) mod pools;
pub(crate) mod replicas;
pub(crate) mod residents;
pub mod router;
pub(crate) mod tenants;
pub mod update;
