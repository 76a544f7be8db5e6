//! The counts that the APIs and engines report, and how they add up to a [`Usage`].

use crate::request::{Api, Usage};

/// A way of reporting usage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dialect {
    /// Chat, completions and embeddings, with llama.cpp's `timings`.
    Completions,
    Responses,
    Messages,
    Triton,
    Unknown,
}

impl Dialect {
    pub(super) fn of(api: Option<Api>) -> Self {
        match api {
            Some(Api::Chat | Api::Completions | Api::Embeddings) => Self::Completions,
            Some(Api::Responses) => Self::Responses,
            Some(Api::Messages) => Self::Messages,
            Some(Api::Generate) => Self::Triton,
            None => Self::Unknown,
        }
    }

    /// Whether `event` is a report. Each of these counts implies the dialect's hint.
    pub(super) fn is_report(self, event: &Counts) -> bool {
        let needs: &[Count] = match self {
            Self::Completions => &[Count::Prompt, Count::Evaluated],
            Self::Responses | Self::Messages => &[Count::Input, Count::Output],
            Self::Triton => &[Count::ReusedBlocks],
            Self::Unknown => &[Count::Prompt, Count::Input, Count::Output],
        };
        needs.iter().any(|&count| event.get(count).is_some())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Count {
    Prompt,
    Completion,
    Input,
    Output,
    /// Cached tokens that the prompt or input count includes.
    Cached,
    /// Anthropic's cached tokens, which its input count leaves out.
    CacheRead,
    CacheCreation,
    /// llama.cpp's `cache_n`, `prompt_n` and `predicted_n`.
    Reused,
    Evaluated,
    Predicted,
    ReusedBlocks,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts([Option<u32>; Count::ReusedBlocks as usize + 1]);

impl Counts {
    fn get(&self, count: Count) -> Option<u32> {
        self.0.get(count as usize).copied().flatten()
    }

    pub(super) fn set(&mut self, count: Count, value: Option<u32>) {
        if let Some(slot) = self.0.get_mut(count as usize) {
            *slot = value;
        }
    }

    /// Takes in the counts of a later event.
    pub(super) fn update(&mut self, mut event: Self) {
        // No prompt is empty: zeros stand in for counts that another event gives.
        if event.whole_input() == Some(0) {
            for count in [Count::Input, Count::Cached, Count::CacheRead, Count::CacheCreation] {
                event.set(count, None);
            }
        }
        for (known, new) in self.0.iter_mut().zip(event.0) {
            *known = new.or(*known);
        }
    }

    fn whole_input(&self) -> Option<u32> {
        let extra = |count| self.get(count).unwrap_or(0);
        let input = self.get(Count::Input)?;
        input.checked_add(extra(Count::CacheRead))?.checked_add(extra(Count::CacheCreation))
    }

    pub(super) fn usage(&self, dialect: Dialect) -> Usage {
        if dialect == Dialect::Triton {
            return Usage { cached_blocks: self.get(Count::ReusedBlocks), ..Usage::default() };
        }
        let (reused, evaluated) = (self.get(Count::Reused), self.get(Count::Evaluated));
        let prompt = (self.get(Count::Prompt).or(self.whole_input()))
            .or_else(|| reused?.checked_add(evaluated?));
        let cached = (self.get(Count::Cached).or(self.get(Count::CacheRead)).or(reused))
            .or_else(|| prompt?.checked_sub(evaluated?));
        let output = self.get(Count::Completion).or(self.get(Count::Output));
        Usage {
            prompt_tokens: prompt,
            // A figure that cannot be right would spoil every rate that it is summed into.
            cached_tokens: cached.filter(|&cached| prompt.is_some_and(|prompt| cached <= prompt)),
            cached_blocks: None,
            output_tokens: output.or(self.get(Count::Predicted)),
        }
    }
}
