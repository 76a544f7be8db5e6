//! The keys that a semantic router's listeners ask of clients. Its own Envoy checks them, and the
//! gateway takes that Envoy's place.

use crate::credentials::Sources;
use crate::decode::decode;
use crate::error::{Error, Place};
use crate::load::Loader;
use crate::resolved::{Gateway, Secret};
use crate::value::Text;
use crate::yaml::{Node, Value};

/// One entry of a listener's `api_keys` or `api_key_files`.
pub(crate) enum ListenerKey {
    Literal(Text),
    File(Text),
    Malformed(Error),
}

impl Loader<'_> {
    /// Reads the tree itself, so that whatever else `listeners` holds cannot stop a load.
    pub(crate) fn find_listener_keys(&mut self, config: &Node, top: &Place) {
        let Some(entry) = config.get("listeners") else { return };
        let Value::List(listeners) = &entry.node.value else { return };
        for (index, listener) in listeners.iter().enumerate() {
            let at = top.key(&entry.key, entry.line).item(index, listener.line);
            for field in listener.entries() {
                let kind = match (field.key.as_str(), &field.node.value) {
                    (_, Value::Null | Value::Blank) => continue,
                    ("api_keys", _) => ListenerKey::Literal,
                    ("api_key_files", _) => ListenerKey::File,
                    _ => continue,
                };
                let place = at.key(&field.key, field.line);
                match decode::<Vec<Text>>(&field.node, place, self.environment) {
                    Ok((texts, _)) => self.listener_keys.extend(texts.into_iter().map(kind)),
                    Err(error) => self.listener_keys.push(ListenerKey::Malformed(error)),
                }
            }
        }
    }

    /// Has `gateway` require the listeners' keys. One that cannot be read is left out, and the
    /// gateway stays closed even if none is left.
    pub(crate) fn adopt_listener_keys(&mut self, gateway: &mut Gateway) {
        for key in std::mem::take(&mut self.listener_keys) {
            gateway.requires_key = true;
            match self.listener_key(key) {
                Ok(keys) => gateway.api_keys.extend(keys),
                Err(error) => self.warnings.push(format!("{error}; clients with this key get 401")),
            }
        }
    }

    fn listener_key(&mut self, key: ListenerKey) -> Result<Vec<Secret>, Error> {
        let none = Sources { literal: &[], variable: None, file: None };
        match key {
            ListenerKey::Literal(text) => self.keys(Sources { literal: &[text], ..none }),
            ListenerKey::File(text) => self.keys(Sources { file: Some(&text), ..none }),
            ListenerKey::Malformed(error) => Err(error),
        }
    }
}
