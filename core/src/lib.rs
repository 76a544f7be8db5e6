//! The routing contract, request scanner, prefix index, ledger and policy.
