//! Reads request traces, gzipped or not: Mooncake's, Azure's, and warmroute's own decision logs.

mod azure;
mod decisions;
mod mooncake;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytes;
use flate2::bufread::MultiGzDecoder;

use super::{Passage, Request, Speaker, Workload};

/// Far above any model's context. Prompts are built in memory, so a wild length must be refused.
const MAX_TOKENS: u64 = 10_000_000;
/// Times are rescaled to the load, so one wild time would press all the others into an instant.
const MAX_DAYS_FROM_MEDIAN: f64 = 365.0;
const MAX_LINE_BYTES: u64 = 1 << 20;
/// How many lines of title may stand above a CSV's header.
const MAX_TITLE_LINES: usize = 20;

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

/// A [`TraceError`] that does not know its file yet.
enum Fault {
    Io(io::Error),
    Line { line: usize, problem: String },
}

impl Fault {
    fn at(line: usize) -> impl Fn(String) -> Self {
        move |problem| Self::Line { line, problem }
    }
}

/// A request, and the line that it came from.
struct Row {
    line: usize,
    request: Request,
}

/// The first `limit` requests of a trace, for a fleet of `replicas`. The content tells the format.
pub fn read_trace(path: &Path, limit: usize, replicas: usize) -> Result<Workload, TraceError> {
    let (name, requests) = read(path, limit).map_err(|fault| match fault {
        Fault::Io(error) => TraceError::Io(path.to_owned(), error),
        Fault::Line { line, problem } => TraceError::Line { path: path.to_owned(), line, problem },
    })?;
    if requests.is_empty() {
        return Err(TraceError::Empty(path.to_owned()));
    }
    Ok(Workload { name: name.to_owned(), requests, speeds: vec![1.0; replicas] })
}

fn read(path: &Path, limit: usize) -> Result<(&'static str, Vec<Request>), Fault> {
    let mut lines = Lines::open(path).map_err(Fault::Io)?;
    if !lines.advance()? {
        return Ok(("", Vec::new()));
    }
    let (name, mut rows) = if !lines.text().starts_with('{') {
        ("azure", azure::read(lines, limit)?)
    } else if lines.text().contains(r#""decision""#) {
        ("decisions", decisions::read(lines, limit)?)
    } else {
        ("mooncake", mooncake::read(lines, limit)?)
    };
    rows.sort_by(|a, b| a.request.at.total_cmp(&b.request.at));
    check_times(&rows)?;
    let start = rows.first().map_or(0.0, |first| first.request.at);
    let from_start = |Row { request, .. }| Request { at: request.at - start, ..request };
    let mut requests: Vec<_> = rows.into_iter().map(from_start).collect();
    spread_ties(&mut requests);
    Ok((name, requests))
}

/// A trace's text, at one of its lines.
struct Lines {
    reader: Box<dyn BufRead>,
    number: usize,
    current: String,
}

impl Lines {
    fn open(path: &Path) -> io::Result<Self> {
        let mut file = BufReader::new(File::open(path)?);
        let gzipped = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
        let bytes: Box<dyn Read> =
            if gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
        let reader = Box::new(BufReader::new(DecodeReaderBytes::new(bytes)));
        Ok(Self { reader, number: 0, current: String::new() })
    }

    /// Moves to the next line that is not blank, and says whether there was one.
    fn advance(&mut self) -> Result<bool, Fault> {
        loop {
            let mut bytes = Vec::new();
            let mut bounded = self.reader.by_ref().take(MAX_LINE_BYTES);
            let length = bounded.read_until(b'\n', &mut bytes).map_err(Fault::Io)?;
            self.number += 1;
            self.current = String::from_utf8_lossy(&bytes).into_owned();
            if self.text().contains('\r') {
                let problem = "lines end in a lone CR; save the file with LF or CRLF line ends";
                return Err(Fault::at(self.number)(problem.to_owned()));
            } else if length as u64 == MAX_LINE_BYTES {
                return Err(Fault::at(self.number)("the line is over 1 MiB long".to_owned()));
            } else if length == 0 || !self.text().is_empty() {
                return Ok(length > 0);
            }
        }
    }

    fn text(&self) -> &str {
        self.current.trim_start_matches('\u{feff}').trim()
    }

    /// What `parse` makes of this line and those after it, up to `limit` results.
    fn parse_each<T>(
        mut self,
        limit: usize,
        mut parse: impl FnMut(&str, usize) -> Result<Option<T>, String>,
    ) -> Result<Vec<T>, Fault> {
        let mut all = Vec::new();
        while all.len() < limit {
            all.extend(parse(self.text(), self.number).map_err(Fault::at(self.number))?);
            if !self.advance()? {
                break;
            }
        }
        Ok(all)
    }
}

/// A JSON error without the parser's own position, which is always on its line 1.
fn json_problem(error: &serde_json::Error) -> String {
    let text = error.to_string();
    text.split(" at line ").next().unwrap_or(&text).to_owned()
}

/// A length in tokens, of at least 1. Tools that keep numbers as floats write 374 as `374.0`.
fn tokens(name: &str, count: f64) -> Result<u32, String> {
    if count < 0.0 || count.fract() != 0.0 {
        Err(format!("{name} is {count}; expected a whole number, 0 or more"))
    } else if count > MAX_TOKENS as f64 {
        Err(format!("a length of {count:.0} tokens is above the limit of {MAX_TOKENS}"))
    } else {
        Ok((count as u32).max(1))
    }
}

/// Text that only the request on `line` has, and those that are made to repeat it.
fn own_passage(line: usize, tokens: u32) -> Passage {
    Passage { id: u64::MAX - line as u64, tokens, speaker: Speaker::User }
}

fn check_times(sorted: &[Row]) -> Result<(), Fault> {
    let Some(median) = sorted.get(sorted.len() / 2) else { return Ok(()) };
    let is_wild =
        |row: &&Row| (row.request.at - median.request.at).abs() > MAX_DAYS_FROM_MEDIAN * 86_400.0;
    sorted.iter().find(is_wild).map_or(Ok(()), |row| {
        Err(Fault::at(row.line)(format!("its time is over a year from line {}'s", median.line)))
    })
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
