//! Runs recorded decisions through the policy again.

use std::io::{self, BufRead};

use serde::Serialize;
use warmroute_core::policy;
use warmroute_core::settings::Weights;

use super::explanation::target;
use super::{Skipped, read_log};

/// Differences and skipped lines are all counted, but only this many of each are listed.
const LISTED: usize = 1_000;

/// What a replay found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Replay {
    /// Records that held a pick.
    pub replayed: u64,
    /// Records that left the choice to Envoy, or refused the request.
    pub without_pick: u64,
    /// Picks that came out otherwise.
    pub different: u64,
    /// The first of them.
    pub differences: Vec<Difference>,
    /// Lines that were not records.
    pub skipped: u64,
    /// The first of them.
    pub skipped_lines: Vec<Skipped>,
}

/// A pick that came out otherwise.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Difference {
    /// Its line in the log.
    pub line: u64,
    /// Its request.
    pub request_id: String,
    /// The replica picked then.
    pub recorded: String,
    /// The replica picked now.
    pub replayed: String,
}

/// Picks again among each record's candidates, with `weights` or else the recorded ones.
pub fn replay(log: impl BufRead, weights: Option<&Weights>) -> io::Result<Replay> {
    let mut found = Replay::default();
    read_log(log, |line| match line {
        Ok((line, entry)) => {
            let decision = &entry.record.decision;
            let best = policy::best(&decision.candidates, weights.unwrap_or(&decision.weights));
            let Some((recorded, replayed)) = decision.picked().map(target).zip(best.map(target))
            else {
                found.without_pick += 1;
                return;
            };
            found.replayed += 1;
            if recorded != replayed {
                found.different += 1;
                let request_id = entry.record.request_id;
                found.differences.push(Difference { line, request_id, recorded, replayed });
                found.differences.truncate(LISTED);
            }
        }
        Err(skipped) => {
            found.skipped += 1;
            found.skipped_lines.push(skipped);
            found.skipped_lines.truncate(LISTED);
        }
    })?;
    Ok(found)
}
