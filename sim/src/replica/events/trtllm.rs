//! TensorRT-LLM's events: JSON in a bounded buffer that drains when read.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::{Event, Run, lose_batch};
use crate::engine::Tier;
use crate::replica::handle::Host;
use crate::replica::lock;

const BUFFERED_EVENTS: usize = 65_536;

/// The events of all ranks that nobody has read yet.
#[derive(Clone, Default)]
pub(in crate::replica) struct HttpEvents(Arc<Mutex<VecDeque<Value>>>);

impl HttpEvents {
    pub(in crate::replica) fn drain(&self) -> Vec<Value> {
        lock(&self.0).drain(..).collect()
    }
}

pub(super) struct Sink {
    host: Arc<Host>,
    rank: u32,
    next_id: u64,
    buffer: HttpEvents,
}

impl Sink {
    pub(super) fn new(host: &Arc<Host>, rank: u32, buffer: &HttpEvents) -> Self {
        let mut sink = Self { host: host.clone(), rank, next_id: 0, buffer: buffer.clone() };
        sink.push(sink.created(), false);
        sink
    }

    pub(super) fn publish(&mut self, events: &[Event]) {
        let lost = lose_batch(&self.host);
        for event in events {
            // A block is at one level at a time, so a move shows when it leaves the GPU.
            let data = match *event {
                Event::Stored(Tier::Gpu, ref run) => self.stored(run),
                Event::Removed { elsewhere: false, hash, .. } => {
                    json!({"type": "removed", "block_hashes": [hash]})
                }
                Event::Removed { tier: Tier::Gpu, hash, .. } => {
                    json!({"type": "updated", "block_hash": hash, "priority": null,
                           "cache_level": {"old_value": 0, "new_value": 1}})
                }
                Event::Stored(Tier::Cpu, _) | Event::Removed { .. } => continue,
                Event::Cleared => self.created(),
            };
            self.push(data, lost);
        }
    }

    fn created(&self) -> Value {
        let spec = &self.host.spec;
        let second = spec.costs.second_tier_tokens / u64::from(spec.costs.block_tokens);
        json!({"type": "created", "num_blocks_per_cache_level": [spec.kv_blocks(), second]})
    }

    fn stored(&self, run: &Run) -> Value {
        let block = |(hash, tokens): (&u64, &[u32])| {
            let tokens = tokens.iter().map(|id| json!({"token_id": id, "token_extra_id": 0}));
            json!({"block_hash": hash, "tokens": Vec::from_iter(tokens), "cache_level": 0,
                   "priority": 35})
        };
        let tokens = run.tokens.chunks(self.host.spec.costs.block_tokens as usize);
        let blocks = Vec::from_iter(run.hashes.iter().zip(tokens).map(block));
        json!({"type": "stored", "parent_hash": run.parent, "blocks": blocks})
    }

    fn push(&mut self, data: Value, lost: bool) {
        let spec = &self.host.spec;
        let mut event =
            json!({"event_id": self.next_id, "window_size": spec.context_length, "data": data});
        self.next_id += 1;
        if spec.ranks > 1 {
            event["attention_dp_rank"] = json!(self.rank);
        }
        let mut buffer = lock(&self.buffer.0);
        if buffer.len() == BUFFERED_EVENTS {
            buffer.pop_front();
        }
        buffer.extend((!lost).then_some(event));
    }
}
