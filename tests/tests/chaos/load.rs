//! Clients that hold streaming chats and check every reply.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::task::JoinSet;
use warmroute_core::decision::Reason;
use warmroute_core::headers::{QUEUE_MS, REPLICA};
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
    pub(crate) had_token: bool,
    #[expect(dead_code, reason = "it is printed when the run fails")]
    detail: String,
}

/// Counts of the replies that arrived whole.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub(crate) whole: u64,
    /// Those among them that waited in the queue.
    pub(crate) waited: u64,
}

#[derive(Default)]
struct Board {
    gateways: Vec<String>,
    stopping: bool,
    totals: Totals,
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

    /// Lets running requests end, and gives the totals and the last failures.
    pub(crate) async fn stop(self) -> (Totals, Vec<Failure>) {
        self.board.lock().unwrap().stopping = true;
        self.clients.join_all().await;
        let mut board = self.board.lock().unwrap();
        (board.totals, std::mem::take(&mut board.failures))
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
        let mut had_token = false;
        let outcome = async {
            let mut stream = request.open(&http, &url).await?;
            let replica = stream.reply.served_by().or(stream.reply.header(REPLICA).parse().ok());
            targets.extend(replica.map(Target::Replica));
            while stream.next().await?.is_some() {
                had_token = had_token || stream.reply.body.contains(generated_text(1).as_str());
            }
            reqwest::Result::Ok(stream.reply)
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
            let failure =
                Failure { targets, sent, ended: Instant::now(), corrupt, had_token, detail };
            board.lock().unwrap().failures.push(failure);
        }
        tokio::time::sleep(THINK).await;
    }
}

impl Board {
    fn note_whole(&mut self, reply: &Reply, targets: &[Target], sent: Instant) {
        self.totals.whole += 1;
        self.totals.waited += u64::from(reply.header(QUEUE_MS) != "0");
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
