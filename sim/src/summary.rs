//! What a run measured.

use serde::Serialize;

/// One request that was served.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Sample {
    pub(crate) ttft_seconds: f64,
    pub(crate) e2e_seconds: f64,
    pub(crate) prompt_tokens: u32,
    pub(crate) cached_tokens: u32,
}

/// One router's results on one workload. Times cover the requests that were served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Summary {
    /// Requests served.
    pub served: usize,
    /// Requests that were not.
    pub failed: usize,
    /// Mean time to first token.
    pub ttft_mean_seconds: f64,
    /// Its median.
    pub ttft_p50_seconds: f64,
    /// Its 99th percentile.
    pub ttft_p99_seconds: f64,
    /// Mean time to the end of the reply.
    pub e2e_mean_seconds: f64,
    /// The share of prompt tokens that came from a cache, 0 to 1.
    pub cache_hit_rate: f64,
}

impl Summary {
    /// The headings of [`Self::cells`].
    pub const COLUMNS: [&str; 6] =
        ["Mean TTFT", "p50 TTFT", "p99 TTFT", "Mean E2E", "Cache hits", "Failed"];

    pub(crate) fn of(mut samples: Vec<Sample>, failed: usize) -> Self {
        if samples.is_empty() {
            return Self { failed, ..Self::default() };
        }
        samples.sort_by(|a, b| a.ttft_seconds.total_cmp(&b.ttft_seconds));
        let served = samples.len();
        let mean = |of: fn(&Sample) -> f64| samples.iter().map(of).sum::<f64>() / served as f64;
        let percentile = |rank: usize| ttft_percentile(&samples, rank);
        Self {
            served,
            failed,
            ttft_mean_seconds: mean(|sample| sample.ttft_seconds),
            ttft_p50_seconds: percentile(50),
            ttft_p99_seconds: percentile(99),
            e2e_mean_seconds: mean(|sample| sample.e2e_seconds),
            cache_hit_rate: mean(|sample| sample.cached_tokens.into())
                / mean(|sample| sample.prompt_tokens.max(1).into()),
        }
    }

    /// The figures as text for a table.
    pub fn cells(&self) -> [String; 6] {
        let time = |seconds| if self.served == 0 { "-".to_owned() } else { time_text(seconds) };
        [
            time(self.ttft_mean_seconds),
            time(self.ttft_p50_seconds),
            time(self.ttft_p99_seconds),
            time(self.e2e_mean_seconds),
            format!("{:.0}%", self.cache_hit_rate * 100.0),
            self.failed.to_string(),
        ]
    }
}

/// By nearest rank, of samples in order of that time; 0 if there are none.
pub(crate) fn ttft_percentile(sorted: &[Sample], rank: usize) -> f64 {
    let at = (sorted.len() * rank).div_ceil(100).saturating_sub(1);
    sorted.get(at).map_or(0.0, |sample| sample.ttft_seconds)
}

/// A time to about three figures.
pub fn time_text(seconds: f64) -> String {
    match seconds {
        ..0.9995 => format!("{:.0} ms", seconds * 1e3),
        ..9.995 => format!("{seconds:.2} s"),
        _ => format!("{seconds:.1} s"),
    }
}

/// A Markdown table that also reads well in a terminal. The first `labels` columns are aligned
/// left, and the others right.
pub fn table(headings: &[&str], labels: usize, rows: Vec<Vec<String>>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::ASCII_MARKDOWN).set_header(headings).add_rows(rows);
    for column in table.column_iter_mut().skip(labels) {
        column.set_cell_alignment(comfy_table::CellAlignment::Right);
    }
    table.to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_take_the_nearest_rank_and_hits_are_weighted_by_tokens() {
        let sample = |n: u32| Sample {
            ttft_seconds: n.into(),
            e2e_seconds: 1.0,
            prompt_tokens: if n == 1 { 199 } else { 1 },
            cached_tokens: if n == 1 { 199 } else { 0 },
        };
        let summary = Summary::of((1..=200).rev().map(sample).collect(), 3);
        assert_eq!(summary.cells(), ["100.5 s", "100.0 s", "198.0 s", "1.00 s", "50%", "3"]);
    }
}
