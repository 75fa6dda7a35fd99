//! What the catalog answers to a command.

use std::fmt::Display;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    ids::{Index, RevisionNo, ServiceId, ServiceName},
    model::Service,
    text,
    words::words,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub index: Index,
    pub services: Vec<Submission>,
}

/// What a command did to one service, and what to wait for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Submission {
    pub id: ServiceId,
    pub name: ServiceName,
    pub effect: Effect,
    pub rollout: Index,
    pub revision: RevisionNo,
    pub changes: Vec<String>,
}

words! {
    Effect {
        Create = "create",
        Update = "update",
        /// Only settings that need no restart have changed.
        Reconfigure = "reconfigure",
        /// The same revision is rolled out again.
        Retry = "retry",
        Nothing = "unchanged",
    }
}

/// Why a command changed nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Rejection {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Refused(String),
    #[error("{} is being removed; wait for that to finish", text::list(.0))]
    Removing(Vec<ServiceName>),
    /// The command was made for a state that has since changed. Making it again may succeed.
    #[error("{0}")]
    Outdated(String),
    #[error("another supervisor has taken over")]
    Deposed,
}

pub type Result<T, E = Rejection> = std::result::Result<T, E>;
pub type Verdict = Result<Receipt>;

impl Service {
    pub fn submission(&self, effect: Effect, changes: Vec<String>) -> Submission {
        Submission {
            id: self.id,
            name: self.name.clone(),
            effect,
            rollout: self.rollout.id,
            revision: self.rollout.target,
            changes,
        }
    }
}

impl Rejection {
    /// `listing` is the subcommand that lists the things of this `kind`.
    pub fn not_found(kind: impl Display, name: &str, listing: &str) -> Self {
        Self::NotFound(format!("there is no {kind} `{name}`; `meshnode {listing}` lists them"))
    }

    pub(crate) fn invalid(service: &ServiceName, why: impl Display) -> Self {
        Self::Invalid(format!("{service}: {why}"))
    }
}

/// Returns early with a [`Rejection`] of the given kind.
macro_rules! reject {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::catalog::Rejection::$kind(format!($($message)+)))
    };
}

/// Returns early with a [`Rejection::Refused`].
macro_rules! refuse {
    ($($message:tt)+) => { $crate::catalog::reject!(Refused, $($message)+) };
}
pub(crate) use {refuse, reject};
