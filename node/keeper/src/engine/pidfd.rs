//! A handle to a process in a container, which works while the engine does not.

use std::{collections::BTreeSet, os::fd::OwnedFd, time::Duration};

use procfs::process::Stat;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::net::unix::pipe;

use crate::{leftovers::is_in_container, process_tree::all_processes};

pub struct PidFd(OwnedFd);

impl PidFd {
    /// `None` unless `pid` is, on this host, a process of that container. The engine may use
    /// another PID namespace, and the PID may have been reused.
    pub fn find(container: &str, pid: i64) -> Option<Self> {
        let pid = i32::try_from(pid).ok()?;
        let descriptor = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
        // Check after opening: if the PID was reused since, the descriptor is a dead process's.
        let process = procfs::process::Process::new(pid).ok()?;
        is_in_container(&process, container).then_some(Self(descriptor))
    }

    /// Returns whether the signal was sent, which needs root or the process's own user.
    pub fn signal(&self, name: &str) -> bool {
        let number = name.parse::<nix::sys::signal::Signal>().ok();
        let signal = number.and_then(|it| Signal::from_named_raw(it as i32));
        signal.is_some_and(|signal| pidfd_send_signal(&self.0, signal).is_ok())
    }

    pub async fn exit(&self) {
        // A pidfd becomes readable on exit, and Tokio can wait for it as a pipe.
        match self.0.try_clone().and_then(pipe::Receiver::from_owned_fd_unchecked) {
            Ok(descriptor) if descriptor.readable().await.is_ok() => {}
            _ => std::future::pending().await,
        }
    }
}

/// Kills a command that the engine started in `container`, and all that it has started.
pub async fn kill_exec(container: &str, pid: i64) {
    const ROUNDS: usize = 10;
    const REAPING_TIME: Duration = Duration::from_millis(20);
    let Some(_in_container) = PidFd::find(container, pid) else { return };
    let mut family = BTreeSet::from([pid as i32]);
    for round in 1..=ROUNDS {
        let all: Vec<_> = all_processes().filter_map(|it| it.stat().ok()).collect();
        // The runtime gives the command its own session, which also covers orphans.
        let is_member = |it: &&Stat, family: &BTreeSet<_>| {
            family.contains(&it.ppid) || family.contains(&it.session)
        };
        while let Some(member) =
            all.iter().find(|it| !family.contains(&it.pid) && is_member(it, &family))
        {
            family.insert(member.pid);
        }
        let living: Vec<_> =
            all.iter().filter(|it| family.contains(&it.pid) && it.state != 'Z').collect();
        if living.is_empty() {
            return;
        }
        // Kill children first, so that their parents reap them: a container's init seldom does.
        let is_due = |it: &&&Stat| round == ROUNDS || all.iter().all(|other| other.ppid != it.pid);
        for process in
            living.iter().filter(is_due).filter_map(|it| PidFd::find(container, it.pid.into()))
        {
            process.signal("SIGKILL");
        }
        tokio::time::sleep(REAPING_TIME).await;
    }
}
