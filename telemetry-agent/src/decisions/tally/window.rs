//! What clients have got lately.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use warmroute_core::outcome::Outcome;

use crate::decisions::result::Service;

/// How far back a verdict looks.
pub(crate) const WINDOW: Duration = Duration::from_secs(30);
const STEP: Duration = Duration::from_secs(1);

/// The requests that were owed an answer.
#[derive(Clone, Debug, Default)]
pub(crate) struct Results {
    pub(crate) requests: u64,
    /// Those that got none.
    pub(crate) errors: BTreeMap<Outcome, u64>,
    /// Those that got one from a replica of Envoy's choice.
    pub(crate) failed_open: u64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Window(VecDeque<(Instant, Results)>);

impl Window {
    pub(super) fn add(&mut self, service: Service, failed_open: bool, now: Instant) {
        if self.0.back().is_none_or(|(start, _)| now - *start >= STEP) {
            self.0.retain(|(start, _)| now - *start < WINDOW);
            self.0.push_back((now, Results::default()));
        }
        let Some((_, step)) = self.0.back_mut() else { return };
        match service {
            Service::Given => step.failed_open += u64::from(failed_open),
            Service::Denied(outcome) => *step.errors.entry(outcome).or_default() += 1,
            Service::NotOwed => return,
        }
        step.requests += 1;
    }

    pub(crate) fn results(&self, now: Instant) -> Results {
        let mut sum = Results::default();
        for (_, step) in self.0.iter().filter(|(start, _)| now - *start < WINDOW) {
            sum.requests += step.requests;
            sum.failed_open += step.failed_open;
            for (outcome, count) in &step.errors {
                *sum.errors.entry(*outcome).or_default() += count;
            }
        }
        sum
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_leave_the_window_even_when_no_request_follows() {
        let (mut window, start) = (Window::default(), Instant::now());
        window.add(Service::Denied(Outcome::Failed), true, start);
        window.add(Service::NotOwed, true, start);
        window.add(Service::Given, true, start + WINDOW / 2);
        let seen = |at| {
            let Results { requests, errors, failed_open } = window.results(start + at);
            [requests, errors.values().sum(), failed_open]
        };
        assert_eq!([WINDOW / 2, WINDOW, WINDOW * 2].map(seen), [[2, 1, 1], [1, 0, 1], [0; 3]]);
    }
}
