//! `warmroute up` and `envoy-config`, and the Envoy config that they make, through real Envoy.

mod forwarding;
mod hot_swap;
mod lifecycle;
mod live_edits;
mod other_hosts;
mod security;
mod support;
