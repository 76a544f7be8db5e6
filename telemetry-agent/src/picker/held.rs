//! A request body that waits for its pick. The gateway keeps no copy, so all of it is sent back.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The most that is held of one body, as in the filter.
pub(super) const MAX_BODY_BYTES: usize = 32 << 20;
/// The most that is held of all bodies.
pub(super) const BUDGET_BYTES: usize = 256 << 20;
/// The start of each body is outside the budget, so large uploads cannot starve small requests.
const FREE_BYTES: usize = 64 << 10;
/// The protocol's limit on one chunk sent back.
pub(super) const CHUNK_BYTES: usize = 62_000;

/// Why no more of a body can be held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Full {
    Body,
    Budget,
}

#[derive(Default)]
pub(super) struct Held {
    pub(super) chunks: Vec<Vec<u8>>,
    pub(super) len: usize,
    /// Its share of the budget, to be kept until the chunks have left.
    pub(super) share: Option<OwnedSemaphorePermit>,
}

impl Held {
    /// Always keeps `bytes`, and says whether it can go on.
    pub(super) fn push(&mut self, mut bytes: &[u8], budget: &Arc<Semaphore>) -> Result<(), Full> {
        let paid = self.len.max(FREE_BYTES);
        self.len += bytes.len();
        if let Some(last) = self.chunks.last_mut() {
            let (fits, rest) = bytes.split_at(bytes.len().min(CHUNK_BYTES - last.len()));
            last.extend_from_slice(fits);
            bytes = rest;
        }
        self.chunks.extend(bytes.chunks(CHUNK_BYTES).map(Vec::from));

        if self.len >= MAX_BODY_BYTES {
            return Err(Full::Body);
        }
        let owed = self.len.saturating_sub(paid) as u32;
        let share = budget.clone().try_acquire_many_owned(owed).map_err(|_| Full::Budget)?;
        match &mut self.share {
            Some(earlier) => earlier.merge(share),
            None => self.share = Some(share),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_bodies_share_a_budget_that_small_ones_do_not_need() {
        let budget = Arc::new(Semaphore::new(1000));
        let (mut first, mut second) = (Held::default(), Held::default());
        assert_eq!(first.push(&vec![1; FREE_BYTES + 1000], &budget), Ok(()));
        assert_eq!(second.push(&vec![2; FREE_BYTES], &budget), Ok(()));
        assert_eq!(second.push(&[3], &budget), Err(Full::Budget));
        assert_eq!(second.chunks.concat(), [vec![2; FREE_BYTES], vec![3]].concat());
        drop(first);
        assert_eq!(budget.available_permits(), 1000);
    }
}
