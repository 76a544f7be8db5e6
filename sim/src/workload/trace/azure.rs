//! Azure's traces: a CSV of times and lengths, with nothing about prefixes.

use std::io::Read;

use csv::{ByteRecord, ReaderBuilder, Terminator, Trim};
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use super::{Fault, Lines, MAX_TITLE_LINES, Row, own_passage, tokens};
use crate::workload::Request;

const COLUMNS: [&str; 3] = ["TIMESTAMP", "ContextTokens", "GeneratedTokens"];

/// What a header says of the rows under it.
struct Layout {
    delimiter: u8,
    width: usize,
    /// Where each of [`COLUMNS`] is.
    places: [Option<usize>; 3],
}

impl Layout {
    /// Reads `line` as a header, with the delimiter that shows the most of the columns.
    fn of(line: &str) -> Option<Self> {
        let with = |delimiter| {
            let names = reader(delimiter, line.as_bytes()).records().next()?.ok()?;
            let place = |column: &str| {
                let letters = |name: &str| name.replace(|c: char| !c.is_alphanumeric(), "");
                names.iter().position(|name| letters(name).eq_ignore_ascii_case(column))
            };
            Some(Self { delimiter, width: names.len(), places: COLUMNS.map(place) })
        };
        let found = |layout: &Self| layout.places.iter().flatten().count();
        b",;\t|".iter().copied().filter_map(with).filter(|it| found(it) > 1).max_by_key(found)
    }

    fn request(&self, record: &ByteRecord, line: usize) -> Result<Request, String> {
        if record.len() < self.width || record.iter().skip(self.width).any(|it| !it.is_empty()) {
            return Err(format!(
                "expected the {} fields of the header, found {}",
                self.width,
                record.len()
            ));
        }
        let field = |place: Option<usize>| String::from_utf8_lossy(&record[place.unwrap_or(0)]);
        let [time, prompt, output] = self.places.map(field);
        let at = seconds(&time).ok_or_else(|| {
            format!("TIMESTAMP is {time:?}; expected one like 2023-11-16 18:15:46.68")
        })?;
        Ok(Request {
            at,
            prompt: [own_passage(line, count(COLUMNS[1], &prompt)?)].into(),
            output_tokens: count(COLUMNS[2], &output)?,
            ..Request::default()
        })
    }
}

pub(super) fn read(mut lines: Lines, limit: usize) -> Result<Vec<Row>, Fault> {
    let layout = header(&mut lines)?;
    // With a last line break, the reader always stops at the start of the line after a record.
    let mut csv = reader(layout.delimiter, lines.reader.chain(&b"\n"[..]));
    let (mut rows, mut record) = (Vec::new(), ByteRecord::new());
    while rows.len() < limit
        && csv.read_byte_record(&mut record).map_err(|error| Fault::Io(error.into()))?
    {
        let line = lines.number + csv.position().line() as usize - 1;
        if record.iter().any(|field| !field.is_empty()) {
            let request = layout.request(&record, line).map_err(Fault::at(line))?;
            rows.push(Row { line, request });
        }
    }
    Ok(rows)
}

/// Moves past any title to the header.
fn header(lines: &mut Lines) -> Result<Layout, Fault> {
    let first = lines.number;
    for _ in 0..=MAX_TITLE_LINES {
        if let Some(layout) = Layout::of(lines.current.trim_end()) {
            let Some(absent) = layout.places.iter().position(Option::is_none) else {
                return Ok(layout);
            };
            let problem = format!("the header has no {} column", COLUMNS[absent]);
            return Err(Fault::at(lines.number)(problem));
        } else if !lines.advance()? {
            break;
        }
    }
    Err(Fault::at(first)(format!(
        "expected a Mooncake trace or a decision log (a JSON object a line), or an Azure trace \
         (CSV with the columns {})",
        COLUMNS.join(", ")
    )))
}

fn reader<R: Read>(delimiter: u8, text: R) -> csv::Reader<R> {
    ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .terminator(Terminator::Any(b'\n'))
        .trim(Trim::All)
        .from_reader(text)
}

/// A time with no offset is taken as UTC.
fn seconds(time: &str) -> Option<f64> {
    let in_utc = || TimeZone::UTC.to_timestamp(time.parse::<DateTime>().ok()?).ok();
    let time = time.parse::<Timestamp>().ok().or_else(in_utc)?;
    Some(time.as_duration().as_secs_f64())
}

fn count(name: &str, text: &str) -> Result<u32, String> {
    // Three digits after a mark may be thousands or thousandths.
    let grouped = text.rsplit_once([',', '.']).is_some_and(|(_, digits)| digits.len() == 3);
    match text.replace(',', ".").parse() {
        Ok(count) if count >= 0.0 && !grouped => tokens(name, count),
        _ => Err(format!("{name} is {text:?}; expected a whole number with no thousands mark")),
    }
}
