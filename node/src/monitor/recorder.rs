//! Turning readings into the minutes of the history.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant, UNIX_EPOCH},
};

use mesh_core::{
    catalog::Catalog,
    history::{HostFigures, MARKS_PER_PERIOD, Mark, Period, ServiceFigures, Step},
    ids::{ServiceId, ServiceName, TaskId},
    signals::Traffic,
    time::{Timestamp, millis},
};
use mesh_history::{Store, Writer};
use mesh_os::clock;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::host;
use crate::agent::{AgentHandle, TaskRun};

/// The history stops before it takes the last of a disk from a task.
const RESERVED_BYTES: u64 = 64 << 20;
/// CPU time is counted in ticks of 10 ms, so a rate over less than this would be noise.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);

pub struct Recorder {
    /// The one that is under way.
    pub minute: Timestamp,
    writer: Arc<Mutex<Writer>>,
    last: Reading,
    /// The number of the last event that has been looked at for marks.
    marked: u64,
    is_failing: bool,
}

struct Reading {
    at: Instant,
    /// With the CPU time and resident bytes of those that have a process.
    tasks: BTreeMap<TaskId, (TaskRun, Option<(Duration, u64)>)>,
    host: Option<(HostFigures, Duration)>,
    /// In the first reading, the tasks whose keepers had not answered yet. They may be days old.
    unseen: BTreeSet<TaskId>,
}

impl Reading {
    async fn take(agent: &AgentHandle) -> Self {
        let (runs, data) = (agent.runs().await, agent.host.data.clone());
        let read = move || {
            let usages = mesh_keeper::usages(&runs.iter().filter_map(|it| it.pid).collect());
            let usage = |it: &TaskRun| usages.get(&it.pid?).copied();
            let tasks = runs.into_iter().map(|it| (it.task, (usage(&it), it)));
            let tasks = tasks.map(|(task, (usage, run))| (task, (run, usage))).collect();
            (tasks, host::disk(data.path()).and_then(|it| host::figures(&it)))
        };
        let (tasks, host) = spawn_blocking(read).await.unwrap_or_default();
        Self { at: Instant::now(), tasks, host, unseen: BTreeSet::new() }
    }

    /// In millionths of a core.
    fn cpu_since(&self, earlier: &Self, used: Duration) -> Option<u64> {
        let interval = Some(self.at - earlier.at).filter(|it| *it >= SHORTEST_INTERVAL)?;
        Some((used.div_duration_f64(interval) * 1e6) as u64)
    }

    fn services_since(&self, earlier: &Self) -> BTreeMap<ServiceName, ServiceFigures> {
        let mut services = BTreeMap::<_, ServiceFigures>::new();
        for (task, (run, usage)) in &self.tasks {
            let is_late = earlier.unseen.contains(task);
            let before = if is_late { &self.tasks } else { &earlier.tasks }.get(task);
            let same_process = before.filter(|(it, _)| it.pid == run.pid).and_then(|(_, it)| *it);
            let used =
                usage.map(|(time, _)| time.saturating_sub(same_process.unwrap_or_default().0));
            let restarts = run.restarts.saturating_sub(before.map_or(0, |(it, _)| it.restarts));
            services.entry(run.service.clone()).or_default().add(&ServiceFigures {
                cpu: used.filter(|_| !is_late).and_then(|it| self.cpu_since(earlier, it)),
                memory_kib: usage.map(|(_, bytes)| bytes >> 10),
                restarts: Some(restarts.into()),
                ..ServiceFigures::default()
            });
        }
        services
    }

    fn host_since(&self, earlier: &Self) -> Option<HostFigures> {
        let ((figures, time), (_, before)) = self.host.zip(earlier.host)?;
        Some(HostFigures { cpu: self.cpu_since(earlier, time.saturating_sub(before))?, ..figures })
    }
}

impl Recorder {
    pub async fn start(agent: &AgentHandle, store: &Store) -> Self {
        let written = store.written_at().and_then(|it| it.duration_since(UNIX_EPOCH).ok());
        let (written, catalog) =
            (Timestamp(written.map_or(0, millis)), agent.host.replica.catalog());
        let mut last = Reading::take(agent).await;
        let tasks = catalog.services.values().flat_map(|it| it.tasks.values());
        let own = tasks.filter(|it| it.node == Some(agent.host.me)).map(|it| it.id);
        last.unseen = own.filter(|it| last.tasks.get(it).is_none_or(|it| it.1.is_none())).collect();
        Self {
            minute: Step::Minute.floor(clock::wall()),
            writer: Arc::new(Writer::new(store.clone()).into()),
            last,
            marked: catalog.events.iter().rfind(|it| it.at < written).map_or(0, |it| it.number),
            is_failing: false,
        }
    }

    /// Writes the minute that was under way, and begins the next.
    pub async fn record(&mut self, agent: &AgentHandle, traffic: BTreeMap<ServiceId, Traffic>) {
        let at = std::mem::replace(&mut self.minute, Step::Minute.floor(clock::wall()));
        let earlier = std::mem::replace(&mut self.last, Reading::take(agent).await);
        let catalog = agent.host.replica.catalog();
        let mut services = self.last.services_since(&earlier);
        add_traffic(&catalog, &mut services, traffic);

        let host = self.last.host_since(&earlier);
        if host.is_some_and(|it| it.disk_total_bytes - it.disk_bytes < RESERVED_BYTES) {
            return;
        }
        let marks = self.take_marks(&catalog);
        let period = Period { at, services: services.into_iter().collect(), host, marks };
        let writer = self.writer.clone();
        let written = spawn_blocking(move || writer.lock().append(period)).await;
        let error = written.ok().and_then(Result::err);
        let was_failing = std::mem::replace(&mut self.is_failing, error.is_some());
        if let Some(error) = error.filter(|_| !was_failing) {
            tracing::warn!("cannot write the history for `stats --since`: {error}");
        }
    }

    fn take_marks(&mut self, catalog: &Catalog) -> Vec<Mark> {
        let newest = catalog.events.last().map_or(0, |it| it.number);
        let marked = std::mem::replace(&mut self.marked, newest);
        let new = catalog.events.iter().rev().take_while(|it| it.number > marked);
        new.filter_map(|it| Mark::of(it)).take(MARKS_PER_PERIOD).collect()
    }
}

fn add_traffic(
    catalog: &Catalog,
    services: &mut BTreeMap<ServiceName, ServiceFigures>,
    traffic: BTreeMap<ServiceId, Traffic>,
) {
    // A service that takes HTTP has had no requests. Of any other, that is not known.
    for (name, figures) in services.iter_mut() {
        let networking = catalog.service_named(name).map(|it| &it.target().networking);
        let takes_http =
            networking.is_some_and(|it| !it.ingress.is_empty() || !it.http_ports.is_empty());
        figures.traffic = takes_http.then(Traffic::default);
    }
    for (service, traffic) in traffic {
        if let Some(service) = catalog.services.get(&service) {
            services.entry(service.name.clone()).or_default().traffic = Some(traffic);
        }
    }
}
