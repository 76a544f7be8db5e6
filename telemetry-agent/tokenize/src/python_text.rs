//! Python's `str` of a value, for templates that print a tool's schema as a dict.

use std::fmt::Write;

use minijinja::Value;
use minijinja::value::ValueKind;

const MAX_DEPTH: usize = 256;

pub(crate) fn string(value: &Value) -> String {
    match value.kind() {
        ValueKind::String | ValueKind::Undefined => value.to_string(),
        _ => repr(value, 0),
    }
}

/// Python's `repr` of a float. Rust's `Debug` turns to exponents at the same sizes, but writes
/// them without a sign or padding.
pub(crate) fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

fn repr(value: &Value, depth: usize) -> String {
    let inner = |value: &Value| repr(value, depth + 1);
    let joined = |show: &dyn Fn(Value) -> String| {
        value.try_iter().into_iter().flatten().map(show).collect::<Vec<_>>().join(", ")
    };
    match value.kind() {
        _ if depth > MAX_DEPTH => "...".to_owned(),
        ValueKind::String => quoted(value.as_str().unwrap_or_default()),
        ValueKind::Number if !value.is_integer() => {
            f64::try_from(value.clone()).map_or_else(|_| value.to_string(), float)
        }
        ValueKind::Seq if !value.is_tuple() => format!("[{}]", joined(&|item| inner(&item))),
        ValueKind::Map => {
            let entry = |key: Value| {
                format!("{}: {}", inner(&key), inner(&value.get_item(&key).unwrap_or_default()))
            };
            format!("{{{}}}", joined(&entry))
        }
        _ => value.to_string(),
    }
}

fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut out = String::from(quote);
    for c in text.chars() {
        // Writing to a string cannot fail.
        let _ = match u32::from(c) {
            _ if c == quote || "\\\n\r\t".contains(c) => write!(out, "{}", c.escape_default()),
            _ if is_printable(c) => out.write_char(c),
            code @ ..=0xff => write!(out, "\\x{code:02x}"),
            code @ ..=0xffff => write!(out, "\\u{code:04x}"),
            code => write!(out, "\\U{code:08x}"),
        };
    }
    out.push(quote);
    out
}

/// Rust and Python agree on what is printable, but Rust also escapes a mark that starts a string.
fn is_printable(c: char) -> bool {
    if c.is_ascii() { !c.is_ascii_control() } else { format!("a{c}").escape_debug().count() == 2 }
}
