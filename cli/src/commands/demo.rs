//! `warmroute demo`

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use warmroute_controller::{Options, Stack};
use warmroute_sim::drive::{Drive, Outcome, spawn_fleet};
use warmroute_sim::replica::{Replica, Spec};
use warmroute_sim::summary::{Summary, table};
use warmroute_sim::workload::{Form, MODEL, Pattern, Workload};

use crate::announce;
use crate::flags::{DEFAULT_LISTEN, filter_source};
use crate::signals::terminated;

const REPLICAS: usize = 4;
const REQUESTS: usize = 500;
/// Light enough for Envoy's balancer to keep up.
const LOAD: f64 = 0.3;
const SPEEDUP: f64 = 4.0;
const WORKERS: Option<NonZeroUsize> = NonZeroUsize::new(2);
const ANY_PORT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
const DRAIN: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Keep serving afterwards, until Ctrl-C
    #[arg(long)]
    stay: bool,
    /// Where clients connect, with --stay
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_LISTEN, requires = "stay")]
    listen: SocketAddr,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let stop = terminated();
    tokio::pin!(stop);
    let workload = Arc::new(Pattern::Chat.generate(REQUESTS, REPLICAS, 1));
    let spec =
        Spec { speedup: SPEEDUP, write_interval: Duration::from_millis(100), ..Spec::default() };
    let spawn = || spawn_fleet(&workload, &spec).context("cannot start the simulated replicas");
    let (ours, theirs) = (spawn()?, spawn()?);
    let rate = LOAD * workload.capacity(&spec.costs);

    let demo = async {
        eprintln!("Starting the agent and two Envoys, each with {REPLICAS} simulated replicas.");
        let urls: Vec<_> = ours.iter().map(Replica::url).collect();
        let listen = if args.stay { args.listen } else { ANY_PORT };
        let options =
            Options::new(warmroute_config::from_backends(&urls)?, listen, filter_source(None));
        let stack = Stack::start(Options { workers: WORKERS, ..options }).await?;
        compare(&stack, &theirs, &workload, rate).await?;
        anyhow::Ok(stack)
    };
    let stack = tokio::select! {
        biased;
        () = &mut stop => anyhow::bail!("the demo was interrupted"),
        stack = demo => stack?,
    };
    if args.stay {
        invite(&stack);
        stop.await;
    }
    stack.drain(DRAIN).await;
    Ok(())
}

/// Sends the workload through both gateways at once, so that both meet the same machine.
async fn compare(
    stack: &Stack,
    baseline_fleet: &[Replica],
    workload: &Arc<Workload>,
    rate: f64,
) -> anyhow::Result<()> {
    let replicas: Vec<_> = baseline_fleet.iter().map(Replica::addr).collect();
    let baseline = warmroute_envoy::plain::start(ANY_PORT, &replicas, WORKERS).await?;
    let seconds = REQUESTS as f64 / rate / SPEEDUP;
    eprintln!("Sending {REQUESTS} chat turns through each, for about {seconds:.0} s.");
    let send = |gateway| {
        let gateways = vec![gateway];
        Drive { gateways, replicas: Vec::new(), form: Form::Chat, rate, speedup: SPEEDUP }
            .run(Arc::clone(workload))
    };
    let (ours, theirs) = tokio::try_join!(send(stack.traffic()), send(baseline.traffic_address()))?;
    baseline.stop(DRAIN).await;

    let row =
        |name: &str, outcome: &Outcome| [&[name.to_owned()], &outcome.summary.cells()[..]].concat();
    let rows = vec![row("warmroute", &ours), row("Envoy least request", &theirs)];
    println!("\n{}\n", table(&[&["Router"], &Summary::COLUMNS[..]].concat(), 1, rows));
    println!(
        "Measured just now through real Envoy, on simulated replicas that started cold.\n\
         They ran {SPEEDUP}x faster than the engine that they model; times are scaled back."
    );
    match ours.error.or(theirs.error) {
        Some(error) => anyhow::bail!("some requests failed, one of them with: {error}"),
        None => Ok(()),
    }
}

fn invite(stack: &Stack) {
    println!(
        "\nStill serving; Ctrl-C stops. Try this, and see the x-warmroute-* headers:\n\n  \
         curl -i http://{}/v1/chat/completions -H 'content-type: application/json' \\\n    \
         -d '{{\"model\":\"{MODEL}\",\"messages\":[{{\"role\":\"user\",\"content\":\"Hello\"}}]}}'\n",
        stack.traffic()
    );
    announce::gateway(stack);
    println!("ready");
}
