//! `make bench`: time to first token, live, beside Envoy's balancer and the real rival routers.
//!
//! The routers run side by side, each before its own identical, cold fleet. For the same wall
//! time that needs a far smaller speed-up than taking turns, and a speed-up magnifies each
//! router's overhead. It also means that all of them meet the same machine.

mod case;
mod lag;
mod report;
mod routers;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use clap::{Parser, ValueEnum};
use futures::future::try_join_all;
use tokio::signal::unix::{SignalKind, signal};
use warmroute_sim::drive::{Drive, spawn_fleet};
use warmroute_sim::engine::Costs;
use warmroute_sim::fleet::BLOCK_TOKENS;
use warmroute_sim::replica::{Kind, Replica, Spec};
use warmroute_sim::summary::Summary;
use warmroute_sim::workload::{Form, Pattern};

use self::case::Case;
use self::routers::{Programs, Router};

/// Keeps the routers from all getting the same request at the same moment.
const STAGGER: Duration = Duration::from_millis(170);
/// Rare enough to be cheap, and often enough that smg does not take a replica for wedged.
const WRITE_INTERVAL: Duration = Duration::from_secs(1);

/// Compares routers on simulated replicas, and prints the results as Markdown.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    programs: Programs,
    /// A Mooncake or Azure trace to replay
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Generated workloads to run; none if the flag is bare [default: those with a target]
    #[arg(long, value_name = "NAME", value_delimiter = ',', num_args = 0..)]
    workload: Option<Vec<Pattern>>,
    /// Routers to compare [default: all]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    router: Vec<Router>,
    /// How long each workload sends for; a trace gets three times as long
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=3_600))]
    seconds: u32,
    /// Send each prompt as a list of messages instead of one string
    #[arg(long)]
    messages: bool,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let mut terminate = signal(SignalKind::terminate())?;
    // Dropping the run ends every process that it started.
    tokio::select! {
        result = bench(&args) => result,
        _ = tokio::signal::ctrl_c() => anyhow::bail!("interrupted"),
        _ = terminate.recv() => anyhow::bail!("terminated"),
    }
}

async fn bench(args: &Args) -> anyhow::Result<()> {
    let chosen = |router: &&Router| args.router.is_empty() || args.router.contains(router);
    let routers: Vec<_> = Router::value_variants().iter().filter(chosen).copied().collect();
    let seconds = f64::from(args.seconds);
    let mut cases = Vec::new();
    if let Some(trace) = &args.trace {
        cases.push(Case::trace(trace, 3.0 * seconds)?);
    }
    let patterns = args.workload.as_deref().unwrap_or(&case::DEFAULT_PATTERNS);
    cases.extend(patterns.iter().map(|&pattern| Case::generated(pattern, seconds)));

    let mut verdicts = Vec::new();
    let mut failed = 0;
    for case in &cases {
        let (results, lag) = run(args, case, &routers).await?;
        println!("{}", report::results(case, &results, lag));
        verdicts.extend(report::verdicts(case, &results));
        failed += results.iter().map(|(_, summary)| summary.failed).sum::<usize>();
    }
    println!("{}", report::targets(verdicts));
    anyhow::ensure!(failed == 0, "{failed} requests failed, so the comparison is not sound");
    Ok(())
}

async fn run(
    args: &Args,
    case: &Case,
    routers: &[Router],
) -> anyhow::Result<(Vec<(Router, Summary)>, Duration)> {
    eprintln!("{}: starting {} routers", case.workload.name, routers.len());
    // SGLang has every endpoint that any of the routers polls.
    let spec = Spec {
        kind: Kind::Sglang,
        costs: Costs { block_tokens: BLOCK_TOKENS, ..Costs::default() },
        speedup: case.speedup,
        write_interval: WRITE_INTERVAL,
        ..Spec::default()
    };
    let start = async |router: &Router| {
        let fleet = spawn_fleet(&case.workload, &spec)?;
        let running = router.start(&args.programs, &fleet, case.speedup).await;
        anyhow::Ok((running.with_context(|| format!("cannot start {router}"))?, fleet))
    };
    let stands = try_join_all(routers.iter().map(start)).await?;

    eprintln!("{}: sending for {:.0} s", case.workload.name, case.wall_seconds());
    let form = if args.messages { Form::Chat } else { Form::Completion };
    let runs =
        (0..).zip(routers).zip(&stands).map(async |((position, router), (running, fleet))| {
            tokio::time::sleep(STAGGER * position).await;
            let drive = Drive {
                gateways: running.gateways.clone(),
                replicas: fleet.iter().map(Replica::addr).collect(),
                form,
                rate: case.rate,
                speedup: case.speedup,
            };
            let outcome = drive.run(Arc::clone(&case.workload)).await?;
            if let Some(error) = outcome.error {
                eprintln!(
                    "{router}: {} requests failed, one with: {error}",
                    outcome.summary.failed
                );
            }
            anyhow::Ok((*router, outcome.summary))
        });
    let (results, lag) = lag::during(try_join_all(runs)).await;
    Ok((results?, lag))
}
