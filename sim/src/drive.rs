//! Sends a workload to live gateways and times the replies.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use warmroute_core::scan::classify;
use warmroute_core::usage::UsageReader;

use crate::replica::{self, Replica, Spec};
use crate::summary::{Sample, Summary};
use crate::workload::{Form, Request, Workload};

/// How long a reply may stay silent, in simulated seconds, before it counts as failed.
const PATIENCE_SECONDS: f64 = 600.0;

/// Starts the cold, simulated vLLM replicas that `workload` is meant for.
pub fn spawn_fleet(workload: &Workload, spec: &Spec) -> std::io::Result<Vec<Replica>> {
    let at_speed = |speed| Spec { speedup: spec.speedup * speed, ..spec.clone() };
    workload.speeds.iter().map(|&speed| replica::spawn(at_speed(speed))).collect()
}

/// A client for plain HTTP on loopback, which gives up on a reply that is silent for `patience`.
pub fn client(patience: Duration) -> Result<reqwest::Client, reqwest::Error> {
    // An error here means that a provider is installed already.
    #[allow(deprecated, reason = "the other provider needs more than a C compiler to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder().tls_certs_only([]).no_proxy().read_timeout(patience).build()
}

/// Where to send a workload, and how fast.
#[derive(Clone, Debug)]
pub struct Drive {
    /// Each request goes to one of these at random.
    pub gateways: Vec<SocketAddr>,
    /// The fleet, for requests that bypass the gateways.
    pub replicas: Vec<SocketAddr>,
    /// The API to use.
    pub form: Form,
    /// Requests a simulated second.
    pub rate: f64,
    /// Simulated seconds in a real one. The replicas must be sped up by as much.
    pub speedup: f64,
}

/// The results of a live run, in simulated time.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// What was measured.
    pub summary: Summary,
    /// Why one of the failed requests failed.
    pub error: Option<String>,
}

impl Drive {
    /// Sends every request when it is due and its previous turn has ended.
    pub async fn run(self, workload: Arc<Workload>) -> Result<Outcome, reqwest::Error> {
        let client = client(Duration::from_secs_f64(PATIENCE_SECONDS / self.speedup))?;
        let start = Instant::now();
        let due = workload.schedule(self.rate * self.speedup);
        let run = Arc::new(Run {
            due: due.into_iter().map(|at| start + Duration::from_secs_f64(at)).collect(),
            next_turns: workload.next_turns(),
            drive: self,
            workload,
            client,
        });

        let mut sessions = JoinSet::new();
        for (position, request) in run.workload.requests.iter().enumerate() {
            if request.after.is_none() {
                sessions.spawn(Arc::clone(&run).session(position));
            }
        }
        let (mut samples, mut failed, mut error) = (Vec::new(), 0, None);
        for result in sessions.join_all().await.into_iter().flatten() {
            match result {
                Ok(sample) => samples.push(sample),
                Err(cause) => {
                    failed += 1;
                    error.get_or_insert_with(|| format!("{cause:#}"));
                }
            }
        }
        Ok(Outcome { summary: Summary::of(samples, failed), error })
    }
}

struct Run {
    drive: Drive,
    workload: Arc<Workload>,
    client: reqwest::Client,
    due: Vec<Instant>,
    next_turns: Vec<Option<usize>>,
}

impl Run {
    async fn session(self: Arc<Self>, first: usize) -> Vec<anyhow::Result<Sample>> {
        let mut results = Vec::new();
        let mut turn = Some(first);
        while let Some(position) = turn {
            sleep_until(self.due[position]).await;
            let request = &self.workload.requests[position];
            let gateways = &self.drive.gateways;
            let draw = fastrand::Rng::with_seed(position as u64).usize(..gateways.len());
            let to = request.bypass.map_or(gateways[draw], |replica| self.drive.replicas[replica]);
            let result = self.send(request, to).await;
            if request.bypass.is_none() {
                results.push(result);
            }
            turn = self.next_turns[position];
        }
        results
    }

    async fn send(&self, request: &Request, to: SocketAddr) -> anyhow::Result<Sample> {
        let path = self.drive.form.path();
        let post = self
            .client
            .post(format!("http://{to}{path}"))
            .header(http::header::CONTENT_TYPE, "application/json")
            .body(request.body(self.drive.form));
        let sent = Instant::now();
        let elapsed = || sent.elapsed().as_secs_f64() * self.drive.speedup;
        let mut response = post.send().await?;
        let status = response.status();
        anyhow::ensure!(status.is_success(), "{status}: {:.200}", response.text().await?);

        let mut reader = UsageReader::new(classify(path).0);
        let mut ttft_seconds = None;
        while let Some(chunk) = response.chunk().await? {
            ttft_seconds.get_or_insert_with(elapsed);
            reader.feed(&chunk);
        }
        let usage = reader.usage();
        // A router that cut replies short would look fast.
        anyhow::ensure!(
            usage.output_tokens == Some(request.output_tokens),
            "asked for {} tokens, but the reply reported {:?}",
            request.output_tokens,
            usage.output_tokens
        );
        Ok(Sample {
            ttft_seconds: ttft_seconds.unwrap_or_else(elapsed),
            e2e_seconds: elapsed(),
            prompt_tokens: usage.prompt_tokens.unwrap_or_default(),
            cached_tokens: usage.cached_tokens.unwrap_or_default(),
        })
    }
}
