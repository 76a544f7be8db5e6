//! Draws time to first token against load as SVG.

use std::fmt::{self, Display, Formatter};

use crate::sweep::{Curves, Point};

const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 440.0;
const LEFT: f64 = 80.0;
const RIGHT: f64 = 600.0;
const TOP: f64 = 50.0;
const BOTTOM: f64 = 380.0;

/// Okabe and Ito's colours, which stay distinct under colour blindness.
const COLOURS: [&str; 8] =
    ["#000000", "#999999", "#e69f00", "#56b4e9", "#009e73", "#0072b2", "#d55e00", "#cc79a7"];

/// An SVG document of mean TTFT, on a logarithmic axis, against requests a second.
pub fn plot(curves: &Curves) -> String {
    let points: Vec<_> = curves.points.iter().filter(|point| point.summary.served > 0).collect();
    let times = points.iter().map(|point| point.summary.ttft_mean_seconds);
    let rates = points.iter().map(|point| point.requests_per_second);
    let (times, rates) = (time_ticks(extremes(times)), rate_ticks(extremes(rates)));
    Plot { curves, points, times, rates }.to_string()
}

fn extremes(values: impl Iterator<Item = f64>) -> (f64, f64) {
    let both = values.map(|value| (value, value));
    both.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((1.0, 1.0))
}

/// 1, 2, 5, 10, 20 and so on, from far below any time or rate to far above.
fn round_numbers() -> Vec<f64> {
    (-9..12).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power))).collect()
}

/// At least two ticks that enclose the range.
fn time_ticks((least, most): (f64, f64)) -> Vec<f64> {
    let all = round_numbers();
    let first = all.partition_point(|&tick| tick <= least).clamp(1, all.len() - 1) - 1;
    let last = all.partition_point(|&tick| tick < most).clamp(first + 1, all.len() - 1);
    all[first..=last].to_vec()
}

/// At least two ticks that enclose the range.
fn rate_ticks((least, most): (f64, f64)) -> Vec<f64> {
    let span = (most - least).max(most / 10.0);
    let step = round_numbers().into_iter().find(|step| span / step <= 8.0).unwrap_or(span);
    let first = (least / step).floor() as u64;
    let last = ((most / step).ceil() as u64).max(first + 1);
    (first..=last).map(|tick| tick as f64 * step).collect()
}

/// A tick's value without the noise of floating point.
fn label(value: f64) -> f64 {
    (value * 1e6).round() / 1e6
}

struct Plot<'a> {
    curves: &'a Curves,
    points: Vec<&'a Point>,
    times: Vec<f64>,
    rates: Vec<f64>,
}

impl Plot<'_> {
    fn x(&self, rate: f64) -> f64 {
        let (first, last) = (self.rates[0], self.rates[self.rates.len() - 1]);
        LEFT + (RIGHT - LEFT) * (rate - first) / (last - first)
    }

    fn y(&self, seconds: f64) -> f64 {
        let (first, last) = (self.times[0], self.times[self.times.len() - 1]);
        BOTTOM - (BOTTOM - TOP) * (seconds.max(first) / first).ln() / (last / first).ln()
    }

    fn axes(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for &tick in &self.times {
            let y = self.y(tick);
            writeln!(f, r##"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="#e4e4e4"/>"##)?;
            text(f, (LEFT - 8.0, y + 4.0), "end", format_args!("{} s", label(tick)))?;
        }
        for &tick in &self.rates {
            let x = self.x(tick);
            writeln!(f, r##"<path d="M{x:.1} {TOP}V{BOTTOM}" stroke="#e4e4e4"/>"##)?;
            text(f, (x, BOTTOM + 20.0), "middle", label(tick))?;
        }
        text(f, ((LEFT + RIGHT) / 2.0, BOTTOM + 44.0), "middle", "Requests a second")?;
        writeln!(f, r#"<g transform="rotate(-90)">"#)?;
        text(f, (-(TOP + BOTTOM) / 2.0, 22.0), "middle", "Mean time to first token")?;
        writeln!(f, "</g>")
    }

    fn curve(&self, f: &mut Formatter<'_>, rule: &str, position: usize) -> fmt::Result {
        let colour = COLOURS[position % COLOURS.len()];
        let width = if position == 0 { 3.0 } else { 1.5 };
        let points = self.points.iter().filter(|point| point.rule == rule);
        let mut line = String::new();
        for point in points {
            let x = self.x(point.requests_per_second);
            let y = self.y(point.summary.ttft_mean_seconds);
            writeln!(f, r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{colour}"/>"#)?;
            line += &format!("{}{x:.1} {y:.1}", if line.is_empty() { 'M' } else { 'L' });
        }
        let key = (RIGHT + 18.0, TOP + 10.0 + 22.0 * position as f64);
        writeln!(
            f,
            r#"<path d="{line}M{} {}h22" fill="none" stroke="{colour}" stroke-width="{width}"/>"#,
            key.0, key.1
        )?;
        text(f, (key.0 + 30.0, key.1 + 4.0), "start", rule)
    }
}

impl Display for Plot<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13">"#
        )?;
        writeln!(f, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
        let Curves { workload, replicas, .. } = self.curves;
        writeln!(f, r#"<g font-size="16">"#)?;
        text(f, (LEFT, 30.0), "start", format_args!("{workload}, {replicas} simulated replicas"))?;
        writeln!(f, "</g>")?;
        self.axes(f)?;
        let mut rules = Vec::new();
        for point in &self.points {
            if !rules.contains(&&point.rule) {
                rules.push(&point.rule);
            }
        }
        // The first rule is drawn last, on top.
        for (position, rule) in rules.iter().enumerate().rev() {
            self.curve(f, rule, position)?;
        }
        writeln!(f, "</svg>")
    }
}

fn text(f: &mut Formatter<'_>, at: (f64, f64), anchor: &str, words: impl Display) -> fmt::Result {
    let words = words.to_string().replace('&', "&amp;").replace('<', "&lt;");
    writeln!(f, r#"<text x="{:.1}" y="{:.1}" text-anchor="{anchor}">{words}</text>"#, at.0, at.1)
}
