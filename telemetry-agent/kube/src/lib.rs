//! Kubernetes discovery and leader election.

mod discovery;
mod endpoints;
mod faults;
mod follow;
mod lease;

use std::path::Path;
use std::time::Duration;

use kube::config::{KubeConfigOptions, Kubeconfig};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use warmroute_config::KubeDiscovery;
use warmroute_problems::Problems;

pub use endpoints::Endpoint;
pub use lease::Election;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// There are no usable credentials for a Kubernetes API.
#[derive(Debug, thiserror::Error)]
#[error(
    "`discovery` and `--lease` need Kubernetes; run in a pod, or set KUBECONFIG to a valid file"
)]
pub struct Error(#[source] Cause);

/// A way to reach one Kubernetes API.
#[derive(Clone)]
pub struct Cluster {
    client: kube::Client,
    faults: Problems,
}

impl Cluster {
    /// Uses `$KUBECONFIG` if it is set, else the pod's service account, else `~/.kube/config`.
    /// A source that is present but broken is an error, never a reason to try another cluster.
    /// No request is made yet, so this succeeds while the API is down.
    pub async fn connect() -> Result<Self, Error> {
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        let config = if !is_set("KUBECONFIG") && is_set("KUBERNETES_SERVICE_HOST") {
            kube::Config::incluster().map_err(Cause::from)
        } else {
            kube::Config::from_kubeconfig(&KubeConfigOptions::default()).await.map_err(Cause::from)
        };
        config.and_then(Self::new).map_err(Error)
    }

    /// Uses the current context of this kubeconfig.
    pub async fn from_kubeconfig(path: &Path) -> Result<Self, Error> {
        let file = Kubeconfig::read_from(path).map_err(|error| Error(error.into()))?;
        let options = KubeConfigOptions::default();
        let config = kube::Config::from_custom_kubeconfig(file, &options).await;
        config.map_err(Cause::from).and_then(Self::new).map_err(Error)
    }

    fn new(mut config: kube::Config) -> Result<Self, Cause> {
        config.connect_timeout = Some(Duration::from_secs(5));
        // The server ends each watch before this, so a longer silence is a dead connection.
        config.read_timeout = Some(Duration::from_secs(u64::from(follow::WATCH_SECONDS) + 15));
        Ok(Self { client: config.try_into()?, faults: Problems::default() })
    }

    /// Follows the replicas that `target` lists, in address order, until `stop`.
    ///
    /// The value is `None` until they have been listed once. While the API cannot be read it keeps
    /// the last known set.
    pub fn watch(
        &self,
        target: KubeDiscovery,
        stop: CancellationToken,
    ) -> watch::Receiver<Option<Vec<Endpoint>>> {
        let (sender, receiver) = watch::channel(None);
        let task = discovery::run(self.client.clone(), self.faults.clone(), target, sender);
        tokio::spawn(stop.run_until_cancelled_owned(task));
        receiver
    }

    /// What is wrong with its watches and elections now. Logging these is left to the caller.
    pub fn faults(&self) -> watch::Receiver<Vec<String>> {
        self.faults.watch()
    }

    /// Competes for the Lease `name` in this client's own namespace, until `stop`.
    pub fn lead(&self, name: &str, stop: CancellationToken) -> Election {
        lease::elect(self.client.clone(), self.faults.clone(), name, stop)
    }
}
