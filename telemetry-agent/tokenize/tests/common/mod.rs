//! A synthetic model: a tokenizer with one token for each of a few words.

use serde_json::{Value, json};
use warmroute_tokenize::{Chat, ChatError};

/// Its file also asks for truncation and a start token, neither of which a chat may get.
pub(crate) fn tokenizer_json() -> String {
    json!({
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
            "pair": [],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {"type": "WordLevel", "unk_token": "?", "vocab": {"?": 0, "<s>": 1, "user": 2, "hi": 3}},
    })
    .to_string()
}

pub(crate) fn chat(request: Value) -> Result<Chat, ChatError> {
    Chat::from_request(request.as_object().unwrap())
}

pub(crate) fn hi() -> Chat {
    chat(json!({"messages": [{"role": "user", "content": "hi"}]})).unwrap()
}
