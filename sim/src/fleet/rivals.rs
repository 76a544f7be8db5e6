//! Other routers' rules, with their default constants and the view of the fleet that each has.

use fastrand::Rng;
use hashbrown::HashMap;

use super::prefixes::SentBlocks;
use super::{BLOCK_TOKENS, Micros, Picker, Prompt, Rule, Verdict};
use crate::engine::{Costs, Engine, Token};
use crate::workload::BYTES_PER_TOKEN;

const BLEND_SCRAPE_PERIOD: Micros = 50_000;
const STICKY_MATCH: f64 = 0.8;
const STICKY_PENALTY_SECONDS: f64 = 18.0;
const CACHE_AWARE_MATCH: f64 = 0.3;
const CACHE_AWARE_GAP: u32 = 64;
const CACHE_AWARE_RATIO: f64 = 1.5;
/// The cache-aware tree knows nothing of the engine's capacity.
const CACHE_AWARE_TREE_BYTES: u64 = 1 << 26;

/// What a router knows of one replica.
struct View {
    requests: u32,
    pending_tokens: u32,
    sent: SentBlocks,
    /// Dynamo's count of the requests in flight that hold each block.
    active_blocks: HashMap<u64, u32>,
    scraped_queue: u32,
    scraped_kv_usage: f64,
}

pub(super) struct Rival {
    rule: Rule,
    costs: Costs,
    views: Vec<View>,
    /// The uncached tokens charged for each request that has no first token yet.
    pending: HashMap<usize, u32>,
    picks: usize,
    rng: Rng,
}

impl Rival {
    pub(super) fn new(rule: Rule, replicas: usize, costs: Costs, seed: u64) -> Self {
        let index_tokens = match rule {
            Rule::CacheAware => CACHE_AWARE_TREE_BYTES / BYTES_PER_TOKEN as u64,
            _ => costs.reported_tokens(),
        };
        let view = |_| View {
            requests: 0,
            pending_tokens: 0,
            sent: SentBlocks::new(index_tokens / u64::from(BLOCK_TOKENS)),
            active_blocks: HashMap::new(),
            scraped_queue: 0,
            scraped_kv_usage: 0.0,
        };
        let views = (0..replicas).map(view).collect();
        Self { rule, costs, views, pending: HashMap::new(), picks: 0, rng: Rng::with_seed(seed) }
    }

    /// The prompt's tokens that it takes each replica not to hold.
    pub(super) fn uncached(&self, prompt: &Prompt, engines: &[Engine]) -> Vec<u32> {
        let uncached = self.views.iter().zip(engines).map(|(view, engine)| {
            let blocks = match self.rule {
                // Both follow the engines' KV events, which tell of either tier.
                Rule::Dynamo | Rule::Lmetric => engine.reusable_blocks(&prompt.blocks),
                _ => view.sent.matched(&prompt.blocks),
            };
            prompt.tokens - blocks as u32 * BLOCK_TOKENS
        });
        uncached.collect()
    }

    /// The uncached tokens, with no first token yet, on the replica that has the fewest.
    pub(super) fn least_pending_tokens(&self) -> u32 {
        self.extremes(|view| view.pending_tokens).0
    }

    /// Each replica's cost under the rule; the lowest wins.
    fn costs(&mut self, prompt: &Prompt, uncached: &[u32], engines: &[Engine]) -> Vec<f64> {
        let count = self.views.len();
        let only = |chosen| (0..count).map(|at| f64::from(at != chosen)).collect();
        let matched = |at: usize| 1.0 - f64::from(uncached[at]) / f64::from(prompt.tokens);
        let views = self.views.iter().enumerate();
        match self.rule {
            Rule::Warmroute | Rule::RoundRobin => only(self.picks % count),
            Rule::LeastRequest => {
                let [a, b] = [(); 2].map(|()| self.rng.usize(..count));
                only(if self.views[b].requests < self.views[a].requests { b } else { a })
            }
            Rule::Blend => {
                let (least, most) = self.extremes(|view| view.scraped_queue);
                let score = |(at, view): (usize, &View)| {
                    let queue =
                        f64::from(most - view.scraped_queue) / f64::from((most - least).max(1));
                    -(3.0 * matched(at) + 2.0 * queue + 2.0 * (1.0 - view.scraped_kv_usage))
                };
                views.map(score).collect()
            }
            Rule::LlmdSticky => {
                let least_pending = |warm: bool| {
                    let group =
                        views.clone().filter(|(at, _)| (matched(*at) >= STICKY_MATCH) == warm);
                    group.map(|(_, view)| f64::from(view.pending_tokens)).reduce(f64::min)
                };
                // Its guides say to measure the prefill rate, so it gets the true one.
                let allowance = STICKY_PENALTY_SECONDS * self.costs.prefill_tokens_per_second;
                let sticky = least_pending(true).is_some_and(|warm| {
                    least_pending(false).is_none_or(|cold| warm - cold <= allowance)
                });
                let cost = |(at, view): (usize, &View)| match sticky && matched(at) < STICKY_MATCH {
                    true => f64::INFINITY,
                    false => f64::from(view.pending_tokens) + f64::from(uncached[at]),
                };
                views.map(cost).collect()
            }
            Rule::Dynamo => {
                let cost = |(at, view): (usize, &View)| {
                    let prefill = f64::from(view.pending_tokens) + f64::from(uncached[at]);
                    let active = &view.active_blocks;
                    let shared = prompt.blocks.partition_point(|hash| active.contains_key(hash));
                    let decode = active.len() + prompt.blocks.len() - shared;
                    prefill / f64::from(BLOCK_TOKENS) + decode as f64
                };
                views.map(cost).collect()
            }
            Rule::CacheAware => {
                let (least, most) = self.extremes(|view| view.requests);
                let imbalanced = most - least > CACHE_AWARE_GAP
                    && f64::from(most) > CACHE_AWARE_RATIO * f64::from(least);
                let best = (0..count).map(matched).fold(0.0, f64::max);
                let follow = !imbalanced && best > CACHE_AWARE_MATCH;
                let cost = |(at, view): (usize, &View)| match follow && matched(at) < best {
                    true => f64::INFINITY,
                    false => f64::from(view.requests),
                };
                views.map(cost).collect()
            }
            // As in its paper, the engines report every step, so it sees all traffic without lag.
            Rule::Lmetric => {
                let cost = |(engine, &uncached): (&Engine, &u32)| {
                    (engine.backlog_tokens() as f64 + f64::from(uncached))
                        * f64::from(engine.running() + engine.waiting() + 1)
                };
                engines.iter().zip(uncached).map(cost).collect()
            }
        }
    }

    fn extremes(&self, of: impl Fn(&View) -> u32) -> (u32, u32) {
        let values = self.views.iter().map(of);
        values.fold((u32::MAX, 0), |(least, most), value| (least.min(value), most.max(value)))
    }

    fn keeps_an_index(&self) -> bool {
        matches!(self.rule, Rule::Blend | Rule::LlmdSticky | Rule::CacheAware)
    }
}

impl Picker for Rival {
    fn arrive(&mut self, prompt: &Prompt, engines: &[Engine], _: Micros) -> Option<Verdict> {
        let uncached = self.uncached(prompt, engines);
        let costs = self.costs(prompt, &uncached, engines);
        let lowest = costs.iter().copied().fold(f64::INFINITY, f64::min);
        let tied: Vec<usize> = (0..costs.len()).filter(|&at| costs[at] <= lowest).collect();
        let chosen = self.rng.choice(tied).unwrap_or_default();

        self.picks += 1;
        self.pending.insert(prompt.id, uncached[chosen]);
        if self.keeps_an_index() {
            self.views[chosen].sent.remember(&prompt.blocks);
        }
        let view = &mut self.views[chosen];
        view.requests += 1;
        view.pending_tokens = view.pending_tokens.saturating_add(uncached[chosen]);
        if self.rule == Rule::Dynamo {
            prompt
                .blocks
                .iter()
                .for_each(|&hash| *view.active_blocks.entry(hash).or_default() += 1);
        }
        Some(Verdict::Send { replica: chosen, predicted_tokens: prompt.tokens - uncached[chosen] })
    }

    fn first_token(&mut self, prompt: &Prompt, replica: usize, _: Micros) {
        let charged = self.pending.remove(&prompt.id).unwrap_or_default();
        let view = &mut self.views[replica];
        view.pending_tokens = view.pending_tokens.saturating_sub(charged);
    }

    fn finish(&mut self, prompt: &Prompt, replica: usize, _: Option<Token>, now: Micros) {
        self.first_token(prompt, replica, now);
        let view = &mut self.views[replica];
        view.requests -= 1;
        for hash in &prompt.blocks {
            match view.active_blocks.get_mut(hash) {
                Some(1) => drop(view.active_blocks.remove(hash)),
                Some(users) => *users -= 1,
                None => break,
            }
        }
    }

    fn scrape(&mut self, engines: &[Engine], now: Micros) -> Option<Micros> {
        for (view, engine) in self.views.iter_mut().zip(engines) {
            view.scraped_queue = engine.waiting();
            view.scraped_kv_usage = engine.kv_usage();
        }
        (self.rule == Rule::Blend).then_some(now + BLEND_SCRAPE_PERIOD)
    }
}
