//! The real router, fed as the filter and the agent feed it.

use std::cell::RefCell;
use std::rc::Rc;

use hashbrown::HashMap;
use warmroute_core::admission::Tenant;
use warmroute_core::estimates::{EngineReport, Estimates};
use warmroute_core::exchange::{
    Action, Arrival, Body, End, Exchange, Fallback, ReplyEvent, Response,
};
use warmroute_core::fleet::{Fleet, Pool, Replica, ReplicaId, pool_id};
use warmroute_core::head::Head;
use warmroute_core::observation::{Health, Signals};
use warmroute_core::request::Usage;
use warmroute_core::router::Router;
use warmroute_core::update::Update;
use warmroute_core::{Millis, headers};

use super::{Micros, Picker, Prompt, Released, Setup, Verdict};
use crate::engine::{Engine, Token};
use crate::workload::{MODEL, Workload};

/// The router's clock ticks once a turn. The engines are scraped every fifth turn, which is the
/// agent's default period, and the router hears of it one turn later.
const TURN_MS: u64 = 50;
const TURNS_A_SCRAPE: u64 = 5;
/// The filter's timer while it holds requests.
const FAST_TICK_MS: u64 = 5;

/// The gateways of one run.
pub(super) fn gateways(setup: &Setup, workload: &Workload) -> Vec<Box<dyn Picker>> {
    let fleet = fleet(setup, workload);
    let count = setup.gateways.max(1);
    let router = |writer| {
        let mut router = Router::new(writer);
        router.set_fleet(fleet.clone(), 0);
        router
    };
    let agent = Rc::new(RefCell::new(Agent {
        router: router(0),
        gateways: count as u32,
        scraped_at: None,
        signals: Vec::new(),
        estimates: Estimates::default(),
    }));
    let gateway = |nth: u64| -> Box<dyn Picker> {
        Box::new(Gateway {
            router: router(1 + nth),
            agent: Rc::clone(&agent),
            exchanges: HashMap::new(),
            rng: fastrand::Rng::with_seed(setup.seed.wrapping_add(nth)),
        })
    };
    (0..count as u64).map(gateway).collect()
}

fn fleet(setup: &Setup, workload: &Workload) -> Fleet {
    let replica = |at| Replica { endpoint: format!("replica-{at}"), ..Replica::default() };
    let replicas = (0..workload.speeds.len()).map(replica).collect();
    let pool = Pool { id: pool_id(MODEL), model: MODEL.to_owned(), replicas, ..Pool::default() };
    let mut settings = setup.settings.clone();
    (settings.queue.enabled, settings.queue.trust_tenant_headers) = (setup.queue, true);
    for named in workload.tenants() {
        let mut tenant = Tenant::new(named.name);
        tenant.weight = named.weight.into();
        settings.queue.tenants.push(tenant);
    }
    Fleet { pools: vec![pool], settings }
}

fn replicas(router: &Router) -> &[Replica] {
    &router.fleet().pools[0].replicas
}

/// Scrapes the engines, and learns from every gateway's records.
struct Agent {
    router: Router,
    gateways: u32,
    scraped_at: Option<Millis>,
    signals: Vec<Signals>,
    estimates: Estimates,
}

impl Agent {
    fn scrape(&mut self, engines: &[Engine], now: Millis) {
        if self.scraped_at.replace(now) == Some(now) {
            return;
        }
        let ids = Vec::from_iter(replicas(&self.router).iter().map(Replica::id));
        self.signals = ids.iter().zip(engines).map(|(id, engine)| signals(*id, engine)).collect();
        self.router.observe(&self.signals, now);
        for (id, engine) in ids.into_iter().zip(engines) {
            let (costs, mut report) = (engine.costs(), EngineReport::default());
            report.gpu_tokens = costs.reports_second_tier.then_some(costs.kv_tokens);
            self.router.note_engine(id, &report, now);
        }
        self.estimates = self.router.estimates(self.gateways);
    }
}

struct Gateway {
    router: Router,
    agent: Rc<RefCell<Agent>>,
    exchanges: HashMap<usize, Exchange>,
    rng: fastrand::Rng,
}

impl Picker for Gateway {
    fn arrive(&mut self, prompt: &Prompt, _: &[Engine], now: Micros) -> Option<Verdict> {
        let all = [
            (":path", "/v1/chat/completions"),
            (headers::CLASS, prompt.request.class.unwrap_or_default()),
            (headers::TENANT, prompt.request.tenant.map_or("", |tenant| tenant.name)),
        ];
        let all = all.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes()));
        let head = Head::read(all, &self.router.fleet().settings, |_| true).unwrap_or_default();
        let arrival = Arrival::new(prompt.id as u64, head, Fallback::BestEffort, self.rng.u64(..));
        let body = Body::Scanned(prompt.facts().clone());
        let (exchange, _) = Exchange::open(arrival, body, &mut self.router, now / 1_000);
        self.exchanges.insert(prompt.id, exchange);
        None
    }

    fn release(&mut self, _: &[Prompt], _: &[Engine], now: Micros) -> Option<Released> {
        let now = now / 1_000;
        let dispatch = self.router.dispatch(now)?;
        let id = dispatch.id() as usize;
        let exchange = self.exchanges.get_mut(&id)?;
        if let Action::Answer(_) = exchange.dispatched(dispatch, &mut self.router, now) {
            self.exchanges.remove(&id)?.end(End::Complete, &mut self.router, now, now);
            return Some(Released { id, verdict: Verdict::Shed });
        }
        let picked = exchange.decision()?.picked()?;
        let replica =
            replicas(&self.router).iter().position(|it| it.endpoint == picked.endpoint)?;
        let verdict = Verdict::Send { replica, predicted_tokens: picked.cached_tokens };
        Some(Released { id, verdict })
    }

    fn first_token(&mut self, prompt: &Prompt, replica: usize, now: Micros) {
        if let Some(exchange) = self.exchanges.get_mut(&prompt.id) {
            let (endpoint, now) = (replicas(&self.router)[replica].endpoint.clone(), now / 1_000);
            exchange.responded(&Response::new(Some(&endpoint), 200), &mut self.router, now);
            exchange.on_reply(ReplyEvent::FirstToken, &mut self.router, now);
        }
    }

    fn finish(&mut self, prompt: &Prompt, _: usize, last: Option<Token>, now: Micros) {
        let Some(mut exchange) = self.exchanges.remove(&prompt.id) else { return };
        let event = last.map_or(ReplyEvent::Error(400), |token| {
            ReplyEvent::Usage(Usage {
                prompt_tokens: Some(prompt.tokens),
                cached_tokens: Some(token.cached_tokens),
                output_tokens: Some(token.index + 1),
                cached_blocks: None,
            })
        });
        let now = now / 1_000;
        exchange.on_reply(event, &mut self.router, now);
        if let Some(record) = exchange.end(End::Complete, &mut self.router, now, now) {
            self.agent.borrow_mut().router.learn(&record, now);
        }
    }

    fn scrape(&mut self, engines: &[Engine], now: Micros) -> Option<Micros> {
        let now = now / 1_000;
        if now.is_multiple_of(TURN_MS) {
            let (agent, turn) = (&mut self.agent.borrow_mut(), now / TURN_MS % TURNS_A_SCRAPE);
            if turn == 0 {
                agent.scrape(engines, now);
            }
            // The gateway is taken to have been up before the first request.
            if now == 0 || turn == 1 {
                self.router.observe(&agent.signals, now);
                self.router.set_estimates(&agent.estimates, now);
            }
            self.router.advance(now);
        }
        Some((now + FAST_TICK_MS) * 1_000)
    }

    fn take_changes(&mut self) -> Vec<Update> {
        self.router.updates().collect()
    }

    fn hear(&mut self, updates: &[Update], now: Micros) {
        updates.iter().for_each(|update| self.router.update(update, now / 1_000));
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
