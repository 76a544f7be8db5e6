//! Turns the approximate index's match into real tokens.
//!
//! The index measures a prompt in bytes of the request, and tokens are not spread evenly over
//! those: a template may add hundreds at the start. So the chat is cut where the match ends and
//! tokenized again, and the ids that the two have in common are the ones that match.

use serde_json::{Map, Value, json};
use warmroute_core::request::RequestFacts;

/// Put at the cut, so that what follows it cannot agree by chance.
const DIVERGENCE: char = '\u{1f}';

/// Where in a chat a match ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Cut {
    message: usize,
    bytes: usize,
}

impl Cut {
    /// For a match of this share of the prompt. `None` if it does not end within a message.
    pub(super) fn find(facts: &RequestFacts, messages: usize, share: f64) -> Option<Self> {
        let target = (f64::from(facts.prompt_bytes) * share).round() as u32;
        let end =
            facts.marks.iter().map(|mark| mark.offset).min_by_key(|at| at.abs_diff(target))?;
        let boundaries = facts.marks.iter().filter(|mark| mark.boundary).map(|mark| mark.offset);
        let (before, after): (Vec<_>, Vec<_>) = boundaries.partition(|offset| *offset <= end);
        // The scanner thins out the marks of a very long chat, and they no longer count messages.
        if after.is_empty() || before.len() + after.len() < messages {
            return None;
        }
        let bytes = (end - before.last().unwrap_or(&0)) as usize;
        Some(Self { message: messages.checked_sub(after.len())?, bytes })
    }

    /// The chat up to the cut.
    pub(super) fn apply(self, mut body: Map<String, Value>) -> Map<String, Value> {
        let Some(Value::Array(messages)) = body.get_mut("messages") else { return body };
        messages.truncate(self.message + 1);
        let Some(Value::Object(last)) = messages.last_mut() else { return body };
        let mut left = self.bytes;
        match last.entry("content").or_insert(Value::Null) {
            Value::Array(parts) => {
                let at = parts.iter_mut().position(|part| match part {
                    Value::Object(part) => part.get_mut("text").is_some_and(|t| cut(t, &mut left)),
                    text => cut(text, &mut left),
                });
                parts.truncate(at.map_or(usize::MAX, |at| at + 1));
            }
            content => {
                let mut length = left.min(content.as_str().map_or(0, str::len));
                cut(content, &mut length);
            }
        }
        // Some engines would continue a final assistant message instead of closing it.
        if last.get("role").is_some_and(|role| role == "assistant") {
            messages.push(json!({"role": "user", "content": "."}));
        }
        body
    }
}

/// Cuts `text` if it has `left` bytes, and otherwise takes its length from them.
fn cut(text: &mut Value, left: &mut usize) -> bool {
    let whole = text.as_str().unwrap_or_default();
    if whole.len() < *left {
        *left -= whole.len();
        return false;
    }
    *text = format!("{}{DIVERGENCE}", &whole[..whole.floor_char_boundary(*left)]).into();
    true
}

pub(super) fn common_prefix(a: &[u32], b: &[u32]) -> u32 {
    a.iter().zip(b).take_while(|(a, b)| a == b).count() as u32
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::serve::probe::request::Question;

    /// The messages of `probed`, cut after the last mark that it shares with `cached`.
    fn cut_against(cached: Value, probed: Value) -> Option<Value> {
        let parse = |messages| {
            let body = json!({"model": "m", "tools": [{"name": "t"}], "messages": messages});
            Question::parse(body.to_string().as_bytes()).unwrap()
        };
        let (cached, probed) = (parse(cached), parse(probed));
        let shared = probed.facts.marks.iter().rfind(|mark| cached.facts.marks.contains(mark))?;
        let share = f64::from(shared.offset) / f64::from(probed.facts.prompt_bytes);
        let cut = Cut::find(&probed.facts, probed.body["messages"].as_array()?.len(), share)?;
        cut.apply(probed.body).remove("messages")
    }

    fn message(role: &str, content: impl Into<Value>) -> Value {
        json!({"role": role, "content": content.into()})
    }

    #[test]
    fn a_new_question_is_cut_at_its_start() {
        let chat = |question| json!([message("system", "Be brief."), message("user", question)]);
        assert_eq!(cut_against(chat("One?"), chat("Two?")), Some(chat("\u{1f}")));
        assert_eq!(cut_against(chat("One?"), chat("One?")), None);
    }

    #[test]
    fn a_next_turn_is_cut_at_the_reply() {
        let question = message("user", "One?");
        let next = json!([question, message("assistant", Value::Null), message("user", "Two?")]);
        let expected = json!([question, message("assistant", "\u{1f}"), message("user", ".")]);
        assert_eq!(cut_against(json!([question]), next), Some(expected));
    }

    #[test]
    fn a_long_text_is_cut_inside_on_a_character() {
        let chat = |end| json!([message("user", "€".repeat(100) + end)]);
        let expected = json!([message("user", "€".repeat(85) + "\u{1f}")]);
        assert_eq!(cut_against(chat("a"), chat("b")), Some(expected));
    }

    #[test]
    fn a_list_of_parts_is_cut_after_those_that_match() {
        let chat = |texts: &[&str]| {
            let parts = texts.iter().map(|text| json!({"type": "text", "text": text}));
            json!([message("user", parts.collect::<Value>())])
        };
        let cut = cut_against(chat(&["same", "also", "a"]), chat(&["same", "also", "b"]));
        assert_eq!(cut, Some(chat(&["same", "also\u{1f}"])));
    }
}
