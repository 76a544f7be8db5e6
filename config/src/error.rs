//! What is wrong with a config, and where.

use std::fmt;
use std::path::{Path, PathBuf};

/// A config that cannot be used. Its message names the file, the line, the field and what is
/// accepted, and never quotes the file's text, which may hold a credential.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {message}")]
pub struct Error {
    place: Place,
    message: String,
    from_surroundings: bool,
}

impl Error {
    /// Marks a fault that lies in a variable or a file that the config names, not in its text.
    pub(crate) fn in_surroundings(self) -> Self {
        Self { from_surroundings: true, ..self }
    }

    pub(crate) fn is_in_surroundings(&self) -> bool {
        self.from_surroundings
    }
}

/// Where a value was written.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Deserialize)]
pub(crate) struct Place {
    pub(crate) file: PathBuf,
    /// From 1; 0 for the file as a whole.
    pub(crate) line: usize,
    /// The path of keys, such as `providers.models[0].name`.
    pub(crate) field: String,
}

impl Place {
    pub(crate) fn line(file: &Path, line: usize) -> Self {
        Self { file: file.to_owned(), line, field: String::new() }
    }

    pub(crate) fn whole(file: &Path) -> Self {
        Self::line(file, 0)
    }

    pub(crate) fn key(&self, key: &str, line: usize) -> Self {
        let dot = if self.field.is_empty() { "" } else { "." };
        Self { file: self.file.clone(), line, field: format!("{}{dot}{key}", self.field) }
    }

    pub(crate) fn item(&self, index: usize, line: usize) -> Self {
        Self { file: self.file.clone(), line, field: format!("{}[{index}]", self.field) }
    }

    pub(crate) fn error(&self, message: impl Into<String>) -> Error {
        Error { place: self.clone(), message: message.into(), from_surroundings: false }
    }

    /// The same form as an error, for what does not stop a config from loading.
    pub(crate) fn note(&self, message: impl Into<String>) -> String {
        self.error(message).to_string()
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.file.display())?;
        if self.line > 0 {
            write!(f, ":{}", self.line)?;
        }
        if !self.field.is_empty() {
            write!(f, ": {}", self.field)?;
        }
        Ok(())
    }
}
