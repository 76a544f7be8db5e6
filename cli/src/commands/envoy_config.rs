//! `warmroute envoy-config`

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Context;
use warmroute_config::{Config, Source};

use super::up::plan::{self, AgentAddress, DEFAULT_ENVOY_ADMIN, DEFAULT_LISTEN, Plan, Site};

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
    #[arg(default_values_t = [AgentAddress::from(warmroute_agent::DEFAULT_LISTEN)])]
    agent: Vec<AgentAddress>,
    /// Write this module, not the built-in filter
    #[arg(long, value_name = "FILE.wasm")]
    filter: Option<PathBuf>,
    /// Envoy's admin listener, which has no authentication
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_ENVOY_ADMIN)]
    envoy_admin: SocketAddr,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let config = warmroute_config::load(&args.config)?;
    let unchanged = || format!("{} is unchanged", args.out.display());
    check_backends(&config, args.out.join("envoy.json").exists()).await.with_context(unchanged)?;
    let site = Site {
        node: "warmroute".to_owned(),
        listen: args.listen,
        envoy_admin: args.envoy_admin,
        agents: args.agent,
        owns_agent: false,
    };
    site.warn_of_risks(&config);
    let module = plan::load_module(args.filter.as_deref()).with_context(unchanged)?;
    let plan = Plan::new(&site, &config, module).with_context(unchanged)?;
    let fleet = warmroute_agent::resolve_fleet(&config).await;
    let written = match warmroute_envoy::write_config(&plan.spec(&fleet, &fleet), &args.out).await {
        Err(error @ warmroute_envoy::Error::ConfigRefused(_)) => {
            Err(error).with_context(unchanged)?
        }
        outcome => outcome?,
    };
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

/// Files that are written once hold only what the config and DNS say now.
async fn check_backends(config: &Config, is_update: bool) -> anyhow::Result<()> {
    for model in &config.models {
        for backend in &model.backends {
            let Source::Host { host, port } = &backend.source else {
                anyhow::bail!(
                    "`{}` uses discovery, which these files cannot follow; run Envoy with \
                     `warmroute up --agent` instead",
                    backend.name
                );
            };
            // A DNS outage must not empty a pool that is serving.
            if is_update && let Err(error) = tokio::net::lookup_host((host.as_str(), *port)).await {
                anyhow::bail!("cannot resolve {host:?}: {error}");
            }
        }
    }
    Ok(())
}
