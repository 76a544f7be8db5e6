//! Simulated replicas, workloads and the virtual-time fleet.

pub mod engine;
pub mod replica;
