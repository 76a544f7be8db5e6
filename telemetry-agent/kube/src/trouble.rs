//! Reports a lasting fault once, and its end once.

pub(crate) struct Trouble {
    /// What was being done, as in "cannot {doing}".
    doing: String,
    reported: Option<String>,
}

impl Trouble {
    pub(crate) fn new(doing: String) -> Self {
        Self { doing, reported: None }
    }

    pub(crate) fn report(&mut self, cause: String) {
        if self.reported.as_ref() != Some(&cause) {
            tracing::warn!("cannot {}: {cause}", self.doing);
            self.reported = Some(cause);
        }
    }

    pub(crate) fn clear(&mut self) {
        if self.reported.take().is_some() {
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
