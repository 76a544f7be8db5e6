//! How things stand, in a few words. It goes by what clients get first, and by causes after that.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use warmroute_core::outcome::Outcome;

use super::{PoolStatus, Status};
use crate::decisions::tally::{Results, WINDOW};

/// The share of a model's requests that makes errors, or failing open, worth a warning.
const NOTABLE_SHARE: f64 = 0.05;
/// Errors are an outage from this share, if there are enough of them to be no accident.
const OUTAGE_SHARE: f64 = 0.25;
const OUTAGE_ERRORS: u64 = 3;
const LONG_WAIT_MS: u64 = 10_000;

/// How much a verdict matters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Level {
    /// Nothing needs doing.
    Good,
    /// Most requests are served, but something needs a look.
    #[default]
    Warning,
    /// Clients of some model are not being served.
    Bad,
}

/// The most important thing to know now, and where to look next.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Verdict {
    /// How much it matters.
    pub level: Level,
    /// What it is.
    pub text: String,
    /// The model that it is about.
    pub model: Option<String>,
    /// The first replica that it is about.
    pub replica: Option<String>,
    /// A search that finds the requests that it is about.
    pub search: Option<String>,
}

/// Recent results by model.
type Recent = BTreeMap<String, Results>;

impl Verdict {
    pub(super) fn of(status: &Status, recent: &Recent) -> Self {
        if !status.ready {
            return Self::new(Level::Warning, "starting or on standby");
        }
        let by_model = || recent.iter();
        let findings = (status.pools.iter().filter_map(unserved))
            .chain(by_model().filter_map(|(model, results)| errors(status, model, results)))
            .chain(status.pools.is_empty().then(|| Self::new(Level::Warning, "no models")))
            .chain(
                status
                    .gateways
                    .is_empty()
                    .then(|| Self::new(Level::Warning, "no gateway connected")),
            )
            .chain(by_model().filter_map(|(model, results)| failing_open(status, model, results)))
            .chain(unwell(status))
            .chain(problems(status))
            .chain(status.pools.iter().filter_map(long_wait));
        let well = Self::new(Level::Good, if status.shadow { "shadow mode" } else { "routing" });
        // The first of the gravest.
        findings.fold(well, |kept, next| if next.level > kept.level { next } else { kept })
    }

    fn new(level: Level, text: impl Into<String>) -> Self {
        Self { level, text: text.into(), ..Self::default() }
    }

    /// Points at a pool, and at its first replica that needs attention.
    fn about(self, pool: Option<&PoolStatus>) -> Self {
        let Some(pool) = pool else { return self };
        let replica = pool.replicas.iter().find(|replica| replica.needs_attention);
        Self { model: Some(pool.model.clone()), replica: replica.map(|r| r.name()), ..self }
    }
}

fn pool_of<'a>(status: &'a Status, model: &str) -> Option<&'a PoolStatus> {
    status.pools.iter().find(|pool| pool.model == model)
}

/// Names that no pool has are counted together, under an empty one.
fn requests_for(model: &str) -> String {
    if model.is_empty() { "requests".to_owned() } else { format!("requests for {model}") }
}

fn unserved(pool: &PoolStatus) -> Option<Verdict> {
    let model = &pool.model;
    let is_cold = pool.starts_cold && pool.replicas.iter().all(|r| r.fault.is_none());
    let verdict = match (pool.ready_replicas, is_cold) {
        (0, false) => Verdict::new(Level::Bad, format!("{model} has no ready replica")),
        (0, true) if pool.waiting > 0 => {
            Verdict::new(Level::Warning, format!("{model} is waiting for a cold start"))
        }
        _ => return None,
    };
    Some(verdict.about(Some(pool)))
}

fn errors(status: &Status, model: &str, results: &Results) -> Option<Verdict> {
    let (commonest, _) = results.errors.iter().max_by_key(|(_, count)| **count)?;
    let (count, all) = (results.errors.values().sum::<u64>(), results.requests);
    let level = match count as f64 / all as f64 {
        OUTAGE_SHARE.. if count >= OUTAGE_ERRORS => Level::Bad,
        NOTABLE_SHARE.. => Level::Warning,
        _ => return None,
    };
    let fate = match commonest {
        Outcome::Busy | Outcome::Refused => "turned away",
        _ => "failed",
    };
    let (requests, seconds) = (requests_for(model), WINDOW.as_secs());
    let text = format!("{count} of {all} {requests} {fate} in the last {seconds} s");
    let search = Some(format!("{} {model}", commonest.as_str()).trim_end().to_owned());
    Some(Verdict { search, ..Verdict::new(level, text) }.about(pool_of(status, model)))
}

fn failing_open(status: &Status, model: &str, results: &Results) -> Option<Verdict> {
    let (count, all) = (results.failed_open, results.requests);
    (count as f64 > NOTABLE_SHARE * all as f64).then(|| {
        let (requests, seconds) = (requests_for(model), WINDOW.as_secs());
        let text = format!("{count} of {all} {requests} failed open in the last {seconds} s");
        Verdict::new(Level::Warning, text).about(pool_of(status, model))
    })
}

fn unwell(status: &Status) -> Option<Verdict> {
    let text = match status.targets().iter().filter(|replica| replica.needs_attention).count() {
        0 => return None,
        1 => "1 replica needs attention".to_owned(),
        count => format!("{count} replicas need attention"),
    };
    let pool = status.pools.iter().find(|pool| pool.replicas.iter().any(|r| r.needs_attention));
    Some(Verdict::new(Level::Warning, text).about(pool))
}

fn problems(status: &Status) -> Option<Verdict> {
    let text = match status.problems.len() {
        0 => return None,
        1 => "1 standing problem".to_owned(),
        count => format!("{count} standing problems"),
    };
    Some(Verdict::new(Level::Warning, text))
}

fn long_wait(pool: &PoolStatus) -> Option<Verdict> {
    (pool.longest_wait_ms >= LONG_WAIT_MS).then(|| {
        let text = format!("requests for {} wait over {} s", pool.model, LONG_WAIT_MS / 1_000);
        Verdict::new(Level::Warning, text).about(Some(pool))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::serve::admin::GatewayStatus;

    fn judge(pool: PoolStatus, requests: u64, errors: u64, failed_open: u64) -> (Level, String) {
        let pools = vec![PoolStatus { model: "m".into(), ..pool }];
        let gateways = vec![GatewayStatus::default()];
        let status = Status { ready: true, pools, gateways, ..Status::default() };
        let errors = (errors > 0).then_some((Outcome::Failed, errors)).into_iter().collect();
        let quiet = Results { requests: 100_000, ..Results::default() };
        let recent =
            [("m".into(), Results { requests, errors, failed_open }), ("big".into(), quiet)];
        let verdict = Verdict::of(&status, &recent.into());
        (verdict.level, verdict.text)
    }

    #[test]
    fn each_model_is_judged_by_its_own_share_of_errors() {
        let ready = || PoolStatus { ready_replicas: 1, ..PoolStatus::default() };
        let level = |requests, errors| judge(ready(), requests, errors, 0).0;
        let levels = [level(0, 0), level(100, 4), level(100, 5), level(1, 1), level(12, 3)];
        assert_eq!(levels, [Level::Good, Level::Good, Level::Warning, Level::Warning, Level::Bad]);
        assert_eq!(
            judge(ready(), 10, 0, 9).1,
            "9 of 10 requests for m failed open in the last 30 s"
        );
        assert_eq!(judge(ready(), 10, 9, 1).1, "9 of 10 requests for m failed in the last 30 s");
    }

    #[test]
    fn a_pool_scaled_to_zero_is_no_fault() {
        let level = |starts_cold, waiting| {
            judge(PoolStatus { starts_cold, waiting, ..PoolStatus::default() }, 0, 0, 0).0
        };
        let levels = [level(false, 0), level(true, 0), level(true, 1)];
        assert_eq!(levels, [Level::Bad, Level::Good, Level::Warning]);
    }
}
