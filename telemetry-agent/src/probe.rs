//! The routing probe.

use std::sync::Arc;
use std::time::Duration;

use crate::member::Member;
use crate::state::State;

pub(crate) struct Limits {
    pub(crate) timeout: Duration,
    pub(crate) concurrency: usize,
}

pub(crate) struct Probe;

impl Probe {
    pub(crate) fn new(_state: Arc<State>, _limits: Option<Limits>) -> Arc<Self> {
        Arc::new(Self)
    }

    pub(crate) async fn follow(self: Arc<Self>, _member: Arc<Member>) {}
}

pub(crate) fn router(_probe: Arc<Probe>) -> axum::Router {
    axum::Router::new()
}
