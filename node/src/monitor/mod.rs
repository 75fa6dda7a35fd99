//! Watching this node: its gateway's requests and its disks every few seconds, for the verdict on
//! health, and all that it uses every minute, for the history.

pub mod host;
mod recorder;
mod requests;

use std::{path::PathBuf, sync::Arc, time::Duration};

use mesh_core::{
    catalog::{Command, HealthCommand, Subject},
    codec::Feature,
    health::{self, Alarm, Disk},
    history::{Page, Query, Step},
    report::ROUND,
    time::millis,
};
use mesh_history::Store;
use mesh_os::clock;
use recorder::Recorder;
pub use requests::Requests;
use tokio::{
    sync::Mutex,
    task::spawn_blocking,
    time::{sleep, timeout},
};

use crate::agent::{AgentHandle, Host};

const ENGINE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Monitor {
    pub requests: Requests,
    history: Store,
    /// A read takes a whole core, so they take turns.
    reading: Mutex<()>,
    agent: AgentHandle,
    /// `None` until [`Self::run`] has its first readings.
    recorder: Mutex<Option<Recorder>>,
}

impl Monitor {
    pub fn new(agent: AgentHandle) -> Self {
        let history = Store::at(agent.host.data.history());
        Self {
            requests: Requests::default(),
            history,
            reading: Mutex::default(),
            agent,
            recorder: Mutex::default(),
        }
    }

    pub async fn run(self: Arc<Self>) {
        *self.recorder.lock().await = Some(Recorder::start(&self.agent, &self.history).await);
        tokio::join!(self.count_rounds(), self.watch_disks());
    }

    async fn count_rounds(&self) {
        let since_written = self.history.written_at().and_then(|it| it.elapsed().ok());
        if since_written.is_some_and(|it| it > Step::Minute.length() * 2) {
            // The gateway has counted for all that time, which would show as one busy minute.
            until_next_round().await;
            self.agent.host.router.gateway.take_activity().await;
        }
        loop {
            until_next_round().await;
            self.take_round().await;
            let now = Step::Minute.floor(clock::wall());
            if let Some(recorder) =
                self.recorder.lock().await.as_mut().filter(|it| it.minute != now)
            {
                recorder.record(&self.agent, self.requests.take_totals()).await;
            }
        }
    }

    async fn take_round(&self) {
        let Host { router, net, replica, .. } = &*self.agent.host;
        let failing = self.requests.add_round(router.gateway.take_activity().await);
        requests::tell_supervisors(net, &replica.catalog(), failing);
    }

    pub async fn read_history(&self, query: Query) -> anyhow::Result<Page> {
        let (history, _turn) = (self.history.clone(), self.reading.lock().await);
        Ok(spawn_blocking(move || history.read(&query)).await?)
    }

    /// Records the part of a minute that a daemon which is stopping has seen.
    pub async fn finish(&self) {
        if let Some(mut recorder) = self.recorder.lock().await.take() {
            self.requests.add_round(self.agent.host.router.gateway.take_activity().await);
            recorder.record(&self.agent, self.requests.take_totals()).await;
        }
    }

    async fn watch_disks(&self) {
        let (host, mut alarm, mut engine_root, mut sent) =
            (&self.agent.host, Alarm::default(), None, None);
        host.until_registered().await;
        loop {
            until_next_round().await;
            let Some(node) = host.node() else { continue };
            if engine_root.is_none() && node.has_engine {
                engine_root = timeout(ENGINE_TIMEOUT, root_of_engine(host)).await.ok().flatten();
            }
            let paths =
                Vec::from_iter([host.data.path().into()].into_iter().chain(engine_root.clone()));
            let measure = move || paths.iter().filter_map(|it| host::disk(it)).collect();
            let disks: Vec<Disk> = spawn_blocking(measure).await.unwrap_or_default();

            let catalog = host.replica.catalog();
            let recorded = catalog.problems.of(&Subject::Node(host.me));
            let present = health::of_host(&node, &disks, recorded, clock::wall());
            let Some(problems) = alarm.review(&present, recorded, clock::wall()) else { continue };
            // On a full disk, this node's own catalog may never show what the leader has recorded.
            let news = Some((Vec::from_iter(problems.keys().copied()), catalog.index));
            let command = Command::Health(HealthCommand::OfNode { node: host.me, problems });
            if catalog.has(Feature::Health)
                && news != sent
                && host.replica.write(command).await.is_ok()
            {
                sent = news;
            }
        }
    }
}

/// Rounds follow the wall clock, so that those of all nodes cover the same seconds.
async fn until_next_round() {
    let round = millis(ROUND);
    sleep(Duration::from_millis(round - clock::wall().0 % round + 1)).await;
}

async fn root_of_engine(host: &Host) -> Option<PathBuf> {
    host.docker()
        .await
        .ok()?
        .info()
        .await
        .ok()
        .map(|it| it.docker_root_dir.unwrap_or_default().into())
}
