//! The ZeroMQ and MessagePack events of vLLM, SGLang and ATOM, and their replay.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use rmpv::Value;
use tokio::sync::mpsc;
use zeromq::{PubSocket, RouterSocket, Socket, SocketRecv, SocketSend, ZmqMessage};

use super::{Event, Publisher, Run, lose_batch};
use crate::engine::Tier;
use crate::replica::handle::Host;
use crate::replica::spec::EventEncoding;
use crate::replica::{lock, unix_seconds};

/// How many batches can be replayed, and how many can wait to be sent.
const KEPT_BATCHES: usize = 10_000;

type History = Arc<Mutex<VecDeque<(u64, Bytes)>>>;

pub(super) struct Sink {
    host: Arc<Host>,
    rank: u32,
    publisher: Publisher,
    encoding: EventEncoding,
    sequence: u64,
    history: History,
    outbox: mpsc::Sender<ZmqMessage>,
}

impl Sink {
    pub(super) async fn bind(
        host: &Arc<Host>,
        rank: u32,
        publisher: Publisher,
        encoding: EventEncoding,
    ) -> io::Result<Self> {
        let encoding = if publisher == Publisher::Atom { EventEncoding::Array } else { encoding };
        let mut socket = PubSocket::new();
        let listener = host.event_ports[rank as usize].listen_std()?;
        socket.bind_listener(listener).await.map_err(io::Error::other)?;
        let (outbox, mut messages) = mpsc::channel(KEPT_BATCHES);
        tokio::spawn(async move {
            while let Some(message) = messages.recv().await {
                let _ = socket.send(message).await;
            }
        });
        let history = History::default();
        if let Some(port) = host.replay_ports.get(rank as usize) {
            let mut socket = RouterSocket::new();
            socket.bind_listener(port.listen_std()?).await.map_err(io::Error::other)?;
            tokio::spawn(replay(socket, history.clone(), encoding));
        }
        Ok(Self { host: host.clone(), rank, publisher, encoding, sequence: 0, history, outbox })
    }

    pub(super) fn publish(&mut self, events: &[Event]) {
        let events = Value::Array(events.iter().map(|event| self.encode(event)).collect());
        let batch = Value::Array(vec![unix_seconds().into(), events, self.rank.into()]);
        let mut payload = Vec::new();
        // Writing to a vector cannot fail.
        let _ = rmpv::encode::write_value(&mut payload, &batch);
        let payload = Bytes::from(payload);
        let mut message = ZmqMessage::from(payload.clone());
        if self.publisher.replays() {
            message.push_front(sequence_frame(self.sequence));
            message.push_front(Bytes::new());
            let mut history = lock(&self.history);
            if history.len() == KEPT_BATCHES {
                history.pop_front();
            }
            history.push_back((self.sequence, payload));
        }
        self.sequence += 1;
        if !lose_batch(&self.host) {
            let _ = self.outbox.try_send(message);
        }
    }

    fn encode(&self, event: &Event) -> Value {
        let (tag, fields) = match event {
            Event::Stored(tier, run) => ("BlockStored", self.stored(*tier, run)),
            Event::Removed { tier, hash, .. } => (
                "BlockRemoved",
                vec![("block_hashes", self.hashes(&[*hash])), ("medium", self.medium(*tier))],
            ),
            Event::Cleared => ("AllBlocksCleared", Vec::new()),
        };
        let fields = [("type", tag.into())].into_iter().chain(fields);
        match self.encoding {
            EventEncoding::Array => Value::Array(fields.map(|(_, value)| value).collect()),
            EventEncoding::Map => {
                let set = fields.filter(|(_, value)| !value.is_nil());
                Value::Map(set.map(|(name, value)| (name.into(), value)).collect())
            }
        }
    }

    fn stored(&self, tier: Tier, run: &Run) -> Vec<(&'static str, Value)> {
        let text = |text: &Option<String>| text.as_deref().map_or(Value::Nil, Value::from);
        let mut fields = vec![
            ("block_hashes", self.hashes(&run.hashes)),
            ("parent_block_hash", run.parent.map_or(Value::Nil, |hash| self.hash(hash))),
            ("token_ids", run.tokens.iter().copied().collect()),
            ("block_size", self.host.spec.costs.block_tokens.into()),
            ("lora_id", run.adapter.as_ref().map_or(Value::Nil, |_| 1.into())),
            ("medium", self.medium(tier)),
        ];
        match (self.publisher, self.encoding) {
            (Publisher::Sglang, EventEncoding::Array) => {}
            (Publisher::Sglang, EventEncoding::Map) => {
                fields.extend([("lora_name", text(&run.adapter)), ("cache_salt", text(&run.salt))]);
            }
            _ => {
                fields.extend([("lora_name", text(&run.adapter)), ("extra_keys", extra_keys(run))])
            }
        }
        fields
    }

    fn hashes(&self, hashes: &[u64]) -> Value {
        Value::Array(hashes.iter().map(|hash| self.hash(*hash)).collect())
    }

    fn hash(&self, hash: u64) -> Value {
        if self.publisher == Publisher::Sglang { hash.cast_signed().into() } else { hash.into() }
    }

    fn medium(&self, tier: Tier) -> Value {
        match (tier, self.publisher) {
            (Tier::Gpu, _) => "GPU".into(),
            (Tier::Cpu, Publisher::Sglang) => "CPU_PINNED".into(),
            (Tier::Cpu, _) => "CPU".into(),
        }
    }
}

/// One entry a block: the adapter on each, and the salt on a prompt's first.
fn extra_keys(run: &Run) -> Value {
    let keys = |block: usize| {
        let salt = run.salt.iter().filter(|_| block == 0 && run.parent.is_none());
        let keys = Vec::from_iter(run.adapter.iter().chain(salt).map(|key| key.as_str().into()));
        if keys.is_empty() { Value::Nil } else { Value::Array(keys) }
    };
    Value::Array((0..run.hashes.len()).map(keys).collect())
}

fn sequence_frame(sequence: u64) -> Bytes {
    Bytes::copy_from_slice(&sequence.to_be_bytes())
}

async fn replay(mut socket: RouterSocket, history: History, encoding: EventEncoding) {
    while let Ok(request) = socket.recv().await {
        let [peer, _, start] = &request.into_vec()[..] else { continue };
        let Ok(start) = start[..].try_into().map(u64::from_be_bytes) else { continue };
        let batches = lock(&history).clone();
        let batches = batches.into_iter().filter(|(sequence, _)| *sequence >= start);
        for (sequence, payload) in batches.chain([(u64::MAX, Bytes::new())]) {
            let mut message = ZmqMessage::from(peer.clone());
            message.push_back(Bytes::new());
            // The releases that encode maps also send the topic.
            if encoding == EventEncoding::Map {
                message.push_back(Bytes::new());
            }
            message.push_back(sequence_frame(sequence));
            message.push_back(payload);
            if socket.send(message).await.is_err() {
                break;
            }
        }
    }
}
