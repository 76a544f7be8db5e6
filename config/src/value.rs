//! The kinds of value that the file format's fields hold.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::StrDeserializer;
use serde::de::{self, DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer};

use crate::error::{Error, Place};
use crate::expand::not_set;
use crate::suggest::quote;

/// A value and where it was written. The decoder knows this type by its name.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct At<T> {
    pub(crate) place: Place,
    /// A variable that the value needs and that is not set.
    pub(crate) unset: Option<String>,
    pub(crate) value: T,
}

pub(crate) type Text = At<String>;

impl<T> At<T> {
    pub(crate) fn error(&self, message: impl Into<String>) -> Error {
        self.place.error(message)
    }

    pub(crate) fn note(&self, message: impl Into<String>) -> String {
        self.place.note(message)
    }
}

impl Text {
    /// The text, which must be all there.
    pub(crate) fn required(&self) -> Result<&str, Error> {
        match &self.unset {
            Some(variable) => Err(self.error(not_set(variable)).in_surroundings()),
            None if self.value.is_empty() => Err(self.error("is empty; give it a value")),
            None if self.value.contains(char::is_control) => {
                Err(self.error("holds a line break or another control character"))
            }
            None => Ok(&self.value),
        }
    }

    pub(crate) fn owned(&self) -> Result<String, Error> {
        self.required().map(str::to_owned)
    }

    /// Reads the text with `parse`, whose error says what is accepted.
    pub(crate) fn parse<T>(&self, parse: impl Fn(&str) -> Result<T, String>) -> Result<T, Error> {
        parse(self.required()?).map_err(|message| self.error(message))
    }
}

impl<T: Copy + Default + PartialEq> At<T> {
    /// The number, for a field where 0 means nothing.
    pub(crate) fn positive(&self) -> Result<T, Error> {
        if self.value == T::default() {
            return Err(self.error("expected 1 or more, found 0"));
        }
        Ok(self.value)
    }
}

impl<T> At<Vec<T>> {
    /// The items, for a field where none would match nothing.
    pub(crate) fn not_empty(&self) -> Result<&[T], Error> {
        if self.value.is_empty() {
            return Err(self.error("is empty; list at least one, or remove the key"));
        }
        Ok(&self.value)
    }
}

impl<T> Deref for At<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: JsonSchema> JsonSchema for At<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        generator.subschema_for::<T>()
    }
}

/// A mapping, or one line of text that stands for it. The decoder knows this type by its name.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[schemars(untagged, inline, description = "")]
pub(crate) enum ShortOr<T> {
    Short(Text),
    Full(T),
}

/// Implements `JsonSchema` for a type whose schema is written out.
macro_rules! written_schema {
    ($type:ident, $schema:tt) => {
        impl JsonSchema for $type {
            fn schema_name() -> Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!($schema)
            }
        }
    };
}

/// A length of time, with its unit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Period(pub(crate) Duration);

written_schema!(Period, {
    "type": "string",
    "pattern": "^([0-9.]+ ?[a-zµ]+ ?)+$|\\$",
    "examples": ["250ms", "5s", "1m30s"],
});

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        humantime::parse_duration(&text).map(Self).map_err(|_| {
            let expected = "expected a duration with a unit, such as `250ms`, `5s` or `1m30s`";
            de::Error::custom(format!("{expected}, found {}", quote(&text)))
        })
    }
}

pub(crate) const MILLISECOND: Duration = Duration::from_millis(1);
const LONGEST_PERIOD: Duration = Duration::from_secs(24 * 60 * 60);

/// The period, if one is written. It must be from `shortest` to a day.
pub(crate) fn period(
    written: &Option<At<Period>>,
    shortest: Duration,
) -> Result<Option<Duration>, Error> {
    match written {
        Some(at) if (shortest..=LONGEST_PERIOD).contains(&at.value.0) => Ok(Some(at.value.0)),
        Some(at) => Err(at.error(format!("expected from {}ms to 24h", shortest.as_millis()))),
        None => Ok(None),
    }
}

/// The same, in milliseconds.
pub(crate) fn millis(
    written: &Option<At<Period>>,
    shortest: Duration,
) -> Result<Option<u64>, Error> {
    Ok(period(written, shortest)?.map(|period| period.as_millis() as u64))
}

/// Text that is often written as a bare number, such as a port or a label's value.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub(crate) struct Word(pub(crate) Text);

written_schema!(Word, { "type": ["string", "integer", "boolean"] });

/// A value that is the semantic router's business.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub(crate) struct Foreign(IgnoredAny);

written_schema!(Foreign, { "description": "Read by the semantic router, not by warmroute." });

/// The schema of an enum that has none of its own, made from the names that it deserializes from.
pub(crate) struct Names<T>(PhantomData<T>);

impl<T: DeserializeOwned> JsonSchema for Names<T> {
    fn schema_name() -> Cow<'static, str> {
        std::any::type_name::<T>().rsplit("::").next().unwrap_or_default().into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let refusal = T::deserialize(StrDeserializer::<Expected>::new("")).err();
        json_schema!({ "type": "string", "enum": refusal.map(|expected| expected.0) })
    }
}

/// The keys of a struct of the file format.
pub(crate) fn keys_of<T: DeserializeOwned>() -> &'static [&'static str] {
    let unknown_key = de::value::MapDeserializer::<_, Expected>::new([("", "")].into_iter());
    T::deserialize(unknown_key).err().map_or(&[], |expected| expected.0)
}

/// Catches the names that serde lists when it refuses one.
#[derive(Debug, thiserror::Error)]
#[error("expected one of {0:?}")]
struct Expected(&'static [&'static str]);

impl de::Error for Expected {
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self(&[])
    }

    fn unknown_variant(_: &str, expected: &'static [&'static str]) -> Self {
        Self(expected)
    }

    fn unknown_field(_: &str, expected: &'static [&'static str]) -> Self {
        Self(expected)
    }
}
