//! KV-cache event streams.
