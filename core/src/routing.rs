//! The policy: which replica gets a request. It reads the replicated state and changes none of it.

pub(crate) mod overlap;
pub mod pick;
pub mod policy;
pub(crate) mod route;
