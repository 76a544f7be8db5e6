//! The router as its callers use it: scan a body, pick, and follow the request to its end.

mod bench;
mod eligibility;
mod exchanges;
mod fail_open;
mod flights;
mod host;
mod learning;
#[cfg(not(target_arch = "wasm32"))]
mod ledger_properties;
mod openings;
mod outcomes;
mod prefixes;
mod queue;
mod sharing;
mod signals;
mod uploads;
