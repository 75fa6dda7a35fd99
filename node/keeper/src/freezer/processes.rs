//! Freezing the processes of tasks: with the cgroup v2 freezer, or else with SIGSTOP.
//!
//! Each process is moved into a child of its own cgroup for the while, so its limits still apply.

use std::{
    collections::BTreeSet,
    fs, io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use procfs::process::Process;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::{FreezeError, Plan};
use crate::{
    leftovers::{belongs_to, is_in_container},
    process_tree::all_processes,
};

const POLL_PAUSE: Duration = Duration::from_micros(500);
/// A process may fork while the others are moved, so each move is repeated up to this often.
const ROUNDS: usize = 100;
const FIRST_STOP_TIMEOUT: Duration = Duration::from_millis(20);

/// Dropping it thaws them, and puts them back in their cgroups.
pub struct Processes<'a> {
    plan: &'a Plan,
    /// Empty if they are to be stopped by signals.
    cgroups: BTreeSet<PathBuf>,
    /// Parents first, so that no shell sees its job stop.
    stopped: Vec<(i32, OwnedFd)>,
}

impl<'a> Processes<'a> {
    /// Does the slow part of freezing, while the tasks still run.
    pub fn gather(plan: &'a Plan) -> Self {
        let mut this = Self { plan, cgroups: BTreeSet::new(), stopped: Vec::new() };
        if this.move_into_cgroups().is_err() {
            std::mem::take(&mut this.cgroups).iter().for_each(|it| dissolve(it));
        }
        this
    }

    fn move_into_cgroups(&mut self) -> io::Result<()> {
        for _ in 0..ROUNDS {
            let mut has_moved = false;
            for process in processes_of(self.plan) {
                let Some(own) = cgroup_of(&process) else { continue };
                if self.cgroups.contains(&own) {
                    continue;
                }
                let cgroup = own.join(cgroup_name(self.plan));
                if self.cgroups.insert(cgroup.clone()) {
                    fs::create_dir_all(&cgroup)?;
                    fs::metadata(cgroup.join("cgroup.freeze"))?;
                }
                let moved = fs::write(cgroup.join("cgroup.procs"), process.pid.to_string());
                moved.or_else(|error| if process.is_alive() { Err(error) } else { Ok(()) })?;
                has_moved = true;
            }
            if !has_moved {
                return Ok(());
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }

    /// Returns once each process has finished the system call that it was in.
    pub fn freeze(&mut self, deadline: Instant) -> Result<(), FreezeError> {
        if self.cgroups.is_empty() {
            return self.stop(deadline);
        }
        let frozen =
            self.cgroups.iter().try_for_each(|it| fs::write(it.join("cgroup.freeze"), "1"));
        frozen.map_err(|error| FreezeError::Failed(error.to_string()))?;
        let is_frozen = |cgroup: &PathBuf| {
            fs::read_to_string(cgroup.join("cgroup.events")).is_ok_and(|it| it.contains("frozen 1"))
        };
        until(deadline, || Ok(self.cgroups.iter().all(is_frozen)))
    }

    fn stop(&mut self, deadline: Instant) -> Result<(), FreezeError> {
        let mut timeout = FIRST_STOP_TIMEOUT;
        loop {
            match until(deadline.min(Instant::now() + timeout), || self.stop_more()) {
                // A parent in `vfork` cannot stop until its child, which may be stopped, goes on.
                Err(FreezeError::Late) if Instant::now() < deadline => self.thaw(),
                result => return result,
            }
            sleep(POLL_PAUSE);
            timeout *= 2;
        }
    }

    /// Returns whether every process had stopped before this call, so that none can have forked.
    fn stop_more(&mut self) -> Result<bool, FreezeError> {
        let is_quiet = |(pid, _): &(i32, _)| Process::new(*pid).map_or(true, |it| is_stopped(&it));
        let (mut is_done, mut found) =
            (self.stopped.iter().all(is_quiet), Vec::from_iter(processes_of(self.plan)));
        // One that a person has stopped stays so.
        found.retain(|it| self.stopped.iter().all(|(pid, _)| *pid != it.pid) && !is_stopped(it));
        found.sort_by_cached_key(|it| it.stat().map(|it| (it.starttime, it.pid)).ok());
        for process in found {
            is_done = false;
            let Some(handle) = handle_of(&process) else { continue };
            match pidfd_send_signal(&handle, Signal::STOP) {
                Err(error) if process.is_alive() => {
                    return Err(FreezeError::Failed(format!("process {}: {error}", process.pid)));
                }
                _ => self.stopped.push((process.pid, handle)),
            }
        }
        Ok(is_done)
    }

    pub fn thaw(&mut self) {
        self.cgroups.iter().for_each(|it| _ = fs::write(it.join("cgroup.freeze"), "0"));
        while let Some((_, handle)) = self.stopped.pop() {
            let _ = pidfd_send_signal(handle, Signal::CONT);
        }
    }
}

impl Drop for Processes<'_> {
    fn drop(&mut self) {
        self.thaw();
        self.cgroups.iter().for_each(|it| dissolve(it));
    }
}

/// Undoes whatever a [`Processes`] that was never dropped has done for `plan`.
pub fn thaw_all(plan: &Plan) {
    let mut found = Processes { plan, cgroups: BTreeSet::new(), stopped: Vec::new() };
    for process in processes_of(plan) {
        found.cgroups.extend(cgroup_of(&process).filter(|it| it.ends_with(cgroup_name(plan))));
        let handle = is_stopped(&process).then(|| handle_of(&process)).flatten();
        found.stopped.extend(handle.map(|it| (process.pid, it)));
    }
}

fn until(
    deadline: Instant,
    mut holds: impl FnMut() -> Result<bool, FreezeError>,
) -> Result<(), FreezeError> {
    while !holds()? {
        if Instant::now() >= deadline {
            return Err(FreezeError::Late);
        }
        sleep(POLL_PAUSE);
    }
    Ok(())
}

/// `None` if the process has ended, so a signal never reaches another that has its PID.
fn handle_of(process: &Process) -> Option<OwnedFd> {
    let handle = pidfd_open(Pid::from_raw(process.pid)?, PidfdFlags::empty()).ok()?;
    process.is_alive().then_some(handle)
}

fn is_stopped(process: &Process) -> bool {
    let threads = process.tasks().into_iter().flatten().flatten();
    threads.filter_map(|it| it.stat().ok()).all(|it| "TtZX".contains(it.state))
}

fn processes_of(plan: &Plan) -> impl Iterator<Item = Process> {
    let is_of_task = belongs_to(plan.processes.iter().copied());
    let is_contained = |it: &Process| plan.containers.iter().any(|id| is_in_container(it, id));
    all_processes().filter(move |it| (is_of_task(it) || is_contained(it)) && it.is_alive())
}

fn cgroup_name(plan: &Plan) -> String {
    format!("meshnode-freezer-{:016x}", plan.id)
}

fn cgroup_of(process: &Process) -> Option<PathBuf> {
    let own = process.cgroups().ok()?.into_iter().find(|it| it.controllers.is_empty())?;
    let mounts = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(Path::new);
    let root = mounts.into_iter().find(|it| it.join("cgroup.controllers").exists())?;
    Some(root.join(own.pathname.trim_start_matches('/')))
}

/// Moves the processes back to the parent, and removes the cgroup.
fn dissolve(cgroup: &Path) {
    let parent = cgroup.with_file_name("cgroup.procs");
    for _ in 0..ROUNDS {
        let Ok(members) = fs::read_to_string(cgroup.join("cgroup.procs")) else { return };
        members.lines().for_each(|pid| _ = fs::write(&parent, pid));
        if fs::remove_dir(cgroup).is_ok() {
            return;
        }
        sleep(POLL_PAUSE);
    }
}
