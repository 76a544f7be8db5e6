//! Reads token usage from replies.
