//! The start of a key, a name or a number.

/// Longer than any word that matters, so one that is cut short matches none.
const WORD_BYTES: usize = 48;

#[derive(Clone, Copy, Debug)]
pub(super) struct Word {
    bytes: [u8; WORD_BYTES],
    len: usize,
}

impl Default for Word {
    fn default() -> Self {
        Self { bytes: [0; WORD_BYTES], len: 0 }
    }
}

impl Word {
    pub(super) fn get(&self) -> &[u8] {
        self.bytes.get(..self.len).unwrap_or_default()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn clear(&mut self) {
        self.len = 0;
    }

    pub(super) fn extend(&mut self, text: &[u8]) {
        for (room, byte) in self.bytes.iter_mut().skip(self.len).zip(text) {
            *room = *byte;
            self.len += 1;
        }
    }

    pub(super) fn number(&self) -> Option<u32> {
        str::from_utf8(self.get()).ok().filter(|word| word.len() < WORD_BYTES)?.parse().ok()
    }
}
