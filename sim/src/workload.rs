//! What is sent and when. One description drives both the virtual fleet and live runs.

mod generate;
mod text;
mod trace;

use std::sync::Arc;

pub use generate::Pattern;
use hashbrown::HashSet;
pub use text::{BYTES_PER_TOKEN, Form};
pub use trace::{TraceError, read_trace};

use crate::engine::Costs;

/// The model that every request names.
pub const MODEL: &str = "simulated";

/// Who speaks a passage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Speaker {
    /// The system prompt.
    System,
    /// The user.
    User,
    /// An earlier reply.
    Assistant,
}

/// A stretch of a prompt. Neighbours with one speaker form one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Passage {
    /// Stands for its text and for all that precedes it.
    pub id: u64,
    /// Its length.
    pub tokens: u32,
    /// Its role in the chat.
    pub speaker: Speaker,
}

/// One request.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    /// When it is due, in seconds at the workload's own pace.
    pub at: f64,
    /// The position of the turn that must end before it is sent.
    pub after: Option<usize>,
    /// Its prompt.
    pub prompt: Arc<[Passage]>,
    /// The length of its reply.
    pub output_tokens: u32,
    /// The replica that it goes to directly, unseen by the router and left out of the results.
    pub bypass: Option<usize>,
}

impl Request {
    /// The length of its prompt.
    pub fn prompt_tokens(&self) -> u32 {
        self.prompt.iter().map(|passage| passage.tokens).sum()
    }
}

/// Requests in order of time, and the fleet that they are for.
#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    /// What to call it in results.
    pub name: String,
    /// The requests.
    pub requests: Vec<Request>,
    /// Each replica's speed, relative to the costs.
    pub speeds: Vec<f64>,
}

impl Workload {
    /// When each request is due, in seconds from the start, at a mean of `rate` a second.
    pub fn schedule(&self, rate: f64) -> Vec<f64> {
        let span = self.requests.last().map_or(0.0, |last| last.at);
        let scale = if span > 0.0 { self.requests.len() as f64 / rate / span } else { 0.0 };
        self.requests.iter().map(|request| request.at * scale).collect()
    }

    /// For each request, the position of the turn that waits for it.
    pub(crate) fn next_turns(&self) -> Vec<Option<usize>> {
        let mut next = vec![None; self.requests.len()];
        for (at, request) in self.requests.iter().enumerate() {
            if let Some(before) = request.after {
                next[before] = Some(at);
            }
        }
        next
    }

    /// The requests a second that would saturate the fleet if it were perfectly balanced and never
    /// computed a passage twice. A load of 1 means this rate.
    pub fn capacity(&self, costs: &Costs) -> f64 {
        let mut seen = HashSet::new();
        let mut busy_seconds = 0.0;
        for request in &self.requests {
            let new = request.prompt.iter().filter(|passage| seen.insert(passage.id));
            let uncached = f64::from(new.map(|passage| passage.tokens).sum::<u32>());
            let output = f64::from(request.output_tokens);
            let live = f64::from(request.prompt_tokens()) + output / 2.0;
            let batch_share = f64::max(
                1.0 / f64::from(costs.max_running),
                (uncached + output) / costs.kv_tokens as f64,
            );
            busy_seconds += uncached / costs.prefill_tokens_per_second
                + output * (live * costs.live_token_seconds + batch_share * costs.step_seconds);
        }
        self.speeds.iter().sum::<f64>() * self.requests.len() as f64 / busy_seconds
    }

    /// The mean time to first token, in seconds, if each request had a cold replica to itself.
    pub fn no_queue_ttft(&self, costs: &Costs) -> f64 {
        let alone = |request: &Request| {
            let tokens = request.prompt_tokens();
            let steps = f64::from(tokens.div_ceil(costs.chunk_tokens));
            let tokens = f64::from(tokens);
            tokens / costs.prefill_tokens_per_second
                + steps * costs.step_seconds
                + (steps + 1.0) / 2.0 * tokens * costs.live_token_seconds
        };
        self.requests.iter().map(alone).sum::<f64>() / self.requests.len() as f64
    }
}
