//! Reads warmroute and semantic-router config files.

mod model;

pub use model::*;
