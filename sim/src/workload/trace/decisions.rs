//! warmroute's decision logs.
//!
//! A log holds no text and no hashes, only how many of a prompt's tokens a replica had. So each
//! prompt is made to repeat that many tokens of the earlier request there that best explains them.

use std::collections::BTreeMap;

use hashbrown::HashMap;
use serde::Deserialize;
use warmroute_core::decision::DecisionRecord;

use super::{Fault, Lines, Row, json_problem, own_passage, tokens};
use crate::workload::{Passage, Request};

const FORMAT: u32 = 1;

/// What one record says of its request.
struct Logged {
    line: usize,
    at: f64,
    prompt_tokens: u32,
    output_tokens: Option<u32>,
    /// The replica that it went to.
    replica: String,
    reuse: Vec<Reuse>,
}

/// How much of a prompt a replica had, or was expected to have.
struct Reuse {
    replica: String,
    tokens: u32,
}

pub(super) fn read(lines: Lines, limit: usize) -> Result<Vec<Row>, Fault> {
    let mut model = None;
    let mut logged = lines.parse_each(limit, |text, line| {
        let Some(record) = parse(text)?.filter(is_demand) else { return Ok(None) };
        let (first, this) =
            (model.get_or_insert(record.decision.model.clone()), &record.decision.model);
        if first != this {
            return Err(format!(
                "it is for the model {this:?}, and earlier lines are for {first:?}; a fleet serves \
                 one model, so keep only that model's lines"
            ));
        }
        Logged::of(record, line).map(Some)
    })?;
    // A record is written when its reply ends.
    logged.sort_by(|a, b| a.at.total_cmp(&b.at));

    let known: Vec<_> = logged.iter().filter_map(|it| it.output_tokens).map(u64::from).collect();
    let Some(mean_output) = known.iter().sum::<u64>().checked_div(known.len() as u64) else {
        let problem = "no record gives its reply's length; clients that stream must ask for it \
                       with stream_options.include_usage";
        return logged.first().map_or(Ok(Vec::new()), |it| Err(Fault::at(it.line)(problem.into())));
    };
    Ok(rebuild(logged, mean_output as u32))
}

/// `None` for a line that a crash or a full disk cut short.
fn parse(text: &str) -> Result<Option<DecisionRecord>, String> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    let damaged = |error| format!("not a decision record: {}", json_problem(&error));
    match serde_json::from_str(text) {
        Ok(Header { format: FORMAT }) => serde_json::from_str(text).map(Some).map_err(damaged),
        Ok(Header { format }) => {
            Err(format!("it has format {format}, and this release reads format {FORMAT}"))
        }
        Err(error) if error.is_eof() => Ok(None),
        Err(error) => Err(damaged(error)),
    }
}

/// Whether a fleet that was large enough would have served it.
fn is_demand(record: &DecisionRecord) -> bool {
    let is_clients_fault = matches!(record.status, Some(400..=428 | 430..=499));
    !is_clients_fault && !record.decision.model.is_empty()
}

impl Logged {
    fn of(record: DecisionRecord, line: usize) -> Result<Self, String> {
        let DecisionRecord { decision, usage, .. } = &record;
        let prompt_tokens = usage.prompt_tokens.unwrap_or(decision.prompt_tokens);
        let prompt_tokens = tokens("prompt_tokens", prompt_tokens.into())?;
        let replica = record.served.as_ref().map(|served| served.endpoint.clone());
        let replica = replica.or(decision.picked().map(|picked| picked.endpoint.clone()));
        let replica = replica.unwrap_or_default();

        // Predictions are in estimated tokens. They show reuse that eviction or the pick lost.
        let scale = f64::from(prompt_tokens) / f64::from(decision.prompt_tokens.max(1));
        let predicted = decision.candidates.iter().rev().map(|candidate| {
            (&candidate.endpoint, (f64::from(candidate.cached_tokens) * scale) as u32)
        });
        let reuse = predicted.chain([(&replica, usage.cached_tokens.unwrap_or_default())]).map(
            |(replica, tokens)| Reuse {
                replica: replica.clone(),
                tokens: tokens.min(prompt_tokens),
            },
        );
        let output_tokens = usage.output_tokens.map(|count| tokens("output_tokens", count.into()));
        Ok(Self {
            line,
            at: record.at_unix_ms as f64 / 1e3,
            prompt_tokens,
            output_tokens: output_tokens.transpose()?,
            reuse: reuse.collect(),
            replica,
        })
    }
}

fn rebuild(logged: Vec<Logged>, mean_output_tokens: u32) -> Vec<Row> {
    // For each replica, the lengths at which a later prompt is likely to part from an earlier one,
    // and the newest row with each: where its own reuse, its prompt and its reply ended.
    let mut ends = HashMap::<String, BTreeMap<u32, usize>>::new();
    let mut rows = Vec::<Row>::new();
    for Logged { line, at, prompt_tokens, output_tokens, replica, reuse } in logged {
        // What a replica cached before the log began has no source here.
        let repeat = |Reuse { replica, tokens }: &Reuse| {
            let ends = ends.get(replica)?;
            let (above, below) = (ends.range(*tokens..).next(), ends.range(..*tokens).next_back());
            let nearest = [above, below].into_iter().flatten();
            let (_, &row) = nearest.min_by_key(|(end, _)| end.abs_diff(*tokens))?;
            Some(opening(&rows[row].request, *tokens))
        };
        let length = |prompt: &Vec<Passage>| prompt.iter().map(|it| it.tokens).sum::<u32>();
        let mut prompt = reuse.iter().filter_map(repeat).max_by_key(length).unwrap_or_default();
        let repeated = length(&prompt);
        prompt.extend(
            (repeated < prompt_tokens).then(|| own_passage(line, prompt_tokens - repeated)),
        );

        let output_tokens = output_tokens.unwrap_or(mean_output_tokens);
        let lengths = [repeated, prompt_tokens, prompt_tokens + output_tokens];
        let lengths = lengths.into_iter().filter(|&length| length > 0);
        ends.entry(replica).or_default().extend(lengths.map(|length| (length, rows.len())));
        let (prompt, reply_id) = (prompt.into(), line as u64);
        let request = Request { at, prompt, output_tokens, reply_id, ..Request::default() };
        rows.push(Row { line, request });
    }
    rows
}

/// The first `left` tokens of a request's prompt and reply.
fn opening(source: &Request, mut left: u32) -> Vec<Passage> {
    let cut = |passage: Passage| {
        let tokens = passage.tokens.min(left);
        left -= tokens;
        (tokens > 0).then_some(Passage { tokens, ..passage })
    };
    source.prompt.iter().copied().chain([source.reply()]).map_while(cut).collect()
}
