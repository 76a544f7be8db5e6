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
    #[inline(always)]
    pub(super) fn read(&mut self, input: &mut &[u8]) {
        use Phase::*;
        let (mut rest, mut value) = (*input, self.value);
        let append =
            |value: u64, digit: u8| value.wrapping_mul(10).wrapping_add(u64::from(digit & 0xF));
        loop {
            if matches!(self.phase, Integer | Fraction | Exponent) {
                while let [digit @ b'0'..=b'9', after @ ..] = rest {
                    (rest, value) = (after, append(value, *digit));
                }
            }
            let Some((&byte, after)) = rest.split_first() else { break };
            self.phase = match (byte, self.phase) {
                (b'1'..=b'9', Nothing | Minus) => Integer,
                (b'0', Nothing | Minus) => Zero,
                (b'-', Nothing) => Minus,
                (b'.', Zero | Integer) => Point,
                (b'0'..=b'9', Point) => Fraction,
                (b'e' | b'E', Zero | Integer | Fraction) => E,
                (b'+' | b'-', E) => ExponentSign,
                (b'0'..=b'9', E | ExponentSign) => Exponent,
                _ => break,
            };
            value =
                if byte.is_ascii_digit() { append(value, byte) } else { mix(value, byte.into()) };
            rest = after;
        }
        self.len = self.len.saturating_add((input.len() - rest.len()) as u32);
        (*input, self.value) = (rest, value);
    }

    /// Whether a number may end here.
    pub(super) fn is_complete(&self) -> bool {
        matches!(self.phase, Phase::Zero | Phase::Integer | Phase::Fraction | Phase::Exponent)
    }
}
