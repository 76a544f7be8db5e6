//! Where a gateway that joins other agents gets its config and its replicas.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use warmroute_config::Config;
use warmroute_core::fleet::Fleet;

use super::plan::AgentAddress;

/// The current config and fleet.
pub(super) struct Feeds {
    pub(super) config: watch::Receiver<Arc<Config>>,
    pub(super) fleet: watch::Receiver<Arc<Fleet>>,
}

/// Follows `agents`. Until one has answered, the fleet is what the config lists; after that it is
/// the last one that they sent.
pub(super) async fn join(
    agents: &[AgentAddress],
    config: Config,
    file: Option<PathBuf>,
    stop: CancellationToken,
) -> anyhow::Result<Feeds> {
    let addresses = agents.iter().map(ToString::to_string).collect();
    let mut remote = warmroute_agent::watch_fleet(addresses, &config.agent, stop.clone())?;
    let (sender, fleet) = watch::channel(Arc::new(warmroute_agent::resolve_fleet(&config).await));
    let config = match file {
        Some(file) => warmroute_agent::watch_config(file, config, stop.clone()),
        None => watch::channel(Arc::new(config)).1,
    };
    let mut local = config.clone();
    tokio::spawn(stop.run_until_cancelled_owned(async move {
        loop {
            let period = local.borrow().resolve_period;
            tokio::select! {
                Ok(()) = remote.changed() => {}
                Ok(()) = local.changed() => {}
                () = tokio::time::sleep(period) => {}
            }
            let (sent, config) = (remote.borrow_and_update().clone(), local.borrow().clone());
            let next = match sent {
                Some(fleet) => fleet,
                None => Arc::new(warmroute_agent::resolve_fleet(&config).await),
            };
            sender.send_if_modified(|fleet| std::mem::replace(fleet, next) != *fleet);
        }
    }));
    Ok(Feeds { config, fleet })
}
