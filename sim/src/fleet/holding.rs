//! The flow control that llm-d and Dynamo publish, in front of their rules.
//!
//! Both are off by default. Where a product leaves a choice, this takes the one that favours it.

use std::collections::BTreeMap;

use super::rivals::Rival;
use super::{Micros, Picker, Prompt, Released, Rule, Verdict};
use crate::engine::{Engine, Token};

const LLMD_QUEUE_DEPTH: f64 = 5.0;
const LLMD_KV_USAGE: f64 = 0.8;
const LLMD_TTL: Micros = 60_000_000;
/// How often a gate is tried when nothing else has happened.
const TICK: Micros = 50_000;

/// When a product holds requests, and in what order it lets them go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Gate {
    /// While the pool's saturation is 1 or more. By priority, then tenants in turn, then arrival.
    Llmd,
    /// While every replica has over a step of prefill pending. By priority, then the tenant with
    /// the fewest uncached tokens for its weight, then the fewest uncached tokens on arrival.
    Dynamo,
}

impl Gate {
    pub(super) fn of(rule: Rule) -> Option<Self> {
        match rule {
            Rule::Blend | Rule::LlmdSticky => Some(Self::Llmd),
            Rule::Dynamo => Some(Self::Dynamo),
            _ => None,
        }
    }
}

/// The requests of one class and tenant.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct FlowName {
    batch: bool,
    tenant: Option<&'static str>,
}

/// A held request. The least goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Held {
    /// The same for every request where the order is by arrival.
    size: u32,
    since: Micros,
    id: usize,
}

#[derive(Default)]
struct Flow {
    held: BTreeMap<Held, Turn>,
    /// The virtual time at which its next turn comes.
    next_turn: f64,
}

/// How far a request puts off its flow's next turn.
type Turn = f64;

pub(super) struct Holding {
    rival: Rival,
    gate: Gate,
    flows: BTreeMap<FlowName, Flow>,
    /// The virtual time of the last turn.
    clock: f64,
}

impl Holding {
    pub(super) fn new(rival: Rival, gate: Gate) -> Self {
        Self { rival, gate, flows: BTreeMap::new(), clock: 0.0 }
    }

    fn is_saturated(&self, engines: &[Engine]) -> bool {
        match self.gate {
            // It reads the engines without lag here, so it never floods one between scrapes.
            Gate::Llmd => {
                let saturation = |engine: &Engine| {
                    let queue = f64::from(engine.waiting()) / LLMD_QUEUE_DEPTH;
                    queue.max(engine.kv_usage() / LLMD_KV_USAGE)
                };
                engines.iter().map(saturation).sum::<f64>() >= engines.len() as f64
            }
            Gate::Dynamo => {
                let least = self.rival.least_pending_tokens();
                engines.iter().all(|engine| least > engine.costs().chunk_tokens)
            }
        }
    }

    fn take_expired(&mut self, now: Micros) -> Option<usize> {
        self.flows.values_mut().find_map(|flow| {
            let oldest = flow.held.first_entry()?;
            (now - oldest.key().since >= LLMD_TTL).then(|| oldest.remove_entry().0.id)
        })
    }

    fn take_next(&mut self) -> Option<usize> {
        let waiting = self.flows.iter_mut().filter(|(_, flow)| !flow.held.is_empty());
        let (_, flow) = waiting.min_by(|(a, first), (b, second)| {
            a.batch.cmp(&b.batch).then(first.next_turn.total_cmp(&second.next_turn))
        })?;
        let (held, turn) = flow.held.pop_first()?;
        self.clock = flow.next_turn;
        flow.next_turn += turn;
        Some(held.id)
    }
}

impl Picker for Holding {
    fn arrive(&mut self, prompt: &Prompt, engines: &[Engine], now: Micros) -> Option<Verdict> {
        let (size, turn) = match self.gate {
            Gate::Llmd => (0, 1.0),
            Gate::Dynamo => {
                let uncached = self.rival.uncached(prompt, engines).into_iter().min().unwrap_or(0);
                let weight = prompt.request.tenant.map_or(1, |tenant| tenant.weight.max(1));
                (uncached, f64::from(uncached) / f64::from(weight))
            }
        };
        let tenant = prompt.request.tenant.map(|tenant| tenant.name);
        let name = FlowName { batch: prompt.request.class == Some("batch"), tenant };
        let flow = self.flows.entry(name).or_default();
        // A flow earns nothing by standing idle.
        if flow.held.is_empty() {
            flow.next_turn = flow.next_turn.max(self.clock);
        }
        flow.held.insert(Held { size, since: now, id: prompt.id }, turn);
        None
    }

    fn release(&mut self, prompts: &[Prompt], engines: &[Engine], now: Micros) -> Option<Released> {
        if self.gate == Gate::Llmd
            && let Some(id) = self.take_expired(now)
        {
            return Some(Released { id, verdict: Verdict::Shed });
        }
        if self.is_saturated(engines) {
            return None;
        }
        let id = self.take_next()?;
        Some(Released { id, verdict: self.rival.arrive(&prompts[id], engines, now)? })
    }

    fn first_token(&mut self, prompt: &Prompt, replica: usize, now: Micros) {
        self.rival.first_token(prompt, replica, now);
    }

    fn finish(&mut self, prompt: &Prompt, replica: usize, last: Option<Token>, now: Micros) {
        self.rival.finish(prompt, replica, last, now);
    }

    fn scrape(&mut self, engines: &[Engine], now: Micros) -> Option<Micros> {
        self.rival.scrape(engines, now).or(Some(now + TICK))
    }
}
