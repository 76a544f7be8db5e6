//! JSON numbers, read a byte at a time so that none has to be stored.

use super::digest::mix;

/// The last thing read of a number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Nothing,
    Minus,
    Zero,
    Integer,
    Point,
    Fraction,
    E,
    ExponentSign,
    Exponent,
}

/// A number, or the start of one.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Number {
    /// The value of an unsigned integer; for any other number, a hash of its spelling.
    pub(super) value: u64,
    /// Its length as written.
    pub(super) len: u32,
    phase: Phase,
}

impl Number {
    /// Consumes the bytes that continue the number. It has ended unless `input` is left empty.
    #[inline]
    pub(super) fn read(&mut self, input: &mut &[u8]) {
        use Phase::*;
        while let Some((&byte, rest)) = input.split_first() {
            self.phase = match (self.phase, byte) {
                (Integer | Fraction | Exponent, b'0'..=b'9') => self.phase,
                (Nothing | Minus, b'1'..=b'9') => Integer,
                (Nothing | Minus, b'0') => Zero,
                (Nothing, b'-') => Minus,
                (Zero | Integer, b'.') => Point,
                (Point, b'0'..=b'9') => Fraction,
                (Zero | Integer | Fraction, b'e' | b'E') => E,
                (E, b'+' | b'-') => ExponentSign,
                (E | ExponentSign, b'0'..=b'9') => Exponent,
                _ => return,
            };
            self.value = match byte {
                b'0'..=b'9' => self.value.wrapping_mul(10).wrapping_add(u64::from(byte - b'0')),
                _ => mix(self.value, u64::from(byte)),
            };
            self.len = self.len.saturating_add(1);
            *input = rest;
        }
    }

    /// Whether a number may end here.
    pub(super) fn is_complete(&self) -> bool {
        matches!(self.phase, Phase::Zero | Phase::Integer | Phase::Fraction | Phase::Exponent)
    }
}
