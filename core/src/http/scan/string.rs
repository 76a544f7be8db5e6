//! Decodes JSON strings into blocks whose ends depend on the text alone, never on how it was
//! escaped or chunked. Nearly every byte of a request passes through here.

/// The most that is hashed at once.
const MAX_BLOCK: usize = 2048;
/// Bytes searched and copied in one step.
const WINDOW: usize = 16;
/// A surrogate pair: `\ud83d\ude00`.
const MAX_ESCAPE: usize = 12;

/// The size of the block that starts `offset` bytes into a text. Early blocks are small, since
/// that is where short prompts part ways.
pub(super) fn block_len(offset: u32) -> usize {
    match offset {
        0..4096 => 256,
        4096..65_536 => 1024,
        _ => MAX_BLOCK,
    }
}

/// How far a call to [`Decoder::read`] got.
pub(super) enum Step<'a> {
    /// A block is full, and the string goes on.
    Block(&'a [u8]),
    /// The string ended with this, which is less than a block.
    End(&'a [u8]),
    /// The input ran out.
    Starved,
    /// This is no JSON string.
    Invalid,
}

/// The state of the string being read.
#[derive(Debug)]
pub(super) struct Decoder {
    /// One block, and room for the step that crosses its end.
    buffer: Box<[u8; MAX_BLOCK + 2 * WINDOW]>,
    len: usize,
    /// The size of the block at the front of `buffer` that the caller has already seen.
    handed_out: usize,
    /// Bytes in the string's earlier blocks.
    offset: u32,
    /// An escape that the end of a chunk cut short.
    cut_escape: Vec<u8>,
}

impl Default for Decoder {
    fn default() -> Self {
        Self { buffer: Box::new([0; _]), len: 0, handed_out: 0, offset: 0, cut_escape: Vec::new() }
    }
}

impl Decoder {
    /// Consumes `input`, which is inside a string, up to the end of a block or of the string.
    #[inline(always)]
    pub(super) fn read(&mut self, input: &mut &[u8]) -> Step<'_> {
        if (self.handed_out != 0 || !self.cut_escape.is_empty()) && !self.resume(input) {
            return Step::Invalid;
        }
        let limit = block_len(self.offset);
        let (mut rest, mut len) = (*input, self.len);
        while len < limit {
            // Copying a whole window and keeping part of it beats a call to copy the exact run.
            if let Some(window) = rest.first_chunk::<WINDOW>()
                && let Some(room) = self.buffer.get_mut(len..len + WINDOW)
            {
                room.copy_from_slice(window);
                let Some(plain) = first_special(window) else {
                    len += WINDOW;
                    rest = rest.get(WINDOW..).unwrap_or_default();
                    continue;
                };
                len += plain;
                rest = rest.get(plain..).unwrap_or_default();
                if len >= limit {
                    break;
                }
            }
            match rest {
                [b'"', after @ ..] => {
                    (*input, self.len, self.offset) = (after, 0, 0);
                    return Step::End(self.buffer.get(..len).unwrap_or_default());
                }
                [b'\\', ..] => {
                    while len < limit && rest.first() == Some(&b'\\') {
                        match unescape(rest) {
                            Escape::Char(char, used) => {
                                len += self.write(len, char);
                                rest = rest.get(used..).unwrap_or_default();
                            }
                            Escape::Cut => {
                                self.cut_escape.extend_from_slice(rest);
                                rest = &[];
                            }
                            Escape::Invalid => return Step::Invalid,
                        }
                    }
                }
                [..0x20, ..] => return Step::Invalid,
                [byte, after @ ..] => {
                    if let Some(room) = self.buffer.get_mut(len) {
                        *room = *byte;
                    }
                    (rest, len) = (after, len + 1);
                }
                [] => {
                    (*input, self.len) = (rest, len);
                    return Step::Starved;
                }
            }
        }
        (*input, self.len, self.handed_out) = (rest, len, limit);
        self.offset = self.offset.saturating_add(limit as u32);
        Step::Block(self.buffer.get(..limit).unwrap_or_default())
    }

    /// Drops the block last handed out and completes a cut escape. False if that is invalid.
    #[inline(never)]
    fn resume(&mut self, input: &mut &[u8]) -> bool {
        let done = std::mem::take(&mut self.handed_out);
        if let Some(&overflow) = self.buffer.get(done..).and_then(<[u8]>::first_chunk::<WINDOW>)
            && let Some(front) = self.buffer.first_chunk_mut::<WINDOW>()
        {
            *front = overflow;
            self.len = self.len.saturating_sub(done);
        }
        // It takes two rounds when a lone surrogate was waiting to see the escape after it.
        while !self.cut_escape.is_empty() {
            let held = self.cut_escape.len();
            self.cut_escape.extend(input.iter().take(MAX_ESCAPE));
            match unescape(&self.cut_escape) {
                Escape::Char(char, used) => {
                    self.len += self.write(self.len, char);
                    *input = input.get(used.saturating_sub(held)..).unwrap_or_default();
                    self.cut_escape.truncate(held);
                    self.cut_escape.drain(..used.min(held));
                }
                Escape::Cut => {
                    *input = &[];
                    break;
                }
                Escape::Invalid => return false,
            }
        }
        true
    }

    #[inline(always)]
    fn write(&mut self, at: usize, char: char) -> usize {
        let room = self.buffer.get_mut(at..).and_then(<[u8]>::first_chunk_mut::<4>);
        room.map_or(0, |room| char.encode_utf8(room).len())
    }
}

/// The position of the first quote, backslash or control character.
#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
#[inline(always)]
fn first_special(window: &[u8; WINDOW]) -> Option<usize> {
    use std::arch::wasm32::{u8x16_bitmask, u8x16_eq, u8x16_lt, u8x16_splat, u64x2, v128_or};
    let whole = u128::from_le_bytes(*window);
    let bytes = u64x2(whole as u64, (whole >> 64) as u64);
    let marks = v128_or(u8x16_eq(bytes, u8x16_splat(b'"')), u8x16_eq(bytes, u8x16_splat(b'\\')));
    let found = u8x16_bitmask(v128_or(marks, u8x16_lt(bytes, u8x16_splat(0x20))));
    (found != 0).then(|| found.trailing_zeros() as usize)
}

/// The same in integer arithmetic, since other targets have no SIMD in safe Rust. A borrow can
/// flag a byte wrongly only after one that is rightly flagged.
#[cfg(not(all(target_arch = "wasm32", target_feature = "simd128")))]
#[inline(always)]
fn first_special(window: &[u8; WINDOW]) -> Option<usize> {
    let splat = |byte: u8| u128::from_le_bytes([byte; WINDOW]);
    let below = |bytes: u128, limit: u8| bytes.wrapping_sub(splat(limit)) & !bytes & splat(0x80);
    let bytes = u128::from_le_bytes(*window);
    let found = below(bytes ^ splat(b'"'), 1) | below(bytes ^ splat(b'\\'), 1) | below(bytes, 0x20);
    (found != 0).then(|| found.trailing_zeros() as usize / 8)
}

enum Escape {
    /// What it stands for, and its length.
    Char(char, usize),
    Cut,
    Invalid,
}

/// Decodes the escape that `input` starts with.
#[inline(always)]
fn unescape(input: &[u8]) -> Escape {
    let char = match input.get(1) {
        Some(b'n') => '\n',
        Some(&byte @ (b'"' | b'\\' | b'/')) => char::from(byte),
        Some(b't') => '\t',
        Some(b'r') => '\r',
        Some(b'b') => '\u{8}',
        Some(b'f') => '\u{c}',
        Some(b'u') => return unescape_unicode(input),
        Some(_) => return Escape::Invalid,
        None => return Escape::Cut,
    };
    Escape::Char(char, 2)
}

/// A lone surrogate becomes U+FFFD: clients that cut text send them, and Python engines take them.
#[inline(always)]
fn unescape_unicode(input: &[u8]) -> Escape {
    let Some(([_, _, digits @ ..], after)) = input.split_first_chunk::<6>() else {
        return Escape::Cut;
    };
    let Some(unit) = hex(*digits) else { return Escape::Invalid };
    let char = |code| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER);
    if (0xD800..0xDC00).contains(&unit) {
        match *after {
            [b'\\', b'u', a, b, c, d, ..] => {
                if let Some(low @ 0xDC00..0xE000) = hex([a, b, c, d]) {
                    let code = 0x1_0000 + ((unit - 0xD800) << 10) + (low - 0xDC00);
                    return Escape::Char(char(code), MAX_ESCAPE);
                }
            }
            [] | [b'\\'] | [b'\\', b'u', ..] => return Escape::Cut,
            _ => {}
        }
    }
    Escape::Char(char(unit), 6)
}

/// Free of branches, since text in most scripts is all `\u` escapes when Python writes it.
#[inline(always)]
fn hex(digits: [u8; 4]) -> Option<u32> {
    const ONES: u32 = 0x0101_0101;
    let bytes = u32::from_be_bytes(digits);
    // The top bit of each byte says whether it lies in the range, given that it is ASCII.
    let within = |bytes: u32, low: u32, high: u32| {
        bytes.wrapping_add(ONES * (0x80 - low)) & !bytes.wrapping_add(ONES * (0x7F - high))
    };
    let letters = within(bytes | (ONES * 0x20), 0x61, 0x66) & (ONES * 0x80);
    let valid = (letters | within(bytes, 0x30, 0x39)) & !bytes & (ONES * 0x80) == ONES * 0x80;
    let nibbles = (bytes & (ONES * 0xF)) + (letters >> 7) * 9;
    let pairs = (nibbles | nibbles >> 4) & 0x00FF_00FF;
    valid.then_some((pairs | pairs >> 8) & 0xFFFF)
}
