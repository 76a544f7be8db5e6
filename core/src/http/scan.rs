//! The incremental request scanner: a body goes in, in chunks of any size, and the marks of its
//! prompt come out. It builds no JSON tree and keeps no prompt text.
//!
//! Marks follow what an engine would see, not how the client wrote it. Key order, white space,
//! the spelling of escapes, null members and `cache_control` make no difference, and a string
//! content equals one text part. Parts are hashed as they arrive and chained last, in the order
//! salt, tools, system text, messages. The model is left for the router to mix in.

mod chain;
mod digest;
mod lexer;
mod number;
mod path;
mod prompt;
mod reader;
mod slot;
mod string;

pub use path::classify;

use crate::request::{Api, RequestFacts};
use lexer::Lexer;
use reader::Reader;

/// The longest response id that can be followed to its replica.
pub(crate) const MAX_ID_BYTES: usize = 1024;

/// Scans one request body. Time is linear in the body and memory is bounded: a body that nests
/// deeper than 128 levels counts as malformed, a model's name is cut at 256 bytes, and marks thin
/// out so that there are at most 4,096.
#[derive(Debug)]
pub struct Scanner {
    lexer: Lexer,
    reader: Reader,
}

impl Scanner {
    /// A scanner for a request to `api`. With none, it looks only for `model` and `stream`.
    pub fn new(api: Option<Api>) -> Self {
        Self { lexer: Lexer::default(), reader: Reader::new(api) }
    }

    /// Takes the next bytes of the body.
    pub fn feed(&mut self, chunk: &[u8]) {
        self.lexer.feed(chunk, &mut self.reader);
    }

    /// The body's `model`, once all of it has arrived.
    pub fn model(&self) -> Option<&str> {
        self.reader.model()
    }

    /// What the body has shown so far. An unfinished body gives the marks up to here; a malformed
    /// one gives only the `model` and `stream` that came before the fault.
    pub fn finish(self) -> RequestFacts {
        let facts = self.reader.finish();
        if self.lexer.failed() {
            return RequestFacts { model: facts.model, stream: facts.stream, ..Default::default() };
        }
        facts
    }
}
