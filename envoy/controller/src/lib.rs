//! Keeps a gateway's Envoy in step with the config and the fleet.
//!
//! A [`Stack`] runs Envoy, with an agent unless it joins others, and follows every change.
//! [`export`] writes the same config once, for an Envoy that someone else runs.

mod address;
mod controller;
mod export;
mod feeds;
mod keys;
mod plan;
mod setup;
mod stack;

pub use address::HostPort;
pub use export::export;
pub use setup::{FilterSource, Setup};
pub use stack::{Options, Stack};
