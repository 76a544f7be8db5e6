//! Harnesses for tests through real Envoy and against the built module.

pub mod abi;
pub mod harness;
