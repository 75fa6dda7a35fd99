//! Events: the mesh's recent history, stored as data and put into words when it is read.

mod catalog;
mod plan;
mod table;

use std::time::Duration;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::{
    catalog::{CatalogEvent, MoveStep},
    plan::PlanEvent,
    table::{EventKind, Text},
};
use crate::{codec::Since, ids::ServiceName, time::Timestamp, words::words};

words! {
    /// The kinds of problem, and so the alerts that a webhook can subscribe to.
    AlertKind {
        Rollback = "rollback",
        /// It was aborted, or ended unstable.
        RolloutFailed = "rollout-failed",
        NodeLost = "node-lost",
        CrashLoop = "crash-loop",
        /// A scheduled run, or a task that will not be restarted.
        JobFailed = "job-failed",
        CertificateFailed = "certificate-failed",
        /// A backup failed or is overdue, or its verification failed.
        BackupFailed = "backup-failed" since 3,
        /// A volume has too few standby copies that are recent enough.
        StandbyBehind = "standby-behind" since 3,
        Failover = "failover" since 3,
        ApprovalNeeded = "approval-needed" since 3,
        /// No alert, but a sign of life for a monitor that alerts when it stops.
        Heartbeat = "heartbeat" since 3,
        /// No task is healthy, or a replicated service has no primary.
        ServiceDown = "service-down" since 3,
        /// Some tasks are not healthy, or a rollout cannot continue.
        ServiceDegraded = "service-degraded" since 3,
        RequestsFailing = "requests-failing" since 3,
        OutOfMemory = "out-of-memory" since 3,
        /// A task fits on no node.
        Unschedulable = "unschedulable" since 3,
        /// A scheduled service cannot run, because its data is on a lost node.
        ScheduleBlocked = "schedule-blocked" since 3,
        DiskFull = "disk-full" since 3,
        /// A node has lost its engine, or is flapping. A reboot shows as this, with no alert.
        NodeDegraded = "node-degraded" since 3,
        /// The mesh was without a quorum, which it can tell only once that is over.
        QuorumLost = "quorum-lost" since 3,
    }
}

impl AlertKind {
    /// How long a problem must last. `None` if its alert comes from the change that causes it.
    pub fn delay(self) -> Option<Duration> {
        use AlertKind::*;
        let seconds = match self {
            CrashLoop | OutOfMemory | RequestsFailing | DiskFull => 0,
            // Longer than a restart in place, or the handover of a primary.
            ServiceDown => 10,
            // Longer than a failover, or the stop of a task that frees the room.
            Unschedulable | ScheduleBlocked | NodeDegraded => 30,
            ServiceDegraded => 300,
            _ => return None,
        };
        Some(Duration::from_secs(seconds))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// A sequence number, so that a follower can ask for later events.
    pub number: u64,
    pub at: Timestamp,
    pub kind: EventKind,
    pub service: Option<ServiceName>,
    pub message: Message,
    /// Who gave the command that caused it.
    pub actor: Since<2, Option<String>>,
}

impl Event {
    /// The project that it is about, if any.
    pub fn project(&self) -> Option<&str> {
        if let Some(service) = &self.service {
            return Some(&service.project);
        }
        let data = &*self.message.data;
        if let Some(EventData::Catalog(CatalogEvent::ReleaseCreated(project, _))) = data {
            return Some(&project.0);
        }
        // Stored as text, a release's event has its project only in its frozen wording.
        let mut words = self.message.text.split(' ');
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

    pub fn data(&self) -> Option<&EventData> {
        self.data.as_ref()
    }

    /// For a message that another node made, which may have any length.
    #[must_use]
    pub fn clipped(&self) -> Self {
        Self { data: self.data.clone(), ..Self::text(&self.text) }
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
