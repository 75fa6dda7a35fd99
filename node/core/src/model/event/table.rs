//! The parts that a table of events is made of.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{text, words::words};

const MAX_TEXT_BYTES: usize = 1024;

words! {
    EventKind {
        Node = "node",
        Service = "service",
        Rollout = "rollout",
        Task = "task",
        Binding = "binding",
        Policy = "policy",
        Mesh = "mesh",
    }
}

/// A name or a reason in an event. It is clipped, also when decoded, to bound the event's size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "String")]
pub struct Text(pub(super) String);

impl<T: AsRef<str>> From<T> for Text {
    fn from(text: T) -> Self {
        Self(text::clip(text.as_ref(), MAX_TEXT_BYTES))
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Declares an enum of events from rows of `KIND Variant(field: Type, ..) => "wording", args..;`.
///
/// The wording may change in any version. The variants and their fields are stored, so once their
/// level is released, a new row goes at the end and needs a new level.
macro_rules! events {
    ($(#[$doc:meta])* $name:ident {
        $($kind:ident $variant:ident $(($($field:ident: $type:ty),+))? => $($words:expr),+;)+
    }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($variant $(($($type),+))?,)+
        }

        impl $name {
            pub fn kind(&self) -> $crate::model::EventKind {
                match self {
                    $(Self::$variant { .. } => $crate::model::EventKind::$kind,)+
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match self {
                    $(Self::$variant $(($($field),+))? => write!(f, $($words),+),)+
                }
            }
        }
    };
}
pub(super) use events;
