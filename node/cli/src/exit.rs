//! The exit statuses, which scripts rely on.

use mesh_api::{Failure, FailureKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Done = 0,
    Error = 1,
    BadInput = 2,
    RolledBack = 3,
    Halted = 4,
    TimedOut = 5,
    Refused = 6,
    Superseded = 7,
    Interrupted = 130,
}

/// An error that exits with [`Exit::BadInput`].
pub fn invalid(why: impl Into<String>) -> anyhow::Error {
    FailureKind::Invalid.because(why).into()
}

/// `None` if `error` is not a [`Failure`], such as when the node could not be reached.
pub fn failure_kind(error: &anyhow::Error) -> Option<FailureKind> {
    error.downcast_ref::<Failure>().map(|failure| failure.kind)
}

pub fn exit_for(error: &anyhow::Error) -> Exit {
    match failure_kind(error) {
        Some(FailureKind::Invalid) => Exit::BadInput,
        Some(FailureKind::Refused | FailureKind::Removing | FailureKind::NoQuorum) => Exit::Refused,
        None if error.is::<mesh_compose::Error>() => Exit::BadInput,
        _ => Exit::Error,
    }
}
