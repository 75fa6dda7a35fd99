//! All the threads of one daemon, as one runtime that moves only when it is told to.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use tokio::{
    runtime::{Builder, Runtime},
    sync::Notify,
    task::LocalSet,
};

use super::clock;

/// Dropping it is a kill.
pub struct Process {
    actors: Option<LocalSet>,
    runtime: Runtime,
    is_idle: Arc<Notify>,
    blocking: Arc<Gate>,
}

/// Holds back the one thread that does a runtime's blocking work.
#[derive(Default)]
struct Gate {
    state: Mutex<Blocking>,
    changed: Condvar,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Blocking {
    #[default]
    Absent,
    Waiting,
    Running,
}

impl Gate {
    fn set(&self, state: Blocking) {
        *self.state.lock() = state;
        self.changed.notify_all();
    }

    fn wait_for(&self, wanted: Blocking) {
        self.changed.wait_while(&mut self.state.lock(), |state| *state != wanted);
    }
}

impl Process {
    pub fn start(main: impl Future<Output = ()> + 'static) -> Self {
        let (is_idle, blocking) = (Arc::new(Notify::new()), Arc::new(Gate::default()));
        let (parked, [spawned, started, stopped]) =
            (is_idle.clone(), [(); 3].map(|()| blocking.clone()));
        let runtime = Builder::new_current_thread()
            .enable_time()
            .on_thread_park(move || parked.notify_waiters())
            .max_blocking_threads(1)
            .thread_keep_alive(std::time::Duration::ZERO)
            // It is asked for by the thread that has the work, and so at a known moment.
            .thread_name_fn(move || {
                spawned.set(Blocking::Waiting);
                "blocking".into()
            })
            .on_thread_start(move || {
                clock::stop_for_this_thread();
                started.wait_for(Blocking::Running);
            })
            .on_thread_stop(move || stopped.set(Blocking::Absent))
            .build()
            .unwrap();
        let actors = LocalSet::new();
        actors.spawn_local(main);
        Self { actors: Some(actors), runtime, is_idle, blocking }
    }

    pub fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        self.runtime.spawn(work);
    }

    /// Until every task waits for something.
    pub fn run(&self) {
        self.actors.as_ref().unwrap().block_on(&self.runtime, async {
            // This fires the timers that are due.
            tokio::task::yield_now().await;
            self.is_idle.notified().await;
        });
    }

    /// Returns whether there was any.
    pub fn run_blocking_work(&self) -> bool {
        let is_waiting = *self.blocking.state.lock() == Blocking::Waiting;
        if is_waiting {
            self.blocking.set(Blocking::Running);
            self.blocking.wait_for(Blocking::Absent);
        }
        is_waiting
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _context = self.runtime.enter();
        self.actors = None;
        self.run_blocking_work();
    }
}
