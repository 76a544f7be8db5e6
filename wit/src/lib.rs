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
use warmroute_core::decision::Decision;
use warmroute_core::exchange::{End, Exchange, ReplyEvent, Response};
use warmroute_core::fleet::Fleet;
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
    fn act<T>(&self, now: Millis, act: impl FnOnce(&mut Router) -> T) -> T {
        self.now.set(now);
        let router = &mut self.router.borrow_mut();
        let result = act(router);
        router.updates().for_each(drop);
        result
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
        self.0.act(now, |router| router.set_fleet(Fleet { pools, settings: settings.into() }, now));
    }

    fn observe(&self, observations: Vec<contract::Observation>, now: Millis) {
        let signals: Vec<_> = observations.into_iter().map(Into::into).collect();
        self.0.act(now, |router| router.observe(&signals, now));
    }

    fn tick(&self, now: Millis) {
        self.0.act(now, |router| router.advance(now));
    }

    fn pick(&self, query: pick::Query, now: Millis) -> contract::Decision {
        self.0.pick(query, now).decision.into()
    }

    fn begin(&self, query: pick::Query, now: Millis) -> pick::Flight {
        let pick = self.0.pick(query, now);
        let decision = pick.decision.clone();
        let exchange = RefCell::new(self.0.act(now, |router| Exchange::sent(pick, router, now)));
        pick::Flight::new(FlightHandle { shared: self.0.clone(), decision, exchange })
    }
}

struct FlightHandle {
    shared: Rc<Shared>,
    decision: Decision,
    exchange: RefCell<Exchange>,
}

impl FlightHandle {
    fn act<T>(&self, now: Millis, act: impl FnOnce(&mut Exchange, &mut Router) -> T) {
        self.shared.act(now, |router| act(&mut self.exchange.borrow_mut(), router));
    }

    fn on_reply(&self, event: ReplyEvent, now: Millis) {
        self.act(now, |exchange, router| exchange.on_reply(event, router, now));
    }
}

impl pick::GuestFlight for FlightHandle {
    fn decision(&self) -> contract::Decision {
        self.decision.clone().into()
    }

    fn responded(&self, endpoint: Option<String>, status: u16, now: Millis) {
        let response = Response::new(endpoint.as_deref(), status);
        self.act(now, |exchange, router| exchange.responded(&response, router, now));
    }

    fn first_token(&self, now: Millis) {
        self.on_reply(ReplyEvent::FirstToken, now);
    }

    fn stored(&self, response_id: String, now: Millis) {
        self.on_reply(ReplyEvent::Stored(id_hash(response_id.as_bytes())), now);
    }

    fn finish(&self, prompt_tokens: Option<u32>, now: Millis) {
        self.on_reply(ReplyEvent::Usage(Usage { prompt_tokens, ..Usage::default() }), now);
        // There is no agent, so this router learns by itself.
        self.act(now, |exchange, router| {
            if let Some(record) = exchange.end(End::Complete, router, now, now) {
                router.learn(&record, now);
            }
        });
    }
}

impl Drop for FlightHandle {
    fn drop(&mut self) {
        pick::GuestFlight::finish(self, None, self.shared.now.get());
    }
}
