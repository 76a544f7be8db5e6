//! `warmroute agent`, and the flags that `up` shares with it.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use tokio::signal::unix::{SignalKind, signal};
use warmroute_agent::{DEFAULT_ADMIN, DEFAULT_LISTEN, Listener, Options, Running};
use warmroute_config::Config;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The config file; edits to it apply live
    #[arg(long, value_name = "FILE", required_unless_present = "backend")]
    config: Option<PathBuf>,
    /// A replica's URL, in place of a config file; give it once for each replica
    #[arg(long, value_name = "URL", conflicts_with = "config", num_args = 1..)]
    backend: Vec<String>,
    /// Where gateways connect (gRPC); port 0 takes any free port
    #[arg(long, value_name = "ADDR", default_value_t = DEFAULT_LISTEN)]
    listen: SocketAddr,
    /// Elect a leader with this Kubernetes Lease; the other agents stand by
    #[arg(long, value_name = "NAME")]
    lease: Option<String>,
    #[command(flatten)]
    flags: AgentFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Agent options")]
pub(crate) struct AgentFlags {
    #[arg(long, value_name = "ADDR", help = format!(
        "Where status, metrics and the live page are served [default: {DEFAULT_ADMIN}, or a free \
         port if that is taken]"
    ))]
    admin: Option<SocketAddr>,
    /// Serve the routing probe here
    #[arg(long, value_name = "ADDR")]
    probe: Option<SocketAddr>,
    /// How long one probe may take [default: 1s]
    #[arg(long, value_name = "DURATION", requires = "probe", value_parser = positive_duration)]
    probe_timeout: Option<Duration>,
    /// How many probes may run at once, 1 to 64 [default: 4]
    #[arg(long, value_name = "N", requires = "probe", value_parser = count(1..=64))]
    probe_concurrency: Option<usize>,
    /// Serve the Endpoint Picker protocol (ext_proc) here
    #[arg(long, value_name = "ADDR")]
    picker: Option<SocketAddr>,
    /// How many runners-up the picker lists for retries; agentgateway needs 0 [default: 0]
    #[arg(long, value_name = "N", requires = "picker", value_parser = count(0..=2))]
    picker_fallbacks: Option<usize>,
    /// Append every decision to this file, as JSON Lines
    #[arg(long, value_name = "FILE")]
    decisions: Option<PathBuf>,
    /// Let anyone use these listeners, even beyond loopback: listen, admin, probe, picker
    #[arg(long, value_name = "LISTENERS", value_delimiter = ',')]
    allow_unauthenticated: Vec<Listener>,
}

impl AgentFlags {
    /// An agent with these flags, and its gRPC listener on a free loopback port.
    pub(crate) fn options(self, config: Config, config_file: Option<PathBuf>) -> Options {
        let defaults = Options::new(config);
        Options {
            config_file,
            admin: self.admin,
            probe: self.probe,
            probe_timeout: self.probe_timeout.unwrap_or(defaults.probe_timeout),
            probe_concurrency: self.probe_concurrency.unwrap_or(defaults.probe_concurrency),
            picker: self.picker,
            picker_fallbacks: self.picker_fallbacks.unwrap_or(defaults.picker_fallbacks),
            decisions: self.decisions,
            allow_unauthenticated: self.allow_unauthenticated,
            ..defaults
        }
    }
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let stop = terminated();
    let config = match &args.config {
        Some(file) => warmroute_config::load(file)?,
        None => warmroute_config::from_backends(&args.backend)?,
    };
    let options = args.flags.options(config, args.config);
    let options = Options { listen: args.listen, lease: args.lease, ..options };
    let agent = warmroute_agent::start(options).await?;
    announce("listen", &agent);
    println!("ready");
    stop.await;
    // A second signal does not wait for the picker's requests.
    tokio::select! {
        () = agent.shutdown() => {}
        () = terminated() => {}
    }
    Ok(())
}

/// Prints each listener as `name: URL`, which scripts read to learn the ports.
pub(crate) fn announce(grpc_name: &str, agent: &Running) {
    let scheme = if agent.config.borrow().agent.tls.is_some() { "https" } else { "http" };
    let bound = &agent.addresses;
    let listeners = [
        (grpc_name, Some(bound.grpc)),
        ("admin", Some(bound.admin)),
        ("probe", bound.probe),
        ("picker", bound.picker),
    ];
    for (name, address) in listeners {
        if let Some(address) = address {
            println!("{name}: {scheme}://{address}");
        }
    }
}

/// Ends on SIGINT or SIGTERM. The signals are caught from the call, not from the first poll.
pub(crate) fn terminated() -> impl Future<Output = ()> {
    // A signal that cannot be caught keeps its default, which also ends the process.
    let caught = |kind| {
        let signal = signal(kind);
        async move {
            match signal {
                Ok(mut signal) => signal.recv().await,
                Err(_) => std::future::pending().await,
            }
        }
    };
    let (interrupt, terminate) = (caught(SignalKind::interrupt()), caught(SignalKind::terminate()));
    async move {
        tokio::select! {
            _ = interrupt => {}
            _ = terminate => {}
        }
    }
}

fn count(range: std::ops::RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

fn positive_duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(Duration::ZERO) => Err("it must be above 0".to_owned()),
        parsed => parsed.map_err(|error| error.to_string()),
    }
}
