//! What warmroute costs in CPU beside plain Envoy, as ratios within one run.
//!
//! Arguments name the parts to run: `sizes`, `chunks`, `workers`, `replicas`. The default is all.

mod backend;
mod load;
mod subject;

use std::time::Duration;

use load::Load;
use subject::{Cpu, Subject};

const WORKERS: usize = 2;
const REPLICAS: usize = 8;
const ROUNDS: usize = 11;
const ROUND: Duration = Duration::from_secs(2);
const KB: usize = 1_000;

/// Each subject's median cost of a request. Subjects take turns, so that drift hits them alike.
async fn compare<const N: usize>(subjects: [&Subject; N], load: &Load) -> anyhow::Result<[Cpu; N]> {
    let mut samples = [(); N].map(|()| Vec::new());
    for round in 0..=ROUNDS {
        for (subject, samples) in subjects.iter().zip(&mut samples) {
            let cpu = subject.measure(load, ROUND).await?;
            // The first round warms up connections, the allocator and V8's optimiser.
            samples.extend((round > 0).then_some(cpu));
        }
    }
    Ok(samples.map(|mut samples| {
        samples.sort_by(|a, b| a.total().total_cmp(&b.total()));
        samples[ROUNDS / 2]
    }))
}

fn row(measure: &str, figures: &str, value: f64, unit: &str, target: f64) {
    let verdict = if value <= target { "met" } else { "MISSED" };
    println!("| {measure} | {figures} | {value:.2}{unit} | {target}{unit}, {verdict} |");
}

fn against_plain(measure: &str, [plain, floor, ours]: [Cpu; 3], target: f64) {
    let figures = format!(
        "plain {:.1} µs; host calls alone {:.1} µs; Envoy {:.1} + agent {:.1} µs",
        plain.envoy, floor.envoy, ours.envoy, ours.agent
    );
    row(measure, &figures, ours.total() / plain.total(), "x", target);
}

async fn pair(replicas: &backend::Backends, workers: usize) -> anyhow::Result<(Subject, Subject)> {
    let addresses = &replicas.addresses;
    Ok((Subject::plain(addresses, workers).await?, Subject::warmroute(addresses, workers).await))
}

async fn sizes() -> anyhow::Result<()> {
    let replicas = backend::start(REPLICAS).await?;
    let (plain, ours) = pair(&replicas, WORKERS).await?;
    let floor = Subject::floor(&replicas.addresses, WORKERS).await?;
    for size in [1, 16, 128] {
        let costs = compare([&plain, &floor, &ours], &Load::new(size * KB, false)).await?;
        against_plain(&format!("CPU a request, {size} KB"), costs, 1.5);
    }
    Ok(())
}

async fn chunks() -> anyhow::Result<()> {
    let replicas = backend::start(REPLICAS).await?;
    let (plain, ours) = pair(&replicas, WORKERS).await?;
    let floor = Subject::floor(&replicas.addresses, WORKERS).await?;
    let costs = compare([&plain, &floor, &ours], &Load::new(KB, true)).await?;
    let per_chunk = costs.map(|cpu| cpu.since(Cpu::default(), backend::CHUNKS as f64));
    against_plain("CPU a streamed chunk", per_chunk, 1.3);
    Ok(())
}

async fn workers() -> anyhow::Result<()> {
    let replicas = backend::start(REPLICAS).await?;
    let (few, many) = (pair(&replicas, WORKERS).await?, pair(&replicas, 16).await?);
    let costs = compare([&few.0, &many.0, &few.1, &many.1], &Load::new(16 * KB, false)).await?;
    let [plain_few, plain_many, ours_few, ours_many] = costs.map(Cpu::total);
    let figures = format!(
        "plain {plain_few:.0} to {plain_many:.0} µs; warmroute {ours_few:.0} to {ours_many:.0} µs"
    );
    let growth = (ours_many / ours_few) / (plain_many / plain_few);
    row("16 workers against 2, beyond plain Envoy's growth, 16 KB", &figures, growth, "x", 1.3);
    Ok(())
}

/// One fleet at a time: scraping 1,000 replicas would take CPU from the other's measurement.
async fn replicas() -> anyhow::Result<()> {
    let mut results = Vec::new();
    for count in [100, 1_000] {
        let replicas = backend::start(count).await?;
        let ours = Subject::warmroute(&replicas.addresses, WORKERS).await;
        let (before, window) = (ours.cpu()?, 4 * ROUND);
        tokio::time::sleep(window).await;
        let cores = ours.cpu()?.since(before, window.as_micros() as f64).agent;
        let [request] = compare([&ours], &Load::new(16 * KB, false)).await?;
        results.push((request.envoy, cores));
        if let (100, Some(memory)) = (count, ours.agent_memory()) {
            let scrapes = format!("{} kB scrapes", replicas.scrape_bytes / KB);
            row("Agent with 100 replicas, CPU", &scrapes, cores, " core", 0.3);
            row("Agent with 100 replicas, memory", "after the load", memory, " MiB", 100.0);
        }
    }
    let ((small, small_cores), (large, large_cores)) = (results[0], results[1]);
    let figures = format!("Envoy {small:.0} to {large:.0} µs");
    row("A request, 1,000 replicas against 100, 16 KB", &figures, large / small, "x", 2.0);
    let figures = format!("{small_cores:.3} to {large_cores:.3} core");
    row("The agent, 1,000 replicas against 100", &figures, large_cores / small_cores, "x", 10.0);
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut parts = Vec::from_iter(std::env::args().skip(1));
    if parts.is_empty() {
        parts = ["sizes", "chunks", "workers", "replicas"].map(String::from).into();
    }
    println!("| Measure | Figures | Result | Target |\n|---|---|---|---|");
    for part in parts {
        match part.as_str() {
            "sizes" => sizes().await?,
            "chunks" => chunks().await?,
            "workers" => workers().await?,
            "replicas" => replicas().await?,
            other => {
                anyhow::bail!("no part is called `{other}`: try sizes, chunks, workers or replicas")
            }
        }
    }
    Ok(())
}
