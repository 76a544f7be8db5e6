//! YAML as a tree of text that remembers its lines, with anchors and merge keys applied.
//!
//! Scalars stay as written. Only the field that reads one knows its type, so a model named `3.10`
//! keeps its name, and a number may be quoted or come from a variable.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::rc::Rc;

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use crate::error::{Error, Place};
use crate::suggest::quote_key;

/// Dropping a tree recurses, so its depth is bounded.
const MAX_DEPTH: usize = 100;

#[derive(Debug)]
pub(crate) struct Node {
    pub(crate) line: usize,
    pub(crate) value: Value,
    depth: usize,
}

#[derive(Debug)]
pub(crate) enum Value {
    /// The word `null`.
    Null,
    /// Nothing at all, as where a file was cut off after a key.
    Blank,
    Text(String),
    List(Vec<Rc<Node>>),
    Map(Vec<Entry>),
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) key: String,
    pub(crate) line: usize,
    pub(crate) node: Rc<Node>,
}

impl Node {
    pub(crate) fn new(line: usize, value: Value) -> Rc<Self> {
        let below = match &value {
            Value::List(items) => items.iter().map(|item| item.depth).max(),
            Value::Map(entries) => entries.iter().map(|entry| entry.node.depth).max(),
            _ => None,
        };
        Rc::new(Self { line, value, depth: below.map_or(0, |depth| depth + 1) })
    }

    /// The entries of a mapping; none for anything else.
    pub(crate) fn entries(&self) -> &[Entry] {
        match &self.value {
            Value::Map(entries) => entries,
            _ => &[],
        }
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Entry> {
        self.entries().iter().find(|entry| entry.key == key)
    }
}

/// A list or mapping whose end has not been reached.
struct Open {
    line: usize,
    anchor: usize,
    children: Vec<Rc<Node>>,
}

/// The documents in `text`, which starts after `lines_before` lines of `file`.
pub(crate) fn parse(text: &str, file: &Path, lines_before: usize) -> Result<Vec<Rc<Node>>, Error> {
    let mut documents = Vec::new();
    let mut open: Vec<Open> = Vec::new();
    let mut anchors: HashMap<usize, Rc<Node>> = HashMap::new();
    // Text copied from a web page has no-break spaces, which YAML takes for letters.
    let text = text.replace('\u{a0}', " ");
    for event in Parser::new_from_str(&text) {
        let (event, span) = event.map_err(|error| {
            let place = Place::line(file, lines_before + error.marker().line());
            let column = error.marker().col() + 1;
            let source = text.lines().nth(error.marker().line().saturating_sub(1));
            let cause = source.and_then(likely_cause).map_or_else(|| error.info(), str::to_owned);
            place.error(format!("not valid YAML at column {column}: {cause}"))
        })?;
        let line = lines_before + span.start.line();
        let (node, anchor) = match event {
            Event::Scalar { value, style, anchor_id, .. } => {
                (Node::new(line, scalar(&value, style)), anchor_id)
            }
            Event::Alias { anchor_id, .. } => {
                let inside = || Place::line(file, line).error("an alias is inside its own anchor");
                (anchors.get(&anchor_id).cloned().ok_or_else(inside)?, 0)
            }
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                open.push(Open { line, anchor: anchor_id, children: Vec::new() });
                continue;
            }
            Event::SequenceEnd { .. } => {
                let Some(list) = open.pop() else { continue };
                (Node::new(list.line, Value::List(list.children)), list.anchor)
            }
            Event::MappingEnd { .. } => {
                let Some(map) = open.pop() else { continue };
                (Node::new(map.line, Value::Map(entries(&map.children, file)?)), map.anchor)
            }
            _ => continue,
        };
        if node.depth > MAX_DEPTH {
            let message = format!("nested more than {MAX_DEPTH} levels deep");
            return Err(Place::line(file, line).error(message));
        }
        if anchor != 0 {
            anchors.insert(anchor, Rc::clone(&node));
        }
        open.last_mut().map_or(&mut documents, |parent| &mut parent.children).push(node);
    }
    Ok(documents)
}

/// Plainer words than the parser's, for what people often leave on a line.
fn likely_cause(line: &str) -> Option<&'static str> {
    match line.trim_start_matches(' ') {
        line if line.starts_with('\t') => Some("indent with spaces, not tabs"),
        line if line.starts_with("```") => Some("remove the Markdown code fence"),
        _ => None,
    }
}

fn scalar(text: &str, style: ScalarStyle) -> Value {
    match (style, text) {
        (ScalarStyle::Plain { .. }, "" | "~") => Value::Blank,
        (ScalarStyle::Plain { .. }, "null" | "Null" | "NULL") => Value::Null,
        _ => Value::Text(text.to_owned()),
    }
}

/// Pairs keys with values. A mapping's own keys outrank merged ones, and earlier merges later ones.
fn entries(children: &[Rc<Node>], file: &Path) -> Result<Vec<Entry>, Error> {
    let mut entries = Vec::new();
    let mut seen = HashSet::new();
    let mut merged = Vec::new();
    for pair in children.chunks_exact(2) {
        let (line, node) = (pair[0].line, &pair[1]);
        // No field of a config has a key that is not text.
        let Value::Text(key) = &pair[0].value else { continue };
        if key == "<<" {
            let sources = match &node.value {
                Value::List(items) => items.as_slice(),
                _ => std::slice::from_ref(node),
            };
            if !sources.iter().all(|source| matches!(source.value, Value::Map(_))) {
                let message = "`<<` takes a mapping or a list of them, such as `<<: *common`";
                return Err(Place::line(file, line).error(message));
            }
            merged.extend(sources.iter().flat_map(|source| source.entries()));
        } else if seen.insert(key) {
            entries.push(Entry { key: key.clone(), line, node: Rc::clone(node) });
        } else {
            let key = quote_key(key);
            let message = format!("{key} is written twice here; is a list item's `-` missing?");
            return Err(Place::line(file, line).error(message));
        }
    }
    entries.extend(merged.into_iter().filter(|entry| seen.insert(&entry.key)).cloned());
    Ok(entries)
}
