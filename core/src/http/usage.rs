//! Reads token usage from a reply as it passes, whether JSON or server-sent events, in chunks of
//! any size. It holds none of the reply, and only members in the places where engines put usage
//! count, so generated text and tool arguments cannot pass for it.
//!
//! An event must be on one `data:` line, as every engine writes it.

mod counts;
mod walker;

use memchr::memmem::Finder;
use memchr::{memchr2, memrchr2};

use crate::request::{Api, Usage};
use counts::Dialect;
use walker::Walker;

const DATA: &[u8] = b"data:";

/// Where in the reply the next byte falls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Position {
    /// Before anything that tells JSON from events.
    Start,
    Json,
    /// After this many bytes of a line, all of which fit `data:`.
    LineStart(usize),
    Data,
    /// In a comment, or a field other than `data`.
    OtherLine,
}

/// Reads one reply.
#[derive(Debug)]
pub struct UsageReader {
    position: Position,
    dialect: Dialect,
    hint: Finder<'static>,
    walker: Walker,
}

impl UsageReader {
    /// A reader for a reply from `api`. With none, it looks for a top-level `usage`.
    pub fn new(api: Option<Api>) -> Self {
        let dialect = Dialect::of(api);
        let hint = Finder::new(dialect.hint());
        Self { position: Position::Start, dialect, hint, walker: Walker::new(dialect) }
    }

    /// Takes the next bytes of the reply. Whole events without usage cost one search.
    pub fn feed(&mut self, mut chunk: &[u8]) {
        while let Some((&first, rest)) = chunk.split_first() {
            match self.position {
                Position::Start => match first {
                    // White space, or a byte order mark.
                    b' ' | b'\t' | b'\r' | b'\n' | 0xEF | 0xBB | 0xBF => chunk = rest,
                    b'{' | b'[' => self.position = Position::Json,
                    _ => {
                        self.walker.expect_events();
                        self.position = Position::LineStart(0);
                    }
                },
                Position::Json => return self.walker.feed(chunk),
                Position::LineStart(0) if !self.walker.wants_id() => {
                    chunk = self.read_line(self.skip_plain_lines(chunk));
                }
                _ => chunk = self.read_line(chunk),
            }
        }
    }

    /// The counts reported so far. The last report of each wins, and one never made is unknown.
    pub fn usage(&self) -> Usage {
        self.walker.counts().usage(self.dialect)
    }

    /// The [`id_hash`](crate::request::id_hash) of the response's id, in the Responses API.
    pub fn response_id(&self) -> Option<u64> {
        self.walker.response_id()
    }

    /// Skips to the first line that may hold usage, or else to the unfinished last one.
    fn skip_plain_lines<'a>(&self, lines: &'a [u8]) -> &'a [u8] {
        let mut from = 0;
        let stop = loop {
            let Some(found) = lines.get(from..).and_then(|rest| self.hint.find(rest)) else {
                break lines.len();
            };
            from += found + self.hint.needle().len();
            if self.dialect.confirms_hint(lines.get(from..).unwrap_or_default()) {
                break from;
            }
        };
        let line_end = lines.get(..stop).and_then(|before| memrchr2(b'\n', b'\r', before));
        lines.get(line_end.map_or(0, |end| end + 1)..).unwrap_or_default()
    }

    /// Reads to the end of the current line, and returns what follows it.
    fn read_line<'a>(&mut self, chunk: &'a [u8]) -> &'a [u8] {
        let end = memchr2(b'\n', b'\r', chunk);
        let mut line = end.and_then(|end| chunk.get(..end)).unwrap_or(chunk);
        while let Position::LineStart(seen) = self.position
            && let Some((byte, rest)) = line.split_first()
        {
            line = rest;
            self.position = match DATA.get(seen..) {
                Some([last]) if last == byte => Position::Data,
                Some([next, ..]) if next == byte => Position::LineStart(seen + 1),
                _ => Position::OtherLine,
            };
        }
        if self.position == Position::Data {
            self.walker.feed(line);
        }
        let Some(end) = end else { return &[] };
        self.walker.end_event();
        self.position = Position::LineStart(0);
        chunk.get(end + 1..).unwrap_or_default()
    }
}
