//! A proxy-wasm host that runs the built module.
