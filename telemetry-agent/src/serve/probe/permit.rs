//! Bounds the probes that run at once. A model router asks about all its models together, so each
//! pool has slots of its own.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::rejection::{Code, Rejection};
use crate::lock;

/// What a slot is counted against.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Account {
    /// Every probe, from its headers on, since its pool is not known until its body has been read.
    All,
    Pool(String),
}

#[derive(Clone)]
pub(super) struct Slots {
    per_pool: usize,
    taken: Arc<Mutex<HashMap<Account, usize>>>,
}

struct Slot {
    account: Account,
    slots: Slots,
}

impl Slots {
    pub(super) fn new(per_pool: usize) -> Self {
        Self { per_pool, taken: Arc::default() }
    }

    /// Admits a probe to an agent that has this many pools.
    pub(super) fn admit(&self, pools: usize) -> Result<ProbePermit, Rejection> {
        let slot = self.take(Account::All, self.per_pool.saturating_mul(pools.max(1)))?;
        Ok(ProbePermit { overall: slot, in_pool: None })
    }

    fn take(&self, account: Account, limit: usize) -> Result<Arc<Slot>, Rejection> {
        let mut taken = lock(&self.taken);
        let count = taken.entry(account.clone()).or_default();
        if *count >= limit {
            return Err(Code::ProbeOverloaded.because("--probe-concurrency probes are running"));
        }
        *count += 1;
        Ok(Arc::new(Slot { account, slots: self.clone() }))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        lock(&self.slots.taken).retain(|account, count| {
            *count -= usize::from(*account == self.account);
            *count > 0
        });
    }
}

/// One probe's share of the concurrency.
#[derive(Clone)]
pub(super) struct ProbePermit {
    overall: Arc<Slot>,
    in_pool: Option<Arc<Slot>>,
}

impl ProbePermit {
    /// Takes one of the pool's own slots as well.
    pub(super) fn enter(&mut self, pool: &str) -> Result<(), Rejection> {
        let slots = &self.overall.slots;
        self.in_pool = Some(slots.take(Account::Pool(pool.to_owned()), slots.per_pool)?);
        Ok(())
    }

    /// Runs CPU-bound work away from the threads that scrape and stream. Such work cannot be
    /// cancelled, so it keeps the permit until it ends, even after its probe has timed out.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Rejection> {
        let permit = self.clone();
        let task = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        task.await.map_err(|_| Code::PreprocessingFailed.because("preparing the prompt failed"))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::{sleep, timeout};

    use super::*;

    #[tokio::test]
    async fn work_that_outlives_its_probe_keeps_the_slot_and_blocks_no_task() {
        let slots = Slots::new(1);
        let (finish, finished) = std::sync::mpsc::channel::<()>();
        let probe = async { slots.admit(1)?.run(move || finished.recv()).await };
        // This runtime has one thread, so the timer fires only if the work is elsewhere.
        assert!(timeout(Duration::from_millis(10), probe).await.is_err());
        assert!(slots.admit(1).is_err());
        finish.send(()).unwrap();
        let freed = async {
            while slots.admit(1).is_err() {
                sleep(Duration::from_millis(1)).await;
            }
        };
        timeout(Duration::from_secs(60), freed).await.unwrap();
    }

    #[test]
    fn a_busy_pool_leaves_another_its_slots() {
        let slots = Slots::new(1);
        let probe = |pool| {
            let mut permit = slots.admit(2)?;
            permit.enter(pool).map(|()| permit)
        };
        let busy = probe("a").unwrap();
        assert!(probe("a").is_err() && probe("b").is_ok());
        drop(busy);
        assert!(probe("a").is_ok());
    }
}
