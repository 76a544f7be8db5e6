//! Drives exchanges on a bench, as a host does.

use std::sync::atomic::{AtomicU64, Ordering};

use warmroute_core::decision::DecisionRecord;
use warmroute_core::exchange::{
    Arrival, Body, End, Exchange, Fallback, ReplyEvent, Response, Subset,
};
use warmroute_core::head::Head;
use warmroute_core::request::{RequestFacts, Usage};

use crate::bench::*;

#[derive(Debug)]
struct Only(String);

impl Subset for Only {
    fn allows(&self, endpoint: &str) -> bool {
        endpoint == self.0
    }
}

/// A request that has been read, and has not been dispatched.
pub(crate) struct Waiting {
    pub(crate) id: u64,
    pub(crate) exchange: Exchange,
}

pub(crate) fn replica_of(exchange: &Exchange) -> usize {
    picked(exchange.decision().unwrap())
}

impl Bench {
    fn open(
        &mut self,
        facts: &RequestFacts,
        headers: &[(&str, &str)],
        on: Option<usize>,
    ) -> Waiting {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        let all = [(":path", "/v1/chat/completions")].into_iter().chain(headers.iter().copied());
        let all = all.map(|(name, value)| (name.as_bytes(), value.as_bytes()));
        let head = Head::read(all, &self.router.fleet().settings, |_| true).unwrap();
        let mut arrival = Arrival::new(id, head, Fallback::HostBalancer, self.now);
        arrival.subset = on.map(|replica| Box::new(Only(endpoint(replica))) as _);
        let body = Body::Scanned(facts.clone());
        Waiting { id, exchange: Exchange::open(arrival, body, &mut self.router, self.now).0 }
    }

    pub(crate) fn arrive(&mut self, facts: &RequestFacts, headers: &[(&str, &str)]) -> Waiting {
        self.open(facts, headers, None)
    }

    /// Takes out of `waiting` the request that is dispatched next, if any is.
    pub(crate) fn next(&mut self, waiting: &mut Vec<Waiting>) -> Option<Exchange> {
        let dispatch = self.router.dispatch(self.now)?;
        let at = waiting.iter().position(|it| it.id == dispatch.id()).unwrap();
        let mut exchange = waiting.remove(at).exchange;
        exchange.dispatched(dispatch, &mut self.router, self.now);
        Some(exchange)
    }

    pub(crate) fn send_with(&mut self, facts: &RequestFacts, headers: &[(&str, &str)]) -> Exchange {
        let waiting = self.arrive(facts, headers);
        self.next(&mut vec![waiting]).expect("no wait")
    }

    pub(crate) fn send(&mut self, facts: &RequestFacts) -> Exchange {
        self.send_with(facts, &[])
    }

    pub(crate) fn send_to(&mut self, replica: usize, facts: &RequestFacts) -> Exchange {
        let waiting = self.open(facts, &[], Some(replica));
        self.next(&mut vec![waiting]).expect("no wait")
    }

    pub(crate) fn headers(&mut self, exchange: &mut Exchange, status: u16) {
        let from = endpoint(replica_of(exchange));
        exchange.responded(&Response::new(Some(&from), status), &mut self.router, self.now);
    }

    pub(crate) fn chunk(&mut self, exchange: &mut Exchange, text: &str) {
        for event in exchange.read_reply(text.as_bytes()) {
            exchange.on_reply(event, &mut self.router, self.now);
        }
    }

    pub(crate) fn end(&mut self, mut exchange: Exchange, end: End) -> DecisionRecord {
        exchange.end(end, &mut self.router, self.now, 0).unwrap()
    }

    /// Lets the picked replica give a whole response.
    pub(crate) fn answer(&mut self, mut exchange: Exchange, status: u16) -> DecisionRecord {
        self.headers(&mut exchange, status);
        exchange.on_reply(ReplyEvent::FirstToken, &mut self.router, self.now);
        self.end(exchange, End::Complete)
    }

    /// Serves it, with the router as its own agent.
    pub(crate) fn serve_and_learn(
        &mut self,
        mut exchange: Exchange,
        usage: Usage,
    ) -> DecisionRecord {
        exchange.on_reply(ReplyEvent::Usage(usage), &mut self.router, self.now);
        let record = self.answer(exchange, 200);
        self.router.learn(&record, self.now);
        record
    }

    pub(crate) fn tell(&mut self, peer: &mut Bench) {
        for update in self.router.updates() {
            peer.router.update(&update, peer.now);
        }
    }
}
