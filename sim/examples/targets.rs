//! Holds the queue and the learned cache sizes to the project's targets, in virtual time.
//!
//! It prints each case's table, and then one row for each target.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use warmroute_sim::capacity::rate_at_slowdown;
use warmroute_sim::engine::Costs;
use warmroute_sim::fleet::{Rule, Setup, VirtualFleet};
use warmroute_sim::report::Figures;
use warmroute_sim::scenario::{Comparison, Row, Scenario, Staging};
use warmroute_sim::summary::table;
use warmroute_sim::workload::{Pattern, read_trace};

const REPLICAS: usize = 8;
const CALM_LOAD: f64 = 0.5;

/// With no case named, it runs every scenario.
#[derive(Parser)]
struct Args {
    /// Scenarios to run
    #[arg(value_delimiter = ',')]
    scenario: Vec<Scenario>,
    /// Overload the fleet with this trace
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Run every generated workload below saturation, streamed and not
    #[arg(long)]
    calm: bool,
    /// Requests in a trace's run or a calm one
    #[arg(long, value_name = "N", default_value_t = 3_000)]
    requests: usize,
    /// How many times over the agents or the documents would fill the GPU caches
    #[arg(long, value_name = "N", default_value_t = Staging::default().overflow)]
    overflow: f64,
    /// Stream no reply in the scenarios
    #[arg(long)]
    unstreamed: bool,
    /// Of the rivals, run only least request
    #[arg(long)]
    quick: bool,
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
}

/// The rows of the last table.
#[derive(Default)]
struct Targets(Vec<Vec<String>>);

impl Targets {
    fn judge(&mut self, case: &str, measure: &str, value: f64, wanted: RangeInclusive<f64>) {
        let verdict = if wanted.contains(&value) { "met" } else { "MISSED" };
        let wanted = match wanted.into_inner() {
            (0.0, most) => format!("at most {most}"),
            (least, f64::INFINITY) => format!("at least {least}"),
            (least, most) => format!("{least} to {most}"),
        };
        self.0
            .push([case, measure, &format!("{value:.2}"), &wanted, verdict].map(Into::into).into());
    }
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let all = args.scenario.is_empty() && args.trace.is_none() && !args.calm;
    let Args { overflow, unstreamed, seed, .. } = args;
    let staging = Staging { costs: Costs::default(), overflow, unstreamed, seed };
    let mut targets = Targets::default();
    for &scenario in if all { Scenario::value_variants() } else { &args.scenario } {
        let comparison = scenario.compare(staging, &setups(scenario, &args));
        println!("### {}\n\n{}\n", scenario.name(), comparison.table());
        judge(&comparison, &mut targets);
    }
    if let Some(file) = &args.trace {
        let workload = read_trace(file, args.requests, REPLICAS)?;
        overload(&VirtualFleet::new(workload, staging.costs), seed, &mut targets);
    }
    if args.calm {
        calm(&args, staging.costs, &mut targets);
    }
    println!("{}", table(&["Case", "Measure", "Value", "Target", ""], 2, targets.0));
    Ok(())
}

fn setups(scenario: Scenario, args: &Args) -> Vec<Setup> {
    let ours = Setup::new(Rule::Warmroute, args.seed);
    let mut setups = ours.clone().both_ways();
    setups.extend([2, 4].map(|gateways| Setup { gateways, ..ours.clone() }));
    let is_rival = |rule: &&Rule| match rule {
        Rule::Warmroute | Rule::RoundRobin => false,
        Rule::LeastRequest => true,
        _ => !args.quick && scenario != Scenario::SmallCache,
    };
    let rivals = Rule::value_variants().iter().filter(is_rival);
    setups.extend(rivals.flat_map(|&rule| Setup::new(rule, args.seed).both_ways()));
    setups
}

fn judge(comparison: &Comparison, targets: &mut Targets) {
    let Comparison { scenario, calm, rows, .. } = comparison;
    let row = |label| rows.iter().find(|row| row.label == label).expect("every case has this run");
    let (one, two, four) = (row("warmroute"), row("warmroute-x2"), row("warmroute-x4"));
    let rivals = rows.iter().filter(|row| !row.label.starts_with("warmroute")).map(|row| row.score);
    let best_calm = calm.iter().map(|row| row.score).fold(0.0, f64::max);
    let case = scenario.name();
    let mut judge = |measure, value, wanted| targets.judge(&case, measure, value, wanted);
    match scenario {
        Scenario::BatchDump | Scenario::TenantDump => {
            let done = |row: &Row| {
                let dump = row.groups.get("batch").or(row.groups.get("bulk"));
                dump.map_or(f64::NAN, |dump| dump.finish_seconds)
            };
            judge("p90 / alone", one.score / best_calm, 0.0..=4.0);
            judge("p90 / alone, 2 gateways", two.score / best_calm, 0.0..=6.0);
            judge(
                "Dump's time / least request's",
                done(one) / done(row("least-request")),
                0.0..=1.1,
            );
        }
        Scenario::BusyTenants => {
            judge("Service", one.score, 2.55..=3.45);
            judge("Service, 4 gateways", four.score, 2.55..=3.45);
        }
        Scenario::ManyAgents => {
            judge("Turns / peak", one.score / best_calm, 0.85..=f64::INFINITY);
            judge(
                "Turns / best rival",
                one.score / rivals.fold(0.0, f64::max),
                2.0..=f64::INFINITY,
            );
        }
        Scenario::SmallCache => judge("Points of error", one.score * 100.0, -5.0..=5.0),
        _ => {
            let best = rivals.fold(f64::INFINITY, f64::min);
            judge("Mean TTFT / best rival", one.score / best, 0.0..=1.0);
            if let Some(real) = rows.iter().find(|row| row.label == "cache-aware") {
                judge("Mean TTFT / cache-aware", one.score / real.score, 0.0..=1.0);
            }
        }
    }
}

/// warmroute with its queue, and then without.
fn on_and_off(fleet: &VirtualFleet, rate: f64, seed: u64) -> [Figures; 2] {
    let play = |queue| fleet.play(&Setup { queue, ..Setup::new(Rule::Warmroute, seed) }, rate);
    std::thread::scope(|scope| {
        let off = scope.spawn(|| play(false));
        [play(true), off.join().expect("a run does not panic")].map(|report| report.figures())
    })
}

fn lines(case: &str, runs: [Figures; 2]) -> impl Iterator<Item = Vec<String>> {
    let line = move |(queue, run): (&str, Figures)| {
        [&[case.to_owned(), queue.to_owned()], &run.cells()[..]].concat()
    };
    ["on", "off"].into_iter().zip(runs).map(line)
}

fn print(title: &str, lines: Vec<Vec<String>>) {
    let headings = [&["Workload", "Queue"], &Figures::COLUMNS[..]].concat();
    println!("### {title}\n\n{}\n", table(&headings, 2, lines));
}

fn overload(fleet: &VirtualFleet, seed: u64, targets: &mut Targets) {
    let rate = 1.5 * rate_at_slowdown(fleet, 4.0, seed);
    let (case, runs) = (&fleet.workload().name, on_and_off(fleet, rate, seed));
    print(&format!("overload, at {rate:.2} requests a second"), lines(case, runs).collect());
    let [on, off] = runs.map(|run| run.summary);
    targets.judge(
        case,
        "Mean TTFT, on / off",
        on.ttft_mean_seconds / off.ttft_mean_seconds,
        0.0..=0.6,
    );
    targets.judge(case, "p50, on / off", on.ttft_p50_seconds / off.ttft_p50_seconds, 0.0..=0.4);
    targets.judge(case, "p99, on / off", on.ttft_p99_seconds / off.ttft_p99_seconds, 0.0..=1.5);
}

fn calm(args: &Args, costs: Costs, targets: &mut Targets) {
    let mut all = Vec::new();
    for pattern in Pattern::value_variants() {
        let streamed = pattern.generate(args.requests, REPLICAS, args.seed);
        let rate = CALM_LOAD * streamed.capacity(&costs);
        for (suffix, workload) in [("", streamed.clone()), (", unstreamed", streamed.unstreamed())]
        {
            let case = format!("{}{suffix}", workload.name);
            let runs @ [on, off] = on_and_off(&VirtualFleet::new(workload, costs), rate, args.seed);
            all.extend(lines(&case, runs));
            let ttft = on.summary.ttft_mean_seconds / off.summary.ttft_mean_seconds;
            targets.judge(&case, "Mean TTFT, on / off", ttft, 0.0..=1.03);
            let throughput = on.throughput() / off.throughput();
            targets.judge(&case, "Throughput, on / off", throughput, 0.97..=f64::INFINITY);
        }
    }
    print(&format!("below saturation, at a load of {CALM_LOAD}"), all);
}
