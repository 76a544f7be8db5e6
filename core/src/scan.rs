//! The incremental request scanner.
