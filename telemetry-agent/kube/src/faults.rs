//! Puts the cluster's faults into words.

use warmroute_problems::{Problems, Reporter};

/// Something that is done again and again, and has at most one fault at a time.
pub(crate) struct Activity {
    /// What is being done, as in "cannot {doing}".
    doing: String,
    reporter: Reporter,
}

impl Activity {
    pub(crate) fn new(doing: String, faults: &Problems) -> Self {
        Self { doing, reporter: faults.reporter() }
    }

    /// Whoever follows [`Cluster::faults`](crate::Cluster::faults) logs it.
    pub(crate) fn failed(&self, cause: String) {
        self.reporter.add(&self.doing, &format!("cannot {}: {cause}", self.doing), || {});
    }

    pub(crate) fn succeeded(&self) {
        let was_failing = self.reporter.clear();
        if was_failing {
            tracing::info!("can {} again", self.doing);
        }
    }
}

/// A failed call's cause, and its likely fix.
pub(crate) fn explain(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) if status.is_forbidden() => {
            format!("{}; grant this in the agent's Role", status.message)
        }
        kube::Error::Api(status) if status.code == 404 => {
            format!("{}; check the namespace, and that any CRD is installed", status.message.trim())
        }
        kube::Error::Api(status) => status.message.clone(),
        other => {
            let causes =
                std::iter::successors(Some(other as &dyn std::error::Error), |e| e.source());
            let root = causes.last().map(ToString::to_string).unwrap_or_default();
            format!("the Kubernetes API does not answer ({root})")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_is_listed_until_it_is_cleared_or_its_activity_ends() {
        let faults = Problems::default();
        let [list, lead] = ["list", "lead"].map(|doing| Activity::new(doing.into(), &faults));
        list.failed("down".into());
        lead.failed("down".into());
        list.failed("forbidden".into());
        assert_eq!(faults.list(), ["cannot list: forbidden", "cannot lead: down"]);
        list.succeeded();
        drop(lead);
        assert!(faults.list().is_empty());
    }
}
