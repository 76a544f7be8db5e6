//! The real router, fed as the filter and the agent feed it.

use hashbrown::HashMap;
use warmroute_core::change::Change;
use warmroute_core::fleet::{Fleet, Pool, Replica, ReplicaId, pool_id};
use warmroute_core::flight::Flight;
use warmroute_core::observation::{Health, Signals};
use warmroute_core::pick::Query;
use warmroute_core::request::{Api, Usage};
use warmroute_core::router::Router;

use super::{Micros, Picker, Prompt, Setup, Verdict};
use crate::engine::{Engine, Token};
use crate::workload::{MODEL, Workload};

/// The router's clock ticks once a turn. The engines are scraped every fifth turn, which is the
/// agent's default period, and the router hears of it one turn later.
const TURN_MS: u64 = 50;
const TURNS_A_SCRAPE: u64 = 5;

/// The gateways of one run.
pub(super) fn gateways(setup: &Setup, workload: &Workload) -> Vec<Box<dyn Picker>> {
    let gateway = |nth| Box::new(Gateway::new(nth as u64, setup, workload)) as Box<dyn Picker>;
    (0..setup.gateways.max(1)).map(gateway).collect()
}

struct Gateway {
    router: Router,
    replicas: Vec<Replica>,
    flights: HashMap<usize, Flight>,
    /// The last scrape, on its way to the router.
    scraped: Vec<Signals>,
    /// What the other gateways have not been told yet.
    changes: Vec<Change>,
    rng: fastrand::Rng,
}

impl Gateway {
    fn new(nth: u64, setup: &Setup, workload: &Workload) -> Self {
        let replica = |at| Replica { endpoint: format!("replica-{at}"), ..Replica::default() };
        let replicas: Vec<_> = (0..workload.speeds.len()).map(replica).collect();
        let pool = Pool {
            id: pool_id(MODEL),
            model: MODEL.to_owned(),
            replicas: replicas.clone(),
            ..Pool::default()
        };
        let mut router = Router::new(1 + nth);
        let settings = setup.settings.clone();
        router.set_fleet(Fleet { pools: vec![pool], settings }, 0);
        Self {
            router,
            replicas,
            flights: HashMap::new(),
            scraped: Vec::new(),
            changes: Vec::new(),
            rng: fastrand::Rng::with_seed(setup.seed.wrapping_add(nth)),
        }
    }
}

impl Picker for Gateway {
    fn arrive(&mut self, prompt: &Prompt, _: &[Engine], now: Micros) -> Option<Verdict> {
        let now = now / 1_000;
        let query = Query::new(prompt.facts(), Some(Api::Chat), self.rng.u64(..));
        let pick = self.router.pick(&Query { must_pick: true, ..query }, now);
        let endpoint = pick.decision.picked().map(|picked| &picked.endpoint);
        let chosen = self.replicas.iter().position(|replica| Some(&replica.endpoint) == endpoint);
        let predicted_tokens = pick.decision.picked().map_or(0, |picked| picked.cached_tokens);
        let flight = Flight::begin(&mut self.router, pick, now, &mut self.changes);
        self.flights.insert(prompt.id, flight);
        Some(chosen.map_or(Verdict::Shed, |replica| Verdict::Send { replica, predicted_tokens }))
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
        Some((now + TURN_MS) * 1_000)
    }

    fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    fn hear(&mut self, changes: &[Change], now: Micros) {
        changes.iter().for_each(|change| self.router.apply(change, now / 1_000));
    }
}

fn signals(replica: ReplicaId, engine: &Engine) -> Signals {
    Signals {
        replica,
        health: Health::Healthy,
        queue_depth: Some(engine.waiting()),
        active_requests: Some(engine.running()),
        kv_usage: Some(engine.kv_usage()),
        kv_capacity_tokens: Some(engine.costs().reported_tokens()),
        kv_block_tokens: Some(engine.costs().block_tokens),
        confidence: 1.0,
        age_ms: Some(TURN_MS),
        ..Signals::default()
    }
}
