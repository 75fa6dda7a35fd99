//! The commands that run beside a task end with it.
//!
//! Beside a process they are the daemon's children, so its keeper cannot end them. One that lived on
//! could write to a volume after a move has copied it for the last time.

use tokio::sync::Mutex;

#[derive(Default)]
pub struct SideCommands(Mutex<State>);

#[derive(Default)]
struct State {
    /// The latest run that has ended.
    ended_run: u32,
    /// A command has been started since.
    may_be_running: bool,
}

impl SideCommands {
    /// For a task of an earlier daemon, which may have left any.
    pub fn inherited() -> Self {
        Self(Mutex::new(State { ended_run: 0, may_be_running: true }))
    }

    /// Nothing if `run` has ended.
    pub async fn start<T>(&self, run: u32, start: impl Future<Output = T>) -> Option<T> {
        let mut state = self.0.lock().await;
        if state.ended_run >= run {
            return None;
        }
        state.may_be_running = true;
        Some(start.await)
    }

    /// Lets no more start beside `run`, and returns whether any may have to be killed.
    pub async fn close(&self, run: u32) -> bool {
        let mut state = self.0.lock().await;
        state.ended_run = state.ended_run.max(run);
        std::mem::take(&mut state.may_be_running)
    }
}
