//! What services and nodes have used, by the minute and by the hour.
//!
//! Each node keeps its own share: its tasks' CPU, memory and restarts, and its gateway's requests.
//! A reader adds the shares up. None of it passes through the catalog.

use std::{collections::BTreeMap, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    ids::ServiceName,
    model::{CatalogEvent, Event, EventData, PlanEvent, RunResult},
    signals::Traffic,
    time::{Timestamp, millis},
    words::words,
};

/// So that a storm of events does not fill the disk. `events` has the rest.
pub const MARKS_PER_PERIOD: usize = 1000;

words! {
    Step {
        Minute = "minute",
        Hour = "hour",
    }
}

impl Step {
    pub const fn length(self) -> Duration {
        Duration::from_secs(if matches!(self, Self::Minute) { 60 } else { 3600 })
    }

    pub const fn kept_for(self) -> Duration {
        Duration::from_secs(86_400 * if matches!(self, Self::Minute) { 2 } else { 30 })
    }

    /// The start of the step that `time` is in.
    pub fn floor(self, time: Timestamp) -> Timestamp {
        Timestamp(time.0 - time.0 % millis(self.length()))
    }

    /// The finest step that is kept for all the time `since`.
    pub fn covering(since: Timestamp, now: Timestamp) -> Self {
        let minutes = Self::Minute.kept_for() + Self::Minute.length();
        if now.since(since) <= minutes { Self::Minute } else { Self::Hour }
    }
}

/// One node's share of one step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Period {
    pub at: Timestamp,
    pub services: Vec<(ServiceName, ServiceFigures)>,
    pub host: Option<HostFigures>,
    pub marks: Vec<Mark>,
}

/// A figure that is not known is absent, and never zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServiceFigures {
    /// In millionths of a core.
    pub cpu: Option<u64>,
    pub memory_kib: Option<u64>,
    pub restarts: Option<u64>,
    pub traffic: Option<Traffic>,
    /// A bit for each minute of the hour in which a task ran. `cpu` and `memory_kib` are sums over
    /// those, so that a task which has moved counts once. See [`Self::mean`].
    pub minutes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostFigures {
    /// In millionths of a core.
    pub cpu: u64,
    pub cpus: u32,
    pub memory_bytes: u64,
    pub memory_total_bytes: u64,
    pub disk_bytes: u64,
    pub disk_total_bytes: u64,
}

words! {
    MarkKind {
        Deploy = "deploy",
        Rollback = "rollback",
        Failover = "failover",
        NodeLost = "node-lost",
        Problem = "problem",
        Recovery = "recovery",
    }
}

/// An event that may explain a change in the figures. Every node keeps every mark.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mark {
    pub at: Timestamp,
    pub subject: MarkSubject,
    pub kind: MarkKind,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum MarkSubject {
    Service(ServiceName),
    Node(String),
    /// Shown with every service and node, and so to every credential.
    Mesh,
}

/// A mark as users see it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct MarkView {
    pub at: Timestamp,
    pub kind: MarkKind,
    pub message: String,
}

impl Mark {
    pub fn of(event: &Event) -> Option<Self> {
        use {CatalogEvent as Catalog, PlanEvent as Plan};
        let mark = |subject, kind| {
            Some(Self { at: event.at, subject, kind, message: event.message.to_string() })
        };
        let (kind, node) = match event.message.data()? {
            EventData::Catalog(event) => match event {
                Catalog::ServiceCreated | Catalog::RollingOut(_) => (MarkKind::Deploy, None),
                Catalog::Undoing(_) | Catalog::RollingBackWithRelease(..) => {
                    (MarkKind::Rollback, None)
                }
                Catalog::FailedOver(..) => (MarkKind::Failover, None),
                Catalog::ProblemBegan(_) => (MarkKind::Problem, None),
                Catalog::ProblemEnded(..) => (MarkKind::Recovery, None),
                Catalog::QuorumRegained(..) => return mark(MarkSubject::Mesh, MarkKind::Problem),
                Catalog::NodeLost(node) => (MarkKind::NodeLost, Some(node)),
                Catalog::NodeBack(node) => (MarkKind::Recovery, Some(node)),
                Catalog::NodeUpgrading(node) => (MarkKind::Deploy, Some(node)),
                Catalog::NodeShuttingDown(node) => (MarkKind::Problem, Some(node)),
                _ => return None,
            },
            EventData::Plan(event) => match event {
                Plan::RollingBack(..) => (MarkKind::Rollback, None),
                Plan::Elected(..) | Plan::TaskRescheduled(..) => (MarkKind::Failover, None),
                Plan::RunEnded(_, RunResult::Failed, _) => (MarkKind::Problem, None),
                Plan::TaskAwaited(..) => (MarkKind::NodeLost, None),
                _ => return None,
            },
        };
        let subject = match node {
            Some(node) => MarkSubject::Node(node.to_string()),
            None => MarkSubject::Service(event.service.clone()?),
        };
        mark(subject, kind)
    }
}

impl ServiceFigures {
    /// Adds the share of another task or node.
    pub fn add(&mut self, other: &Self) {
        let sum = |a: Option<u64>, b| a.into_iter().chain(b).reduce(u64::saturating_add);
        self.cpu = sum(self.cpu, other.cpu);
        self.memory_kib = sum(self.memory_kib, other.memory_kib);
        self.restarts = sum(self.restarts, other.restarts);
        self.minutes |= other.minutes;
        other.traffic.iter().for_each(|it| self.traffic.get_or_insert_default().add(it));
    }

    /// The level that `cpu` or `memory_kib` stands for.
    pub fn mean(&self, sum: Option<u64>) -> Option<u64> {
        Some(sum? / u64::from(self.minutes.count_ones().max(1)))
    }

    /// Drops the digits that no quantile depends on, which are most of the stored bytes.
    pub fn round_latencies(&mut self) {
        const SIGNIFICANT_BITS: u32 = 3;
        let Some(Traffic { latency, .. }) = &mut self.traffic else { return };
        latency.total_micros = 0;
        for count in latency.counts.iter_mut().filter(|it| **it > 0) {
            let unit = 1 << (count.ilog2() + 1).saturating_sub(SIGNIFICANT_BITS);
            *count = count.saturating_add(unit / 2) / unit * unit;
        }
    }
}

impl Period {
    /// One period from several of one node.
    pub fn merged(at: Timestamp, parts: impl IntoIterator<Item = Self>) -> Self {
        let mut services = BTreeMap::<_, ServiceFigures>::new();
        let (mut hosts, mut marks) = (Vec::new(), Vec::new());
        for part in parts {
            let minute = 1 << (part.at.since(Step::Hour.floor(part.at)).as_secs() / 60);
            for (name, mut figures) in part.services {
                let sum = services.entry(name).or_default();
                if figures.minutes == 0 && figures.memory_kib.is_some() {
                    figures.minutes = minute;
                }
                // Two daemons have each written a part of this minute.
                if sum.minutes & figures.minutes != 0 {
                    (figures.cpu, figures.memory_kib) = (None, None);
                }
                sum.add(&figures);
            }
            hosts.extend(part.host);
            marks.extend(part.marks.into_iter().take(MARKS_PER_PERIOD.saturating_sub(marks.len())));
        }
        let mean = |figure: fn(&HostFigures) -> u64| {
            hosts.iter().map(figure).fold(0, u64::saturating_add) / hosts.len() as u64
        };
        let host = hosts.last().map(|last| HostFigures {
            cpu: mean(|it| it.cpu),
            memory_bytes: mean(|it| it.memory_bytes),
            disk_bytes: mean(|it| it.disk_bytes),
            ..*last
        });
        Self { at, services: services.into_iter().collect(), host, marks }
    }
}

/// Which history is wanted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Query {
    pub since: Timestamp,
    pub until: Timestamp,
    pub step: Step,
    pub of: Selection,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Selection {
    Nodes,
    /// By name, so that a removed service is found too.
    Services {
        project: Option<String>,
        name: Option<String>,
    },
}

impl Query {
    fn wants(&self, service: &ServiceName) -> bool {
        let Selection::Services { project, name } = &self.of else { return false };
        project.as_ref().is_none_or(|it| *it == service.project)
            && name.as_ref().is_none_or(|it| *it == service.name)
    }

    pub fn wants_mark(&self, mark: &Mark) -> bool {
        let is_about = match &mark.subject {
            MarkSubject::Service(name) => self.wants(name),
            MarkSubject::Node(_) => self.of == Selection::Nodes,
            MarkSubject::Mesh => true,
        };
        is_about && self.covers(mark.at)
    }

    /// Whether the step that `time` is in overlaps the time asked for.
    pub fn covers(&self, time: Timestamp) -> bool {
        (self.step.floor(self.since)..=self.until).contains(&self.step.floor(time))
    }

    pub fn narrow(&self, period: &mut Period) {
        period.services.retain(|(name, _)| self.wants(name));
        period.services.shrink_to_fit();
        period.marks.retain(|it| self.wants_mark(it));
        period.host.take_if(|_| self.of != Selection::Nodes);
    }
}

/// Part of a node's answer, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Page {
    pub periods: Vec<Period>,
    /// The `since` with which to ask for the rest.
    pub next: Option<Timestamp>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        codec::Since,
        model::{EventKind, Message},
    };

    #[test]
    fn a_volumes_failover_is_marked_for_its_service_alone() {
        let (at, db) = (Timestamp(0), ServiceName::new("shop", "db"));
        let subject = |service| {
            let failover =
                CatalogEvent::FailedOver("rows".into(), "a".into(), "b".into(), at, Duration::ZERO);
            let (kind, message) = (EventKind::Mesh, Message::typed(EventData::Catalog(failover)));
            let event = Event { number: 1, at, kind, service, message, actor: Since(None) };
            Mark::of(&event).map(|it| it.subject)
        };
        assert_eq!(subject(Some(db.clone())), Some(MarkSubject::Service(db)));
        assert_eq!(subject(None), None);
    }
}
