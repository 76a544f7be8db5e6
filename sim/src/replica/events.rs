//! KV-cache events: turns the engine's block changes into what each real engine publishes.

mod trtllm;
mod zmq;

use std::io;
use std::sync::Arc;

use hashbrown::HashMap;

pub(super) use self::trtllm::HttpEvents;
use super::handle::Host;
use super::prompt::{TOKEN_BYTES, token_ids};
use crate::engine::{BlockEvent, Tier};

/// Whose format to publish in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Publisher {
    Vllm,
    Sglang,
    Atom,
    Trtllm,
}

impl Publisher {
    pub(super) fn uses_zmq(self) -> bool {
        self != Self::Trtllm
    }

    /// Whether batches are numbered and can be asked for again.
    pub(super) fn replays(self) -> bool {
        matches!(self, Self::Vllm | Self::Sglang)
    }
}

/// A rendered prompt, and what else went into its block hashes.
pub(super) struct Source {
    pub(super) text: Vec<u8>,
    pub(super) adapter: Option<String>,
    pub(super) salt: Option<String>,
}

/// Consecutive blocks of one prompt.
#[derive(Clone)]
struct Run {
    hashes: Vec<u64>,
    parent: Option<u64>,
    tokens: Vec<u32>,
    adapter: Option<String>,
    salt: Option<String>,
}

enum Event {
    Stored(Tier, Run),
    /// A block left a tier; `elsewhere` says whether the other tier still has it.
    Removed {
        tier: Tier,
        hash: u64,
        elsewhere: bool,
    },
    Cleared,
}

struct Block {
    run: Run,
    on_gpu: bool,
    on_cpu: bool,
}

enum Sink {
    Zmq(zmq::Sink),
    Http(trtllm::Sink),
}

/// One rank's events. It remembers the tokens of each cached block, to describe it when it moves.
pub(super) struct Journal {
    block_tokens: usize,
    sources: HashMap<u64, Source>,
    blocks: HashMap<u64, Block>,
    sink: Sink,
}

impl Journal {
    /// Starts publishing for `rank`, if the replica publishes at all.
    pub(super) async fn start(
        host: &Arc<Host>,
        rank: u32,
        http: &HttpEvents,
    ) -> io::Result<Option<Self>> {
        let (Some(publisher), Some(encoding)) = (host.dialect.publisher, host.spec.kv_events)
        else {
            return Ok(None);
        };
        let sink = match publisher {
            Publisher::Trtllm => Sink::Http(trtllm::Sink::new(host, rank, http)),
            _ => Sink::Zmq(zmq::Sink::bind(host, rank, publisher, encoding).await?),
        };
        let block_tokens = host.spec.costs.block_tokens as usize;
        Ok(Some(Self { block_tokens, sources: HashMap::new(), blocks: HashMap::new(), sink }))
    }

    pub(super) fn open(&mut self, job: u64, source: Source) {
        self.sources.insert(job, source);
    }

    pub(super) fn close(&mut self, job: u64) {
        self.sources.remove(&job);
    }

    /// Publishes one step's changes as a batch.
    pub(super) fn record(&mut self, changes: Vec<BlockEvent>) {
        let events = Vec::from_iter(changes.into_iter().filter_map(|change| self.describe(change)));
        match &mut self.sink {
            _ if events.is_empty() => {}
            Sink::Zmq(sink) => sink.publish(&events),
            Sink::Http(sink) => sink.publish(&events),
        }
    }

    fn describe(&mut self, change: BlockEvent) -> Option<Event> {
        Some(match change {
            BlockEvent::Stored { job, first_block, parent, hashes } => {
                Event::Stored(Tier::Gpu, self.store(job, first_block, parent, hashes)?)
            }
            BlockEvent::Offloaded(hash) => {
                let block = self.blocks.get_mut(&hash)?;
                block.on_cpu = true;
                Event::Stored(Tier::Cpu, block.run.clone())
            }
            BlockEvent::Removed(tier, hash) => {
                let block = self.blocks.get_mut(&hash)?;
                *(if tier == Tier::Gpu { &mut block.on_gpu } else { &mut block.on_cpu }) = false;
                let elsewhere = block.on_gpu || block.on_cpu;
                if !elsewhere {
                    self.blocks.remove(&hash);
                }
                Event::Removed { tier, hash, elsewhere }
            }
            BlockEvent::Cleared => {
                self.blocks.clear();
                Event::Cleared
            }
        })
    }

    fn store(
        &mut self,
        job: u64,
        first: usize,
        parent: Option<u64>,
        hashes: Vec<u64>,
    ) -> Option<Run> {
        let Source { text, adapter, salt } = self.sources.get(&job)?;
        let bytes = self.block_tokens * TOKEN_BYTES;
        let tokens = token_ids(text.get(first * bytes..(first + hashes.len()) * bytes)?);
        let run = |hashes, parent, tokens| Run {
            hashes,
            parent,
            tokens,
            adapter: adapter.clone(),
            salt: salt.clone(),
        };
        let mut before = parent;
        for (hash, tokens) in hashes.iter().zip(tokens.chunks(self.block_tokens)) {
            let run = run(vec![*hash], before.replace(*hash), tokens.to_vec());
            let block = Block { run, on_gpu: true, on_cpu: false };
            self.blocks.entry(*hash).or_insert(block).on_gpu = true;
        }
        Some(run(hashes, parent, tokens))
    }
}

/// Whether the next batch is one that a fault loses.
fn lose_batch(host: &Host) -> bool {
    host.faults.send_if_modified(|faults| {
        let lose = faults.lost_event_batches > 0;
        faults.lost_event_batches -= u32::from(lose);
        lose
    })
}
