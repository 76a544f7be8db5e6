//! A fleet of engines in virtual time, behind one routing rule. A seed fixes the whole run.

mod prefixes;
mod rivals;
mod warmroute;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use warmroute_core::request::{Api, RequestFacts};
use warmroute_core::scan::Scanner;
use warmroute_core::settings::Weights;

use crate::engine::{Costs, Engine, Job, Token, chain_blocks};
use crate::summary::{Sample, Summary};
use crate::workload::{BYTES_PER_TOKEN, Form, Workload};

/// Tokens in a block. It is what llm-d's index uses, and a run costs a quarter of one with 16.
pub const BLOCK_TOKENS: u32 = 64;

/// Virtual time.
type Micros = u64;

/// A way to pick a replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Rule {
    /// This project's router
    Warmroute,
    /// Each replica in turn
    RoundRobin,
    /// Envoy's balancer: the less busy of two at random
    LeastRequest,
    /// The endpoint picker's 3/2/2 blend of prefix, queue and KV scores
    Blend,
    /// llm-d's "sticky until saturated"
    LlmdSticky,
    /// Dynamo's prefill blocks plus decode blocks
    Dynamo,
    /// The cache-aware policy of smg and vllm-router
    CacheAware,
    /// LMetric's prefill tokens times batch size
    Lmetric,
}

impl Rule {
    /// The word that selects it.
    pub fn name(self) -> String {
        crate::value_name(&self)
    }
}

/// A request, as rules see it.
struct Prompt {
    /// Its position in the workload.
    id: usize,
    tokens: u32,
    blocks: Vec<u64>,
    facts: RequestFacts,
}

/// A rule at work.
trait Picker {
    fn pick(&mut self, prompt: &Prompt, engines: &[Engine], now: Micros) -> usize;
    /// Called for the first token of each reply.
    fn first_token(&mut self, prompt: &Prompt, replica: usize, now: Micros);
    /// Called once for each pick; without a token when the engine refused the request.
    fn finish(&mut self, prompt: &Prompt, replica: usize, last: Option<Token>, now: Micros);
    /// Reads the engines' metrics. Returns when to do so again, if ever.
    fn scrape(&mut self, engines: &[Engine], now: Micros) -> Option<Micros>;
}

/// A workload made ready to run under any rule and at any rate.
pub struct VirtualFleet {
    workload: Workload,
    costs: Costs,
    prompts: Vec<Prompt>,
    next_turns: Vec<Option<usize>>,
}

impl VirtualFleet {
    /// Writes out each request and passes it through the filter's own scanner.
    pub fn new(workload: Workload, costs: Costs) -> Self {
        let block_bytes = BLOCK_TOKENS as usize * BYTES_PER_TOKEN;
        let prompts = workload.requests.iter().enumerate().map(|(id, request)| {
            let mut scanner = Scanner::new(Some(Api::Chat));
            scanner.feed(&request.body(Form::Chat));
            let blocks = chain_blocks(0, &request.text(), block_bytes);
            Prompt { id, tokens: request.prompt_tokens(), blocks, facts: scanner.finish() }
        });
        Self {
            prompts: prompts.collect(),
            next_turns: workload.next_turns(),
            costs: Costs { block_tokens: BLOCK_TOKENS, ..costs },
            workload,
        }
    }

    /// The workload that it runs.
    pub fn workload(&self) -> &Workload {
        &self.workload
    }

    /// The costs of a replica of speed 1.
    pub fn costs(&self) -> &Costs {
        &self.costs
    }

    /// Runs the workload on cold replicas at `rate` requests a second. Only [`Rule::Warmroute`]
    /// reads `weights`.
    pub fn run(&self, rule: Rule, rate: f64, weights: Weights, seed: u64) -> Summary {
        let replicas = self.workload.speeds.len();
        let picker: Box<dyn Picker> = match rule {
            Rule::Warmroute => Box::new(warmroute::Gateway::new(replicas, weights, seed)),
            rival => Box::new(rivals::Rival::new(rival, replicas, self.costs, seed)),
        };
        let engine = |&speed| Engine::new(self.costs.sped_up(speed));
        let due = self.workload.schedule(rate).into_iter().map(|at| (at * 1e6) as Micros);
        let run = Run {
            fleet: self,
            picker,
            engines: self.workload.speeds.iter().map(engine).collect(),
            stepping: vec![false; replicas],
            events: BinaryHeap::new(),
            due: due.collect(),
            ttft: vec![0; self.prompts.len()],
            samples: Vec::new(),
            failed: 0,
        };
        run.finish()
    }
}

/// Events of one instant happen in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Scrape,
    StepEnds(usize),
    Arrives(usize),
    StepBegins(usize),
}

struct Run<'a> {
    fleet: &'a VirtualFleet,
    picker: Box<dyn Picker>,
    engines: Vec<Engine>,
    stepping: Vec<bool>,
    events: BinaryHeap<Reverse<(Micros, Event)>>,
    /// When each request is, or was, sent.
    due: Vec<Micros>,
    ttft: Vec<Micros>,
    samples: Vec<Sample>,
    failed: usize,
}

impl Run<'_> {
    fn finish(mut self) -> Summary {
        let requests = self.fleet.workload.requests.iter().enumerate();
        let mut openers = requests.filter(|(_, request)| request.after.is_none()).map(|(id, _)| id);
        // Only the next opener is queued, which keeps the heap small.
        let mut queue_opener = |run: &mut Self| {
            run.events.extend(openers.next().map(|id| Reverse((run.due[id], Event::Arrives(id)))));
        };
        queue_opener(&mut self);
        self.events.push(Reverse((0, Event::Scrape)));
        let mut tokens = Vec::new();
        while let Some(Reverse((now, event))) = self.events.pop() {
            match event {
                Event::Scrape if self.events.is_empty() => {}
                Event::Scrape => {
                    let next = self.picker.scrape(&self.engines, now);
                    self.events.extend(next.map(|next| Reverse((next, Event::Scrape))));
                }
                Event::Arrives(id) => {
                    self.arrive(id, now);
                    if self.fleet.workload.requests[id].after.is_none() {
                        queue_opener(&mut self);
                    }
                }
                Event::StepBegins(replica) => self.begin_step(replica, now),
                Event::StepEnds(replica) => {
                    self.engines[replica].end_step(|token| {
                        if token.index == 0 || token.last {
                            tokens.push(token);
                        }
                    });
                    tokens.drain(..).for_each(|token| self.deliver(token, replica, now));
                    self.begin_step(replica, now);
                }
            }
        }
        Summary::of(self.samples, self.failed)
    }

    fn arrive(&mut self, id: usize, now: Micros) {
        let (request, prompt) = (&self.fleet.workload.requests[id], &self.fleet.prompts[id]);
        let replica =
            request.bypass.unwrap_or_else(|| self.picker.pick(prompt, &self.engines, now));
        let job = Job {
            id: id as u64,
            blocks: prompt.blocks.clone(),
            prompt_tokens: prompt.tokens,
            output_tokens: request.output_tokens,
        };
        if self.engines[replica].submit(job).is_err() {
            if request.bypass.is_none() {
                self.failed += 1;
                self.picker.finish(prompt, replica, None, now);
            }
            self.queue_next_turn(id, now);
        } else if !std::mem::replace(&mut self.stepping[replica], true) {
            self.events.push(Reverse((now, Event::StepBegins(replica))));
        }
    }

    fn begin_step(&mut self, replica: usize, now: Micros) {
        let step = self.engines[replica].begin_step();
        self.stepping[replica] = step.is_some();
        let end = step.map(|step| now + step.as_micros() as Micros);
        self.events.extend(end.map(|end| Reverse((end, Event::StepEnds(replica)))));
    }

    fn deliver(&mut self, token: Token, replica: usize, now: Micros) {
        let id = token.job as usize;
        if self.fleet.workload.requests[id].bypass.is_some() {
            return;
        }
        let prompt = &self.fleet.prompts[id];
        if token.index == 0 {
            self.ttft[id] = now - self.due[id];
            self.picker.first_token(prompt, replica, now);
        }
        if token.last {
            self.picker.finish(prompt, replica, Some(token), now);
            self.samples.push(Sample {
                ttft_seconds: self.ttft[id] as f64 / 1e6,
                e2e_seconds: (now - self.due[id]) as f64 / 1e6,
                prompt_tokens: prompt.tokens,
                cached_tokens: token.cached_tokens,
            });
            self.queue_next_turn(id, now);
        }
    }

    fn queue_next_turn(&mut self, id: usize, now: Micros) {
        if let Some(next) = self.fleet.next_turns[id] {
            self.due[next] = self.due[next].max(now);
            self.events.push(Reverse((self.due[next], Event::Arrives(next))));
        }
    }
}
