//! The two steps by which a request leaves the queue.

use super::flight::{Flight, Origin};
use super::request::Request;
use crate::Millis;
use crate::pick::Pick;
use crate::refusal::Refusal;
use crate::router::Router;
use crate::update::Update;

/// A decision that has changed nothing yet. A host whose workers race each other first publishes
/// its updates, and drops it if another worker's came before them.
#[derive(Debug)]
pub struct Offer {
    pub(crate) id: u64,
    flight: Flight,
    refusal: Option<Refusal>,
    updates: Vec<Update>,
}

impl Offer {
    pub(crate) fn new(
        id: u64,
        mut pick: Pick,
        origin: Origin,
        router: &mut Router,
        now: Millis,
    ) -> Self {
        let refusal = pick.refusal.take();
        let (flight, updates) = Flight::plan(router, pick, origin, now);
        Self { id, flight, refusal, updates }
    }

    /// What accepting it will change.
    pub fn updates(&self) -> &[Update] {
        &self.updates
    }

    pub(crate) fn into_dispatch(self, request: Box<Request>) -> Dispatch {
        Dispatch { request, flight: self.flight, refusal: self.refusal }
    }
}

/// A request that has stopped waiting, for [`Exchange::dispatched`](super::Exchange::dispatched).
#[derive(Debug)]
#[must_use = "its request is charged, and only its exchange can release that"]
pub struct Dispatch {
    pub(super) request: Box<Request>,
    pub(super) flight: Flight,
    pub(super) refusal: Option<Refusal>,
}

impl Dispatch {
    /// The id that the host gave the request.
    pub fn id(&self) -> u64 {
        self.request.id
    }
}
