//! Hashes of whole JSON values, in which the order of an array counts and that of keys does not.

use xxhash_rust::xxh3::xxh3_64;
use xxhash_rust::xxh64::xxh64;

/// What an image, audio clip or file costs, whatever its size: about 512 tokens.
const MEDIA_BYTES: u32 = 2048;
/// The quotes, brackets or separators around a value.
const PUNCTUATION_BYTES: u32 = 2;

/// Chains `next` onto `hash`. It needs no 128-bit product, which wasm lacks.
#[inline]
pub(super) fn mix(hash: u64, next: u64) -> u64 {
    const ODD: u64 = 0x9E37_79B9_7F4A_7C15;
    let mixed = (hash ^ ODD).wrapping_mul(0xD6E8_FEB8_6659_FD93).rotate_left(29) ^ next;
    let mixed = (mixed ^ mixed >> 32).wrapping_mul(ODD);
    mixed ^ mixed >> 29
}

/// Keeps values of different types apart.
#[derive(Clone, Copy)]
pub(super) enum Type {
    Literal = 1,
    Number,
    String,
    Array,
    Object,
}

/// The hash and the cost of a piece of the prompt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Digest {
    pub(super) hash: u64,
    pub(super) bytes: u32,
    pub(super) media: u32,
}

impl Digest {
    /// The digest of at most a block of text.
    #[inline]
    pub(super) fn of(text: &[u8]) -> Self {
        // On short input XXH3 spends its time on 128-bit products, which wasm has to emulate.
        let hash = if (9..=256).contains(&text.len()) { xxh64(text, 0) } else { xxh3_64(text) };
        Self::new(hash, text.len() as u32)
    }

    pub(super) const fn new(hash: u64, bytes: u32) -> Self {
        Self { hash, bytes, media: 0 }
    }

    /// Adds what comes next in a sequence.
    #[inline]
    pub(super) fn push(&mut self, next: Self) {
        self.grow(mix(self.hash, next.hash), next);
    }

    /// Adds a member of an object. A sum does not depend on the order of its terms.
    pub(super) fn insert(&mut self, mut key: Self, value: Self) {
        key.push(value);
        key.bytes = key.bytes.saturating_add(PUNCTUATION_BYTES);
        self.grow(self.hash.wrapping_add(key.hash), key);
    }

    #[inline]
    fn grow(&mut self, hash: u64, by: Self) {
        self.hash = hash;
        self.bytes = self.bytes.saturating_add(by.bytes);
        self.media = self.media.saturating_add(by.media);
    }

    /// Turns the digest of a value's contents into that of the value.
    pub(super) fn sealed(mut self, as_type: Type) -> Self {
        self.push(Self::new(as_type as u64, PUNCTUATION_BYTES));
        self
    }

    /// Whether a sealed value has no contents.
    pub(super) fn is_blank(self) -> bool {
        self.bytes <= PUNCTUATION_BYTES
    }

    pub(super) fn priced_as_media(self) -> Self {
        Self { hash: self.hash, bytes: MEDIA_BYTES, media: 1 }
    }
}
