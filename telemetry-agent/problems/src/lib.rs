//! Faults that last. Each is logged when it begins, and listed until it ends.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::watch;

/// The standing faults, in the order that their reporters were made.
#[derive(Clone, Default)]
pub struct Problems(Arc<Mutex<Board>>);

#[derive(Default)]
struct Board {
    next_reporter: u64,
    faults: BTreeMap<u64, Faults>,
    listed: watch::Sender<Vec<String>>,
}

/// One reporter's faults: the latest wording of each kind.
type Faults = BTreeMap<String, String>;

impl Problems {
    /// A reporter for one activity.
    pub fn reporter(&self) -> Reporter {
        let mut board = self.board();
        board.next_reporter += 1;
        Reporter { problems: self.clone(), id: board.next_reporter }
    }

    /// What is wrong now.
    pub fn list(&self) -> Vec<String> {
        self.board().listed.borrow().clone()
    }

    /// Follows [`Self::list`].
    pub fn watch(&self) -> watch::Receiver<Vec<String>> {
        self.board().listed.subscribe()
    }

    fn board(&self) -> MutexGuard<'_, Board> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One activity's faults. They end when it is dropped.
pub struct Reporter {
    problems: Problems,
    id: u64,
}

impl Reporter {
    /// Replaces its faults, and logs those that are new.
    pub fn set(&self, faults: impl IntoIterator<Item = String>) {
        let faults: Faults = faults.into_iter().map(|fault| (fault.clone(), fault)).collect();
        let before = self.edit(|own| own.clone_from(&faults));
        for fault in faults.keys().filter(|fault| !before.contains_key(*fault)) {
            tracing::warn!("{fault}");
        }
    }

    /// Lists a fault whose wording may vary while it lasts. `log` is called only when no fault of
    /// that `kind` is listed yet.
    pub fn add(&self, kind: &str, fault: &str, log: impl FnOnce()) {
        let before = self.edit(|own| _ = own.insert(kind.to_owned(), fault.to_owned()));
        if !before.contains_key(kind) {
            log();
        }
    }

    /// Takes its faults from `faults`, for as long as that has a sender.
    pub async fn follow(self, mut faults: watch::Receiver<Vec<String>>) {
        loop {
            let current = faults.borrow_and_update().clone();
            self.set(current);
            if faults.changed().await.is_err() {
                return;
            }
        }
    }

    /// Ends its faults, and says whether it had any.
    pub fn clear(&self) -> bool {
        !self.edit(Faults::clear).is_empty()
    }

    /// Returns the faults as they were before.
    fn edit(&self, edit: impl FnOnce(&mut Faults)) -> Faults {
        let mut board = self.problems.board();
        let before = board.faults.remove(&self.id).unwrap_or_default();
        let mut after = before.clone();
        edit(&mut after);
        let changed = after != before;
        if !after.is_empty() {
            board.faults.insert(self.id, after);
        }
        if changed {
            let all = board.faults.values().flat_map(Faults::values).cloned().collect();
            board.listed.send_replace(all);
        }
        before
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_of_fault_is_logged_once_until_it_has_ended() {
        let problems = Problems::default();
        let reporter = problems.reporter();
        let mut logged = Vec::new();
        for (kind, fault) in [("slow", "took 1 s"), ("down", "refused"), ("slow", "took 2 s")] {
            reporter.add(kind, fault, || logged.push(fault));
        }
        assert_eq!(problems.list(), ["refused", "took 2 s"]);
        assert_eq!([reporter.clear(), reporter.clear()], [true, false]);
        reporter.add("slow", "took 3 s", || logged.push("took 3 s"));
        assert_eq!(logged, ["took 1 s", "refused", "took 3 s"]);
        drop(reporter);
        assert!(problems.list().is_empty());
    }
}
