//! Prometheus text, written as loosely as the engines write it.

use std::fmt::{Display, Write};

use axum::response::{IntoResponse, Response};
use http::header::CONTENT_TYPE;

use super::stats::{BUCKETS, Histogram};

/// A scrape being written. Labels are given as text, such as `a="1",b="2"`.
pub(super) struct Exposition {
    text: String,
    prefix: &'static str,
    family: String,
}

impl Exposition {
    /// An empty scrape whose names start with `prefix`.
    pub(super) fn new(prefix: &'static str) -> Self {
        Self { text: String::new(), prefix, family: String::new() }
    }

    /// A scrape that opens as those of Python servers do.
    pub(super) fn of_process(prefix: &'static str, started_unix: f64) -> Self {
        let mut out = Self::new("");
        out.gauge("process_start_time_seconds", "", started_unix);
        Self { prefix, ..out }
    }

    pub(super) fn gauge(&mut self, name: &str, labels: &str, value: impl Display) {
        self.declare(name, "gauge");
        self.sample(name, labels, value);
    }

    pub(super) fn counter(&mut self, name: &str, labels: &str, value: impl Display) {
        self.declare(name, "counter");
        self.sample(name, labels, value);
    }

    pub(super) fn histogram(&mut self, name: &str, labels: &str, values: &Histogram) {
        self.scaled_histogram(name, labels, values, 1.0);
    }

    /// A histogram in a unit of which a second has `per_second`.
    pub(super) fn scaled_histogram(
        &mut self,
        name: &str,
        labels: &str,
        values: &Histogram,
        per_second: f64,
    ) {
        self.declare(name, "histogram");
        let comma = if labels.is_empty() { "" } else { "," };
        let bucket = format!("{name}_bucket");
        for (bound, count) in BUCKETS.iter().zip(values.at_most) {
            self.sample(&bucket, &format!("{labels}{comma}le=\"{:?}\"", bound * per_second), count);
        }
        self.sample(&bucket, &format!("{labels}{comma}le=\"+Inf\""), values.count);
        self.sample(&format!("{name}_count"), labels, values.count);
        self.sample(&format!("{name}_sum"), labels, values.sum * per_second);
    }

    pub(super) fn append(&mut self, text: &str) {
        self.text.push_str(text);
    }

    pub(super) fn into_text(self) -> String {
        self.text
    }

    fn declare(&mut self, name: &str, kind: &str) {
        if self.family != name {
            let prefix = self.prefix;
            let _ = writeln!(self.text, "# HELP {prefix}{name} Simulated.");
            let _ = writeln!(self.text, "# TYPE {prefix}{name} {kind}");
            name.clone_into(&mut self.family);
        }
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        let (open, close) = if labels.is_empty() { ("", "") } else { ("{", "}") };
        let _ = writeln!(self.text, "{}{name}{open}{labels}{close} {value}", self.prefix);
    }
}

impl IntoResponse for Exposition {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], self.text).into_response()
    }
}

/// A label value in quotes.
pub(super) fn quoted(value: &str) -> String {
    format!("\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}
