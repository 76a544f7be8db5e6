//! One adapter per serving engine, and their KV-cache events.
