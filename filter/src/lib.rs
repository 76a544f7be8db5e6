//! The proxy-wasm filter that picks a replica inside Envoy.
