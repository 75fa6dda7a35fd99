//! Remembering why a step that is retried has failed.

/// An error with its causes, in a form that can be stored and compared.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct SetupError(String);

impl From<anyhow::Error> for SetupError {
    fn from(error: anyhow::Error) -> Self {
        Self(format!("{error:#}"))
    }
}

/// The error of the latest attempt, if it failed.
#[derive(Default)]
pub struct LastError(pub Option<SetupError>);

impl LastError {
    /// Returns the error if it differs from the last, so that a lasting failure is logged once.
    pub fn replace(&mut self, error: Option<impl Into<SetupError>>) -> Option<&SetupError> {
        let before = std::mem::replace(&mut self.0, error.map(Into::into));
        self.0.as_ref().filter(|_| self.0 != before)
    }
}
