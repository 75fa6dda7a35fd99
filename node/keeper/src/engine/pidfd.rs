//! A handle to a process in a container, which works while the engine does not.

use std::os::fd::OwnedFd;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::net::unix::pipe;

pub struct PidFd(OwnedFd);

impl PidFd {
    /// Nothing unless `pid` is, on this host, a process of that very container. The engine may
    /// count in another namespace, and the number may have been reused.
    pub fn find(container: &str, pid: i64) -> Option<Self> {
        let pid = i32::try_from(pid).ok()?;
        let descriptor = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
        // After the opening: if the number has changed hands since, the descriptor is of a dead one.
        let cgroups = procfs::process::Process::new(pid).ok()?.cgroups().ok()?;
        cgroups.into_iter().any(|it| it.pathname.contains(container)).then_some(Self(descriptor))
    }

    /// Returns whether it was sent, which takes root or the process's own user.
    pub fn signal(&self, name: &str) -> bool {
        let number = name.parse::<nix::sys::signal::Signal>().ok();
        let signal = number.and_then(|it| Signal::from_named_raw(it as i32));
        signal.is_some_and(|signal| pidfd_send_signal(&self.0, signal).is_ok())
    }

    pub async fn exit(&self) {
        // It turns readable then, and to wait for that it may as well be a pipe.
        match self.0.try_clone().and_then(pipe::Receiver::from_owned_fd_unchecked) {
            Ok(descriptor) if descriptor.readable().await.is_ok() => {}
            _ => std::future::pending().await,
        }
    }
}
