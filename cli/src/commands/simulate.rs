//! `warmroute simulate`

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Context;
use clap::builder::RangedU64ValueParser;
use clap::{ValueEnum, value_parser};
use warmroute_core::settings::Weights;
use warmroute_sim::engine::Costs;
use warmroute_sim::fleet::{Rule, VirtualFleet};
use warmroute_sim::plot::plot;
use warmroute_sim::summary::time_text;
use warmroute_sim::sweep::{Curves, Sweep};
use warmroute_sim::workload::{Pattern, Workload, read_trace};

const REQUESTS_PER_REPLICA: usize = 500;
/// Every prompt's hashes stay in memory, so a large fleet gets fewer requests a replica.
const MOST_DEFAULT_REQUESTS: usize = 64_000;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Generated workloads to run [default: all, unless there is a trace]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    workload: Vec<Pattern>,
    /// A Mooncake or Azure trace to replay, gzipped or not
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The size of the fleet
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = count_up_to(1_000))]
    replicas: usize,
    /// Requests in each run [default: 500 a replica up to 64000, or the whole trace]
    #[arg(long, value_name = "N", value_parser = count_up_to(1_000_000))]
    requests: Option<usize>,
    /// Loads to run, as shares of what the fleet could serve with a perfect cache
    #[arg(long, value_name = "SHARE", value_delimiter = ',', value_parser = positive)]
    #[arg(default_value = "0.3,0.5,0.7")]
    load: Vec<f64>,
    /// Loads to run, in requests a second
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = positive)]
    #[arg(conflicts_with = "load")]
    rate: Vec<f64>,
    /// Routing rules to compare [default: all]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    rule: Vec<Rule>,
    /// Take warmroute's weights from this config
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Fixes the generated requests and every random draw
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Write a plot of TTFT against load to DIR/WORKLOAD.svg
    #[arg(long, value_name = "DIR")]
    plots: Option<PathBuf>,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    costs: CostArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Costs of one replica")]
struct CostArgs {
    /// Tokens prefilled a second
    #[arg(long, value_name = "N", value_parser = positive)]
    #[arg(default_value_t = Costs::default().prefill_tokens_per_second)]
    prefill_rate: f64,
    /// The most tokens prefilled in one step
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    #[arg(default_value_t = Costs::default().chunk_tokens)]
    chunk_tokens: u32,
    /// The fixed time of a step
    #[arg(long, value_name = "TIME", value_parser = brief, default_value = "12ms")]
    step_time: Duration,
    /// What each live KV token adds to a step
    #[arg(long, value_name = "TIME", value_parser = brief, default_value = "40ns")]
    kv_token_time: Duration,
    /// The size of the KV cache
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    #[arg(default_value_t = Costs::default().kv_tokens)]
    kv_tokens: u64,
    /// The most requests that run at once
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    #[arg(default_value_t = Costs::default().max_running)]
    max_running: u32,
}

impl CostArgs {
    fn costs(&self) -> Costs {
        Costs {
            prefill_tokens_per_second: self.prefill_rate,
            chunk_tokens: self.chunk_tokens,
            step_seconds: self.step_time.as_secs_f64(),
            live_token_seconds: self.kv_token_time.as_secs_f64(),
            kv_tokens: self.kv_tokens,
            max_running: self.max_running,
            ..Costs::default()
        }
    }
}

fn count_up_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

fn positive(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number| (0.01..=1e9).contains(number));
    number.ok_or("expected a number from 0.01 to 1e9")
}

fn brief(text: &str) -> Result<Duration, String> {
    let time = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if time > Duration::from_secs(1) { Err("expected at most 1s".to_owned()) } else { Ok(time) }
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    tokio::task::spawn_blocking(move || simulate(&args)).await?
}

fn simulate(args: &Args) -> anyhow::Result<()> {
    let costs = args.costs.costs();
    let weights = match &args.config {
        Some(file) => warmroute_config::load_partial(file)?.routing.weights,
        None => Weights::default(),
    };
    let workloads = workloads(args)?;
    if let Some(folder) = &args.plots {
        std::fs::create_dir_all(folder)
            .with_context(|| format!("cannot create the folder {}", folder.display()))?;
    }

    let mut out = std::io::stdout();
    let mut results = Vec::new();
    for workload in workloads {
        let curves = sweep(args, VirtualFleet::new(workload, costs), weights);
        anyhow::ensure!(
            curves.points.iter().any(|point| point.summary.served > 0),
            "no request of {} fits in a KV cache of {} tokens; raise --kv-tokens",
            curves.workload,
            costs.kv_tokens
        );
        if let Some(folder) = &args.plots {
            let file = folder.join(&curves.workload).with_extension("svg");
            std::fs::write(&file, plot(&curves))
                .with_context(|| format!("cannot write {}", file.display()))?;
        }
        if !args.json {
            let Curves { workload, replicas, no_queue_ttft_seconds, .. } = &curves;
            let alone = time_text(*no_queue_ttft_seconds);
            writeln!(out, "{workload} on {replicas} simulated replicas (no-queue TTFT {alone})\n")?;
            writeln!(out, "{}\n", curves.table())?;
        }
        results.push(curves);
    }
    if args.json {
        let report =
            serde_json::json!({ "simulated": true, "seed": args.seed, "workloads": results });
        writeln!(out, "{report:#}")?;
    }
    Ok(())
}

fn workloads(args: &Args) -> anyhow::Result<Vec<Workload>> {
    let mut workloads = Vec::new();
    if let Some(file) = &args.trace {
        workloads.push(read_trace(file, args.requests.unwrap_or(usize::MAX), args.replicas)?);
    }
    let all = args.workload.is_empty() && args.trace.is_none();
    let patterns = if all { Pattern::value_variants() } else { &args.workload };
    let count =
        args.requests.unwrap_or(MOST_DEFAULT_REQUESTS.min(REQUESTS_PER_REPLICA * args.replicas));
    workloads.extend(patterns.iter().map(|each| each.generate(count, args.replicas, args.seed)));
    Ok(workloads)
}

fn sweep(args: &Args, fleet: VirtualFleet, weights: Weights) -> Curves {
    let capacity = fleet.workload().capacity(fleet.costs());
    let mut rates = args.rate.clone();
    if rates.is_empty() {
        rates.extend(args.load.iter().map(|load| load * capacity));
    }
    rates.sort_by(f64::total_cmp);
    rates.dedup();
    let chosen = |rule: &&Rule| args.rule.is_empty() || args.rule.contains(rule);
    let rules: Vec<_> = Rule::value_variants().iter().filter(chosen).copied().collect();

    let (name, total) = (&fleet.workload().name, rules.len() * rates.len());
    let terminal = std::io::stderr().is_terminal();
    let done = AtomicUsize::new(0);
    if !terminal {
        eprintln!("simulating {name}: {total} runs");
    }
    let curves = Sweep { rules, rates, weights, seed: args.seed }.run(&fleet, || {
        if terminal {
            eprint!("\rsimulating {name}: {}/{total}", done.fetch_add(1, Ordering::Relaxed) + 1);
        }
    });
    if terminal {
        eprint!("\r\x1b[K");
    }
    curves
}
