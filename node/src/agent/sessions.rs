//! The commands and transfers that run on this node, between their callers' calls.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use mesh_core::ids::TaskId;
use mesh_keeper::session::Session;
use mesh_wire::session::{Input, Output};
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::timeout};
use tokio_util::sync::CancellationToken;

const MAX_SESSIONS: usize = 256;
/// Short, because a connection with no reply for long counts as dead.
pub const LONG_POLL: Duration = Duration::from_secs(1);
/// A command whose output nobody has asked for in this time is ended.
const ABANDONED_AFTER: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Sessions(Mutex<BTreeMap<u64, Arc<Open>>>);

struct Open {
    input: mpsc::Sender<Input>,
    output: tokio::sync::Mutex<mpsc::Receiver<Output>>,
    last_call: Mutex<Instant>,
    /// Set for a one-off task, which stops gracefully and can be read meanwhile.
    stop: Option<CancellationToken>,
    /// Set for a command in a task.
    task: Option<TaskId>,
}

impl Sessions {
    pub fn add(self: &Arc<Self>, session: Session, stop: Option<CancellationToken>) -> Result<u64> {
        self.insert(session, stop, None)
    }

    pub fn add_in_task(self: &Arc<Self>, session: Session, task: TaskId) -> Result<u64> {
        self.insert(session, None, Some(task))
    }

    fn insert(
        self: &Arc<Self>,
        Session { input, output }: Session,
        stop: Option<CancellationToken>,
        task: Option<TaskId>,
    ) -> Result<u64> {
        let (id, mut open) = (rand::random(), self.0.lock());
        ensure!(open.len() < MAX_SESSIONS, "the node already runs {MAX_SESSIONS} such commands");
        let last_call = Mutex::new(Instant::now());
        open.insert(id, Arc::new(Open { input, output: output.into(), last_call, stop, task }));
        let sessions = self.clone();
        tokio::spawn(async move {
            let is_wanted = |open: &Arc<Open>| open.last_call.lock().elapsed() < ABANDONED_AFTER;
            while sessions.0.lock().get(&id).is_some_and(is_wanted) {
                tokio::time::sleep(LONG_POLL).await;
            }
            sessions.0.lock().remove(&id);
        });
        Ok(id)
    }

    pub fn has_one_in(&self, task: TaskId) -> bool {
        self.0.lock().values().any(|it| it.task == Some(task))
    }

    pub fn keep(&self, id: u64) {
        let _ = self.get(id);
    }

    pub fn close(&self, id: u64) {
        let mut open = self.0.lock();
        match open.get(&id).and_then(|it| it.stop.as_ref()) {
            Some(stop) => stop.cancel(),
            None => drop(open.remove(&id)),
        }
    }

    pub fn stop_one_offs(&self) {
        self.0.lock().values().flat_map(|it| &it.stop).for_each(CancellationToken::cancel);
    }

    fn get(&self, id: u64) -> Result<Arc<Open>> {
        let open = self.0.lock().get(&id).cloned().context("the command has ended")?;
        *open.last_call.lock() = Instant::now();
        Ok(open)
    }

    /// Returns whether the command accepted the input. If not, send it again.
    pub async fn write(&self, id: u64, input: Input) -> Result<bool> {
        Ok(timeout(LONG_POLL, self.get(id)?.input.send(input)).await.is_ok())
    }

    /// Returns `None` if the command has been quiet for a while.
    pub async fn read(&self, id: u64) -> Result<Option<Output>> {
        let open = self.get(id)?;
        let output = timeout(LONG_POLL, async { open.output.lock().await.recv().await }).await;
        if matches!(output, Ok(None | Some(Output::Exit(_)))) {
            self.0.lock().remove(&id);
        }
        Ok(output.ok().flatten())
    }
}
