//! Finding keepers among the host's processes, because the data directory may have been wiped, or
//! restored from a copy that predates them.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use mesh_core::ids::TaskId;
use mesh_os::data_dir::DataDir;
use nix::{
    sys::signal::{Signal, kill},
    unistd::{Pid, geteuid},
};
use procfs::process::{FDTarget, Process};

use crate::{process_tree::all_processes, socket::LISTEN_AGAIN, zygote::KEEPER_NAME};

#[derive(Clone, Copy)]
pub struct KeeperProcess {
    pub pid: i32,
    /// Distinguishes the keeper from a later process with the same PID.
    started_at: u64,
    /// The keeper was started for this data directory, not for the original of a copy.
    is_ours: bool,
}

impl KeeperProcess {
    pub fn is_alive(&self) -> bool {
        let stat = Process::new(self.pid).and_then(|it| it.stat());
        stat.is_ok_and(|it| it.starttime == self.started_at && it.state != 'Z')
    }

    /// Asks the keeper to recreate its socket. A keeper of version 0.1 ignores this.
    pub fn ask_to_listen(&self) {
        self.signal(LISTEN_AGAIN);
    }

    pub fn kill(&self) {
        self.signal(Signal::SIGKILL);
    }

    fn signal(&self, signal: Signal) {
        if self.is_ours && self.is_alive() {
            let _ = kill(Pid::from_raw(self.pid), signal);
        }
    }
}

/// Every task that has a directory or a keeper, with the keeper if one was seen.
pub fn tasks(data: &DataDir) -> BTreeMap<TaskId, Option<KeeperProcess>> {
    let mut tasks: BTreeMap<_, _> = data.task_ids().into_iter().map(|task| (task, None)).collect();
    for (task, keeper) in all_processes().filter_map(|process| as_keeper(&process, data)) {
        if keeper.is_ours || tasks.get(&task).is_some_and(Option::is_none) {
            tasks.insert(task, Some(keeper));
        }
    }
    tasks
}

fn as_keeper(process: &Process, data: &DataDir) -> Option<(TaskId, KeeperProcess)> {
    let stat = process.stat().ok().filter(|it| it.comm.as_bytes() == KEEPER_NAME.to_bytes())?;
    process.uid().ok().filter(|uid| *uid == geteuid().as_raw())?;
    let (task, now_in) = process.fd().ok()?.flatten().find_map(|it| match it.target {
        FDTarget::Path(path) => task_directory(&path),
        _ => None,
    })?;
    // Resolve the path in the keeper's root, as a node in a container may use the same path.
    let started_in = format!("/proc/{}/root{}", process.pid, process.cmdline().ok()?.get(2)?);
    let is_in_use_elsewhere = !is_same(&now_in, data.path())
        && File::open(now_in.join("lock")).is_ok_and(|lock| lock.try_lock_shared().is_err());
    let is_ours = is_same(started_in.as_ref(), data.path()) && !is_in_use_elsewhere;
    Some((task, KeeperProcess { pid: process.pid, started_at: stat.starttime, is_ours }))
}

/// The task and the data directory, if `path` is a task's directory, which its keeper holds open.
fn task_directory(path: &Path) -> Option<(TaskId, PathBuf)> {
    let task = path.file_name()?.to_str()?.trim_end_matches(" (deleted)").parse().ok()?;
    Some((task, path.parent().filter(|it| it.ends_with("tasks"))?.parent()?.into()))
}

fn is_same(one: &Path, other: &Path) -> bool {
    let identity = |path| fs::metadata(path).map(|it| (it.dev(), it.ino())).ok();
    identity(one).is_some_and(|it| Some(it) == identity(other))
}
