//! Finds `model` and `stream` in a multipart form. Other parts are only searched for their end.

use std::mem::take;
use std::ops::Range;

use memchr::memmem::Finder;
use memchr::{memchr, memrchr};

use super::{MAX_MODEL_BYTES, model_name};
use crate::request::RequestFacts;

/// The standard allows 70, but parsers take more.
const MAX_BOUNDARY_BYTES: usize = 256;
/// The most that is kept of a header line or a value.
const MAX_KEPT_BYTES: usize = 4 * MAX_MODEL_BYTES;
/// What Pydantic reads as true, in any case.
const TRUE: [&[u8]; 6] = [b"true", b"1", b"yes", b"on", b"t", b"y"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// In a part's content or before the first, after this many bytes that fit the delimiter.
    Content(usize),
    AfterDelimiter,
    /// After a delimiter and the first of the two dashes that would end the form.
    AfterDash,
    /// In what is left of the delimiter's line.
    Padding,
    Headers,
    Ended,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Field {
    #[default]
    Other,
    Model,
    Stream,
}

#[derive(Debug)]
pub(super) struct Form {
    /// A line break, two dashes and the boundary.
    delimiter: Finder<'static>,
    state: State,
    /// Bytes read so far.
    offset: usize,
    field: Field,
    /// Where the part's content starts, and where it ends if the last delimiter proves real.
    content: Range<usize>,
    /// The start of a header line, or of a field's value and what follows it.
    kept: Vec<u8>,
    facts: RequestFacts,
    model_span: Option<Range<usize>>,
}

impl Form {
    pub(super) fn new(content_type: &[u8]) -> Option<Self> {
        let media_type = content_type.split(|byte| *byte == b';').next()?.trim_ascii();
        let boundary = parameter(content_type, b"boundary")?;
        let usable = media_type.eq_ignore_ascii_case(b"multipart/form-data")
            && (1..=MAX_BOUNDARY_BYTES).contains(&boundary.len())
            && !boundary.contains(&b'\r');
        usable.then(|| Self {
            delimiter: Finder::new(&[b"\r\n--", boundary].concat()).into_owned(),
            // The first delimiter needs no line break before it.
            state: State::Content(2),
            offset: 0,
            field: Field::Other,
            content: 0..0,
            kept: Vec::new(),
            facts: RequestFacts::default(),
            model_span: None,
        })
    }

    pub(super) fn model(&self) -> Option<&str> {
        self.facts.model.as_deref()
    }

    pub(super) fn model_span(&self) -> Option<Range<usize>> {
        self.model_span.clone()
    }

    pub(super) fn finish(self) -> RequestFacts {
        self.facts
    }

    pub(super) fn feed(&mut self, mut input: &[u8]) {
        while let Some(&first) = input.first() {
            self.state = match (self.state, first) {
                (State::Content(matched), _) => self.read_content(&mut input, matched),
                (State::AfterDelimiter, b'-') => {
                    self.consume(&mut input, 1);
                    State::AfterDash
                }
                (State::AfterDelimiter, b'\r' | b' ' | b'\t') => self.end_part(State::Padding),
                (State::AfterDash, b'-') => self.end_part(State::Ended),
                // The content merely held something that starts as the delimiter does.
                (State::AfterDelimiter | State::AfterDash, _) => State::Content(0),
                (State::Padding | State::Headers, _) => self.read_line(&mut input),
                (State::Ended, _) => return,
            };
        }
    }

    /// Moves past `count` bytes, keeping what there is room for.
    fn consume(&mut self, input: &mut &[u8], count: usize) {
        let (used, rest) = input.split_at_checked(count).unwrap_or((input, &[]));
        let room = MAX_KEPT_BYTES.saturating_sub(self.kept.len());
        self.kept.extend_from_slice(used.get(..room).unwrap_or(used));
        self.offset = self.offset.saturating_add(used.len());
        *input = rest;
    }

    fn read_content(&mut self, input: &mut &[u8], matched: usize) -> State {
        let delimiter = self.delimiter.needle();
        let len = delimiter.len();
        let missing = delimiter.get(matched..).unwrap_or_default();
        let end = if input.starts_with(missing) {
            Some(missing.len())
        } else {
            self.delimiter.find(input).map(|start| start + len)
        };
        if let Some(end) = end {
            self.consume(input, end);
            self.content.end = self.offset.saturating_sub(len);
            return State::AfterDelimiter;
        }
        let matched = if missing.starts_with(input) {
            matched + input.len()
        } else {
            // Only a delimiter's first byte is a carriage return, so only the last can start one.
            let tail = input.get(input.len().saturating_sub(len)..).unwrap_or_default();
            let last = memrchr(b'\r', tail).and_then(|start| tail.get(start..));
            last.filter(|last| delimiter.starts_with(last)).map_or(0, <[u8]>::len)
        };
        self.consume(input, input.len());
        State::Content(matched)
    }

    /// As in the engines, a repeated field replaces the earlier value.
    fn end_part(&mut self, next: State) -> State {
        self.kept.truncate(self.content.len());
        match take(&mut self.field) {
            Field::Model => {
                self.facts.model = Some(model_name(&self.kept));
                self.model_span = Some(self.content.clone());
            }
            Field::Stream => {
                self.facts.stream = TRUE.iter().any(|word| word.eq_ignore_ascii_case(&self.kept));
            }
            Field::Other => {}
        }
        self.kept.clear();
        next
    }

    fn read_line(&mut self, input: &mut &[u8]) -> State {
        let end = memchr(b'\n', input);
        self.consume(input, end.map_or(input.len(), |end| end + 1));
        if end.is_none() {
            return self.state;
        }
        let line = self.kept.trim_ascii();
        let next = if self.state == State::Headers && line.is_empty() {
            self.content.start = self.offset;
            State::Content(0)
        } else {
            self.field = field_named_by(line).unwrap_or(self.field);
            State::Headers
        };
        self.kept.clear();
        next
    }
}

/// The field that a header names, if it is the part's `content-disposition`.
fn field_named_by(header: &[u8]) -> Option<Field> {
    let (name, value) = header.split_at_checked(memchr(b':', header)?)?;
    name.eq_ignore_ascii_case(b"content-disposition").then(|| {
        match (parameter(value, b"name"), parameter(value, b"filename")) {
            (Some(b"model"), None) => Field::Model,
            (Some(b"stream"), None) => Field::Stream,
            _ => Field::Other,
        }
    })
}

/// The value, without quotes, of one of the parameters that follow a header's first semicolon.
fn parameter<'a>(header: &'a [u8], wanted: &[u8]) -> Option<&'a [u8]> {
    let mut rest = header;
    while !rest.is_empty() {
        let (parameter, after) = rest.split_at_checked(unquoted_semicolon(rest))?;
        rest = after.get(1..).unwrap_or_default();
        let mut halves = parameter.splitn(2, |byte| *byte == b'=').map(<[u8]>::trim_ascii);
        if let (Some(name), Some(value)) = (halves.next(), halves.next())
            && name.eq_ignore_ascii_case(wanted)
        {
            let ([b'"', value @ .., b'"'] | value) = value;
            return Some(value);
        }
    }
    None
}

/// The position of the first semicolon outside quotes, or else the length of `text`.
fn unquoted_semicolon(text: &[u8]) -> usize {
    let (mut quoted, mut escaped) = (false, false);
    for (at, byte) in text.iter().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = quoted,
            b'"' => quoted = !quoted,
            b';' if !quoted => return at,
            _ => {}
        }
    }
    text.len()
}
