//! Streams through two gateways while the agent, replicas and a gateway are killed, frozen and
//! restarted, replicas hang, fail and refuse, metrics stall, the filter is swapped and the config is
//! edited.
//!
//! `make chaos` runs it. The seed fixes the faults, their order and their lengths; how they
//! interleave with requests is up to the machine.

mod faults;
mod load;

use std::time::{Duration, Instant};

use warmroute_core::settings::Settings;
use warmroute_tests::harness::{until, until_eq};

use crate::faults::{Fault, Rig};
use crate::load::{Failure, Load, Target, Totals};

/// How long after the TTL routing must be back.
const RECOVERY_MARGIN: Duration = Duration::from_secs(2);

/// A time during which requests on one target may fail.
struct Outage {
    target: Target,
    began: Instant,
    /// When the fault was fully in place.
    struck: Instant,
    healed: Instant,
}

impl Outage {
    fn excuses(&self, failure: &Failure) -> bool {
        // A request must go to another replica unless its own had begun to answer before it died.
        let is_replica = matches!(self.target, Target::Replica(_));
        let sent_by = if is_replica { self.struck } else { self.healed };
        failure.targets.contains(&self.target)
            && (failure.had_token || !is_replica)
            && failure.sent <= sent_by
            && failure.ended >= self.began
    }
}

fn setting(name: &str, default: u64) -> u64 {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} must be a number"));
    std::env::var(name).map_or(default, parse)
}

/// Every fault once, in rounds of up to two that touch different things.
fn deal(random: &mut fastrand::Rng) -> Vec<Vec<Fault>> {
    let mut deck = Fault::ALL;
    random.shuffle(&mut deck);
    let mut rounds: Vec<Vec<Fault>> = Vec::new();
    for fault in deck {
        match rounds.iter_mut().find(|round| matches!(round[..], [other] if !other.clashes(fault)))
        {
            Some(round) => round.push(fault),
            None => rounds.push(vec![fault]),
        }
    }
    rounds
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "`make chaos` runs it"]
async fn only_requests_on_a_lost_gateway_or_in_mid_reply_fail() {
    let seed = setting("CHAOS_SEED", 1);
    let duration = Duration::from_secs(setting("CHAOS_SECONDS", 0));
    let ttl = Duration::from_millis(Settings::default().ttl_ms);
    let mut random = fastrand::Rng::with_seed(seed);
    let mut rig = Rig::start().await;
    let load = Load::start(rig.gateway_urls(), seed);
    println!("seed {seed}");

    let start = Instant::now();
    let (mut excused, mut outages) = (0, Vec::new());
    let mut rounds = deal(&mut random);
    while let Some(round) = rounds.pop() {
        let mut struck = Vec::new();
        for fault in round {
            let began = Instant::now();
            let target = rig.strike(fault, &mut random).await;
            struck.push((fault, target, began, Instant::now()));
        }
        // Some outlast the TTL, and some do not.
        let length = ttl.mul_f64(0.1 + 1.3 * random.f64());
        tokio::time::sleep(length).await;
        // The agent returns first, since a gateway that starts waits for it.
        struck.sort_by_key(|(fault, ..)| *fault);
        for (fault, target, began, struck) in struck.iter().copied() {
            rig.heal(fault, target).await;
            load.set_gateways(rig.gateway_urls());
            let healed = Instant::now();
            outages.extend(target.map(|target| Outage { target, began, struck, healed }));
        }

        let healed = Instant::now();
        let mut last_back = Vec::new();
        let unrouted = async || {
            let missing = load.not_routed_since(healed, rig.targets());
            if !missing.is_empty() {
                last_back.clone_from(&missing);
            }
            missing
        };
        until_eq("what has had no fresh pick", Vec::new(), unrouted).await;
        until("the agent has both gateways", async || rig.is_connected().await).await;
        let recovery = healed.elapsed();
        let faults = Vec::from_iter(struck.iter().map(|(fault, ..)| fault));
        println!("{faults:?} for {length:.1?}: routing was back after {recovery:.1?}");
        // A replica's back-off doubles, so it can outlast the fault by as long again.
        let back_off = if faults.contains(&&Fault::FailInStream) { length } else { Duration::ZERO };
        assert!(recovery <= ttl + back_off + RECOVERY_MARGIN, "the last to be back: {last_back:?}");
        rig.until_swapped().await;
        excused += judge(load.take_failures(), &outages);

        if rounds.is_empty() && start.elapsed() < duration {
            rounds = deal(&mut random);
        }
    }

    let (Totals { whole, waited }, failures) = load.stop().await;
    excused += judge(failures, &outages);
    rig.until_idle().await;
    println!(
        "{whole} streams arrived whole, {waited} after a wait; {excused} failed with a process"
    );
    assert!(waited > 0, "no request waited, so the queue was not tried");
    assert!(excused > 0, "no fault hit a request, so the run showed nothing");
}

/// Fails on a failure that no outage explains, and counts the others.
fn judge(failures: Vec<Failure>, outages: &[Outage]) -> usize {
    let excused = |failure: &&Failure| {
        !failure.corrupt && outages.iter().any(|outage| outage.excuses(failure))
    };
    let ours = Vec::from_iter(failures.iter().filter(|failure| !excused(failure)));
    assert!(ours.is_empty(), "{} requests failed; the first: {:#?}", ours.len(), ours.first());
    failures.len()
}
