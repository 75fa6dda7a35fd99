//! Events: the mesh's recent history, stored as data and put into words when it is read.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{CatalogEvent, PlanEvent};
use crate::{codec::Since, ids::ServiceName, text, time::Timestamp, words::words};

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

words! {
    /// The alerts that a webhook can subscribe to.
    AlertKind {
        Rollback = "rollback",
        /// It was aborted, or ended unstable.
        RolloutFailed = "rollout-failed",
        NodeLost = "node-lost",
        CrashLoop = "crash-loop",
        /// A scheduled run, or a task that will not be restarted.
        JobFailed = "job-failed",
        CertificateFailed = "certificate-failed",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// A sequence number, so that a follower can ask for later events.
    pub number: u64,
    pub at: Timestamp,
    pub kind: EventKind,
    pub service: Option<ServiceName>,
    pub message: String,
    /// Who gave the command that caused it.
    pub actor: Since<2, Option<String>>,
}

impl Event {
    /// The project that it is about, if any.
    pub fn project(&self) -> Option<&str> {
        if let Some(service) = &self.service {
            return Some(&service.project);
        }
        // A release's event has its project only in its wording, which is part of the stored
        // format.
        let mut words = self.message.split(' ');
        match (self.kind, words.next(), words.nth(1)) {
            (EventKind::Rollout, Some("release"), Some("of")) => words.next(),
            _ => None,
        }
    }
}

/// What an event or an alert says. `Display` puts it into words.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    /// Empty if there is `data`.
    text: String,
    data: Since<3, Option<EventData>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum EventData {
    Catalog(CatalogEvent),
    Plan(PlanEvent),
}

impl Message {
    /// For a catalog that does not have `Feature::TypedEvents`.
    pub fn text(text: &str) -> Self {
        Self { text: Text::from(text).0, data: Since(None) }
    }

    pub fn typed(data: EventData) -> Self {
        Self { text: String::new(), data: Since(Some(data)) }
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.data {
            Some(EventData::Catalog(event)) => event.fmt(f),
            Some(EventData::Plan(event)) => event.fmt(f),
            None => self.text.fmt(f),
        }
    }
}

/// A name or a reason in an event. It is clipped, which bounds the event's size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Text(String);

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
