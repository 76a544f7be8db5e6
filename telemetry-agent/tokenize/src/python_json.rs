//! The `tojson` filter of `transformers`, which is Python's `json.dumps`. Jinja's own escapes HTML
//! and spaces its output differently, and every byte matters to a prefix cache.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

use crate::python_text::float;

const MAX_DEPTH: usize = 256;
const MAX_INDENT: usize = 64;

pub(crate) fn tojson(
    state: &mut State,
    value: &Value,
    ensure_ascii: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let option = |name| {
        let value: Option<Value> = options.get(name)?;
        Ok::<_, Error>(value.filter(|value| !value.is_none() && !value.is_undefined()))
    };
    let indent = option("indent")?.map(|indent| match indent.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_INDENT)),
    });
    let (item_separator, key_separator) = match option("separators")? {
        Some(pair) => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        None if indent.is_some() => (",".to_owned(), ": ".to_owned()),
        None => (", ".to_owned(), ": ".to_owned()),
    };
    let mut dumper = Dumper {
        out: String::new(),
        ensure_ascii: option("ensure_ascii")?.or(ensure_ascii).is_some_and(|on| on.is_true()),
        sort_keys: option("sort_keys")?.is_some_and(|on| on.is_true()),
        indent,
        item_separator,
        key_separator,
    };
    options.assert_all_used()?;
    dumper.value(state, value, 0)?;
    Ok(dumper.out)
}

struct Dumper {
    out: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

impl Dumper {
    fn value(&mut self, state: &State, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(refusal("the value is nested too deeply for tojson"));
        }
        // Indentation can make the output far larger than the input, so pay as it grows.
        let indent_bytes = self.indent.as_ref().map_or(0, String::len) * depth;
        state.consume_fuel(1 + indent_bytes as u64 / 64)?;
        match value.kind() {
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| (None, item)).collect();
                self.container(state, ['[', ']'], items, depth)?;
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entries = keys.into_iter().map(|key| {
                    let item = value.get_item(&key)?;
                    Ok((Some(key), item))
                });
                self.container(state, ['{', '}'], entries.collect::<Result<_, Error>>()?, depth)?;
            }
            _ => self.out.push_str(&scalar(value)?),
        }
        Ok(())
    }

    fn container(
        &mut self,
        state: &State,
        [open, close]: [char; 2],
        entries: Vec<(Option<Value>, Value)>,
        depth: usize,
    ) -> Result<(), Error> {
        self.out.push(open);
        for (position, (key, item)) in entries.iter().enumerate() {
            if position > 0 {
                self.out.push_str(&self.item_separator);
            }
            self.new_line(depth + 1);
            if let Some(key) = key {
                match key.as_str() {
                    Some(text) => self.string(text),
                    None => self.string(&scalar(key)?),
                }
                self.out.push_str(&self.key_separator);
            }
            self.value(state, item, depth + 1)?;
        }
        if !entries.is_empty() {
            self.new_line(depth);
        }
        self.out.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.out.push('\n');
            self.out.push_str(&indent.repeat(depth));
        }
    }

    fn string(&mut self, text: &str) {
        self.out.push('"');
        for c in text.chars() {
            match c {
                '"' => self.out.push_str("\\\""),
                '\\' => self.out.push_str("\\\\"),
                '\n' => self.out.push_str("\\n"),
                '\r' => self.out.push_str("\\r"),
                '\t' => self.out.push_str("\\t"),
                '\u{8}' => self.out.push_str("\\b"),
                '\u{c}' => self.out.push_str("\\f"),
                _ if c < ' ' || (self.ensure_ascii && c > '~') => {
                    for unit in c.encode_utf16(&mut [0; 2]) {
                        // Writing to a string cannot fail.
                        let _ = write!(self.out, "\\u{unit:04x}");
                    }
                }
                _ => self.out.push(c),
            }
        }
        self.out.push('"');
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".to_owned()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number if value.is_integer() => Ok(value.to_string()),
        ValueKind::Number => f64::try_from(value.clone()).map(float),
        kind => Err(refusal(format!("tojson cannot write a value of type {kind}"))),
    }
}

fn refusal(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}
