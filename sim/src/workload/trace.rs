//! Reads the Mooncake and Azure request traces, gzipped or not.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use serde::Deserialize;

use super::{Passage, Request, Speaker, Workload};

const MOONCAKE_BLOCK_TOKENS: u32 = 512;
const AZURE_HEADER: &str = "TIMESTAMP,ContextTokens,GeneratedTokens";
/// Far above any model's context. Prompts are built in memory, so a wild length must be refused.
const MAX_TOKENS: u32 = 10_000_000;

/// Why a trace could not be read.
#[derive(Debug, thiserror::Error)]
pub enum TraceError {
    /// The file could not be opened or decompressed.
    #[error("cannot read the trace {}", .0.display())]
    Io(PathBuf, #[source] io::Error),
    /// One line is wrong.
    #[error("{}:{line}: {problem}", path.display())]
    Line {
        /// The file.
        path: PathBuf,
        /// The line, from 1.
        line: usize,
        /// What is wrong with it.
        problem: String,
    },
    /// There is nothing in it.
    #[error("the trace {} holds no requests", .0.display())]
    Empty(PathBuf),
}

/// The first `limit` requests of a trace, for a fleet of `replicas`. The content tells the format.
pub fn read_trace(path: &Path, limit: usize, replicas: usize) -> Result<Workload, TraceError> {
    let unreadable = |error| TraceError::Io(path.to_owned(), error);
    let mut file = BufReader::new(File::open(path).map_err(unreadable)?);
    let gzipped = file.fill_buf().map_err(unreadable)?.starts_with(&[0x1f, 0x8b]);
    let reader: Box<dyn BufRead> =
        if gzipped { Box::new(BufReader::new(MultiGzDecoder::new(file))) } else { Box::new(file) };

    let mut azure = false;
    let mut requests = Vec::new();
    for (index, line) in reader.lines().enumerate() {
        if requests.len() >= limit {
            break;
        }
        let line = line.map_err(unreadable)?;
        let line = line.trim_start_matches('\u{feff}').trim();
        let request = match line {
            "" => continue,
            AZURE_HEADER => {
                azure = true;
                continue;
            }
            _ if azure => azure_request(line, index),
            _ if line.starts_with('{') => mooncake_request(line, index),
            _ => Err(format!(
                "expected a Mooncake trace (a JSON object a line) or an Azure one (CSV under the \
                 header {AZURE_HEADER})"
            )),
        };
        let wrong = |problem| TraceError::Line { path: path.to_owned(), line: index + 1, problem };
        requests.push(request.map_err(wrong)?);
    }

    requests.sort_by(|a, b| a.at.total_cmp(&b.at));
    let start = requests.first().ok_or_else(|| TraceError::Empty(path.to_owned()))?.at;
    requests.iter_mut().for_each(|request| request.at -= start);
    spread_ties(&mut requests);
    let name = if azure { "azure" } else { "mooncake" };
    Ok(Workload { name: name.to_owned(), requests, speeds: vec![1.0; replicas] })
}

/// Mooncake's clock ticks every 3 s. Taken literally, that would be a series of bursts, so requests
/// that share a timestamp are spaced evenly up to the next one.
fn spread_ties(requests: &mut [Request]) {
    let mut ticks = requests.chunk_by_mut(|a, b| a.at == b.at).peekable();
    let mut gap = 0.0;
    while let Some(tick) = ticks.next() {
        gap = ticks.peek().map_or(gap, |next| next[0].at - tick[0].at);
        let spacing = gap / tick.len() as f64;
        tick.iter_mut().enumerate().for_each(|(nth, request)| request.at += spacing * nth as f64);
    }
}

#[derive(Deserialize)]
struct MooncakeLine {
    timestamp: f64,
    input_length: u32,
    output_length: u32,
    hash_ids: Vec<u64>,
}

fn mooncake_request(line: &str, index: usize) -> Result<Request, String> {
    let line: MooncakeLine = serde_json::from_str(line).map_err(|error| {
        // The parser's own position is always on its line 1.
        let text = error.to_string();
        format!("not a Mooncake request: {}", text.split(" at line ").next().unwrap_or(&text))
    })?;
    request(line.timestamp / 1e3, line.input_length, line.output_length, &line.hash_ids, index)
}

fn azure_request(line: &str, index: usize) -> Result<Request, String> {
    let fields: Vec<_> = line.split(',').map(str::trim).collect();
    let [time, prompt, output] = fields[..] else {
        return Err(format!("expected the 3 fields {AZURE_HEADER}, found {}", fields.len()));
    };
    let at = seconds(time).ok_or_else(|| {
        format!("TIMESTAMP is {time:?}; expected one like 2023-11-16 18:15:46.68")
    })?;
    let count = |name, text: &str| {
        text.parse().map_err(|_| format!("{name} is {text:?}; expected a whole number"))
    };
    request(at, count("ContextTokens", prompt)?, count("GeneratedTokens", output)?, &[], index)
}

fn seconds(time: &str) -> Option<f64> {
    let time = humantime::parse_rfc3339_weak(time.trim_end_matches("+00:00")).ok()?;
    Some(time.duration_since(std::time::UNIX_EPOCH).ok()?.as_secs_f64())
}

/// Tokens that `block_ids` do not cover are shared with no other request.
fn request(
    at: f64,
    prompt_tokens: u32,
    output_tokens: u32,
    block_ids: &[u64],
    index: usize,
) -> Result<Request, String> {
    let longest = prompt_tokens.max(output_tokens);
    if longest > MAX_TOKENS {
        return Err(format!("a length of {longest} tokens is above the limit of {MAX_TOKENS}"));
    }
    let mut left = prompt_tokens.max(1);
    let mut prompt = Vec::new();
    let blocks = block_ids.iter().map(|&id| (id, MOONCAKE_BLOCK_TOKENS));
    for (id, most) in blocks.chain([(u64::MAX - index as u64, u32::MAX)]) {
        if left > 0 {
            prompt.push(Passage { id, tokens: left.min(most), speaker: Speaker::User });
            left = left.saturating_sub(most);
        }
    }
    let output_tokens = output_tokens.max(1);
    Ok(Request { at, prompt: prompt.into(), output_tokens, ..Request::default() })
}
