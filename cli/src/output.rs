//! Printing for the commands that show text which came from clients, replicas or files.

use std::io::{self, Write};

use comfy_table::{Table, presets};
use serde::Serialize;
pub(crate) use warmroute_agent::decisions::inert;

pub(crate) const UNKNOWN: &str = "-";

/// Text for a terminal. Whatever is added to it is made inert.
#[derive(Default)]
pub(crate) struct Screen(String);

impl Screen {
    pub(crate) fn line(&mut self, text: impl AsRef<str>) {
        self.0 += &inert(text.as_ref());
        self.0.push('\n');
    }

    /// Aligned columns. There is no header row if `header` is empty.
    pub(crate) fn table(&mut self, header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
        let mut table = Table::new();
        table.load_style(presets::NOTHING);
        if !header.is_empty() {
            table.set_header(header.iter().map(|title| inert(title)));
        }
        table
            .add_rows(rows.into_iter().map(|row| row.iter().map(|c| inert(c)).collect::<Vec<_>>()));
        self.0 += &table.trim_fmt();
        self.0.push('\n');
    }

    pub(crate) fn print(&self) -> io::Result<()> {
        print(&self.0)
    }
}

pub(crate) fn print_json(value: &impl Serialize) -> io::Result<()> {
    print(&String::from_iter(serde_json::to_string_pretty(value)?.lines().map(|l| inert(l) + "\n")))
}

pub(crate) fn print_json_line(value: &impl Serialize) -> io::Result<()> {
    print(&(inert(&serde_json::to_string(value)?) + "\n"))
}

/// A reader such as `head` that has had enough is no error, but there is no more to do.
pub(crate) fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(0),
        other => other,
    }
}

pub(crate) fn known(value: Option<impl ToString>) -> String {
    value.map_or_else(|| UNKNOWN.to_owned(), |value| value.to_string())
}

pub(crate) fn percent(share: Option<f64>) -> String {
    known(share.map(|share| format!("{:.0}%", share * 100.0)))
}

pub(crate) fn duration(ms: Option<u64>) -> String {
    known(ms.map(|ms| match ms {
        0..1_000 => format!("{ms} ms"),
        1_000..120_000 => format!("{:.1} s", ms as f64 / 1e3),
        120_000..7_200_000 => format!("{} min", ms / 60_000),
        _ => format!("{} h", ms / 3_600_000),
    }))
}

/// An enum's name in JSON.
pub(crate) fn word(value: impl Serialize) -> String {
    known(serde_json::to_value(value).ok().as_ref().and_then(|value| value.as_str()))
}

pub(crate) fn target(endpoint: &str, rank: Option<u32>) -> String {
    rank.map_or_else(|| endpoint.to_owned(), |rank| format!("{endpoint} rank {rank}"))
}

/// A number of tokens, to three figures or so.
pub(crate) fn tokens(count: u64) -> String {
    match count {
        0..10_000 => count.to_string(),
        10_000..1_000_000 => format!("{:.0}k", count as f64 / 1e3),
        _ => format!("{:.2}M", count as f64 / 1e6),
    }
}
