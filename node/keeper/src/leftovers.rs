//! Killing the processes of an ended task that no keeper holds: what its probes left behind, or its
//! own descendants if its keeper was killed.

use std::{collections::HashSet, ffi::OsStr, time::Duration};

use mesh_core::ids::TaskId;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use procfs::process::{LimitValue, Process};

use crate::{
    process_tree::all_processes,
    spawn::{TASK_VARIABLE, mark},
};

const ROUNDS: usize = 100;
const ROUND_PAUSE: Duration = Duration::from_millis(10);

fn mark_of(process: &Process) -> Option<u64> {
    if let LimitValue::Value(mark @ 0x4000_0000_0000_0000..) =
        process.limits().ok()?.max_file_locks.soft_limit
    {
        return Some(mark);
    }
    // A container has only the variable, and so has a process that version 0.1 started.
    let environment = process.environ().ok()?;
    environment.get(OsStr::new(TASK_VARIABLE))?.to_str()?.parse().ok().map(mark)
}

/// Whether a process belongs to one of `tasks`, as do its hooks and the commands beside it.
pub(crate) fn belongs_to(tasks: impl IntoIterator<Item = TaskId>) -> impl Fn(&Process) -> bool {
    let marks: HashSet<u64> = tasks.into_iter().map(mark).collect();
    move |process| !marks.is_empty() && mark_of(process).is_some_and(|it| marks.contains(&it))
}

/// An engine names a container's cgroups after its id.
pub(crate) fn is_in_container(process: &Process, id: &str) -> bool {
    process.cgroups().into_iter().flatten().any(|it| it.pathname.contains(id))
}

/// Blocks until they are gone, for up to a second.
pub fn kill_all(tasks: impl IntoIterator<Item = TaskId>) {
    kill_where(belongs_to(tasks));
}

/// The same for a container's processes. It works while the engine does not. Returns whether none
/// is left.
pub(crate) fn kill_contained(id: &str) -> bool {
    kill_where(|it| is_in_container(it, id));
    !all_processes().any(|it| is_in_container(&it, id) && may_run(&it))
}

/// A process whose first thread has exited shows as a zombie, while its other threads go on.
fn may_run(process: &Process) -> bool {
    process.is_alive() || process.stat().is_ok_and(|it| it.num_threads > 1)
}

fn kill_where(belongs: impl Fn(&Process) -> bool) {
    let is_left = |process: &Process| belongs(process) && may_run(process);
    // Repeat, because a process may fork while the others are killed.
    for _ in 0..ROUNDS {
        let killed =
            all_processes().filter(is_left).map(|it| kill(Pid::from_raw(it.pid), Signal::SIGKILL));
        if killed.filter(Result::is_ok).count() == 0 {
            return;
        }
        std::thread::sleep(ROUND_PAUSE);
    }
}
