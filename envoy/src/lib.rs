//! Generates Envoy config, finds and supervises Envoy.
