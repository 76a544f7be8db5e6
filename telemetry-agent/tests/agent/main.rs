//! The agent in this process, with simulated replicas and scripted gateways.

mod ext_proc;
mod fleet;
mod gateway;
mod hub;
mod picker;
mod picker_failures;
mod security;
mod support;
