//! The proxy-wasm filter that picks a replica inside Envoy.
//!
//! Envoy runs one VM on each thread. Each keeps a whole [`warmroute_core::router::Router`], and they
//! stay in step through a ring of changes in shared data. One of them, by a lease, holds the stream
//! to the agent. No request waits for the network.

#![cfg(target_arch = "wasm32")]
#![expect(missing_docs, reason = "the SDK generates the entry point")]
// A panic cuts every stream on its worker.
#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::unreachable,
    clippy::indexing_slicing,
    clippy::string_slice
)]

mod config;
mod exchange;
mod head;
mod host;
mod link;
mod root;
mod shared;
mod stats;
mod worker;

proxy_wasm::main! {{
    std::panic::set_hook(Box::new(|panic| host::log(host::LogLevel::Critical, &panic.to_string())));
    proxy_wasm::set_root_context(|_| Box::new(root::Root::default()));
}}
