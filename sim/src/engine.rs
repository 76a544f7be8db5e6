//! A model of an inference engine: continuous batching, chunked prefill and a finite prefix cache.
//!
//! It has no clock. The caller begins a step, lets the returned time pass, and ends the step, so
//! the virtual fleet and the live replicas behave alike. Unlike a real engine it reserves KV space
//! for a whole reply at admission and never preempts, and it caches prompts only.

mod cache;

use std::collections::VecDeque;
use std::time::Duration;

use cache::Cache;
pub use cache::{BlockEvent, Tier};
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// An engine's size and speed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Costs {
    /// Prefill speed.
    pub prefill_tokens_per_second: f64,
    /// The most tokens prefilled in one step.
    pub chunk_tokens: u32,
    /// The fixed cost of a step.
    pub step_seconds: f64,
    /// What each token held by a running request adds to a step.
    pub live_token_seconds: f64,
    /// The size of the KV cache.
    pub kv_tokens: u64,
    /// Tokens in one KV block.
    pub block_tokens: u32,
    /// The most requests that run at once.
    pub max_running: u32,
    /// The size of a second tier that takes evicted blocks and restores them at no cost.
    pub second_tier_tokens: u64,
}

impl Default for Costs {
    fn default() -> Self {
        Self {
            prefill_tokens_per_second: 12_000.0,
            chunk_tokens: 4_096,
            step_seconds: 12e-3,
            live_token_seconds: 40e-9,
            kv_tokens: 800_000,
            block_tokens: 16,
            max_running: 256,
            second_tier_tokens: 0,
        }
    }
}

impl Costs {
    /// The same engine, `factor` times as fast.
    pub fn sped_up(self, factor: f64) -> Self {
        Self {
            prefill_tokens_per_second: self.prefill_tokens_per_second * factor,
            step_seconds: self.step_seconds / factor,
            live_token_seconds: self.live_token_seconds / factor,
            ..self
        }
    }
}

/// One request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Job {
    /// The caller's name for it, unique among those in flight.
    pub id: u64,
    /// The chained hashes of the prompt's whole blocks. Leave it empty to cache nothing.
    pub blocks: Vec<u64>,
    /// The length of the prompt. 0 counts as 1.
    pub prompt_tokens: u32,
    /// The length of the reply. 0 counts as 1.
    pub output_tokens: u32,
}

/// The chained hashes of the whole blocks in `prompt`, starting from `seed`.
pub fn chain_blocks(seed: u64, prompt: &[u8], block_bytes: usize) -> Vec<u64> {
    let link = |hash: &mut u64, block| {
        *hash = xxh3_64_with_seed(block, *hash);
        Some(*hash)
    };
    prompt.chunks_exact(block_bytes.max(1)).scan(seed, link).collect()
}

/// A request that could not run even on an idle engine.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a request of {tokens} tokens does not fit in a KV cache of {kv_tokens} tokens")]
pub struct TooLong {
    /// Its prompt and reply together.
    pub tokens: u64,
    /// The size of the cache.
    pub kv_tokens: u64,
}

/// One generated token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    /// The job that it belongs to.
    pub job: u64,
    /// Its place in the reply, from 0.
    pub index: u32,
    /// Whether it ends the reply.
    pub last: bool,
    /// The job's prompt tokens that came from the cache.
    pub cached_tokens: u32,
}

/// Totals since the engine started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Prompt tokens of admitted requests.
    pub prompt_tokens: u64,
    /// Those that came from either tier of the cache.
    pub cached_tokens: u64,
    /// Those that came from the second tier.
    pub second_tier_tokens: u64,
    /// Generated tokens.
    pub output_tokens: u64,
    /// Requests that ran to their end.
    pub finished: u64,
    /// Requests that were aborted.
    pub aborted: u64,
    /// Steps run.
    pub steps: u64,
}

struct Running {
    job: Job,
    cached_tokens: u32,
    prefilled: u32,
    generated: u32,
    /// How many of the job's leading blocks it holds in the cache.
    pinned: usize,
    /// The blocks that it has reserved besides those.
    reserved: u64,
}

/// One simulated engine.
pub struct Engine {
    costs: Costs,
    cache: Cache,
    waiting: VecDeque<Job>,
    running: Vec<Running>,
    counters: Counters,
}

impl Engine {
    /// An idle engine with an empty cache.
    pub fn new(costs: Costs) -> Self {
        let costs = Costs {
            block_tokens: costs.block_tokens.max(1),
            chunk_tokens: costs.chunk_tokens.max(1),
            max_running: costs.max_running.max(1),
            ..costs
        };
        let block = u64::from(costs.block_tokens);
        Self {
            costs,
            cache: Cache::new(costs.kv_tokens / block, costs.second_tier_tokens / block),
            waiting: VecDeque::new(),
            running: Vec::new(),
            counters: Counters::default(),
        }
    }

    /// Queues a request.
    pub fn submit(&mut self, mut job: Job) -> Result<(), TooLong> {
        job.prompt_tokens = job.prompt_tokens.max(1);
        job.output_tokens = job.output_tokens.max(1);
        job.blocks.truncate((job.prompt_tokens / self.costs.block_tokens) as usize);
        if self.blocks_needed(&job) > self.cache.capacity() {
            return Err(TooLong { tokens: total_tokens(&job), kv_tokens: self.costs.kv_tokens });
        }
        self.waiting.push_back(job);
        Ok(())
    }

    /// Drops a request, even during a step. Returns whether it was there.
    pub fn abort(&mut self, job: u64) -> bool {
        if let Some(at) = self.running.iter().position(|running| running.job.id == job) {
            let running = self.running.remove(at);
            self.cache.release(&running.job.blocks[..running.pinned], running.reserved);
        } else if let Some(at) = self.waiting.iter().position(|waiting| waiting.id == job) {
            self.waiting.remove(at);
        } else {
            return false;
        }
        self.counters.aborted += 1;
        true
    }

    /// Schedules a batch and says how long it takes; `None` when there is nothing to do.
    pub fn begin_step(&mut self) -> Option<Duration> {
        let mut budget = self.costs.chunk_tokens;
        let mut live_tokens = 0;
        let mut at = 0;
        while at < self.running.len() || (budget > 0 && self.admit()) {
            let running = &mut self.running[at];
            let chunk = budget.min(running.job.prompt_tokens - running.prefilled);
            if chunk > 0 {
                budget -= chunk;
                running.prefilled += chunk;
                let whole = (running.prefilled / self.costs.block_tokens) as usize;
                let whole = whole.min(running.job.blocks.len());
                self.cache.store(running.job.id, &running.job.blocks, running.pinned..whole);
                running.reserved -= (whole - running.pinned) as u64;
                running.pinned = whole;
            }
            live_tokens += u64::from(running.prefilled) + u64::from(running.generated);
            at += 1;
        }
        if self.running.is_empty() {
            return None;
        }
        self.counters.steps += 1;
        let prefill = f64::from(self.costs.chunk_tokens - budget);
        let seconds = self.costs.step_seconds
            + self.costs.live_token_seconds * live_tokens as f64
            + prefill / self.costs.prefill_tokens_per_second;
        Some(Duration::try_from_secs_f64(seconds).unwrap_or_default())
    }

    /// Ends the step, giving `emit` one token for each request whose prefill is complete.
    pub fn end_step(&mut self, mut emit: impl FnMut(Token)) {
        self.running.retain_mut(|running| {
            if running.prefilled < running.job.prompt_tokens {
                return true;
            }
            let index = running.generated;
            running.generated += 1;
            self.counters.output_tokens += 1;
            let last = running.generated == running.job.output_tokens;
            emit(Token { job: running.job.id, index, last, cached_tokens: running.cached_tokens });
            if last {
                self.counters.finished += 1;
                self.cache.release(&running.job.blocks[..running.pinned], running.reserved);
            }
            !last
        });
    }

    /// Moves the head of the queue into the batch if there is room for it.
    fn admit(&mut self) -> bool {
        if self.running.len() >= self.costs.max_running as usize {
            return false;
        }
        let Some(job) = self.waiting.pop_front() else { return false };
        // The last token is always computed, since it yields the first output.
        let reusable = ((job.prompt_tokens - 1) / self.costs.block_tokens) as usize;
        let reusable = &job.blocks[..reusable.min(job.blocks.len())];
        let needed = self.blocks_needed(&job);
        let Some(hit) = self.cache.acquire(job.id, reusable, needed) else {
            self.waiting.push_front(job);
            return false;
        };
        let cached_tokens = hit.blocks as u32 * self.costs.block_tokens;
        self.counters.prompt_tokens += u64::from(job.prompt_tokens);
        self.counters.cached_tokens += u64::from(cached_tokens);
        self.counters.second_tier_tokens +=
            hit.restored as u64 * u64::from(self.costs.block_tokens);
        self.running.push(Running {
            job,
            cached_tokens,
            prefilled: cached_tokens,
            generated: 0,
            pinned: hit.blocks,
            reserved: needed - hit.blocks as u64,
        });
        true
    }

    fn blocks_needed(&self, job: &Job) -> u64 {
        total_tokens(job).div_ceil(u64::from(self.costs.block_tokens))
    }

    /// Requests not yet admitted.
    pub fn waiting(&self) -> u32 {
        self.waiting.len() as u32
    }

    /// Requests in the batch.
    pub fn running(&self) -> u32 {
        self.running.len() as u32
    }

    /// The share of the KV cache that running requests hold, 0 to 1.
    pub fn kv_usage(&self) -> f64 {
        self.cache.held() as f64 / self.cache.capacity().max(1) as f64
    }

    /// How many leading blocks of a prompt are in the first tier now.
    pub(crate) fn cached_blocks(&self, blocks: &[u64]) -> usize {
        self.cache.resident(blocks)
    }

    /// Prompt tokens that no step has been given yet, less those that are cached.
    pub(crate) fn backlog_tokens(&self) -> u64 {
        let waiting = self.waiting.iter().map(|job| {
            job.prompt_tokens - self.cached_blocks(&job.blocks) as u32 * self.costs.block_tokens
        });
        let running = self.running.iter().map(|run| run.job.prompt_tokens - run.prefilled);
        waiting.chain(running).map(u64::from).sum()
    }

    /// Totals since the start.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// Its size and speed.
    pub fn costs(&self) -> Costs {
        self.costs
    }

    /// Forgets every cached block that no running request holds.
    pub fn clear_cache(&mut self) {
        self.cache.clear();
    }

    /// Starts keeping block events, which the caller must then collect.
    pub fn record_events(&mut self) {
        self.cache.record_events();
    }

    /// The block events since the last call.
    pub fn take_events(&mut self) -> Vec<BlockEvent> {
        self.cache.take_events()
    }
}

fn total_tokens(job: &Job) -> u64 {
    u64::from(job.prompt_tokens) + u64::from(job.output_tokens)
}
