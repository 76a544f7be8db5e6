//! The routing core as a `wasm32-wasip2` component, for routers that are not Envoy. It is empty on
//! any other target.

#![cfg(target_env = "p2")]

mod convert;

#[allow(unsafe_code, missing_docs, unreachable_pub, reason = "generated")]
mod bindings {
    use crate::Component;

    wit_bindgen::generate!({ path: "warmroute.wit" });
    export!(Component);
}

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use warmroute_core::Millis;
use warmroute_core::change::Change;
use warmroute_core::decision::Decision;
use warmroute_core::fleet::Fleet;
use warmroute_core::flight::Flight;
use warmroute_core::pick::{Pick, Query};
use warmroute_core::request::{Usage, id_hash};
use warmroute_core::router::Router;
use warmroute_core::scan::Scanner;
use warmroute_core::settings::Settings;

use crate::bindings::exports::warmroute::router::{contract, pick};

struct Component;

impl pick::Guest for Component {
    type Router = RouterHandle;
    type Flight = FlightHandle;

    fn scan(api: Option<contract::Api>, body: Vec<u8>) -> contract::RequestFacts {
        let mut scanner = Scanner::new(api.map(Into::into));
        scanner.feed(&body);
        scanner.finish().into()
    }

    fn default_settings() -> contract::Settings {
        Settings::default().into()
    }
}

struct Shared {
    router: RefCell<Router>,
    /// The last time given, for a flight that is dropped.
    now: Cell<Millis>,
}

impl Shared {
    /// This router has no peers, so the changes that it would share are let go.
    fn act<T>(&self, now: Millis, act: impl FnOnce(&mut Router, &mut Vec<Change>) -> T) -> T {
        self.now.set(now);
        act(&mut self.router.borrow_mut(), &mut Vec::new())
    }

    fn pick(&self, query: pick::Query, now: Millis) -> Pick {
        let facts = query.facts.into();
        let query = Query {
            model: query.model.as_deref(),
            session: query.session.map(|id| id_hash(id.as_bytes())),
            prompt_tokens: query.prompt_tokens,
            must_pick: query.must_pick,
            ..Query::new(&facts, query.api.map(Into::into), query.seed)
        };
        self.router.borrow().pick(&query, now)
    }
}

struct RouterHandle(Rc<Shared>);

impl pick::GuestRouter for RouterHandle {
    fn new() -> Self {
        // The writer's id only has to differ from its peers'.
        Self(Rc::new(Shared { router: RefCell::new(Router::new(1)), now: Cell::new(0) }))
    }

    fn set_fleet(&self, pools: Vec<contract::Pool>, settings: contract::Settings, now: Millis) {
        let pools = pools.into_iter().map(Into::into).collect();
        self.0.act(now, |router, _| {
            router.set_fleet(Fleet { pools, settings: settings.into() }, now)
        });
    }

    fn observe(&self, observations: Vec<contract::Observation>, now: Millis) {
        let signals: Vec<_> = observations.into_iter().map(Into::into).collect();
        self.0.act(now, |router, _| router.observe(&signals, now));
    }

    fn tick(&self, now: Millis) {
        self.0.act(now, |router, out| router.tick(now, out));
    }

    fn pick(&self, query: pick::Query, now: Millis) -> contract::Decision {
        self.0.pick(query, now).decision.into()
    }

    fn begin(&self, query: pick::Query, now: Millis) -> pick::Flight {
        let pick = self.0.pick(query, now);
        let flight = self.0.act(now, |router, out| Flight::begin(router, pick, now, out));
        pick::Flight::new(FlightHandle {
            shared: self.0.clone(),
            decision: flight.decision().clone(),
            flight: RefCell::new(Some(flight)),
        })
    }
}

struct FlightHandle {
    shared: Rc<Shared>,
    decision: Decision,
    /// `None` once it has finished, after which calls do nothing.
    flight: RefCell<Option<Flight>>,
}

impl FlightHandle {
    fn act(&self, now: Millis, act: impl FnOnce(&mut Flight, &mut Router, &mut Vec<Change>)) {
        if let Some(flight) = self.flight.borrow_mut().as_mut() {
            self.shared.act(now, |router, out| act(flight, router, out));
        }
    }
}

impl pick::GuestFlight for FlightHandle {
    fn decision(&self) -> contract::Decision {
        self.decision.clone().into()
    }

    fn responded(&self, endpoint: Option<String>, status: u16, now: Millis) {
        let endpoint = endpoint.as_deref();
        self.act(now, |flight, router, out| flight.responded(router, endpoint, status, now, out));
    }

    fn first_token(&self, now: Millis) {
        self.act(now, |flight, router, out| flight.first_token(router, now, out));
    }

    fn stored(&self, response_id: String, now: Millis) {
        let response = id_hash(response_id.as_bytes());
        self.act(now, |flight, router, out| flight.stored(router, response, now, out));
    }

    fn finish(&self, prompt_tokens: Option<u32>, now: Millis) {
        if let Some(flight) = self.flight.take() {
            let usage = Usage { prompt_tokens, ..Usage::default() };
            self.shared.act(now, |router, out| flight.finish(router, usage, now, out));
        }
    }
}

impl Drop for FlightHandle {
    fn drop(&mut self) {
        pick::GuestFlight::finish(self, None, self.shared.now.get());
    }
}
