//! Clients that hold streaming chats and check every reply.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::task::JoinSet;
use warmroute_core::decision::Reason;
use warmroute_core::headers::REPLICA;
use warmroute_sim::replica::{BODY_HASH, body_hash, generated_text};
use warmroute_tests::harness::{Reply, Request, http_client, text};

const CLIENTS: u64 = 12;
const TURNS: usize = 3;
/// The pause between a client's requests, which also bounds how fast failures can pile up.
const THINK: Duration = Duration::from_millis(50);

/// Something that a request passes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Target {
    Gateway(usize),
    Replica(SocketAddr),
}

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) targets: Vec<Target>,
    pub(crate) sent: Instant,
    pub(crate) ended: Instant,
    /// Whether it ended normally with a body changed, which no fault excuses.
    pub(crate) corrupt: bool,
    #[expect(dead_code, reason = "it is printed when the run fails")]
    detail: String,
}

#[derive(Default)]
struct Board {
    gateways: Vec<String>,
    stopping: bool,
    whole: u64,
    failures: Vec<Failure>,
    /// When each target's latest request with a fresh pick was sent.
    routed: HashMap<Target, Instant>,
}

pub(crate) struct Load {
    board: Arc<Mutex<Board>>,
    clients: JoinSet<()>,
}

impl Load {
    pub(crate) fn start(gateways: Vec<String>, seed: u64) -> Self {
        let board = Arc::new(Mutex::new(Board { gateways, ..Board::default() }));
        let mut seeds = fastrand::Rng::with_seed(seed);
        let clients =
            (0..CLIENTS).map(|number| client(board.clone(), number, seeds.fork())).collect();
        Self { board, clients }
    }

    pub(crate) fn set_gateways(&self, gateways: Vec<String>) {
        self.board.lock().unwrap().gateways = gateways;
    }

    pub(crate) fn not_routed_since(&self, since: Instant, mut targets: Vec<Target>) -> Vec<Target> {
        let board = self.board.lock().unwrap();
        targets.retain(|target| board.routed.get(target).is_none_or(|sent| *sent < since));
        targets
    }

    pub(crate) fn take_failures(&self) -> Vec<Failure> {
        std::mem::take(&mut self.board.lock().unwrap().failures)
    }

    /// Lets running requests end, and gives the count of whole replies and the last failures.
    pub(crate) async fn stop(self) -> (u64, Vec<Failure>) {
        self.board.lock().unwrap().stopping = true;
        self.clients.join_all().await;
        let mut board = self.board.lock().unwrap();
        (board.whole, std::mem::take(&mut board.failures))
    }
}

async fn client(board: Arc<Mutex<Board>>, number: u64, mut random: fastrand::Rng) {
    let http = http_client().build().unwrap();
    let mut messages: Vec<Value> = Vec::new();
    loop {
        let (gateway, url) = {
            let board = board.lock().unwrap();
            if board.stopping {
                return;
            }
            // Some clients keep to the first gateway, so load goes on while the other is frozen.
            let gateway =
                if number.is_multiple_of(3) { 0 } else { random.usize(..board.gateways.len()) };
            (gateway, board.gateways[gateway].clone())
        };
        if messages.len() == TURNS {
            messages.clear();
        }
        messages.push(json!({"role": "user", "content": text(random.u64(..), 2_000)}));
        let tokens = random.u32(20..120);
        let request = Request::chat(json!(messages)).with("max_tokens", tokens).streamed();

        let sent = Instant::now();
        let mut targets = vec![Target::Gateway(gateway)];
        let outcome = async {
            let stream = request.open(&http, &url).await?;
            let replica = stream.reply.served_by().or(stream.reply.header(REPLICA).parse().ok());
            targets.extend(replica.map(Target::Replica));
            stream.try_finish().await
        };
        let fault = match outcome.await {
            Err(error) => Some((false, format!("{error:?}"))),
            Ok(reply) if !is_whole(&request, tokens, &reply) => {
                Some((reply.status == 200, format!("{reply:?}")))
            }
            Ok(reply) => {
                board.lock().unwrap().note_whole(&reply, &targets, sent);
                None
            }
        };
        if let Some((corrupt, detail)) = fault {
            let failure = Failure { targets, sent, ended: Instant::now(), corrupt, detail };
            board.lock().unwrap().failures.push(failure);
        }
        tokio::time::sleep(THINK).await;
    }
}

impl Board {
    fn note_whole(&mut self, reply: &Reply, targets: &[Target], sent: Instant) {
        self.whole += 1;
        let picked = Reason::ALL.iter().any(|why| why.is_pick() && why.as_str() == reply.reason());
        for target in targets.iter().filter(|_| picked && reply.freshness() == "fresh") {
            let latest = self.routed.entry(*target).or_insert(sent);
            *latest = sent.max(*latest);
        }
    }
}

/// Whether the replica got the request's exact bytes, and the client every token once and in order.
fn is_whole(request: &Request, tokens: u32, reply: &Reply) -> bool {
    let events = reply.events();
    let text = events.iter().filter_map(|event| event["choices"][0]["delta"]["content"].as_str());
    reply.status == 200
        && reply.header(BODY_HASH) == body_hash(&request.body()).to_string()
        && text.collect::<String>() == generated_text(tokens)
        && reply.body.ends_with("data: [DONE]\n\n")
}
