//! Assembles the prompt from its sections, messages and blocks of text.

use std::mem::take;

use super::chain::Chain;
use super::digest::Digest;
use super::string::block_len;
use crate::request::RequestFacts;

/// What a chat template puts around a message: about 4 tokens.
const MESSAGE_BYTES: u32 = 16;

/// The top-level fields that make up a prompt, in the order that they are chained.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Section {
    CacheSalt,
    ExtraKey,
    Tools,
    Functions,
    System,
    /// Stands for the turns that the engine has stored.
    PreviousResponse,
    Messages,
    Inputs,
}

#[derive(Debug, Default)]
pub(super) struct Prompt {
    sections: [Chain; Section::Inputs as usize + 1],
    section: usize,
    /// The message or input being read. It joins its section when its role is sure to be known.
    part: Chain,
    role: Option<u64>,
    /// Bytes in the full blocks of the text being read.
    text_bytes: u32,
    /// Token ids that do not yet fill a block.
    tokens: Vec<u8>,
    inputs: u32,
}

impl Prompt {
    /// Starts a section. As in the engines' parsers, a repeated key replaces the earlier value.
    pub(super) fn begin(&mut self, section: Section) {
        self.section = section as usize;
        if let Some(chain) = self.sections.get_mut(self.section) {
            *chain = Chain::default();
        }
        if section == Section::Inputs {
            self.inputs = 0;
        }
    }

    #[inline]
    pub(super) fn set_role(&mut self, role: &[u8]) {
        self.role = Some(Digest::of(role).hash);
    }

    /// Adds a full block of text.
    pub(super) fn text_block(&mut self, block: Digest) {
        self.part.total.push(block);
        self.text_bytes = self.text_bytes.saturating_add(block.bytes);
        // Past 1 MiB, a text gets 128 marks each time that its length doubles.
        let spacing = match self.text_bytes {
            ..=0x10_0000 => 1,
            bytes => 1 << (bytes.ilog2() - 7),
        };
        if self.text_bytes & (spacing - 1) == 0 {
            self.part.mark(false);
        }
    }

    /// Ends a text with what is left of it.
    #[inline]
    pub(super) fn end_text(&mut self, rest: &[u8]) {
        if !rest.is_empty() {
            self.part.total.push(Digest::of(rest));
        }
        self.text_bytes = 0;
    }

    #[inline]
    pub(super) fn token(&mut self, id: u32) {
        self.tokens.extend_from_slice(&id.to_le_bytes());
        if self.tokens.len() >= block_len(self.text_bytes) {
            self.text_block(Digest::of(&self.tokens));
            self.tokens.clear();
        }
    }

    /// Adds something other than text to the current message or input.
    pub(super) fn add(&mut self, value: Digest) {
        self.part.total.push(value);
    }

    /// Marks the gap between two content parts, so that two questions about one image share it.
    pub(super) fn between_contents(&mut self) {
        self.part.mark(false);
    }

    /// Ends a message, whose fields other than role and content are `tail`.
    #[inline]
    pub(super) fn end_message(&mut self, mut tail: Digest) {
        tail.bytes = tail.bytes.saturating_add(MESSAGE_BYTES);
        self.add(tail);
        self.end_part();
    }

    /// Ends a plain prompt, if one has begun.
    pub(super) fn end_input(&mut self) {
        let mut tokens = take(&mut self.tokens);
        self.end_text(&tokens);
        tokens.clear();
        self.tokens = tokens;
        if !self.part.is_empty() {
            self.inputs = self.inputs.saturating_add(1);
            self.end_part();
        }
    }

    #[inline]
    pub(super) fn end_part(&mut self) {
        self.part.mark(true);
        self.join_part();
    }

    #[inline]
    fn join_part(&mut self) {
        if let Some(section) = self.sections.get_mut(self.section) {
            section.total.push(Digest::new(self.role.take().unwrap_or_default(), 0));
            section.append(&mut self.part);
        }
    }

    /// Chains the sections and fills in what `facts` says about the prompt.
    pub(super) fn finish(mut self, facts: &mut RequestFacts) {
        if !self.part.is_empty() {
            if self.section == Section::Inputs as usize {
                self.inputs = self.inputs.saturating_add(1);
            } else if self.role.is_none() {
                // Its marks depend on a role that may be yet to come.
                self.part.marks.clear();
            }
            self.join_part();
        }
        let mut whole = Chain::default();
        for (index, section) in self.sections.iter_mut().enumerate() {
            if section.is_empty() {
                continue;
            }
            let is_salt = index <= Section::ExtraKey as usize;
            facts.salted |= is_salt;
            if is_salt || index == Section::PreviousResponse as usize {
                whole.total.push(Digest::new(section.total.hash ^ index as u64, 0));
            } else {
                whole.append(section);
            }
        }
        facts.marks = whole.marks;
        facts.prompt_bytes = whole.total.bytes;
        facts.media = whole.total.media;
        facts.batch = self.inputs > 1;
    }
}
