//! What scraping costs the agent. This is a benchmark: `make bench-agent` runs it.

use std::time::{Duration, Instant};

use nix::unistd::{SysconfVar, sysconf};
use warmroute_sim::replica::{Kind, Replica, Spec};
use warmroute_tests::harness::*;

const WINDOW: Duration = Duration::from_secs(10);

struct Cost {
    cores: f64,
    micros_per_scrape: f64,
    peak_mib: f64,
}

fn cpu_seconds(process: &Process) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", process.pid())).unwrap();
    let user_and_system = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    let ticks: f64 = user_and_system.map(|ticks| ticks.parse::<f64>().unwrap()).sum();
    ticks / sysconf(SysconfVar::CLK_TCK).unwrap().unwrap() as f64
}

fn peak_mib(process: &Process) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

async fn measure(fleet: &[Replica], period: &str) -> Cost {
    let mut settings = config(fleet);
    settings["warmroute"]["scrape_period"] = period.into();
    settings["warmroute"]["ttl"] = "30s".into();
    let agent = Agent::start(settings, &[]).await;
    agent.admin.until_fresh().await;
    let scrapes = || fleet.iter().map(|replica| replica.hits("/metrics")).sum::<u64>();
    let (began, cpu_before, scrapes_before) =
        (Instant::now(), cpu_seconds(&agent.process), scrapes());
    tokio::time::sleep(WINDOW).await;
    let (cpu, scrapes) = (cpu_seconds(&agent.process) - cpu_before, scrapes() - scrapes_before);
    let seconds = began.elapsed().as_secs_f64();
    let cost = Cost {
        cores: cpu / seconds,
        micros_per_scrape: cpu * 1e6 / scrapes as f64,
        peak_mib: peak_mib(&agent.process),
    };
    println!(
        "{:>5} simulated replicas every {period:>6}: {:>4.0} scrapes/s, {:.3} cores, {:>4.0} µs a scrape, peak {:.0} MiB",
        fleet.len(),
        scrapes as f64 / seconds,
        cost.cores,
        cost.micros_per_scrape,
        cost.peak_mib,
    );
    cost
}

#[tokio::test]
#[ignore = "a benchmark"]
async fn scraping_is_cheap_and_linear_in_replicas() {
    let spec = Spec { full_scrape: true, ..Spec::quick(Kind::Vllm) };
    let mut fleet = Vec::from_iter((0..100).map(|_| replica(spec.clone())));
    let small = measure(&fleet, "250ms").await;
    // The same rate of scrapes, so that the simulated replicas leave the agent its CPU.
    fleet.resize_with(1_000, || replica(spec.clone()));
    let large = measure(&fleet, "2500ms").await;

    assert!(small.cores < 0.3 && small.peak_mib < 100.0, "over budget with 100 replicas");
    assert!(large.peak_mib < 10.0 * small.peak_mib, "memory grows faster than the fleet");
    assert!(
        large.micros_per_scrape < 1.5 * small.micros_per_scrape,
        "a scrape costs more in a large fleet"
    );
}
