//! `warmroute envoy-config`

use std::net::SocketAddr;
use std::path::PathBuf;

use warmroute_controller::{HostPort, Setup};

use crate::flags::{DEFAULT_ENVOY_ADMIN, DEFAULT_LISTEN, filter_source};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The config file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// The folder to write to; an Envoy that runs on it takes the changes in place
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Where clients connect
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_LISTEN)]
    listen: SocketAddr,
    /// The host:port of a `warmroute agent` (repeatable, tried in order)
    #[arg(long, value_name = "ADDR", num_args = 1..)]
    #[arg(default_values_t = [HostPort::from(warmroute_agent::DEFAULT_LISTEN)])]
    agent: Vec<HostPort>,
    /// Write this module, not the built-in filter
    #[arg(long, value_name = "FILE.wasm")]
    filter: Option<PathBuf>,
    /// Envoy's admin listener, which has no authentication
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_ENVOY_ADMIN)]
    envoy_admin: SocketAddr,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let config = warmroute_config::load(&args.config)?;
    let setup = Setup {
        node: "warmroute".to_owned(),
        listen: args.listen,
        envoy_admin: args.envoy_admin,
        agents: args.agent,
        owns_agent: false,
    };
    let filter = filter_source(args.filter);
    let written = warmroute_controller::export(&setup, &config, &filter, &args.out).await?;
    if written.changed.is_empty() {
        println!("{} is up to date", args.out.display());
    }
    for name in &written.changed {
        println!("wrote {}", args.out.join(name).display());
    }
    if written.needs_restart {
        tracing::warn!("the bootstrap changed, and Envoy reads it only when it starts");
    }
    println!("Run it with: envoy -c {}", written.bootstrap.display());
    Ok(())
}
