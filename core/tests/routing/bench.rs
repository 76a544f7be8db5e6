//! A router with a clock that the test moves.

use serde_json::{Value, json};
use warmroute_core::Millis;
use warmroute_core::change::Change;
use warmroute_core::decision::{Decision, DecisionRecord};
use warmroute_core::fleet::{Fleet, Pool, Replica, ReplicaId, pool_id};
use warmroute_core::flight::Flight;
use warmroute_core::observation::{Health, Signals};
use warmroute_core::pick::{Pick, Query};
use warmroute_core::request::{Api, RequestFacts, Usage};
use warmroute_core::router::{Load, Router};
use warmroute_core::scan::Scanner;

pub(crate) fn endpoint(replica: usize) -> String {
    format!("127.0.0.1:{}", 8000 + replica)
}

pub(crate) fn id(replica: usize) -> ReplicaId {
    ReplicaId::of(&endpoint(replica), None)
}

pub(crate) fn pool(model: &str, replicas: impl IntoIterator<Item = usize>) -> Pool {
    let replica = |at| Replica { endpoint: endpoint(at), ..Replica::default() };
    let replicas = replicas.into_iter().map(replica).collect();
    Pool { id: pool_id(model), model: model.to_owned(), replicas, ..Pool::default() }
}

pub(crate) fn idle(replica: usize) -> Signals {
    Signals {
        replica: id(replica),
        health: Health::Healthy,
        queue_depth: Some(0),
        active_requests: Some(0),
        confidence: 1.0,
        age_ms: Some(0),
        ..Signals::default()
    }
}

pub(crate) fn text(seed: u64, bytes: usize) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(|| random.alphanumeric()).take(bytes).collect()
}

pub(crate) fn scan(body: &Value) -> RequestFacts {
    let mut scanner = Scanner::new(Some(Api::Chat));
    scanner.feed(body.to_string().as_bytes());
    scanner.finish()
}

pub(crate) fn chat_with(model: &str, turns: &[&str]) -> RequestFacts {
    let messages: Vec<_> =
        turns.iter().map(|turn| json!({"role": "user", "content": turn})).collect();
    scan(&json!({"model": model, "stream": true, "messages": messages}))
}

/// A one-message chat of about a quarter as many tokens as `bytes`.
pub(crate) fn chat(seed: u64, bytes: usize) -> RequestFacts {
    chat_with("m", &[&text(seed, bytes)])
}

/// The number of the replica that a decision picked.
pub(crate) fn picked(decision: &Decision) -> usize {
    let endpoint = &decision.picked().expect("a pick").endpoint;
    endpoint.rsplit(':').next().unwrap().parse::<usize>().unwrap() - 8000
}

pub(crate) struct Bench {
    pub(crate) router: Router,
    pub(crate) now: Millis,
    pub(crate) changes: Vec<Change>,
    seed: u64,
}

impl Bench {
    /// One pool, `m`, that no agent has reported on.
    pub(crate) fn unobserved(writer: u64, replicas: usize) -> Self {
        let mut bench =
            Self { router: Router::new(writer), now: 1_000_000, changes: Vec::new(), seed: 0 };
        bench.edit(|fleet| fleet.pools.push(pool("m", 0..replicas)));
        bench.wait(0);
        bench
    }

    /// One pool, `m`, of fresh and idle replicas.
    pub(crate) fn new(replicas: usize) -> Self {
        let mut bench = Self::unobserved(1, replicas);
        bench.observe((0..replicas).map(idle));
        bench
    }

    pub(crate) fn edit(&mut self, edit: impl FnOnce(&mut Fleet)) {
        let mut fleet = self.router.fleet().clone();
        edit(&mut fleet);
        self.router.set_fleet(fleet, self.now);
    }

    pub(crate) fn observe(&mut self, signals: impl IntoIterator<Item = Signals>) {
        self.router.observe(&Vec::from_iter(signals), self.now);
    }

    pub(crate) fn wait(&mut self, millis: Millis) {
        let until = self.now + millis;
        loop {
            self.now = until.min(self.now + 100);
            self.router.tick(self.now, &mut self.changes);
            if self.now == until {
                return;
            }
        }
    }

    pub(crate) fn load(&self, replica: usize) -> Load {
        self.router.load(id(replica))
    }

    pub(crate) fn pick_with<'a>(
        &mut self,
        facts: &'a RequestFacts,
        edit: impl FnOnce(&mut Query<'a>),
    ) -> Pick {
        self.seed += 1;
        let mut query = Query::new(facts, Some(Api::Chat), self.seed);
        edit(&mut query);
        self.router.pick(&query, self.now)
    }

    pub(crate) fn pick(&mut self, facts: &RequestFacts) -> Pick {
        self.pick_with(facts, |_| ())
    }

    /// The replicas that many draws pick, so that a test cannot pass by a lucky tie.
    pub(crate) fn picks(&mut self, facts: &RequestFacts) -> Vec<usize> {
        let picks: std::collections::BTreeSet<_> =
            (0..40).map(|_| picked(&self.pick(facts).decision)).collect();
        picks.into_iter().collect()
    }

    pub(crate) fn begin(&mut self, pick: Pick) -> Flight {
        Flight::begin(&mut self.router, pick, self.now, &mut self.changes)
    }

    pub(crate) fn start(&mut self, facts: &RequestFacts) -> Flight {
        let pick = self.pick(facts);
        self.begin(pick)
    }

    pub(crate) fn start_on(&mut self, replica: usize, facts: &RequestFacts) -> Flight {
        let only = |candidate: &str| candidate == endpoint(replica);
        let pick = self.pick_with(facts, |query| query.subset = Some(&only));
        self.begin(pick)
    }

    pub(crate) fn respond(&mut self, flight: &mut Flight, replica: usize, status: u16) {
        flight.responded(
            &mut self.router,
            Some(&endpoint(replica)),
            status,
            self.now,
            &mut self.changes,
        );
    }

    pub(crate) fn first_token(&mut self, flight: &mut Flight) {
        flight.first_token(&mut self.router, self.now, &mut self.changes);
    }

    pub(crate) fn finish(&mut self, flight: Flight, usage: Usage) -> DecisionRecord {
        flight.finish(&mut self.router, usage, self.now, &mut self.changes)
    }

    /// Lets the picked replica answer, and says which it was.
    pub(crate) fn complete(&mut self, mut flight: Flight, status: u16) -> usize {
        let replica = picked(flight.decision());
        self.respond(&mut flight, replica, status);
        self.first_token(&mut flight);
        self.finish(flight, Usage::default());
        replica
    }

    pub(crate) fn serve(&mut self, facts: &RequestFacts) -> usize {
        let flight = self.start(facts);
        self.complete(flight, 200)
    }

    pub(crate) fn serve_on(&mut self, replica: usize, facts: &RequestFacts) {
        let flight = self.start_on(replica, facts);
        self.complete(flight, 200);
    }

    /// The tokens of `facts` that `replica` is predicted to hold.
    pub(crate) fn cached_on(&mut self, replica: usize, facts: &RequestFacts) -> u32 {
        let only = |candidate: &str| candidate == endpoint(replica);
        let pick = self.pick_with(facts, |query| query.subset = Some(&only));
        pick.decision.picked().expect("a pick").cached_tokens
    }
}
