//! A replica's fault in words, with its fix.

use warmroute_core::outcome::Outcome;

/// What a replica with this outcome is said to be.
pub(crate) fn condition(outcome: Outcome, status: Option<u16>) -> String {
    let word = match outcome {
        Outcome::Refused => "refusing",
        Outcome::Failed => "failing",
        other => other.as_str(),
    };
    match status.filter(|status| *status >= 400) {
        Some(status) => format!("{word} ({status})"),
        None => word.to_owned(),
    }
}

/// What most likely mends it; `None` for an outcome that is no fault of the replica's.
pub(crate) fn fix(outcome: Outcome, status: Option<u16>) -> Option<&'static str> {
    Some(match (outcome, status) {
        (Outcome::Refused, Some(404)) => {
            "serve the model's name or load the adapter there, or correct `served_name`"
        }
        (Outcome::Refused, _) => "give its ref the key that the engine expects, as `api_key`",
        (Outcome::Stalled, _) => "restart the engine",
        (Outcome::Failed, _) => "read the engine's log, and restart it if the error persists",
        (Outcome::Busy, _) => "add replicas if this lasts, unless the engine is shutting down",
        _ => return None,
    })
}
