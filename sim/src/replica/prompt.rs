//! The toy chat template and tokenizer: every 4 bytes of the rendered prompt are one token.

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

pub(super) const TOKEN_BYTES: usize = 4;
/// What an image, a clip or a file costs, whatever its size.
const MEDIA_TOKENS: usize = 256;

/// The token ids of a request body of any API. A chat renders as `<|role|>content\n` for each
/// message and then `<|assistant|>`.
pub fn tokenize(request: &Value) -> Vec<u32> {
    token_ids(&render(request))
}

pub(super) fn token_ids(prompt: &[u8]) -> Vec<u32> {
    let id = |bytes: &[u8]| bytes.iter().rev().fold(0, |id, byte| id << 8 | u32::from(*byte));
    prompt.chunks(TOKEN_BYTES).map(id).collect()
}

pub(super) fn render(request: &Value) -> Vec<u8> {
    let mut out = Vec::new();
    let is_turns = |input: &&Value| input[0].is_object();
    let turns = request.get("messages").or(request.get("input").filter(is_turns));
    if let Some(tools) = request.get("tools").filter(|tools| !tools.is_null()) {
        turn(&mut out, "tools", &Value::String(tools.to_string()));
    }
    for system in ["system", "instructions"].iter().filter_map(|key| request.get(key)) {
        turn(&mut out, "system", system);
    }
    let Some(turns) = turns.and_then(Value::as_array) else {
        let keys = ["prompt", "input", "text_input", "content"];
        if let Some(text) = keys.iter().find_map(|key| request.get(key)) {
            content(&mut out, text);
        }
        return out;
    };
    for message in turns {
        turn(&mut out, message["role"].as_str().unwrap_or("tool"), &message["content"]);
        if let Some(calls) = message.get("tool_calls") {
            out.extend(calls.to_string().as_bytes());
        }
    }
    if request["add_generation_prompt"] != false {
        out.extend(b"<|assistant|>");
    }
    out
}

fn turn(out: &mut Vec<u8>, role: &str, body: &Value) {
    out.extend(format!("<|{role}|>").as_bytes());
    content(out, body);
    out.push(b'\n');
}

fn content(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::String(text) => out.extend_from_slice(text.as_bytes()),
        Value::Number(id) => out.extend((id.as_u64().unwrap_or(0) as u32).to_le_bytes()),
        Value::Array(parts) => parts.iter().for_each(|part| content(out, part)),
        Value::Object(part) => match part.get("text").or(part.get("content")) {
            Some(text) => content(out, text),
            None => {
                let digest = xxh3_64(value.to_string().as_bytes()).to_le_bytes();
                out.extend(digest.iter().cycle().take(MEDIA_TOKENS * TOKEN_BYTES));
            }
        },
        Value::Null | Value::Bool(_) => {}
    }
}
