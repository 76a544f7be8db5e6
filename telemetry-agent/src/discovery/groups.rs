//! The named groups of replicas that a call to the picker can be kept within.

use std::collections::{HashMap, HashSet};

use warmroute_config::{Backend, KubeDiscovery, KubeTarget, Source};

use super::fleet::FoundBySource;

/// The endpoints of each InferencePool, and of each other backend ref. They are kept apart from the
/// fleet, where an address that two refs list belongs to the first alone.
#[derive(Debug, Default)]
pub(crate) struct Groups(HashMap<String, HashSet<String>>);

impl Groups {
    pub(super) fn of<'a>(
        backends: impl Iterator<Item = &'a Backend>,
        found: &FoundBySource<'_>,
    ) -> Self {
        let mut groups = HashMap::<_, HashSet<_>>::new();
        for backend in backends {
            let listed = found.get(&backend.source).into_iter().flat_map(|found| &**found);
            groups.entry(key(backend)).or_default().extend(listed.map(|it| it.addr.to_string()));
        }
        Self(groups)
    }

    /// The key of the group that `host` names: `NAME`, or `NAME.NAMESPACE` and any domain.
    pub(crate) fn find(&self, host: &str) -> Option<String> {
        let first_labels = |count| Vec::from_iter(host.split('.').take(count)).join(".");
        [first_labels(2), first_labels(1)].into_iter().find(|key| self.0.contains_key(key))
    }

    pub(crate) fn has(&self, key: &str, endpoint: &str) -> bool {
        self.0.get(key).is_some_and(|group| group.contains(endpoint))
    }
}

fn key(backend: &Backend) -> String {
    // A Service's name has no dots and no capitals.
    let label = |name: &str| name.to_ascii_lowercase().replace('.', "-");
    match &backend.source {
        Source::Kubernetes(KubeDiscovery {
            target: KubeTarget::InferencePool(pool),
            namespace,
            ..
        }) => match namespace {
            Some(namespace) => format!("{}.{namespace}", label(pool)),
            None => label(pool),
        },
        _ => label(&backend.name),
    }
}
