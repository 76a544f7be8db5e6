//! Mooncake's traces: a JSON object a line, whose block ids tell which prompts share a prefix.

use serde::Deserialize;

use super::{Fault, Lines, Row, json_problem, own_passage, tokens};
use crate::workload::{Passage, Request, Speaker};

const BLOCK_TOKENS: u32 = 512;

#[derive(Deserialize)]
struct Line {
    timestamp: f64,
    input_length: f64,
    output_length: f64,
    hash_ids: Vec<u64>,
}

pub(super) fn read(lines: Lines, limit: usize) -> Result<Vec<Row>, Fault> {
    lines.parse_each(limit, |text, line| Ok(Some(Row { line, request: request(text, line)? })))
}

fn request(text: &str, number: usize) -> Result<Request, String> {
    let line: Line = serde_json::from_str(text)
        .map_err(|error| format!("not a Mooncake request: {}", json_problem(&error)))?;
    let mut left = tokens("input_length", line.input_length)?;
    let mut prompt = Vec::new();
    for &id in line.hash_ids.iter().take(left.div_ceil(BLOCK_TOKENS) as usize) {
        prompt.push(Passage { id, tokens: left.min(BLOCK_TOKENS), speaker: Speaker::User });
        left = left.saturating_sub(BLOCK_TOKENS);
    }
    prompt.extend((left > 0).then(|| own_passage(number, left)));
    Ok(Request {
        at: line.timestamp / 1e3,
        prompt: prompt.into(),
        output_tokens: tokens("output_length", line.output_length)?,
        ..Request::default()
    })
}
