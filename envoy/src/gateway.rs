//! An Envoy that runs the filter, and takes new config while it serves.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::time::Duration;

use tempfile::TempDir;
use tokio::time::{Instant, sleep};

use crate::admin::{Admin, Stats};
use crate::binary::Binary;
use crate::directory::Directory;
use crate::port::Port;
use crate::process::{POLL, Process};
use crate::render::{CLUSTERS, FILTER, File, LISTENERS, RETRIES, ROUTES, Watched};
use crate::{Error, Spec};

const UPDATE_LIMIT: Duration = Duration::from_secs(30);

/// The filter sends its last decision records on a timer.
const LAST_RECORDS: Duration = Duration::from_millis(300);

/// A supervised Envoy. Dropping it kills the process and removes its files.
pub struct Gateway {
    process: Process,
    binary: Binary,
    workers: Option<NonZeroUsize>,
    traffic: Port,
    admin: Port,
    /// Holds only config that Envoy has accepted, so that a restart cannot fail on it.
    directory: Directory,
    _cleanup: TempDir,
}

impl Gateway {
    /// Starts Envoy and returns once it serves. Either address in `spec` may have port 0.
    pub async fn start(spec: &Spec, workers: Option<NonZeroUsize>) -> Result<Self, Error> {
        let binary = Binary::find().await?;
        let traffic = Port::reserve(spec.listen, "--listen")?;
        let admin = Port::reserve(spec.admin, "--envoy-admin")?;
        let (cleanup, directory) = Directory::temporary()?;
        directory.write_all(&bound(spec, &traffic, &admin))?;
        let process = launch(&binary, &directory, workers, &admin).await?;
        Ok(Self { process, binary, workers, traffic, admin, directory, _cleanup: cleanup })
    }

    /// Where clients connect.
    pub fn traffic_address(&self) -> SocketAddr {
        self.traffic.address
    }

    /// Envoy's admin listener.
    pub fn admin_address(&self) -> SocketAddr {
        self.admin.address
    }

    /// Whether the filter has a stream to an agent.
    pub async fn agent_connected(&self) -> Result<bool, Error> {
        let name = "wasmcustom.warmroute.agent_connected";
        Ok(self.process.admin.stats(name).await?.number(name) > 0)
    }

    /// Brings the running Envoy to `spec`, keeping its addresses. A part that Envoy refuses stays
    /// as it was while the other parts change; a refused filter outranks other errors.
    pub async fn apply(&mut self, spec: &Spec) -> Result<(), Error> {
        let mut outcome = Ok(());
        let mut refused = Vec::new();
        for file in self.directory.files(&bound(spec, &self.traffic, &self.admin)) {
            if !self.directory.differs(&file) || refused.contains(&file.name) {
                continue;
            }
            match file.watched {
                None => self.directory.replace(&file)?,
                Some(watched) => {
                    if let Some(refusal) = self.offer(watched, &file).await? {
                        if outcome.is_ok() || watched == FILTER {
                            outcome = Err(refusal);
                        }
                        refused.push(file.name);
                        if watched == FILTER {
                            refused.push(RETRIES.file.to_owned());
                        }
                        if watched == CLUSTERS && !self.directory.has_clusters_for(&spec.pools) {
                            refused.push(ROUTES.file.to_owned());
                        }
                    }
                }
            }
        }
        self.directory.remove_unused();
        outcome
    }

    /// Replaces a watched file, and puts the old one back unless Envoy accepts it.
    async fn offer(&self, watched: Watched, file: &File) -> Result<Option<Error>, Error> {
        let bytes = self.directory.read(&file.name).unwrap_or_default();
        let old = File { name: file.name.clone(), bytes, private: true, watched: None };
        let before = self.process.admin.stats(watched.stats).await?;
        self.process.complaints.take();
        self.directory.replace(file)?;
        let accepted = self.verdict(watched, refusals(&before, watched)).await;
        if !matches!(accepted, Ok(true)) {
            self.directory.replace(&old)?;
        }
        Ok(if accepted? { None } else { Some(refusal(&self.process, watched).await) })
    }

    async fn verdict(&self, watched: Watched, earlier_refusals: u64) -> Result<bool, Error> {
        let version = self.directory.version(watched.file);
        let deadline = Instant::now() + UPDATE_LIMIT;
        while Instant::now() < deadline {
            let stats = self.process.admin.stats(watched.stats).await?;
            if running_version(&stats, watched) == version {
                return Ok(true);
            }
            if refusals(&stats, watched) > earlier_refusals {
                return Ok(false);
            }
            sleep(POLL).await;
        }
        Err(Error::Admin(format!("it has not read {} after {UPDATE_LIMIT:?}", watched.file)))
    }

    /// Waits until Envoy has died, and says how.
    pub async fn exited(&self) -> String {
        self.process.exited().await
    }

    /// Starts a new Envoy in place of a dead one, with the same addresses and config.
    pub async fn restart(&mut self) -> Result<(), Error> {
        self.process = launch(&self.binary, &self.directory, self.workers, &self.admin).await?;
        Ok(())
    }

    /// Closes the port, gives running requests up to `drain` to finish, and ends Envoy.
    pub async fn stop(self, drain: Duration) {
        self.process.drain(drain, LAST_RECORDS).await;
        self.process.terminate().await;
    }
}

fn bound(spec: &Spec, traffic: &Port, admin: &Port) -> Spec {
    Spec { listen: traffic.address, admin: admin.address, ..spec.clone() }
}

/// Envoy calls itself ready even when it has refused a dynamic file, so each one is checked.
async fn launch(
    binary: &Binary,
    directory: &Directory,
    workers: Option<NonZeroUsize>,
    admin: &Port,
) -> Result<Process, Error> {
    let admin = Admin::new(admin.address);
    let process = Process::start(binary, &directory.bootstrap(), workers, admin).await?;
    for watched in [CLUSTERS, LISTENERS, ROUTES, FILTER, RETRIES] {
        let stats = process.admin.stats(watched.stats).await?;
        if running_version(&stats, watched) != directory.version(watched.file) {
            return Err(refusal(&process, watched).await);
        }
    }
    Ok(process)
}

fn running_version(stats: &Stats, watched: Watched) -> &str {
    stats.text(&format!("{}.version_text", watched.stats))
}

fn refusals(stats: &Stats, watched: Watched) -> u64 {
    let count = |name| stats.number(&format!("{}.{name}", watched.stats));
    count("update_rejected") + count("update_failure")
}

async fn refusal(process: &Process, watched: Watched) -> Error {
    let reason = process.reason().await;
    if watched == FILTER { Error::FilterRefused(reason) } else { Error::ConfigRefused(reason) }
}
