//! Reads the file format's types from a YAML tree.
//!
//! Variables are expanded, and scalars typed, only for the fields that are read. Every fault gets
//! the line and the path of its field.

use std::cell::RefCell;
use std::fmt;
use std::str::FromStr;

use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use serde_json::json;

use crate::environment::Environment;
use crate::error::{Error, Place};
use crate::expand::{Expanded, expand, not_set};
use crate::keys::{self, Unknown};
use crate::suggest::{choices, fold, quote};
use crate::yaml::{Node, Value};

/// Other names for the values of enums, without case or punctuation.
const SYNONYMS: [(&str, &str); 5] = [
    ("trtllm", "tensorrtllm"),
    ("trtllmserve", "tensorrtllm"),
    ("amdatom", "atom"),
    ("openai", "openaicompatible"),
    ("llamaserver", "llamacpp"),
];

/// Reads a `T` from `node`, and gives the warnings about keys that were ignored.
pub(crate) fn decode<T: DeserializeOwned>(
    node: &Node,
    place: Place,
    environment: &dyn Environment,
) -> Result<(T, Vec<String>), Error> {
    let warnings = RefCell::default();
    let unknown = Unknown::Ignore;
    let decoder = Decoder { node, place: place.clone(), unknown, environment, warnings: &warnings };
    let value = T::deserialize(decoder).map_err(|fault| fault.at(&place))?;
    Ok((value, warnings.into_inner()))
}

#[derive(Debug, thiserror::Error)]
enum Fault {
    /// Raised by a type that does not know where it is.
    #[error("{0}")]
    Loose(String),
    #[error(transparent)]
    Placed(#[from] Error),
}

impl Fault {
    fn at(self, place: &Place) -> Error {
        match self {
            Self::Loose(message) => place.error(message),
            Self::Placed(error) => error,
        }
    }
}

impl de::Error for Fault {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::Loose(message.to_string())
    }

    fn missing_field(field: &'static str) -> Self {
        Self::Loose(format!("needs the key `{field}`"))
    }
}

#[derive(Clone)]
struct Decoder<'a> {
    node: &'a Node,
    place: Place,
    unknown: Unknown,
    environment: &'a dyn Environment,
    warnings: &'a RefCell<Vec<String>>,
}

impl<'a> Decoder<'a> {
    fn child(&self, node: &'a Node, place: Place) -> Self {
        Self { node, place, ..*self }
    }

    /// Says what kind of value was found and not which, since it may be a credential.
    fn expected(&self, expected: &str) -> Fault {
        let found = match self.node.value {
            Value::Null | Value::Blank => "nothing",
            Value::Text(_) => "text",
            Value::List(_) => "a list",
            Value::Map(_) => "a mapping",
        };
        self.place.error(format!("expected {expected}, found {found}")).into()
    }

    fn expanded(&self) -> Option<Expanded> {
        let Value::Text(text) = &self.node.value else { return None };
        Some(expand(text, |name| self.environment.variable(name)))
    }

    fn unset(&self) -> Option<Fault> {
        Some(self.place.error(not_set(&self.expanded()?.unset?)).into())
    }

    /// Reads a scalar that is not free text.
    fn scalar<T>(&self, expected: &str, read: impl Fn(&str) -> Option<T>) -> Result<T, Fault> {
        let text = self.expanded().ok_or_else(|| self.expected(expected))?.text;
        self.unset().map_or(Ok(()), Err)?;
        let wrong = || self.place.error(format!("expected {expected}, found {}", quote(&text)));
        Ok(read(text.trim()).ok_or_else(wrong)?)
    }

    fn whole<T: FromStr + fmt::Display>(&self, most: T) -> Result<T, Fault> {
        self.scalar(&format!("a whole number up to {most}"), |text| {
            text.strip_suffix(".0").unwrap_or(text).replace('_', "").parse().ok()
        })
    }

    fn fields(&self, known: &[&'static str]) -> Result<Vec<(&'a str, Self)>, Fault> {
        if !matches!(self.node.value, Value::Map(_)) {
            let shown: Vec<_> = keys::ours(known).take(4).collect();
            return Err(self.expected(&format!("a mapping with keys such as {}", shown.join(", "))));
        }
        let mut fields = Vec::new();
        for entry in self.node.entries() {
            let key = entry.key.as_str();
            if !known.contains(&key) {
                let place = Place { line: entry.line, ..self.place.clone() };
                let warning = self.unknown.judge(entry, self.node, known, &place)?;
                self.warnings.borrow_mut().extend(warning);
            } else if keys::is_given(entry, known) {
                let child = self.child(&entry.node, self.place.key(key, entry.line));
                fields.push((key, Self { unknown: self.unknown.below(key), ..child }));
            }
        }
        Ok(fields)
    }
}

impl<'de> Deserializer<'de> for Decoder<'_> {
    type Error = Fault;

    forward_to_deserialize_any! {
        i8 i16 i64 u8 f32 char str string bytes byte_buf unit unit_struct newtype_struct
        tuple tuple_struct identifier
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let text = match self.expanded() {
            Some(expanded) => expanded.text,
            None if matches!(self.node.value, Value::Blank | Value::Null) => String::new(),
            None => return Err(self.expected("one value")),
        };
        if text.contains(char::REPLACEMENT_CHARACTER) {
            return Err(self.place.error("is not valid UTF-8; save the file as UTF-8").into());
        }
        if text.starts_with(['“', '”', '„', '‘', '’']) {
            return Err(self.place.error("has curly quotes; use straight ones, or none").into());
        }
        visitor.visit_str(text.trim())
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_unit()
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let place = self.place.clone();
        Ok(visitor.visit_some(self).map_err(|fault| fault.at(&place))?)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_bool(self.scalar("true or false", |text| {
            match text.to_ascii_lowercase().as_str() {
                "true" | "yes" | "on" | "1" => Some(true),
                "false" | "no" | "off" | "0" => Some(false),
                _ => None,
            }
        })?)
    }

    fn deserialize_u16<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_u16(self.whole(u16::MAX)?)
    }

    fn deserialize_u32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_u32(self.whole(u32::MAX)?)
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_u64(self.whole(u64::MAX)?)
    }

    fn deserialize_i32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_i32(self.whole(i32::MAX)?)
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_f64(self.scalar("a number, such as 4 or 0.15", |text| {
            text.replace('_', "").parse().ok().filter(|number: &f64| number.is_finite())
        })?)
    }

    /// One bare value counts as a list of one.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let items = match &self.node.value {
            Value::List(items) => (items.iter().enumerate())
                .map(|(index, node)| self.child(node, self.place.item(index, node.line)))
                .collect(),
            Value::Text(_) => vec![self],
            _ => return Err(self.expected("a list, with `- ` before each item")),
        };
        visitor.visit_seq(SeqDeserializer::new(items.into_iter()))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let Value::Map(entries) = &self.node.value else {
            return Err(self.expected("a mapping of `key: value`"));
        };
        visitor.visit_map(MapDeserializer::new(entries.iter().map(|entry| {
            (entry.key.as_str(), self.child(&entry.node, self.place.key(&entry.key, entry.line)))
        })))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        let place = self.place.clone();
        let result = if name == "At" {
            visitor.visit_seq(PartsOfAt { next: 0, decoder: self })
        } else {
            visitor.visit_map(MapDeserializer::new(self.fields(known)?.into_iter()))
        };
        Ok(result.map_err(|fault| fault.at(&place))?)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        if name == "ShortOr" {
            let variant = if matches!(self.node.value, Value::Text(_)) { "Short" } else { "Full" };
            let pair = MapDeserializer::new([(variant, self)].into_iter());
            return visitor.visit_enum(MapAccessDeserializer::new(pair));
        }
        let expected = format!("one of {}", variants.join(", "));
        let written = self.scalar(&expected, |text| Some(text.to_owned()))?;
        let folded = fold(&written);
        let synonym = SYNONYMS.iter().find(|(other, _)| *other == folded);
        let meant = synonym.map_or(folded.as_str(), |(_, name)| name);
        let Some(variant) = variants.iter().find(|variant| fold(variant) == meant) else {
            let message =
                format!("unknown value {}; {}", quote(&written), choices(&written, variants));
            return Err(self.place.error(message).into());
        };
        visitor.visit_enum(variant.into_deserializer())
    }
}

impl IntoDeserializer<'_, Fault> for Decoder<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// Gives the fields of [`crate::value::At`] in their order.
struct PartsOfAt<'a> {
    next: usize,
    decoder: Decoder<'a>,
}

impl<'de> de::SeqAccess<'de> for PartsOfAt<'_> {
    type Error = Fault;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Fault> {
        self.next += 1;
        let Place { file, line, field } = &self.decoder.place;
        let part = match self.next {
            1 => json!({ "file": file.to_string_lossy(), "line": line, "field": field }),
            2 => json!(self.decoder.expanded().and_then(|expanded| expanded.unset)),
            _ => {
                // A value that does not parse for want of a variable is reported as that.
                let value = seed.deserialize(self.decoder.clone());
                return value.map(Some).map_err(|fault| self.decoder.unset().unwrap_or(fault));
            }
        };
        seed.deserialize(part).map(Some).map_err(de::Error::custom)
    }
}
