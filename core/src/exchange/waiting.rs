//! The requests that have been read and not yet sent.

use std::collections::VecDeque;

use super::flight::Flight;
use super::request::Request;
use crate::Millis;
use crate::change::Change;
use crate::refusal::Refusal;
use crate::router::Router;

#[derive(Debug, Default)]
pub(crate) struct Waiting(VecDeque<Box<Request>>);

/// A decision that has changed nothing yet. A host whose workers race each other first publishes
/// its updates, and drops it if another worker's came before them.
#[derive(Debug)]
pub struct Offer {
    flight: Flight,
    refusal: Option<Refusal>,
    updates: Vec<Change>,
}

impl Offer {
    /// What accepting it will change.
    pub fn updates(&self) -> &[Change] {
        &self.updates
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

impl Router {
    pub(super) fn enqueue(&mut self, mut request: Box<Request>) {
        request.head.complete(&mut request.facts);
        self.waiting.0.push_back(request);
    }

    pub(super) fn withdraw(&mut self, id: u64) {
        self.waiting.0.retain(|request| request.id != id);
    }

    /// How many requests are waiting here.
    pub fn waiting(&self) -> usize {
        self.waiting.0.len()
    }

    /// The next request that can stop waiting, if there is one.
    pub fn dispatch(&mut self, now: Millis) -> Option<Dispatch> {
        let offer = self.offer(now)?;
        self.outbox.extend_from_slice(&offer.updates);
        self.accept(offer, now)
    }

    /// The first half of [`Router::dispatch`].
    pub fn offer(&mut self, now: Millis) -> Option<Offer> {
        let mut pick = self.waiting.0.front()?.pick(self, now);
        let refusal = pick.refusal.take();
        let mut updates = Vec::new();
        let flight = Flight::plan(self, pick, now, &mut updates);
        Some(Offer { flight, refusal, updates })
    }

    /// The second half, for the latest offer, whose updates the host has shared by itself.
    pub fn accept(&mut self, offer: Offer, now: Millis) -> Option<Dispatch> {
        let Offer { flight, refusal, updates } = offer;
        let request = self.waiting.0.pop_front()?;
        for update in &updates {
            self.apply(update, now);
        }
        flight.expect_silent_prefill(self);
        Some(Dispatch { request, flight, refusal })
    }
}
