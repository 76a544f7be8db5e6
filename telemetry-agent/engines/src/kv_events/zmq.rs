//! Follows one ZeroMQ publisher, and mends gaps from its replay socket.

use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};
use zeromq::{
    DealerSocket, Socket, SocketEvent, SocketRecv, SocketSend, SubSocket, ZmqError, ZmqMessage,
};

use super::sequence::{Sequence, Step};
use super::{Doubt, KvIndex, Ranks, msgpack};

const PATIENCE: Duration = Duration::from_secs(5);
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
/// A dropped batch shows only when a later one arrives, so a quiet stream is checked by replay.
const QUIET: Duration = Duration::from_secs(5);
/// A replay socket drops batches when its queue is full, and is then asked again for the rest.
const REPLAY_ROUNDS: usize = 32;
/// A replay comes in one burst, so a pause this long means that its tail was dropped.
const REPLAY_PAUSE: Duration = Duration::from_secs(1);
const END_OF_REPLAY: u64 = u64::MAX;

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error(transparent)]
    Socket(#[from] ZmqError),
    #[error("no answer in {PATIENCE:?}")]
    Silent(#[from] tokio::time::error::Elapsed),
    #[error("the publisher closed the connection")]
    Closed,
    #[error("the publisher has batches that the connection did not bring")]
    Behind,
    #[error("the engine restarted without closing the connection")]
    Orphaned,
    #[error("the replay was malformed or kept breaking off")]
    BadReplay,
}

pub(super) struct Publisher {
    pub(super) rank: u32,
    pub(super) address: String,
    pub(super) replay_address: Option<String>,
    pub(super) topic: String,
}

pub(super) async fn follow(index: &KvIndex, publisher: Publisher) {
    let ranks = Ranks::One(publisher.rank);
    let mut follower = Follower {
        index,
        publisher,
        ranks,
        sequence: Sequence::default(),
        joined: false,
        restarts: 0,
        replay_failed: false,
    };
    let mut reported = false;
    index.suspend(ranks);
    loop {
        let fault = match follower.connect().await {
            Ok(socket) => {
                info!(publisher = follower.publisher.address, "following KV events");
                reported = false;
                tokio::select! {
                    biased;
                    () = index.orphaned(Instant::now()) => Fault::Orphaned,
                    fault = follower.listen(socket) => fault,
                }
            }
            Err(fault) => fault,
        };
        index.suspend(follower.ranks);
        if !std::mem::replace(&mut reported, true) {
            let publisher = &follower.publisher.address;
            warn!(publisher, %fault, "no KV events; check `kv_events` and that the engine binds that port");
        }
        sleep(RECONNECT_PAUSE).await;
    }
}

struct Follower<'a> {
    index: &'a KvIndex,
    publisher: Publisher,
    /// The ranks that this publisher speaks for.
    ranks: Ranks,
    sequence: Sequence,
    /// False while reading history from before our time, whose clearings are no news.
    joined: bool,
    restarts: u64,
    replay_failed: bool,
}

impl Follower<'_> {
    async fn connect(&self) -> Result<SubSocket, Fault> {
        let mut socket = SubSocket::new();
        socket.subscribe(&self.publisher.topic).await?;
        timeout(PATIENCE, socket.connect(&self.publisher.address)).await??;
        Ok(socket)
    }

    /// The socket would reconnect by itself, but silently, and that would hide a restart.
    async fn listen(&mut self, mut socket: SubSocket) -> Fault {
        let mut changes = socket.monitor();
        self.resume().await;
        self.joined = true;
        let mut behind = false;
        loop {
            tokio::select! {
                biased;
                Some(change) = changes.next() => if matches!(change, SocketEvent::Disconnected(_)) {
                    return Fault::Closed;
                },
                message = socket.recv() => match message {
                    Ok(message) => {
                        behind = false;
                        self.receive(message).await;
                    }
                    Err(error) => return error.into(),
                },
                () = sleep(QUIET), if self.publisher.replay_address.is_some() => {
                    if behind {
                        return Fault::Behind;
                    }
                    let (before, restarts) = (self.sequence.last(), self.restarts);
                    let caught_up = self.catch_up().await;
                    if self.restarts != restarts {
                        return Fault::Orphaned;
                    }
                    behind = before != self.sequence.last();
                    if behind && !caught_up {
                        return Fault::Behind;
                    }
                }
            }
            tokio::task::yield_now().await;
        }
    }

    /// Works out what happened while we were not connected.
    async fn resume(&mut self) {
        if self.catch_up().await {
            self.index.confirm(self.publisher.rank);
        } else if self.sequence.last().is_some() {
            self.index.lose_track(self.ranks, Doubt::Missed);
        } else {
            // The first batch's number will tell whether any came before it.
            self.index.clear(self.ranks);
        }
    }

    /// Tells whether a replay reached its end.
    async fn catch_up(&mut self) -> bool {
        let had_history = self.sequence.last().is_some();
        match self.replay().await {
            // A publisher that had sent anything would still have its last batch.
            Some(0) if had_history => {
                self.restart();
                self.replay().await.is_some()
            }
            batches => batches.is_some(),
        }
    }

    async fn receive(&mut self, message: ZmqMessage) {
        let frames = message.into_vec();
        match &frames[..] {
            // ATOM numbers nothing, and names the rank in the payload.
            [payload] | [_, payload] => {
                self.ranks = Ranks::All;
                let rank = self.apply(payload);
                self.index.confirm(rank);
            }
            frames => match numbered(frames) {
                Some((number, payload)) => {
                    if self.sequence.judge(number, payload) == Step::Restart {
                        self.restart();
                    }
                    if self.sequence.judge(number, payload) == Step::Gap {
                        // Until it has caught up, the index may hold blocks that are gone.
                        self.index.suspend(self.ranks);
                        self.replay().await;
                    }
                    self.accept(number, payload);
                    self.index.confirm(self.publisher.rank);
                }
                None => self.index.lose_track(self.ranks, Doubt::Unreadable),
            },
        }
    }

    /// Applies a batch when nothing more can be done about what came before it.
    fn accept(&mut self, number: u64, payload: &[u8]) {
        match self.sequence.judge(number, payload) {
            Step::Next => {}
            Step::Repeat => return,
            Step::Gap | Step::Restart => self.index.lose_track(self.ranks, Doubt::Missed),
        }
        self.sequence.advance(number, payload);
        self.apply(payload);
    }

    /// Gives the rank that the batch was for.
    fn apply(&self, payload: &[u8]) -> u32 {
        let Some(batch) = msgpack::decode(payload) else {
            self.index.lose_track(self.ranks, Doubt::Unreadable);
            return self.publisher.rank;
        };
        let rank = batch.rank.filter(|_| self.ranks == Ranks::All).unwrap_or(self.publisher.rank);
        if self.index.apply(rank, batch.events) && self.joined {
            self.index.announce_clearing(rank);
        }
        rank
    }

    fn restart(&mut self) {
        self.restarts += 1;
        self.sequence = Sequence::default();
        self.index.clear(self.ranks);
        self.index.announce_clearing(self.publisher.rank);
    }

    /// Catches up. Gives the number of batches that the publisher had, or `None` without a replay.
    async fn replay(&mut self) -> Option<usize> {
        let address = self.publisher.replay_address.clone()?;
        let result = self.replay_from(&address).await;
        if let Err(fault) = &result
            && !self.replay_failed
        {
            warn!(address, %fault, "KV events were not replayed; check `replay_port`");
        }
        self.replay_failed = result.is_err();
        result.ok()
    }

    async fn replay_from(&mut self, address: &str) -> Result<usize, Fault> {
        let mut total = 0;
        'rounds: for _ in 0..REPLAY_ROUNDS {
            let mut socket = DealerSocket::new();
            timeout(PATIENCE, socket.connect(address)).await??;
            // Asking for our last batch again shows whether it is still the same publisher.
            let last = self.sequence.last();
            let mut request = ZmqMessage::from(Bytes::new());
            request.push_back(last.unwrap_or(0).to_be_bytes().to_vec().into());
            timeout(PATIENCE, socket.send(request)).await??;

            for position in 0_u64.. {
                let progressed = self.sequence.last() != last;
                let patience = if progressed { REPLAY_PAUSE } else { PATIENCE };
                let frames = match timeout(patience, socket.recv()).await {
                    Err(_) if progressed => continue 'rounds,
                    answer => answer??.into_vec(),
                };
                let (number, payload) = numbered(&frames).ok_or(Fault::BadReplay)?;
                if number == END_OF_REPLAY {
                    return Ok(total);
                }
                total += 1;
                match self.sequence.judge(number, payload) {
                    Step::Restart => {
                        self.restart();
                        continue 'rounds;
                    }
                    // A gap that a fresh request meets straight away is in the buffer itself.
                    Step::Gap if position > 1 => continue 'rounds,
                    _ => self.accept(number, payload),
                }
                tokio::task::yield_now().await;
            }
        }
        Err(Fault::BadReplay)
    }
}

/// Live and replayed messages differ in how they start, but all end with a number and a payload.
fn numbered(frames: &[Bytes]) -> Option<(u64, &[u8])> {
    let [.., number, payload] = frames else { return None };
    Some((u64::from_be_bytes(number[..].try_into().ok()?), payload))
}
