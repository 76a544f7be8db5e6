//! The filter on a host of plain Rust. The `abi` suite of the tests crate runs the built module.

mod cost;
mod host;
mod link;
mod queue;
mod shared;
