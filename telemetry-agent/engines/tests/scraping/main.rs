//! A scraper against simulated replicas, and against a scripted server for what those cannot do.

mod deployments;
mod engines;
mod faults;
mod minimal;
mod progress;
mod scripted;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde_json::json;
use warmroute_config::{Backend, Source};
use warmroute_engines::{Report, ScrapeError, Scraper};
use warmroute_sim::replica::{Kind, Replica};

const TIMEOUT: Duration = Duration::from_secs(20);

fn backend(address: SocketAddr) -> Backend {
    Backend::new("test", Source::Host { host: address.ip().to_string(), port: address.port() })
}

fn scraper_with(address: SocketAddr, change: impl FnOnce(&mut Backend)) -> Scraper {
    let mut backend = backend(address);
    change(&mut backend);
    Scraper::new(&backend, address, TIMEOUT)
}

fn scraper(replica: &Replica) -> Scraper {
    scraper_with(replica.addr(), |backend| backend.metrics_url = replica.metrics_url())
}

/// Scrapes until `wanted` accepts the outcome.
async fn scrape_until(
    scraper: &mut Scraper,
    wanted: impl Fn(&Result<Report, ScrapeError>) -> bool,
) -> Result<Report, ScrapeError> {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        let outcome = scraper.scrape().await;
        if wanted(&outcome) {
            return outcome;
        }
        assert!(Instant::now() < deadline, "the last scrape gave {outcome:?}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

async fn report_where(scraper: &mut Scraper, wanted: impl Fn(&Report) -> bool) -> Report {
    scrape_until(scraper, |outcome| outcome.as_ref().is_ok_and(&wanted)).await.unwrap()
}

/// Ends when the whole reply has come. Nothing is sent before it is awaited.
fn generate(replica: &Replica, prompt: &str, tokens: u32) -> impl Future<Output = ()> + use<> {
    let (path, body) = match replica.spec().kind {
        Kind::Triton | Kind::TritonLlmapi => {
            ("/v2/models/simulated/generate", json!({"text_input": prompt, "max_tokens": tokens}))
        }
        _ => ("/v1/completions", json!({"prompt": prompt, "max_tokens": tokens})),
    };
    let request = scraper(replica).client().unwrap().post(replica.url() + path).json(&body);
    async { drop(request.send().await.unwrap().error_for_status().unwrap().bytes().await.unwrap()) }
}
