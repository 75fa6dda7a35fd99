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

    pub fn error(&self, message: impl Into<String>) -> Error {
        Error { at: Some(self.clone()), message: message.into() }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{}{message}", at.as_ref().map(|at| format!("{at}: ")).unwrap_or_default())]
pub struct Error {
    pub at: Option<Position>,
    pub message: String,
}

impl Error {
    pub(crate) fn plain(message: impl Into<String>) -> Self {
        Self { at: None, message: message.into() }
    }

    /// Blames `position` if nothing more exact is known.
    pub(crate) fn or_at(mut self, position: &Position) -> Self {
        self.at.get_or_insert_with(|| position.clone());
        self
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
