//! The measurements behind `make bench-swap`: what an edit or a swap costs the streams that run.

use std::time::{Duration, Instant};

use futures::future::join_all;
use serde_json::Value;
use tokio::time::{interval, sleep};
use warmroute_sim::replica::{Hold, Replica};
use warmroute_tests::harness::*;

use crate::hot_swap::Swapper;
use crate::support::*;

const SECOND: Duration = Duration::from_secs(1);

fn resident(gateway: &Gateway) -> f64 {
    resident_mib(envoy_pid(gateway)).unwrap()
}

/// Caches so large that only the index's own bound evicts anything.
fn roomy_config(fleet: &[Replica]) -> Value {
    let mut config = config(fleet);
    for backend in config["providers"]["models"][0]["backend_refs"].as_array_mut().unwrap() {
        backend["cache_tokens"] = 60_000_000.into();
    }
    config
}

async fn fill_index(gateway: &Gateway) {
    const NEARLY_FULL: u64 = 210_000;
    let client = async |client: u64| {
        let mut seed = client << 32;
        while gateway.filter_stat("index_keys").await < NEARLY_FULL {
            gateway.ok_each((seed..seed + 50).map(|seed| chat(&text(seed, 8_000)))).await;
            seed += 50;
        }
    };
    join_all((0..4).map(client)).await;
    // The agent and the checkpoints follow a little behind.
    sleep(10 * SECOND).await;
}

/// An edit that changes a setting, and cordons a replica or takes it back.
fn edit(gateway: &Gateway, fleet: &[Replica], number: u8) {
    let mut config = roomy_config(fleet);
    config["warmroute"]["ramp"] = format!("{}s", number + 1).into();
    config["providers"]["models"][0]["backend_refs"][0]["cordon"] = number.is_multiple_of(2).into();
    gateway.edit_config(config);
}

/// The longest that a client waits between tokens during `change`, with a stream on each worker and
/// further chats that keep the workers picking.
async fn longest_gap(
    gateway: &Gateway,
    only: &Replica,
    change: impl Future<Output = ()>,
) -> Duration {
    const TOKEN: &[u8] = b"data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n";
    const TOKEN_PERIOD: Duration = Duration::from_millis(20);
    let (mut streams, mut scripts) = (Vec::new(), Vec::new());
    for worker in 0..2 {
        let script = only.script_next_reply();
        script.send(TOKEN.into()).await.unwrap();
        let request = chat("hello").streamed();
        streams.push(request.open(gateway.worker(worker), gateway.url()).await.unwrap());
        scripts.push(script);
    }
    let generate = async move {
        let tokens = async {
            let mut period = interval(TOKEN_PERIOD);
            loop {
                period.tick().await;
                for script in &scripts {
                    script.send(TOKEN.into()).await.unwrap();
                }
            }
        };
        tokio::select! { _ = under_load(gateway, change) => {}, () = tokens => {} }
    };
    let read = async |mut stream: Stream| {
        let (mut last, mut longest) = (Instant::now(), Duration::ZERO);
        while stream.next().await.unwrap().is_some() {
            longest = longest.max(last.elapsed());
            last = Instant::now();
        }
        longest
    };
    tokio::join!(join_all(streams.into_iter().map(read)), generate).0.into_iter().max().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a benchmark: `make bench-swap` runs it"]
async fn tokens_keep_their_pace_across_edits_and_swaps() {
    const ROUNDS: u8 = 5;
    const WINDOW: Duration = Duration::from_secs(4);
    let fleet = replicas::<1>();
    let swapper = Swapper::up_with(roomy_config(&fleet)).await;
    let (gateway, only) = (&swapper.gateway, &fleet[0]);
    fill_index(gateway).await;
    let mut gaps = [const { Vec::new() }; 3];
    for round in 0..ROUNDS {
        let edit = async {
            let mut config = roomy_config(&fleet);
            config["warmroute"]["ramp"] = format!("{}s", round + 1).into();
            gateway.edit_config(config);
            sleep(WINDOW).await;
        };
        let swap = async { _ = tokio::join!(swapper.swap(round), sleep(WINDOW)) };
        gaps[0].push(longest_gap(gateway, only, sleep(WINDOW)).await);
        gaps[1].push(longest_gap(gateway, only, edit).await);
        gaps[2].push(longest_gap(gateway, only, swap).await);
    }
    let keys = gateway.filter_stat("index_keys").await;
    println!("Longest gaps with {keys} keys, with no change, an edit and a swap: {gaps:.0?}");
    let [calm, edit, swap] = gaps.map(|gaps| gaps.into_iter().max().unwrap().as_secs_f64());
    let (edit, swap) = (edit / calm, swap / calm);
    println!("edit / no change: {edit:.2} (at most 1.5); swap / no change: {swap:.2} (at most 3)");
    assert!(edit <= 1.5 && swap <= 3.0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a benchmark: `make bench-swap` runs it"]
async fn memory_is_flat_across_edits_under_long_streams() {
    const MOST_GROWTH: f64 = 1.2;
    let fleet = replicas::<3>();
    let gateway = Gateway::up(roomy_config(&fleet[..1])).await;
    fill_index(&gateway).await;
    let (before, mut streams) = (resident(&gateway), Vec::new());
    for number in 0..60 {
        edit(&gateway, &fleet, number);
        sleep(SECOND).await;
        // Each would keep alive whatever its edit had started.
        streams.push(gateway.open(chat(&text(number.into(), 100)).held(Hold::Decode)).await);
    }
    let after = resident(&gateway);
    let growth = after / before;
    println!("60 edits: {before:.0} to {after:.0} MiB, {growth:.2} (under {MOST_GROWTH})");
    fleet.iter().for_each(Replica::release);
    for stream in streams {
        assert!(stream.finish().await.body.ends_with("data: [DONE]\n\n"));
    }
    assert!(growth < MOST_GROWTH);
}

/// Compares the second fifty swaps with the first, so that caches which fill once do not count.
#[tokio::test]
#[ignore = "a benchmark: `make bench-swap` runs it"]
async fn memory_is_flat_across_swaps() {
    const SWAPS: u8 = 50;
    const MOST_GROWTH: f64 = 1.10;
    let fleet = replicas::<3>();
    let swapper = Swapper::up(&fleet).await;
    let vms = swapper.live_vms().await;
    let resident_mib = || resident(&swapper.gateway);
    println!("swaps  chats  Envoy's resident MiB (2 workers, simulated replicas)");
    println!("{:5}  {:5}  {:.0}", 0, 0, resident_mib());
    let mut samples = Vec::new();
    for first in (0..2 * SWAPS).step_by(10) {
        let ten = async {
            for number in first..first + 10 {
                swapper.swap(number).await;
            }
        };
        let chats = under_load(&swapper.gateway, ten).await;
        until_eq("the number of VMs", vms, async || swapper.live_vms().await).await;
        samples.push(resident_mib());
        println!("{:5}  {chats:5}  {:.0}", first + 10, resident_mib());
    }
    let (earlier, later) = samples.split_at(samples.len() / 2);
    let peak = |samples: &[f64]| samples.iter().copied().fold(0.0, f64::max);
    let growth = peak(later) / peak(earlier);
    println!(
        "peak of the second {SWAPS} swaps / peak of the first: {growth:.2} (at most {MOST_GROWTH})"
    );
    assert!(growth <= MOST_GROWTH);
}
