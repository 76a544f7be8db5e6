//! The real router, fed as the filter and the agent feed it.

use hashbrown::HashMap;
use warmroute_core::change::Change;
use warmroute_core::fleet::{Fleet, Pool, Replica, ReplicaId, pool_id};
use warmroute_core::flight::Flight;
use warmroute_core::observation::{Health, Signals};
use warmroute_core::pick::Query;
use warmroute_core::request::{Api, Usage};
use warmroute_core::router::Router;
use warmroute_core::settings::{Settings, Weights};

use super::{Micros, Picker, Prompt};
use crate::engine::{Engine, Token};
use crate::workload::MODEL;

/// The router's clock ticks once a turn. The engines are scraped every fifth turn, which is the
/// agent's default period, and the router hears of it one turn later.
const TURN_MS: u64 = 50;
const TURNS_A_SCRAPE: u64 = 5;

pub(super) struct Gateway {
    router: Router,
    replicas: Vec<Replica>,
    flights: HashMap<usize, Flight>,
    /// The last scrape, on its way to the router.
    scraped: Vec<Signals>,
    /// What other gateways would be told. There are none.
    changes: Vec<Change>,
    rng: fastrand::Rng,
}

impl Gateway {
    pub(super) fn new(count: usize, weights: Weights, seed: u64) -> Self {
        let replica = |at| Replica { endpoint: format!("replica-{at}"), ..Replica::default() };
        let replicas: Vec<_> = (0..count).map(replica).collect();
        let pool = Pool {
            id: pool_id(MODEL),
            model: MODEL.to_owned(),
            replicas: replicas.clone(),
            ..Pool::default()
        };
        let mut router = Router::new(1);
        let settings = Settings { weights, ..Settings::default() };
        router.set_fleet(Fleet { pools: vec![pool], settings }, 0);
        Self {
            router,
            replicas,
            flights: HashMap::new(),
            scraped: Vec::new(),
            changes: Vec::new(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }
}

impl Picker for Gateway {
    fn pick(&mut self, prompt: &Prompt, _: &[Engine], now: Micros) -> usize {
        let now = now / 1_000;
        let query = Query::new(&prompt.facts, Some(Api::Chat), self.rng.u64(..));
        let pick = self.router.pick(&Query { must_pick: true, ..query }, now);
        let endpoint = pick.decision.picked().map(|picked| &picked.endpoint);
        let chosen = self.replicas.iter().position(|replica| Some(&replica.endpoint) == endpoint);
        let flight = Flight::begin(&mut self.router, pick, now, &mut self.changes);
        self.flights.insert(prompt.id, flight);
        chosen.expect("a pool of healthy replicas without limits always has a candidate")
    }

    fn first_token(&mut self, prompt: &Prompt, replica: usize, now: Micros) {
        if let Some(flight) = self.flights.get_mut(&prompt.id) {
            let (endpoint, now) = (self.replicas[replica].endpoint.as_str(), now / 1_000);
            flight.responded(&mut self.router, Some(endpoint), 200, now, &mut self.changes);
            flight.first_token(&mut self.router, now, &mut self.changes);
        }
    }

    fn finish(&mut self, prompt: &Prompt, _: usize, last: Option<Token>, now: Micros) {
        let usage = last.map(|token| Usage {
            prompt_tokens: Some(prompt.tokens),
            cached_tokens: Some(token.cached_tokens),
            output_tokens: Some(token.index + 1),
            cached_blocks: None,
        });
        if let Some(flight) = self.flights.remove(&prompt.id) {
            let usage = usage.unwrap_or_default();
            flight.finish(&mut self.router, usage, now / 1_000, &mut self.changes);
        }
    }

    fn scrape(&mut self, engines: &[Engine], now: Micros) -> Option<Micros> {
        let now = now / 1_000;
        if (now / TURN_MS).is_multiple_of(TURNS_A_SCRAPE) {
            let ids = self.replicas.iter().map(Replica::id);
            self.scraped = ids.zip(engines).map(|(id, engine)| signals(id, engine)).collect();
        }
        // The gateway is taken to have been up before the first request.
        if now == 0 || now / TURN_MS % TURNS_A_SCRAPE == 1 {
            self.router.observe(&self.scraped, now);
        }
        self.router.tick(now, &mut self.changes);
        self.changes.clear();
        Some((now + TURN_MS) * 1_000)
    }
}

fn signals(replica: ReplicaId, engine: &Engine) -> Signals {
    Signals {
        replica,
        health: Health::Healthy,
        queue_depth: Some(engine.waiting()),
        active_requests: Some(engine.running()),
        kv_usage: Some(engine.kv_usage()),
        kv_capacity_tokens: Some(engine.costs().kv_tokens),
        kv_block_tokens: Some(engine.costs().block_tokens),
        confidence: 1.0,
        age_ms: Some(TURN_MS),
        ..Signals::default()
    }
}
