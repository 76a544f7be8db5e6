//! Runs the real `warmroute` binary and real Envoy in front of simulated replicas.
//!
//! Everything listens on free loopback ports, and every process ends when its handle is dropped.
//! A helper that cannot do its job panics, and a panic prints the logs of the test's processes.
//!
//! The binary is `$WARMROUTE_BIN`, else the one in the workspace's `target`. Envoy is
//! `$ENVOY_BIN`, else on `PATH`.

mod admin;
mod agent;
mod client;
mod fleet;
mod gateway;
mod process;
mod wait;

pub use admin::Admin;
pub use agent::Agent;
pub use client::{Reply, Request, Stream, chat, http_client, text};
pub use fleet::{MODEL, backend_ref, config, replica, replicas, shares};
pub use gateway::Gateway;
pub use process::{
    Folder, Process, built, envoy_command, resident_mib, say_skipped, warmroute_command,
};
pub use wait::{until, until_eq, until_some};
