//! Problems in files, and where they are.

use std::{fmt, path::Path, sync::Arc};

#[derive(Clone, Debug, PartialEq)]
pub struct Position {
    pub file: Arc<Path>,
    /// Where a relative path that is written here starts.
    pub(crate) base: Arc<Path>,
    /// From 1, as is `column`.
    pub line: usize,
    pub column: usize,
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.file.display(), self.line, self.column)
    }
}

impl Position {
    pub(crate) fn in_file(file: &Path, line: usize, column: usize) -> Self {
        Self { file: file.into(), base: file.parent().unwrap_or(file).into(), line, column }
    }

    pub(crate) fn warning(&self, message: impl Into<String>) -> Warning {
        Warning { at: self.clone(), message: message.into() }
    }

    pub fn error(&self, message: impl ToString) -> Error {
        Error::new(message).or_at(self)
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Shown as "compose.yaml:5:9: services.web.ports: MESSAGE".
#[derive(Debug, thiserror::Error)]
pub struct Error {
    at: Option<Position>,
    /// The keys that lead to the value, outermost first.
    keys: Vec<String>,
    pub message: String,
}

impl Error {
    pub fn new(message: impl ToString) -> Self {
        Self { at: None, keys: Vec::new(), message: message.to_string() }
    }

    /// Points to `position`, unless a more exact one is known.
    pub(crate) fn or_at(mut self, position: &Position) -> Self {
        self.at.get_or_insert_with(|| position.clone());
        self
    }

    pub(crate) fn within(mut self, key: &str) -> Self {
        self.keys.insert(0, key.into());
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.at.iter().try_for_each(|at| write!(f, "{at}: "))?;
        if !self.keys.is_empty() {
            write!(f, "{}: ", self.keys.join("."))?;
        }
        f.write_str(&self.message)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Warning {
    pub at: Position,
    pub message: String,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.at, self.message)
    }
}
