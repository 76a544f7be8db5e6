//! Leader election with a Lease.
//!
//! No two clocks are compared. A standby takes over when the Lease has not changed for its whole
//! duration by the standby's own clock, and a leader that cannot renew stands down well before that.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use warmroute_problems::Problems;

use crate::faults::{Activity, explain};

const LEASE_SECONDS: u16 = 15;
/// How long a renewal lets the leader go on, counted from before it was sent.
const LEAD_FOR: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const POLL_EVERY: Duration = Duration::from_secs(1);
const CALL_TIMEOUT: Duration = Duration::from_secs(3);

/// One agent's part in an election.
pub struct Election {
    /// Whether this agent leads now.
    pub leading: watch::Receiver<bool>,
    /// Ends soon after the election is stopped, once the Lease has been given up. A process that
    /// exits without awaiting it makes the standby wait for the Lease to expire.
    pub released: JoinHandle<()>,
}

pub(crate) fn elect(
    client: Client,
    faults: Problems,
    name: &str,
    stop: CancellationToken,
) -> Election {
    let (sender, leading) = watch::channel(false);
    // A restarted container has its old host name, and two agents may share a host.
    let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "warmroute".into());
    let mut candidate = Candidate {
        api: Api::default_namespaced(client),
        name: name.to_owned(),
        identity: format!("{host}_{:016x}", RandomState::new().hash_one(std::process::id())),
        seen: None,
    };
    let released = tokio::spawn(async move {
        stop.run_until_cancelled(candidate.campaign(&sender, &faults)).await;
        sender.send_replace(false);
        if !matches!(timeout(CALL_TIMEOUT, candidate.release()).await, Ok(Ok(()))) {
            tracing::warn!(lease = candidate.name, "cannot give up the Lease; it will expire");
        }
    });
    Election { leading, released }
}

struct Candidate {
    api: Api<Lease>,
    name: String,
    identity: String,
    /// Another holder's record, and when it was first seen like that.
    seen: Option<(LeaseSpec, Instant)>,
}

impl Candidate {
    async fn campaign(&mut self, leading: &watch::Sender<bool>, faults: &Problems) {
        let name = self.name.clone();
        let announce = |now: bool| {
            if *leading.borrow() != now {
                leading.send_replace(now);
                tracing::info!(lease = name, "{}", if now { "leading" } else { "standing by" });
            }
        };
        let activity = Activity::new(format!("use the Lease {name}"), faults);
        let mut lead_until = Instant::now();
        let mut pause = Duration::ZERO;
        loop {
            let attempt = async {
                sleep(pause).await;
                (Instant::now(), timeout(CALL_TIMEOUT, self.take_or_renew()).await)
            };
            let is_leading = *leading.borrow();
            let (started, result) = tokio::select! {
                biased;
                () = sleep_until(lead_until), if is_leading => {
                    announce(false);
                    continue;
                }
                outcome = attempt => outcome,
            };
            pause = POLL_EVERY;
            match result {
                Ok(Ok(held)) => {
                    activity.succeeded();
                    if held {
                        (lead_until, pause) = (started + LEAD_FOR, RENEW_EVERY);
                    }
                    announce(held && Instant::now() < lead_until);
                }
                // Someone wrote first. The next read shows who holds it.
                Ok(Err(kube::Error::Api(status))) if status.code == 409 => {}
                Ok(Err(error)) => activity.failed(explain(&error)),
                Err(_) => activity.failed("the Kubernetes API does not answer in time".into()),
            }
        }
    }

    /// Whether this candidate holds the Lease after the call. A write names the version that was
    /// read, so of two at once only one succeeds.
    async fn take_or_renew(&mut self) -> kube::Result<bool> {
        let stored = self.api.get_opt(&self.name).await?;
        let mut spec = stored.as_ref().and_then(|lease| lease.spec.clone()).unwrap_or_default();
        let now = Some(MicroTime(Timestamp::now()));
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            if !self.is_free(stored.is_some().then_some(&spec)) {
                return Ok(false);
            }
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time = now.clone();
            spec.lease_transitions =
                Some(spec.lease_transitions.map_or(0, |n| n.saturating_add(1)));
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(LEASE_SECONDS.into());
        let (spec, params) = (Some(spec), PostParams::default());
        match stored {
            Some(lease) => self.api.replace(&self.name, &params, &Lease { spec, ..lease }).await?,
            None => {
                let metadata = ObjectMeta { name: Some(self.name.clone()), ..Default::default() };
                self.api.create(&params, &Lease { metadata, spec }).await?
            }
        };
        self.seen = None;
        Ok(true)
    }

    /// Whether the Lease, which is not ours and may be absent, can be taken.
    fn is_free(&mut self, stored: Option<&LeaseSpec>) -> bool {
        match stored {
            Some(spec) if spec.holder_identity.as_deref().is_none_or(str::is_empty) => return true,
            Some(spec) if self.seen.as_ref().is_none_or(|(seen, _)| seen != spec) => {
                self.seen = Some((spec.clone(), Instant::now()));
            }
            // The holder of a deleted Lease still believes that it leads.
            _ => {}
        }
        self.seen.as_ref().is_none_or(|(spec, since)| {
            let seconds = spec.lease_duration_seconds.unwrap_or(LEASE_SECONDS.into());
            since.elapsed() >= Duration::from_secs(seconds.unsigned_abs().into())
        })
    }

    async fn release(&self) -> kube::Result<()> {
        loop {
            let Some(mut lease) = self.api.get_opt(&self.name).await? else { return Ok(()) };
            let ours =
                |spec: &&mut LeaseSpec| spec.holder_identity.as_ref() == Some(&self.identity);
            let Some(spec) = lease.spec.as_mut().filter(ours) else { return Ok(()) };
            spec.holder_identity = None;
            match self.api.replace(&self.name, &PostParams::default(), &lease).await {
                // A renewal that was cancelled on its way may still have landed.
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                result => return result.map(drop),
            }
        }
    }
}
