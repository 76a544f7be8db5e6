//! A request body that waits for its pick. The gateway keeps no copy, so all of it is sent back.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The most that is held of one body, as in the filter.
pub(super) const MAX_BODY_BYTES: usize = 32 << 20;
/// The protocol's limit on one chunk sent back.
pub(super) const CHUNK_BYTES: usize = 62_000;

pub(super) struct Held {
    pub(super) chunks: Vec<Vec<u8>>,
    /// To be kept until the chunks have left.
    pub(super) share: Share,
}

/// One body's part of all the bytes held, which counts until it is dropped.
pub(super) struct Share {
    bytes: usize,
    all_held: Arc<AtomicUsize>,
}

impl Drop for Share {
    fn drop(&mut self) {
        self.all_held.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl Held {
    pub(super) fn new(all_held: &Arc<AtomicUsize>) -> Self {
        Self { chunks: Vec::new(), share: Share { bytes: 0, all_held: Arc::clone(all_held) } }
    }

    /// Keeps `bytes`, and returns how much is now held of all bodies.
    pub(super) fn push(&mut self, mut bytes: &[u8]) -> usize {
        let added = bytes.len();
        if let Some(last) = self.chunks.last_mut() {
            let (fits, rest) = bytes.split_at(bytes.len().min(CHUNK_BYTES - last.len()));
            last.extend_from_slice(fits);
            bytes = rest;
        }
        self.chunks.extend(bytes.chunks(CHUNK_BYTES).map(Vec::from));
        self.share.bytes += added;
        self.share.all_held.fetch_add(added, Ordering::Relaxed) + added
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_is_kept_whole_and_counted_until_it_is_dropped() {
        let all_held = Arc::new(AtomicUsize::new(0));
        let (mut first, mut second) = (Held::new(&all_held), Held::new(&all_held));
        let long = vec![2_u8; CHUNK_BYTES + 1];
        assert_eq!(first.push(&[1; 1000]), 1000);
        assert_eq!(second.push(&long), CHUNK_BYTES + 1001);
        assert_eq!(second.push(&[3]), CHUNK_BYTES + 1002);
        assert_eq!(second.chunks.concat(), [long, vec![3]].concat());
        drop(second);
        assert_eq!(all_held.load(Ordering::Relaxed), 1000);
    }
}
