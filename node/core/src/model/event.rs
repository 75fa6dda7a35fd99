//! The mesh's recent history, for people.

use serde::{Deserialize, Serialize};

use crate::{codec::Since, ids::ServiceName, time::Timestamp, words::words};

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
    /// What a webhook can be told of.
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
    /// Counts all events, so that a follower can ask for those after it.
    pub number: u64,
    pub at: Timestamp,
    pub kind: EventKind,
    pub service: Option<ServiceName>,
    pub message: String,
    /// Whose command caused it.
    pub actor: Since<2, Option<String>>,
}

impl Event {
    /// The project that it is about, if any.
    pub fn project(&self) -> Option<&str> {
        if let Some(service) = &self.service {
            return Some(&service.project);
        }
        // A release's event has its project only in its wording, which is part of the stored format.
        let mut words = self.message.split(' ');
        match (self.kind, words.next(), words.nth(1)) {
            (EventKind::Rollout, Some("release"), Some("of")) => words.next(),
            _ => None,
        }
    }
}
