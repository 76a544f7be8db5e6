//! Finds the config in a file: bare, under `config:` in Helm values, or in a ConfigMap.

use std::path::Path;
use std::rc::Rc;

use crate::error::{Error, Place};
use crate::suggest::{closest, quote_key};
use crate::yaml::{self, Node, Value};

const SECTIONS: [&str; 2] = ["providers", "warmroute"];

/// The one config in `text`, and its place.
pub(crate) fn find(text: &str, file: &Path) -> Result<(Rc<Node>, Place), Error> {
    let documents = yaml::parse(text, file, 0)?;
    let mut found = Vec::new();
    for document in &documents {
        found.extend(configs_in(document, file)?);
    }
    if let [(_, first), (_, second), ..] = found.as_slice() {
        let message = format!("a second config, after the one on line {}; keep one", first.line);
        return Err(second.error(message));
    }
    found.pop().ok_or_else(|| nothing_in(&documents, file))
}

fn is_config(node: &Node) -> bool {
    // A semantic-router file need not have `providers`; an overlay may still import it.
    SECTIONS.iter().any(|section| node.get(section).is_some())
        || (node.get("version").is_some() && node.get("routing").is_some())
}

fn configs_in(document: &Rc<Node>, file: &Path) -> Result<Vec<(Rc<Node>, Place)>, Error> {
    let top = Place::line(file, document.line);
    let helm = document.get("config").filter(|entry| is_config(&entry.node));
    if let Some(config) = helm.filter(|_| document.get("providers").is_none()) {
        if let Some(outside) = document.get("warmroute") {
            let message = "in Helm values this belongs under `config:`, beside `providers:`";
            return Err(top.key("warmroute", outside.line).error(message));
        }
        return Ok(vec![(Rc::clone(&config.node), top.key("config", config.line))]);
    }
    if is_config(document) {
        return Ok(vec![(Rc::clone(document), top)]);
    }
    let mut found = Vec::new();
    for entry in document.get("data").map_or(&[][..], |data| data.node.entries()) {
        let Value::Text(text) = &entry.node.value else { continue };
        if !entry.key.ends_with(".yaml") && !entry.key.ends_with(".yml") {
            continue;
        }
        // A block scalar starts on the line after its key.
        let inner = yaml::parse(text, file, entry.line)?;
        let configs = inner.into_iter().filter(|node| is_config(node));
        found.extend(configs.map(|node| (node, Place::line(file, entry.line + 1))));
    }
    Ok(found)
}

fn nothing_in(documents: &[Rc<Node>], file: &Path) -> Error {
    const SHAPE: &str = "a config has `providers:` with a list of `models:`, at the top level, \
        under `config:` in Helm values, or in a ConfigMap's `config.yaml`";
    let Some(first) = documents.iter().find(|node| !matches!(node.value, Value::Blank)) else {
        return Place::line(file, 1).error(format!("the file is empty; {SHAPE}"));
    };
    let nested = first.get("config").map_or(&[][..], |config| config.node.entries());
    for entry in first.entries().iter().chain(nested) {
        if let Some(section) = closest(&entry.key, SECTIONS) {
            let message =
                format!("unknown key {}; did you mean `{section}`?", quote_key(&entry.key));
            return Place::line(file, entry.line).error(message);
        }
    }
    Place::line(file, first.line).error(format!("no `providers:` key; {SHAPE}"))
}
