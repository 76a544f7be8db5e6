//! Lists a fault for as long as it lasts.

use tokio::sync::watch;

/// The standing faults of everything that uses one cluster.
pub(crate) type Faults = watch::Sender<Vec<String>>;

/// One activity's fault. It ends when this is dropped.
pub(crate) struct Trouble {
    /// What was being done, as in "cannot {doing}".
    doing: String,
    reported: Option<String>,
    faults: Faults,
}

impl Trouble {
    pub(crate) fn new(doing: String, faults: &Faults) -> Self {
        Self { doing, reported: None, faults: faults.clone() }
    }

    pub(crate) fn report(&mut self, cause: String) {
        self.replace(Some(format!("cannot {}: {cause}", self.doing)));
    }

    pub(crate) fn clear(&mut self) {
        if self.reported.is_some() {
            tracing::info!("can {} again", self.doing);
            self.replace(None);
        }
    }

    fn replace(&mut self, fault: Option<String>) {
        if self.reported == fault {
            return;
        }
        let old = std::mem::replace(&mut self.reported, fault.clone());
        self.faults.send_modify(|faults| {
            if let Some(place) = faults.iter().position(|listed| Some(listed) == old.as_ref()) {
                faults.remove(place);
            }
            faults.extend(fault);
        });
    }
}

impl Drop for Trouble {
    fn drop(&mut self) {
        self.replace(None);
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
        let faults = Faults::default();
        let [mut list, mut lead] =
            ["list", "lead"].map(|doing| Trouble::new(doing.into(), &faults));
        list.report("down".into());
        lead.report("down".into());
        list.report("forbidden".into());
        assert_eq!(*faults.borrow(), ["cannot lead: down", "cannot list: forbidden"]);
        list.clear();
        drop(lead);
        assert!(faults.borrow().is_empty());
    }
}
