//! Faults that last. Each is logged when it begins, and listed until it ends.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use crate::lock;

/// The standing faults, by the part of the agent that found them.
#[derive(Clone, Default)]
pub(crate) struct Problems(Arc<Mutex<Board>>);

#[derive(Default)]
struct Board {
    next_reporter: u64,
    faults: BTreeMap<u64, Vec<String>>,
}

impl Problems {
    pub(crate) fn reporter(&self) -> Reporter {
        let mut board = lock(&self.0);
        board.next_reporter += 1;
        Reporter { problems: self.clone(), id: board.next_reporter }
    }

    pub(crate) fn list(&self) -> Vec<String> {
        lock(&self.0).faults.values().flatten().cloned().collect()
    }
}

/// One part's faults. They end when it is dropped.
pub(crate) struct Reporter {
    problems: Problems,
    id: u64,
}

impl Reporter {
    /// Replaces this part's faults, and logs those that are new.
    pub(crate) fn set(&self, faults: impl IntoIterator<Item = String>) {
        let mut faults: Vec<String> = faults.into_iter().collect();
        faults.sort_unstable();
        faults.dedup();
        let before = lock(&self.problems.0).faults.insert(self.id, faults.clone());
        let before = before.unwrap_or_default();
        for fault in faults.iter().filter(|fault| before.binary_search(fault).is_err()) {
            tracing::warn!("{fault}");
        }
    }

    /// Takes this part's faults from `faults`, for as long as that has a sender.
    pub(crate) async fn follow(self, mut faults: watch::Receiver<Vec<String>>) {
        loop {
            let current = faults.borrow_and_update().clone();
            self.set(current);
            if faults.changed().await.is_err() {
                return;
            }
        }
    }

    /// Ends this part's faults, and says whether it had any.
    pub(crate) fn clear(&self) -> bool {
        lock(&self.problems.0).faults.remove(&self.id).is_some_and(|faults| !faults.is_empty())
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.clear();
    }
}
