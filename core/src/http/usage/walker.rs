//! Walks a reply's JSON for the few members that report usage. Unlike the request lexer it checks
//! nothing, so it can leap over text, log-probabilities and embeddings.

use std::mem::take;

use memchr::{memchr2, memchr3};

use super::counts::{Count, Counts, Dialect};
use crate::request::id_hash;
use crate::scan::MAX_ID_BYTES;

/// Longer than any key or count that matters, so one that is cut short matches none.
const WORD_BYTES: usize = 32;

/// An object that may hold usage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Scope {
    #[default]
    Outside,
    Root,
    /// The `response` or `message` that an event wraps.
    Envelope,
    Usage,
    Details,
    Timings,
}

/// What the value being read is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Member {
    #[default]
    Other,
    Object(Scope),
    Count(Count),
    Id,
}

/// The place in one JSON document.
#[derive(Debug, Default)]
struct Cursor {
    /// The open objects that may hold usage, innermost first.
    scopes: [Scope; 4],
    /// How many other objects are open inside those.
    foreign_depth: u32,
    member: Member,
    in_string: bool,
    after_backslash: bool,
    /// The start of the last string or bare value.
    word: [u8; WORD_BYTES],
    word_len: usize,
    /// Whether any of `word` was outside quotes, in which case it is no key.
    bare: bool,
    /// Held back until the document is whole.
    counts: Counts,
}

#[derive(Debug)]
pub(super) struct Walker {
    dialect: Dialect,
    /// The object whose `id` names the response.
    id_scope: Scope,
    cursor: Cursor,
    id: Vec<u8>,
    response_id: Option<u64>,
    counts: Counts,
}

impl Walker {
    pub(super) fn new(dialect: Dialect) -> Self {
        Self {
            dialect,
            id_scope: Scope::Root,
            cursor: Cursor::default(),
            id: Vec::new(),
            response_id: None,
            counts: Counts::default(),
        }
    }

    pub(super) fn counts(&self) -> &Counts {
        &self.counts
    }

    pub(super) fn response_id(&self) -> Option<u64> {
        self.response_id
    }

    pub(super) fn wants_id(&self) -> bool {
        self.dialect == Dialect::Responses && self.response_id.is_none()
    }

    pub(super) fn expect_events(&mut self) {
        self.id_scope = Scope::Envelope;
    }

    /// Forgets an unfinished document, so that a broken event does not spoil the next.
    pub(super) fn end_event(&mut self) {
        self.cursor = Cursor::default();
    }

    pub(super) fn feed(&mut self, mut input: &[u8]) {
        while !input.is_empty() {
            if self.cursor.in_string {
                input = self.string(input);
                continue;
            }
            if self.cursor.foreign_depth > 0 {
                let next = memchr3(b'"', b'{', b'}', input);
                input = next.and_then(|next| input.get(next..)).unwrap_or_default();
            }
            if let Some((&byte, rest)) = input.split_first() {
                self.punctuation(byte);
                input = rest;
            }
        }
    }

    /// Reads up to a quote or a backslash, and returns what follows.
    fn string<'a>(&mut self, input: &'a [u8]) -> &'a [u8] {
        let escaped = usize::from(take(&mut self.cursor.after_backslash));
        let stop = input.get(escaped..).and_then(|rest| memchr2(b'"', b'\\', rest));
        let (text, rest) =
            stop.and_then(|stop| input.split_at_checked(escaped + stop)).unwrap_or((input, &[]));
        self.keep(text);
        match rest.first() {
            Some(b'"') => {
                self.cursor.in_string = false;
                if self.cursor.member == Member::Id && (1..=MAX_ID_BYTES).contains(&self.id.len()) {
                    self.response_id = Some(id_hash(&take(&mut self.id)));
                }
            }
            Some(_) => {
                self.cursor.after_backslash = true;
                // Keeps an escaped key from matching. An id needs no escape but `\/`.
                self.cursor.extend_word(b"\\");
            }
            None => {}
        }
        rest.get(1..).unwrap_or_default()
    }

    fn keep(&mut self, text: &[u8]) {
        if self.cursor.member == Member::Id {
            let room = (MAX_ID_BYTES + 1).saturating_sub(self.id.len());
            self.id.extend(text.iter().take(room));
        } else if self.cursor.foreign_depth == 0 {
            self.cursor.extend_word(text);
        }
    }

    fn punctuation(&mut self, byte: u8) {
        let cursor = &mut self.cursor;
        match byte {
            b'"' => {
                (cursor.in_string, cursor.word_len, cursor.bare) = (true, 0, false);
                self.id.clear();
            }
            b':' => {
                self.cursor.member = self.member();
                self.cursor.word_len = 0;
            }
            b'{' => cursor.open(),
            b'}' if cursor.foreign_depth > 0 => cursor.foreign_depth -= 1,
            b'}' => {
                cursor.end_member();
                let [closed, a, b, c] = cursor.scopes;
                cursor.scopes = [a, b, c, Scope::Outside];
                if closed == Scope::Root {
                    self.counts.update(take(&mut cursor.counts), self.dialect);
                }
            }
            b',' => cursor.end_member(),
            b'[' => cursor.member = Member::Other,
            b' ' | b'\t' | b'\r' | b'\n' => {}
            _ => {
                cursor.bare = true;
                cursor.extend_word(&[byte]);
            }
        }
    }

    /// The meaning of the key just read.
    fn member(&self) -> Member {
        let [scope, ..] = self.cursor.scopes;
        let count = match (scope, self.cursor.word()) {
            _ if self.cursor.bare => return Member::Other,
            (_, b"id") if scope == self.id_scope && self.wants_id() => return Member::Id,
            (Scope::Root, b"response") if self.dialect == Dialect::Responses => {
                return Member::Object(Scope::Envelope);
            }
            (Scope::Root, b"message") if self.dialect == Dialect::Messages => {
                return Member::Object(Scope::Envelope);
            }
            (Scope::Root | Scope::Envelope, b"usage") => return Member::Object(Scope::Usage),
            (Scope::Root, b"timings") => return Member::Object(Scope::Timings),
            (Scope::Usage, b"prompt_tokens_details" | b"input_tokens_details") => {
                return Member::Object(Scope::Details);
            }
            (Scope::Usage, b"prompt_tokens") => Count::Prompt,
            (Scope::Usage, b"completion_tokens") => Count::Completion,
            (Scope::Usage, b"input_tokens") => Count::Input,
            (Scope::Usage, b"output_tokens") => Count::Output,
            (Scope::Usage, b"cache_read_input_tokens") => Count::CacheRead,
            (Scope::Usage, b"cache_creation_input_tokens") => Count::CacheCreation,
            (Scope::Details, b"cached_tokens") => Count::Cached,
            (Scope::Timings, b"cache_n") => Count::Reused,
            (Scope::Timings, b"prompt_n") => Count::Evaluated,
            (Scope::Timings, b"predicted_n") => Count::Predicted,
            (Scope::Root, b"kv_cache_reused_blocks" | b"kv_cache_reused_block") => {
                Count::ReusedBlocks
            }
            _ => return Member::Other,
        };
        Member::Count(count)
    }
}

impl Cursor {
    fn word(&self) -> &[u8] {
        self.word.get(..self.word_len).unwrap_or_default()
    }

    fn extend_word(&mut self, text: &[u8]) {
        for (room, byte) in self.word.iter_mut().skip(self.word_len).zip(text) {
            *room = *byte;
            self.word_len += 1;
        }
    }

    fn open(&mut self) {
        let [a, b, c, _] = self.scopes;
        match (a, take(&mut self.member)) {
            (Scope::Outside, _) => self.scopes = [Scope::Root, a, b, c],
            (_, Member::Object(scope)) => self.scopes = [scope, a, b, c],
            _ => self.foreign_depth = self.foreign_depth.saturating_add(1),
        }
    }

    /// A count may be quoted, as Triton's are.
    fn end_member(&mut self) {
        if let Member::Count(count) = take(&mut self.member) {
            let digits = str::from_utf8(self.word()).ok().filter(|word| word.len() < WORD_BYTES);
            self.counts.set(count, digits.and_then(|digits| digits.parse().ok()));
        }
        self.word_len = 0;
    }
}
