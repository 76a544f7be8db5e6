//! The built filter on a test host, in the situations that real Envoy cannot stage.

mod agent;
mod bodies;
mod faults;
mod freshness;
mod link;
mod memory;
mod rig;
mod sharing;
mod swaps;
