//! A closed loop of chat requests, each with a shared system prompt and a new conversation.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::ensure;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use warmroute_core::headers;
use warmroute_tests::harness::MODEL;

const CONNECTIONS: u64 = 64;
/// A stream mostly waits for its next token, so it takes more of them to saturate a gateway.
const STREAMS: u64 = 400;
const TURN_BYTES: usize = 4_096;
/// Replaced in each request, so that everything after the system prompt is new to the index.
const NONCE: &str = "################";

#[derive(Clone)]
pub(crate) struct Load {
    body: Bytes,
    nonce_at: usize,
    streamed: bool,
}

/// What a burst of load got.
#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) requests: u64,
    /// Those that warmroute left to Envoy's balancer, which costs less than a pick.
    pub(crate) failed_open: u64,
}

fn prose(random: &mut fastrand::Rng, bytes: usize) -> String {
    let character = |at| match at {
        _ if at % 80 == 79 => '\n',
        _ if random.u8(..6) == 0 => ' ',
        _ => random.lowercase(),
    };
    (0..bytes).map(character).collect()
}

impl Load {
    pub(crate) fn new(body_bytes: usize, streamed: bool) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let mut left = body_bytes * 3 / 4;
        let mut messages =
            vec![json!({"role": "system", "content": prose(&mut random, body_bytes / 4)})];
        while left > 0 {
            let role = if messages.len() % 2 == 1 { "user" } else { "assistant" };
            let nonce = if messages.len() == 1 { NONCE } else { "" };
            let size = left.min(TURN_BYTES);
            messages.push(
                json!({"role": role, "content": nonce.to_owned() + &prose(&mut random, size)}),
            );
            left -= size;
        }
        let body = json!({"messages": messages, "model": MODEL, "stream": streamed}).to_string();
        let nonce_at = body.find(NONCE).expect("the first turn has it");
        Self { body: body.into(), nonce_at, streamed }
    }

    /// Keeps every connection busy for `duration`.
    pub(crate) async fn run(
        &self,
        gateway: SocketAddr,
        duration: Duration,
    ) -> anyhow::Result<Tally> {
        let until = Instant::now() + duration;
        let mut connections = JoinSet::new();
        for _ in 0..if self.streamed { STREAMS } else { CONNECTIONS } {
            connections.spawn(self.clone().connection(gateway, until));
        }
        connections.join_all().await.into_iter().try_fold(Tally::default(), |sum, tally| {
            let Tally { requests, failed_open } = tally?;
            Ok(Tally {
                requests: sum.requests + requests,
                failed_open: sum.failed_open + failed_open,
            })
        })
    }

    /// The median time to a reply's first bytes, with nothing else running.
    pub(crate) async fn latency(&self, gateway: SocketAddr) -> anyhow::Result<Duration> {
        let (mut times, until) = (Vec::new(), Instant::now() + Duration::from_secs(1));
        let mut sender = connect(gateway).await?;
        while Instant::now() < until {
            let began = Instant::now();
            let mut body = self.send(&mut sender).await?.into_body();
            body.frame().await.transpose()?;
            times.push(began.elapsed());
            if self.streamed {
                sender = connect(gateway).await?;
            } else {
                body.collect().await?;
            }
        }
        times.sort();
        Ok(times[times.len() / 2])
    }

    async fn connection(self, gateway: SocketAddr, until: Instant) -> anyhow::Result<Tally> {
        let (mut sender, mut tally) = (connect(gateway).await?, Tally::default());
        while Instant::now() < until {
            let response = self.send(&mut sender).await?;
            let reason = response.headers().get(headers::REASON);
            tally.failed_open += u64::from(
                reason.is_some_and(|why| why != "least_load" && why != "prefix_affinity"),
            );
            response.into_body().collect().await?;
            tally.requests += 1;
        }
        Ok(tally)
    }

    async fn send(&self, sender: &mut Sender) -> anyhow::Result<http::Response<Incoming>> {
        let mut body = self.body.to_vec();
        let nonce = format!("{:016x}", fastrand::u64(..));
        body[self.nonce_at..][..NONCE.len()].copy_from_slice(nonce.as_bytes());
        let request = http::Request::post("/v1/chat/completions")
            .header("host", "gateway")
            .header("content-type", "application/json");
        sender.ready().await?;
        let response = sender.send_request(request.body(Full::new(Bytes::from(body)))?).await?;
        ensure!(response.status() == 200, "the gateway answered {}", response.status());
        Ok(response)
    }
}

type Sender = SendRequest<Full<Bytes>>;

async fn connect(gateway: SocketAddr) -> anyhow::Result<Sender> {
    let socket = TcpStream::connect(gateway).await?;
    socket.set_nodelay(true)?;
    let (sender, connection) = handshake(TokioIo::new(socket)).await?;
    tokio::spawn(connection);
    Ok(sender)
}
