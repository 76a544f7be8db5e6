//! Follows the addresses behind each backend's source.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use warmroute_config::{KubeDiscovery, Source};
use warmroute_kube::Cluster;
use warmroute_problems::Reporter;

use super::dns;
use crate::error::with_causes;
use crate::lock;
use crate::state::State;

/// A source that has never answered is tried this often, whatever the period.
const FIRST_RETRY: Duration = Duration::from_secs(1);

/// How long a source that neither answers nor fails may keep the rest of the fleet waiting.
const WAIT: Duration = Duration::from_secs(2);
/// The same for Kubernetes when the agent starts, since it usually holds the whole fleet.
const KUBERNETES_WAIT_AT_START: Duration = Duration::from_secs(10);

/// A replica's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Found {
    pub(crate) addr: SocketAddr,
    /// It is shutting down, and should get nothing new.
    pub(crate) draining: bool,
}

impl Found {
    pub(crate) fn serving(addr: SocketAddr) -> Self {
        Self { addr, draining: false }
    }
}

/// Follows one source until it is dropped.
pub(crate) struct Discovery {
    latest: Arc<Latest>,
    deadline: Instant,
    _task: Option<AbortOnDropHandle<()>>,
}

#[derive(Default)]
struct Latest {
    found: Mutex<Option<Arc<[Found]>>>,
    has_failed: AtomicBool,
    changed: Arc<Notify>,
}

impl Latest {
    fn set(&self, found: impl IntoIterator<Item = Found>) {
        let found: Option<Arc<[Found]>> = Some(found.into_iter().collect());
        if std::mem::replace(&mut *lock(&self.found), found.clone()) != found {
            self.changed.notify_one();
        }
    }

    /// Ends the wait for a first answer, without claiming that there are no replicas.
    fn fail(&self) {
        if !self.has_failed.swap(true, Ordering::Relaxed) {
            self.changed.notify_one();
        }
    }
}

impl Discovery {
    pub(crate) fn start(source: &Source, state: &Arc<State>) -> Self {
        let changed = state.fleet_changed.clone();
        let latest = Arc::new(Latest { changed, ..Latest::default() });
        let task = match source.clone() {
            Source::Host { host, port } => match dns::literal(&host, port) {
                Some(addr) => {
                    *lock(&latest.found) = Some([Found::serving(addr)].into());
                    None
                }
                None => Some(tokio::spawn(follow_name(host, port, state.clone(), latest.clone()))),
            },
            Source::Kubernetes(target) => {
                Some(tokio::spawn(follow_kubernetes(target, state.reporter(), latest.clone())))
            }
        };
        let wait = match source {
            Source::Kubernetes(_) if !state.is_ready() => KUBERNETES_WAIT_AT_START,
            _ => WAIT,
        };
        Self { latest, deadline: Instant::now() + wait, _task: task.map(AbortOnDropHandle::new) }
    }

    /// One that never answers.
    #[cfg(test)]
    pub(crate) fn silent() -> Self {
        let latest = Arc::new(Latest::default());
        Self { latest, deadline: Instant::now() + Duration::from_secs(3600), _task: None }
    }

    /// When to stop waiting for its first answer, while that is still worth waiting for.
    pub(crate) fn awaited_until(&self) -> Option<Instant> {
        (self.is_silent() && Instant::now() < self.deadline).then_some(self.deadline)
    }

    /// Whether it has neither answered nor failed.
    pub(crate) fn is_silent(&self) -> bool {
        self.found().is_none() && !self.latest.has_failed.load(Ordering::Relaxed)
    }

    /// The last known addresses; `None` until the source has answered.
    pub(crate) fn found(&self) -> Option<Arc<[Found]>> {
        lock(&self.latest.found).clone()
    }
}

async fn follow_name(host: String, port: u16, state: Arc<State>, latest: Arc<Latest>) {
    let mut name = Name { host, addresses: Vec::new(), reporter: state.reporter() };
    loop {
        name.update(dns::resolve(&name.host, port, &name.addresses).await);
        if name.addresses.is_empty() {
            latest.fail();
        } else {
            latest.set(name.addresses.iter().copied().map(Found::serving));
        }
        let period = state.config().resolve_period;
        let wait = if name.addresses.is_empty() { period.min(FIRST_RETRY) } else { period };
        tokio::time::sleep(wait).await;
    }
}

struct Name {
    host: String,
    addresses: Vec<SocketAddr>,
    reporter: Reporter,
}

impl Name {
    /// A resolver's failure says nothing about the replicas, so the last answer stands.
    fn update(&mut self, answer: std::io::Result<Vec<SocketAddr>>) {
        let host = &self.host;
        match answer {
            Ok(addresses) => {
                self.addresses = addresses;
                let was_failing = self.reporter.clear();
                if was_failing {
                    tracing::info!(host, "the name resolves now");
                }
            }
            Err(error) => {
                let kept = if self.addresses.is_empty() { "" } else { "; its last addresses stay" };
                self.reporter.set([format!("cannot resolve {host:?}: {error}{kept}")]);
            }
        }
    }
}

async fn follow_kubernetes(target: KubeDiscovery, reporter: Reporter, latest: Arc<Latest>) {
    let cluster = loop {
        match Cluster::connect().await {
            Ok(cluster) => break cluster,
            Err(error) => reporter.set([with_causes(&error)]),
        }
        latest.fail();
        tokio::time::sleep(FIRST_RETRY).await;
    };
    let _reporting = AbortOnDropHandle::new(tokio::spawn(reporter.follow(cluster.faults())));
    let cancel = CancellationToken::new();
    let _stop_watching = cancel.clone().drop_guard();
    let mut endpoints = cluster.watch(target, cancel);
    loop {
        if let Some(endpoints) = &*endpoints.borrow_and_update() {
            latest.set(endpoints.iter().map(|endpoint| Found {
                addr: dns::canonical(endpoint.addr),
                draining: endpoint.draining,
            }));
        }
        if endpoints.changed().await.is_err() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use warmroute_problems::Problems;

    use super::*;

    #[test]
    fn a_failed_lookup_keeps_the_last_addresses_and_is_a_problem_until_one_succeeds() {
        let problems = Problems::default();
        let mut name =
            Name { host: "llm".into(), addresses: Vec::new(), reporter: problems.reporter() };
        let [first, second] = [1, 2].map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
        name.update(Ok(vec![first, second]));
        for _ in 0..2 {
            name.update(Err(std::io::Error::other("no answer")));
        }
        assert_eq!(name.addresses, [first, second]);
        assert_eq!(
            problems.list(),
            [r#"cannot resolve "llm": no answer; its last addresses stay"#]
        );
        name.update(Ok(vec![second]));
        assert_eq!((name.addresses, problems.list()), (vec![second], vec![]));
    }
}
