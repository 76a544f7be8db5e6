//! The real router, fed as the filter and the agent feed it.

use hashbrown::HashMap;
use warmroute_core::change::Change;
use warmroute_core::exchange::{Action, Arrival, Body, Exchange, Fallback, ReplyEvent};
use warmroute_core::fleet::{Fleet, Pool, Replica, ReplicaId, pool_id};
use warmroute_core::head::Head;
use warmroute_core::observation::{Health, Signals};
use warmroute_core::request::{Api, Usage};
use warmroute_core::router::Router;

use super::{Micros, Picker, Prompt, Released, Setup, Verdict};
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
    exchanges: HashMap<usize, Exchange>,
    /// The last scrape, on its way to the router.
    scraped: Vec<Signals>,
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
            exchanges: HashMap::new(),
            scraped: Vec::new(),
            rng: fastrand::Rng::with_seed(setup.seed.wrapping_add(nth)),
        }
    }
}

impl Picker for Gateway {
    fn arrive(&mut self, prompt: &Prompt, _: &[Engine], _: Micros) -> Option<Verdict> {
        let mut head = Head::default();
        head.api = Some(Api::Chat);
        let arrival = Arrival::new(prompt.id as u64, head, Fallback::BestEffort, self.rng.u64(..));
        let body = Body::Scanned(prompt.facts().clone());
        self.exchanges.insert(prompt.id, Exchange::open(arrival, body, &mut self.router));
        None
    }

    fn release(&mut self, _: &[Prompt], _: &[Engine], now: Micros) -> Option<Released> {
        let now = now / 1_000;
        let dispatch = self.router.dispatch(now)?;
        let id = dispatch.id() as usize;
        let exchange = self.exchanges.get_mut(&id)?;
        if let Action::Answer(_) = exchange.dispatched(dispatch, &mut self.router, now) {
            exchange.end(&mut self.router, now, now);
            return Some(Released { id, verdict: Verdict::Shed });
        }
        let picked = exchange.decision()?.picked()?;
        let replica = self.replicas.iter().position(|it| it.endpoint == picked.endpoint)?;
        let verdict = Verdict::Send { replica, predicted_tokens: picked.cached_tokens };
        Some(Released { id, verdict })
    }

    fn first_token(&mut self, prompt: &Prompt, replica: usize, now: Micros) {
        if let Some(exchange) = self.exchanges.get_mut(&prompt.id) {
            let (endpoint, now) = (self.replicas[replica].endpoint.as_str(), now / 1_000);
            exchange.responded(Some(endpoint), 200, &mut self.router, now);
            exchange.on_reply(ReplyEvent::FirstToken, &mut self.router, now);
        }
    }

    fn finish(&mut self, prompt: &Prompt, _: usize, last: Option<Token>, now: Micros) {
        let usage = last.map(|token| Usage {
            prompt_tokens: Some(prompt.tokens),
            cached_tokens: Some(token.cached_tokens),
            output_tokens: Some(token.index + 1),
            cached_blocks: None,
        });
        if let Some(mut exchange) = self.exchanges.remove(&prompt.id) {
            let (usage, now) = (ReplyEvent::Usage(usage.unwrap_or_default()), now / 1_000);
            exchange.on_reply(usage, &mut self.router, now);
            exchange.end(&mut self.router, now, now);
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
        self.router.advance(now);
        Some((now + TURN_MS) * 1_000)
    }

    fn take_changes(&mut self) -> Vec<Change> {
        self.router.updates().collect()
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
